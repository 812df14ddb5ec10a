"""Between pictures or clips and the latents that a denoiser sees. Always in float32: SDXL's
VAE overflows in less. A video VAE works in tiles."""

from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from typing import Any

import torch

from tunebook.backends.memory import advising, empty_caches, release
from tunebook.backends.torch.device import repeatable, seeded
from tunebook.core.noise import Pixels, from_pixels
from tunebook.core.protocols import Arrays
from tunebook.core.streams import Floats
from tunebook.models import Pretrained, parts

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
            yield {
                "mean": mean[0].cpu().numpy(),
                "log_variance": (log_variance - 2 * spread.log())[0].cpu().numpy(),
            }
    finally:
        del vae
        release()


def decode(
    source: Pretrained, device: torch.device, latents: Iterable[torch.Tensor]
) -> Iterator[Floats]:
    """(1, channels, ...) latents as (3, ...) pictures or clips."""
    vae = _load(source, device)
    device = vae.device
    try:
        for latent in (latent.to(device) for latent in latents):
            empty_caches()  # the denoiser's spare buffers
            centre, spread = _statistics(vae, latent)
            # Later LTX-Video decoders take a timestep, and some add noise of their own.
            timestep = [latent.new_zeros(1)] if vae.config.get("timestep_conditioning") else []
            chance = (
                seeded(device) if any(vae.config.get("decoder_inject_noise", ())) else nullcontext()
            )
            with torch.no_grad(), repeatable(device), advising(device, "VAE", _NO_PREVIEWS), chance:
                picture = vae.decode(latent * spread + centre, *timestep).sample
            yield picture[0].cpu().numpy()
    finally:
        del vae
        release()


def _load(source: Pretrained, device: torch.device) -> Any:
    vae = parts.load(source, "vae", device, torch.float32)
    if _is_video(vae):
        vae.enable_tiling()
    return vae


def _is_video(vae: Any) -> bool:
    return hasattr(vae, "tile_sample_stride_height")


def _statistics(vae: Any, latent: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """What is subtracted from the VAE's own latent, and what it is then divided by."""
    if _is_video(vae):
        # By channel. Wan has them in its config, and LTX-Video among its weights.
        held = vae.config if "latents_mean" in vae.config else dict(vae.named_buffers())
        centre, spread = (torch.as_tensor(held[f"latents_{k}"]).to(latent) for k in ("mean", "std"))
        return centre.view(-1, 1, 1, 1), spread.view(-1, 1, 1, 1) / vae.config.get(
            "scaling_factor", 1
        )
    if not hasattr(vae, "bn"):
        shift, scale = vae.config.shift_factor or 0, vae.config.scaling_factor
        return latent.new_tensor(shift), latent.new_tensor(1 / scale)
    # FLUX.2 has a statistic for each channel at each place in a 2×2 patch.
    patches = latent.shape[2] // 2, latent.shape[3] // 2
    spread = (vae.bn.running_var + vae.config.batch_norm_eps).sqrt()
    return vae.bn.running_mean.view(-1, 2, 2).tile(patches), spread.view(-1, 2, 2).tile(patches)
