"""Every public function, command, figure and widget, at a usual size and at ten times that size, on
stand-ins and fabricated logs. Needs Linux.

Each is timed once, in CPU seconds of this process and its children, with the libraries imported and
nothing cached but the numbers of a log. A widget is built, and its saved picture is drawn. What
samples or embeds includes the start of the process that does it.

To time only some, set ONLY to a regular expression. With PROFILE=1, each also prints its profile.
"""

import asyncio
import cProfile
import gc
import io
import itertools
import json
import os
import pstats
import re
import shutil
import sys
import time
import warnings
from contextlib import chdir, nullcontext, redirect_stderr, redirect_stdout, suppress
from functools import cached_property
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import transformers
from props import pictures
from racing import ROOT, main, row, timed

import tunebook as tb
from tunebook import cli, midi
from tunebook.adapters.adapter import Adapter
from tunebook.diffusion import captioning
from tunebook.runs import cache, held_out, metrics, samples, scores
from tunebook.training.task import HeldOut
from tunebook.views import instrument
from tunebook.views.style import png

sys.path.insert(0, str(ROOT))
from tests.music import save_t5
from tests.video import save_clip

USUAL = {
    "pictures": 50,
    "diffusion steps": 2_000,
    "steps of tb.train": 10_000,
    "examples": 20_000,
    "held-out examples": 5_000,
    "compared runs": 4,
    "adapter layers": 30,
    "songs": 6,
    "notes": 1_000,
    "frames": 48,
    "trained steps, checkpoints or seeds": 2,
}
EXCLUDED = {
    "tb.start_ray": "it starts Ray, which scale_out.py times inside tools/offline",
    **dict.fromkeys(["run.pull", "run.url", "tunebook pull"], "mirror.py times them on servers"),
    **dict.fromkeys(["tb.chat", "tb.classifier"], "chat_and_classifier.py times them"),
    "tb.TunebookError": "an exception",
    "tb.TunebookWarning": "a warning",
    "tunebook lab": "it becomes JupyterLab",
    "tunebook.dreambooth": "other names for tb.Config.load and tb.fit",
    "tunebook.keras": "its time is that of Keras",
    "tunebook.midi": "midi.py times it",
    "tunebook.preprocessing": "video.py times the reader that it wraps",
}
_NOTICEABLE = 0.05  # seconds, below which growth is noise
_numbers = itertools.count()


def fresh(suffix=""):
    return Path(f"out/{next(_numbers)}{suffix}").absolute()


def loss(model, batch):
    scores, labels = model(batch), (batch[:, 0] > 0).long()
    losses = torch.nn.functional.cross_entropy(scores, labels, reduction="none")
    return losses, {"accuracy": (scores.argmax(1) == labels).float()}


def classifier():
    torch.manual_seed(0)
    return torch.nn.Linear(4, 2)


def lengthened(run, steps, examples, seed=0):
    """A copy of a run whose log goes on to `steps`, with a hundred evaluations and their samples.
    Every such run draws the same examples."""
    folder = shutil.copytree(run, fresh() / run.folder.name)
    lines = list(map(json.loads, (folder / metrics.NAME).read_text().splitlines()))
    trained = next(line for line in reversed(lines) if "loss" in line)
    evaluated = next(line for line in reversed(lines) if "fixed_loss" in line)
    last, shape = trained["step"], (steps + 1, len(trained["example"]))
    draws, chance = np.random.default_rng(0), np.random.default_rng([1, seed])
    lists = {"example": draws.integers(0, examples, shape)}
    lists["example_loss"] = chance.lognormal(0, 0.5, shape).round(4)
    if "timestep" in trained:
        lists["timestep"] = draws.integers(0, 1000, shape)
    lists = {key: values.tolist() for key, values in lists.items()}
    sampled = samples.by_step(folder).get(last, [])
    with (folder / metrics.NAME).open("a") as file:
        for step in range(last + 1, steps + 1):
            moment = {"step": step, "time": trained["time"] + step}
            line = trained | moment | {key: values[step] for key, values in lists.items()}
            print(json.dumps(line | {"loss": sum(line["example_loss"]) / shape[1]}), file=file)
            if step % (steps // 100):
                continue
            curves = {key: chance.lognormal() for key in metrics.CURVES if key in evaluated}
            print(json.dumps(evaluated | moment | curves), file=file)
            for path in sampled:
                os.link(path, samples.path_of(folder, step, path.name[7:]))
            if held_out.steps(folder):
                os.link(held_out.path_of(folder, last), held_out.path_of(folder, step))
    record = json.loads((folder / "run.json").read_text())
    record["config"]["steps"] = steps
    (folder / "run.json").write_text(json.dumps(record))
    tb.Run(folder).metrics()  # which caches a long log's numbers
    return folder


class Props:
    """What the entries work on. Each is made when it is first needed, outside any timing."""

    def __init__(self, times):
        self.size = {name: times * count for name, count in USUAL.items()}
        self.steps = self.size["trained steps, checkpoints or seeds"]

    @cached_property
    def photos(self):
        return pictures(self.size["pictures"], (320, 240)).absolute()

    @property
    def spare_photos(self):
        ignore = shutil.ignore_patterns("*.txt")
        return shutil.copytree(self.photos, fresh(), ignore=ignore, copy_function=os.link)

    @cached_property
    def clips(self):
        save_clip(Path("clips/a.mkv"), count=self.size["frames"], size=(320, 192))
        return "clips"

    @cached_property
    def model(self):
        return tb.sample_model("flux-dev").absolute()

    @cached_property
    def image_model(self):
        sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        config = transformers.Dinov2Config(**sizes, image_size=28)
        transformers.Dinov2Model(config).save_pretrained(folder := fresh())
        crop = {"size": {"shortest_edge": 28}, "crop_size": {"height": 28, "width": 28}}
        transformers.BitImageProcessorPil(**crop).save_pretrained(folder)
        return folder

    def _config(self, data, **changes):
        values = {"model": self.model, "data": data, "out": fresh(), "steps": self.steps}
        values |= {"resolution": 32, "batch_size": 4, "prompt": "a dog", "preview_steps": 1}
        return tb.Config(**values | {"preview_count": 2} | changes)

    @property
    def config(self):
        """Of all the pictures."""
        return self._config(self.photos)

    @property
    def brief(self):
        """Of five pictures, so that only the steps grow."""
        return self._config(tb.sample_data("corgi"))

    def _file(self, config):
        (path := fresh(".json")).write_text(config.model_dump_json(exclude_unset=True))
        return path

    config_file = property(lambda self: self._file(self.config))
    brief_file = property(lambda self: self._file(self.brief))

    @cached_property
    def kohya_file(self):
        shutil.copytree(self.photos, "img/1_dog", copy_function=os.link)
        values = {"pretrained_model_name_or_path": str(self.model), "train_data_dir": "img"}
        values |= {"output_dir": "output", "output_name": "dog", "resolution": "32,32"}
        values |= {"network_module": "networks.lora_flux"}
        (path := Path("kohya.json")).write_text(json.dumps(values))
        return path

    @cached_property
    def _short(self):
        return tb.fit(self._config(tb.sample_data("corgi"), checkpoint_every=1))

    @property
    def short(self):
        """A copy of a real run of five pictures, with a checkpoint at each step."""
        return tb.Run(shutil.copytree(self._short, fresh()))

    @cached_property
    def to_score(self):
        return self.short

    def score(self):
        """Scores the newest checkpoint, which is quick the second time."""
        models = {"image_model": self.image_model, "text_model": ""}
        self.to_score.scores("a", steps=self.steps, seeds=range(self.steps), **models)

    @cached_property
    def _scored(self):
        """Every checkpoint has the scores of the newest."""
        self.score()
        found = scores.read(folder := self.to_score.folder)
        for step in range(self.steps):
            scores.write(folder, found.method, step, found.by_step[self.steps])
        return folder

    @cached_property
    def _long(self):
        run = tb.fit(self._config(self.photos, checkpoint_every=1))
        return lengthened(run, self.size["diffusion steps"], self.size["pictures"])

    @cached_property
    def data(self):
        return torch.randn(self.size["examples"], 4, generator=torch.manual_seed(0))

    def train(self, **changes):
        values = {"out": fresh(), "steps": 2, "held_out": self.data[:16], "show": str}
        return tb.train(classifier(), self.data, loss, **values | changes)

    def _own(self, number, steps, **changes):
        run, chance = self.train(**changes), np.random.default_rng(number)
        order = np.arange(count := self.size["held-out examples"])
        measured = {"loss": chance.lognormal(size=count), "accuracy": chance.random(count) < 0.8}
        held_out.write(run.folder, 2, HeldOut(~order, order // 8, measured))
        return lengthened(run, steps, self.size["examples"], number)

    @cached_property
    def _own_run(self):
        return self._own(0, self.size["steps of tb.train"])

    @cached_property
    def _other_run(self):
        return self._own(1, self.size["steps of tb.train"], learning_rate=0.01)

    @cached_property
    def runs(self):
        (folder := fresh()).mkdir()
        for at in range(self.size["compared runs"]):
            run = self._own(at, 1000, seed=at % 2, learning_rate=0.001 * (1 + at // 2))
            run.rename(folder / f"run-{at}")
        return folder

    @cached_property
    def songs(self):
        (folder := fresh()).mkdir()
        for path in sorted((ROOT / "data/freedoom").glob("*.mid"))[: self.size["songs"]]:
            shutil.copy(path, folder)
        values = {"decoder_width": 32, "sequence_length": 64, "preview_prompts": ["low bass"]}
        config = tb.Config(model=save_t5(fresh()), data=folder, out=fresh(), steps=2, **values)
        return tb.fit(config).folder

    @cached_property
    def music(self):
        notes = ((40 + at % 40, at / 4) for at in range(self.size["notes"]))
        return midi.wavtool2midi(
            [{"pitch": pitch, "start": at, "end": at + 1, "velocity": 0.8} for pitch, at in notes]
        )

    def _adapter(self, seed):
        """Of rank 16, at FLUX.1's width."""
        chance, weights, alphas = np.random.default_rng(seed), {}, {}
        for at in range(self.size["adapter layers"]):
            alphas[layer := f"transformer_blocks.{at // 3}.attn.to_{'qkv'[at % 3]}"] = 16.0
            for end, shape in {"A": (16, 3072), "B": (3072, 16)}.items():
                weights[f"{layer}.lora_{end}.weight"] = chance.standard_normal(shape, np.float32)
        return tb.save_adapter(Adapter(weights, alphas, "flux", "flux"), fresh())

    a = cached_property(lambda self: self._adapter(0))
    b = cached_property(lambda self: self._adapter(1))
    # Opened anew for each entry.
    run = property(lambda self: tb.Run(self._long))
    scored = property(lambda self: tb.Run(self._scored))
    own = property(lambda self: tb.Run(self._own_run))
    other = property(lambda self: tb.Run(self._other_run))


def command(*words):
    if cli.main(list(map(str, words))):
        raise RuntimeError(f"tunebook {words[0]} failed")


def captioned(caption, *arguments):
    """With no model, so that only the reading and the saving are left."""
    with mock.patch.multiple(captioning, _locate=lambda _: Path(), call=lambda *_: "a dog"):
        caption(*arguments)


def read_anew(run):
    shutil.rmtree(cache.folder() / "logs", ignore_errors=True)
    tb.Run(run.folder).metrics()


def of_runs(name, work):
    """Entries for a diffusion run and for one of `tb.train`."""
    return {f"{name}, diffusion": lambda run: work(run), f"{name}, tb.train": lambda own: work(own)}


def entries():
    """Each name's work, whose arguments are named for what it needs of `Props`, and are made before
    it is timed. After a comma, a name says which case it is."""
    explore, views, Run = tb.explore, tb.views, tb.Run
    found = {
        "tb.Config": lambda photos: tb.Config(model="a/b", data=photos),
        "tb.Config.load": lambda config_file: tb.Config.load(config_file),
        "tb.fit": lambda brief: tb.fit(brief),
        "tb.start, without its process": lambda brief: tb.start(brief).wait(),
        "tb.resume": lambda short, steps: tb.resume(short, steps=2 * steps),
        "tb.train": lambda train, data, steps: train(steps=50 * steps),
        "tb.weighted": lambda data: tb.weighted(data[:, 0], data[:, 1].abs()),
        "tb.form": lambda photos, model: tb.form(data=photos, model=model),
        "tb.sweep, without its process": lambda brief, steps: tb.sweep(
            brief, seed=range(steps)
        ).stop(),
        "tb.compare": lambda runs: tb.compare(runs).dataframe(),
        "tb.plan": lambda config: tb.plan(config),
        "tb.precompute": lambda config: tb.precompute(config),
        "tb.check": lambda photos: tb.check(photos),
        "tb.check, displayed": lambda photos: tb.check(photos)._repr_html_(),
        "tb.check, look": lambda photos, image_model: tb.check(
            photos, look=True, image_model=image_model
        ),
        "tb.caption": lambda spare_photos: captioned(tb.caption, spare_photos),
        "tb.exclude": lambda spare_photos: tb.exclude(spare_photos, os.listdir(spare_photos)[::2]),
        "tb.sample_data": lambda: tb.sample_data("freedoom"),
        "tb.sample_model": lambda: tb.sample_model("sd15"),
        "tb.load_adapter": lambda a: tb.load_adapter(a),
        "tb.save_adapter": lambda a: tb.save_adapter(a, fresh(), "kohya"),
        "tb.diff": lambda a, b: tb.diff(a, b),
        "tb.merge": lambda a, b: tb.merge([a, b]),
        "tb.resize": lambda a: tb.resize(a, 4),
        "tb.scale": lambda a: tb.scale(a, 0.5),
        "run.stop": lambda short: short.stop(),
        "run.wait": lambda short: short.wait(),
        "run.wait_async": lambda short: asyncio.run(short.wait_async()),
        "run.mistakes": lambda own: own.mistakes(),
        "run.samples": lambda run: run.samples(),
        "run.sample": lambda short, steps: short.sample(seeds=range(steps)),
        "run.scores": lambda score, to_score, image_model: score(),
        "run.recommend": lambda scored: scored.recommend(),
        "run.branch": lambda short: short.branch(0, fresh(), learning_rate=0.01),
        "run.at": lambda short, steps: short.at(steps).layer_norms,
        "run.find_rate": lambda short, steps: short.find_rate(
            steps, fresh(), rates=[0.001, 0.01], steps=6
        ),
        "run.load_into": lambda own: own.load_into(classifier()),
        "run.export": lambda run: run.export(fresh()),
        "run.prune": lambda short: short.prune(1),
        "tb.explore.dataset": lambda photos: explore.dataset(photos),
        "tb.explore.dataset, of a run": lambda run: explore.dataset(run),
        "tb.explore.checkpoints, scored": lambda scored: explore.checkpoints(scored),
        "tb.explore.samples": lambda scored: explore.samples(scored),
        "tb.explore.adapters": lambda a, b: explore.adapters(a, b),
        "tb.explore.adapters, of a run": lambda run: explore.adapters(run),
        "tb.explore.runs": lambda runs: explore.runs(runs),
        "tb.explore.mistakes": lambda own: explore.mistakes(own),
        "tb.explore.mistakes, of two": lambda own, other: explore.mistakes(own, other),
        "tb.explore.effect": lambda own, other: explore.effect(own, other),
        "tb.explore.blocks": lambda run: explore.blocks(run),
        "tb.explore.prompt": lambda songs: explore.prompt(songs),
        "tb.views.plot_dataset": lambda photos: views.plot_dataset(photos),
        "tb.views.plot_dataset, near-duplicates": lambda photos: views.plot_dataset(
            photos, show="near-duplicates"
        ),
        "tb.views.plot_clip": lambda clips: views.plot_clip(clips, "a.mkv"),
        "tb.views.plot_scores": lambda scored: views.plot_scores(scored),
        "tb.views.plot_samples": lambda run: views.plot_samples(run),
        "tb.views.plot_diff": lambda a, b: views.plot_diff(a, b),
        "tb.views.plot_spectrum": lambda a, b: views.plot_spectrum(a, b),
        "tb.views.plot_drift": lambda run: views.plot_drift(run),
        "tb.views.plot_runs": lambda runs: views.plot_runs(runs),
        "tb.views.plot_mistakes": lambda own, other: views.plot_mistakes(own, other),
        "tb.views.plot_effect": lambda own, other: views.plot_effect(own, other),
        "tb.views.plot_roll": lambda music: views.plot_roll(music),
        "tb.views.plot_columns": lambda songs: views.plot_columns(songs),
        "tunebook --version, as a process": lambda: timed("-m", "tunebook", "--version"),
        "tunebook train": lambda brief_file: command("train", brief_file),
        "tunebook import": lambda kohya_file: command("import", kohya_file, fresh(".toml")),
        "tunebook precompute": lambda config_file: command("precompute", config_file),
        "tunebook ls": lambda runs: command("ls", runs),
        "tunebook cache": lambda: command("cache"),
        "tunebook resume": lambda short, steps: command(
            "resume", short.folder, "--steps", 2 * steps
        ),
        "tunebook branch": lambda short: command(
            "branch", short.folder, 0, "--out", fresh(), "--learning-rate", 0.01
        ),
        "tunebook check": lambda photos: command("check", photos, "--json"),
        "tunebook caption": lambda spare_photos: captioned(command, "caption", spare_photos),
        "tunebook sample": lambda short, steps: command(
            "sample", short.folder, "--out", fresh(".png"), "--seeds", *range(steps)
        ),
        "tunebook scores, stored": lambda scored: command("scores", scored.folder),
        "tunebook export": lambda a: command("export", a, fresh()),
        "tunebook diff": lambda a, b: command("diff", a, b),
        "tunebook merge": lambda a, b: command("merge", a, b, "--out", fresh()),
        "tunebook resize": lambda a: command("resize", a, fresh(), "--rank", 4),
        "tunebook scale": lambda a: command("scale", a, fresh(), "--by", 0.5),
        "tunebook report": lambda run: command("report", run.folder, fresh(".html")),
        "tunebook tensorboard": lambda run: command("tensorboard", run.folder, fresh()),
    }
    for name in ("folder", "config", "code", "provenance", "notes", "params", "status"):
        found |= of_runs(f"run.{name}", lambda run, name=name: getattr(run, name))
    readers = ("metrics", "fixed_loss", "held_out_loss", "dataframe", "ranking", "sample_steps")
    for name in (*readers, "checkpoints", "best_step", "adapter"):
        found |= of_runs(f"run.{name}", getattr(Run, name))
    for name in ("batch", "loss", "ranking", "checkpoints"):
        found |= of_runs(f"tb.explore.{name}", getattr(explore, name))
    for name in ("plot_training", "plot_loss", "plot_ranking", "plot_checkpoints"):
        found |= of_runs(f"tb.views.{name}", getattr(views, name))
    return found | {
        **of_runs("tb.Run, displayed", Run._dashboard),
        **of_runs("tb.Run, first reading", read_anew),
        **of_runs("run.batch", lambda run: run.batch(2)),
        **of_runs("run.report", lambda run: run.report(fresh(".html"))),
        **of_runs("run.tensorboard", lambda run: run.tensorboard(fresh())),
        **of_runs("tb.views.plot_batch", lambda run: views.plot_batch(run, 2)),
    }


def public_names():
    """Those of docs/api.md, and any more that the package and the command have."""
    page = (ROOT / "docs/api.md").read_text()
    names = set(re.findall(r"\b(?:tb(?:\.\w+)+|(?:run|(?<=`)tunebook)\.\w+)", page))
    names |= set(re.findall(r"(?m)^tunebook \w+", page))
    names |= {f"tunebook {name}" for name in cli._COMMANDS}
    for prefix, module in {"tb": tb, "tb.explore": tb.explore, "tb.views": tb.views}.items():
        names |= {f"{prefix}.{name}" for name in module.__all__}
    return names - {"tb.explore", "tb.views"}


def coverage():
    """Fails if a public name is neither timed nor excluded."""
    covered = {name.partition(",")[0] for name in entries()} | EXCLUDED.keys()
    if missing := sorted(public_names() - covered):
        sys.exit(f"neither timed nor excluded: {', '.join(missing)}")
    for name, reason in EXCLUDED.items():
        print(f"Not timed: {name} ({reason})")


def cpu_seconds():
    """Of this process, of its children that have ended, and of those that live."""
    ended, ticks = os.times(), 0
    for listing in Path("/proc/self/task").glob("*/children"):
        with suppress(OSError):
            for child in listing.read_text().split():
                fields = Path(f"/proc/{child}/stat").read_text().rpartition(")")[2].split()
                ticks += sum(map(int, fields[11:15]))
    children = ended.children_user + ended.children_system + ticks / os.sysconf("SC_CLK_TCK")
    return time.process_time() + children


def finish(result):
    """Draws what a notebook would."""
    if isinstance(result, instrument.Instrument):
        if result.failure:
            raise RuntimeError(result.failure)
        result._saved.update()
    elif hasattr(result, "savefig"):
        png(result)


def measure(work, props):
    """Returns the seconds, or raises with what the work printed."""
    printed, profile = io.StringIO(), cProfile.Profile() if os.environ.get("PROFILE") else None
    try:
        with redirect_stdout(printed), redirect_stderr(printed):
            code = work.__code__
            arguments = [getattr(props, name) for name in code.co_varnames[: code.co_argcount]]
            for kind in cache.folder().glob("*/"):
                if kind.name != "logs":
                    shutil.rmtree(kind)
            gc.collect()
            began = cpu_seconds()
            with profile or nullcontext():
                finish(result := work(*arguments))
            seconds = cpu_seconds() - began
    except Exception as error:
        error.add_note(printed.getvalue()[-2000:])
        raise
    for widget in (result, *instrument.opened.values()):
        if isinstance(widget, instrument.Instrument):
            widget.close()
    if profile:
        pstats.Stats(profile).sort_stats("cumulative").print_stats(40)
    return seconds


def warm_up():
    """Imports what the first entry of each kind would otherwise pay for."""
    import pandas  # noqa: F401
    import tensorboard.compat.proto.event_pb2  # noqa: F401

    props = Props(1)
    measure(lambda short: tb.explore.loss(short), props)
    gc.freeze()  # or each collection walks through torch


def everything():
    coverage()
    os.environ |= {"HF_HUB_OFFLINE": "1", "XDG_STATE_HOME": os.path.abspath("state")}
    warnings.simplefilter("ignore")
    chosen = {k: work for k, work in entries().items() if re.search(os.environ.get("ONLY", ""), k)}
    Path("out").mkdir()
    warm_up()
    seconds, failures = {name: [] for name in chosen}, []
    for times in (1, 10):
        Path(f"{times}/out").mkdir(parents=True)
        with chdir(str(times)):
            props = Props(times)
            for name in list(seconds):
                try:
                    seconds[name].append(measure(chosen[name], props))
                except Exception as error:
                    notes = "".join(getattr(error, "__notes__", ()))
                    failures.append(f"{name}, at {times}×: {error!r}\n{notes}")
                    del seconds[name]

    def badness(name):
        usual, large = seconds[name]
        return round(max(usual, large), 1), large / max(usual, _NOTICEABLE)

    print("\nUsual:", ", ".join(f"{count:,} {name}" for name, count in USUAL.items()), end="\n\n")
    row("name", "seconds", "at ten times the size", "growth")
    for name in sorted(seconds, key=badness, reverse=True):
        usual, large = seconds[name]
        growth = f"{large / max(usual, 0.001):.1f}×" if large >= _NOTICEABLE else ""
        row(name, f"{usual:.2f}", f"{large:.2f}", growth)
    print(f"\nAll of it took {cpu_seconds():.0f} s of CPU, with the making of its props.")
    if failures:
        sys.exit("\n".join(failures))


if __name__ == "__main__":
    main(everything)
