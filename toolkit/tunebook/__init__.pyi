from . import chat, classifier, explore, views
from .api import (
    compare,
    diff,
    fit,
    form,
    load_adapter,
    merge,
    plan,
    precompute,
    resize,
    resume,
    save_adapter,
    scale,
    start,
    sweep,
    train,
)
from .config import Config
from .custom.objective import weighted
from .errors import TunebookError, TunebookWarning
from .lab import sample_data, sample_model
from .launch.ray import start_ray
from .run import Run
from .workshop import caption, check, exclude

__version__: str
__all__ = [
    "Config",
    "Run",
    "TunebookError",
    "TunebookWarning",
    "caption",
    "chat",
    "check",
    "classifier",
    "compare",
    "diff",
    "exclude",
    "explore",
    "fit",
    "form",
    "load_adapter",
    "merge",
    "plan",
    "precompute",
    "resize",
    "resume",
    "sample_data",
    "sample_model",
    "save_adapter",
    "scale",
    "start",
    "start_ray",
    "sweep",
    "train",
    "views",
    "weighted",
]
