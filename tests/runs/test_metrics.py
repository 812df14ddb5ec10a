import json
import random

import pytest

from tests.helpers import step_line
from tunebook.runs import metrics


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
                {key: [1] for key in ("example", "timestep", "example_loss")},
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
