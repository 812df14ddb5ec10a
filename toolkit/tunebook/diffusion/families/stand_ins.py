"""Small pipelines with random weights, saved by diffusers in the real models' layout."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

from tunebook.backends.torch.device import undisturbed
from tunebook.diffusion.family import INDEX
from tunebook.hub import quiet, read_config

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
_WAN_VAE = {"base_dim": 4, "dim_mult": [1] * 4, "num_res_blocks": 1}
_WAN_5B_VAE = {"is_residual": True, "patch_size": 2, "scale_factor_spatial": 16}
_WAN_5B_VAE |= {"in_channels": 12, "out_channels": 12}
_CHAT = "<user>{{ messages[0]['content'] }}</user><assistant>"


def save(name: str, folder: Path) -> None:
    with undisturbed(), quiet():
        torch.default_generator.manual_seed(0)
        (pipeline := BUILDERS[name]()).save_pretrained(folder)
        if name.startswith("qwen"):
            _finish_qwen(pipeline, folder)
    (folder / "README.md").write_text(
        f"A small stand-in for {name}, with random weights. It trains as the real model does, and "
        "draws only noise.\n"
    )


def _clip(model_class: Any = None) -> tuple[Any, Any]:
    """Returns a tokenizer with a token for each byte, and its encoder."""
    words = [*_BYTES, *(f"{byte}</w>" for byte in _BYTES), "<|startoftext|>", "<|endoftext|>"]
    vocabulary = {word: number for number, word in enumerate(words)}
    tokenizer = transformers.CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=77)
    ends = {"bos_token_id": len(words) - 2, "eos_token_id": len(words) - 1}
    config = transformers.CLIPTextConfig(
        vocab_size=len(words), num_hidden_layers=2, projection_dim=_WIDTH, **_TEXT, **ends
    )
    return tokenizer, (model_class or transformers.CLIPTextModel)(config)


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


def _t5(model_class: Any = None) -> tuple[Any, Any]:
    """Returns a tokenizer with a token for each letter, and its encoder."""
    letters = [(chr(code), -1.0) for code in (0x2581, *range(33, 127))]
    vocabulary = [("<pad>", 0.0), ("</s>", 0.0), ("<unk>", 0.0), *letters]
    model_class = model_class or transformers.T5EncoderModel
    config = model_class.config_class(
        vocab_size=len(vocabulary), d_model=_WIDTH, d_kv=16, d_ff=_WIDTH, num_layers=1, num_heads=2
    )
    tokenizer = transformers.T5Tokenizer(vocab=vocabulary, extra_ids=0, model_max_length=512)
    return tokenizer, model_class(config)


def _flux(is_dev: bool, pipeline_name: str = "FluxPipeline") -> Any:
    tokenizer, encoder = _clip()
    shift = {"use_dynamic_shifting": True, "shift": 3.0} if is_dev else {}
    vae = diffusers.AutoencoderKL(**_VAE, scaling_factor=0.3611, shift_factor=0.1159)
    tokenizer_2, encoder_2 = _t5()
    return getattr(diffusers, pipeline_name)(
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


def _qwen_tokenizer(*special: str) -> Any:
    vocabulary = {word: at for at, word in enumerate([*_BYTES, "<|endoftext|>", *special])}
    options = {"chat_template": _CHAT, **({"extra_special_tokens": [*special]} if special else {})}
    return transformers.Qwen2Tokenizer(vocab=vocabulary, merges=[], **options)


def _qwen3(layers: int) -> tuple[Any, Any]:
    """Returns a tokenizer with a token for each byte, and its encoder's config."""
    sizes = {"hidden_size": 8, "intermediate_size": 8, "head_dim": 8, "num_hidden_layers": layers}
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1}
    return _qwen_tokenizer(), transformers.Qwen3Config(vocab_size=len(_BYTES) + 1, **sizes, **heads)


def _klein() -> Any:
    tokenizer, qwen = _qwen3(layers=28)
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


def _z_image() -> Any:
    tokenizer, qwen = _qwen3(layers=2)
    transformer = diffusers.ZImageTransformer2DModel(
        **{"in_channels": 4, "dim": 96, "n_heads": 3, "n_kv_heads": 3, "cap_feat_dim": 8},
        **{"n_layers": 2, "n_refiner_layers": 1, "axes_dims": [8, 12, 12]},
    )
    for token in (transformer.x_pad_token, transformer.cap_pad_token):
        torch.nn.init.normal_(token)
    return diffusers.ZImagePipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=6.0),
        vae=diffusers.AutoencoderKL(**_VAE, scaling_factor=0.3611, shift_factor=0.1159),
        text_encoder=transformers.Qwen3Model(qwen),
        tokenizer=tokenizer,
        transformer=transformer,
    )


def _qwen_image(edits: bool) -> Any:
    marks = ("vision_start", "vision_end", "image", "video")
    words = [f"<|{mark}|>" if "vision" in mark else f"<|{mark}_pad|>" for mark in marks]
    tokenizer = _qwen_tokenizer(*words)
    rope = {"rope_type": "default", "mrope_section": [2, 3, 3], "rope_theta": 1e6}
    text = {**_TEXT, "num_hidden_layers": 2, "num_key_value_heads": 2, "rope_parameters": rope}
    text |= {"vocab_size": len(tokenizer), "bos_token_id": None, "eos_token_id": None}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    encoder = transformers.Qwen2_5_VLConfig(
        text_config=text,
        vision_config=vision | {"out_hidden_size": _WIDTH},
        **{f"{m}_token_id": tokenizer.vocab[w] for m, w in zip(marks, words, strict=True)},
    )
    shift = {"max_shift": 0.9, "max_image_seq_len": 8192, "shift_terminal": 0.02}
    given = {
        "scheduler": diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True, **shift),
        "vae": diffusers.AutoencoderKLQwenImage(**_WAN_VAE),
        "text_encoder": transformers.Qwen2_5_VLForConditionalGeneration(encoder),
        "tokenizer": tokenizer,
        "transformer": diffusers.QwenImageTransformer2DModel(
            **_VIDEO, joint_attention_dim=_WIDTH, axes_dims_rope=(8, 12, 12), zero_cond_t=edits
        ),
    }
    if edits:
        return diffusers.QwenImageEditPlusPipeline(**given, processor=None)
    return diffusers.QwenImagePipeline(**given)


def _finish_qwen(pipeline: Any, folder: Path) -> None:
    """Adds a small default size, and the processor, which only torchvision could make whole."""
    index = read_config(folder / INDEX) | {"_tunebook": {"defaults": {"resolution": 64}}}
    if "processor" in index:
        index["processor"] = ["transformers", "Qwen2VLProcessor"]
        pipeline.tokenizer.save_pretrained(folder / "processor")
        sizes = {"min_pixels": 56 * 56, "max_pixels": 112 * 112}
        config = {"image_processor_type": "Qwen2VLImageProcessor", **sizes}
        (folder / "processor/preprocessor_config.json").write_text(json.dumps(config))
    (folder / INDEX).write_text(json.dumps(index, indent=2))


def _ltx() -> Any:
    """Returns an LTX-Video pipeline whose VAE shrinks space and time as the real one does."""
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


def _wan(experts: int = 1, starts_from_a_frame: bool = False, is_5b: bool = False) -> Any:
    tokenizer, encoder = _t5(transformers.UMT5EncoderModel)
    vae = diffusers.AutoencoderKLWan(**_WAN_VAE, **(_WAN_5B_VAE if is_5b else {}))
    scheduler = diffusers.UniPCMultistepScheduler(
        prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=5.0 if is_5b else 3.0
    )
    given: dict[str, Any] = {"expand_timesteps": is_5b}
    sizes = {
        **_VIDEO,
        "text_dim": _WIDTH,
        "ffn_dim": 64,
        "in_channels": 16 + 20 * starts_from_a_frame,
    }
    if starts_from_a_frame and experts == 1:  # Wan 2.1 also sees the frame through CLIP
        sizes |= {"image_dim": _WIDTH, "added_kv_proj_dim": 64}
        seen = transformers.CLIPVisionConfig(**_TEXT, num_hidden_layers=2, patch_size=14)
        given["image_encoder"] = transformers.CLIPVisionModelWithProjection(seen)
        given["image_processor"] = transformers.CLIPImageProcessor()
    given["transformer"] = diffusers.WanTransformer3DModel(**sizes)
    if experts == 2:
        given |= {
            "transformer_2": diffusers.WanTransformer3DModel(**sizes),
            "boundary_ratio": 0.875,
        }
    pipeline_class = (
        diffusers.WanImageToVideoPipeline if starts_from_a_frame else diffusers.WanPipeline
    )
    return pipeline_class(tokenizer, encoder, vae, scheduler, **given)


BUILDERS: dict[str, Callable[[], Any]] = {
    "flux-dev": partial(_flux, is_dev=True),
    "flux-kontext": partial(_flux, is_dev=True, pipeline_name="FluxKontextPipeline"),
    "flux-schnell": partial(_flux, is_dev=False),
    "flux2-klein": _klein,
    "ltx-video": _ltx,
    "qwen-image": partial(_qwen_image, edits=False),
    "qwen-image-edit": partial(_qwen_image, edits=True),
    "sd15": _sd,
    "sdxl": _sdxl,
    "wan": _wan,
    "wan-i2v": partial(_wan, starts_from_a_frame=True),
    "wan22": partial(_wan, experts=2),
    "wan22-5b": partial(_wan, is_5b=True),
    "wan22-i2v": partial(_wan, experts=2, starts_from_a_frame=True),
    "z-image": _z_image,
}
