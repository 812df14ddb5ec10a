"""The files that go with a picture by name: its mask, which says where the loss counts, and its
control, which is the picture that an editing model starts from."""

import posixpath
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from tunebook.data import images
from tunebook.data.buckets import mismatch
from tunebook.data.captions import Finder
from tunebook.data.data_file import DataFile
from tunebook.data.folders import Problem, scan
from tunebook.training.streams import Floats
from tunebook.training.task import Pixels

PARTNERS = {"masks": "mask", "controls": "control"}  # a config key: its field of a DataFile
_MOST_MISMATCH = {"mask": 0.02, "control": 0.05}  # of aspect ratios. Editors round their sizes


def pair(folder: Path, pictures: Sequence[str], noun: str) -> tuple[dict[str, Path], list[Problem]]:
    """Returns each picture's partner (at the same path, with any suffix) and any problems."""
    files, problems = scan(folder)
    find = Finder(pictures)
    found: dict[str, Path] = {}
    stems = {
        name: stem
        for name, (stem, suffix) in zip(files, map(posixpath.splitext, files), strict=True)
        if suffix.lower() in images.SUFFIXES
    }
    # In mflux's pairs, 01_in.png is the control of 01_out.png, which lies beside it.
    inputs = {name: stem for name, stem in stems.items() if stem.endswith("_in")}
    results = {n: find(s.removesuffix("in") + "out") for n, s in inputs.items() if not find(s)}
    edited = {picture for owners in results.values() for picture in owners}
    for name, stem in stems.items():
        if name in edited or (edited and stem.startswith("preview") and not results.get(name)):
            continue
        file = files[name]
        owners = results.get(name) or ([name] if name in find(name) else find(stem))
        if not owners:
            problems.append(Problem(name, f"is a {noun} with no picture of that name", False))
        for picture in owners:
            if found.setdefault(picture, file) != file:
                problems.append(Problem(name, f"is a second {noun} for {picture}; remove one"))
    if not found and not any(problem.blocks_training for problem in problems):
        problems.append(Problem(str(folder), f"holds no {noun} that is named as a picture is"))
    return found, problems


def check(
    folder: Path, items: Sequence[DataFile], excluded: Sequence[str], noun: str
) -> tuple[dict[str, str], list[Problem]]:
    """Returns the SHA-256 of each picture's partner, and any problems with them."""
    files, problems = pair(folder, [*(item.path for item in items), *excluded], noun)
    digests = {}
    for item in items:
        if item.path not in files:
            continue
        try:
            if files[item.path] == item.file:
                raise ValueError(f"has no {noun} but itself; add one named NAME_in for NAME_out")
            raw, digests[item.path] = images.read_bytes(files[item.path])
            with images.strict():
                image, (width, height) = images.decode(raw, mask=noun == "mask")
            if mismatch((item.width, item.height), (width, height)) > _MOST_MISMATCH[noun]:
                raise ValueError(
                    f"is {width} × {height} and its picture is {item.width} × {item.height}; "
                    "they should have the same shape"
                )
            if noun == "mask" and not image.getbbox():
                raise ValueError("is all black, so its picture would teach nothing")
        except ValueError as error:
            problems.append(Problem(str(files[item.path]), str(error)))
    return digests, problems


def with_controls(
    folder: Path, examples: Sequence[DataFile], excluded: Sequence[str]
) -> tuple[list[DataFile], list[Problem]]:
    """Returns the examples with their controls. Each needs one of its own, a held-out one too."""
    digests, problems = check(folder, examples, excluded, "control")
    counts = Counter(each.path for each in examples)
    for name, count in counts.items() if digests else ():
        if name not in digests:
            cause = f"has no control for {name}; add one of that name, or exclude the picture"
            problems.append(Problem(str(folder), cause))
        elif count > 1:
            cause = f"has one control for two pictures called {name}; rename one pair"
            problems.append(Problem(str(folder), cause))
    return [replace(each, control=digests.get(each.path)) for each in examples], problems


def loss_weights(mask: Pixels, shape: tuple[int, ...]) -> Floats:
    """Returns weights of (1, *shape) with mean 1, so masked and unmasked losses are comparable."""
    height, width = shape[-2:]
    blocks = mask[..., 0].reshape(height, len(mask) // height, width, -1).mean(axis=(1, 3))
    return np.broadcast_to(np.asarray(blocks / (blocks.mean() or 1), np.float32), (1, *shape))
