"""Excluding a file or holding it out: from code, the dataset browser and the ranking."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from tunebook.errors import TunebookError, counted, listed, suggest, tell
from tunebook.media import changes, edits, history
from tunebook.media.check import every_medium, list_folder
from tunebook.media.data_file import DataFile
from tunebook.media.examples import relocate, source
from tunebook.media.folders import finder, plain
from tunebook.media.marks import EXCLUDED, HELD_OUT, read_marks
from tunebook.media.record import record_of
from tunebook.runs.reader import RunReader

Action = Callable[[], object]
_OFFERS: dict[str | None, dict[str, str | None]] = {
    None: {"Exclude": EXCLUDED, "Hold out": HELD_OUT},
    EXCLUDED: {"Include": None},
    HELD_OUT: {"Exclude": EXCLUDED, "Train on": None},
}


def offers(folder: Path, file: DataFile, do: Callable[[Action], object]) -> dict[str, Action]:
    """Returns an action for each mark that the file could have next. Each goes through `do`."""
    return {
        label: partial(do, partial(_mark, folder, file, label, mark))
        for label, mark in _OFFERS[file.mark].items()
        if not (file.is_class and mark == HELD_OUT)
    }


def exclude(folder: Path, names: Sequence[str], keep_edits: bool) -> None:
    if keep_edits:
        history.upgrade(folder)
    listing, authors = list_folder(folder, every_medium()), cache(history.authors)
    own, kept = [], []
    for name in dict.fromkeys(n if n in listing.every_file else plain(n) for n in names):
        if name not in listing.every_file:
            known = suggest(name, listing.every_file)
            raise TunebookError(f'{folder}: has no picture, clip or song "{name}"; {known}')
        if (mark := listing.marks.use.get(name)) == EXCLUDED:
            continue
        change = changes.of_mark(listing.every_file[name], "use", mark, EXCLUDED)
        entry = history.entry(change.file, change.key)
        if keep_edits and (mark or entry in authors(change.file.parent)):
            kept.append(name)
        else:
            own.append(change)
    if own:
        edits.edit(folder, f"exclude {counted(len(own), 'file')}", own, by_hand=False)
    if kept:
        tell(listed(f"{folder}: these stay as you chose, and are not excluded:", kept))


def _mark(folder: Path, file: DataFile, label: str, mark: str | None) -> None:
    change = changes.of_mark(file.file, "use", file.mark, mark)
    edits.edit(folder, f"{label.lower()} {file.path}", [change])


def offers_in_ranking(run: RunReader, indices: Sequence[int]) -> Mapping[int, dict[str, Action]]:
    """Returns the offers for those of a run's examples whose files are on this machine."""

    def do(action: Action) -> None:
        action()
        tell("The folder is marked. This run keeps its data, and a new run obeys the mark.")

    record, found = record_of(run), {}
    config, find = relocate(record), cache(finder)
    for index in indices:
        example = record.examples[index]
        folder = source(config, example)
        if (file := find(folder)(example.path)).exists():
            mark = read_marks({example.path: file})[0].use.get(example.path)
            found[index] = offers(folder, replace(example, file=file, mark=mark), do)
    return found
