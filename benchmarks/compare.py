"""How often a comparison names a false winner, how often it finds a true one, and how long it takes
with 1,000 runs."""

import itertools
import os
import shutil
import tempfile
import time
from contextlib import chdir, redirect_stderr
from pathlib import Path

import numpy as np
import torch
from racing import row
from torch import nn

import tunebook as tb
from tunebook.runs.held_out import Terms
from tunebook.runs.significance import Result, judge

TRIALS, EXAMPLES = 2000, 200
CHANCE = np.random.default_rng(2027)


def plain(values):
    return [dict(enumerate(map(Result, setting))) for setting in values]


def normal(count, seeds, gap=0):
    """A run's own noise is 1, and as much again is common to all runs with its seed."""
    values = CHANCE.normal(size=(count, seeds)) + CHANCE.normal(size=seeds)
    values[0] += gap
    return plain(values)


def unequal(count, seeds):
    return plain(CHANCE.normal(size=(count, seeds)) * np.geomspace(1, 10, count)[:, None])


def two_valued(count, seeds):
    values = CHANCE.choice([0.62, 0.96], (count, seeds))
    return plain(values + CHANCE.normal(0, 0.005, values.shape))


def two_equal_leaders(count, seeds):
    values = CHANCE.normal(size=(count, seeds))
    values[:2] += 100
    return plain(values)


def lucky_examples(count, seeds):
    """Each setting has its own luck with each example, which no number of seeds averages out."""
    ease = CHANCE.normal(size=EXAMPLES) + CHANCE.normal(0, 0.5, (count, 1, EXAMPLES))
    right = 1.0 * (ease + CHANCE.normal(0, 0.3, (count, seeds, EXAMPLES)) > -1)
    places, ones = np.arange(EXAMPLES), np.ones(EXAMPLES)
    return [
        {
            seed: Result(own.mean(), Terms(places, places, own, ones))
            for seed, own in enumerate(runs)
        }
        for runs in right
    ]


def simulate():
    sizes = list(itertools.product((2, 5, 20), (3, 5, 10)))
    row("false winners: settings × seeds", *(f"{count} × {seeds}" for count, seeds in sizes))
    for noise in (normal, unequal, two_valued, two_equal_leaders, lucky_examples):
        claims = ([judge(noise(*size), True).is_clear for _ in range(TRIALS)] for size in sizes)
        row(noise.__name__, *(f"{np.mean(found):.1%}" for found in claims))
    for gap in (1, 2, 3, 5):
        verdicts = ([judge(normal(*size, gap), True) for _ in range(TRIALS)] for size in sizes)
        found = ([v.is_clear and v.order[0] == 0 for v in some] for some in verdicts)
        row(f"power at a gap of {gap}", *(f"{np.mean(wins):.0%}" for wins in found))


INPUTS = np.random.default_rng(0).standard_normal((500, 8), np.float32)
DATA = list(zip(INPUTS, (INPUTS[:, 0] * INPUTS[:, 1] > 0).astype(int), strict=True))


def loss(model, batch):
    logits = model(batch[0])
    losses = nn.functional.cross_entropy(logits, batch[1], reduction="none")
    return losses, {"accuracy": logits.argmax(1) == batch[1]}


def train(out, seed, name):
    """`name` changes nothing, so all settings are equal."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 2))
    settings = {"steps": 100, "batch_size": 32, "learning_rate": 0.02, "seed": seed}
    settings |= {"maximize": "accuracy", "keep_checkpoints": 1, "params": {"name": name}}
    return tb.train(model, DATA[:300], loss, out=out, held_out=DATA[300:], **settings)


def timed(action):
    began = time.perf_counter()
    return action(), time.perf_counter() - began


def real_runs():
    """Trains 1,000 runs of one setting under 200 names, and compares them through `tb.compare`."""
    runs = [train(f"runs/{seed}", seed, seed // 5) for seed in range(1000)]
    for count in (2, 5):
        contests = (runs[at : at + 5 * count] for at in range(0, 1000, 5 * count))
        claims = [tb.compare(contest).is_clear for contest in contests]
        row(f"trained runs, {count} settings × 5 seeds", f"{sum(claims)} of {len(claims)}")
    _, reading = timed(lambda: [tb.Run(run.folder).dataframe() for run in runs])
    found, first = timed(lambda: tb.compare("runs"))
    _, table = timed(found.dataframe)
    shutil.rmtree(runs[-1].folder)
    _, changed = timed(lambda: found.best)
    widget, shown = timed(lambda: tb.explore.runs("runs"))
    widget.close()
    _, finding = timed(lambda: train(None, 3, 0))
    row("1,000 runs", "seconds", "against opening each and taking its DataFrame")
    times = {"tb.compare": first, "dataframe()": table, "after a change": changed}
    for name, seconds in (times | {"the widget": shown, "finding a call's run": finding}).items():
        row(name, f"{seconds:.2f}", f"{seconds / reading:.2f}")


if __name__ == "__main__":
    simulate()
    with (
        tempfile.TemporaryDirectory() as folder,
        chdir(folder),
        Path(os.devnull).open("w") as nowhere,
        redirect_stderr(nowhere),
    ):
        real_runs()
