"""Sweep: a grid of runs that train one after another, from a config or from a function."""

import asyncio
import inspect
import json
import linecache
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import cloudpickle

from tunebook import urls
from tunebook.config import Config, choose_job
from tunebook.custom.blame import cell_sources
from tunebook.custom.fingerprints import digest, without_addresses
from tunebook.custom.references import digest_of_function, is_user_defined
from tunebook.custom.source_text import definition
from tunebook.errors import TunebookError, in_a_notebook, listed, warn
from tunebook.launch import finding, inherited, mirroring, processes, sampling_process
from tunebook.launch.claim import claim
from tunebook.launch.progress import progress_bar
from tunebook.launch.queue import enqueue
from tunebook.launch.train import launch
from tunebook.run import Run, deliver_news
from tunebook.runs import atomic, lock, status, trial
from tunebook.runs import record as records
from tunebook.runs.atomic import writing
from tunebook.runs.record import is_run
from tunebook.runs.trial import Plan
from tunebook.sweep_grid import as_stored, combinations_of, expand, folder_name, is_plain, places
from tunebook.sweep_process import Experiment
from tunebook.text import read_file
from tunebook.training.config import TrainingConfig, revise
from tunebook.values import MOST_QUEUED

_POLL_SECONDS = 0.2
_MADE_BY = ".made_by"  # in a sweep's folder: a digest of its function or its config


class Sweep:
    """A sweep's runs. It displays as their comparison, and can go wherever runs are expected."""

    def __init__(self, folder: Path, names: Iterable[str]) -> None:
        self.folder, self._names, self._opened = folder, list(names), dict[str, Run]()

    @property
    def runs(self) -> list[Run]:
        """In the order of the grid. A function's run is among them once its turn has come."""
        begun = [name for name in self._names if is_run(self.folder / name)]
        self._opened = {name: self._opened.get(name) or Run(self.folder / name) for name in begun}
        return list(self._opened.values())

    def __iter__(self) -> Iterator[Run]:
        return iter(self.runs)

    def __repr__(self) -> str:
        finished = sum(run.status.state == "finished" for run in self.runs)
        return f"<Sweep {self.folder.name}: {finished} of {len(self._names)} finished>"

    def stop(self) -> None:
        """Takes the waiting runs off the queue. The one that is training saves and stops."""
        if trial.is_running(self.folder):
            with writing(self.folder / status.STOP):
                (self.folder / status.STOP).touch()
        for run in reversed(self.runs):
            run.stop(wait=False)
        for run in self.runs:
            run.stop()
        while trial.is_running(self.folder):
            time.sleep(_POLL_SECONDS)

    def wait(self, *, progress: bool = True) -> None:
        """Blocks until every run has ended, then raises with the causes if any failed."""
        try:
            for _ in self._watch(progress):
                time.sleep(_POLL_SECONDS)
        except KeyboardInterrupt:
            raise KeyboardInterrupt("the sweep goes on; sweep.stop() saves and stops it") from None
        for run in self.runs:
            with suppress(TunebookError):
                run.wait(progress=progress and run.status.alive)
        self._raise_failures()

    async def wait_async(self, *, progress: bool = True) -> None:
        """Waits as `wait` does, while a notebook's widgets keep working."""
        for _ in self._watch(progress):
            await asyncio.sleep(_POLL_SECONDS)
        for run in self.runs:
            with suppress(TunebookError):
                await run.wait_async(progress=progress and run.status.alive)
        self._raise_failures()

    def scores(self, *prompts: Any, **options: Any) -> dict[str, dict[int, dict[str, float]]]:
        """Returns `run.scores(...)` by the name of each run that has a checkpoint. The comparison
        then shows them."""
        trained = (run for run in self.runs if run.checkpoints())
        return {run.folder.name: run.scores(*prompts, **options) for run in trained}

    def _watch(self, progress: bool) -> Iterator[None]:
        """Yields for as long as the function is being called."""
        with progress_bar(
            0, None, self.folder.name, progress and trial.is_running(self.folder)
        ) as show:
            while trial.is_running(self.folder):
                if now := trial.current(self.folder):
                    show(0, now.name + (f", to {now.share:.0%}" if now.share < 1 else ""))
                deliver_news()
                yield

    def _raise_failures(self) -> None:
        plan, ends = trial.read_plan(self.folder), {run.folder: run.status for run in self.runs}
        causes = {at: end.message for at, end in ends.items() if end.has_failed}
        causes |= {self.folder / name: cause for name, cause in plan.failures.items()}
        if plan.state == "running" and not lock.is_held(self.folder):
            raise TunebookError(
                f"{self.folder}: the sweep's process was killed, or failed as {status.OUTPUT} "
                "there says. Call tb.sweep again to go on"
            )
        if plan.note:
            warn(plan.note)
        if causes:
            lines = [f"{at}: {cause.removeprefix(f'{at}: ')}" for at, cause in causes.items()]
            raise TunebookError(listed("these runs failed:", lines))

    def _repr_mimebundle_(self, **_: object) -> dict[str, Any]:
        from tunebook import explore

        return {**explore.runs(self)._repr_mimebundle_(), "text/plain": repr(self)}

    def _ipython_display_(self) -> None:
        from tunebook import explore

        if in_a_notebook():
            explore.runs(self)._ipython_display_()
        else:
            print(self)


def sweep_config(config: Config, race: bool, grid: Mapping[str, Any]) -> Sweep:
    code = digest(config.model_dump(mode="json", exclude={"out", "mirror", "notes", *grid}))
    if family := _family_code(config):
        code = digest([code, family])
    if config.out is None:
        folder = _own_folder(finding.usual_folder(config.data, config.model, "sweep"), code)
        config = config.model_copy(update={"out": folder})
    configs = expand(config, grid)
    _refuse_a_run(config.out)
    jobs = [choose_job(each_config) for each_config in configs]
    sampling_process.unload()  # training needs the memory
    if race:
        if any(raced.evaluate_every == 0 for raced in configs):
            raise TunebookError("a race goes by evaluations, so evaluate_every cannot be 0")
        arguments = {c.out.name: {key: getattr(c, key) for key in grid} for c in configs}
        experiment = Experiment(partial(_fit, config), arguments, {})
        return _start(config.out, experiment, code, race, {}, config.mirror)
    if len(configs) > MOST_QUEUED:
        raise TunebookError(
            f"this grid has more than the limit of {MOST_QUEUED} runs in a queue; race it, or "
            "sweep a function that calls tb.fit"
        )
    if trial.is_running(config.out):
        raise _still_running(config.out)
    enqueue(jobs)
    atomic.write(config.out / _MADE_BY, code.encode())
    (config.out / trial.PLAN).unlink(missing_ok=True)  # of a race that this one takes to its end
    return Sweep(config.out, (queued.out.name for queued in configs))


def _family_code(config: Config) -> str | None:
    """Returns the digest of the user's own family that trains a config's model, if one does."""
    from tunebook.diffusion import models
    from tunebook.diffusion.record import DiffusionRecord

    with suppress(TunebookError):  # it is no diffusion model, or its runs will tell of the fault
        return models.family_code(DiffusionRecord(config, "diffusion"))
    return None


def _fit(base: Config, out: Path, **values: Any) -> None:
    job, config = choose_job(revise(base, values | places(base, out)))
    if run := claim(job, config, None):
        launch(job, run, progress=False)


def sweep_function(
    function: Callable[..., object],
    out: str | os.PathLike[str] | None,
    race: bool,
    grid: Mapping[str, Any],
    mirror: str | os.PathLike[str] | None,
) -> Sweep:
    name = getattr(function, "__name__", "sweep")
    combinations, signature = combinations_of(grid), inspect.signature(function)
    try:
        signature.bind("out", **combinations[0])
    except TypeError as error:
        raise TunebookError(
            f"{name} should take the run's folder, and then {', '.join(grid)} by name: {error}"
        ) from None
    code = digest_of_function(function)
    if families := [inherited.get(each).code for each in sorted(inherited.names())]:
        code = digest([code, families])  # the function may train with any of them
    if out is None:
        out = _own_folder(finding.usual_folder(name.strip("<>")), code)
    folder = Path(urls.out_folder(out))
    url = revise(TrainingConfig(model=name, out=folder), {"mirror": mirror}).mirror
    _refuse_a_run(folder)
    parameters = list(signature.parameters.values())[1:]
    defaults = {p.name: p.default for p in parameters if is_plain(p.default) and p.name not in grid}
    arguments, trained = dict[str, dict[str, Any]](), _trained_trials(folder)
    for values in combinations:
        # A run that took an argument's default is found again when that value joins the grid.
        found = is_plain(values) and trained.get(_key(as_stored(values | defaults)))
        name = found or folder_name(values)
        first = arguments.setdefault(name, values)
        if first is not values and without_addresses(repr(first)) != without_addresses(
            repr(values)
        ):
            raise TunebookError(
                f"two of these values would share the folder {name}; sweep names for them, and "
                "look each up in the function"
            )
    sampling_process.unload()
    experiment = Experiment(function, arguments, _sources(function))
    return _start(folder, experiment, code, race, defaults, url)


def _own_folder(usual: Path, code: str) -> Path:
    """Returns the folder of the sweep that had this digest, or else the next."""
    for marker in sorted(usual.parent.glob(f"*/{_MADE_BY}")):
        with suppress(ValueError):
            if read_file(marker, len(code)) == code.encode():
                return marker.parent
    return finding.next_folder(usual)


def _trained_trials(folder: Path) -> dict[str, str]:
    """Returns the names of a sweep's runs, by the `_key` of their arguments."""
    found = {}
    for run in filter(is_run, folder.glob("*/")):
        with suppress(TunebookError):
            found[_key(records.read(run).provenance.trial)] = run.name
    return found


def _key(values: Mapping[str, Any]) -> str:
    return json.dumps(values, sort_keys=True)


def _sources(function: object) -> dict[str, Any]:
    """Returns the text of the notebook's cells, and of the function's file as it is now, which may
    be edited long before the sweep ends."""
    sources, code = cell_sources(), getattr(function, "__code__", None)
    if code and definition(code) and (entry := linecache.cache.get(code.co_filename)):
        sources[code.co_filename] = entry[0], None, *entry[2:]
    return sources


def _start(
    folder: Path,
    experiment: Experiment,
    code: str,
    race: bool,
    defaults: Mapping[str, Any],
    mirror: str | None,
) -> Sweep:
    """Hands the trials to a process of their own, unless one has just these already."""
    trials = {
        name: as_stored({**values, **defaults}) for name, values in experiment.arguments.items()
    }
    plan, packed = Plan(trials, race, code, mirror=mirror), _packed(experiment)
    if mirror and not lock.is_held(folder):
        mirroring.check_for_sweep(mirror, folder)
    with ExitStack() as cleanup:
        try:
            held = cleanup.enter_context(lock.acquire(folder))
        except lock.BusyError:
            live = trial.read_plan(folder)
            if replace(live, failures={}, state="running", note="") != plan:
                raise _still_running(folder) from None
            return Sweep(folder, trials)
        (folder / status.STOP).unlink(missing_ok=True)
        trial.write_plan(folder, plan)
        atomic.write(folder / _MADE_BY, code.encode())
        cleanup.pop_all()
    processes.detach("tunebook.sweep_process", [held], packed)
    return Sweep(folder, trials)


def _packed(experiment: Experiment) -> bytes:
    """A function from the user's own module is copied as one from a cell is. Importing it would
    miss what has been set there since, and let one trial meet what another left."""
    function = getattr(experiment.function, "func", experiment.function)  # of a partial
    module = inspect.getmodule(function)
    with ExitStack() as undo:
        if module and module.__name__ != "__main__" and is_user_defined(module):
            cloudpickle.register_pickle_by_value(module)
            undo.callback(cloudpickle.unregister_pickle_by_value, module)
        return processes.pack(experiment)


def _still_running(folder: Path) -> TunebookError:
    return TunebookError(
        f"{folder}: a sweep of other code or other values is still running there. Wait for it, "
        "stop it with its stop(), or choose another `out`"
    )


def _refuse_a_run(folder: Path) -> None:
    if is_run(folder):
        raise TunebookError(f"{folder}: is a run; give the sweep an `out` of its own")
