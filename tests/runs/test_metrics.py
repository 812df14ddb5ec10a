import json
import random
from collections import Counter

import numpy as np
import pytest

import tunebook as tb
from tests.helpers import step_line
from tunebook.diffusion.views.batch import usual_losses
from tunebook.runs import metrics
from tunebook.runs.reader import as_run
from tunebook.views import effect, paired, ranking


def lines(log):
    return {int(step): log.line(int(step)) for step in log.table()["step"]}


def test_a_reader_follows_any_mix_of_growth_half_lines_and_cuts(tmp_path):
    chance, log, truth = random.Random(0), metrics.Log(tmp_path, ["timestep"]), {}
    for _ in range(200):
        if chance.random() < 0.3:
            with (tmp_path / metrics.NAME).open("a") as file:
                file.write(json.dumps(step_line(999))[: chance.randint(0, 200)])
            assert log.table()["step"].tolist() == list(truth)
            last = chance.randint(0, len(truth))
            metrics.truncate(tmp_path, last)
            truth = {step: line for step, line in truth.items() if step <= last}
        for _ in range(chance.randint(0, 5)):
            step = len(truth) + 1
            truth[step] = step_line(step, time=chance.randint(10**8, 10**9 - 1))
            metrics.append(tmp_path, truth[step])
        assert lines(log) == truth
        assert log.table()["time"].tolist() == [line["time"] for line in truth.values()]


@pytest.mark.parametrize(
    "damage",
    [
        b"\0\xff\n[]",
        b'{"step":2,"loss":1}',
        *(
            json.dumps(step_line(2) | change).encode()
            for change in (
                *({"loss": None}, {"loss": "1"}, {"loss": float("nan")}, {"step": 1}),
                *({"timestep": 5}, {"example": [0]}, {"seconds": 10**400}),
                {key: [] for key in ("example", "timestep", "example_loss")},
                {key: [1, 2, None] for key in ("example", "timestep", "example_loss")},
                {key: [float("nan")] for key in ("example", "timestep", "example_loss")},
            )
        ),
    ],
    ids=lambda damage: f"{len(damage)} bytes",
)
def test_a_damaged_line_costs_only_itself(tmp_path, damage):
    first, third = (json.dumps(step_line(step)).encode() for step in (1, 3))
    (tmp_path / metrics.NAME).write_bytes(b"\n".join([first, damage, third, b""]))
    metrics.truncate(tmp_path, 3)
    log = metrics.Log(tmp_path, ["timestep"])
    assert lines(log) == {1: step_line(1), 3: step_line(3)}
    assert (log.line(2), log.line(4)) == (None, None)


def test_a_table_stays_as_it_was_while_the_log_grows(tmp_path):
    log, tables = metrics.Log(tmp_path, ["timestep"]), []
    for step in range(1, 70):
        metrics.append(tmp_path, step_line(step))
        tables.append(log.table())
    assert [table["step"].tolist() for table in tables] == [[*range(1, n)] for n in range(2, 71)]


def line_of_size(step, size):
    examples = [10 * step + slot for slot in range(size)]
    losses = [example / 100 for example in examples]
    return step_line(step, example=examples, example_loss=losses, timestep=[step] * size)


@pytest.mark.parametrize("worth_caching", [10**9, 10])
def test_steps_with_different_numbers_of_examples_are_all_kept(
    tmp_path, monkeypatch, worth_caching
):
    monkeypatch.setattr(metrics, "_WORTH_CACHING", worth_caching)
    follower, tables = metrics.Log(tmp_path, ["timestep"]), []
    for step, size in enumerate([3, 4, 3, 2, 3], 1):
        metrics.append(tmp_path, line_of_size(step, size))
        tables += [metrics.Log(tmp_path, ["timestep"]).table(), follower.table()]
    nan = np.nan
    examples = np.array(
        [
            [10, 11, 12, nan],
            [20, 21, 22, 23],
            [30, 31, 32, nan],
            [40, 41, nan, nan],
            [50, 51, 52, nan],
        ]
    )
    for table in tables[-2:]:
        assert table["step"].tolist() == [1, 2, 3, 4, 5]
        np.testing.assert_array_equal(table["example"], examples)
        np.testing.assert_array_equal(table["example_loss"], examples / 100)
        np.testing.assert_array_equal(table["timestep"], examples // 10)
    assert tables[1]["example"].tolist() == [[10, 11, 12]]
    assert follower.line(4) == line_of_size(4, 2)


def test_one_enormous_step_does_not_pad_a_long_log(tmp_path):
    for step in range(1, 1001):
        metrics.append(tmp_path, line_of_size(step, 100_000 if step == 999 else 2))
    assert metrics.Log(tmp_path).table()["example"].shape == (999, 2)


def shorten_steps(run, sizes):
    """Leaves each step its first examples, and returns the steps' lines."""
    every = list(map(json.loads, (run.folder / metrics.NAME).read_text().splitlines()))
    steps = [line for line in every if "loss" in line]
    for line, size in zip(steps, sizes, strict=True):
        line.update({k: v[:size] for k, v in line.items() if isinstance(v, list)})
    (run.folder / metrics.NAME).write_text("".join(json.dumps(line) + "\n" for line in every))
    return steps


def test_the_instruments_count_no_padding(configure):
    sizes, quiet = [2, 1, 2, 1, 2, 3], {"preview_every": 0, "evaluate_every": 0}
    long = tb.fit(configure("long", **quiet))
    short = tb.fit(configure("short", steps=5, learning_rate=0.03, **quiet))
    ours, theirs = shorten_steps(long, sizes), shorten_steps(short, sizes[:5])
    long, short = as_run(long.folder), as_run(short.folder)

    for key in ("example_loss", "timestep"):
        rows = tb.Run(long).metrics()[key]
        assert [row[~np.isnan(row)].tolist() for row in rows] == [line[key] for line in ours]
    seen = Counter(example for line in ours for example in line["example"])
    assert {rank.index: rank.seen for rank in ranking.ranking(long)} == seen
    usual = usual_losses(long.log.table(), 2)
    assert len(usual) == 1
    assert np.isfinite(usual).all()

    gaps = [b["loss"] - a["loss"] for a, b in zip(ours, theirs, strict=False)]
    assert paired.pair(long, short).differences.tolist() == gaps[1:]  # the first step is shared
    before, after = Counter(), Counter()
    for totals, later in ((before, ours[3:5]), (after, theirs[3:5])):
        for line in later:
            for example, loss in zip(line["example"], line["example_loss"], strict=True):
                totals[example] += loss
    changes = {example: after[example] / before[example] - 1 for example in before}
    shifts = {shift.index: shift.change for shift in effect.shifts(long, short)}
    assert shifts == pytest.approx(changes)


def everything(log):
    curves = {**log.numbers(), "score": log.curve("score"), "parts": log.parts("fixed_loss")}
    table = {name: each.tolist() for name, each in log.table().items()}
    return table, {name: [part.tolist() for part in each] for name, each in curves.items()}


def test_a_long_log_is_parsed_once_and_the_cache_never_outlives_a_cut(tmp_path, cache, monkeypatch):
    def opened(worth_caching):
        monkeypatch.setattr(metrics, "_WORTH_CACHING", worth_caching)
        return everything(metrics.Log(tmp_path, ["timestep"]))

    parsed, parse = [], metrics._parse
    monkeypatch.setattr(metrics, "_parse", lambda raw: parsed.append(raw) or parse(raw))
    chance, step = random.Random(0), 0
    for _ in range(40):
        if chance.random() < 0.3:
            metrics.truncate(tmp_path, step := chance.randint(0, step))
        for _ in range(chance.randint(5, 20)):
            named, now = {"a/b": chance.random()}, chance.random()
            metrics.append(tmp_path, step_line(step := step + 1, time=now, metrics=named))
            curves = {"fixed_loss": now, "fixed_loss_parts": [now, 0], "data": step // 30}
            held_out = {"held_out_loss": -now} if step % 3 else {}
            metrics.append(tmp_path, {"step": step, **curves, **held_out})
        for entry in cache.glob("logs/*") if chance.random() < 0.2 else ():
            entry.write_bytes(entry.read_bytes()[:-8] + b"damaged!")
        truth = opened(10**9)
        assert opened(100) == truth
        parsed.clear()
        assert opened(100) == truth
        assert len(parsed) <= step // 3


def test_the_cache_of_a_long_log_does_not_outlive_its_repair(tmp_path, monkeypatch):
    monkeypatch.setattr(metrics, "_WORTH_CACHING", 100)
    for step in range(1, 10):
        metrics.append(tmp_path, step_line(step))
    whole = (file := tmp_path / metrics.NAME).read_bytes()
    file.write_bytes(bytes(8) + whole[8:])
    assert metrics.Log(tmp_path).table()["step"][0] == 2
    file.write_bytes(whole)
    assert metrics.Log(tmp_path).table()["step"][0] == 1


def test_a_long_log_opens_where_no_cache_can_be_written(tmp_path, monkeypatch):
    metrics.append(tmp_path, step_line(1))
    monkeypatch.setenv("TUNEBOOK_CACHE", str(tmp_path / metrics.NAME))
    monkeypatch.setattr(metrics, "_WORTH_CACHING", 10)
    assert metrics.Log(tmp_path).last_step() == 1
