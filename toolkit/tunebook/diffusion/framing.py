"""The buckets that each picture or clip goes to."""

from dataclasses import dataclass

from tunebook.config import Config
from tunebook.diffusion.family import Family, has_controls
from tunebook.errors import TunebookError, listed
from tunebook.media import buckets, windows
from tunebook.media.buckets import View
from tunebook.media.record import FolderRecord


@dataclass(frozen=True)
class Framing:
    # By example: the centre crop of each window at each resolution, the largest first.
    centres: dict[int, list[View]]
    left_out: dict[int, str]  # the others, and why
    warnings: list[str]


def assign_buckets(record: FolderRecord, family: Family, has_buckets: bool) -> Framing:
    config: Config = record.config
    examples = dict(zip(record.active, record.in_use, strict=True))
    every = buckets.at_each_resolution(config)
    if not family.frame_step:
        buckets.sizes(config, family.multiple, has_buckets)  # of samples
        levels = [buckets.sizes(each, family.multiple, has_buckets) for each in every]
        nearest = {
            index: [View(buckets.nearest((each.width, each.height), sizes)) for sizes in levels]
            for index, each in examples.items()
        }
        return Framing(nearest, {}, [])

    choices = [windows.choices(each, family.multiple, family.frame_step) for each in every]
    centres, left_out, retimed = {}, {}, []
    for index, each in examples.items():
        clip, how = ((each.width, each.height), each.frames, each.seconds), config.windows or 1
        try:
            own = [v for among in choices for v in windows.centres(*clip, among, config.fps, how)]
            if has_controls(family, config) and own[0].bucket[0] == 1:
                raise ValueError("is one frame, and image-to-video learns what follows the first")
        except ValueError as error:
            left_out[index] = str(error)
            continue
        centres[index] = own
        if (window := own[0].window) and window.fps != config.fps:
            retimed.append(f"{each.path}: {window.frames} frames at {window.fps:g} fps")

    short = [f"{examples[index].path}: {cause}" for index, cause in left_out.items()]
    if short and all(examples[index].held_out for index in centres):
        raise TunebookError(
            listed(f"{record.asked.data}: no clip is long enough to train on", short)
            + "\nGive `frames` or `buckets` a shorter length, or raise `fps`"
        )
    held_out = {index: each.path for index, each in examples.items() if each.held_out}
    found = {
        "there is no held-out loss, since every held-out clip is too short:": (
            list(held_out.values()) if held_out.keys() <= left_out.keys() else []
        ),
        "these clips are left out; add a shorter length to `frames` or `buckets`:": short,
        f"these clips are too short at {config.fps:g} fps, but have just a bucket's frames, so "
        "each is used at its own rate:": retimed,
    }
    return Framing(centres, left_out, [listed(h, lines) for h, lines in found.items() if lines])
