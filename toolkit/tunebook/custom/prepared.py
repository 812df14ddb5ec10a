"""The datasets that `tb.chat.read` and `tb.classifier.read` give. `tb.train` takes from one what
it would otherwise have to be told: how to show an example, what to sample, and the tokenizer."""

import copy
import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Generic, Protocol, Self, TypeVar, overload

from tunebook.errors import TunebookError, counted
from tunebook.runs import atomic
from tunebook.runs.record import INPUTS
from tunebook.text import downloaded


class Placed(Protocol):
    @property
    def place(self) -> str:
        """Where a row came from, such as "line 12" or a file's name."""


Row = TypeVar("Row", bound=Placed)


class Example(dict[str, Any]):
    """A model's inputs, and nothing else, so that `model(**batch)` takes a batch of them."""

    shown: dict[str, Any]  # what a person sees of it
    label: str = ""  # its class's name, which tells two runs apart where its number would not


def show(example: Example) -> dict[str, Any]:
    """Returns where an example came from, and what it holds."""
    return example.shown


class Prepared(Sequence[Example], Generic[Row]):
    """Rows that become examples as they are read. A slice, or a list of indices, gives another."""

    def __init__(self, rows: Sequence[Row], tokenizer: Any) -> None:
        # Private, so that they do not count as a dataset's settings.
        self._rows, self._tokenizer = rows, tokenizer

    @property
    def tokenizer(self) -> Any:
        """The tokenizer or the image processor that makes the examples."""
        return self._tokenizer

    def __len__(self) -> int:
        return len(self._rows)

    @overload
    def __getitem__(self, index: int) -> Example: ...

    @overload
    def __getitem__(self, index: slice | list[int]) -> Self: ...

    def __getitem__(self, index: int | slice | list[int]) -> Example | Self:
        if not isinstance(index, slice | list):
            return self._example(self._rows[index])
        part, rows = copy.copy(self), self._rows
        part._rows = rows[index] if isinstance(index, slice) else [rows[at] for at in index]
        return part

    def split(self, share: float) -> tuple[Self, Self]:
        """Returns the examples to train on, and about this share of them to hold out.

        The side follows from an example's input alone. So copies stay together, and correcting a
        label or an answer moves nothing.

        Example: `data, held_out = examples.split(0.2)`
        """
        if not isinstance(share, int | float) or not 0 < share < 1:
            raise TunebookError(f"split takes a share between 0 and 1, such as 0.2, not {share!r}")
        keys = [_digest(self._input(row)) for row in self._rows]
        if len(distinct := sorted(set(keys))) < 2:
            raise TunebookError(f"{counted(len(distinct), 'distinct example')} cannot be split")
        held = set(distinct[: min(max(round(share * len(distinct)), 1), len(distinct) - 1)])
        to_train = [at for at, key in enumerate(keys) if key not in held]
        return self[to_train], self[[at for at, key in enumerate(keys) if key in held]]

    def sample(self) -> Callable[[Any], Any] | None:
        """Returns the `sample` function of a run that is given none."""
        return None

    def end_tokens(self) -> list[int]:
        """Returns the tokens with which the model learns to end an answer."""
        return []

    def refuse_misfit(self, model: Any, held_out: object) -> None:
        """Raises if the model or the held-out examples do not go with these."""

    def _example(self, row: Row) -> Example:
        raise NotImplementedError

    def _input(self, row: Row) -> str:
        """Returns what the model is given of a row, without what it should answer."""
        raise NotImplementedError


def moved(folder: Path, data_version: int, *datasets: object) -> list[str]:
    """Returns a warning if the examples are no longer on the lines, or in the files, that a run
    shows for them. The first call notes where they are."""
    places = [row.place for each in datasets if isinstance(each, Prepared) for row in each._rows]
    if not places:
        return []
    path, now = folder / INPUTS / f"places_{data_version:08x}.txt", _digest(repr(places))
    if not path.exists():
        atomic.write(path, now)
    if downloaded(path).read_bytes() == now:
        return []
    return [
        f"{folder.name} has the same examples, but some have moved to other lines or files since "
        "it began. It shows them where they were then, so find them by their content"
    ]


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.encode()).hexdigest().encode()
