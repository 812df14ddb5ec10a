"""Whether the scores tell what they claim to, on the two trained models that a CPU can run."""

import os
import sys
import tempfile
from pathlib import Path

import tunebook as tb
from tunebook.runs import scores
from tunebook.views.scores import copies

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.shapes import right_by_stock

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


def prompts() -> None:
    """Every shape in every two of the six plain colours, by the stock pipeline."""
    for options in ({}, {"num_inference_steps": 12, "max_sequence_length": 32}):
        right = right_by_stock(tb.sample_model("little-flux"), **options)
        print(f"{sum(right)} of {len(right)} are right with {options or 'the defaults'}")


if __name__ == "__main__":
    every = {each.__name__: each for each in (prompts, little_flux, ddpm)}
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        for name in sys.argv[1:] or every:
            every[name]()
