"""kohya and ComfyUI call T5 the third text encoder, whichever it is in diffusers' pipeline."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import tunebook as tb

KOHYA = "lora_te3_encoder_block_0_layer_0_SelfAttention_q"
COMFYUI = "text_encoders.t5xxl.transformer.encoder.block.0.layer.0.SelfAttention.q"


def write(path, stems, notes=None):
    ends = {"lora_down": (4, 64), "lora_up": (64, 4)}
    tensors = {f"{s}.{e}.weight": np.ones(ends[e], np.float32) for s in stems for e in ends}
    save_file(tensors, path, notes)
    return path


@pytest.mark.parametrize(
    ("stems", "stated", "part"),
    [
        (["lora_unet_double_blocks_0_img_attn_proj", KOHYA], "flux1", "text_encoder_2"),
        (["lora_unet_double_blocks_0_img_attn_proj", KOHYA], "", "text_encoder_2"),
        (["diffusion_model.double_blocks.0.img_mod.lin", COMFYUI], "", "text_encoder_2"),
        (["diffusion_model.transformer_blocks.0.attn1.to_q", COMFYUI], "ltx_video", "text_encoder"),
        (["transformer.transformer_blocks.0.attn.to_q", KOHYA], "", "text_encoder_3"),  # as SD3's
    ],
)
def test_t5s_layers_go_to_the_pipelines_own_t5(tmp_path, stems, stated, part):
    source = write(tmp_path / "a.safetensors", stems, {"ss_base_model_version": stated})
    layers = tb.scale(source, 1).alphas
    assert f"{part}.encoder.block.0.layer.0.SelfAttention.q" in layers


def test_fluxs_t5_keeps_kohyas_name_in_kohyas_format(tmp_path):
    source = write(tmp_path / "a.safetensors", ["lora_unet_double_blocks_0_img_mod_lin", KOHYA])
    saved = load_file(tb.save_adapter(source, tmp_path / "b.safetensors", "comfyui"))
    assert f"{KOHYA}.lora_down.weight" in saved
