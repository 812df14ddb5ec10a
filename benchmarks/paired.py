"""How many steps tell two nearby learning rates apart: paired, and with independent seeds."""

import itertools
import tempfile
from contextlib import chdir

import numpy as np
from racing import CORGI, DDPM

import tunebook as tb
from tunebook.views.paired import Pair, gap

RATES, SEEDS, STEPS = (1e-3, 1.5e-3), range(3), 100


def losses(seed):
    """Returns each rate's losses."""
    keys = {"steps": STEPS, "schedule": "constant", "learning_rate": RATES[0], "seed": seed}
    keys |= {"precision": "float32"}
    keys |= dict.fromkeys(("evaluate_every", "preview_every", "checkpoint_every"), 0)
    run = tb.fit(tb.Config(model=DDPM, data=CORGI, out=f"{seed}", **keys), progress=False)
    other = run.branch(0, f"{seed}-faster", learning_rate=RATES[1], progress=False)
    return [each.metrics()["loss"] for each in (run, other)]


def steps_needed(differences, sign):
    """Returns the step from which the comparison's verdict is right and stays so, if any."""
    steps = np.arange(1, len(differences) + 1)
    gaps = (gap(Pair(steps[:n], differences[:n], (steps, steps))) for n in steps)
    is_right = [each.is_clear and each.mean * sign > 0 for each in gaps]
    return int(steps[np.logical_not(is_right)][-1]) + 1 if is_right[-1] else None


def main():
    every = np.array([losses(seed) for seed in SEEDS])
    paired = every[:, 1] - every[:, 0]
    independent = np.array([every[b, 1] - every[a, 0] for a, b in itertools.permutations(SEEDS, 2)])
    effect = paired[:, STEPS // 2 :].mean()
    print(f"Over the later half, the loss is {every[:, 0, STEPS // 2 :].mean():.4f} at {RATES[0]}")
    print(f"and differs by {effect:+.5f} at {RATES[1]}")
    for name, own in (("paired", paired), ("independent", independent)):
        deviation = np.sqrt(own[:, STEPS // 2 :].var(axis=1, ddof=1).mean())
        needed = [steps_needed(each, np.sign(effect)) for each in own]
        print(f"{name}: needed {[each or f'over {STEPS}' for each in needed]}")
        print(f"  a step's difference varies by {deviation:.5f}")
        if None in needed:
            projected = 2 * (1.96 * deviation / effect) ** 2  # a verdict takes half the steps
            print(f"  at that spread and that effect, it would take {projected:,.0f} steps")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        main()
