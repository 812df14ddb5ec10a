import zipfile

import numpy as np
import pytest
import safetensors.numpy
import torch
from peft import PeftModel
from safetensors import safe_open

import tunebook as tb
from tests.helpers import snapshot
from tunebook.adapters.adapter import Adapter
from tunebook.cli import main
from tunebook.runs.export import export


def test_a_run_a_checkpoint_and_its_adapter_file_export_the_same(configure, tmp_path):
    run = tb.fit(configure(steps=2))
    with zipfile.ZipFile(run.checkpoints()[2]) as archive:
        file = archive.extract("0000002_adapter.safetensors", tmp_path)
    exports, steps, out = [], [], tmp_path / "out"
    for source in (run.folder, run.checkpoints()[2], file):
        assert main(["export", str(source), str(out), "--format", "peft"]) == 0
        with safe_open(out / "adapter_model.safetensors", "np") as weights:
            tensors = {name: weights.get_tensor(name).tobytes() for name in list(weights.keys())}
            steps.append(weights.metadata().get("step"))
        exports.append((tensors, (out / "adapter_config.json").read_text()))
    assert exports[0] == exports[1] == exports[2]
    assert steps == ["2", "2", None]
    left = sorted(each.name for each in out.iterdir())
    assert left == ["README.md", "adapter_config.json", "adapter_model.safetensors"]


def test_each_layer_keeps_its_own_rank_and_alpha(tmp_path):
    normal = np.random.default_rng(0).standard_normal
    layers = {"0": (2, 2.0), "1": (2, 2.0), "2": (3, 0.5)}
    weights = {}
    for layer, (rank, _) in layers.items():
        weights[f"{layer}.lora_A.weight"] = normal((rank, 4), np.float32)
        weights[f"{layer}.lora_B.weight"] = normal((4, rank), np.float32)
    adapter = Adapter(weights, {layer: alpha for layer, (_, alpha) in layers.items()}, "base")
    base = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in layers))
    PeftModel.from_pretrained(base, export(adapter, tmp_path, "peft"))
    for layer, (rank, alpha) in layers.items():
        dense = alpha / rank * weights[f"{layer}.lora_B.weight"] @ weights[f"{layer}.lora_A.weight"]
        assert np.allclose(base[int(layer)].get_delta_weight("default"), dense, atol=1e-6)


def test_someone_elses_adapter_is_neither_overwritten_nor_guessed_at(configure, tmp_path, capsys):
    theirs = tmp_path / "theirs/adapter_model.safetensors"
    theirs.parent.mkdir()
    safetensors.numpy.save_file({"x.lora_A.weight": np.ones((1, 1))}, theirs)
    before = snapshot(theirs.parent)
    with pytest.raises(tb.TunebookError, match="theirs: holds an adapter that Tunebook did not"):
        tb.fit(configure(steps=1)).export(theirs.parent)
    assert snapshot(theirs.parent) == before
    assert main(["export", str(theirs), str(tmp_path / "out")]) == 1
    assert "adapter_model.safetensors: x lacks one of its two weights" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["a.safetensors", "a.zip", "a.pt"])
@pytest.mark.parametrize("content", [b"", b"\xff" * 64, None])
def test_a_file_that_is_no_adapter_is_named(tmp_path, capsys, name, content):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    assert main(["export", str(tmp_path / name), str(tmp_path / "out")]) == 1
    assert capsys.readouterr().err.startswith(f"error: {tmp_path / name}: ")
    assert not (tmp_path / "out").exists()
