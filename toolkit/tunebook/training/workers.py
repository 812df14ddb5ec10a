"""The workers of one run. All go through the same steps, and the first one writes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Workers:
    rank: int = 0
    size: int = 1
    # Waits for every worker to give a value, and returns them all in order of rank.
    gather: Callable[[Any], list[Any]] = lambda value: [value]

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def agree(self, value: T) -> T:
        """Returns the first worker's value."""
        first: T = self.gather(value)[0]
        return first

    @contextmanager
    def share(self, items: Sequence[T]) -> Iterator[Sequence[T]]:
        """Yields this worker's items. Leaving waits until the others are done with theirs."""
        yield items[self.rank :: self.size]
        self.gather(None)

    def rows(self, count: int, slice_size: int) -> list[int]:
        """Returns this worker's rows of a batch. Its slices are dealt out in turn."""
        return [row for row in range(count) if row // slice_size % self.size == self.rank]


ALONE = Workers()
