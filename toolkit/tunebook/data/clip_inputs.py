"""A run's own copy of each window of a clip: from the cache if it is there, or else made.

Exact frames would take 25 MB a window, so they go straight from the decoder to the VAE. What is
kept is the latent, and for viewing, a compressed copy and the middle frame.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from tunebook.core.noise import Pixels
from tunebook.core.protocols import Arrays, Encoder, Track
from tunebook.data.inputs import Input
from tunebook.store import arrays, atomic, cache, movies, pictures
from tunebook.store.record import DamagedError, Record


class ClipInputs:
    """With no `folder`, only the cache is filled."""

    def __init__(self, folder: Path | None, record: Record, vae: Encoder) -> None:
        self._folder = folder
        self._record = record
        self._vae = vae
        self.entries: set[Path] = set()  # of the cache, that it has looked for

    def prepare(self, clips: Sequence[Input], track: Track) -> None:
        """After this, neither the originals nor the cache are needed."""
        absent = [c for c in clips if not self._folder or not all(map(Path.exists, self._own(c)))]
        self._make([each for each in track(absent, "Finding clips") if not self._take(each)], track)

    def source(self, each: Input) -> Arrays:
        """`mean` and `log_variance`, (channels, frames, height, width)."""
        with suppress(DamagedError):
            return arrays.read(self._own(each)[0])
        if not self._take(each):
            self._make([each], lambda items, _: items)
        return arrays.read(self._own(each)[0])

    def _take(self, each: Input) -> bool:
        """Whether the cache has it whole. If so, the run has it too."""
        latent, movie, middle = self._cached(each)
        try:
            arrays.read(latent), movies.read_bytes(movie), pictures.read(middle)
        except DamagedError:
            return False
        self._copy(each)
        return True

    def _make(self, clips: Sequence[Input], track: Track) -> None:
        def decoded() -> Iterator[Pixels]:
            for each in track(clips, "Encoding clips"):
                pixels, (_, movie, middle) = each.make(), self._cached(each)
                atomic.write(movie, movies.encode(pixels, each.fps or 1))
                pictures.write(middle, pixels[None, len(pixels) // 2])
                yield pixels

        for latent, each in zip(self._vae.encode(decoded()) if clips else (), clips, strict=True):
            arrays.write(self._cached(each)[0], latent)
            self._copy(each)

    def _copy(self, each: Input) -> None:
        for entry, own in (
            zip(self._cached(each), self._own(each), strict=True) if self._folder else ()
        ):
            atomic.copy(entry, own)

    def _own(self, each: Input) -> tuple[Path, Path, Path]:
        folder, name = self._folder, each.name
        assert folder
        latent = pictures.latent_path(folder, name, self._record)
        return latent, pictures.movie_path(folder, name), pictures.input_path(folder, name)

    def _cached(self, each: Input) -> tuple[Path, Path, Path]:
        latent = cache.path("latents", each.name, self._vae.identity)
        found = latent, cache.path("clips", each.name), cache.path("pictures", each.name, "")
        self.entries.update(found)
        return found
