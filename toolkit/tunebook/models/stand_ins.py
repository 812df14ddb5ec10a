"""Small pipelines with random weights, saved by diffusers in the real models' layout."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

from tunebook.backends.torch.device import undisturbed
from tunebook.models.files import quiet

_WIDTH = 32
_BYTES = sorted(ByteLevel.alphabet())
_TEXT = {"hidden_size": _WIDTH, "intermediate_size": _WIDTH, "num_attention_heads": 2}
_BETAS = {"beta_schedule": "scaled_linear", "beta_start": 0.00085, "beta_end": 0.012}
_VAE = {
    "block_out_channels": (8, 8, 8),
    "down_block_types": ("DownEncoderBlock2D",) * 3,
    "up_block_types": ("UpDecoderBlock2D",) * 3,
    "layers_per_block": 1,
    "latent_channels": 4,
    "norm_num_groups": 4,
    "sample_size": 64,
}
_TRANSFORMER = {
    "in_channels": 16,
    "num_layers": 2,
    "num_single_layers": 2,
    "attention_head_dim": 32,
    "num_attention_heads": 2,
}
_UNET = {
    "sample_size": 16,
    "block_out_channels": (_WIDTH, _WIDTH),
    "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"),
    "up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"),
    "layers_per_block": 1,
    "norm_num_groups": 8,
    "attention_head_dim": 2,
}
_VIDEO = {"num_layers": 2, "attention_head_dim": 32, "num_attention_heads": 2}
_CHAT = "<user>{{ messages[0]['content'] }}</user><assistant>"


def save(name: str, folder: Path) -> None:
    with undisturbed(), quiet():
        torch.default_generator.manual_seed(0)
        BUILDERS[name]().save_pretrained(folder)
    (folder / "README.md").write_text(
        f"A small stand-in for {name}, with random weights. It trains as the real model does, and "
        "draws only noise.\n"
    )


def _clip(kind: Any = None) -> tuple[Any, Any]:
    """A tokenizer with a token for each byte, and its encoder."""
    words = [*_BYTES, *(f"{byte}</w>" for byte in _BYTES), "<|startoftext|>", "<|endoftext|>"]
    vocabulary = {word: number for number, word in enumerate(words)}
    tokenizer = transformers.CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=77)
    ends = {"bos_token_id": len(words) - 2, "eos_token_id": len(words) - 1}
    config = transformers.CLIPTextConfig(
        vocab_size=len(words), num_hidden_layers=2, projection_dim=_WIDTH, **_TEXT, **ends
    )
    return tokenizer, (kind or transformers.CLIPTextModel)(config)


def _sd() -> Any:
    tokenizer, encoder = _clip()
    return diffusers.StableDiffusionPipeline(
        vae=diffusers.AutoencoderKL(**_VAE),
        text_encoder=encoder,
        tokenizer=tokenizer,
        unet=diffusers.UNet2DConditionModel(**_UNET, cross_attention_dim=_WIDTH),
        scheduler=diffusers.PNDMScheduler(**_BETAS, skip_prk_steps=True, steps_offset=1),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )


def _sdxl() -> Any:
    first, second = _clip(), _clip(transformers.CLIPTextModelWithProjection)
    unet = diffusers.UNet2DConditionModel(
        **_UNET,
        cross_attention_dim=2 * _WIDTH,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=8,
        projection_class_embeddings_input_dim=6 * 8 + _WIDTH,
    )
    scheduler = diffusers.EulerDiscreteScheduler(
        **_BETAS, timestep_spacing="leading", steps_offset=1
    )
    vae = diffusers.AutoencoderKL(**_VAE, scaling_factor=0.13025)
    return diffusers.StableDiffusionXLPipeline(
        vae, first[1], second[1], first[0], second[0], unet, scheduler, add_watermarker=False
    )


def _t5(kind: Any = None) -> tuple[Any, Any]:
    """A tokenizer with a token for each letter, and its encoder."""
    letters = [(chr(code), -1.0) for code in (0x2581, *range(33, 127))]
    vocabulary = [("<pad>", 0.0), ("</s>", 0.0), ("<unk>", 0.0), *letters]
    kind = kind or transformers.T5EncoderModel
    config = kind.config_class(
        vocab_size=len(vocabulary), d_model=_WIDTH, d_kv=16, d_ff=_WIDTH, num_layers=1, num_heads=2
    )
    return transformers.T5Tokenizer(vocab=vocabulary, extra_ids=0, model_max_length=512), kind(
        config
    )


def _flux(is_dev: bool) -> Any:
    tokenizer, encoder = _clip()
    shift = {"use_dynamic_shifting": True, "shift": 3.0} if is_dev else {}
    vae = diffusers.AutoencoderKL(**_VAE, scaling_factor=0.3611, shift_factor=0.1159)
    tokenizer_2, encoder_2 = _t5()
    return diffusers.FluxPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(**shift),
        vae=vae,
        text_encoder=encoder,
        tokenizer=tokenizer,
        text_encoder_2=encoder_2,
        tokenizer_2=tokenizer_2,
        transformer=diffusers.FluxTransformer2DModel(
            **_TRANSFORMER,
            joint_attention_dim=_WIDTH,
            pooled_projection_dim=_WIDTH,
            guidance_embeds=is_dev,
            axes_dims_rope=(8, 12, 12),
        ),
    )


def _klein() -> Any:
    vocabulary = {word: number for number, word in enumerate([*_BYTES, "<|endoftext|>"])}
    tokenizer = transformers.Qwen2Tokenizer(vocab=vocabulary, merges=[], chat_template=_CHAT)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "head_dim": 8, "num_hidden_layers": 28}
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1}
    qwen = transformers.Qwen3Config(vocab_size=len(vocabulary), **sizes, **heads)
    vae = diffusers.AutoencoderKLFlux2(**_VAE)
    vae.bn.running_mean.normal_(0, 0.2)
    vae.bn.running_var.uniform_(0.5, 2)
    return diffusers.Flux2KleinPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True, shift=3.0),
        vae=vae,
        text_encoder=transformers.Qwen3ForCausalLM(qwen),
        tokenizer=tokenizer,
        transformer=diffusers.Flux2Transformer2DModel(
            **_TRANSFORMER,
            joint_attention_dim=3 * 8,
            axes_dims_rope=(8,) * 4,
            guidance_embeds=False,
        ),
    )


def _ltx() -> Any:
    """Its VAE shrinks space and time as much as the real one does."""
    tokenizer, encoder = _t5()
    widths, layers = (8,) * 4, (1,) * 5
    vae = diffusers.AutoencoderKLLTXVideo(
        latent_channels=8,
        block_out_channels=widths,
        decoder_block_out_channels=widths,
        layers_per_block=layers,
        decoder_layers_per_block=layers,
    )
    vae.latents_mean.normal_(0, 0.2)
    vae.latents_std.uniform_(0.5, 2)
    shift = {"base_shift": 0.95, "max_shift": 2.05, "base_image_seq_len": 1024}
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(
        **shift, use_dynamic_shifting=True, shift_terminal=0.1
    )
    transformer = diffusers.LTXVideoTransformer3DModel(
        **_VIDEO, in_channels=8, out_channels=8, cross_attention_dim=64, caption_channels=_WIDTH
    )
    return diffusers.LTXPipeline(scheduler, vae, encoder, tokenizer, transformer)


def _wan() -> Any:
    tokenizer, encoder = _t5(transformers.UMT5EncoderModel)
    vae = diffusers.AutoencoderKLWan(base_dim=4, dim_mult=[1] * 4, num_res_blocks=1)
    scheduler = diffusers.UniPCMultistepScheduler(
        prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0
    )
    transformer = diffusers.WanTransformer3DModel(**_VIDEO, text_dim=_WIDTH, ffn_dim=64)
    return diffusers.WanPipeline(tokenizer, encoder, vae, scheduler, transformer)


BUILDERS: dict[str, Callable[[], Any]] = {
    "flux-dev": partial(_flux, is_dev=True),
    "flux-schnell": partial(_flux, is_dev=False),
    "flux2-klein": _klein,
    "ltx-video": _ltx,
    "sd15": _sd,
    "sdxl": _sdxl,
    "wan": _wan,
}
