"""Widgets over the figures of pictures and clips."""

from tunebook.diffusion.widgets.dataset import dataset_browser

__all__ = ["dataset_browser"]
