"""Whether one picture is a part of another, mirrored or not, in any colours. An embedding cannot
tell: another photo of the subject is often nearer than a cropped copy is."""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image, ImageOps

from tunebook.training.streams import Floats

SIDE = 96  # of the grey thumbnails that are compared
_COARSE, _FINE = 16, 40  # pixels on a side of the part, when it is sought and when it is judged
_SCALES = 0.93 ** np.arange(11)  # of the part, down to half of the largest that would fit
_HOPELESS = 0.6
_Box = tuple[float, float, float, float]


class Match(NamedTuple):
    score: float  # the correlation of their edges
    share: float  # of the whole picture's area that the part covers
    is_mirrored: bool


def find_part(part: Image.Image, whole: Image.Image) -> Match:
    """Returns the place in `whole` that is most like `part`. Both are grey."""
    sides = part, ImageOps.mirror(part)
    coarse = np.stack([_unit_edges(each, _COARSE) for each in sides], axis=1)
    largest = min(whole.width / part.width, whole.height / part.height)
    found = (_best_place(coarse, whole, np.multiply(part.size, largest * s)) for s in _SCALES)
    score, is_mirrored, box = max(found)
    if score > _HOPELESS:
        score, box = _refined(_unit_edges(sides[is_mirrored], _FINE), whole, box)
    share = (box[2] - box[0]) * (box[3] - box[1]) / (whole.width * whole.height)
    return Match(score, share, bool(is_mirrored))


def _best_place(templates: Floats, whole: Image.Image, size: Floats) -> tuple[float, int, _Box]:
    """Tries a part of this size at every place. Returns the best score, template and box."""
    cells = np.maximum(np.rint(np.divide(whole.size, size) * _COARSE), _COARSE).astype(int)
    views = sliding_window_view(_edges(whole, tuple(cells)), (_COARSE - 1, _COARSE - 1, 2))
    windows = views.reshape(*views.shape[:2], -1)
    scores = windows @ templates / np.sqrt(np.vecdot(windows, windows))[..., None].clip(1e-6)
    top, left, which = map(int, np.unravel_index(scores.argmax(), scores.shape))
    across, down = np.divide(whole.size, cells)
    box = left * across, top * down, (left + _COARSE) * across, (top + _COARSE) * down
    return float(scores.max()), which, box


def _refined(template: Floats, whole: Image.Image, box: _Box) -> tuple[float, _Box]:
    """Moves each side of the box, in ever smaller steps, for as long as that helps."""

    def scored(sides: Floats) -> tuple[float, _Box]:
        left, top, right, bottom = np.clip(sides, 0, whole.size * 2).tolist()
        own = left, top, max(right, left), max(bottom, top)
        return float(_unit_edges(whole, _FINE, own) @ template), own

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
