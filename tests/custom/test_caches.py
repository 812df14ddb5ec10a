"""A buffer that a layer grows as it runs stays in step with the attribute that has its length."""

from functools import partial

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import tunebook as tb
from tests.custom.models import mlx_model
from tests.helpers import ON_MLX

KEYS = {"steps": 6, "batch_size": 1, "optimizer": torch.optim.SGD, "learning_rate": 0.1}
TEXTS = [np.arange(length) for length in (20, 12, 4, 16, 10, 14)]


def llama():
    """Its frequencies are for the longest text since the last one of under 8 tokens."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 1, "max_position_embeddings": 8, "initializer_range": 0.3}
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, rope_parameters=rope))


def text_loss(model, ids):
    return model(ids, labels=ids).loss[None]


def test_dynamic_rope_trains_as_in_a_plain_loop_and_resumes(train):
    keys = KEYS | {"data": TEXTS, "loss": text_loss, "held_out": [np.arange(30), np.arange(3)]}
    keys["sample"] = lambda model: text_loss(model, torch.arange(25)[None].to(model.device)).item()
    run = train(llama(), name="straight", **keys)
    plain, losses = llama(), []
    optimizer = torch.optim.SGD(plain.parameters(), 0.1)
    for step in range(1, 7):
        optimizer.zero_grad()
        (loss := text_loss(plain, torch.tensor(TEXTS[run.batch(step).indices[0]])[None])).backward()
        optimizer.step()
        losses.append(loss.item())
    assert run.metrics()["loss"] == pytest.approx(losses, rel=1e-4)
    for steps in (2, 4, 6):
        resumed = train(llama(), **keys | {"steps": steps})
    assert resumed.metrics()["loss"].tolist() == run.metrics()["loss"].tolist()


def growing(framework):
    """Returns a layer whose every output depends on the longest input that it has seen."""
    if framework == "torch":

        class Growing(nn.Module):
            def __init__(self):
                super().__init__()
                self.weight, self.length = nn.Parameter(torch.ones(1)), 2
                self.register_buffer("table", torch.full([2], 2.0), persistent=False)

            def forward(self, x):
                if (length := x.shape[1]) > self.length:
                    self.length, self.table = length, self.table.new_full([length], length)
                return self.weight * x * self.table[:length]

        return Growing()
    mlx_model()
    import mlx.core as mx
    from mlx.nn import Module

    class MlxGrowing(Module):
        def __init__(self):
            super().__init__()
            self.weight, self.length, self.table = mx.ones(1), 2, mx.full([2], 2.0)
            self.freeze(keys="table")

        def __call__(self, x):
            if (length := x.shape[1]) > self.length:
                self.length, self.table = length, mx.full([length], float(length))
            return self.weight * x * self.table[:length]

    return MlxGrowing()


@pytest.mark.parametrize("framework", ["torch", pytest.param("mlx", marks=ON_MLX)])
def test_a_cache_grows_only_with_the_training_examples_and_resumes(train, framework):
    data = [np.ones(length, np.float32) for length in (3, 4, 5, 6, 7, 8)]
    keys = {"batch_size": 1, "learning_rate": 1e-9, "held_out": [np.ones(20, np.float32)]}
    keys |= {"data": data, "loss": lambda model, x: model(x).mean(1)}
    for steps in (2, 4, 6):
        run = train(growing(framework), steps=steps, **keys)
    longest = np.maximum.accumulate([len(data[run.batch(n).indices[0]]) for n in range(1, 7)])
    assert run.metrics()["loss"] == pytest.approx(longest)
    moment = run.at(
        1, model=growing(framework), **{k: keys[k] for k in ("data", "loss", "held_out")}
    )
    assert moment.grad_norm == pytest.approx(longest[0])
    assert moment.loss().tolist() == pytest.approx([longest[0]])


@pytest.mark.parametrize("make", [llama, partial(growing, "torch")])
def test_a_trained_model_is_set_back_and_loaded_with_its_cache_in_step(train, make):
    def loss(model, ids):
        return text_loss(model, ids) if make is llama else model(ids).mean(1)

    run = train(model := make(), **KEYS | {"learning_rate": 1e-3}, data=TEXTS, loss=loss)
    for step, logged in enumerate(run.metrics()["loss"], 1):
        assert run.at(step).losses == pytest.approx([logged])
    loaded = run.load_into(make())
    for ids in (torch.arange(length)[None] for length in (9, 18, 3, 12)):
        assert loss(loaded, ids).tolist() == pytest.approx(loss(model.cpu(), ids).tolist())


@pytest.mark.parametrize("framework", ["torch", pytest.param("mlx", marks=ON_MLX)])
@pytest.mark.parametrize("every", [0, 1], ids=["before any checkpoint", "after one"])
def test_a_call_that_fails_leaves_a_cache_in_step_for_the_next(train, framework, every, tmp_path):
    def loss(model, x):
        losses = model(x).mean(1)
        if x.shape[1] > 2:
            raise ValueError
        return losses

    keys = {"batch_size": 1, "steps": 4, "evaluate_every": 0, "checkpoint_every": every}
    keys |= {"data": [np.ones(length, np.float32) for length in (2, 2, 2, 5)], "loss": loss}
    with pytest.raises(tb.TunebookError):
        train(model := growing(framework), **keys)
    assert bool(tb.Run(tmp_path / "run").checkpoints()) == bool(every)
    assert (model.length, model.table.tolist()) == (2, [2, 2])
