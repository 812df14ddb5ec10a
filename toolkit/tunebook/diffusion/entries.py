"""What there is to browse in a folder, a plan or a run. No picture is opened here."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from tunebook.data import buckets, clips
from tunebook.data.buckets import View
from tunebook.data.data_file import DataFile, Window
from tunebook.data.examples import find_partners, relocate, source
from tunebook.data.folders import EXCLUDED, HELD_OUT, Problem, finder
from tunebook.data.layout import read_layout
from tunebook.data.scan import PICTURES, VIDEO, Listing, list_folder
from tunebook.diffusion.config import DiffusionConfig
from tunebook.diffusion.inputs import crop_views, input_name, input_path
from tunebook.diffusion.record import record_of
from tunebook.runs.reader import RunReader

_GONE = "was taken out when the data changed"


@dataclass(frozen=True)
class Entry(DataFile):
    """A file as the dataset browser shows it. One that is not a picture or a clip has no `file`."""

    problems: tuple[str, ...] = ()
    is_dropped: bool = False
    blocks_training: bool = False
    is_clip: bool = False
    is_model_written: bool = False  # its caption
    trained_with: str = ""  # the text that a run gives it, which may be the prompt
    views: tuple[View, ...] = ()  # that training may choose from
    inputs: tuple[Path, ...] = ()  # a run's copies of them
    control_files: tuple[Path, ...] = ()  # its control, and then a run's copy of that


def of_folder(listing: Listing) -> dict[str, Entry]:
    layout = read_layout(listing.every_file, excluded=listing.excluded)
    entries = {}
    for name, role in layout.roles.items():
        entry = _unread(name, listing)
        entries[name] = replace(entry, caption=entry.caption or role.label, is_class=role.is_class)
    return _with_problems(entries, listing.problems + layout.problems)


def of_run(run: RunReader) -> dict[str, Entry]:
    """Returns a run's examples and, if its data is on this machine, the files it leaves out."""
    record, made = record_of(run), crop_views(run.folder)
    config, active = relocate(record), {*record.active, *record.class_active}
    find, paths = cache(finder), list({each.path: None for each in record.examples})
    controls = find_partners(config.controls, paths, "control")[0] if config.controls else {}
    entries = {}
    # Those in use come last, and take the place of an earlier version of themselves.
    for index in sorted(range(len(record.examples)), key=active.__contains__):
        example = record.examples[index]
        is_apart = source(config, example) != config.data  # so its path may be taken
        side = " (class picture)" if example.is_class else " (held out)"
        name = example.path + side if is_apart else example.path
        crops = made.get(example.digest[:32], [])
        cause = _too_short(example, record.config) if index in active else _GONE
        file, views = find(source(config, example))(example.path), [View(*crop) for crop in crops]
        if record.config.fps and not example.frames:  # to a video model, a picture is one frame
            views = [replace(view, window=Window(0, 1, record.config.fps)) for view in views]
        names = (input_name(example.digest, *crop) for crop in crops)
        kept = [input_name(example.control, *c) for c in crops[:1] if example.control]
        own = [controls[example.path]] if example.path in controls else []
        entries[name] = replace(
            known_entry(example, file, views, cause),
            path=name,
            trained_with="\n".join(example.captions(config)),
            inputs=tuple(input_path(run.folder, each) for each in names),
            control_files=(*own, *(input_path(run.folder, each) for each in kept)),
        )
    if config.layout:  # the folder may hold much else, which is no part of the dataset
        return entries
    is_video = bool(record.config.fps) or any(example.frames for example in record.examples)
    apart = config.masks, config.controls
    listing = list_folder(config.data, VIDEO if is_video else [PICTURES], apart)
    if entries.keys().isdisjoint(listing.every_file):  # the data is not here
        return entries
    cause = "is not listed in `examples`" if config.examples else "was added after the run began"
    for name in read_layout(listing.every_file).roles.keys() - entries.keys():
        if not (entry := _unread(name, listing)).is_dropped:
            entry = replace(entry, problems=(cause,), is_dropped=True)
        entries[name] = entry
    since = (name for name in listing.excluded if name in entries and not entries[name].is_dropped)
    problems = [Problem(name, "was excluded after the run began", False) for name in since]
    return _with_problems(entries, listing.problems + problems)


def _unread(name: str, listing: Listing) -> Entry:
    file, caption = listing.every_file[name], listing.captions.get(name)
    mark = listing.marks.use.get(name)
    return Entry(
        name,
        caption,
        held_out=mark == HELD_OUT,
        file=file,
        mark=mark,
        is_dropped=mark == EXCLUDED,
        is_clip=clips.is_clip(file),
        is_model_written=listing.marks.is_model_written(name, caption),
    )


def known_entry(example: DataFile, file: Path, views: Sequence[View], cause: str | None) -> Entry:
    """Returns the entry for a run's or a plan's example. `cause` is why it is not trained on."""
    caption = example.caption or example.label
    known: dict[str, Any] = vars(example) | {"caption": caption, "file": file}
    problems = (cause,) if cause else ()
    is_clip = bool(example.frames)
    return Entry(
        **known, problems=problems, is_dropped=bool(cause), is_clip=is_clip, views=(*views,)
    )


def _too_short(example: DataFile, config: DiffusionConfig) -> str | None:
    lengths = [bucket[0] for bucket in config.buckets] if config.buckets else config.frames
    try:
        if example.frames and lengths:
            buckets.spread_windows(example.frames, example.seconds, lengths, config.fps, 1)
    except ValueError as error:
        return str(error)
    return None


def _with_problems(entries: dict[str, Entry], problems: list[Problem]) -> dict[str, Entry]:
    for problem in problems:
        entry = entries.get(problem.path) or Entry(problem.path, is_dropped=True)
        entries[problem.path] = replace(
            entry,
            problems=(*entry.problems, problem.message),
            blocks_training=entry.blocks_training or problem.blocks_training,
        )
    return dict(sorted(entries.items()))
