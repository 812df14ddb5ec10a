"""A run without a budget fits the memory that is free, and goes on when a step runs out."""

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import tunebook as tb
from tests.helpers import assert_same_bits
from tunebook.backends.torch import frozen, passes, tensors
from tunebook.backends.torch.frozen import FrozenLinear
from tunebook.diffusion import memory, models, parts

LOOKS = {"steps": 3, "evaluate_every": 3, "preview_every": 3, "preview_count": 2}


@pytest.fixture
def recomputed(monkeypatch):
    """The blocks that a run has checkpointed."""
    blocks, checkpoint = set(), parts.checkpoint.checkpoint

    def noting(call, *given, **named):
        blocks.add(call.__self__)
        return checkpoint(call, *given, **named)

    monkeypatch.setattr(parts.checkpoint, "checkpoint", noting)
    return blocks


@pytest.fixture
def card(monkeypatch):
    """Has the CPU pass for a GPU with room for so many bytes."""
    for module in ("backends.torch.device", "diffusion.memory", "diffusion.budget"):
        monkeypatch.setattr(f"tunebook.{module}.has_own_memory", lambda _: True)
    return lambda room: monkeypatch.setattr(memory, "free", lambda _: int((room + 1e9) / 0.9) + 9)


def need(config, **plan):
    stages = tb.plan(config.model_copy(update={"offloaded_blocks": 0} | plan)).memory
    return stages["training"]


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_the_free_memory_decides_what_is_recomputed_and_changes_no_bit(
    tune, card, recomputed, precision
):
    def config(name):
        return tune("flux-dev", name, precision=precision, **LOOKS)

    card(10**10)
    roomy = tb.fit(config("roomy"))
    assert not recomputed
    card(need(config("some"), checkpointed_blocks=2))
    assert (
        "To fit the memory that is free now: checkpointed_blocks = 2"
        in tb.plan(config("some")).notes
    )
    assert_same_bits(tb.fit(config("some")), roomy)
    assert len(recomputed) == 2
    card(0)
    assert_same_bits(run := tb.fit(config("tight")), roomy)
    assert any(isinstance(layer, FrozenLinear) for layer in run.at(1).model.modules())


def test_a_setting_of_the_user_stands(tune, recomputed):
    tb.fit(tune("flux-dev", "default", **LOOKS))
    assert not recomputed
    tb.fit(tune("flux-dev", gradient_checkpointing=True, **LOOKS))
    assert recomputed


def test_main_memory_is_shared_and_a_container_limits_it(configure, tmp_path, monkeypatch):
    (limit := tmp_path / "memory.max").write_text("max")
    monkeypatch.setattr(memory, "_CONTAINER_LIMITS", [limit])
    config = configure(device="cpu", backend="torch")
    assert 0 < memory.free(config) <= memory.main_memory() // 2
    limit.write_text("1000")
    assert memory.free(config) <= 500


def running_out(monkeypatch, is_too_large):
    """Has a pass fail at the end of its backward pass, where half a step's gradient is there."""
    backward = passes.backward

    def failing(task, model, *rest):
        measured = backward(task, model, *rest)
        if is_too_large(model):
            raise torch.OutOfMemoryError("CUDA out of memory")
        return measured

    monkeypatch.setattr(passes, "backward", failing)


@pytest.mark.parametrize("family", ["flux-dev", "sdxl"])
def test_a_step_that_runs_out_is_taken_again_with_the_next_plan(tune, card, monkeypatch, family):
    card(10**10)
    straight, calls = tb.fit(tune(family, "straight", **LOOKS)), iter(range(1000))

    def until_offloaded(model):
        return next(calls) and not any(isinstance(x, FrozenLinear) for x in model.modules())

    running_out(monkeypatch, until_offloaded)
    with pytest.warns(tb.TunebookWarning, match="taken again with checkpointed_blocks") as told:
        assert_same_bits(tb.fit(tune(family, **LOOKS)), straight)
    assert any("offloaded_blocks" in str(each.message) for each in told)


@pytest.mark.filterwarnings("ignore:A pass ran out of memory")
def test_when_no_plan_is_left_the_error_advises_what_would_change_bits(tune, card, monkeypatch):
    card(10**10)
    running_out(monkeypatch, lambda _: True)
    with pytest.raises(tb.TunebookError, match="in training; resume with micro_batch"):
        tb.fit(tune("flux-dev", **LOOKS))


def test_offloading_a_loaded_model_frees_its_weights(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "cpu", torch.Tensor.clone)  # as from a GPU
    model = torch.nn.ModuleDict({"blocks": torch.nn.ModuleList([torch.nn.Linear(32, 32)])})
    expected = model.requires_grad_(False).blocks[0](x := torch.ones(1, 32))
    memory_of_weight = StorageWeakRef(model.blocks[0].weight.untyped_storage())
    snapshot = tensors.Snapshot(model)
    frozen.offload(model, ["blocks.0.weight"])
    assert memory_of_weight.expired()
    snapshot.restore()
    assert torch.equal(model.blocks[0](x), expected)


def test_a_model_that_fits_once_it_is_offloaded_is_downloaded(tune, card, monkeypatch):
    config = tune("flux-dev", batch_size=1, gradient_checkpointing=True)
    card(room := need(config, offloaded_blocks=99))
    monkeypatch.setattr(memory.Footprint, "needs", _training_alone(memory.Footprint.needs))
    monkeypatch.setattr(memory, "available", lambda _: ("a small card", room))
    monkeypatch.setattr(models, "lacks_weights", lambda *_: True)
    assert tb.fit(config).status.state == "finished"
    with pytest.raises(tb.TunebookError, match="no weights were downloaded"):
        tb.fit(config.model_copy(update={"out": f"{config.out} whole", "offloaded_blocks": 0}))


def _training_alone(needs):
    return lambda *given: {"training": needs(*given)["training"]}
