"""A run's inputs: the user's pictures, clips, masks and controls as the model gets them, and their
latents. Each comes from the cache if it is there. A past step's batch is rebuilt from them."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from tunebook.data import clips, images, samples
from tunebook.data.buckets import View, mismatch, nearest
from tunebook.data.clips import Clip
from tunebook.data.data_file import DataFile, Size, Window
from tunebook.data.examples import PARTNERS, find_partners, partner_digest, repeated, source
from tunebook.data.folders import finder
from tunebook.diffusion.config import DiffusionConfig
from tunebook.diffusion.family import control_keys
from tunebook.diffusion.noise import clean_and_noise, from_pixels, mix
from tunebook.diffusion.record import DiffusionRecord, record_of
from tunebook.errors import DamagedError, TunebookError
from tunebook.runs import arrays, atomic, cache
from tunebook.runs.cache import Encoder
from tunebook.runs.metrics import Line
from tunebook.runs.paths import as_tuple, one_or_tuple
from tunebook.runs.reader import RunReader
from tunebook.runs.record import INPUTS
from tunebook.runs.samples import numbered
from tunebook.training.streams import Floats, Purpose, positions
from tunebook.training.task import Arrays, Pixels, Track, untracked

_WINDOW = re.compile(r"_(\d+)f_([\d.]+)fps_from(\d+)$")
_INPUT = re.compile(
    rf"([0-9a-f]{{32}})_(\d+)(?:x(\d+))?(?:_at(\d+))?(_mirrored)?({_WINDOW.pattern})?"
)
Crop = tuple[Size, float, bool, Window | None]


def input_name(
    digest: str, size: Size, place: float = 0.5, flip: bool = False, window: Window | None = None
) -> str:
    """Names a file's content, scaled to `size` and cropped at `place` along its spare side."""
    shape = str(size[0]) if size[0] == size[1] else f"{size[0]}x{size[1]}"
    crop = "" if place == 0.5 else f"_at{place * 100:.0f}"
    when = f"_{window.frames}f_{window.fps}fps_from{window.first}" if window else ""
    return f"{digest[:32]}_{shape}{crop}{'_mirrored' if flip else ''}{when}"


def window_of(name: str) -> Window | None:
    found = _WINDOW.search(name)
    return Window(int(found[3]), int(found[1]), float(found[2])) if found else None


def crop_views(folder: Path) -> dict[str, list[Crop]]:
    """Returns how each input in a run was made, by the first 32 characters of its file's digest.
    The most central and the earliest come first."""
    found = defaultdict(list)
    for path in sorted((folder / INPUTS).glob("*.png")):
        if name := _INPUT.fullmatch(path.stem):
            size = int(name[2]), int(name[3] or name[2])
            place = int(name[4] or 50) / 100
            found[name[1]].append((size, place, bool(name[5]), window_of(path.stem)))
    return {
        digest: sorted(
            crops, key=lambda crop: (crop[2], abs(crop[1] - 0.5), (crop[3] and crop[3].first) or 0)
        )
        for digest, crops in found.items()
    }


def stored_controls(example: DataFile, made: Mapping[str, Sequence[Crop]]) -> list[str | None]:
    """Returns the name of a run's copy of each of an example's controls, or None where it has
    none. `made` is what `crop_views` gives."""
    names: list[str | None] = []
    for digest in example.control_digests[:1]:
        crops = made.get(example.digest[:32])
        names.append(input_name(digest, *crops[0]) if crops else None)
    for file in example.references:  # which another example may have as a first control, cropped
        crops = sorted(made.get(file.digest[:32], ()), key=lambda c: mismatch(c[0], file.size))
        names.append(input_name(file.digest, *crops[0]) if crops else None)
    return names


def input_path(folder: Path, name: str) -> Path:
    """Returns the file of a picture, or of a clip's middle frame."""
    return folder / INPUTS / f"{name}.png"


def movie_path(folder: Path, name: str) -> Path:
    return folder / INPUTS / f"{name}.mp4"


def latent_path(folder: Path, name: str, record: DiffusionRecord) -> Path:
    # A run that failed before its first step may be taken over by another model.
    return folder / INPUTS / f"{name}.{(record.model_fingerprint or '')[:8]}.safetensors"


@dataclass(frozen=True)
class Input:
    name: str  # says what it was made from
    make: Callable[[], Pixels]
    maker: str = ""  # what else its bits depend on; part of its key in the cache
    fps: float | None = None  # of a clip


class Inputs:
    """The store of a run's inputs. It uses the cache only for a model with a VAE, and with no
    `folder` it fills only the cache."""

    def __init__(self, folder: Path | None, record: DiffusionRecord, vae: Encoder | None) -> None:
        self._folder, self._record, self._vae = folder, record, vae
        self.entries: set[Path] = set()  # of the cache, that it has looked for

    def prepare(self, images: Sequence[Input], partners: Sequence[Input], track: Track) -> None:
        """Makes every input that the run lacks, so it no longer needs the originals or cache.
        `partners` are masks and controls, which get no latent here."""
        absent = [e for e in (*images, *partners) if not e.fps and not self._picture(e).exists()]
        for image in track(absent, "Reading pictures"):
            self.pixels(image)
        absent = list(images)
        if self._folder:
            absent = [
                image for image in images if not all(map(Path.exists, self._run_files(image)))
            ]
        self._encode([image for image in absent if not image.fps], track, "Encoding pictures")
        self._encode([image for image in absent if image.fps], track, "Encoding clips")

    def find(self, image: Input) -> Pixels | None:
        """Returns a picture as (height, width, 3), if it has been made."""
        with suppress(DamagedError):
            return samples.read_strip(self._picture(image))[0]  # type: ignore[no-any-return]
        with suppress(DamagedError, FileNotFoundError):  # the cache may be emptied meanwhile
            if self._vae:
                pixels: Pixels = samples.read_strip(self._cached_picture(image))[0]
                atomic.copy(self._cached_picture(image), self._picture(image))
                return pixels
        return None

    def put(self, image: Input, pixels: Pixels) -> None:
        if self._folder:
            with atomic.writing(latent := self._run_files(image)[0]):
                latent.unlink(missing_ok=True)
        atomic.write(self._picture(image), samples.encode_strip(pixels[None]))
        if self._vae and self._folder:
            atomic.copy(self._picture(image), self._cached_picture(image))

    def pixels(self, image: Input) -> Pixels:
        pixels = self.find(image)
        if pixels is None:
            self.put(image, pixels := image.make())
        return pixels

    def source(self, image: Input) -> Arrays:
        """Returns what is noised: `mean`, and for a latent `log_variance`, each (channels, ...)."""
        if self._vae is None:
            return {"mean": from_pixels(self.pixels(image)[None])[0]}
        if found := cache.find(self._run_files(image)[0]):
            return found
        self._encode([image], untracked, "")
        return arrays.read(self._run_files(image)[0])

    def _encode(self, images: Sequence[Input], track: Track, label: str) -> None:
        if self._vae is None:
            return
        tries = cache.attempts(cache.folder() / "latents")
        while images:
            next(tries)
            found = [(image, self._cached(image, self._vae)) for image in images]
            inputs = {
                entries[0]: partial(self._frames, image, *entries[1:]) for image, entries in found
            }
            cache.fill(inputs, self._vae, track, label)
            images = [image for image, entries in found if not self._take(image, entries)]

    def _take(self, image: Input, entries: Sequence[Path]) -> bool:
        """Copies an input's entries into the run. Returns False if the cache has lost any."""
        if not self._folder:
            return all(map(Path.exists, entries))
        try:
            for entry, run_file in zip(entries, self._run_files(image), strict=True):
                atomic.copy(entry, run_file)
        except FileNotFoundError:
            return False
        return True

    def _frames(self, image: Input, *copies: Path) -> Pixels:
        """Returns what the VAE reads. For a clip, it also writes the copies for viewing."""
        if not image.fps:
            return self.pixels(image)
        pixels, (movie, middle) = image.make(), copies
        atomic.write(movie, samples.encode_mp4(pixels, image.fps))
        atomic.write(middle, samples.encode_strip(pixels[None, len(pixels) // 2]))
        return pixels

    def _cached(self, image: Input, vae: Encoder) -> list[Path]:
        """Returns the cache's counterparts of `_run_files`."""
        if image.fps:
            movie = cache.path("clips", image.name, suffix=".mp4")
            middle = self._cached_picture(image)
            entries = [cache.path("latents", image.name, vae.identity), movie, middle]
            try:
                samples.read_mp4_bytes(movie), samples.read_strip(middle)
            except DamagedError:
                entries[0].unlink(missing_ok=True)  # so that all three are made again
        else:
            # Keyed by the pixels, which stand for both the file's bytes and the preprocessing.
            pixels = self.pixels(image)
            digest = hashlib.sha256(pixels.tobytes()).hexdigest()
            entries = [cache.path("latents", digest, pixels.shape, vae.identity)]
        self.entries.update(entries)
        return entries

    def _run_files(self, image: Input) -> list[Path]:
        """Returns the run's latent, and for a clip, its compressed copy and its middle frame."""
        assert self._folder
        latent = latent_path(self._folder, image.name, self._record)
        copies = [movie_path(self._folder, image.name), self._picture(image)]
        return [latent, *copies] if image.fps else [latent]

    def _picture(self, image: Input) -> Path:
        if self._folder:
            return input_path(self._folder, image.name)
        return self._cached_picture(image)

    def _cached_picture(self, image: Input) -> Path:
        self.entries.add(entry := cache.path("pictures", image.name, image.maker, suffix=".png"))
        return entry


_CHANGED = "changed while the run was going; put it back and resume"


class Originals:
    def __init__(self, record: DiffusionRecord) -> None:
        self._record = record
        self._paired = lru_cache(maxsize=None)(self._pair)
        self._finder = lru_cache(maxsize=None)(finder)
        # A file's views are made in a row.
        self._open = lru_cache(maxsize=1)(self._decode)
        self._clip = lru_cache(maxsize=1)(self._probe)
        self._window = lru_cache(maxsize=1)(self._read)

    def picture(self, example: DataFile, view: View) -> Input:
        if example.frames and view.window:
            name = input_name(example.digest, view.size, view.place, view.flip, view.window)
            return Input(name, partial(self._cut, example, view), fps=view.window.fps)
        name = input_name(example.digest, view.size, view.place, view.flip)
        return Input(name, partial(self._crop, example, view, "data"))

    def mask(self, example: DataFile, view: View) -> Input | None:
        if example.mask is None:
            return None
        name = input_name(example.mask, view.size, view.place, view.flip) + "_mask"
        return Input(name, partial(self._crop, example, view, "masks"))

    def controls(self, example: DataFile, view: View) -> list[Input]:
        """Returns a picture's controls, or a clip's first frame. All are mirrored with the picture.
        The first has its crop too, and each other one has its own shape."""
        if not example.control:
            name = self.picture(example, view).name + "_first"
            return [Input(name, lambda: self._cut(example, view)[0])]
        views = [view, *(View(size, flip=view.flip) for size in view.references)]
        return [
            Input(
                input_name(digest, shown.size, shown.place, shown.flip),
                partial(self._crop, example, shown, "controls", slot),
            )
            for slot, (digest, shown) in enumerate(zip(example.control_digests, views, strict=True))
        ]

    def partner(self, example: DataFile, key: str, slot: int = 0) -> Path:
        """Returns an example's file in the config's "masks", or in that folder of "controls"."""
        folder: Path = as_tuple(getattr(self._record.user_config, key))[slot]
        return self._paired(folder, key).get(example.path, folder / example.path)

    def file(self, example: DataFile) -> Path:
        return self._finder(source(self._record.user_config, example))(example.path)

    def forget(self) -> None:
        """Frees the last decoded picture and clip window."""
        self._open.cache_clear()
        self._window.cache_clear()

    def _cut(self, example: DataFile, view: View) -> Pixels:
        try:
            whole = self._window(example, view.window, view.size)
        except ValueError as error:
            raise TunebookError(f"{self.file(example)}: {error}") from error
        return clips.crop_frames(whole, view.size, view.place, view.flip)

    def _read(self, example: DataFile, window: Window, size: Size) -> Pixels:
        clip = self._clip(example)
        return clips.read_frames(clip, clip.numbers(window), clips.size_covering(clip.size, size))

    def _probe(self, example: DataFile) -> Clip:
        if clips.digest(self.file(example)) != example.digest:
            raise ValueError(_CHANGED)
        return clips.probe(self.file(example))

    def _pair(self, folder: Path, key: str) -> dict[str, Path]:
        paths = {example.path: None for example in self._record.in_use + self._record.class_in_use}
        return find_partners(folder, list(paths), PARTNERS[key])[0]

    def _crop(self, example: DataFile, view: View, key: str, slot: int = 0) -> Pixels:
        return images.crop(self._open(example, key, slot), view.size, view.place, view.flip)

    def _decode(self, example: DataFile, key: str, slot: int) -> Image.Image:
        if key in PARTNERS:
            file, known = self.partner(example, key, slot), partner_digest(example, key, slot)
        else:
            file, known = self.file(example), example.digest
        try:
            raw, digest = images.read_bytes(file)
            if digest != known:
                raise ValueError(_CHANGED)
            return images.decode(raw, mask=key == "masks")[0]
        except ValueError as error:
            raise TunebookError(f"{file}: {error}") from error


@dataclass(frozen=True)
class ClassPicture:
    size: Size
    seed: int
    input: Input


def class_pictures(record: DiffusionRecord, counts: Mapping[Size, int]) -> list[ClassPicture]:
    """Returns the class pictures to draw: at least one a bucket, in proportion to its examples.

    Their seeds do not depend on the run's, so every run with this class shares them.
    """
    config: DiffusionConfig = record.config
    if not config.class_prompt or config.class_data:
        return []
    drawing: tuple[Any, ...] = record.defaults["preview_steps"], record.defaults["preview_guidance"]
    # Only those with a value, so that a stored run's pictures keep their names.
    drawing += tuple(filter(None, (config.clip_skip, record.family_code)))
    # Not in the name: a run that moves to another machine keeps the pictures that it has.
    maker = f"{config.backend} {config.device} {config.precision} {config.quantize}"
    pictures, total, passed = [], sum(counts.values()), 0
    for size, count in counts.items():
        before, after = (config.class_images * n // total for n in (passed, passed + count))
        passed += count
        for seed in range(max(after - before, 1)):
            key = cache.digest(record.model_fingerprint, config.class_prompt, drawing, size, seed)
            pictures.append(ClassPicture(size, seed, Input(f"class_{key}", _lost, maker)))
    return pictures


def user_class_pictures(record: DiffusionRecord, sizes: Sequence[Size]) -> dict[Size, list[int]]:
    """Returns the user's class pictures for each of the subject's buckets, with their repeats.
    Each goes to the nearest shape. A bucket that gets none borrows the nearest ones."""
    shapes = {i: (record.examples[i].width, record.examples[i].height) for i in record.class_active}
    homes = {index: nearest(shape, sizes) for index, shape in shapes.items()}
    found = {}
    for size in sizes if shapes else ():
        at_home = [index for index in shapes if homes[index] == size]
        ranked = sorted(shapes, key=lambda index: mismatch(shapes[index], size))
        chosen = at_home or ranked[: max(len(shapes) // len(sizes), 1)]
        times = zip(chosen, repeated(record, chosen), strict=True)
        found[size] = [index for index, count in times for _ in range(count)]
    return found


def _lost() -> Pixels:
    raise TunebookError("a class picture in inputs/ is missing or damaged; resume to draw it again")


DROPPED = -1  # in the place of a caption's number


@dataclass(frozen=True, eq=False, repr=False)
class Batch:
    """One step's examples, exactly as the model saw them. Class pictures come last."""

    step: int
    paths: list[str]
    captions: list[str | None]
    # (n, height, width, 3), after the flip, the crop and the resize. For a video model, it is
    # (n, frames, height, width, 3), from the run's compressed copies.
    pixels: Pixels
    masks: Pixels | None  # (n, height, width); 255 where the loss counts in full
    # Each (n, channels, ...): of the picture, or of its latent if the model has a VAE.
    clean: Floats
    noise: Floats
    noised: Floats  # the model's input
    timesteps: NDArray[Any]
    losses: Floats
    inputs: list[str]  # their names in the run folder
    # (n, height, width, 3): an edit's input, or a first frame. With several folders of controls, it
    # is a tuple with one such array for each.
    controls: Pixels | tuple[Pixels, ...] | None = None

    def __repr__(self) -> str:
        return f"<Batch of step {self.step}: {', '.join(self.paths)}>"


def class_picture_name(example: int) -> str:
    return f"class picture {-example}"


def input_pixels(folder: Path, name: str) -> Pixels:
    """Returns (frames, height, width, 3). A picture is one frame."""
    window = window_of(name)
    if window and window.frames > 1:
        return samples.read_mp4(movie_path(folder, name))
    return samples.read_strip(input_path(folder, name))


def read_batch(run: RunReader, line: Line) -> Batch:
    folder, record = run.folder, record_of(run)
    config = record.config
    indices, names = line["example"], line["input"]
    pixels = np.stack([input_pixels(folder, name) for name in names])
    pixels = pixels if config.fps else pixels[:, 0]

    places, drawn = positions(line["step"], config.batch_size), []
    for slot, name in enumerate(names):
        if record.family == "ddpm":
            source = {"mean": from_pixels(pixels[slot : slot + 1])[0]}
        else:
            source = arrays.read(latent_path(folder, name, record))
        purpose = Purpose.CLASS_NOISE if slot >= config.batch_size else Purpose.NOISE
        drawn.append(clean_and_noise(config, purpose, places[slot % len(places)], **source))
    clean, noise = map(np.stack, zip(*drawn, strict=True))
    signal, sigma = (np.array(line[key], np.float32) for key in ("signal", "sigma"))

    masks = None
    if "mask_input" in line:
        masks = np.full((len(names), *pixels.shape[-3:-1]), 255, np.uint8)
        for slot, name in enumerate(line["mask_input"]):
            if name:
                masks[slot] = samples.read_strip(input_path(folder, name))[0, ..., 0]

    controls = [
        np.stack([input_pixels(folder, name)[0] for name in line[key]])
        for key in control_keys("control_input", line)
    ]

    def caption(index: int, number: int) -> str | None:
        if index < 0:
            return config.class_prompt
        if number == DROPPED:
            return None
        return record.examples[index].captions(config)[number] or None

    return Batch(
        step=line["step"],
        paths=[record.examples[i].path if i >= 0 else class_picture_name(i) for i in indices],
        captions=list(map(caption, indices, line["caption"])),
        pixels=pixels,
        masks=masks,
        clean=clean,
        noise=noise,
        noised=mix(clean, noise, signal, sigma),
        timesteps=np.array(line["timestep"]),
        losses=np.array(line["example_loss"], np.float32),
        inputs=names,
        controls=one_or_tuple(controls) if controls else None,
    )


def read_samples(run: RunReader, step: int) -> Pixels:
    """Returns (n, height, width, 3), or for a video model (n, frames, height, width, 3)."""
    stills = samples.sample_pixels(run, step)
    if not run.config.fps:
        return stills
    clips = numbered(run.folder, step, ".mp4")
    if len(clips) != len(stills):
        raise DamagedError(f"{run.folder}: a sample's MP4 of step {step} is missing")
    return np.stack([samples.read_mp4(path) for path in clips])
