"""What there is to browse in a folder or a run. No picture is opened here."""

from dataclasses import dataclass, replace
from pathlib import Path

from tunebook.analysis.seen import crop_files
from tunebook.core.settings import Size
from tunebook.data.buckets import View
from tunebook.data.check import list_folder
from tunebook.data.examples import relocate, source
from tunebook.data.folders import Problem, finder
from tunebook.store import pictures
from tunebook.store.reader import RunReader


@dataclass(frozen=True)
class Entry:
    name: str
    caption: str | None = None
    file: Path | None = None  # None if it is not a picture
    problems: tuple[str, ...] = ()
    is_dropped: bool = False
    # What a run knows of it.
    digest: str | None = None
    size: Size | None = None
    views: tuple[View, ...] = ()
    inputs: tuple[Path, ...] = ()
    is_held_out: bool = False


def of_folder(folder: Path) -> dict[str, Entry]:
    files, captions, problems = list_folder(folder)
    entries = {name: Entry(name, captions.get(name), file) for name, file in files.items()}
    return _with_problems(entries, problems)


def of_run(run: RunReader) -> dict[str, Entry]:
    """Its examples, and if its data is on this machine, the files there that it leaves out."""
    record, made = run._record(), pictures.crops(run.folder)
    config, active = relocate(record), set(record.active)
    finders = {held_out: finder(source(config, held_out)) for held_out in (False, True)}
    entries, inputs = {}, crop_files(run, record.examples)
    # Those in use come last, and take the place of an earlier version of themselves.
    for index in sorted(range(len(record.examples)), key=active.__contains__):
        example, is_gone = record.examples[index], index not in active
        is_apart = source(config, example.held_out) != config.data  # so its path may be taken
        name = example.path + " (held out)" * is_apart
        entries[name] = Entry(
            name,
            example.caption or config.prompt,
            finders[example.held_out](example.path),
            ("was taken out when the data changed",) * is_gone,
            is_gone,
            example.digest,
            (example.width, example.height) if example.width else None,
            tuple(View(*crop) for crop in made.get(example.digest[:32], [])),
            tuple(inputs[index]),
            example.held_out,
        )
    files, captions, problems = list_folder(config.data, without=config.masks)
    if entries.keys().isdisjoint(files):  # the data is not here
        return entries
    cause = "is not listed in `examples`" if config.examples else "was added after the run began"
    for name in files.keys() - entries.keys():
        entries[name] = Entry(name, captions.get(name), files[name], (cause,), is_dropped=True)
    return _with_problems(entries, problems)


def _with_problems(entries: dict[str, Entry], problems: list[Problem]) -> dict[str, Entry]:
    for problem in problems:
        entry = entries.get(problem.path) or Entry(problem.path, is_dropped=True)
        entries[problem.path] = replace(entry, problems=(*entry.problems, problem.message))
    return dict(sorted(entries.items()))
