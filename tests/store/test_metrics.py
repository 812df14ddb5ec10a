import random

from tunebook.store import metrics


def test_a_reader_follows_any_mix_of_growth_half_lines_and_cuts(tmp_path):
    chance, log, truth = random.Random(0), metrics.Log(tmp_path), {}
    for _ in range(200):
        if chance.random() < 0.3:
            with (tmp_path / metrics.NAME).open("a") as file:
                file.write('{"step":999,"loss":1}'[: chance.randint(0, 21)])
            assert list(log.steps()) == list(truth)
            last = chance.randint(0, len(truth))
            metrics.truncate(tmp_path, last)
            truth = {step: line for step, line in truth.items() if step <= last}
        for _ in range(chance.randint(0, 5)):
            step = len(truth) + 1
            truth[step] = {"step": step, "loss": 0.5, "time": chance.randint(10**8, 10**9 - 1)}
            metrics.append(tmp_path, truth[step])
        assert log.steps() == truth


def test_a_damaged_line_costs_only_itself(tmp_path):
    (tmp_path / metrics.NAME).write_bytes(b'{"step":1,"loss":1}\n\0\xff\n[]\n{"step":3,"loss":1}\n')
    metrics.truncate(tmp_path, 3)
    assert list(metrics.Log(tmp_path).steps()) == [1, 3]
