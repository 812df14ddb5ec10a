from .callback import ReportCheckpointCallback
from .checkpoint import TensorflowCheckpoint
from .job import load_weights

__all__ = ["ReportCheckpointCallback", "TensorflowCheckpoint", "load_weights"]
