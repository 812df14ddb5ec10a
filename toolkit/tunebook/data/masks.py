"""Pairing pictures with masks, which say where the loss counts."""

import math
import posixpath
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tunebook.core.noise import Pixels
from tunebook.core.streams import Floats
from tunebook.data import images
from tunebook.data.captions import Finder
from tunebook.data.check import Item
from tunebook.data.folders import Problem, scan


def pair_masks(folder: Path, pictures: Sequence[str]) -> tuple[dict[str, Path], list[Problem]]:
    """The mask of each picture that has one: the file at the same path, with any suffix."""
    files, problems = scan(folder)
    find = Finder(pictures)
    masks: dict[str, Path] = {}
    for name, file in files.items():
        stem, suffix = posixpath.splitext(name)
        if suffix.lower() not in images.SUFFIXES:
            continue
        owners = [name] if name in find(name) else find(stem)
        if not owners:
            problems.append(Problem(name, "is a mask with no picture of that name", False))
        for picture in owners:
            if masks.setdefault(picture, file) != file:
                problems.append(Problem(name, f"is a second mask for {picture}; remove one"))
    if not masks and not any(problem.blocks_training for problem in problems):
        problems.append(Problem(str(folder), "holds no mask that is named as a picture is"))
    return masks, problems


def check_masks(folder: Path, items: Sequence[Item]) -> tuple[dict[str, str], list[Problem]]:
    """The SHA-256 of each picture's mask, and whatever is wrong with them."""
    files, problems = pair_masks(folder, [item.path for item in items])
    digests = {}
    for item in (item for item in items if item.path in files):
        try:
            raw, digests[item.path] = images.read_bytes(files[item.path])
            with images.strict():
                mask, (width, height) = images.decode(raw, mask=True)
            if abs(math.log(width * item.height / (height * item.width))) > 0.02:
                raise ValueError(
                    f"is {width} × {height} and its picture is {item.width} × {item.height}; "
                    "they should have the same shape"
                )
            if not mask.getbbox():
                raise ValueError("is all black, so its picture would teach nothing")
        except ValueError as error:
            problems.append(Problem(str(files[item.path]), str(error)))
    return digests, problems


def loss_weights(mask: Pixels, shape: tuple[int, ...]) -> Floats:
    """(1, *shape) with mean 1, so that losses with and without a mask can be compared."""
    height, width = shape[-2:]
    blocks = mask[..., 0].reshape(height, len(mask) // height, width, -1).mean(axis=(1, 3))
    return np.broadcast_to(np.asarray(blocks / (blocks.mean() or 1), np.float32), (1, *shape))
