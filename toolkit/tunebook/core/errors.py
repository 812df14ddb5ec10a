"""The errors and warnings that a user is meant to read."""

import difflib
import importlib.util
import warnings
from collections.abc import Iterable


class TunebookError(Exception):
    """A problem that the user can fix. The message names the file, the cause and the next step."""


class TunebookWarning(UserWarning):
    """Something that the user should know, though the work goes on."""


def warn(message: str) -> None:
    warnings.warn(message, TunebookWarning, stacklevel=2)


def suggest(name: str, valid: Iterable[str]) -> str:
    """A phrase that lists the valid names nearest to a misspelt one."""
    names = sorted(set(valid))
    close = difflib.get_close_matches(name.lower(), names, n=3, cutoff=0.6)
    nearest = close or difflib.get_close_matches(name.lower(), names, n=5, cutoff=0)
    return "the nearest valid names are " + ", ".join(nearest)


def require(extra: str, purpose: str, *modules: str) -> None:
    """Name the extra to install if a module is absent, without importing any of them."""
    missing = [name for name in modules if importlib.util.find_spec(name) is None]
    if missing:
        raise TunebookError(
            f'{purpose} needs {", ".join(missing)}; install Tunebook with its "{extra}" extra'
        )
