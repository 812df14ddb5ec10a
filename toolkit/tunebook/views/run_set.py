"""The runs that are compared: those that were given, and any that join their folder later."""

import os
import re
import threading
import time
from collections.abc import Collection, Hashable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from tunebook import urls
from tunebook.errors import DamagedError, TunebookError, counted, suggest
from tunebook.runs import checkpoints, metrics, scores, status, trial
from tunebook.runs import record as records
from tunebook.runs.atomic import stamp
from tunebook.runs.reader import RunReader, as_run
from tunebook.runs.remote import replica
from tunebook.values import MOST_RUNS
from tunebook.views import standings
from tunebook.views.grouping import Settings, settings_of, value_of
from tunebook.views.standings import Progress, Standings

Sources = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
_MOST_WATCHED = 64  # finished runs, each of whose files is looked at twice a second
_LISTING_SECONDS = 10
_PARTS: tuple[str, ...] = (records.NAME, metrics.NAME, status.NAME, checkpoints.FOLDER)
_PARTS += (f"{scores.GRIDS_FOLDER}/{scores.METHOD}",)


@dataclass(frozen=True)
class Question:
    """What runs are compared by. None leaves it to them."""

    metric: str | None = None
    over: str | None = "seed"
    is_higher_better: bool | None = None


@dataclass(frozen=True)
class Look:
    """The runs at one moment. A run keeps its number, and so its colour, as others come and go."""

    numbers: list[int]
    progress: list[Progress]
    key: Hashable  # which changes when any of them does

    @property
    def runs(self) -> dict[int, RunReader]:
        return {n: run.run for n, run in zip(self.numbers, self.progress, strict=True)}


class RunSet:
    """Reads again only the runs that have changed. Threads may share one."""

    def __init__(self, sources: Sources, only: Collection[str] | None = None) -> None:
        """`only` names the runs that are wanted from a folder."""
        self.only = None if only is None else frozenset(only)
        if isinstance(sources, str | os.PathLike):
            sources = [sources]
        elif isinstance(folder := getattr(sources, "folder", None), Path):  # a sweep
            sources = [folder]
        sources = [replica.address(source) or source for source in sources]
        self._addresses = [str(source) for source in sources if urls.is_url(source)]
        self._listed = time.monotonic()
        found = (replica.runs_at(str(at)) if urls.is_url(at) else [at] for at in sources)
        given = [(replica.local_path(at).resolve(), at) for places in found for at in places]
        self._addresses = [url for url in self._addresses if not replica.at(url).snapshot]
        self.sources = tuple(folder for folder, _ in given)
        self._runs: dict[Path, RunReader] = {}
        self._parents: list[Path] = []
        self._mirrors: set[Path] = set()  # in those, each of which is read in another folder
        self._unreadable: dict[Path, str] = {}
        self._progress: dict[Path, tuple[Hashable, Progress]] = {}
        self._settings: tuple[Hashable, Settings] | None = None
        self._guard = threading.RLock()
        for folder, source in given:
            if not records.is_run(folder) and any(map(_is_sweep, [folder, *folder.glob("*/")])):
                self._parents.append(folder)
                self._take_in(folder)
            else:
                self._add(as_run(source))
        if not given:
            raise TunebookError("there are no runs to compare")

    def folders(self) -> list[Path]:
        """Returns what a widget must watch. Among many runs, a finished one's parent is enough."""
        idle = {at for at, (_, run) in list(self._progress.items()) if not run.status.alive}
        every = list(self._runs)
        if len(every) > _MOST_WATCHED:
            every = [*dict.fromkeys(at.parent for at in every), *(set(every) - idle)]
        return list(dict.fromkeys([*self._parents, *every]))

    def look(self) -> Look:
        with self._guard:
            for parent in self._parents:  # which grows by the sweeps within one
                self._take_in(parent)
            if time.monotonic() - self._listed > _LISTING_SECONDS:
                self._take_in_remote()
            # Deleting a run is one way to drop it.
            found = {n: self._read(run) for n, run in enumerate(self._runs.values(), 1)}
            present = {number: entry for number, entry in found.items() if entry}
            key = hash(tuple((number, entry[0]) for number, entry in present.items()))
            return Look(list(present), [entry[1] for entry in present.values()], key)

    def settings(self, look: Look, over: str | None) -> Settings:
        runs = [run.run for run in look.progress]
        begun = ((run.status.state, bool(run.status.step)) for run in look.progress)
        key = over, *(stamp(run.folder / records.NAME) for run in runs), *begun
        with self._guard:
            if not self._settings or self._settings[0] != key:
                _refuse_unknown(runs, over)
                self._settings = key, settings_of(runs, over)
            return self._settings[1]

    def standings(self, look: Look, question: Question) -> Standings:
        progress, settings = look.progress, self.settings(look, question.over)
        metric = standings.usual_metric(progress, settings)
        if question.metric:
            metric = standings.known_metric(progress, question.metric)
        is_higher_better = question.is_higher_better
        if is_higher_better is None:
            is_higher_better = standings.direction(progress, metric)
        found = standings.standings(progress, settings, metric, is_higher_better, question.over)
        return replace(found, sentences=[*found.sentences, *self._faults()])

    def _faults(self) -> list[str]:
        """Returns what went wrong where no row shows it."""
        faults = list(self._unreadable.values())[:3]
        for parent in self._parents:
            if failures := trial.read_plan(parent).failures:
                name, cause = next(iter(failures.items()))
                lines = cause.strip().removeprefix(f"{parent / name}: ").splitlines()
                gist = lines[-1] if lines[0].startswith("Traceback") else " ".join(lines[:3])
                faults.append(
                    f"The sweep's last call failed for {counted(len(failures), 'run')}, such as "
                    f"{name}: {gist}"
                )
        return faults

    def _take_in_remote(self) -> None:
        """Adds the runs that have joined a remote folder. Its runs say if it is out of reach."""
        for url in self._addresses:
            with suppress(TunebookError):
                for folder in set(replica.runs_at(url)) - self._runs.keys():
                    self._add(RunReader(folder))
        self._listed = time.monotonic()

    def _take_in(self, parent: Path) -> None:
        new = [path for path in parent.glob("[!.]*/") if path not in self._runs]
        new = [path for path in new if path not in self._mirrors]
        if self.only is not None:
            new = [path for path in new if path.name in self.only]
        for folder in sorted(new, key=_by_value):
            if not records.is_run(folder):
                if parent in self.sources and folder not in self._parents and _is_sweep(folder):
                    self._parents.append(folder)
                continue
            try:
                self._add(run := RunReader(folder))
                if run.remote:
                    self._mirrors.add(folder)
                self._unreadable.pop(folder, None)
            except DamagedError as error:
                self._unreadable[folder] = f"Left out: {error}"

    def _add(self, run: RunReader) -> None:
        if run.folder not in self._runs and len(self._runs) >= MOST_RUNS:
            raise TunebookError(f"{run.folder.parent}: at most {MOST_RUNS:,} runs are compared")
        self._runs.setdefault(run.folder, run)

    def _read(self, run: RunReader) -> tuple[Hashable, Progress] | None:
        folder = run.folder
        if run.remote:
            run.remote.catch_up(is_idle=not replica.is_training(folder))
        key = (
            replica.is_training(folder),
            *(stamp(folder / name)[1:] for name in (*_PARTS, status.STOP)),
        )
        if folder not in self._progress or self._progress[folder][0] != key:
            if not records.is_run(folder):
                return None
            self._progress[folder] = key, Progress.of(run)
        return self._progress[folder]


def _is_sweep(folder: Path) -> bool:
    """Whether a folder holds runs, or will once its first trial has begun."""
    return (folder / trial.PLAN).exists() or any(map(records.is_run, folder.glob("*/")))


def _by_value(folder: Path) -> list[str | float]:
    """Sorts rank=4 before rank=16, and 5e-05 before 0.001."""
    parts = re.split(r"([0-9]+(?:\.[0-9]+)?(?:e[-+][0-9]+)?)", folder.name)
    return [float(part) if at % 2 else part for at, part in enumerate(parts)]


def _refuse_unknown(runs: Sequence[RunReader], over: str | None) -> None:
    if over is None or not runs or any(value_of(run.record, over) is not None for run in runs):
        return
    record = runs[0].record
    known = [*record.provenance.trial, *(record.user_config.params or ()), *dict(record.config)]
    raise TunebookError(f'over: no run has a setting called "{over}"; {suggest(str(over), known)}')
