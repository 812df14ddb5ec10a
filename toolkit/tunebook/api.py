"""The functions that a user calls."""

import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

from tunebook import lab
from tunebook.config import Config
from tunebook.data.record import FolderRecord
from tunebook.data.request import FolderRequest
from tunebook.diffusion.plan import Forecast
from tunebook.errors import TunebookError, amount, require
from tunebook.launch import sampling_process
from tunebook.launch.claim import claim
from tunebook.launch.dispatch import launch
from tunebook.launch.progress import tracked
from tunebook.launch.resume import find_origin, place
from tunebook.launch.sweep import enqueue, expand
from tunebook.run import Run
from tunebook.runs import cache
from tunebook.runs.record import is_run
from tunebook.sweeps import Sweep
from tunebook.training.config import revise


@dataclass(frozen=True, repr=False)
class Cached:
    """A config's share of the cache, by kind of entry."""

    folder: Path
    counts: dict[str, int]
    sizes: dict[str, int]  # in bytes

    @classmethod
    def of(cls, folder: Path, entries: Iterable[Path]) -> Self:
        counts, sizes = Counter[str](), Counter[str]()
        for path in sorted(entries):
            counts[path.parent.name] += 1
            sizes[path.parent.name] += path.stat().st_size
        return cls(folder, dict(counts), dict(sizes))

    def __repr__(self) -> str:
        if not self.counts:
            return "Nothing to precompute: this model has no encoders"
        kinds = (f"{kind}: {n:,}, {amount(self.sizes[kind])}" for kind, n in self.counts.items())
        return "\n  ".join([f"{amount(sum(self.sizes.values()))} of the cache is ready", *kinds])


class Plan(Forecast):
    """A config's `buckets`, `memory` and `warnings`. Displaying it shows them."""

    def _repr_html_(self) -> str:
        from tunebook.diffusion.views.plan import plan_figure
        from tunebook.views.markup import with_notes

        return with_notes(plan_figure(self), "The buckets and the memory needed", self.notes)


def plan(config: Config | str | os.PathLike[str]) -> Plan:
    """Checks a config against its data and its model, without loading or downloading weights.

    Example: `tb.plan(config).memory`
    """
    request, record = _without_a_run(config)
    return Plan(**vars(request.job.plan(record, request.notes)))


def precompute(config: Config | str | os.PathLike[str], *, progress: bool = True) -> Cached:
    """Encodes all that a config trains on into the cache. It goes on where it was interrupted."""
    request, record = _without_a_run(config)
    cache.sweep()
    entries = request.job.precompute(record, partial(tracked, shown=progress))
    return Cached.of(cache.folder(), entries)


def form(**values: Any) -> Any:
    """Returns a widget for the commonest config keys, which starts from these values. What is typed
    into it is kept in the working folder, so it outlasts the cell and the kernel.

    Its `config` is what it says now, `train()` starts that, and `run` is the run of it.

    Example: `tb.form(data="photos", prompt="a photo of sks dog", rank=16)`
    """
    from tunebook.diffusion.views.form import Form
    from tunebook.views.instrument import shared

    make = partial(Form, values, lab.sample_model, start, Run)
    shown = shared(("form", os.getcwd(), repr(values)), [], make)
    shown._recall()
    return shown


def fit(config: Config | str | os.PathLike[str], *, progress: bool = True) -> Run:
    """Trains here, from a Config or a config file. It goes on if `out` holds this run unfinished.

    Ctrl-C or Jupyter's interrupt saves, then raises KeyboardInterrupt. `progress` shows a bar.

    Example: `run = tb.fit(tb.Config(model="google/ddpm-cifar10-32", data="photos", out="runs/a"))`
    """
    config = _as_config(config)
    if claimed := claim(FolderRequest(config)):
        launch(claimed, progress=progress)
    return Run(config.out)


def start(config: Config | str | os.PathLike[str]) -> Run:
    """Trains as `fit` does, in a process that outlives this one, or attaches to a run in training.

    Example: `tb.start(config).wait()`
    """
    config = _as_config(config)
    if claimed := claim(FolderRequest(config), attach=True):
        launch(claimed, background=True)
    return Run(config.out)


def sweep(config: Config | str | os.PathLike[str], **grid: Iterable[Any]) -> Sweep:
    """Queues a run for every combination of these values, in folders within `config.out`. They
    train one at a time, in another process. Called again, it goes on with those that are left.

    Example: `tb.sweep(config, learning_rate=[1e-4, 1e-3], rank=[4, 16]).wait()`
    """
    config = _as_config(config)
    configs = expand(config, grid)
    if is_run(config.out):
        raise TunebookError(f"{config.out}: is a run; give the sweep an `out` of its own")
    sampling_process.unload()  # training needs the memory
    enqueue(map(FolderRequest, configs))
    return Sweep(config.out, [Run(each.out) for each in configs])


def resume(
    source: Run | str | os.PathLike[str],
    *,
    background: bool = False,
    accept_changed_data: bool = False,
    progress: bool = True,
    **changes: Any,
) -> Run:
    """Goes on from a run's newest checkpoint, or from one checkpoint file.

    `changes` are config keys that do not define the run: `steps=300` extends it, `data=...` says
    where its files are now, and `out=...` goes on in a new folder and leaves the old one alone.
    """
    config, checkpoint = find_origin(place(source), changes)
    options = {"is_resume": True, "accept_changed_data": accept_changed_data}
    claimed = claim(FolderRequest(config, checkpoint, **options), checkpoint)
    del checkpoint  # its weights should not stay in memory for the whole run
    if claimed:
        launch(claimed, background=background, progress=progress)
    return Run(config.out)


def _without_a_run(config: Config | str | os.PathLike[str]) -> tuple[FolderRequest, FolderRecord]:
    request = FolderRequest(_as_config(config), is_for_a_run=False)
    require("torch", "Reading a model", "torch", "diffusers", "transformers")
    return request, request.surveyed()


def _as_config(config: Config | str | os.PathLike[str]) -> Config:
    # Validated again, since pydantic's model_copy(update=...) checks nothing.
    return revise(config, {}) if isinstance(config, Config) else Config.load(config)
