"""What a look at a folder finds, from the cached embeddings: the picture that does not belong,
copies and blur. It needs no framework. benchmarks/README.md says how the limits were chosen."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFilter

from tunebook.data import buckets, similarity
from tunebook.data.data_file import DataFile, Size
from tunebook.data.folders import Problem
from tunebook.runs import arrays, cache
from tunebook.training.streams import Floats
from tunebook.training.task import Arrays, Track, untracked

MODEL = "facebook/dinov2-small"
SIDE = 512  # at which sharpness is measured
APART = 0.5  # of the median likeness, below which a picture does not belong
_ONE_SUBJECT = 0.45  # the median likeness; photos of a subject reach 0.59, and unrelated ones 0.36
_COPY, _BLURRED, _SCALED_UP = 0.85, 1.5, 1.25
_FEWEST, _NEIGHBOURS, _ROWS_AT_A_TIME = 4, 4, 256
_THUMBNAILS = 4096  # that are kept in memory, at 9 kB each


@dataclass(frozen=True)
class Look:
    """What a look at a folder finds of one picture."""

    likeness: float = 0  # the mean cosine to its two nearest neighbours that are no copies of it
    outlier: bool = False
    blurred: bool = False
    copy_of: str | None = None
    place: tuple[float, float] = (0, 0)  # on the map, each from 0 to 1


@dataclass(frozen=True)
class Looked(Look, DataFile):
    """An item of `tb.check(folder, look=True)`."""

    scaled_up: bool = False


class Verdict(NamedTuple):
    """What a look finds of a whole folder."""

    looks: dict[str, Look]  # by path
    problems: list[Problem]
    notes: list[str]


class _Picture(NamedTuple):
    path: str
    entry: Path
    area: int
    is_class: bool
    is_clip: bool


def entries(files: Sequence[DataFile], identity: str = MODEL) -> list[Path]:
    """Returns the places in the cache of what a model makes of these files. Its `identity` is its
    name on the hub, or the fingerprint of its folder."""
    return [cache.path("looks", file.digest, bool(file.frames), identity) for file in files]


def measure(picture: Image.Image) -> Arrays:
    """Returns what is cached beside a picture's embedding. It has at most SIDE pixels on a side."""
    grey = picture.convert("L")
    sharpness = np.array([_sharpness(grey)], np.float32)
    grey.thumbnail((similarity.SIDE, similarity.SIDE))
    return {"grey": np.asarray(grey, np.float32), "sharpness": sharpness}


def _sharpness(grey: Image.Image) -> float:
    """Returns how many times flatter a blur makes the edges. The sharpest sixteenth counts, so that
    a soft background is no fault, and its worse direction, so that a shaken camera is."""
    if min(grey.size) < 16:
        return np.inf
    tiles = []
    for axis, radius in ((1, (2, 0)), (0, (0, 2))):
        both = grey, grey.filter(ImageFilter.GaussianBlur(radius))
        squares = (np.diff(np.asarray(picture, np.float32), axis=axis) ** 2 for picture in both)
        sharp, soft = (Image.fromarray(e).resize((4, 4), Image.Resampling.BOX) for e in squares)
        tiles.append(np.sqrt(np.asarray(sharp) / (np.asarray(soft) + 2)))
    return float(np.minimum(*tiles).max())


def enlargement(file: DataFile, resolution: int | Size) -> float | None:
    """Returns by how much training would scale a picture up, if that is enough to blur it."""
    if not file.size:
        return None
    bucket = buckets.nearest(file.size, buckets.usual_sizes(resolution))
    gain = max(bucket[0] / file.width, bucket[1] / file.height)
    return gain if gain > _SCALED_UP else None


def judge(files: Sequence[DataFile], identity: str = MODEL, track: Track = untracked) -> Verdict:
    """Judges those of these files that have been embedded."""
    pictures = tuple(
        _Picture(file.path, entry, file.width * file.height, file.is_class, bool(file.frames))
        for file, entry in zip(files, entries(files, identity), strict=True)
        if entry.exists()
    )
    if pictures in _last:
        return _last[pictures]
    measured = ((file, cache.find(file.entry)) for file in pictures)
    whole = [(file, found["vector"], found["sharpness"][0]) for file, found in measured if found]
    if not whole:
        return Verdict({}, [], [])
    embedded, vectors, sharpness = zip(*whole, strict=True)
    verdict = _verdict(embedded, np.stack(vectors), np.array(sharpness), track)
    if len(embedded) == len(pictures):
        _last.clear()
        _last[pictures] = verdict
    return verdict


_last: dict[tuple[_Picture, ...], Verdict] = {}  # a browser asks again after every edit


def _verdict(
    pictures: Sequence[_Picture], vectors: Floats, sharpness: Floats, track: Track
) -> Verdict:
    is_class = np.array([picture.is_class for picture in pictures])
    near, cosines = nearest(vectors, is_class)
    originals = _originals(pictures, near, cosines, track)
    family = np.arange(len(pictures))
    for at, (other, _) in originals.items():
        family[family == family[at]] = family[other]
    scores = likeness(cosines, family[near] == family[:, None])

    notes, is_apart = [], np.zeros(len(pictures), bool)
    usual = float(np.median(scores[~is_class])) if not is_class.all() else 0
    if len(set(family[~is_class])) < _FEWEST:
        notes.append(f"Telling what does not belong takes {_FEWEST} pictures that differ")
    elif usual < _ONE_SUBJECT:
        notes.append("The pictures share no subject, as in a style, so none is out of place")
    else:
        is_apart = (scores < APART * usual) & ~is_class
    is_soft = (sharpness < _BLURRED) & [not picture.is_clip for picture in pictures]
    if is_soft.mean() > 0.5:
        notes.append("Most of the pictures are soft, so none is flagged as blurred")
        is_soft[:] = False

    looks, problems = {}, []
    for at, (picture, place) in enumerate(zip(pictures, _map(vectors).tolist(), strict=True)):
        look = Look(float(scores[at]), bool(is_apart[at]), bool(is_soft[at]), None, tuple(place))
        causes = []
        if look.outlier:
            alike = f"{max(look.likeness, 0):.0%} alike, where {usual:.0%} is usual"
            causes.append(f"does not look like the rest ({alike})")
        if look.blurred:
            causes.append("is blurred")
        if at in originals:
            original, match = pictures[originals[at][0]], originals[at][1]
            look = replace(look, copy_of=original.path)
            if original.entry != picture.entry:  # the check names exact duplicates with no look
                cropped = "cropped " if match.share < 0.9 else ""
                mirrored = "mirrored " if match.is_mirrored else ""
                causes.append(f"is a {cropped}{mirrored}copy of {original.path}")
        looks[picture.path] = look
        problems += [Problem(picture.path, cause, blocks_training=False) for cause in causes]
    return Verdict(looks, problems, notes)


def nearest(vectors: Floats, sides: NDArray[np.bool_]) -> tuple[NDArray[np.int_], Floats]:
    """Returns each vector's nearest others on its own side, nearest first, and their cosines, which
    are negative where there are too few. Only some rows of all the cosines exist at a time."""
    count = min(2 * _NEIGHBOURS, len(vectors))
    near, cosines = np.empty((len(vectors), count), int), np.empty((len(vectors), count), "f4")
    for start in range(0, len(vectors), _ROWS_AT_A_TIME):
        rows = slice(start, start + _ROWS_AT_A_TIME)
        block = vectors[rows] @ vectors.T
        block[sides[rows, None] != sides] = -2
        np.fill_diagonal(block[:, start:], -2)
        best = np.argpartition(block, -count)[:, -count:]
        near[rows] = np.take_along_axis(best, np.argsort(-np.take_along_axis(block, best, 1)), 1)
        cosines[rows] = np.take_along_axis(block, near[rows], 1)
    return near, cosines


def likeness(cosines: Floats, is_copy: NDArray[np.bool_] | bool = False) -> Floats:
    """Returns the mean of each row's two highest cosines. Copies count only if there is no other
    neighbour, or a stray picture that was saved twice would hide."""
    is_real = cosines > -2
    usable = is_real & ~np.asarray(is_copy)
    usable |= is_real & ~usable.any(axis=1, keepdims=True)
    chosen = usable & (usable.cumsum(axis=1) <= 2)
    return np.asarray((cosines * chosen).sum(axis=1) / chosen.sum(axis=1).clip(1))


def _originals(
    pictures: Sequence[_Picture], near: NDArray[np.int_], cosines: Floats, track: Track
) -> dict[int, tuple[int, similarity.Match]]:
    """Maps each copy to its original. Of two that show the same, that is the larger."""

    @lru_cache(_THUMBNAILS)
    def grey(at: int) -> Image.Image:
        return Image.fromarray(arrays.read(pictures[at].entry)["grey"].astype(np.uint8))

    def rank(at: int) -> tuple[int, int, str]:
        return -pictures[at].area, len(pictures[at].path), pictures[at].path

    wanted = {}
    for at, picture in enumerate(pictures):
        close = near[at, :_NEIGHBOURS][cosines[at, :_NEIGHBOURS] > 0.5].tolist()
        # Clips of one scene look alike in any one frame.
        if others := [other for other in close if not (picture.is_clip or pictures[other].is_clip)]:
            key = (pictures[one].entry.name for one in (at, *others))
            wanted[at] = others, cache.path("copies", *key)
    stored = {at: cache.find(entry) for at, (_, entry) in wanted.items()}
    matches = {at: found["matches"] for at, found in stored.items() if found}
    absent = [at for at in wanted if at not in matches]
    seekers = defaultdict(list)
    for at in absent:
        for other in wanted[at][0]:
            seekers[other].append(at)
    searched: dict[tuple[int, int], similarity.Match] = {}
    for at in track(absent, "Seeking copies"):
        others, entry = wanted[at]
        for other in others:  # which is searched only once, for all that may be parts of it
            if parts := seekers.pop(other, None):
                found_parts = similarity.find_parts(map(grey, parts), grey(other))
                searched.update(zip(((part, other) for part in parts), found_parts, strict=True))
        matches[at] = np.array([searched.pop((at, other)) for other in others], np.float32)
        arrays.write(entry, {"matches": matches[at]})

    def pairs() -> Iterator[tuple[int, int, similarity.Match]]:
        for at, (others, _) in wanted.items():
            rows = matches[at].tolist()
            for other, (score, share, is_mirrored) in zip(others, rows, strict=True):
                if score >= _COPY:
                    is_swapped = share >= 0.9 and rank(at) < rank(other)
                    copy, original = (other, at) if is_swapped else (at, other)
                    yield copy, original, similarity.Match(score, share, bool(is_mirrored))

    best_last = sorted(pairs(), key=lambda pair: rank(pair[1]), reverse=True)
    return {copy: (original, match) for copy, original, match in best_last}


def _map(vectors: Floats) -> Floats:
    """Returns (n, 2) places along the two directions in which the embeddings differ most."""
    centred = vectors - vectors.mean(axis=0)
    places = centred @ np.linalg.eigh(centred.T @ centred)[1][:, :-3:-1]
    places *= np.where(np.median(places, axis=0) > 0, -1, 1)  # the crowd is at the left and the top
    return np.asarray((places - places.min(axis=0)) / np.ptp(places, axis=0).clip(1e-6))
