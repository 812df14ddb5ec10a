"""Encoding pictures and clips as latents, and decoding them. This is always in float32, since
SDXL's VAE overflows in less. A video VAE works in tiles."""

from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from typing import Any

import torch

from tunebook.backends.memory import advising, empty_caches, release
from tunebook.backends.torch.device import choose_device, repeatable, seeded
from tunebook.diffusion import parts
from tunebook.diffusion.models import Pretrained
from tunebook.diffusion.noise import from_pixels, to_pixels
from tunebook.training.streams import Floats
from tunebook.training.task import Arrays, Pixels

_SMALLER = "start a new run with a lower resolution"
_NO_PREVIEWS = f"resume with preview_every = 0, or {_SMALLER}"


def encode(
    source: Pretrained, device: torch.device, pictures: Iterable[Pixels]
) -> Iterator[Arrays]:
    vae = _load(source, device)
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


def decode(
    source: Pretrained, device: torch.device, latents: Iterable[torch.Tensor]
) -> Iterator[Floats]:
    """Decodes (1, channels, ...) latents to (3, ...) pictures or clips."""
    vae = _load(source, device)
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
    latents = [torch.from_numpy(each["mean"][None]) for each in encode(source, where, pictures)]
    decoded = (to_pixels(each[None])[0] for each in decode(source, where, latents))
    return [each.reshape(each.shape[-3:]) for each in decoded]  # a video VAE gives one frame


def _load(source: Pretrained, device: torch.device) -> Any:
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
