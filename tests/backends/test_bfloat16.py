"""What precision "auto" means on a CPU. Each test says which instructions the CPU has."""

import json

import pytest
import torch
from torch import nn

import tunebook as tb
from tests.custom.models import DATA
from tests.helpers import FIXTURES, assert_same_bits, edit_json
from tunebook.backends.torch import device, learner
from tunebook.runs import migrate
from tunebook.runs.reader import as_run


@pytest.fixture
def cpu(monkeypatch):
    def having(instructions, fewest_weights=1000):
        monkeypatch.setattr(device, "_FEWEST_FOR_BFLOAT16", fewest_weights)
        for module in (device, learner):
            monkeypatch.setattr(module, "bfloat16_instructions", lambda: instructions)

    return having


def precision(run):
    return as_run(run).checkpoint().environment["precision"]


@pytest.mark.parametrize(
    ("instructions", "width", "given", "expected"),
    [
        ("AVX512-BF16", 200, {"precision": "auto"}, torch.bfloat16),
        ("AVX512-BF16", 100, {"precision": "auto"}, torch.float32),
        ("", 200, {"precision": "auto"}, torch.float32),
        ("AVX512-BF16", 200, {}, torch.float32),
    ],
)
def test_a_users_model_gets_it_where_it_gains(cpu, tmp_path, instructions, width, given, expected):
    dtypes = set()

    def loss(model, batch):
        dtypes.add((outputs := model(batch[0])).dtype)
        return outputs.float().square().mean(1)

    cpu(instructions)
    model = nn.Sequential(nn.Linear(6, width))
    tb.train(model, DATA, loss, out=tmp_path / "run", steps=2, device="cpu", **given)
    assert dtypes == {expected}
    assert model[0].weight.dtype == torch.float32


def test_a_run_in_it_resumes_exactly_and_goes_on_where_there_is_none(cpu, configure, stopped_at):
    cpu("AVX512-BF16")
    auto = {"precision": "auto", "device": "cpu"}
    stopped_at(configure(**auto), 3)
    run = tb.fit(configure(**auto))
    assert_same_bits(run, tb.fit(configure("asked", precision="bfloat16", device="cpu")))
    assert run.config.precision == "auto"
    cpu("")
    with pytest.warns(tb.TunebookWarning, match="precision was bfloat16 and is float32"):
        tb.fit(configure(steps=7, **auto))


def test_a_released_run_keeps_float32_and_adamw_even_from_its_start():
    content = json.loads(next((FIXTURES / "format_7").rglob("run.json")).read_text())
    upgraded = migrate.upgrade_record(content)
    assert (upgraded["may_narrow_on_cpu"], upgraded["defaults"]["optimizer"]) == (False, "adamw")


def test_a_run_that_may_not_narrow_stays_in_float32(cpu, configure, stopped_at):
    cpu("")
    run = stopped_at(config := configure(precision="auto", device="cpu"), 1)
    edit_json(run.folder / "run.json", may_narrow_on_cpu=False)
    cpu("AVX512-BF16")
    assert precision(run.branch(0, config.out.with_name("branch"))) == "float32"


def test_a_run_that_began_in_float32_stays_in_it(cpu, configure, stopped_at, straight):
    cpu("")
    stopped_at(config := configure(precision="auto", device="cpu"), 3)
    cpu("AVX512-BF16")
    run = tb.fit(config)
    assert precision(run) == "float32"
    assert_same_bits(run, straight)
