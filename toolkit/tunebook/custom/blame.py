"""Showing a user where their own function failed."""

import linecache
import sysconfig
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tunebook.backends.memory import OutOfMemoryError, naming_exhaustion
from tunebook.errors import TunebookError
from tunebook.training.task import CallbackError

_LIBRARIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib")),
    str(Path(__file__).parents[1]),
)
_MOST_NAMED = 16


def is_library(file: str) -> bool:
    """Whether a source file belongs to Python, to Tunebook or to an installed package."""
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)
    return is_installed or file.startswith((*_LIBRARIES, "<frozen "))


@contextmanager
def blamed(function: str, examples: Sequence[int] = ()) -> Iterator[None]:
    """Turns an error into one that has the user's own lines, and the examples that were in hand."""
    try:
        with naming_exhaustion("the device"):
            yield
    except (OutOfMemoryError, CallbackError):
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        user_frames = [frame for frame in frames if not is_library(frame.filename)]
        cause = str(error)
        if not isinstance(error, TunebookError):
            cause = f"{type(error).__name__}: {cause}"
        where = f" on {example_names(examples)}" if examples else ""
        lines = "".join(traceback.format_list(user_frames[-4:]))
        raise CallbackError(f"`{function}` failed{where}:\n{lines}{cause}") from error


def example_names(examples: Sequence[int]) -> str:
    """Returns words such as "examples 3, 17". Those that are held out have negative numbers."""
    numbers = ", ".join(str(~index if index < 0 else index) for index in examples[:_MOST_NAMED])
    if len(examples) > _MOST_NAMED:
        numbers += f" and {len(examples) - _MOST_NAMED:,} more"
    noun = "examples" if len(examples) > 1 else "example"
    return f"held-out {noun} {numbers}" if examples[0] < 0 else f"{noun} {numbers}"


def cell_sources() -> dict[str, Any]:
    """Returns the code of a notebook's cells, which no file has, as `linecache` keeps it."""
    entries = dict(linecache.cache).items()
    return {name: entry for name, entry in entries if len(entry) == 4 and entry[1] is None}
