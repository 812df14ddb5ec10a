"""Between pictures and the latents that a denoiser sees. Always in float32: SDXL's VAE overflows
in less."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from tunebook.backends.memory import empty_caches, release
from tunebook.backends.torch.device import repeatable
from tunebook.core.errors import TunebookError
from tunebook.core.noise import Pixels, from_pixels
from tunebook.core.protocols import Arrays
from tunebook.core.streams import Floats
from tunebook.models import Pretrained, parts


def encode(
    source: Pretrained, device: torch.device, pictures: Iterable[Pixels]
) -> Iterator[Arrays]:
    vae = parts.load(source, "vae", device, torch.float32)
    device = vae.device
    try:
        for pixels in pictures:
            with torch.no_grad(), repeatable(device), _room(device):
                picture = torch.tensor(from_pixels(pixels[None]), device=device)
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
    """(1, channels, height, width) latents as (3, height, width) pictures."""
    vae = parts.load(source, "vae", device, torch.float32)
    device = vae.device
    try:
        for latent in (latent.to(device) for latent in latents):
            empty_caches()  # the denoiser's spare buffers
            centre, spread = _statistics(vae, latent)
            with torch.no_grad(), repeatable(device), _room(device):
                picture = vae.decode(latent * spread + centre).sample
            yield picture[0].cpu().numpy()
    finally:
        del vae
        release()


@contextmanager
def _room(device: torch.device) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise TunebookError(
            f"{device} ran out of memory in the VAE; resume with quantize or with preview_every = "
            "0, or start a run at a lower resolution"
        ) from error


def _statistics(vae: Any, latent: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """What is subtracted from the VAE's own latent, and what it is then divided by."""
    if not hasattr(vae, "bn"):
        shift, scale = vae.config.shift_factor or 0, vae.config.scaling_factor
        return latent.new_tensor(shift), latent.new_tensor(1 / scale)
    # FLUX.2 has a statistic for each channel at each place in a 2×2 patch.
    patches = latent.shape[2] // 2, latent.shape[3] // 2
    spread = (vae.bn.running_var + vae.config.batch_norm_eps).sqrt()
    return vae.bn.running_mean.view(-1, 2, 2).tile(patches), spread.view(-1, 2, 2).tile(patches)
