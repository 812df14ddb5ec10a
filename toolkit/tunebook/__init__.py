"""Tunebook: fine-tune from a notebook. docs/api.md describes every public name."""

import importlib
import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tunebook import explore, views
    from tunebook.api import check, fit, form, plan, precompute, resume, start, sweep
    from tunebook.api_adapters import diff, load_adapter, merge, resize, save_adapter, scale
    from tunebook.core.config import Config
    from tunebook.core.errors import TunebookError, TunebookWarning
    from tunebook.lab import sample_data, sample_model
    from tunebook.launch.local_ray import start_ray
    from tunebook.run import Run

# cuBLAS repeats its results only with this, and reads it once: before a notebook first uses CUDA.
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")

__version__ = "0.1.0"
__all__ = [
    "Config",
    "Run",
    "TunebookError",
    "TunebookWarning",
    "check",
    "diff",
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
    "views",
]

_HOMES = {
    "Config": "core.config",
    "Run": "run",
    "TunebookError": "core.errors",
    "TunebookWarning": "core.errors",
    "sample_data": "lab",
    "sample_model": "lab",
    "start_ray": "launch.local_ray",
    **dict.fromkeys(
        ["check", "fit", "form", "plan", "precompute", "resume", "start", "sweep"], "api"
    ),
    **dict.fromkeys(
        ["diff", "load_adapter", "merge", "resize", "save_adapter", "scale"], "api_adapters"
    ),
}

if not TYPE_CHECKING:  # or a type checker would accept any misspelt name

    def __getattr__(name: str) -> Any:
        if name in ("explore", "views"):
            return importlib.import_module(f"tunebook.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'tunebook' has no attribute {name!r}")
        return getattr(importlib.import_module(f"tunebook.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
