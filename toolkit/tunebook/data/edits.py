"""Edits to a data folder's captions and marks, which can be undone."""

import fcntl
import os
import secrets
import stat
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

from tunebook.data import captions, history
from tunebook.data.data_file import DataFile
from tunebook.data.examples import relocate, source
from tunebook.data.folders import EXCLUDED, HELD_OUT, finder, plain, read_marks, reading
from tunebook.data.history import DONE, UNDONE, UNFINISHED, Change, Link, opened
from tunebook.data.record import record_of
from tunebook.data.scan import EVERY_MEDIUM, scan
from tunebook.errors import TunebookError, counted, listed, suggest, tell, warn
from tunebook.runs import atomic
from tunebook.runs.reader import RunReader

_CHANGED = "was changed meanwhile by another program"


class ChangedError(TunebookError):
    """A file is no longer as it was when an edit was planned."""


@dataclass(frozen=True)
class Edit:
    """What one Undo takes back, with a link for each folder whose files it changed."""

    title: str
    links: Sequence[Link]

    @property
    def is_finished(self) -> bool:
        return all(link.state != UNFINISHED for link in self.links)


@dataclass(frozen=True)
class _Plan:
    file: Path
    old: bytes | None
    new: bytes | None
    changes: Sequence[Change] = ()  # with `before` exactly as it is stored


@contextmanager
def editing(
    folder: Path, title: str, by_hand: bool = True
) -> Iterator[Callable[[Sequence[Change]], None]]:
    """Yields a function that makes some changes, or none of them if one cannot be made. All that it
    makes are one edit. One that is made by hand ends Redo. One that code makes does not, since a
    notebook is run again at any time."""
    refuse_read_only(folder)
    log, earlier = history.log_path(secrets.token_hex(16)), history.links_under(folder)
    links: dict[Path, Link] = {}
    began = 0

    def apply(changes: Sequence[Change]) -> None:
        nonlocal began
        if not changes:
            return
        places = {change.file.parent for change in changes}
        refuse_read_only(*places)
        with history.locked(places):
            plans = [_plan(file_changes) for file_changes in _by_file(changes)]
            if not began:
                began = _next_time(places)
                history.begin_log(log, title)
                cleanup.enter_context(_holding(log, title))
            new = [Link(place, began, log, UNFINISHED) for place in places - links.keys()]
            firsts = [_Plan(link.file, None, history.place_of(link.folder, folder)) for link in new]
            with _staged([*firsts, *plans, *_authorship(plans, by_hand)]) as commit:
                history.append(log, folder, [change for plan in plans for change in plan.changes])
                known = _mark([links[place] for place in places & links.keys()], UNFINISHED)
                commit()
            links.update({link.folder: link for link in _mark(new + known, DONE)})
        while by_hand and earlier:
            if (link := earlier.pop()).state == UNDONE:
                with suppress(OSError):  # another kernel has redone it
                    link.file.unlink()

    with ExitStack() as cleanup:
        yield apply


def edit(folder: Path, title: str, changes: Sequence[Change], by_hand: bool = True) -> None:
    """Makes these changes as one edit, or none of them if one cannot be made."""
    with editing(folder, title, by_hand) as apply:
        apply(changes)


def next_edits(folder: Path) -> tuple[Edit | None, Edit | None]:
    """Returns the edit that `undo` would take back, and the one that `redo` would make again."""
    links = history.links_under(folder)
    return _newest(links, UNDONE), _newest(links, DONE)


def undo(folder: Path) -> None:
    if last := _newest(history.links_under(folder), UNDONE):
        _replay(last, UNDONE)


def redo(folder: Path) -> None:
    if last := _newest(history.links_under(folder), DONE):
        _replay(last, DONE)


def refuse_read_only(*places: Path) -> None:
    """Raises if any of these files or folders exists and cannot be written."""
    for place in places:
        if os.path.exists(place) and not os.access(place, os.W_OK):
            raise TunebookError(
                f"{place}: is read-only, so nothing was changed. Allow writing to it, or work on "
                "a copy of the folder"
            )


def _newest(links: Sequence[Link], not_yet: str) -> Edit | None:
    """Returns the newest edit that is not yet in this state."""
    links = [link for link in links if link.state != not_yet]
    if not links:
        return None
    last = max(links, key=lambda link: link.time)
    if last.log.parent.name == history.FOLDER:
        history.check(last.log)  # it was left in the dataset for a fault, which this raises
    last_links = [link for link in links if (link.time, link.log) == (last.time, last.log)]
    return Edit(history.title(last.log), last_links)


def _replay(edit: Edit, state: str) -> None:
    """Undoes or redoes what it can of an edit. After a kill, some of that is so already."""
    places, left = [link.folder for link in edit.links], list[str]()
    refuse_read_only(*places)
    with history.locked(places), _holding(edit.links[0].log, edit.title):
        if not all(link.file.exists() for link in edit.links):
            raise ChangedError(f"{edit.title}: was just undone or redone in another kernel")
        changes = history.changes_of(edit.links)
        if state == UNDONE:
            changes = [change.reversed() for change in reversed(changes)]
        plans = [_plan(file_changes, left) for file_changes in _by_file(changes)]
        with _staged([*plans, *_authorship(plans, by_hand=True)]) as commit:
            links = _mark(edit.links, UNFINISHED, _next_time(places))
            commit()
        _mark(links, state)
    if left:
        warn(listed("These were changed since, and are left as they are:", left))


def _next_time(folders: Iterable[Path]) -> int:
    """Returns a time after that of every edit to these folders, whatever the clock has done."""
    earlier = (link.time + 1 for folder in folders for link in history.links_in(folder))
    return max([time.time_ns(), *earlier])


@contextmanager
def _holding(log: Path, title: str) -> Iterator[None]:
    """Keeps an edit that takes minutes, as captioning does, from being undone meanwhile."""
    with atomic.writing(log):
        file = log.open("ab")
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise TunebookError(f"{title}: is still going on; stop it first") from None
        except OSError:
            pass  # some network filesystems have no locks
        yield


def _mark(links: Sequence[Link], state: str, at: int | None = None) -> list[Link]:
    """Gives these links another state, and perhaps another time, and returns them so."""
    marked = [replace(link, state=state, time=at or link.time) for link in links]
    for old, new in zip(links, marked, strict=True):
        with _partway(old.file):
            old.file.rename(new.file)
            atomic.sync_folder(new.file.parent)
    return marked


def _authorship(plans: Sequence[_Plan], by_hand: bool) -> list[_Plan]:
    """Plans the record of who made these changes."""
    entries = defaultdict[Path, dict[str, str]](dict)
    for change in (change for plan in plans for change in plan.changes):
        entry = history.entry(change.file, change.key)
        entries[change.file.parent][entry] = "hand" if by_hand else "code"
    planned = []
    for folder, authors in entries.items():
        file, new = history.authors_file(folder), history.authors(folder) | authors
        planned.append(_Plan(file, _content(file), history.authors_text(new)))
    return planned


@contextmanager
def _staged(plans: Sequence[_Plan]) -> Iterator[Callable[[], None]]:
    """Writes the new files into their folders' histories, and yields a function that moves them
    into place, in order. That needs no more room on the disk."""
    plans = [plan for plan in plans if plan.new != plan.old]
    homes = [plan.file.parent for plan in plans]
    homes = [home if home.name == history.FOLDER else home / history.FOLDER for home in homes]
    staged = [home / f"{number}.staged" for number, home in enumerate(homes)]

    def sweep() -> None:
        for leftover in (file for home in set(homes) for file in home.glob("*.staged")):
            with suppress(OSError):
                leftover.unlink()

    def commit() -> None:
        for plan, draft in zip(plans, staged, strict=True):
            with _partway(plan.file):
                if _content(plan.file) != plan.old:
                    raise ValueError(_CHANGED)
                if plan.new is None:
                    plan.file.unlink()
                else:
                    draft.replace(plan.file)
                atomic.sync_folder(plan.file.parent)

    sweep()  # what a kill left
    try:
        for plan, draft in zip(plans, staged, strict=True):
            if plan.new is not None:
                with atomic.writing(plan.file), draft.open("xb") as file:
                    file.write(plan.new)
                    file.flush()
                    with suppress(OSError):  # it is new, or the disk has no permissions
                        os.fchmod(file.fileno(), stat.S_IMODE(plan.file.stat().st_mode))
                    os.fsync(file.fileno())
        yield commit
    finally:
        sweep()


@contextmanager
def _partway(file: Path) -> Iterator[None]:
    """Explains a failure that comes when some files may have been changed."""
    try:
        yield
    except (OSError, ValueError) as error:
        cause = f"cannot be written ({error.strerror})" if isinstance(error, OSError) else error
        raise TunebookError(
            f"{file}: {cause}, so the edit stopped there. In the dataset browser, Undo takes it "
            "back and Redo finishes it"
        ) from error


def _plan(changes: Sequence[Change], left: list[str] | None = None) -> _Plan:
    """Plans the changes to one file. Those that no longer fit are refused, or put in `left`."""
    file, fitting = changes[0].file, []
    refuse_read_only(file.parent, file)
    try:
        stored = opened(changes[0], old := _content(file))
        for change in changes:
            if found := stored.matching(change.key, change.before):
                fitting.append(replace(change, before=found[0]))
            elif left is None:
                raise ChangedError(f"{file}: {_CHANGED}, so nothing was saved")
            elif not stored.matching(change.key, change.after):
                left.append(f"{file}: {change.key}".removesuffix(": "))
        return _Plan(file, old, stored.rewritten(fitting) if fitting else old, fitting)
    except ValueError as error:
        if left is not None:
            left.append(f"{file}: {error}")
            return _Plan(file, None, None)
        raise TunebookError(f"{file}: {error}. Nothing was changed") from error


def _by_file(changes: Sequence[Change]) -> list[list[Change]]:
    groups = defaultdict(list)
    for change in changes:
        groups[change.file].append(change)
    return list(groups.values())


def _content(file: Path) -> bytes | None:
    if not os.path.lexists(file):
        return None
    with reading(file, captions.MAX_TABLE_BYTES) as source:
        return source.read()


Action = Callable[[], object]
_OFFERS: dict[str | None, dict[str, str | None]] = {
    None: {"Exclude": EXCLUDED, "Hold out": HELD_OUT},
    EXCLUDED: {"Include": None},
    HELD_OUT: {"Exclude": EXCLUDED, "Train on": None},
}


def offers(folder: Path, file: DataFile, do: Callable[[Action], object]) -> dict[str, Action]:
    """Returns an action for each mark that the file could have next. Each goes through `do`."""
    return {
        label: partial(do, partial(_set_mark, folder, file, label, mark))
        for label, mark in _OFFERS[file.mark].items()
        if not (file.is_class and mark == HELD_OUT)
    }


def exclude(folder: Path, names: Sequence[str], keep_edits: bool) -> None:
    """Marks files as excluded. With `keep_edits`, one that was marked or unmarked stays so."""
    if keep_edits:
        history.upgrade(folder)
    dataset, authors = scan(folder, EVERY_MEDIUM), cache(history.authors)
    changes, kept = [], []
    for name in dict.fromkeys(n if n in dataset.files else plain(n) for n in names):
        if name not in dataset.files:
            known = suggest(name, dataset.files)
            raise TunebookError(f'{folder}: has no picture, clip or song "{name}"; {known}')
        if (mark := dataset.marks.use.get(name)) == EXCLUDED:
            continue
        change = history.mark_change(dataset.files[name].file, "use", mark, EXCLUDED)
        entry = history.entry(change.file, change.key)
        if keep_edits and (mark or entry in authors(change.file.parent)):
            kept.append(name)
        else:
            changes.append(change)
    if changes:
        edit(folder, f"exclude {counted(len(changes), 'file')}", changes, by_hand=False)
    if kept:
        tell(listed(f"{folder}: these stay as you chose, and are not excluded:", kept))


def _set_mark(folder: Path, file: DataFile, label: str, mark: str | None) -> None:
    change = history.mark_change(file.file, "use", file.mark, mark)
    edit(folder, f"{label.lower()} {file.path}", [change])


def offers_in_ranking(run: RunReader, indices: Sequence[int]) -> Mapping[int, dict[str, Action]]:
    """Returns the offers for those of a run's examples whose files are on this machine."""

    def do(action: Action) -> None:
        action()
        tell("The folder is marked. This run keeps its data, and a new run obeys the mark.")

    record, found = record_of(run), {}
    config, find = relocate(record).dataset, cache(finder)
    for index in indices:
        example = record.examples[index]
        folder = source(config, example)
        if (file := find(folder)(example.path)).exists():
            mark = read_marks({example.path: file})[0].use.get(example.path)
            found[index] = offers(folder, replace(example, file=file, mark=mark), do)
    return found
