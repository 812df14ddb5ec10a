"""What a job adds to the views that every run has, and the figures that only a job can draw."""

import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.figure import Figure

from tunebook import jobs
from tunebook.runs.reader import RunReader, as_run
from tunebook.runs.record import Record, is_run
from tunebook.training.config import Target, TrainingConfig
from tunebook.training.task import Pixels
from tunebook.views.chart import Chart

Action = Callable[[], object]


@dataclass(frozen=True)
class Words:
    """What figures call a run's things."""

    example: str = "example"
    loss: str = "loss"
    fixed: str = "fixed examples"  # what the smooth curve is measured on
    training: str = "varies with the batch"
    spike: str = "a hard batch"
    samples: str = "Samples: the same request at each step, so only training changes them"
    keep: str = "does best on examples that it has never seen"
    base: str = "before training"
    ranked: str = ""
    hard: str = "A wrong label is hard; a duplicate is easy."


@dataclass(frozen=True)
class BatchView:
    """Each function takes a run, one of its batches, and a page."""

    page_size: int
    figure: Callable[[RunReader, Any, int], Figure]
    table: Callable[[RunReader, Any, int], str]  # HTML that has in full what the figure shortens
    players: Callable[[RunReader, Any, int], str] = lambda run, batch, page: ""
    # HTML that takes the place of the figure and the table in a widget.
    cards: Callable[[RunReader, Any, int], str] | None = None


class Note(NamedTuple):
    """What stands under a sample."""

    picture: Pixels
    name: str
    verdict: str
    is_warning: bool


class SampleNotes(NamedTuple):
    hint: str  # a sentence that explains them
    of: Callable[[Pixels], Note]


class Setting(NamedTuple):
    words: str
    identity: object  # equal in two runs if the setting is the same


def config_settings(record: Record, config: TrainingConfig) -> dict[str, Setting]:
    return {key: Setting(in_words(value), value) for key, value in config if key != "out"}


def in_words(value: object) -> str:
    """Returns a setting in a few words."""
    if isinstance(value, Target):
        return f"({'; '.join(f'{k} {in_words(v)}' for k, v in value if v is not None)})"
    if isinstance(value, dict):
        return ", ".join(f"{k}: {v}" for k, v in value.items())
    if isinstance(value, tuple):
        return ", ".join(map(in_words, value))
    return "none" if value is None else f"{value:.10g}" if isinstance(value, float) else str(value)


@dataclass(frozen=True)
class JobViews:
    """A job's `panels` module has one, as PANELS. What it leaves out gets the plainest view."""

    words: Callable[[RunReader], Words] = lambda run: Words()
    # (run, first step, last step) -> the chart beside the fixed loss. The default is the metrics.
    detail: Callable[[RunReader, int | None, int | None], Chart] | None = None
    baselines: Callable[[RunReader], Mapping[str, float]] = lambda run: {}  # for held-out loss
    batch: BatchView | None = None
    sample_players: Callable[[RunReader, int], str] = lambda run, step: ""  # a step's sounds
    sample_notes: Callable[[RunReader], SampleNotes | None] = lambda run: None
    # The same for a report, which must show no example that the run has stopped training on.
    report_notes: Callable[[RunReader], SampleNotes | None] = lambda run: None
    # (run, indices) -> a small picture or a text for these examples; and flags for any of them
    thumbnails: Callable[[RunReader, Sequence[int]], Mapping[int, Pixels | str]] = lambda *_: {}
    flags: Callable[[RunReader, Sequence[int]], Mapping[int, str]] = lambda *_: {}
    # (run, indices) -> the buttons beside each example in the ranking, by label
    offers: Callable[[RunReader, Sequence[int]], Mapping[int, Mapping[str, Action]]] = lambda *_: {}
    settings: Callable[[Any, Any], dict[str, Setting]] = config_settings  # (record, config)
    # With another value for one of these, the same weights would have another fixed loss.
    measured_by: Collection[str] = ("model", "data", "held_out", "loss", "seed")
    report: Mapping[str, Callable[[RunReader], Iterator[str]]] = field(default_factory=dict)
    shows_dataset: Callable[[object], bool] = lambda source: False  # that is not a run
    figures: Mapping[str, Callable[..., Figure]] = field(default_factory=dict)  # for `tb.views`


def views_of(run: RunReader) -> JobViews:
    panels: JobViews = jobs.module(run.record.kind, "views").VIEWS
    return panels


def words_of(run: RunReader) -> Words:
    return views_of(run).words(run)


def dataset_job(source: object) -> str:
    """Returns the name of the job whose views show this folder, plan or run."""
    if isinstance(source, str | os.PathLike) and is_run(Path(os.path.expanduser(source))):
        run = as_run(source)
        run.require(views_of(run).figures.get("plot_dataset"), "folder of examples")
        return run.record.kind
    offers = ((job, jobs.module(job, "views").VIEWS) for job in reversed(jobs.JOBS))
    return next(job for job, panels in offers if panels.shows_dataset(source))


def plot_dataset(
    source: Any,
    page: int = 1,
    *,
    show: str | tuple[int, ...] = "all",
    search: str = "",
    resolution: int | tuple[int, int] = 512,
) -> Figure:
    """Draws a page of the files of a folder, a plan or a run, with their captions and problems."""
    draw = jobs.module(dataset_job(source), "views").VIEWS.figures["plot_dataset"]
    figure: Figure = draw(source, page, show, search, resolution)
    return figure
