"""`tb.compare`: which setting leads, and whether that is more than noise."""

import itertools
import shutil

import mpmath
import numpy as np
import pytest
import torch
from torch import nn

import tunebook as tb
from tunebook.custom import fingerprints
from tunebook.runs.held_out import Terms
from tunebook.runs.significance import ERROR_RATE, Result, judge, lead, t_quantile

_CHANCE = np.random.default_rng(0)
INPUTS = _CHANCE.standard_normal((160, 4), np.float32)
EXAMPLES = list(zip(INPUTS, (INPUTS[:, 0] > INPUTS[:, 1]).astype(int), strict=True))


def experiment(out, learning_rate, seed=0, smoothing=0.0, **more):
    def loss(model, batch):
        logits, labels = model(batch[0]), batch[1]
        losses = nn.functional.cross_entropy(
            logits, labels, reduction="none", label_smoothing=smoothing
        )
        return losses, {"accuracy": logits.argmax(1) == labels}

    torch.manual_seed(seed)
    values = {"data": EXAMPLES[:60], "held_out": EXAMPLES[60:], "steps": 12, "batch_size": 20}
    values |= {"checkpoint_every": 4, "learning_rate": learning_rate, "seed": seed}
    return tb.train(nn.Linear(4, 2), loss=loss, out=out, progress=False, **values | more)


@pytest.fixture
def grid(tmp_path):
    def train(rates, seeds=range(4), name="", **more):
        return [
            experiment(tmp_path / f"{name}{rate}-{seed}", rate, seed, **more)
            for rate in rates
            for seed in seeds
        ]

    return train


def t_tail(value, freedom):
    return float(mpmath.betainc(freedom / 2, 0.5, 0, freedom / (freedom + value**2), True)) / 2


@pytest.mark.parametrize("freedom", [1, 2, 2.7, 9, 150])
@pytest.mark.parametrize("tail", [0.025, 0.004, 4e-5])
def test_quantiles_are_students(tail, freedom):
    assert t_tail(t_quantile(tail, freedom), freedom) == pytest.approx(tail, rel=0.02)


def results(values, first=0):
    return {seed: Result(value) for seed, value in enumerate(values, first)}


def test_leads_are_those_of_the_paired_test_and_of_welchs():
    # Student's data on sleep, for which R's t.test gives these.
    first = [0.7, -1.6, -0.2, -1.2, -0.1, 3.4, 3.7, 0.8, 0.0, 2.0]
    second = [1.9, 0.8, 1.1, 0.1, -0.1, 4.4, 5.5, 1.6, 4.6, 3.4]
    paired, apart = (lead(results(second), results(first, start)) for start in (0, 10))
    assert (paired.size, paired.margin(0.025)) == pytest.approx((1.58, 0.8799), abs=1e-3)
    assert (apart.freedom, apart.margin(0.025)) == pytest.approx((17.776, 1.7855), abs=1e-3)


def simulated(chance, kind, count, seeds, gap=0):
    """Settings that are equal, but for the first's `gap`."""
    if kind == "either works or fails":
        values = chance.choice([0.62, 0.96], (count, seeds)) + chance.normal(
            0, 0.005, (count, seeds)
        )
        return [results(row) for row in values]
    if kind == "unequal spreads":
        return [results(chance.normal(gap * (at == 0), 1 + at, seeds)) for at in range(count)]
    # Each setting has its own luck with each example, which no number of seeds averages out.
    luck = chance.normal(0, 1, 60) + chance.normal(0, 1, (count, 1, 60))
    right = (
        luck
        + chance.normal(0, 0.3, (count, seeds, 60))
        + gap * (np.arange(count) == 0)[:, None, None]
        > -1
    )
    places, ones = np.arange(60), np.ones(60)
    return [
        {
            seed: Result(row.mean(), Terms(places, places, row * 1.0, ones))
            for seed, row in enumerate(rows)
        }
        for rows in right
    ]


@pytest.mark.parametrize("kind", ["either works or fails", "unequal spreads", "lucky examples"])
def test_equal_settings_seldom_get_a_clear_winner(kind):
    chance = np.random.default_rng(1)
    for count, seeds in ((2, 2), (2, 3), (2, 8), (8, 3)):
        claims = [judge(simulated(chance, kind, count, seeds), True).is_clear for _ in range(400)]
        assert np.mean(claims) <= 0.05, (count, seeds)


def test_a_real_gap_is_found_and_the_best_is_seldom_ruled_out():
    chance = np.random.default_rng(2)
    verdicts = [judge(simulated(chance, "examples", 4, 5, gap=2), True) for _ in range(100)]
    assert np.mean([verdict.is_clear and verdict.order[0] == 0 for verdict in verdicts]) > 0.7
    verdicts = [judge(simulated(chance, "unequal spreads", 12, 3, 0.01), True) for _ in range(200)]
    kept = [0 in (verdict.order[0], *verdict.contenders) for verdict in verdicts]
    assert np.mean(kept) >= 1 - ERROR_RATE - 0.015


def test_a_metric_of_whole_batches_is_as_noisy_as_its_batches():
    means, passes = np.random.default_rng(0).normal(0, 1, (2, 10)), np.arange(500) // 50
    terms = (Terms(np.arange(500), passes, row[passes], np.ones(500)) for row in means)
    found = lead(*({0: Result(each.values.mean(), each)} for each in terms))
    assert found.variance == pytest.approx((means[0] - means[1]).var(ddof=1) / 10)


def test_seeds_are_grouped_and_a_clear_lead_is_said(grid, tmp_path):
    runs = grid([1e-4, 0.2])
    found = tb.compare(tmp_path, "held_out_accuracy")
    assert (found.best, found.is_clear) == ({"learning_rate": 0.2}, True)
    best = np.array([run.dataframe()["held_out_accuracy"][1:].max() for run in runs]).reshape(2, 4)
    assert (
        f"learning_rate=0.2 is best, with held_out_accuracy {best[1].mean():.4g}" in found.verdict
    )
    assert f"{best[1].mean() - best[0].mean():.2g} behind" in found.verdict
    assert "paired on 4 seeds and 100 held-out examples" in found.verdict
    table = found.dataframe()
    assert list(table.columns[:3]) == ["seed", "learning_rate", "held_out_accuracy"]
    assert table.loc[[run.folder.name for run in runs], "held_out_accuracy"].tolist() == (
        best.ravel().tolist()
    )
    assert table["learning_rate"].tolist() == [0.2] * 4 + [1e-4] * 4
    assert found.runs[0].folder == runs[4 + best[1].argmax()].folder
    assert tb.compare(runs, "accuracy", higher_is_better=False).best == {"learning_rate": 1e-4}

    grid([0.2001])  # it follows the folder
    assert (len(found.dataframe()), found.is_clear) == (12, False)
    assert "tie" in found.verdict
    assert "0.0001" not in found.verdict


def test_one_seed_never_decides_and_copies_are_not_seeds(grid, tmp_path):
    for run in grid([1e-4, 0.2], [0]):
        for copy in "abc":
            shutil.copytree(run.folder, f"{run.folder}{copy}")
    found = tb.compare(tmp_path)
    assert (found.best, found.is_clear, found.metric) == (
        *({"learning_rate": 0.2}, False, "held_out_loss"),
    )
    assert "may be the setting or the seed" in found.verdict


def test_losses_of_different_functions_never_compete_and_their_accuracies_do(grid, tmp_path):
    grid([1e-4], range(7), "plain")
    grid([0.2], range(7), "smooth", smoothing=0.5)
    by_loss = tb.compare(tmp_path, "held_out_loss")
    assert (by_loss.best, by_loss.is_clear) == (None, False)
    assert "differ in loss" in by_loss.verdict
    usual = tb.compare(tmp_path)
    assert (usual.metric, usual.is_clear) == ("held_out_accuracy", True)
    assert usual.best == {"smoothing": 0.5, "learning_rate": 0.2}


def test_other_training_data_competes_and_other_held_out_data_does_not(grid):
    usual = grid([0.2], [0], params={"data": "all"})
    fewer = grid([0.2], [0], "fewer", data=EXAMPLES[:3], params={"data": "few"})
    assert tb.compare(usual + fewer).best == {"params.data": "all"}
    assert tb.compare(usual + fewer, "fixed_loss").best is None
    assert tb.compare(usual + grid([0.1], [0], held_out=EXAMPLES[70:]), "accuracy").best is None


def test_folds_are_repeats_though_each_has_its_own_examples(tmp_path):
    for fold in range(4):
        turned = EXAMPLES[40 * fold :] + EXAMPLES[: 40 * fold]
        parts = {"data": turned[40:], "held_out": turned[:40], "params": {"fold": fold}}
        for rate in (1e-4, 0.2):
            experiment(tmp_path / f"{rate}-{fold}", rate, **parts)
    found = tb.compare(tmp_path, over="fold")
    assert (found.best, found.is_clear) == ({"learning_rate": 0.2}, True)
    assert "paired on 4 folds" in found.verdict
    assert tb.compare(tmp_path).best is None
    with pytest.raises(tb.TunebookError, match=r'no run has a setting called "flod"; .* fold'):
        tb.compare(tmp_path, over="flod")


def test_a_run_that_did_not_finish_is_not_called_worse_and_a_failure_counts(grid, tmp_path):
    runs = grid([1e-4, 0.2], range(5))
    (stopped,) = grid([0.3], [0])
    stopped.checkpoints()[12].unlink()
    found = tb.compare(tmp_path, "accuracy")
    assert (found.is_clear, found.runs[-1].folder) == (False, stopped.folder)
    assert "more than noise" in found.verdict
    assert "Not ranked: 1 run stopped" in found.verdict
    assert "learning_rate=0.3" not in found.verdict
    shutil.rmtree(stopped.folder)
    assert found.is_clear
    (runs[-1].folder / "status.json").write_text('{"state": "failed"}')
    assert not found.is_clear
    assert "one of its runs failed" in found.verdict


def test_a_metric_must_be_known_and_have_a_direction(grid, tmp_path):
    grid([0.1, 0.2], [0], evaluate=lambda model: {"norm": model.weight.norm()})
    with pytest.raises(tb.TunebookError, match=r"nearest valid names are .*held_out_accuracy"):
        tb.compare(tmp_path, "held_out_acuracy")
    with pytest.raises(tb.TunebookError, match="higher_is_better"):
        tb.compare(tmp_path, "norm")
    assert tb.compare(tmp_path, "norm", higher_is_better=True).best == {"learning_rate": 0.2}
    grid([0.3], [0], evaluate=lambda model: {"norm": model.weight.abs().sum()})
    assert tb.compare(tmp_path, "norm", higher_is_better=True).best is None


def test_a_damaged_run_costs_only_its_own_row(grid, tmp_path):
    *_, last = grid([0.1, 0.2, 0.3], [0])
    (last.folder / "run.json").write_text('{"tunebook_format": 9, ')
    found = tb.compare(tmp_path)
    assert (len(found.runs), f"Left out: {last.folder}" in found.verdict) == (2, True)


def test_an_edit_that_came_with_a_new_seed_is_no_repeat(grid):
    runs = [grid([0.1], [seed], smoothing=seed / 4)[0] for seed in range(3)]
    assert tb.compare(runs, "held_out_loss").best is None
    runs = [grid([0.1], [seed], "n", data=EXAMPLES[: 9 + 30 * seed])[0] for seed in range(2)]
    assert list(tb.compare(runs).best) == ["data"]


def test_examples_that_each_seed_draws_do_not_split_a_setting(tmp_path):
    for size, seed in itertools.product((4, 40), range(3)):
        data = EXAMPLES[seed : seed + size]
        experiment(tmp_path / f"{size}-{seed}", 0.1, seed, data=data, params={"size": size})
    found = tb.compare(tmp_path)
    assert (list(found.best), "paired on 3 seeds" in found.verdict) == (["size"], True)


def test_other_initial_weights_with_the_same_seed_are_not_averaged(grid, tmp_path, monkeypatch):
    grid([1e-4, 0.01], [0])
    monkeypatch.setattr(torch, "manual_seed", lambda seed: torch.default_generator.manual_seed(7))
    other = grid([1e-4], [0], "other")[0]
    found = tb.compare(tmp_path)
    assert set(found.best) == {"learning_rate", "initial weights"}
    assert f"{found.dataframe()['held_out_loss'].min():.4g}" in found.verdict
    assert "initial weights" in tb.compare([other, tmp_path / "0.01-0"]).verdict


def test_examples_are_paired_whatever_the_batch_size(grid):
    runs = grid([0.1], range(3)) + grid([0.1], range(3), "small", batch_size=7)
    assert "paired on 3 seeds and 100 held-out examples" in tb.compare(runs).verdict


def test_many_splits_of_one_dataset_are_not_taken_for_new_data():
    chance, claims = np.random.default_rng(3), []
    for _ in range(300):
        luck = chance.normal(size=(2, 100))  # of two equal settings, on each example there is
        splits = [chance.permutation(100)[:20] for _ in range(15)]
        settings = [
            {seed: Result(own[split].mean(), resplit=20 / 80) for seed, split in enumerate(splits)}
            for own in luck
        ]
        claims.append(judge(settings, True).is_clear)
    assert np.mean(claims) <= 0.05


def test_slow_data_is_told_apart_however_much_of_it_each_run_read(grid, monkeypatch):
    runs = grid([0.1], [0])
    monkeypatch.setattr(fingerprints, "_SECONDS", 0)
    assert tb.compare(runs + grid([0.2], [0])).best
    assert tb.compare(runs + grid([0.3], [0], held_out=EXAMPLES[:100])).best is None


def test_a_folder_stands_for_the_sweeps_in_it_too(grid, tmp_path):
    grid([0.1], [0]), grid([0.2, 0.3], [0], "sweep/")
    assert len(tb.compare(tmp_path).runs) == 3


def test_a_difference_of_rounding_is_a_tie(grid):
    found = tb.compare(grid([0.01, 0.01 + 1e-10], range(3)))
    assert (found.verdict.startswith("A tie"), found.is_clear) == (True, False)


def test_a_run_of_another_job_leaves_the_verdict_on_corrected_data(configure, tmp_path):
    corrected = [(EXAMPLES[0][0], 1 - EXAMPLES[0][1]), *EXAMPLES[1:60]]
    runs = [experiment(tmp_path / "old", 0.1), experiment(tmp_path / "new", 0.1, data=corrected)]
    alone = tb.compare(runs).verdict
    assert "old with data=60 examples (version 1)" in alone
    assert "new with data=60 examples (version 2)" in alone
    beside = tb.compare([*runs, tb.fit(configure(held_out_share=0.2))], "held_out_loss").verdict
    assert "Among 2 settings that compare" in beside
