"""How alike pictures and clips look by their pixels alone: near-duplicates, which a held-out split
keeps together, odd colours, and whether one picture is a part of another."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image, ImageOps

from tunebook.data import clips, images
from tunebook.data.config import DatasetConfig
from tunebook.data.data_file import DataFile
from tunebook.errors import TunebookError
from tunebook.training.streams import Floats


def read_stills(file: DataFile, side: int, moments: Sequence[float]) -> list[Image.Image]:
    """Returns a picture, or a clip's frames at these shares of its length, within `side`."""
    try:
        if not file.frames:
            raw, digest = images.read_bytes(file.file)
            if digest != file.digest:
                raise ValueError("has changed since it was read; try again")
            picture, _ = images.decode(raw, at_least=side)
            picture.thumbnail((side, side))
            return [picture]
        clip = clips.probe(file.file)
        numbers = sorted({int(moment * clip.frames) for moment in moments})
        return list(
            map(
                Image.fromarray,
                clips.read_frames(clip, numbers, clips.size_within(clip.size, side)),
            )
        )
    except ValueError as error:
        raise TunebookError(f"{file.file}: {error}") from error


def poster(file: DataFile, side: int) -> Image.Image:
    return read_stills(file, side, [0.5])[0]


# Copies of a photo that were scaled, saved again, mirrored or cropped by 5% score above this.
SAME = 0.94
# One photo in ten is this like another photo of its subject.
CLOSE = 0.7
_SIDE = 8
_ROWS_AT_A_TIME = 512


def outline(picture: Image.Image) -> Floats:
    """Returns (2, n) unit vectors of the coarse edges of a picture and of its mirror image."""
    small = np.asarray(picture.resize((_SIDE, _SIDE), Image.Resampling.BILINEAR), np.float32)
    both = np.stack([small, small[:, ::-1]])
    # Edges, since photos against one backdrop have much the same pixels. The mean colour, which
    # counts for little, is all that tells two blank pictures apart.
    parts = np.diff(both, axis=1), np.diff(both, axis=2), (both.mean(axis=(1, 2)) - 127.5) / 16
    vectors = np.concatenate([part.reshape(2, -1) for part in parts], axis=1)
    return np.asarray(vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-6))


def compare(some: Floats, others: Floats) -> Floats:
    """Returns (len(some), len(others)) scores of outlines: 1 for the same picture, 0 unrelated."""
    return np.asarray(np.maximum(some[:, 0] @ others[:, 0].T, some[:, 1] @ others[:, 0].T))


def twins(outlines: Floats) -> dict[int, tuple[int, float]]:
    """Maps each near-duplicate of an earlier picture to the closest one and their likeness."""
    found = {}
    for start in range(0, len(outlines), _ROWS_AT_A_TIME):
        end = start + _ROWS_AT_A_TIME
        scores = np.tril(compare(outlines[start:end], outlines[:end]), start - 1)
        for row in np.flatnonzero(scores.max(axis=1) >= SAME):
            found[start + int(row)] = int(scores[row].argmax()), float(scores[row].max())
    return found


def near_duplicates(outlines: Floats) -> Iterator[list[int]]:
    """Yields for each picture the places of all that it is a near-duplicate of, itself included."""
    for start in range(0, len(outlines), _ROWS_AT_A_TIME):
        for scores in compare(outlines[start : start + _ROWS_AT_A_TIME], outlines):
            yield np.flatnonzero(scores >= SAME).tolist()


def palette(picture: Image.Image) -> Floats:
    """Returns a unit vector of a picture's colours, weighted to the middle where the subject is."""
    small = picture.resize((32, 32), Image.Resampling.LANCZOS).convert("YCbCr")
    pixels, across = np.asarray(small, float).reshape(-1, 3), np.linspace(-1, 1, 32)
    weights = np.exp(-(across[:, None] ** 2 + across**2) / (2 * 0.35**2)).ravel()
    shares = []
    for channel, bins in enumerate(((30, 225, 4), (48, 208, 12), (48, 208, 12))):
        centres, width = np.linspace(*bins, retstep=True)
        near = np.exp(-(((pixels[:, channel, None] - centres) / (0.6 * width)) ** 2) / 2) + 1e-12
        shares.append(near / near.sum(axis=1, keepdims=True))
    light = (weights[:, None, None] * shares[0][..., None] * shares[1][:, None]).reshape(1024, -1)
    counts = (light.T @ shares[2]).ravel()
    return np.asarray(np.sqrt(counts / counts.sum()), np.float32)


def colour_outliers(palettes: Floats) -> list[int]:
    """Returns the pictures whose colours are far from all the others'. It needs at least five."""
    if len(palettes) < 5:
        return []
    distances = np.sqrt((1 - palettes @ palettes.T).clip(0))
    np.fill_diagonal(distances, np.inf)
    apart = np.sort(distances, axis=1)[:, :2].mean(axis=1)  # two, or a pair would hide
    return np.flatnonzero(apart > max(1.6 * float(np.median(apart)), 0.3)).tolist()


SIDE = 96  # of the grey thumbnails that are compared
_COARSE, _FINE = 16, 40  # pixels on a side of the part, when it is sought and when it is judged
_SCALES = 0.93 ** np.arange(11)  # of the part, down to half of the largest that would fit
_HOPELESS = 0.6
_Box = tuple[float, float, float, float]


class Match(NamedTuple):
    score: float  # the correlation of their edges
    share: float  # of the whole picture's area that the part covers
    is_mirrored: bool


def find_parts(parts: Iterable[Image.Image], whole: Image.Image) -> Iterator[Match]:
    """Yields the place in `whole` that is most like each part. All are grey."""
    # Parts of one shape are sought among the same windows, and cutting those is most of the work.
    windows = lru_cache(2 * len(_SCALES))(partial(_windows, whole))
    for part in parts:
        sides = part, ImageOps.mirror(part)
        coarse = np.stack([_unit_edges(side, _COARSE) for side in sides], axis=1)
        largest = min(whole.width / part.width, whole.height / part.height)
        sizes = np.multiply(part.size, largest * _SCALES[:, None])
        grids = np.maximum(np.rint(whole.size / sizes * _COARSE), _COARSE).astype(int).tolist()
        score, is_mirrored, box = max(_best_place(coarse, windows(*grid)) for grid in grids)
        if score > _HOPELESS:
            score, box = _refined(_unit_edges(sides[is_mirrored], _FINE), whole, box)
        share = (box[2] - box[0]) * (box[3] - box[1]) / (whole.width * whole.height)
        yield Match(score, share, bool(is_mirrored))


class _Windows(NamedTuple):
    """Every place in a picture for a part of one size."""

    edges: Floats  # (rows, columns, values)
    norms: Floats  # (rows, columns, 1)
    cell: tuple[float, float]  # the pixels from one place to the next, across and down


def _windows(whole: Image.Image, columns: int, rows: int) -> _Windows:
    views = sliding_window_view(_edges(whole, (columns, rows)), (_COARSE - 1, _COARSE - 1, 2))
    edges = views.reshape(*views.shape[:2], -1)
    norms = np.sqrt(np.vecdot(edges, edges))[..., None].clip(1e-6)
    return _Windows(edges, norms, (whole.width / columns, whole.height / rows))


def _best_place(templates: Floats, windows: _Windows) -> tuple[float, int, _Box]:
    """Tries the templates at every place. Returns the best score, template and box."""
    scores = windows.edges @ templates / windows.norms
    place, which = divmod(best := int(scores.argmax()), scores.shape[2])
    (top, left), (across, down) = divmod(place, scores.shape[1]), windows.cell
    box = left * across, top * down, (left + _COARSE) * across, (top + _COARSE) * down
    return scores.item(best), which, box


def _refined(template: Floats, whole: Image.Image, box: _Box) -> tuple[float, _Box]:
    """Moves each side of the box, in ever smaller steps, for as long as that helps."""

    def scored(sides: Floats) -> tuple[float, _Box]:
        left, top, right, bottom = np.clip(sides, 0, whole.size * 2).tolist()
        clipped = left, top, max(right, left), max(bottom, top)
        return float(_unit_edges(whole, _FINE, clipped) @ template), clipped

    best = scored(np.array(box))
    steps = np.tile(np.subtract(box[2:], box[:2]) / _COARSE, 2) * np.eye(4)
    for size in (1 / 2, 1 / 2, 1 / 4, 1 / 8, 1 / 16):
        for step in size * steps:
            best = max(best, scored(best[1] + step), scored(best[1] - step))
    return best


def _edges(picture: Image.Image, size: tuple[int, int], box: _Box | None = None) -> Floats:
    """Returns (height - 1, width - 1, 2) slopes at this size. Their root keeps a strong outline,
    which two photos of a subject may share, from outweighing the texture, which they do not."""
    grey = np.asarray(picture.resize(size, Image.Resampling.BILINEAR, box), np.float32)
    slopes = np.stack([grey[:-1, 1:], grey[1:, :-1]], axis=-1) - grey[:-1, :-1, None]
    return np.asarray(slopes / np.sqrt(np.abs(slopes) + 2))


def _unit_edges(picture: Image.Image, side: int, box: _Box | None = None) -> Floats:
    edges = _edges(picture, (side, side), box).ravel()
    return np.asarray(edges / max(float(np.linalg.norm(edges)), 1e-6))


_DECODED_SIDE = 64
_MOMENTS = (0.1, 0.5, 0.9)  # of a clip's length


def hold_out(config: DatasetConfig, files: list[DataFile]) -> list[DataFile]:
    """Holds out about the config's share, and at least one file. Near-duplicates go together. The
    choice goes by content, so names and seeds change nothing."""
    subjects = [file for file in files if not file.is_class]
    if not config.held_out_share or not subjects:
        return files
    groups = _near_duplicate_groups(subjects)
    if len(groups) < 2:
        raise TunebookError(
            f"{config.data}: held_out_share needs two {subjects[0].noun}s that are not "
            "near-duplicates of each other; add some, or leave it out"
        )
    wanted, held = max(round(config.held_out_share * len(subjects)), 1), list[str]()
    for name, members in sorted(groups.items()):
        if len(members) <= wanted and len(held) < len(groups) - 1:
            held.append(name)
            wanted -= len(members)
    held = held or [min(sorted(groups), key=lambda name: len(groups[name]))]
    group_of = {file: name for name, members in groups.items() for file in members}
    return [
        replace(file, content=group_of[file], held_out=group_of[file] in held)
        if file in group_of
        else file
        for file in files
    ]


def _near_duplicate_groups(files: Sequence[DataFile]) -> dict[str, list[DataFile]]:
    """Returns the files that a chain of near-duplicates joins, by the least of their digests."""
    views = [(at, view) for at, file in enumerate(files) for view in _outlines(file)]
    owners, outlines = np.array([at for at, _ in views]), np.stack([view for _, view in views])
    labels = np.arange(len(files))
    for at, alike in enumerate(near_duplicates(outlines)):
        if len(joined := np.unique(labels[owners[[at, *alike]]])) > 1:
            labels[np.isin(labels, joined)] = joined[0]
    groups = defaultdict(list)
    for label, file in zip(labels, files, strict=True):
        groups[label].append(file)
    return {min(file.digest for file in members): members for members in groups.values()}


def _outlines(file: DataFile) -> list[np.ndarray]:
    """Returns the outline of a picture, or of a few frames of a clip."""
    try:
        if not file.frames:
            picture, _ = images.decode(images.read_bytes(file.file)[0], at_least=_DECODED_SIDE)
            return [outline(picture)]
        numbers = [int(moment * file.frames) for moment in _MOMENTS]
        shown = clips.read_frames(clips.probe(file.file), numbers, (_DECODED_SIDE, _DECODED_SIDE))
    except ValueError as error:
        raise TunebookError(f"{file.file}: {error}") from error
    # Any two clips may fade to black.
    detailed = [frame for frame in shown if frame.std(axis=(0, 1)).max() > 2] or shown[1:2]
    return [outline(Image.fromarray(frame)) for frame in detailed]
