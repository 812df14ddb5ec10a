"""How alike pictures look, by their pixels alone. It knows nothing of what they show."""

from collections.abc import Iterator

import numpy as np
from PIL import Image

from tunebook.training.streams import Floats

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
