"""Frozen blocks that stay in main memory. With no GPU, a CPU stands in for both memories."""

import json

import pytest
import torch

import tunebook as tb
from tests.helpers import assert_same_bits, distance
from tunebook.backends.torch.frozen import FrozenLinear
from tunebook.runs.reader import as_run


@pytest.fixture(autouse=True)
def on_a_card(monkeypatch):
    for module in ("backends.torch.device", "diffusion.memory", "diffusion.budget"):
        monkeypatch.setattr(f"tunebook.{module}.has_own_memory", lambda _: True)


def offloaded_layers(run):
    model = run.at(1).model
    return {name: x for name, x in model.named_modules() if isinstance(x, FrozenLinear)}


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("flux-dev", {}),
        ("flux-dev", {"quantize": 4, "gradient_checkpointing": False}),
        ("qwen-image", {"precision": "bfloat16"}),
        ("z-image", {}),
        ("sdxl", {}),
    ],
    ids=str,
)
def test_the_gradients_are_unchanged(tune, family, changes):
    whole = tb.fit(tune(family, "whole", steps=2, **changes))
    run = tb.fit(tune(family, steps=2, offloaded_blocks=99, **changes))
    for column in ("example_loss", "grad_norm"):
        assert run.metrics()[column] == pytest.approx(whole.metrics()[column], rel=1e-6)
    assert distance(*(as_run(each).checkpoint().state.optimizer for each in (run, whole))) < 1e-6
    assert {layer.stored.device.type for layer in offloaded_layers(run).values()} == {"cpu"}


def test_only_so_many_blocks_are_offloaded_and_the_count_runs_on_into_a_second_expert(film):
    layers = offloaded_layers(tb.fit(film("wan22", steps=1, offloaded_blocks=3)))
    blocks = {name.partition(".attn")[0].partition(".ffn")[0] for name in layers}
    assert blocks == {"blocks.0", "blocks.1", "transformer_2.blocks.0"}


def test_no_offloaded_weight_is_kept_for_the_backward_pass():
    layer = FrozenLinear(torch.ones(64, 32), None, None, is_offloaded=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda _: pytest.fail("kept"), lambda _: None):
        y = layer(x := torch.ones(2, 32, requires_grad=True))
    assert torch.autograd.grad(y.sum(), x)[0].tolist() == [[64] * 32] * 2


def budget_for(config, **how):
    leanest = {"micro_batch_size": 1, "gradient_checkpointing": True}
    need = tb.plan(config.model_copy(update=leanest | how)).memory["training"]
    return leanest | {"memory_budget": int((need + 1e9) / 0.9) + 10}


@pytest.mark.parametrize(
    ("allowed", "room_for"),
    [
        (False, {}),
        (False, {"offloaded_blocks": 2}),
        (True, {}),
        (True, {"quantize": 8}),
        (True, {"quantize": 4}),
        (True, {"quantize": 4, "offloaded_blocks": 3}),
    ],
    ids=str,
)
def test_a_budget_changes_the_weights_as_little_as_fits(tune, allowed, room_for):
    size = budget_for(tune("flux-schnell"), **room_for)
    plan = tb.plan(tune("flux-schnell", **size, allow_quantize=allowed))
    assert {
        k: v for k, v in plan.chosen.items() if k in ("quantize", "offloaded_blocks")
    } == room_for
    assert not [each for each in plan.warnings if each.startswith("training")]


def test_a_run_keeps_to_that_choice_through_a_resume(tune, stopped_at):
    how = {"quantize": 4, "offloaded_blocks": 3}
    asked = budget_for(tune("flux-schnell"), **how) | {"allow_quantize": True}
    run = stopped_at(config := tune("flux-schnell", **asked), 2)
    chosen = json.loads((run.folder / "run.json").read_text())["memory_fit"]["chosen"]
    assert chosen.items() > how.items()
    assert_same_bits(tb.fit(config), tb.fit(tune("flux-schnell", "straight", **chosen)))


def test_a_budget_never_offloads_a_model_that_stays_whole(configure):
    assert set(tb.plan(configure(memory_budget="1 GB")).chosen) == {
        "micro_batch_size",
        "checkpointed_blocks",
    }
