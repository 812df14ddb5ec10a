"""Frozen blocks that stay in main memory. With no GPU, a CPU stands in for both memories."""

import json
from collections import Counter
from contextlib import contextmanager

import pytest
import torch

import tunebook as tb
from tests.helpers import assert_same_bits, curve, members
from tunebook.backends.torch.frozen import FrozenLinear
from tunebook.backends.torch.offloading import Offloader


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
    assert members(run.checkpoints()[2]) == members(whole.checkpoints()[2])
    assert curve(run) == curve(whole)
    assert all(layer.offloader for layer in offloaded_layers(run).values())


def test_only_so_many_blocks_are_offloaded_and_the_count_runs_on_into_a_second_expert(film):
    layers = offloaded_layers(tb.fit(film("wan22", steps=1, offloaded_blocks=3)))
    blocks = {name.partition(".attn")[0].partition(".ffn")[0] for name in layers}
    assert blocks == {"blocks.0", "blocks.1", "transformer_2.blocks.0"}


def test_no_offloaded_weight_is_kept_for_the_backward_pass():
    layer = FrozenLinear(torch.ones(64, 32), None, None)
    layer.offload(Offloader(torch.device("cpu")), "blocks.0.weight")
    with torch.autograd.graph.saved_tensors_hooks(lambda _: pytest.fail("kept"), lambda _: None):
        y = layer(x := torch.ones(2, 32, requires_grad=True))
    assert torch.autograd.grad(y.sum(), x)[0].tolist() == [[64] * 32] * 2


@pytest.mark.parametrize("checkpointed", [True, False])
def test_each_block_is_copied_at_most_twice_a_step_and_while_another_works(
    tune, monkeypatch, checkpointed
):
    copy, enter, copies = Offloader._copy, Offloader._enter, []

    def copying(self, block):
        copies.append((block, self._last_two[1]))
        return copy(self, block)

    def entering(self, block):
        enter(self, block)
        assert len(self._fetched) <= 2

    monkeypatch.setattr(Offloader, "_copy", copying)
    monkeypatch.setattr(Offloader, "_enter", entering)
    how = {"offloaded_blocks": 99, "gradient_checkpointing": checkpointed, "backend": "torch"}
    how |= {"evaluate_every": 0, "preview_every": 0}
    tb.fit(tune("flux-dev", "two", steps=2, **how))
    in_two_steps = len(copies)
    tb.fit(tune("flux-dev", steps=3, **how))
    third = copies[2 * in_two_steps :]
    assert max(Counter(block for block, _ in third).values()) <= 2
    assert all(block != at_work for block, at_work in third)


class Stream:
    """Stands for CUDA's. A copy takes place only when its event is waited for, so a weight that is
    used too soon has wrong values."""

    def __init__(self):
        self.queued = []

    def wait_stream(self, _):
        self.queued = []

    def record_event(self):
        return self.queued

    def wait_event(self, event):
        for target, source in event:
            target[:] = source


def test_on_cuda_weights_share_pinned_memory_and_are_used_only_once_they_have_come(monkeypatch):
    side, pieces = Stream(), []

    @contextmanager
    def on_stream(stream):
        with monkeypatch.context() as patch:
            queue = lambda target, source, **_: stream.queued.append((target.zero_(), source))  # noqa: E731
            patch.setattr(torch.Tensor, "copy_", queue)
            yield

    def pinned(count):
        pieces.append(count)
        return torch.empty(count, dtype=torch.uint8)

    monkeypatch.setattr(torch.cuda, "stream", on_stream)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: Stream())
    monkeypatch.setattr("tunebook.backends.torch.offloading.pinned_bytes", pinned)
    offloader = Offloader(torch.device("cpu"))
    offloader._stream = side
    weights = [torch.randn(96, 96).bfloat16() for _ in range(28)]
    fetchers = [offloader.keep(f"{at // 4}", weight) for at, weight in enumerate(weights)]
    for at in [*range(28), *reversed(range(28))] * 3:
        assert torch.equal(fetchers[at](), weights[at])
    assert all(count.bit_count() == 1 for count in pieces)
    assert sum(pieces) < 1.1 * sum(weight.nbytes for weight in weights)


def budget_for(config, **how):
    leanest = {"micro_batch_size": 1, "gradient_checkpointing": True}
    need = tb.plan(config.model_copy(update=leanest | how)).memory["training"]
    return leanest | {"memory_budget": int((need + 1e9) / 0.9) + 10}


@pytest.mark.parametrize(
    ("allowed", "room_for"),
    [
        (False, {}),
        (False, {"offloaded_blocks": 3}),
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
