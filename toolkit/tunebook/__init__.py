"""Tunebook: fine-tune from a notebook. docs/api.md describes every public name."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tunebook import views
    from tunebook.api import check, fit, form, plan, resume, start
    from tunebook.core.config import Config
    from tunebook.core.errors import TunebookError, TunebookWarning
    from tunebook.lab import sample_data, sample_model
    from tunebook.run import Run

__version__ = "0.1.0"
__all__ = [
    "Config",
    "Run",
    "TunebookError",
    "TunebookWarning",
    "check",
    "fit",
    "form",
    "plan",
    "resume",
    "sample_data",
    "sample_model",
    "start",
    "views",
]

_HOMES = {
    "Config": "core.config",
    "Run": "run",
    "TunebookError": "core.errors",
    "TunebookWarning": "core.errors",
    "sample_data": "lab",
    "sample_model": "lab",
    **dict.fromkeys(["check", "fit", "form", "plan", "resume", "start"], "api"),
}

if not TYPE_CHECKING:  # or a type checker would accept any misspelt name

    def __getattr__(name: str) -> Any:
        if name == "views":
            return importlib.import_module("tunebook.views")
        if name not in _HOMES:
            raise AttributeError(f"module 'tunebook' has no attribute {name!r}")
        return getattr(importlib.import_module(f"tunebook.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
