"""What there is to browse in a folder, a plan or a run. No picture is opened here."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from tunebook.core.config import Config
from tunebook.core.protocols import Medium
from tunebook.core.settings import Size
from tunebook.core.window import Window
from tunebook.data import clips, windows
from tunebook.data.buckets import View
from tunebook.data.check import list_folder
from tunebook.data.examples import relocate, source
from tunebook.data.folders import Problem, finder
from tunebook.data.layout import read_layout
from tunebook.data.plan import Forecast
from tunebook.store import pictures
from tunebook.store.reader import RunReader
from tunebook.store.record import Example

_GONE = "was taken out when the data changed"


@dataclass(frozen=True)
class Entry:
    name: str
    caption: str | None = None
    file: Path | None = None  # None if it is not a picture
    problems: tuple[str, ...] = ()
    is_dropped: bool = False
    is_clip: bool = False
    # What a run or a plan knows of it, and reading it tells.
    frames: int = 0
    seconds: float = 0
    digest: str | None = None
    size: Size | None = None
    views: tuple[View, ...] = ()
    inputs: tuple[Path, ...] = ()
    is_held_out: bool = False


def of_folder(folder: Path) -> dict[str, Entry]:
    files, captions, problems = list_folder(folder, medium="video")
    layout = read_layout(files)
    entries = {
        name: _unread(name, captions.get(name) or role.label, files[name])
        for name, role in layout.roles.items()
    }
    return _with_problems(entries, problems + layout.problems)


def of_plan(plan: Forecast) -> dict[str, Entry]:
    return {
        name: _known(name, each.example, each.file, each.views, each.cause)
        for name, each in sorted(plan.planned.items())
    }


def of_run(run: RunReader) -> dict[str, Entry]:
    """Its examples, and if its data is on this machine, the files there that it leaves out."""
    record, made = run._record(), pictures.crops(run.folder)
    config, active = relocate(record), {*record.active, *record.class_active}
    find = cache(finder)
    entries = {}
    # Those in use come last, and take the place of an earlier version of themselves.
    for index in sorted(range(len(record.examples)), key=active.__contains__):
        example = record.examples[index]
        is_apart = source(config, example) != config.data  # so its path may be taken
        side = " (class picture)" if example.is_class else " (held out)"
        name, crops = example.path + side * is_apart, made.get(example.digest[:32], [])
        cause = _too_short(example, record.config) if index in active else _GONE
        file, views = find(source(config, example))(example.path), [View(*crop) for crop in crops]
        if record.config.fps and not example.frames:  # to a video model, a picture is one frame
            views = [replace(view, window=Window(0, 1, record.config.fps)) for view in views]
        names = (pictures.input_name(example.digest, *crop) for crop in crops)
        entries[name] = replace(
            _known(name, example, file, views, cause),
            caption="\n".join(example.captions(config)) or None,
            inputs=tuple(pictures.input_path(run.folder, each) for each in names),
        )
    is_video = bool(record.config.fps) or any(example.frames for example in record.examples)
    medium: Medium = "video" if is_video else "pictures"
    files, captions, problems = list_folder(config.data, config.masks, medium=medium)
    if entries.keys().isdisjoint(files):  # the data is not here
        return entries
    cause = "is not listed in `examples`" if config.examples else "was added after the run began"
    for name in read_layout(files).roles.keys() - entries.keys():
        entries[name] = replace(
            _unread(name, captions.get(name), files[name]), problems=(cause,), is_dropped=True
        )
    return _with_problems(entries, problems)


def _unread(name: str, caption: str | None, file: Path) -> Entry:
    return Entry(name, caption, file, is_clip=clips.is_clip(file))


def _known(
    name: str, example: Example, file: Path, views: Sequence[View], cause: str | None
) -> Entry:
    """`cause` is why it is not trained on."""
    return Entry(
        name,
        example.caption or example.label,
        file,
        problems=(cause,) if cause else (),
        is_dropped=bool(cause),
        is_clip=bool(example.frames),
        frames=example.frames,
        seconds=example.seconds,
        digest=example.digest,
        size=(example.width, example.height) if example.width else None,
        views=tuple(views),
        is_held_out=example.held_out,
    )


def _too_short(example: Example, config: Config) -> str | None:
    lengths = [bucket[0] for bucket in config.buckets] if config.buckets else config.frames
    try:
        if example.frames and lengths:
            windows.spread(example.frames, example.seconds, lengths, config.fps, 1)
    except ValueError as error:
        return str(error)
    return None


def _with_problems(entries: dict[str, Entry], problems: list[Problem]) -> dict[str, Entry]:
    for problem in problems:
        entry = entries.get(problem.path) or Entry(problem.path, is_dropped=True)
        entries[problem.path] = replace(entry, problems=(*entry.problems, problem.message))
    return dict(sorted(entries.items()))
