"""What a run costs besides its steps: monitoring and saving, starting again, and growing."""

import os
import shutil
import time
import warnings
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np
from props import HEADS, VAE, enlarge, pictures
from racing import CORGI, DDPM, afresh, interleaved, main, resident, row, spread

import tunebook as tb
from tunebook.diffusion.training import DiffusionSetup
from tunebook.runs.reader import as_run

ROUNDS = 3


def monitoring():
    """Within one default run, so that what is compared takes turns. The spread is of its thirds."""
    from tunebook.backends.torch.learner import TorchLearner

    calls = []

    def watch(owner, name):
        def timed(*arguments, real=getattr(owner, name)):  # noqa: B008
            began, result = time.perf_counter(), real(*arguments)
            calls.append((name.removeprefix("begin_"), began, time.perf_counter()))
            return result

        setattr(owner, name, timed)

    for place in (
        (TorchLearner, "begin_step"),
        (TorchLearner, "evaluate"),
        (DiffusionSetup, "sample"),
    ):
        watch(*place)
    run = tb.fit(tb.Config(model=DDPM, data=CORGI, out="run", device="cpu"), progress=False)
    names, began, ended = map(np.array, zip(*calls, strict=True))
    steps = np.cumsum(names == "step")
    thirds = (steps - 1) * 3 // steps[-1]  # step 0 counts in the whole, and in none of them
    seconds = {name: (ended - began) * (names == name) for name in ("step", "evaluate", "sample")}
    costs = {
        "loading, logging and saving": np.append(began[1:], time.perf_counter()) - ended,
        "fixed-noise loss": seconds["evaluate"],
        "previews": seconds["sample"],
        "both": seconds["evaluate"] + seconds["sample"],
    }
    row("cost", "÷ the bare steps", "in each third, without step 0")
    for name, cost in costs.items():
        parts = [cost[thirds == n].sum() / seconds["step"][thirds == n].sum() for n in range(3)]
        row(name, f"{cost.sum() / seconds['step'].sum():.1%}", spread(parts, ".1%"))
    began, scores = time.perf_counter(), run.scores(progress=False)
    print(f"Scoring {len(scores)} steps takes {time.perf_counter() - began:.0f} s")


def every_step():
    """An evaluation after each step, as a train.json with a plot_frequency of 1 asks for."""
    values = {"model": afresh(enlarge, "flux-schnell", {"transformer": HEADS}), "steps": 8}
    values |= {"data": CORGI, "prompt": "a dog", "resolution": 128, "quantize": 4, "backend": "mlx"}
    values |= {"batch_size": 1, "evaluate_every": 1, "preview_every": 0, "checkpoint_every": 0}
    row("draws", "seconds a step", "an evaluation ÷ a step")
    for draws in (None, 20):
        config = tb.Config(**values, out=f"run {draws}", evaluation_draws=draws)
        table = (as_run(run := tb.fit(config, progress=False))).log.table()
        steps = table["seconds"][2:]  # the first is compiled
        between = np.diff(table["time"])[1:] - steps
        row(run.config.evaluation_draws, spread(steps), spread(between / steps))


def _train(values):
    """When its first step ended, its seconds a step from then on, and its peak bytes."""
    times = as_run(tb.fit(tb.Config(**values, device="cpu"), progress=False)).log.table()["time"]
    return times[0], (times[-1] - times[0]) / (len(times) - 1), resident()


def _cached():
    files = Path(os.environ["TUNEBOOK_CACHE"]).rglob("*.*")
    return {(file, file.stat().st_mtime_ns) for file in files}


def second_run():
    """From the start of a new process, with a VAE of the real size."""
    model = afresh(enlarge, "sd15", {"vae": VAE})
    values = {"model": model, "data": pictures(200, (1024, 768)), "resolution": 128, "steps": 2}
    results = []
    for number in range(2 * ROUNDS):
        if number % 2 == 0:
            shutil.rmtree(os.environ["TUNEBOOK_CACHE"], ignore_errors=True)
        before, began = _cached(), time.time()
        reached = afresh(_train, values | {"out": f"run {number}"})[0]
        results.append((reached - began, len(_cached() - before)))
    first, second = np.array(results[::2]), np.array(results[1::2])
    row("run", "first step after", "times sooner", "cache entries written")
    for name, own in {"first": first, "second": second}.items():
        sooner = spread(first[:, 0] / own[:, 0])
        row(name, f"{np.median(own[:, 0]):.1f} s", sooner, int(own[:, 1].max()))


def ten_times():
    """On a stand-in, whose short step hides no cost that grows. With no previews, which a short
    run has more of."""
    values = {"model": tb.sample_model("sd15"), "resolution": 32, "preview_every": 0}
    usual, runs = values | {"data": pictures(100), "steps": 100}, count()
    cases = {
        "100 pictures, 100 steps": usual,
        "1,000 pictures": usual | {"data": pictures(1000)},
        "1,000 steps": usual | {"steps": 1000},
    }

    def train(case):
        return afresh(_train, case | {"out": f"run {next(runs)}"})[1:]

    results = interleaved({name: partial(train, case) for name, case in cases.items()}, ROUNDS)
    baseline = next(iter(results.values()))
    row("size", "seconds a step", "÷ the first", "peak memory ÷ the first")
    for name, own in results.items():
        row(name, f"{np.median(own[:, 0]):.3f}", *map(spread, (own / baseline).T))


def _opened(folder):
    began = time.perf_counter()
    tb.Run(folder).metrics()
    return time.perf_counter() - began


def long_log():
    """Opening a log of a million steps, each time in a new process."""
    from instruments import long_run

    folder = long_run(Path("run").absolute(), 1_000_000).folder
    shutil.rmtree(os.environ["TUNEBOOK_CACHE"])
    first, *later = (afresh(_opened, folder) for _ in range(1 + ROUNDS))
    row("first", f"{first:.1f} s", "again", f"{spread(later)} s", spread(first / np.array(later)))


def _resumed(steps):
    import tunebook.midi.job  # noqa: F401

    began = time.time()
    return as_run(tb.resume("run", steps=steps, progress=False)).log.table()["time"][-1] - began


def many_songs():
    """Until the first step of a resume on 1,980 songs, with the cache and without what it holds of
    the songs. Each is in a new process, which still has to import transformers."""
    from tunebook.midi import Midi

    warnings.simplefilter("ignore")  # of the controllers that a saved song lacks
    Path("songs").mkdir()
    for path in tb.sample_data("freedoom").glob("*.mid"):
        midi = Midi.read(path)
        for number in range(30):  # each a little later, so that none is a copy of another
            midi.notes["start"] += 4
            midi.save(f"songs/{number}-{path.name}")
    keys = {"steps": 1, "evaluate_every": 0, "preview_every": 0}
    afresh(_fit, {"model": "google-t5/t5-small", "data": "songs", "out": "run", **keys})
    cached = afresh(_resumed, 2)
    for kind in ("songs", "phrases", "bigrams"):
        shutil.rmtree(Path(os.environ["TUNEBOOK_CACHE"], kind))
    uncached = afresh(_resumed, 3)
    row("cached", f"{cached:.1f} s", "not cached", f"{uncached:.1f} s", f"{uncached / cached:.1f}")


def _fit(values):
    tb.fit(tb.Config(**values), progress=False)


if __name__ == "__main__":
    main(monitoring, every_step, second_run, ten_times, long_log, many_songs)
