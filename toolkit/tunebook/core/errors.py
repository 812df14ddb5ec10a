"""The errors and warnings that a user is meant to read."""

import difflib
import importlib.util
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

_MOST_LISTED = 20


class TunebookError(Exception):
    """A problem that the user can fix. The message names the file, the cause and the next step."""


class TunebookWarning(UserWarning):
    """Something that the user should know, though the work goes on."""


def warn(message: str) -> None:
    warnings.warn(message, TunebookWarning, stacklevel=2)


@contextmanager
def printed_warnings() -> Iterator[None]:
    """Show warnings as a command does: every one, on a line of its own."""

    def show(message: Warning | str, *_: object, **__: object) -> None:
        print(f"warning: {message}", file=sys.stderr)

    with warnings.catch_warnings():
        warnings.simplefilter("always", TunebookWarning)
        warnings.showwarning = show
        yield


def listed(heading: str, lines: Sequence[str]) -> str:
    more = [f"and {len(lines) - _MOST_LISTED:,} more"] if len(lines) > _MOST_LISTED else []
    return "\n  ".join([heading, *lines[:_MOST_LISTED], *more])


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
