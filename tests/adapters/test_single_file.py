"""Our diffusers and kohya files, read by stock `load_lora_weights`."""

import logging
import os

import numpy as np
import pytest
import safetensors
import safetensors.torch
import torch
from diffusers import FluxPipeline
from peft import PeftModel

import tunebook as tb
from tests import stock
from tests.helpers import update
from tunebook import cli
from tunebook.adapters.adapter import Adapter
from tunebook.runs.adapter_files import read_any
from tunebook.runs.export import export


def mixed(*layers, blocks=None):
    """Three ranks and three scales."""
    return [
        {"layers": layers, "blocks": blocks, "rank": 2, "alpha": 5},
        {"layers": layers[0], "blocks": blocks, "rank": 3, "alpha": 1},
        {"layers": layers[1], "blocks": blocks, "rank": 4},
    ]


UNET = mixed("to_q", "to_out.0", "to_v", "proj_in", "net.2", "conv1", "conv", "time_emb_proj")
DOUBLE = ("to_q", "to_v", "add_k_proj", "to_out.0", "to_add_out")
FLUX = [
    *mixed(*DOUBLE, "net.0.proj", "net.2", "linear", blocks="transformer_blocks"),
    {"layers": ["proj_out", "norm.linear"], "blocks": "single_transformer_blocks.1"},
]
KLEIN = mixed(
    *DOUBLE, "linear_in", "linear_out", "to_qkv_mlp_proj", "to_out", "x_embedder", "proj_out"
)
CASES = {
    "sd15": ("sd15", None, "lora_unet_"),
    "sd15-mixed": ("sd15", [*UNET, "conv_in", "conv_out", "conv_shortcut"], "lora_unet_"),
    "sdxl": ("sdxl", None, "lora_unet_"),
    "sdxl-mixed": ("sdxl", [*UNET, "linear_1", "linear_2"], "lora_unet_"),
    "flux": ("flux-schnell", None, "lora_transformer_"),
    "flux-fused": ("flux-schnell", FLUX, "lora_unet_"),
    "flux-outer": ("flux-schnell", [*FLUX, "proj_mlp", "x_embedder"], "transformer."),
    "klein": ("flux2-klein", None, "lora_unet_"),
    "klein-outer": ("flux2-klein", [*KLEIN, "single_stream_modulation.linear"], "diffusion_model."),
    "klein-mixed": ("flux2-klein", KLEIN, "lora_unet_"),
}


@pytest.mark.parametrize(("family", "targets", "prefix"), CASES.values(), ids=CASES)
def test_stock_diffusers_uses_every_key_and_gives_our_outputs(
    tune, tmp_path, caplog, monkeypatch, family, targets, prefix
):
    run = tb.fit(tune(family, targets=targets, alpha=6, steps=3, batch_size=1))
    ours, expected = run.adapter(2), run.batch(3).losses
    monkeypatch.setattr(logging.getLogger("diffusers"), "propagate", True)
    for format in ("diffusers", "kohya"):
        pipeline = stock.load(run.config.model)
        assert stock.losses(pipeline, run, 3) != pytest.approx(expected, rel=1e-4)
        caplog.clear()
        pipeline.load_lora_weights(folder := run.export(tmp_path / format, format, step=2))
        complaints = [r.message for r in caplog.records if "prefix='text_encoder" not in r.message]
        assert complaints == []
        assert stock.losses(pipeline, run, 3) == pytest.approx(expected, rel=1e-5)

        loaded = {
            name: layer.get_delta_weight("default_0").flatten(1).detach().numpy()
            for name, layer in stock.denoiser(pipeline).named_modules()
            if hasattr(layer, "lora_A")
        }
        back = read_any(folder)
        assert back.alphas.keys() == ours.alphas.keys() <= loaded.keys()
        for layer, theirs in loaded.items():  # a fused layer gives its other parts zeros
            wanted = update(ours, layer) if layer in ours.alphas else 0
            assert np.allclose(theirs, wanted, atol=1e-7), layer
        assert all(np.allclose(update(back, k), update(ours, k), atol=1e-7) for k in ours.alphas)
    keys = safetensors.torch.load_file(tmp_path / "kohya/kohya.safetensors")
    assert all(key.startswith(prefix) for key in keys)


def test_stock_peft_gives_our_outputs_with_mixed_ranks(tune, tmp_path):
    run = tb.fit(tune("flux-schnell", targets=[*FLUX, "x_embedder"], steps=3))
    pipeline = stock.load(run.config.model)
    PeftModel.from_pretrained(pipeline.transformer, run.export(tmp_path / "peft", step=2))
    assert stock.losses(pipeline, run, 3) == pytest.approx(run.batch(3).losses, rel=1e-5)


@pytest.mark.parametrize("ranks", [(2, 2, 2, 2), (4, 4, 4, 0), (1, 0, 5, 2), (0, 0, 0, 3)])
def test_at_the_real_width_a_single_block_is_fused_as_kohya_does(tmp_path, ranks):
    random, weights, alphas = np.random.default_rng(0), {}, {}
    for part, rank in zip(("attn.to_q", "attn.to_k", "attn.to_v", "proj_mlp"), ranks, strict=True):
        if rank:
            layer, rows = f"single_transformer_blocks.37.{part}", 12288 if "mlp" in part else 3072
            weights[f"{layer}.lora_A.weight"] = random.random((rank, 3072), np.float32)
            weights[f"{layer}.lora_B.weight"] = random.random((rows, rank), np.float32)
            alphas[layer] = 3.0
    file = export(Adapter(weights, alphas, "flux", "flux"), tmp_path / "a.safetensors", "kohya")
    stem = "lora_unet_single_blocks_37_linear1"
    assert {key.partition(".")[0] for key in safetensors.torch.load_file(file)} == {stem}
    theirs, probe = FluxPipeline.lora_state_dict(file), torch.randn(3072, 2)
    for layer in alphas:
        a, b = (torch.from_numpy(weights[f"{layer}.lora_{end}.weight"]) for end in "AB")
        their_a, their_b = (theirs.pop(f"transformer.{layer}.lora_{end}.weight") for end in "AB")
        assert torch.allclose(their_b @ (their_a @ probe), 3 / len(a) * b @ (a @ probe), atol=1e-3)
    assert not any(weight.any() for key, weight in theirs.items() if "lora_B" in key)


@pytest.mark.parametrize("format", ["diffusers", "kohya"])
@pytest.mark.parametrize("prompt", [None, "a <sks> dog, 100% \u2603"])
def test_the_file_names_its_base_model_and_trigger(tune, photos, tmp_path, format, prompt):
    (photos / "0.txt").write_text("" if prompt else "caption 0")
    (photos / "4.txt").write_text("caption 2")
    run = tb.fit(tune("sdxl", prompt=prompt, steps=1))
    file = tmp_path / "dog.safetensors"
    assert cli.main(["export", str(run.checkpoints()[1]), str(file), "--format", format]) == 0
    with safetensors.safe_open(file, "numpy") as opened:
        notes = opened.metadata()
    assert notes["base_model"] == os.path.basename(run.config.model)
    assert notes["trigger_prompt"] == notes["modelspec.trigger_phrase"] == (prompt or "caption 2")
    assert notes["modelspec.architecture"] == "stable-diffusion-xl-v1-base/lora"


def test_an_export_replaces_its_own_file_and_no_other(configure, tmp_path):
    run, file = tb.fit(configure(steps=1)), tmp_path / "a.safetensors"
    run.export(file, "kohya"), run.export(file, "diffusers")
    safetensors.torch.save_file({"theirs": torch.ones(1)}, file)
    with pytest.raises(tb.TunebookError, match="did not export"):
        run.export(file, "kohya")
    assert list(safetensors.torch.load_file(file)) == ["theirs"]
