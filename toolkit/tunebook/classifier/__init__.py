"""Helpers that fine-tune a classifier of texts or pictures with `tb.train`, on transformers.
docs/classifier.md shows them at work."""

from tunebook.classifier.predicting import loss, model
from tunebook.classifier.reading import Labelled, read

__all__ = ["Labelled", "loss", "model", "read"]
