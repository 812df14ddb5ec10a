"""Telling what little-flux drew, from the pixels alone and with none of its recipe's code."""

import itertools

import numpy as np
import torch
from diffusers import FluxPipeline

COLOURS = {
    "red": (255, 0, 0),
    "green": (0, 160, 0),
    "blue": (0, 0, 255),
    "yellow": (255, 255, 0),
    "black": (0, 0, 0),
    "white": (255, 255, 255),
}
_Y, _X = np.meshgrid(*[np.linspace(-1, 1, 32)] * 2, indexing="ij")
OUTLINES = {
    "circle": _X**2 + _Y**2 <= 1,
    "square": np.ones((32, 32), bool),
    "triangle": abs(_X) <= (_Y + 1) / 2,
}


def named(colour):
    return min(COLOURS, key=lambda name: np.linalg.norm(np.subtract(COLOURS[name], colour)))


def background(pixels):
    return np.median(np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]]), axis=0)


def subject(pixels):
    return np.linalg.norm(pixels - background(pixels), axis=2) > 100


def seen(pixels):
    """The colour, the shape and the background. There is no shape unless the subject, in its
    bounding box, overlaps that outline by four fifths."""
    if (inside := subject(pixels)).sum() < 100:
        return None, None, named(background(pixels))
    rows, columns = (np.flatnonzero(inside.sum(axis) > 1) for axis in (1, 0))
    box = inside[
        np.ix_(*(np.linspace(*own[[0, -1]], 32).round().astype(int) for own in (rows, columns)))
    ]
    overlap = {name: (box & own).sum() / (box | own).sum() for name, own in OUTLINES.items()}
    shape = max(overlap, key=overlap.get)
    colour = named(np.median(pixels[inside], axis=0))
    return colour, shape if overlap[shape] > 0.8 else None, named(background(pixels))


def is_fox(pixels):
    """Whether there is an orange face, with two ears on top and a white muzzle below."""
    orange, white = (
        np.linalg.norm(pixels - np.array(colour), axis=2) < 70
        for colour in ((250, 140, 25), (250, 250, 250))
    )
    if orange.sum() < 400:
        return False
    tops = np.where(orange.any(axis=0), orange.argmax(axis=0), 64)
    has_ears = max(tops[:26].min(), tops[38:].min()) + 1 < np.median(tops[29:35])
    return bool(has_ears and white[38:50, 24:40].mean() > 0.3)


def right_by_stock(model, every=1, **options):
    """Whether FluxPipeline gets each prompt right, with a seed for each."""
    pipeline, right = FluxPipeline.from_pretrained(model), []
    pipeline.set_progress_bar_config(disable=True)
    pairs = itertools.permutations(COLOURS, 2)
    cases = [(colour, shape, behind) for colour, behind in pairs for shape in OUTLINES]
    for seed, case in enumerate(cases[::every]):
        how = {"height": 64, "width": 64, "generator": torch.Generator().manual_seed(seed)}
        (picture,) = pipeline("a {} {} on a {} background".format(*case), **how, **options).images
        right.append(seen(np.asarray(picture)) == case)
    return right
