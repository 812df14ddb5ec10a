"""A format 8 run of a compiled classifier, whose head stayed frozen. Never regenerate it."""

import json
import shutil

import pytest
import torch
import transformers

import tunebook as tb
from tests.helpers import FIXTURES, distance

STORED = FIXTURES / "format_8" / "compiled-classifier"
DATA = [(torch.tensor([1 + n % 5, 2 + n % 3, 7 - n]), n % 2) for n in range(7)]

pytestmark = [
    pytest.mark.filterwarnings("ignore:Since the checkpoint", "ignore:.*going back"),
    pytest.mark.usefixtures("untraced"),
]


def classifier():
    sizes = {"vocab_size": 8, "hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=1, pad_token_id=0)
    model = transformers.LlamaForSequenceClassification(config)
    for weight in model.parameters():
        weight.data = (torch.arange(weight.numel()) % 7 - 2.5).view(weight.shape) / 4
    return model


def loss(model, batch):
    return torch.nn.functional.cross_entropy(model(batch[0]).logits, batch[1], reduction="none")


def optimizer(model):
    groups = [{"params": model.model.parameters()}, {"params": model.score.parameters()}]
    return torch.optim.SGD(groups, lr=0.5, momentum=0.9)


def compiled_classifier():
    """Its last norm is compiled, and so is all of it."""
    model = classifier()
    model.model.norm = torch.compile(model.model.norm, backend="eager")
    return torch.compile(model, backend="eager")


def train(out):
    length = {"steps": 4, "batch_size": 3, "checkpoint_every": 2, "device": "cpu"}
    keys = length | {"targets": ["v_proj"], "rank": 2, "optimizer": optimizer}
    return tb.train(compiled_classifier(), DATA, loss, out=out, **keys)


def test_it_resumes_and_replays_with_its_head_frozen(tmp_path):
    stored, copy = tb.Run(STORED), shutil.copytree(STORED, tmp_path / "run")
    (copy / "_checkpoints/0000004_checkpoint.zip").unlink()
    again = train(copy)
    assert again.adapter().weights.keys() == stored.adapter().weights.keys()
    assert distance(again.adapter().weights, stored.adapter().weights) < 1e-4
    moment = again.at(2, model=compiled_classifier(), data=DATA, loss=loss, optimizer=optimizer)
    assert moment.losses == pytest.approx(stored.batch(2).losses, rel=1e-4)


def test_it_loads_into_a_plain_model_and_exports_plain_names(tmp_path):
    stored = tb.Run(STORED)
    model, batch = stored.load_into(classifier(), 2), stored.batch(3)
    examples = torch.utils.data.default_collate([DATA[index] for index in batch.indices])
    assert loss(model, examples).tolist() == pytest.approx(batch.losses, rel=1e-4)
    config = json.loads((stored.export(tmp_path / "out") / "adapter_config.json").read_text())
    assert config["target_modules"] == ["model.layers.0.self_attn.v_proj"]
