"""The functions that a user calls."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tunebook import lab
from tunebook.core.config import Config, revise
from tunebook.core.errors import TunebookError
from tunebook.core.grid import expand
from tunebook.data.check import Findings, check_folder, with_layout
from tunebook.data.plan import Cached, Forecast
from tunebook.launch import ahead, local
from tunebook.launch.attend import attend
from tunebook.launch.background import spawn
from tunebook.launch.claim import claim
from tunebook.launch.origin import find_origin, place
from tunebook.launch.queue import enqueue
from tunebook.run import Run
from tunebook.store.lock import Lock
from tunebook.store.record import is_run
from tunebook.sweeps import Sweep


class Report(Findings):
    """A folder's `items`, `problems` and `notes`. Displaying it shows the pictures as they will be
    read."""

    def _repr_html_(self) -> str:
        from tunebook.views import plot_dataset
        from tunebook.views.pictures import findings_figure

        if 2 * sum(bool(item.notes) for item in self.items) > len(self.items):
            return _html(plot_dataset(self.folder), "The songs", [repr(self)])
        lines = [line.strip() for line in repr(self).split("\n")[1:]]
        return _html(findings_figure(self), "The pictures", lines)


class Plan(Forecast):
    """A config's `buckets`, `memory` and `warnings`. Displaying it shows them."""

    def _repr_html_(self) -> str:
        from tunebook.views.plan import plan_figure

        return _html(plan_figure(self), "The buckets and the memory needed", self.notes)


def _html(figure: Any, title: str, notes: Iterable[str]) -> str:
    from tunebook.views import markup

    return markup.image(figure, title) + markup.text("\n".join(notes))


def check(folder: str | os.PathLike[str]) -> Report:
    """Read every picture, clip, song and caption in a folder, and list every problem."""
    findings = check_folder(Path(os.path.expanduser(folder)).resolve(), medium=None)
    return Report(**vars(with_layout(findings)))


def plan(config: Config | str | os.PathLike[str]) -> Plan:
    """Check a config against its data and its model, without loading or downloading weights."""
    return Plan(**vars(ahead.forecast(_as_config(config))))


def precompute(config: Config | str | os.PathLike[str], *, progress: bool = True) -> Cached:
    """Encode all that a config trains on into the cache. It goes on where it was interrupted."""
    return ahead.precompute(_as_config(config), progress)


def form(**values: Any) -> Any:
    """A widget that starts from these config values. Its `config` is what it says now."""
    from tunebook.widgets.form import Form

    return Form(values, lab.sample_model)


def fit(config: Config | str | os.PathLike[str], *, progress: bool = True) -> Run:
    """Train here, from a Config or a config file. Carries on if `out` holds this run unfinished.

    Ctrl-C or Jupyter's interrupt saves, then raises KeyboardInterrupt.
    """
    config = _as_config(config)
    if lock := claim(config):
        _train(lock, config, progress)
    return Run(config.out)


def start(config: Config | str | os.PathLike[str]) -> Run:
    """Like `fit`, in a process that outlives this one. Attaches if the run is already training."""
    config = _as_config(config)
    if lock := claim(config, attach=True):
        spawn(lock)
    return Run(config.out)


def sweep(config: Config | str | os.PathLike[str], **grid: Iterable[Any]) -> Sweep:
    """Queue a run for every combination of these values, in folders within `config.out`. They
    train one at a time, in another process. Called again, it goes on with those that are left."""
    config = _as_config(config)
    configs = expand(config, grid)
    if is_run(config.out):
        raise TunebookError(f"{config.out}: is a run; give the sweep an `out` of its own")
    enqueue(configs)
    return Sweep(config.out, [Run(each.out) for each in configs])


def resume(
    source: Run | str | os.PathLike[str],
    *,
    background: bool = False,
    accept_changed_data: bool = False,
    progress: bool = True,
    **changes: Any,
) -> Run:
    """Go on from a run's newest checkpoint, or from one checkpoint file.

    `changes` are config keys that do not define the run: `steps=300` extends it, `data=...` says
    where its files are now, and `out=...` goes on in a new folder and leaves the old one alone.
    """
    config, checkpoint = find_origin(place(source), changes)
    lock = claim(
        config, checkpoint=checkpoint, accept_changed_data=accept_changed_data, resuming=True
    )
    del checkpoint  # its weights should not stay in memory for the whole run
    if lock and background:
        spawn(lock)
    elif lock:
        _train(lock, config, progress)
    return Run(config.out)


def _train(lock: Lock, config: Config, progress: bool) -> None:
    if config.workers == 1:
        local.train(lock, progress=progress)
    else:
        attend(lock, progress)


def _as_config(config: Config | str | os.PathLike[str]) -> Config:
    # Validated again, since pydantic's model_copy(update=...) checks nothing.
    return revise(config, {}) if isinstance(config, Config) else Config.load(config)
