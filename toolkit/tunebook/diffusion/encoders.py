"""Text encoders, run by the stock pipeline's own `encode_prompt`, and the VAE. The VAE always
works in float32, since SDXL's overflows in less. A video VAE works in tiles."""

import bisect
import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import diffusers
import torch

from tunebook import hub
from tunebook.backends.memory import advising, empty_caches, release
from tunebook.backends.torch.device import choose_device, half_precision, repeatable, seeded
from tunebook.diffusion import parts
from tunebook.diffusion.models import INDEX, Pretrained
from tunebook.diffusion.noise import from_pixels, to_pixels
from tunebook.training.streams import Floats
from tunebook.training.task import Arrays, Pixels, Shapes


@dataclass(frozen=True)
class TextEncoderSpec:
    """How a family reads a caption."""

    encode: Callable[[Any, Any], Mapping[str, torch.Tensor]]  # (pipeline, text) -> a batch of one
    shapes: Shapes  # of what that gives, for the longest text; `text` is (tokens, width)
    tokenizer: str = "tokenizer"  # the one that reads furthest
    wrap: Callable[[Any, str], str] = lambda tokenizer, text: text  # in a chat template, say
    pipeline: str | None = None  # the class that reads it, if that is not the model's own
    # For an encoder that reads a whole text with its control: `encode` then takes the pair.
    processor: Callable[[Path], Any] | None = None
    version: int = 1  # raised when the same weights and text come to give another encoding


def text_encoder_identity(source: Pretrained, reading: TextEncoderSpec, precision: str) -> str:
    folder = source.folder
    used = parts.names(folder, "text_encoder") + parts.names(folder, "tokenizer")
    prints = [parts.fingerprint(source, part) for part in sorted(used)]
    if reading.processor:  # whose pipelines each have a template of their own
        prints += [parts.fingerprint(source, "processor"), source.index["_class_name"]]
    if reading.version > 1:
        prints.append(f"version {reading.version}")
    return repr((prints, _prompt_options(folder), reading.shapes, precision))


def encode_texts(
    source: Pretrained,
    reading: TextEncoderSpec,
    device: torch.device,
    dtype: torch.dtype,
    texts: Iterable[Any],
) -> Iterator[Arrays]:
    """Encodes texts one at a time, so that an encoding's bits do not depend on the other texts."""
    cure = "close what else uses that memory, or use a model with a smaller encoder"
    if dtype == torch.float32 and half_precision(device) == "bfloat16":
        cure = 'resume with precision = "bfloat16"'
    with advising(device, "text encoder", cure):
        pipeline = source.read(_text_pipeline, source, reading, device, dtype)
    try:
        for text in texts:
            with torch.no_grad(), repeatable(device), advising(device, "text encoder", cure):
                encoded = reading.encode(pipeline, text)
            yield {name: value[0].float().cpu().numpy() for name, value in encoded.items()}
    finally:
        del pipeline
        release()


def lost_words(folder: Path, reading: TextEncoderSpec, texts: Iterable[str]) -> dict[str, str]:
    """Returns the end of each overlong text, from the start of the first word that is cut."""
    if reading.processor:
        return {}
    tokenizer = parts.tokenizer(folder, reading.tokenizer)
    room: int = reading.shapes["text"][0] - tokenizer.num_special_tokens_to_add()
    ending = reading.wrap(tokenizer, "\0").partition("\0")[2]

    def fits(words: str) -> bool:
        wrapped = reading.wrap(tokenizer, words).removesuffix(ending)
        return len(tokenizer.encode(wrapped, add_special_tokens=False, verbose=False)) <= room

    def rest(text: str) -> str:
        # Not every script has spaces.
        ends = [word.end() for word in re.finditer(r"\S{1,30}", text)]
        kept = bisect.bisect(ends, False, key=lambda end: not fits(text[:end]))
        return text[ends[kept - 1] if kept else 0 :].strip()

    return {text: lost for text in texts if not fits(text) and (lost := rest(text))}


def _prompt_options(folder: Path) -> dict[str, Any]:
    """Returns the pipeline's own settings, such as SDXL's force_zeros_for_empty_prompt."""
    index = hub.read_config(folder / INDEX)
    return {key: value for key, value in index.items() if isinstance(value, bool)}


def _text_pipeline(
    source: Pretrained, reading: TextEncoderSpec, device: torch.device, dtype: torch.dtype
) -> Any:
    """Returns the stock pipeline with only its tokenizers and text encoders loaded."""
    folder = source.folder
    with hub.quiet():
        kind = getattr(diffusers, reading.pipeline or source.index["_class_name"])
    accepted = inspect.signature(kind).parameters
    given: dict[str, Any] = {name: None for name, p in accepted.items() if p.default is p.empty}
    given |= _prompt_options(folder) | {"requires_safety_checker": False, "add_watermarker": False}
    given |= {name: parts.tokenizer(folder, name) for name in parts.names(folder, "tokenizer")}
    for name in parts.names(folder, "text_encoder"):
        given[name] = parts.load(source, name, device, dtype)
    if reading.processor:
        given["processor"] = reading.processor(folder / "processor")
    return kind(**{name: value for name, value in given.items() if name in accepted})


_SMALLER = "start a new run with a lower resolution"
_NO_PREVIEWS = f"resume with preview_every = 0, or {_SMALLER}"


def encode_pixels(
    source: Pretrained, device: torch.device, pictures: Iterable[Pixels]
) -> Iterator[Arrays]:
    vae = _load_vae(source, device)
    device = vae.device
    try:
        for pixels in pictures:
            with torch.no_grad(), repeatable(device), advising(device, "VAE", _SMALLER):
                values = from_pixels(pixels[None])
                is_still = _is_video(vae) and pixels.ndim == 3
                picture = torch.from_numpy(values[:, :, None] if is_still else values).to(device)
                posterior = vae.encode(picture).latent_dist
            centre, spread = _statistics(vae, posterior.mean)
            mean, log_variance = (posterior.mean - centre) / spread, posterior.logvar
            found = {"mean": mean, "log_variance": log_variance - 2 * spread.log()}
            yield {name: _own_shape(each[0], source) for name, each in found.items()}
    finally:
        del vae
        release()


def decode_latents(
    source: Pretrained, device: torch.device, latents: Iterable[torch.Tensor]
) -> Iterator[Floats]:
    """Decodes (1, channels, ...) latents to (3, ...) pictures or clips."""
    vae = _load_vae(source, device)
    device = vae.device
    try:
        for latent in (latent.to(device) for latent in latents):
            empty_caches()  # the denoiser's spare buffers
            latent = latent[:, :, None] if _is_video(vae) and latent.ndim == 4 else latent
            centre, spread = _statistics(vae, latent)
            # Later LTX-Video decoders take a timestep, and some add noise of their own.
            timestep = [latent.new_zeros(1)] if vae.config.get("timestep_conditioning") else []
            adds_noise = any(vae.config.get("decoder_inject_noise", ()))
            rng = seeded(device) if adds_noise else nullcontext()
            with torch.no_grad(), repeatable(device), advising(device, "VAE", _NO_PREVIEWS), rng:
                picture = vae.decode(latent * spread + centre, *timestep).sample
            yield _own_shape(picture[0], source)
    finally:
        del vae
        release()


def round_trip(source: Pretrained, device: str, pictures: Iterable[Pixels]) -> list[Pixels]:
    """Encodes and decodes pictures of (height, width, 3)."""
    where = choose_device(device)
    latents = [
        torch.from_numpy(each["mean"][None]) for each in encode_pixels(source, where, pictures)
    ]
    decoded = (to_pixels(each[None])[0] for each in decode_latents(source, where, latents))
    return [each.reshape(each.shape[-3:]) for each in decoded]  # a video VAE gives one frame


def _load_vae(source: Pretrained, device: torch.device) -> Any:
    vae = parts.load(source, "vae", device, torch.float32)
    if source.is_video:
        vae.enable_tiling()
    return vae


def _own_shape(values: torch.Tensor, source: Pretrained) -> Floats:
    """Returns them with no axis of frames for a picture model, which may have a video VAE."""
    return (values if source.is_video or values.ndim == 3 else values[:, 0]).cpu().numpy()


def _is_video(vae: Any) -> bool:
    return hasattr(vae, "tile_sample_stride_height")


def _statistics(vae: Any, latent: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the shift and the divisor that normalise the VAE's raw latent."""
    if _is_video(vae):
        # By channel. Wan has them in its config, and LTX-Video among its weights.
        held = vae.config if "latents_mean" in vae.config else dict(vae.named_buffers())
        centre, spread = (torch.as_tensor(held[f"latents_{k}"]).to(latent) for k in ("mean", "std"))
        scale = vae.config.get("scaling_factor", 1)
        return centre.view(-1, 1, 1, 1), spread.view(-1, 1, 1, 1) / scale
    if not hasattr(vae, "bn"):
        shift, scale = vae.config.shift_factor or 0, vae.config.scaling_factor
        return latent.new_tensor(shift), latent.new_tensor(1 / scale)
    # FLUX.2 has a statistic for each channel at each place in a 2×2 patch.
    patches = latent.shape[2] // 2, latent.shape[3] // 2
    spread = (vae.bn.running_var + vae.config.batch_norm_eps).sqrt()
    return vae.bn.running_mean.view(-1, 2, 2).tile(patches), spread.view(-1, 2, 2).tile(patches)
