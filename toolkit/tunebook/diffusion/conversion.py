"""Giving the weights of a model's part diffusers' names, where they have its original code's."""

import re
from typing import Any

import torch
from diffusers.loaders import single_file_utils as converters
from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES

from tunebook.backends.weights import is_unused

Tensors = dict[str, torch.Tensor]
DENOISER_PREFIX = "model.diffusion_model."  # where a file with several parts has its denoiser

# The prefix without which diffusers' converter for a class finds nothing.
_CONVERTER_PREFIXES = {"UNet2DConditionModel": DENOISER_PREFIX, "AutoencoderKLLTXVideo": "vae."}
# The levels that a text encoder's names have or lack, by its class and transformers' release.
_WRAPPERS = re.compile(r"^((text_|language_)?model\.)+")
_WAN22_LEVEL = re.compile(r"(encoder|decoder)\.(down|up)samples\.(\d+)\.\2samples\.(\d+)\.(.+)")
_WAN22_RESNET = {
    "residual.0": "norm1",
    "residual.2": "conv1",
    "residual.3": "norm2",
    "residual.6": "conv2",
    "shortcut": "conv_shortcut",
}


def convert(model: Any, weights: Tensors) -> tuple[Tensors, list[str]]:
    """Returns the weights under the model's names, and the names of those that it has no place for.

    Raises ValueError if a weight is missing or has another shape.
    """
    expected = {_unwrapped(name) for name, _ in model.named_parameters()}
    if not expected <= set(map(_unwrapped, weights)):
        try:
            weights = _renamed(model, weights)
        except (KeyError, IndexError, RuntimeError) as error:
            raise ValueError(repr(error)) from error
    found = {_unwrapped(name): each for name, each in weights.items()}
    converted = {}
    for name, weight in model.state_dict().items():
        stored = found.pop(_unwrapped(name), None)
        if stored is None and name == "lm_head.weight":
            if name in expected:  # ComfyUI leaves it out, since only hidden states are read
                converted[name] = torch.zeros(weight.shape, dtype=torch.bfloat16)
        elif stored is not None and stored.squeeze().shape == weight.squeeze().shape:
            converted[name] = stored.reshape(weight.shape)  # some convolutions are 1×1
        elif stored is not None or _unwrapped(name) in expected:
            has = "missing" if stored is None else f"{tuple(stored.shape)}"
            raise ValueError(f"{name} is {has}, not {tuple(weight.shape)}")
    return converted, [name for name in found if not is_unused(name)]


def with_flux_scales(weights: Tensors) -> Tensors:
    """Returns the weights with FLUX's norms ending in `.scale`. ComfyUI saves `.weight`."""
    norm = re.compile(r"(\.norm\.(query|key)_norm)\.weight$")
    return {norm.sub(r"\1.scale", name): each for name, each in weights.items()}


def _unwrapped(name: str) -> str:
    return _WRAPPERS.sub("", name)


def _renamed(model: Any, weights: Tensors) -> Tensors:
    model_class = type(model).__name__
    if "positional_embedding" in weights:
        prefixed = {f"clip.{name}": each for name, each in weights.items()}
        return dict(converters.convert_open_clip_checkpoint(model, prefixed, "clip."))
    if model_class in ("AutoencoderKLWan", "AutoencoderKLQwenImage"):
        renamed = {_wan22_vae_name(name): each for name, each in weights.items()}
        return dict(converters.convert_wan_vae_to_diffusers(renamed))
    if model_class == "AutoencoderKLFlux2":
        # It is FLUX.1's with a batch norm, and with each `quant_conv` inside its coder.
        inside = re.compile(r"^(en|de)coder\.(?=(post_)?quant_conv\.)")
        moved = {inside.sub("", name): each for name, each in weights.items()}
        norm = {name: each for name, each in weights.items() if name.startswith("bn.")}
        return dict(converters.convert_ldm_vae_checkpoint(moved, model.config)) | norm
    if model_class not in SINGLE_FILE_LOADABLE_CLASSES:
        return weights
    prefix = _CONVERTER_PREFIXES.get(model_class, "")
    prefixed = {prefix + name: each for name, each in with_flux_scales(weights).items()}
    rename = SINGLE_FILE_LOADABLE_CLASSES[model_class]["checkpoint_mapping_fn"]
    return dict(rename(checkpoint=prefixed, config=model.config))


def _wan22_vae_name(name: str) -> str:
    """Renames a weight in a level of Wan 2.2's VAE. diffusers' converter knows only Wan 2.1's."""
    if not (found := _WAN22_LEVEL.fullmatch(name)):
        return name
    coder, direction, level, place, rest = found.groups()
    block, (layer, _, ending) = f"{coder}.{direction}_blocks.{level}", rest.rpartition(".")
    if layer in _WAN22_RESNET:
        return f"{block}.resnets.{place}.{_WAN22_RESNET[layer]}.{ending}"
    return f"{block}.{direction}sampler.{rest}"
