"""Adapters that others wrote: loaded, compared and written again."""

import zipfile

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import tunebook as tb
from tests import stock
from tests.adapters.test_start_from import lora
from tests.helpers import update
from tunebook.cli import main

MFLUX = {  # its name: diffusers' name
    "transformer_blocks.0.attn.to_q": "transformer_blocks.0.attn.to_q",
    "transformer_blocks.0.attn.to_out.0": "transformer_blocks.0.attn.to_out.0",
    "transformer_blocks.1.attn.to_out": "transformer_blocks.1.attn.to_out.0",
    "transformer_blocks.1.ff.linear1": "transformer_blocks.1.ff.net.0.proj",
    "transformer_blocks.1.ff_context.linear2": "transformer_blocks.1.ff_context.net.2",
}
MFLUX_2 = {
    "single_transformer_blocks.2.attn.to_out": "single_transformer_blocks.2.attn.to_out",
    "time_guidance_embed.linear_1": "time_guidance_embed.timestep_embedder.linear_1",
    "time_guidance_embed.guidance_linear_2": "time_guidance_embed.guidance_embedder.linear_2",
}


@pytest.mark.parametrize("end", ["", ".weight"], ids=["older", "newer"])
@pytest.mark.parametrize("names", [MFLUX, MFLUX_2], ids=["FLUX.1", "FLUX.2"])
def test_an_mflux_adapter_alone_or_in_its_checkpoint(tmp_path, names, end):
    """mflux adds x·A·B at scale 1, and saves both transposed."""
    torch.manual_seed(0)
    factors = {name: (torch.randn(6, 2), torch.randn(2, 10)) for name in names}
    tensors = {
        f"transformer.{name}.lora_{letter}{end}": factor.T.contiguous()
        for name, both in factors.items()
        for letter, factor in zip("AB", both, strict=True)
    }
    save_file(tensors, file := tmp_path / "0000010_adapter.safetensors", {"mflux_version": "0"})
    with zipfile.ZipFile(tmp_path / "0000010_checkpoint.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write(file, file.name)
        archive.writestr("checkpoint.json", "{}")
    for adapter in map(tb.load_adapter, (file, archive.filename)):
        assert adapter.alphas.keys() == set(names.values())
        for name, (a, b) in factors.items():
            assert np.allclose(update(adapter, names[name]), (a @ b).T, atol=1e-6)


@pytest.mark.parametrize("family", ["sd15", "sdxl", "flux-schnell", "flux2-klein"])
def test_every_format_converts_to_every_other_with_the_same_update(tune, tmp_path, family):
    run = tb.fit(tune(family, steps=1, alpha=5))
    formats = ("peft", "diffusers", "kohya")
    for first in formats:
        source = run.export(tmp_path / first, first)
        for second in formats:
            out = tmp_path / f"{first}-{second}"
            assert main(["export", str(source), str(out), "--format", second]) == 0
            total = tb.diff(run, out).total
            assert (total.distance, total.cosine) == (0, pytest.approx(1))
    # A peft folder does not say what family it is for.
    for name in ("peft-diffusers", "peft-kohya"):
        pipeline = stock.load(run.config.model)
        pipeline.load_lora_weights(
            tmp_path / name, weight_name=next((tmp_path / name).iterdir()).name
        )
        denoiser = getattr(pipeline, "unet", None) or pipeline.transformer
        for layer in run.adapter().alphas:
            theirs = denoiser.get_submodule(layer).get_delta_weight("default_0").flatten(1)
            assert np.allclose(theirs.detach(), update(run.adapter(), layer), atol=1e-7)


@pytest.mark.parametrize(("family", "encoders"), [("sd15", ["te"]), ("sdxl", ["te1", "te2"])])
@pytest.mark.parametrize("format", ["diffusers", "kohya"])
def test_text_encoder_layers_are_kept(stand_in, tmp_path, family, encoders, format):
    pipeline, inner = stock.load(stand_in(family)), "encoder.layers.0.self_attn.out_proj"
    models = [pipeline.text_encoder, getattr(pipeline, "text_encoder_2", None)]
    layers = {
        f"lora_{name}_text_model_{inner.replace('.', '_')}": next(
            module for key, module in model.named_modules() if key.endswith(inner)
        )
        for name, model in zip(encoders, models, strict=False)
    }
    fc1 = next(m for key, m in models[0].named_modules() if key.endswith("layers.0.mlp.fc1"))
    layers[f"lora_{encoders[0]}_encoder_layers_0_mlp_fc1"] = fc1  # as newer trainers name it
    name = "mid_block.attentions.0.transformer_blocks.0.attn1.to_q"
    layers[f"lora_unet_{name.replace('.', '_')}"] = pipeline.unet.get_submodule(name)
    tensors, expected = {}, []
    for stem, layer in layers.items():
        rank = 3 if layer is fc1 else 2
        tensors |= (own := lora(stem, *layer.weight.shape, rank, dtype=torch.bfloat16))
        down, up, _ = (tensor.float() for tensor in own.values())
        expected.append(layer.weight.detach() + 0.5 * 3 / rank * up @ down)
    save_file(tensors, theirs := tmp_path / "theirs.safetensors")

    out = tb.save_adapter(tb.scale(theirs, 0.5), tmp_path / "ours.safetensors", format)
    pipeline.load_lora_weights(out)
    pipeline.fuse_lora()
    for layer, weight in zip(layers.values(), expected, strict=True):
        assert torch.allclose(layer.weight, weight, atol=1e-6)
    with pytest.raises(tb.TunebookError, match=r"theirs.safetensors: has \d text-encoder layers"):
        tb.save_adapter(theirs, tmp_path / "peft", "peft")


def test_another_models_adapter_keeps_its_names_and_is_written_with_a_warning(tmp_path):
    save_file(lora("diffusion_model.blocks.3.cross.q", 8, 8), file := tmp_path / "a.safetensors")
    assert list(tb.load_adapter(file).alphas) == ["blocks.3.cross.q"]
    with pytest.warns(tb.TunebookWarning, match="not a layer of a model that Tunebook knows"):
        assert tb.diff(file, tb.save_adapter(file, tmp_path / "b")).total.distance == 0


def test_a_checkpoint_a_run_and_an_adapter_all_load(configure, tmp_path):
    run = tb.fit(configure())
    assert tb.load_adapter(run).name == tb.load_adapter(run.checkpoints()[6]).name == "run, step 6"
    assert (
        tb.diff(run, run.adapter(6)).total.distance
        == 0
        < tb.diff(run, run.adapter(2)).total.distance
    )
    raw = bytearray(run.checkpoints()[2].read_bytes())
    raw[raw.index(b"_adapter.safetensors") + 9000] ^= 1
    (tmp_path / "bad.zip").write_bytes(raw)
    with pytest.raises(tb.TunebookError, match=r"bad\.zip: cut short, damaged"):
        tb.load_adapter(tmp_path / "bad.zip")
