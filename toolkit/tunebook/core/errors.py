"""The errors and warnings that a user is meant to read."""

import difflib
import importlib.util
import re
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TextIO

_MOST_LISTED = 20
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class TunebookError(Exception):
    """A problem that the user can fix. The message names the file, the cause and the next step."""

    def __str__(self) -> str:
        return printable(super().__str__())


class TunebookWarning(UserWarning):
    """Something that the user should know, though the work goes on."""


def printable(text: str) -> str:
    """Returns text that any terminal or page shows as it is. A file's name may hold control
    characters, and bytes that are not text."""
    spelt = _CONTROL.sub(lambda found: f"\\x{ord(found[0]):02x}", text)
    return spelt.encode(errors="backslashreplace").decode()


def show(text: object, file: TextIO | None = None) -> None:
    """Prints a line that may hold a user's names."""
    print(printable(str(text)), file=file, flush=True)


def in_a_notebook() -> bool:
    """Whether what is printed goes to a cell."""
    return type(sys.stdout).__module__.startswith("ipykernel")


def tell(text: str) -> None:
    """Prints what is neither a warning nor a command's result. A notebook would show the error
    stream in red."""
    show(text, sys.stdout if in_a_notebook() else sys.stderr)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def warn(message: str) -> None:
    warnings.warn(printable(message), TunebookWarning, stacklevel=2)


@contextmanager
def printed_warnings() -> Iterator[None]:
    """Show warnings as a command does: every one, on a line of its own."""

    def on_a_line(message: Warning | str, *_: object, **__: object) -> None:
        show(f"warning: {message}", file=sys.stderr)

    with warnings.catch_warnings():
        warnings.simplefilter("always", TunebookWarning)
        warnings.showwarning = on_a_line
        yield


def listed(heading: str, lines: Sequence[str], most: int = _MOST_LISTED) -> str:
    more = [f"and {len(lines) - most:,} more"] if len(lines) > most else []
    return "\n  ".join([heading, *lines[:most], *more])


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
