"""Choosing the pictures and clips that `held_out_share` keeps out of training."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from PIL import Image

from tunebook.data import clips, images, similarity
from tunebook.data.config import DatasetConfig
from tunebook.data.data_file import DataFile
from tunebook.errors import TunebookError

_SIDE = 64
_MOMENTS = (0.1, 0.5, 0.9)  # of a clip's length


def hold_out(config: DatasetConfig, files: list[DataFile]) -> list[DataFile]:
    """Holds out about the config's share, and at least one file. Near-duplicates go together. The
    choice goes by content, so names and seeds change nothing."""
    own = [each for each in files if not each.is_class]
    if not config.held_out_share or not own:
        return files
    groups = _groups(own)
    if len(groups) < 2:
        raise TunebookError(
            f"{config.data}: held_out_share needs two {own[0].noun}s that are not near-duplicates "
            "of each other; add some, or leave it out"
        )
    wanted, held = max(round(config.held_out_share * len(own)), 1), list[str]()
    for name, members in sorted(groups.items()):
        if len(members) <= wanted and len(held) < len(groups) - 1:
            held.append(name)
            wanted -= len(members)
    held = held or [min(sorted(groups), key=lambda name: len(groups[name]))]
    group_of = {each: name for name, members in groups.items() for each in members}
    return [
        replace(each, content=group_of[each], held_out=group_of[each] in held)
        if each in group_of
        else each
        for each in files
    ]


def _groups(files: Sequence[DataFile]) -> dict[str, list[DataFile]]:
    """Returns the files that a chain of near-duplicates joins, by the least of their digests."""
    views = [(at, view) for at, each in enumerate(files) for view in _outlines(each)]
    owners, outlines = np.array([at for at, _ in views]), np.stack([view for _, view in views])
    labels = np.arange(len(files))
    for at, alike in enumerate(similarity.near_duplicates(outlines)):
        if len(joined := np.unique(labels[owners[[at, *alike]]])) > 1:
            labels[np.isin(labels, joined)] = joined[0]
    groups = defaultdict(list)
    for label, each in zip(labels, files, strict=True):
        groups[label].append(each)
    return {min(each.digest for each in members): members for members in groups.values()}


def _outlines(file: DataFile) -> list[np.ndarray]:
    """Returns the outline of a picture, or of a few frames of a clip."""
    try:
        if not file.frames:
            picture, _ = images.decode(images.read_bytes(file.file)[0], at_least=_SIDE)
            return [similarity.outline(picture)]
        numbers = [int(moment * file.frames) for moment in _MOMENTS]
        shown = clips.read_frames(clips.probe(file.file), numbers, (_SIDE, _SIDE))
    except ValueError as error:
        raise TunebookError(f"{file.file}: {error}") from error
    # Any two clips may fade to black.
    detailed = [each for each in shown if each.std(axis=(0, 1)).max() > 2] or shown[1:2]
    return [similarity.outline(Image.fromarray(each)) for each in detailed]
