"""Whether the scores tell what they claim to, on the two trained models that a CPU can run."""

import itertools
import os
import sys
import tempfile
from pathlib import Path

import tunebook as tb
from tunebook.runs import scores
from tunebook.views.scores import copies

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.shapes import COLOURS, is_fox, right_by_stock, seen

UNSEEN = [f"a sks fox on a {colour} background" for colour in ("green", "black")]


def report(run: tb.Run, title: str, *prompts: list[str]) -> None:
    print(title)
    for step, own in run.scores(*prompts, progress=False).items():
        names = [name for name in own if not name.endswith("_spread")]
        said = (f"{name} {own[name]:.3f} ± {own[name + '_spread']:.3f}" for name in names)
        print(f"{step:>6}", *said, "copies" * copies(scores.read(run.folder).by_step[step]))
    print(run.recommend().reason, flush=True)


def ddpm() -> None:
    """Twice the default steps of AdamW."""
    keys = {"steps": 300, "checkpoint_every": 50, "evaluate_every": 0, "preview_every": 0}
    keys |= {"optimizer": "adamw", "precision": "float32"}
    config = tb.Config(
        model="google/ddpm-cifar10-32", data=tb.sample_data("corgi"), out="runs/corgi", **keys
    )
    report(tb.fit(config, progress=False), "The DDPM on the corgi")


def little_flux() -> None:
    """Three times the default steps, with no prior preservation."""
    keys = {"steps": 1200, "checkpoint_every": 50, "evaluate_every": 0, "preview_every": 0}
    config = tb.Config(
        model=tb.sample_model("little-flux"), data=tb.sample_data("mascot"), out="runs/fox", **keys
    )
    run = tb.fit(config, progress=False)
    for step in run.checkpoints().keys() - {50, 100, 200, 400, 800, 1200}:
        run.checkpoints()[step].unlink()
    report(run, "little-flux, on backgrounds that it was not shown", UNSEEN)
    report(run, "little-flux, on one that it was", ["a sks fox on a white background"])


def kinds() -> None:
    """Each kind of adapter at little-flux's defaults, with a class word and without."""
    given = {"model": tb.sample_model("little-flux"), "data": tb.sample_data("mascot")}
    given |= {"trigger": "sks fox", "checkpoint_every": 0, "evaluate_every": 0, "preview_every": 0}
    pairs = list(itertools.permutations(COLOURS, 2))
    squares = [f"a {colour} square on a {behind} background" for colour, behind in pairs]
    for kind, word in itertools.product(("lora", "dora", "lokr"), (None, "square")):
        foxes = right = 0
        for seed in range(3):
            keys = {"adapter": kind, "class_word": word, "seed": seed}
            keys |= {"lokr_factor": 4} if kind == "lokr" else {}
            config = tb.Config(out=f"runs/{kind}-{word}-{seed}", **given, **keys)
            run = tb.fit(config, progress=False)
            run.scores(UNSEEN, progress=False)
            foxes += sum(map(is_fox, run.sample(UNSEEN, seeds=range(4), progress=False).pixels))
            drawn = run.sample(squares, seeds=0, progress=False).pixels
            right += sum(
                seen(pixels) == (colour, "square", behind)
                for pixels, (colour, behind) in zip(drawn, pairs, strict=True)
            )
        size = sum(weight.size for weight in run.adapter().weights.values())
        print(f"{kind}, {word}: {size:,} weights, {foxes} of 24 foxes, {right} of 90 squares")
    result = tb.compare("runs", "likeness")
    table = result.dataframe().fillna({"class_word": "none"}).groupby(["adapter", "class_word"])
    print(table["likeness"].agg(["mean", "min", "max"]).round(3), result.verdict, sep="\n")


def prompts() -> None:
    """Every shape in every two of the six plain colours, by the stock pipeline."""
    for options in ({}, {"num_inference_steps": 12, "max_sequence_length": 32}):
        right = right_by_stock(tb.sample_model("little-flux"), **options)
        print(f"{sum(right)} of {len(right)} are right with {options or 'the defaults'}")


if __name__ == "__main__":
    every = {each.__name__: each for each in (prompts, little_flux, kinds, ddpm)}
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        for name in sys.argv[1:] or every:
            every[name]()
