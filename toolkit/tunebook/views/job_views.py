"""What a job adds to the views that every run has."""

import os
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from matplotlib.figure import Figure

from tunebook.runs.job import job_named, job_names
from tunebook.runs.reader import RunReader, as_run
from tunebook.runs.record import Record, is_run
from tunebook.runs.remote.replica import local_path
from tunebook.training.config import Target
from tunebook.training.task import Pixels
from tunebook.views.chart import Chart
from tunebook.views.gallery import Card

if TYPE_CHECKING:
    from tunebook.views.instrument import Instrument

INITIAL_WEIGHTS = "initial weights"  # a key of `settings`, which is noise as the seed is
Signatures = Mapping[str, Sequence[Hashable]]
Buttons = Mapping[str, Callable[[], object]]  # their actions, by label
# A sentence that explains the notes, and a function that gives the note under a sample.
SampleNotes = tuple[str, Callable[[Pixels], Card]]


class View(Protocol):
    """A `Gallery`, a `Table`, or whatever else can be shown both ways."""

    def figure(self) -> Figure: ...

    def html(self) -> str: ...


@dataclass(frozen=True)
class Words:
    """The words that titles and labels use for a run's examples, loss and samples."""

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


def config_settings(record: Record) -> dict[str, str]:
    return {key: in_words(value) for key, value in record.config if key != "out"}


def in_words(value: object) -> str:
    """Returns a setting in a few words."""
    if isinstance(value, Target):
        return f"({'; '.join(f'{k} {in_words(v)}' for k, v in value if v is not None)})"
    if isinstance(value, dict):
        return ", ".join(f"{k}: {v}" for k, v in value.items())
    if isinstance(value, tuple | list):
        return ", ".join(map(in_words, value))
    return "none" if value is None else f"{value:.10g}" if isinstance(value, float) else str(value)


@dataclass(frozen=True)
class JobViews:
    """A job's `views` module has one, as VIEWS. What it leaves out gets the plainest view."""

    words: Callable[[RunReader], Words] = lambda run: Words()

    # (run, first step, last step) -> the chart beside the fixed loss. The default is the metrics.
    loss_detail: Callable[[RunReader, int | None, int | None], Chart] | None = None
    baselines: Callable[[RunReader], Mapping[str, float]] = lambda run: {}  # for the held-out loss

    # (run, batch, the positions in it that are on the page) -> their view, and their players' HTML
    batch: Callable[[RunReader, Any, Sequence[int]], View] | None = None
    batch_players: Callable[[RunReader, Any, Sequence[int]], str] = lambda *_: ""
    batch_page_size: int = 16

    sample_players: Callable[[RunReader, int], str] = lambda run, step: ""  # HTML
    # (run, whether it is for a report, which shows no example that is no longer trained on)
    sample_notes: Callable[[RunReader, bool], SampleNotes | None] = lambda *_: None

    # (run, examples' indices) -> for the ranking, a small picture or a text, a flag, and buttons
    thumbnails: Callable[[RunReader, Sequence[int]], Mapping[int, Pixels | list[Pixels | str]]] = (
        lambda *_: {}
    )
    flags: Callable[[RunReader, Sequence[int]], Mapping[int, str]] = lambda *_: {}
    buttons: Callable[[RunReader, Sequence[int]], Mapping[int, Buttons]] = lambda *_: {}

    settings: Callable[[Any], dict[str, str]] = config_settings  # of a record, in words
    # (records, their seeds) -> for some of those keys, a value for each run that equal ones share
    signatures: Callable[[Any, Sequence[Hashable]], Signatures] = lambda *_: {}
    # (a metric) -> the settings with which the same weights would have another value of it
    measured_by: Callable[[str], Collection[str]] = lambda metric: ("model", "data", "loss", "seed")

    # (run, indices into the held-out set) -> each example's pictures and texts, for the mistakes
    held_out_examples: (
        Callable[[RunReader, Sequence[int]], Mapping[int, Sequence[Pixels | str]]] | None
    ) = None

    shows_dataset: Callable[[object], bool] = lambda source: False  # of a source that is no run
    dataset_browser: "Callable[[Any, Any], Instrument] | None" = None  # (source, resolution)

    # By title, functions that give the HTML of further sections of the report.
    report: Mapping[str, Callable[[RunReader], Iterable[str]]] = field(default_factory=dict)
    figures: Mapping[str, Callable[..., Figure]] = field(default_factory=dict)  # for `tb.views`


def views_of(run: RunReader) -> JobViews:
    return run.job.views() if run.job.views else JobViews()


def all_job_views() -> Iterator[JobViews]:
    """Yields every job's views. Those of the first job, which takes any folder, come last."""
    for job in map(job_named, reversed(job_names())):
        if job.views:
            yield job.views()


def words_of(run: RunReader) -> Words:
    return views_of(run).words(run)


def dataset_views(source: object) -> JobViews:
    """Returns the views of the job that shows the examples of this folder, plan or run."""
    if isinstance(source, str | os.PathLike) and is_run(local_path(source)):
        run = as_run(source)
        run.require(views_of(run).dataset_browser, "folder of examples")
        return views_of(run)
    return next(views for views in all_job_views() if views.shows_dataset(source))


def plot_dataset(
    source: Any,
    page: int = 1,
    *,
    show: str | tuple[int, ...] = "all",
    search: str = "",
    resolution: int | tuple[int, int] = 512,
) -> Figure:
    """Draws a page of the files of a folder, a plan or a run, with their captions and problems."""
    return dataset_views(source).figures["plot_dataset"](source, page, show, search, resolution)
