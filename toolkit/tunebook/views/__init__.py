"""Figures of a run, a dataset or an adapter, and the pages of the widgets that show the same.

The public names are plain functions that return a matplotlib Figure. Each instrument has a module.
Only `instrument` imports the widget libraries, so drawing a figure loads none of them.
"""

from typing import Any

from tunebook.views.adapters import plot_diff, plot_drift, plot_spectrum
from tunebook.views.batch import plot_batch
from tunebook.views.checkpoints import plot_checkpoints
from tunebook.views.effect import plot_effect
from tunebook.views.job_views import all_job_views, plot_dataset
from tunebook.views.loss import plot_loss, plot_training
from tunebook.views.mistakes import plot_mistakes
from tunebook.views.ranking import plot_ranking
from tunebook.views.runs import plot_runs
from tunebook.views.samples import plot_samples
from tunebook.views.scores import plot_scores

__all__ = [
    "plot_batch",
    "plot_checkpoints",
    "plot_clip",
    "plot_columns",
    "plot_dataset",
    "plot_diff",
    "plot_drift",
    "plot_effect",
    "plot_loss",
    "plot_mistakes",
    "plot_ranking",
    "plot_roll",
    "plot_runs",
    "plot_samples",
    "plot_scores",
    "plot_spectrum",
    "plot_training",
]


def __getattr__(name: str) -> Any:
    """Finds the figures that belong to a job."""
    for views in all_job_views() if name in __all__ else ():
        if name in views.figures:
            return views.figures[name]
    raise AttributeError(f"module 'tunebook.views' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
