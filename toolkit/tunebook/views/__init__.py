"""Plain functions from a run or a dataset to a matplotlib Figure."""

from tunebook.views.loss import plot_loss
from tunebook.views.pictures import plot_batch, plot_samples

__all__ = ["plot_batch", "plot_loss", "plot_samples"]
