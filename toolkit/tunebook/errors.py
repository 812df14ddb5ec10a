"""The errors and warnings that a user is meant to read."""

import difflib
import importlib.util
import re
import sys
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import islice
from typing import Any, TextIO

_MOST_LISTED = 20
_MOST_NAMES = 16  # that a suggestion lists in full
_ALIKE = 0.8  # difflib's ratio. At 0.75, "bias" is taken for "bars"
_WORD = re.compile(r"[^\W_]+")
_NOTES: ContextVar[list[str] | None] = ContextVar("notes", default=None)
addresses: dict[str, str] = {}  # of the folders that stand for remote runs, which errors name
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class TunebookError(Exception):
    """A problem that the user can fix. The message names the file, the cause and the next step."""

    def __str__(self) -> str:
        text = super().__str__()
        for folder, url in list(addresses.items()):
            text = text.replace(folder, url)
        return printable(text)

    @property
    def _render_traceback_(self) -> Callable[[], list[str]]:
        """IPython shows what this returns in the place of a traceback. It is offered only once, so
        that `%tb` shows the whole."""
        if "_was_shown" in vars(self):
            raise AttributeError("_render_traceback_")

        def render() -> list[str]:
            self._was_shown = True
            return [f"TunebookError: {self}", *getattr(self, "__notes__", ())]

        return render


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
    """Returns whether what is printed goes to a cell."""
    return type(sys.stdout).__module__.startswith("ipykernel")


def tell(text: str) -> None:
    """Prints what is neither a warning nor a command's result. A notebook would show the error
    stream in red."""
    if (notes := _NOTES.get()) is not None:
        notes.append(text)
    else:
        show(text, sys.stdout if in_a_notebook() else sys.stderr)


@contextmanager
def collected_notes() -> Iterator[list[str]]:
    """Yields a list that takes this thread's notes and warnings. A button has no cell to print
    to."""
    token = _NOTES.set(notes := list[str]())
    try:
        yield notes
    finally:
        _NOTES.reset(token)


def counted(number: int, noun: str) -> str:
    """Returns a number with its noun, such as "1 step" or "1,200 steps"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def warn(message: str) -> None:
    """Gives a TunebookWarning, or a note where `collected_notes` takes them."""
    if _NOTES.get() is not None:
        tell(message)
    elif in_a_notebook():  # with no registry, so that a cell that is run again says it again
        warnings.warn_explicit(printable(message), TunebookWarning, __name__, 0)
    else:
        warnings.warn(printable(message), TunebookWarning, stacklevel=2)


def show_warnings_as_notes() -> None:
    """Has a notebook show our warnings as plain notes, and all others as it did before."""
    others = warnings.showwarning

    def show_warning(message: Any, category: type[Warning], *place: Any, **more: Any) -> None:
        if issubclass(category, TunebookWarning):
            tell(f"Note: {message}")
        else:
            others(message, category, *place, **more)

    warnings.showwarning = show_warning


@contextmanager
def printed_warnings() -> Iterator[None]:
    """Shows warnings as a command does: every one, on a line of its own."""

    def on_a_line(message: Warning | str, *_: object, **__: object) -> None:
        show(f"warning: {message}", file=sys.stderr)

    with warnings.catch_warnings():
        warnings.simplefilter("always", TunebookWarning)
        warnings.showwarning = on_a_line
        yield


def listed(heading: str, lines: Sequence[str], most: int = _MOST_LISTED) -> str:
    """Returns a heading with up to `most` indented lines, and a count of the rest."""
    more = [f"and {len(lines) - most:,} more"] if len(lines) > most else []
    return "\n  ".join([heading, *lines[:most], *more])


def suggest(name: str, valid: Iterable[str], otherwise: str = "") -> str:
    """Returns a phrase with the valid names that a wrong one may have been meant as.

    If none is like it, the phrase lists them all. If they are too many for that, it is `otherwise`,
    or else gives some as examples.
    """
    names, typed = sorted(set(valid)), name.lower()
    matcher, likeness = difflib.SequenceMatcher(b=typed), {}
    for other in names:
        matcher.set_seq1(other.lower())
        likeness[other] = matcher.ratio()
    ranked = sorted(names, key=likeness.__getitem__, reverse=True)
    near = (
        other
        for other in ranked
        if likeness[other] >= _ALIKE or _is_slip_or_part(typed, other.lower())
    )
    if nearest := list(islice(near, 3)):
        return "the nearest valid names are " + ", ".join(nearest)
    if not names:
        return "there are none"
    if len(names) <= _MOST_NAMES:
        return "the valid names are " + ", ".join(names)
    examples = ", ".join(ranked[:5])
    return otherwise or f"no valid name is like it; some of the {len(names):,} are {examples}"


def _is_slip_or_part(typed: str, name: str) -> bool:
    """Returns whether what was typed is a name with one wrong letter, with its letters in another
    order, or with some of its words left out. difflib rates those low in a short name."""
    if len(typed) == len(name) > 2:
        return sum(map(str.__ne__, typed, name)) == 1 or sorted(typed) == sorted(name)
    typed_words = set(_WORD.findall(typed))
    return bool(typed_words) and typed_words <= set(_WORD.findall(name))


def require(extra: str, purpose: str, *modules: str) -> None:
    """Names the extra to install if a module is absent, without importing any of them."""
    missing = [name for name in modules if importlib.util.find_spec(name) is None]
    if missing:
        raise TunebookError(
            f'{purpose} needs {", ".join(missing)}; install Tunebook with its "{extra}" extra'
        )


def amount(size: int) -> str:
    """Returns a number of bytes in words."""
    if size < 1e5:
        return f"{size / 1e3:.0f} kB"
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.{int(size < 1e7)}f} MB"


class DamagedError(TunebookError):
    """A file of a run is not whole."""


def explain_failure(error: Exception) -> str:
    """Returns our own error's message, or any other's whole traceback."""
    known = isinstance(error, TunebookError)
    return str(error) if known else "".join(traceback.format_exception(error))
