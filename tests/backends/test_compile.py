"""`compile`. One test runs torch's own compiler, and the rest count what is traced for it."""

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import tunebook as tb
from tests.custom.models import DATA, TEXTS, torch_loss, torch_model, torch_values
from tests.helpers import assert_same_bits, distance
from tunebook.backends.torch import compiling

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("compile")]


@pytest.fixture(autouse=True)
def compiler(monkeypatch):
    monkeypatch.delenv("TORCHDYNAMO_DISABLE", raising=False)
    yield
    torch.compiler.reset()


@pytest.fixture
def graphs(monkeypatch):
    """Takes the compiler's place. Holds whether each graph is run for a gradient."""
    found, compile_ = [], torch.compile

    def backend(graph, _inputs):
        found.append(entry := {})

        def call(*inputs):
            entry["trains"] = torch.is_grad_enabled()
            return graph(*inputs)

        return call

    def compiled(function, dynamic, options):
        return compile_(function, dynamic=dynamic, backend=backend)

    monkeypatch.setattr(compiling.torch, "compile", compiled)
    return found


def test_torchs_compiler_gives_the_eager_result_and_leaves_the_model_as_it_was(tmp_path):
    how = {"steps": 4, "batch_size": 4, "evaluate_every": 0, "checkpoint_every": 2}
    eager, compiled = (torch_model(dropout=0.5) for _ in range(2))
    tb.train(eager, DATA, torch_loss, out=tmp_path / "eager", **how)
    before = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    tb.train(compiled, DATA, torch_loss, out=tmp_path / "run", compile=True, **how)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > before
    assert distance(torch_values(compiled), torch_values(eager)) < 1e-4
    assert not any("forward" in vars(layer) for layer in compiled.modules())


def test_blocks_share_their_code_in_every_bucket_and_in_previews(tune, stopped_at, graphs):
    torch._dynamo.config.recompile_limit, limit = 2, torch._dynamo.config.recompile_limit
    try:
        how = {"backend": "torch", "compile": True, "checkpointed_blocks": 1, "preview_every": 2}
        straight = tb.fit(tune("flux-dev", "straight", **how))
    finally:
        torch._dynamo.config.recompile_limit = limit
    # Two kinds of block, in a wide bucket and a tall one. The first block's input has no gradient.
    assert 4 <= sum(graph["trains"] for graph in graphs) <= 6
    assert 2 <= sum(not graph["trains"] for graph in graphs) <= 3
    count = len(graphs)
    stopped_at(tune("flux-dev", **how), 3)
    assert_same_bits(tb.fit(tune("flux-dev", **how)), straight)
    assert len(graphs) == count
    eager = tb.fit(tune("flux-dev", "eager", **how | {"compile": False}))
    assert distance(straight.adapter().weights, eager.adapter().weights) < 1e-4
    assert np.abs(straight.samples().astype(int) - eager.samples()).max() <= 1


def test_quantised_and_offloaded_layers_stay_outside_the_compiled_code(tune, graphs):
    how = {"backend": "torch", "quantize": 8, "steps": 1, "evaluate_every": 0, "preview_every": 0}
    run = tb.fit(tune("flux-schnell", compile=True, **how))
    eager = tb.fit(tune("flux-schnell", "eager", **how))
    assert graphs
    assert run.metrics()["grad_norm"] == pytest.approx(eager.metrics()["grad_norm"], rel=1e-4)


@pytest.mark.parametrize("what", ["losses", "gradients"])
def test_compiled_code_that_computes_something_else_is_refused(tmp_path, graphs, what):
    class Unlucky(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            if not torch.compiler.is_compiling():
                return y
            return y + 1 if what == "losses" else 2 * y - y.detach()

    def loss(model, batch):
        return model(batch[0]).square().mean(1)

    with pytest.raises(tb.TunebookError, match=f"compiled model's {what} differ from the eager"):
        tb.train(Unlucky(6, 3), DATA, loss, out=tmp_path / "run", compile=True, evaluate_every=0)
    assert tb.Run(tmp_path / "run").status.step == 0


def test_a_compiler_that_fails_names_the_cure(tmp_path, monkeypatch):
    def broken(*_):
        raise OSError("no C++ compiler")

    compile_ = torch.compile
    monkeypatch.setattr(compiling.torch, "compile", lambda f, **_: compile_(f, backend=broken))
    with pytest.raises(tb.TunebookError, match=r"(?s)cannot be compiled .*C\+\+.*compile = False"):
        tb.train(torch_model(), DATA, torch_loss, out=tmp_path / "run", compile=True)


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_the_layers_of_a_language_model_share_their_code(tmp_path, graphs, is_checkpointed):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=4, **sizes)

    def loss(model, batch):
        return model(batch["input_ids"]).logits.square().mean((1, 2))

    how = {"steps": 1, "evaluate_every": 0, "compile": True}
    model = transformers.LlamaForCausalLM(config)
    if is_checkpointed:
        model.gradient_checkpointing_enable()
    tb.train(model, TEXTS, loss, out=tmp_path / "run", **how)
    # One for a layer, or else one each for its attention, its perceptron and its norms.
    assert (len(graphs), config.use_cache) == (3 if is_checkpointed else 1, True)
