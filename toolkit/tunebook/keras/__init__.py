"""Keras checkpoints, on Ray Train or without it. docs/keras.md describes these names.

Importing this loads neither Keras nor Ray, so it cannot decide which Keras a program gets.
"""

from typing import TYPE_CHECKING, Any

from tunebook.core.errors import require
from tunebook.keras.callback import ReportCheckpointCallback
from tunebook.keras.variables import load_weights

if TYPE_CHECKING:
    from tunebook.keras.checkpoint import TensorflowCheckpoint

__all__ = ["ReportCheckpointCallback", "TensorflowCheckpoint", "load_weights"]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name != "TensorflowCheckpoint":
            raise AttributeError(f"module 'tunebook.keras' has no attribute {name!r}")
        require("ray", name, "ray", "pyarrow")
        from tunebook.keras.checkpoint import TensorflowCheckpoint

        return TensorflowCheckpoint
