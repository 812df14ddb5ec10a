"""How each of a run's examples is framed: its bucket, and for a clip its windows."""

from dataclasses import dataclass

from tunebook.core.errors import TunebookError, listed
from tunebook.core.protocols import Family
from tunebook.core.settings import Settings
from tunebook.data import buckets, windows
from tunebook.data.buckets import View
from tunebook.store.record import Record


@dataclass(frozen=True)
class Framing:
    centres: dict[int, list[View]]  # by example: the centre crop of each window
    left_out: dict[int, str]  # the others, and why
    warnings: list[str]


def frame(record: Record, settings: Settings, family: Family, has_buckets: bool) -> Framing:
    examples = dict(zip(record.active, record.in_use, strict=True))
    if not family.frame_step:
        sizes = buckets.sizes(settings, family.multiple, has_buckets)
        nearest = {i: buckets.nearest((e.width, e.height), sizes) for i, e in examples.items()}
        return Framing({index: [View(size)] for index, size in nearest.items()}, {}, [])

    among = windows.choices(settings, family.multiple, family.frame_step)
    centres, left_out, retimed = {}, {}, []
    for index, each in examples.items():
        clip = (each.width, each.height), each.frames, each.seconds
        try:
            centres[index] = windows.centres(*clip, among, settings.fps, settings.windows or 1)
        except ValueError as error:
            left_out[index] = str(error)
            continue
        if (window := centres[index][0].window) and window.fps != settings.fps:
            retimed.append(f"{each.path}: {window.frames} frames at {window.fps:g} fps")

    short = [f"{examples[index].path}: {cause}" for index, cause in left_out.items()]
    if short and all(examples[index].held_out for index in centres):
        raise TunebookError(
            listed(f"{record.asked.data}: no clip is long enough to train on", short)
            + "\nGive `frames` or `buckets` a shorter length, or raise `fps`"
        )
    found = {
        "these clips are left out; add a shorter length to `frames` or `buckets`:": short,
        f"these clips are too short at {settings.fps:g} fps, but have just a bucket's frames, so "
        "each is used at its own rate:": retimed,
    }
    return Framing(centres, left_out, [listed(h, lines) for h, lines in found.items() if lines])
