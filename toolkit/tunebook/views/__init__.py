"""Plain functions from a run, a dataset or an adapter to a matplotlib Figure."""

from tunebook.views.adapters import plot_diff, plot_drift, plot_spectrum
from tunebook.views.batch import plot_batch
from tunebook.views.checkpoints import plot_checkpoints
from tunebook.views.clips import plot_clip
from tunebook.views.columns import plot_columns
from tunebook.views.dataset import plot_dataset
from tunebook.views.loss import plot_loss
from tunebook.views.pictures import plot_samples
from tunebook.views.ranking import plot_ranking
from tunebook.views.rolls import plot_roll
from tunebook.views.runs import plot_runs
from tunebook.views.training import plot_training

__all__ = [
    "plot_batch",
    "plot_checkpoints",
    "plot_clip",
    "plot_columns",
    "plot_dataset",
    "plot_diff",
    "plot_drift",
    "plot_loss",
    "plot_ranking",
    "plot_roll",
    "plot_runs",
    "plot_samples",
    "plot_spectrum",
    "plot_training",
]
