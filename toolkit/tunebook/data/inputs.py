"""A run's own copy of each picture and latent: from the cache if it is there, or else made."""

import hashlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tunebook.core.noise import Pixels, from_pixels
from tunebook.core.protocols import Arrays, Encoder, Track
from tunebook.store import arrays, atomic, cache, pictures
from tunebook.store.record import DamagedError, Record


@dataclass(frozen=True)
class Input:
    name: str  # says what it was made from
    make: Callable[[], Pixels]
    maker: str = ""  # what else its bits depend on; part of its key in the cache
    fps: float | None = None  # of a clip


class Inputs:
    """A model without a VAE uses no cache. With no `folder`, only the cache is filled."""

    def __init__(self, folder: Path | None, record: Record, vae: Encoder | None) -> None:
        self._folder = folder
        self._record = record
        self._vae = vae
        self.entries: set[Path] = set()  # of the cache, that it has looked for

    def prepare(self, images: Sequence[Input], masks: Sequence[Input], track: Track) -> None:
        """After this, neither the originals nor the cache's pictures are needed."""
        absent = [each for each in (*images, *masks) if not self._picture(each).exists()]
        for each in track(absent, "Reading pictures"):
            self.pixels(each)
        self._encode([e for e in images if not (self._folder and self._latent(e).exists())], track)

    def find(self, each: Input) -> Pixels | None:
        """(height, width, 3), if it has been made."""
        with suppress(DamagedError):
            return pictures.read(self._picture(each))[0]  # type: ignore[no-any-return]
        with suppress(DamagedError):
            if self._vae:
                pixels: Pixels = pictures.read(self._cached(each))[0]
                atomic.copy(self._cached(each), self._picture(each))
                return pixels
        return None

    def put(self, each: Input, pixels: Pixels) -> None:
        if self._folder:
            with atomic.writing(self._latent(each)):
                self._latent(each).unlink(missing_ok=True)
        pictures.write(self._picture(each), pixels[None])
        if self._vae and self._folder:
            atomic.copy(self._picture(each), self._cached(each))

    def pixels(self, each: Input) -> Pixels:
        pixels = self.find(each)
        if pixels is None:
            self.put(each, pixels := each.make())
        return pixels

    def source(self, each: Input) -> Arrays:
        """What is noised: `mean`, and for a latent `log_variance`, (channels, height, width)."""
        if self._vae is None:
            return {"mean": from_pixels(self.pixels(each)[None])[0]}
        with suppress(DamagedError):
            return arrays.read(self._latent(each))
        self._encode([each], lambda items, _: items)
        return arrays.read(self._latent(each))

    def _encode(self, images: Sequence[Input], track: Track) -> None:
        if self._vae is None:
            return
        unknown = []
        for each in images:
            # Keyed by the pixels, which stand for both the file's bytes and the preprocessing.
            pixels = self.pixels(each)
            key = hashlib.sha256(pixels.tobytes()).hexdigest(), pixels.shape, self._vae.identity
            entry = cache.path("latents", *key)
            self.entries.add(entry)
            try:
                self._keep(each, arrays.read(entry))
            except DamagedError:
                unknown.append((each, entry))
        if not unknown:
            return
        latents = self._vae.encode(self.pixels(e) for e, _ in track(unknown, "Encoding pictures"))
        for latent, (each, entry) in zip(latents, unknown, strict=True):
            arrays.write(entry, latent)
            self._keep(each, latent)

    def _keep(self, each: Input, latent: Arrays) -> None:
        if self._folder:
            arrays.write(self._latent(each), latent)

    def _picture(self, each: Input) -> Path:
        return pictures.input_path(self._folder, each.name) if self._folder else self._cached(each)

    def _latent(self, each: Input) -> Path:
        assert self._folder
        return pictures.latent_path(self._folder, each.name, self._record)

    def _cached(self, each: Input) -> Path:
        self.entries.add(entry := cache.path("pictures", each.name, each.maker))
        return entry
