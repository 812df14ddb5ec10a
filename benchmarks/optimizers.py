"""Muon beside AdamW, each at several rates, on the other models that have real weights. The last
case races the language model against transformers' Trainer, as whole commands."""

import shutil
from functools import partial
from pathlib import Path

import numpy as np
from racing import ROOT, interleaved, main, row, spread, timed

import tunebook as tb

QUIET = {"checkpoint_every": 0, "evaluate_every": 10_000, "preview_every": 0}


def sweep(rates, measure):
    for name, own in rates.items():
        for rate in own:
            row(name, rate, *(f"{each:.4g}" for each in measure(name, rate)))


def little_flux():
    """A hundred steps on five foxes, with the sixth held out."""
    shutil.copytree(tb.sample_data("mascot"), "foxes")
    Path("held out").mkdir()
    for file in Path("foxes").glob("06.*"):
        file.rename("held out" / Path(file.name))
    keys = {"model": tb.sample_model("little-flux"), "data": "foxes", "held_out": "held out"}

    def measure(name, rate):
        how = {"out": f"{name} {rate}", "optimizer": name, "learning_rate": rate, "steps": 100}
        run = tb.fit(tb.Config(**keys, **how, **QUIET), progress=False)
        prompts = ["a sks fox on a green background"]
        scores = run.scores(prompts, seeds=range(8), text_model="", progress=False)[100]
        return run.fixed_loss()[100], run.held_out_loss()[100], scores["likeness"]

    row("optimizer", "rate", "fixed-noise loss", "held-out loss", "likeness")
    sweep({"adamw": (6e-3, 1.2e-2, 2.4e-2), "muon": (6e-3, 1.2e-2, 2.4e-2)}, measure)


def midi():
    """Half of the default steps."""
    keys = {"model": "google-t5/t5-small", "data": tb.sample_data("freedoom"), "steps": 150}

    def measure(name, rate):
        how = {"out": f"{name} {rate}", "optimizer": name, "learning_rate": rate}
        run = tb.fit(tb.Config(**keys, **how, **QUIET), progress=False)
        return run.fixed_loss()[150], run.held_out_loss()[150]

    row("optimizer", "rate", "loss on trained songs", "held-out loss")
    sweep({"adamw": (2e-3, 4e-3, 8e-3), "muon": (4e-3, 8e-3)}, measure)


def language_model():
    """Rates are chosen with a seed that the race does not use."""
    from lighthouse import held_out_loss

    row("way", "rate", "held-out loss after 8 steps", "after 16")
    rates = {"trainer": 2e-3 * 2 ** np.arange(5), "muon": 4e-3 * 2 ** np.arange(5)}
    sweep(rates, lambda way, rate: [held_out_loss(way, rate, steps, 0) for steps in (8, 16)])


def trainer():
    def command(way, rate, steps, seeds):
        seconds, printed = timed(ROOT / "benchmarks/lighthouse.py", way, rate, steps, next(seeds))
        return seconds, float(printed.split()[-1])

    ways = {"trainer": (8e-3, 16), "adamw": (8e-3, 16), "muon": (3.2e-2, 16)}
    contenders = {way: partial(command, way, *own, iter(range(1, 4))) for way, own in ways.items()}
    results = interleaved(contenders, 3)
    row("way", "seconds", "held-out loss", "times sooner")
    for way, own in results.items():
        sooner = spread(results["trainer"][:, 0] / own[:, 0])
        row(way, spread(own[:, 0], ".1f"), spread(own[:, 1], ".3f"), sooner)


if __name__ == "__main__":
    main(little_flux, midi, language_model, trainer)
