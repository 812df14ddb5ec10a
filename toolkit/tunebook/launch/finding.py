"""The folder of a call that names none: the run that the same call made before, or the next."""

import fcntl
import itertools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from tunebook.errors import TunebookError, listed, tell
from tunebook.launch.claim import OtherRunError, claim, refuse_unusable_settings
from tunebook.launch.mirroring import is_in_use
from tunebook.runs import atomic, lock
from tunebook.runs import record as records
from tunebook.runs.checkpoints import Checkpoint
from tunebook.runs.history import has_trained
from tunebook.runs.identity import CHANGES, Difference, Part, differences, texts
from tunebook.runs.job import ConfigT, InputsT, Job, OpenRun, RecordT
from tunebook.runs.metrics import Log
from tunebook.runs.record import Record
from tunebook.training.config import Role

HOME = "runs"  # in the working folder
_CHOOSING = ".choosing"
_MOST_CHANGES = 3  # that the line names


def usual_folder(*names: str | os.PathLike[str]) -> Path:
    """Returns the first run's folder for a model, and any data. Later ones end in -2, -3 and on."""
    words = (Path(os.path.abspath(name)).name for name in names)
    return Path(os.path.realpath(HOME), "-".join(words)[:200] or "run")


def numbered(usual: Path) -> dict[int, Path]:
    """Returns the folders that go by this name or by it with a number, in the order of those."""
    pattern = re.compile(rf"{re.escape(usual.name)}(?:-([1-9][0-9]{{0,8}}))?")
    found = ((pattern.fullmatch(path.name), path) for path in usual.parent.glob("*"))
    return dict(sorted((int(match[1] or 1), path) for match, path in found if match))


def next_folder(usual: Path) -> Path:
    """Returns the folder after the last. One in which nothing was trained is used again, so a
    mistake that fails before step 1 leaves no run behind."""
    found = reversed(numbered(usual).items())
    number = next((number for number, path in found if is_taken(path)), 0) + 1
    return usual if number == 1 else usual.with_name(f"{usual.name}-{number}")


def is_taken(folder: Path) -> bool:
    if lock.is_held(folder) or not folder.is_dir():
        return True
    return has_trained(folder) if records.is_run(folder) else any(folder.glob("[!.]*"))


def find_or_begin(
    job: Job[ConfigT, RecordT, InputsT],
    config: ConfigT,
    inputs: InputsT,
    *,
    attach: bool,
    complete: Callable[[RecordT, Sequence[Record]], RecordT] = lambda record, others: record,
) -> tuple[Path, OpenRun[RecordT, InputsT] | None]:
    """Returns the call's folder, and what `claim` gives there. The config's `out` is the usual
    folder. `complete` adds to a new run's record what only the other runs can tell."""
    usual = config.out
    refuse_unusable_settings(config)
    fresh = job.describe(config, inputs, None, None)
    with _choosing(usual.parent):
        others = [record for record in _runs_in(usual.parent) if record.job == job.name]
        changes = {}
        for other in others:
            folder = other.user_config.out
            changes[folder] = _evident_changes(other, fresh, inputs)
            if changes[folder]:
                continue
            try:
                there = config.model_copy(update={"out": folder})
                run = claim(job, there, inputs, attach=attach, must_be_same=True)
            except OtherRunError as error:
                changes[folder] = error.changes
            else:
                tell(f"{short_name(folder)}: {_how_it_goes_on(folder, run)}")
                return folder, run

        for other in others:  # so that a run which is here is not fetched, only to be refused
            if (url := config.mirror) and other.user_config.mirror == url and is_in_use(url):
                folder = other.user_config.out
                raise _mirror_is_taken(url, changes[folder], short_name(folder))
        folder = next_folder(usual)
        config = config.model_copy(update={"out": folder})
        fresh = complete(replace(fresh, user_config=config), others)
        line = f"{short_name(folder)}: a new run.{_what_changed(others, changes, fresh)}"
        fresh = replace(fresh, notes=(line, *fresh.notes))

        def describe(
            config: ConfigT, inputs: InputsT, earlier: RecordT | None, point: Checkpoint | None
        ) -> RecordT:
            """A new folder has an earlier run only if its mirror has just brought one."""
            return job.describe(config, inputs, earlier, point) if earlier else fresh

        try:
            return folder, claim(replace(job, describe=describe), config, inputs, must_be_same=True)
        except OtherRunError as error:
            raise _mirror_is_taken(str(config.mirror), error.changes, short_name(folder)) from None


def _mirror_is_taken(url: str, changes: Sequence[Difference], out: str) -> TunebookError:
    advice = "A new run needs another `mirror`"
    if all(change.part == Part.OPTION for change in changes):
        advice += f'. To go on with that one instead, give out="{out}"'
    lines = texts(changes, *Part)
    return TunebookError(f"{listed(f'{url}: holds a different run', lines)}\n{advice}")


@contextmanager
def _choosing(home: Path) -> Iterator[None]:
    """Takes turns with other kernels, or two would choose the same folder, or each its own for the
    same call."""
    with atomic.writing(home):
        home.mkdir(parents=True, exist_ok=True)
        file = (home / _CHOOSING).open("ab")
    with file:
        fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # a loader that was forked meanwhile has it too


def _runs_in(home: Path) -> list[Record]:
    """Returns the runs that can be read, those that were last written first."""
    found = []
    for folder in filter(records.is_run, home.glob("*/")):
        with suppress(TunebookError, OSError):
            if is_taken(folder):
                found.append(
                    ((folder / records.NAME).stat().st_mtime_ns, records.read(folder.resolve()))
                )
    return [record for _, record in sorted(found, key=lambda pair: -pair[0])]


def _evident_changes(run: Record, fresh: Record, inputs: object) -> list[Difference]:
    """Returns what sets a call apart from a run, as far as that shows without reading its data or
    running its code again. There may be a thousand runs to look through."""
    # A default that the call leaves out is the run's, if the call's job does not know it yet.
    as_called = replace(run, user_config=fresh.user_config, defaults=run.defaults | fresh.defaults)
    as_called = replace(as_called, optimizer_groups=fresh.optimizer_groups)
    as_called = replace(as_called, forks=(), phases=(), without=(), code_changes=())
    found = itertools.chain(differences(run, as_called), run.evident_changes(fresh, inputs))
    changes = [change for change in found if change.part in (*CHANGES, Part.SOURCE)]
    if any(change.name == "start_from" for change in changes):  # whose file decides these
        shaping = set(run.config.keys_with(Role.SHAPING)) - {"start_from"}
        unset = {key for key in shaping if getattr(fresh.user_config, key) is None}
        changes = [change for change in changes if change.name not in unset]
    for at, change in enumerate(changes):
        if change.part == Part.OPTION and hasattr(run.config, key := change.name):
            was, now = getattr(run.config, key), getattr(as_called.config, key)
            changes[at] = replace(change, text=f"{key} was {was!r} and is now {now!r}")
    return changes


def _how_it_goes_on(folder: Path, run: OpenRun[RecordT, InputsT] | None) -> str:
    if run:
        return f"the same call began this run. It goes on from step {_step(run):,}."
    if lock.is_held(folder):
        return "the same call is training this run."
    return "the same call trained this run, so there is nothing to train."


def _step(run: OpenRun[RecordT, InputsT]) -> int:
    return run.checkpoint.step if run.checkpoint else 0


def _what_changed(
    others: Sequence[Record], changes: dict[Path, list[Difference]], fresh: Record
) -> str:
    """Names the run that is most like the new one, and of several such the latest."""
    if not others:
        return ""

    def distance(run: Record) -> tuple[bool, int]:
        """An edit hides those within what was edited, so the code is counted by its entries."""
        found, old, new = changes[run.user_config.out], run.provenance.code, fresh.provenance.code
        names = {change.name for change in found if change.part not in (Part.SOURCE, Part.CODE)}
        edits = sum(old.get(name) != new.get(name) for name in old | new)
        return run.user_config.model != fresh.user_config.model, len(names) + edits

    nearest = min(others, key=distance)
    found, folder = changes[nearest.user_config.out], nearest.user_config.out
    by_name = {change.name: change.text for change in reversed(found)}
    lines = list(dict.fromkeys(by_name[change.name] for change in found))
    if nearest.user_config.model != fresh.user_config.model:
        if any(change.part == Part.DATA for change in found):  # it is another experiment
            return ""
        lines = [f"the model was {Path(nearest.user_config.model).name}"]
    more = f"; and {len(lines) - _MOST_CHANGES} more" if len(lines) > _MOST_CHANGES else ""
    line = f" Against {folder.name}, {'; '.join(lines[:_MOST_CHANGES])}{more}."
    has_steps_left = (fresh.config.steps or nearest.config.steps or 0) > Log(folder).last_step()
    if has_steps_left and all(change.part == Part.OPTION for change in found):
        line += f' To go on with that one instead, give out="{short_name(folder)}".'
    return line


def short_name(folder: Path) -> str:
    return f"{HOME}/{folder.name}"
