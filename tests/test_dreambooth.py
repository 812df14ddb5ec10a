"""mflux's train.json, through `tunebook.dreambooth` and the command."""

import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import tunebook as tb
from tests.helpers import assert_same_bits, members
from tunebook import cli
from tunebook.backends.mlx.layers import mx  # imported there after OpenBLAS
from tunebook.dreambooth import DreamBooth, DreamBoothInitializer, ZipUtil

DOUBLE = [f"attn.{name}" for name in ("to_q", "to_k", "to_v", "to_out", "to_add_out")]
DOUBLE += [f"attn.add_{name}_proj" for name in "qkv"]
DOUBLE += [f"{mlp}.linear{number}" for mlp in ("ff", "ff_context") for number in (1, 2)]
SINGLE = ["attn.to_q", "attn.to_k", "attn.to_v", "proj_mlp", "proj_out"]


def blocks(span, layers=SINGLE, rank=4):
    return {"block_range": span, "layer_types": layers, "lora_rank": rank}


@pytest.fixture
def write(stand_in, photos, tmp_path, monkeypatch):
    """Writes configs/train.json, and works from another folder."""
    for folder in ("configs", "work"):
        (tmp_path / folder).mkdir()
    monkeypatch.chdir(tmp_path / "work")

    def make(out="out", **changes):
        images = [{"image": f"{index}.png", "prompt": f"sks {index}"} for index in range(5)]
        values = {
            **{"model": str(stand_in("flux-dev")), "seed": 42, "steps": 2, "guidance": 3.0},
            **{"quantize": 4, "width": 48, "height": 32},
            "training_loop": {"num_epochs": 1, "batch_size": 1},
            "optimizer": {"name": "AdamW", "learning_rate": 1e-4},
            "save": {"output_path": out, "checkpoint_frequency": 1},
            "lora_layers": {"single_transformer_blocks": blocks({"start": 0, "end": 2})},
            "examples": {"path": "../photos/", "images": images},
        }
        (file := tmp_path / "configs/train.json").write_text(json.dumps(values | changes))
        return file

    return make


def train(**source):
    names = ("flux", "runtime_config", "training_spec", "training_state")
    return DreamBooth.train(
        **dict(zip(names, DreamBoothInitializer.initialize(**source), strict=True))
    )


@pytest.mark.slow
@pytest.mark.xdist_group("mlx")
def test_it_trains_on_mlx_and_resumes_to_the_same_bits_as_the_command(write):
    run = train(config_path=write(), checkpoint_path=None)
    saved = [Path(f"out/_checkpoints/{step:07d}_checkpoint.zip") for step in range(1, 6)]
    assert [path.resolve() for path in saved] == list(run.checkpoints().values())
    assert (run.config.backend, run.config.quantize) == ("mlx", 4)
    straight = members(saved[4])
    lazy = ZipUtil.unzip(zip_path=saved[4], filename="0000005_adapter.safetensors", loader=mx.load)
    assert len(lazy) == 2 * len(SINGLE) * 2
    assert all(np.array_equal(lazy[name], w) for name, w in run.adapter().weights.items())

    saved[3].unlink(), saved[4].unlink()
    train(config_path=None, checkpoint_path=str(saved[2]))
    assert members(saved[4]) == straight != members(saved[2])
    assert cli.main(["train", str(write(out="again"))]) == 0
    assert_same_bits(tb.Run("again"), run)


def test_every_key_has_its_effect(write, photos, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (photos / "not listed.png").write_bytes(b"")
    listed = [("0.png", "a"), ("./1.png", "b"), ("./0.png", "c")]
    file = write(
        out="~/runs/x",
        backend="torch",
        quantize=None,
        training_loop={"num_epochs": 3, "batch_size": 2},
        optimizer={"name": "Adam", "learning_rate": 0.002},
        instrumentation={
            "plot_frequency": 2,
            "generate_image_frequency": 3,
            "validation_prompt": "v",
        },
        lora_layers={
            "transformer_blocks": blocks({"indices": [1]}, DOUBLE, 2),
            "single_transformer_blocks": blocks({"start": 0, "end": 1}, ["proj_out"], 3),
        },
        examples={"path": str(photos), "images": [{"image": i, "prompt": p} for i, p in listed]},
    )
    run = train(config_path=file)
    assert (run.folder, run.status.step) == (tmp_path / "runs/x", 6)
    assert (run.config.weight_decay, run.config.guidance, run.config.seed) == (0, 3, 42)
    assert set(run.metrics()["learning_rate"]) == {0.002}
    assert (list(run.fixed_loss()), run.sample_steps()) == ([0, 2, 4, 6], [0, 3, 6])
    assert run.samples().shape == (1, 32, 48, 3)
    batches = [run.batch(step) for step in range(1, 7)]
    assert Counter(path for batch in batches for path in batch.paths) == {"0.png": 8, "1.png": 4}
    assert {caption for batch in batches for caption in batch.captions} == {"a", "b", "c"}
    adapter = run.adapter()
    assert adapter.alphas.pop("single_transformer_blocks.0.proj_out") == 3
    assert len(adapter.alphas) == len(DOUBLE)
    assert {(k[:20], adapter.rank(k), v) for k, v in adapter.alphas.items()} == {
        ("transformer_blocks.1", 2, 2)
    }


def test_dev_and_schnell_are_the_hubs_models_and_a_folder_may_be_beside_the_file(write, stand_in):
    for name in ("dev", "schnell"):
        assert tb.Config.load(write(model=name)).model == f"black-forest-labs/FLUX.1-{name}"
    untidy = tb.Config.load(write(model=" Dev", quantize="8"))
    assert (untidy.model, untidy.quantize) == ("black-forest-labs/FLUX.1-dev", 8)
    file = write(model="mine")
    shutil.copytree(stand_in("flux-dev"), file.parent / "mine")
    assert tb.Config.load(file).model == str(file.parent / "mine")


def layers(*arguments):
    return {"lora_layers": {"single_transformer_blocks": blocks(*arguments)}}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"quantise": 4}, 'train.json: unknown key "quantise"; .* quantize'),
        ({"quantize": 3}, "train.json: quantize: Input should be 4 or 8"),
        ({"training_loop": {"num_epochs": 1}}, "training_loop.batch_size: Field required"),
        ({"optimizer": {"name": "SGD", "learning_rate": 1}}, "optimizer.name: .*AdamW"),
        ({"lora_layers": {}}, "lora_layers: needs transformer_blocks"),
        (layers({"start": 1, "end": 1}), "block_range: names no block"),
        (layers({"start": 0, "end": 38}), "this model has single_transformer_blocks.0-1"),
        (layers({"indices": [0]}, ["attn.to_out"]), '"attn.to_out.0" matches no layer'),
        (
            {"examples": {"path": "", "images": [{"image": "9.png", "prompt": ""}]}},
            "9.png: no such",
        ),
    ],
)
def test_a_fault_in_the_file_is_named(write, changes, cause):
    with pytest.raises(tb.TunebookError, match=cause):
        train(config_path=write(**changes))


def test_wrong_arguments_are_named(configure, tmp_path):
    with pytest.raises(tb.TunebookError, match="either config_path or checkpoint_path"):
        DreamBoothInitializer.initialize(None, None)
    with pytest.raises(tb.TunebookError, match=r"has no x; it holds .*0000001_adapter"):
        ZipUtil.unzip(tb.fit(configure(steps=1)).checkpoints()[1], "x", print)
    with pytest.raises(tb.TunebookError, match=r"absent\.zip: cannot be read"):
        ZipUtil.unzip(tmp_path / "absent.zip", "x", print)
