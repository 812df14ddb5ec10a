"""A run's own copy of each picture, clip and latent: from the cache if it is there, or else made.

A clip's exact frames would take 25 MB a window, so they go straight from the decoder to the VAE.
What is kept is the latent, and for viewing, a compressed copy and the middle frame.
"""

import hashlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tunebook.diffusion import input_files
from tunebook.diffusion.noise import from_pixels
from tunebook.errors import DamagedError
from tunebook.media import movies, strips
from tunebook.media.record import FolderRecord
from tunebook.runs import arrays, atomic, cache
from tunebook.runs.cache import Encoder
from tunebook.training.task import Arrays, Pixels, Track, untracked


@dataclass(frozen=True)
class Input:
    name: str  # says what it was made from
    make: Callable[[], Pixels]
    maker: str = ""  # what else its bits depend on; part of its key in the cache
    fps: float | None = None  # of a clip


class Inputs:
    """The store of a run's inputs. It uses the cache only for a model with a VAE, and with no
    `folder` it fills only the cache."""

    def __init__(self, folder: Path | None, record: FolderRecord, vae: Encoder | None) -> None:
        self._folder, self._record, self._vae = folder, record, vae
        self.entries: set[Path] = set()  # of the cache, that it has looked for

    def prepare(self, images: Sequence[Input], partners: Sequence[Input], track: Track) -> None:
        """Makes every input that the run lacks, so it no longer needs the originals or cache.
        `partners` are masks and controls, which get no latent here."""
        absent = [e for e in (*images, *partners) if not e.fps and not self._picture(e).exists()]
        for each in track(absent, "Reading pictures"):
            self.pixels(each)
        absent = list(images)
        if self._folder:
            absent = [each for each in images if not all(map(Path.exists, self._run_files(each)))]
        self._encode([each for each in absent if not each.fps], track, "Encoding pictures")
        self._encode([each for each in absent if each.fps], track, "Encoding clips")

    def find(self, each: Input) -> Pixels | None:
        """Returns a picture as (height, width, 3), if it has been made."""
        with suppress(DamagedError):
            return strips.read(self._picture(each))[0]  # type: ignore[no-any-return]
        with suppress(DamagedError, FileNotFoundError):  # the cache may be emptied meanwhile
            if self._vae:
                pixels: Pixels = strips.read(self._cached_picture(each))[0]
                atomic.copy(self._cached_picture(each), self._picture(each))
                return pixels
        return None

    def put(self, each: Input, pixels: Pixels) -> None:
        if self._folder:
            with atomic.writing(latent := self._run_files(each)[0]):
                latent.unlink(missing_ok=True)
        atomic.write(self._picture(each), strips.encode(pixels[None]))
        if self._vae and self._folder:
            atomic.copy(self._picture(each), self._cached_picture(each))

    def pixels(self, each: Input) -> Pixels:
        pixels = self.find(each)
        if pixels is None:
            self.put(each, pixels := each.make())
        return pixels

    def source(self, each: Input) -> Arrays:
        """Returns what is noised: `mean`, and for a latent `log_variance`, each (channels, ...)."""
        if self._vae is None:
            return {"mean": from_pixels(self.pixels(each)[None])[0]}
        if found := cache.find(self._run_files(each)[0]):
            return found
        self._encode([each], untracked, "")
        return arrays.read(self._run_files(each)[0])

    def _encode(self, images: Sequence[Input], track: Track, label: str) -> None:
        if self._vae is None:
            return
        tries = cache.attempts(cache.folder() / "latents")
        while images:
            next(tries)
            found = [(each, self._cached(each, self._vae)) for each in images]
            inputs = {own[0]: partial(self._frames, each, *own[1:]) for each, own in found}
            cache.fill(inputs, self._vae, track, label)
            images = [each for each, own in found if not self._take(each, own)]

    def _take(self, each: Input, entries: Sequence[Path]) -> bool:
        """Copies an input's entries into the run. Returns False if the cache has lost any."""
        if not self._folder:
            return all(map(Path.exists, entries))
        try:
            for entry, own in zip(entries, self._run_files(each), strict=True):
                atomic.copy(entry, own)
        except FileNotFoundError:
            return False
        return True

    def _frames(self, each: Input, *copies: Path) -> Pixels:
        """Returns what the VAE reads. For a clip, it also writes the copies for viewing."""
        if not each.fps:
            return self.pixels(each)
        pixels, (movie, middle) = each.make(), copies
        atomic.write(movie, movies.encode(pixels, each.fps))
        atomic.write(middle, strips.encode(pixels[None, len(pixels) // 2]))
        return pixels

    def _cached(self, each: Input, vae: Encoder) -> list[Path]:
        """Returns the cache's counterparts of `_run_files`."""
        if each.fps:
            movie = cache.path("clips", each.name, suffix=".mp4")
            middle = self._cached_picture(each)
            entries = [cache.path("latents", each.name, vae.identity), movie, middle]
            try:
                movies.read_bytes(movie), strips.read(middle)
            except DamagedError:
                entries[0].unlink(missing_ok=True)  # so that all three are made again
        else:
            # Keyed by the pixels, which stand for both the file's bytes and the preprocessing.
            pixels = self.pixels(each)
            digest = hashlib.sha256(pixels.tobytes()).hexdigest()
            entries = [cache.path("latents", digest, pixels.shape, vae.identity)]
        self.entries.update(entries)
        return entries

    def _run_files(self, each: Input) -> list[Path]:
        """Returns the run's latent, and for a clip, its compressed copy and its middle frame."""
        assert self._folder
        latent = input_files.latent_path(self._folder, each.name, self._record)
        copies = [input_files.movie_path(self._folder, each.name), self._picture(each)]
        return [latent, *copies] if each.fps else [latent]

    def _picture(self, each: Input) -> Path:
        if self._folder:
            return input_files.input_path(self._folder, each.name)
        return self._cached_picture(each)

    def _cached_picture(self, each: Input) -> Path:
        self.entries.add(entry := cache.path("pictures", each.name, each.maker, suffix=".png"))
        return entry
