"""What there is to browse in a folder, a plan or a run. No picture is opened here."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import zip_longest
from pathlib import Path
from typing import Any

from tunebook.data import buckets, clips
from tunebook.data.buckets import View
from tunebook.data.data_file import DataFile, Window
from tunebook.data.examples import find_partners, relocate, source
from tunebook.data.folders import EXCLUDED, Problem, finder
from tunebook.data.scan import PICTURES, VIDEO, Dataset, scan
from tunebook.diffusion.config import DiffusionConfig
from tunebook.diffusion.inputs import crop_views, input_name, input_path, stored_controls
from tunebook.diffusion.record import DiffusionRecord, record_of
from tunebook.runs.reader import RunReader

_GONE = "was taken out when the data changed"


@dataclass(frozen=True)
class Entry(DataFile):
    """A file as the dataset browser shows it. One that is not a picture or a clip has no `file`."""

    problems: tuple[str, ...] = ()
    is_dropped: bool = False
    blocks_training: bool = False
    is_clip: bool = False
    is_model_written: bool = False  # whether a model wrote its caption
    trained_with: str = ""  # the text that a run gives it, which may be the prompt
    views: tuple[View, ...] = ()  # the crops that training may choose from
    inputs: tuple[Path, ...] = ()  # a run's copies of those crops
    # For each of its controls: the original, and then a run's copy of that.
    control_files: tuple[tuple[Path, ...], ...] = ()


def of_folder(dataset: Dataset) -> dict[str, Entry]:
    """Returns an entry for each of a folder's files, and for whatever else has a problem."""
    entries = {path: _unread_entry(file, dataset) for path, file in dataset.with_roles.items()}
    return _with_problems(entries, [*dataset.problems, *dataset.layout.problems])


def of_run(run: RunReader) -> dict[str, Entry]:
    """Returns a run's examples and, if its data is on this machine, the files it leaves out."""
    record = record_of(run)
    config = relocate(record)
    entries = {entry.path: entry for entry in _example_entries(run.folder, record, config)}
    if config.layout:  # the folder may hold much else, which is no part of the dataset
        return entries
    is_video = bool(record.config.fps) or any(example.frames for example in record.examples)
    media = VIDEO if is_video else [PICTURES]
    dataset = scan(config.data, media, without=(config.masks, *config.control_folders))
    if entries.keys().isdisjoint(dataset.files):  # the data is not here
        return entries
    cause = "is not listed in `examples`" if config.examples else "was added after the run began"
    for path in dataset.with_roles.keys() - entries.keys():
        entry = _unread_entry(dataset.files[path], dataset)
        if not entry.is_dropped:
            entry = replace(entry, problems=(cause,), is_dropped=True)
        entries[path] = entry
    since = (path for path in dataset.excluded if path in entries and not entries[path].is_dropped)
    problems = [Problem(path, "was excluded after the run began", False) for path in since]
    return _with_problems(entries, dataset.problems + problems)


def _example_entries(
    run_folder: Path, record: DiffusionRecord, config: DiffusionConfig
) -> Iterator[Entry]:
    """Yields an entry for every example that a run has had. Those in use come last, so that they
    take the place of an earlier version of themselves. `config` says where the files are now."""
    crops_by_digest, active = crop_views(run_folder), {*record.active, *record.class_active}
    find, paths = cache(finder), list(dict.fromkeys(example.path for example in record.examples))
    controls = [find_partners(folder, paths, "control")[0] for folder in config.control_folders]
    for index in sorted(range(len(record.examples)), key=active.__contains__):
        example = record.examples[index]
        folder, name = source(config, example), example.path
        if folder != config.data:  # so a file in the data may have the same path
            name += " (class picture)" if example.is_class else " (held out)"
        crops = crops_by_digest.get(example.digest[:32], [])
        views = [View(*crop) for crop in crops]
        if record.config.fps and not example.frames:  # to a video model, a picture is one frame
            views = [replace(view, window=Window(0, 1, record.config.fps)) for view in views]
        originals = [files.get(example.path) for files in controls]
        stored = stored_controls(example, crops_by_digest)
        copies = [input_path(run_folder, copy) if copy else None for copy in stored]
        control_files = [tuple(filter(None, pair)) for pair in zip_longest(originals, copies)]
        cause = _too_short(example, record.config) if index in active else _GONE
        yield replace(
            known_entry(example, find(folder)(example.path), views, cause),
            path=name,
            trained_with="\n".join(example.captions(config)),
            inputs=tuple(input_path(run_folder, input_name(example.digest, *c)) for c in crops),
            control_files=tuple(control_files),
        )


def _unread_entry(file: DataFile, dataset: Dataset) -> Entry:
    return Entry(
        file.path,
        file.caption or file.label,
        held_out=file.held_out,
        is_class=file.is_class,
        file=file.file,
        mark=file.mark,
        is_dropped=file.mark == EXCLUDED,
        is_clip=clips.is_clip(file.file),
        is_model_written=dataset.marks.is_model_written(file.path, file.caption),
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
        # What has no entry yet is no picture, and may still be used, as a caption in doubt is.
        is_dropped = problem.blocks_training or problem.is_left_out
        entry = entries.get(problem.path) or Entry(problem.path, is_dropped=is_dropped)
        entries[problem.path] = replace(
            entry,
            problems=(*entry.problems, problem.message),
            blocks_training=entry.blocks_training or problem.blocks_training,
        )
    return dict(sorted(entries.items()))
