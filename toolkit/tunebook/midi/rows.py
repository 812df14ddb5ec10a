"""Sequences laid out as the rows of batches, in each mode. Every token is placed exactly once."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from tunebook.midi.packing import pack
from tunebook.midi.vocab import Tokens


class Piece(NamedTuple):
    """An example's tokens, or some of them."""

    tokens: Tokens
    text: str
    id: object
    start: int = 0  # where in the example it begins

    def cut(self, count: int) -> tuple["Piece", "Piece | None"]:
        rest = self._replace(tokens=self.tokens[count:], start=self.start + count)
        return self._replace(tokens=self.tokens[:count]), rest if len(rest.tokens) else None


Rows = list[list[Piece]]


def whole(examples: Iterable[Piece], count: int, width: int, packed: bool) -> Iterator[Rows]:
    """Yields batches of `count` rows. Only an example that is longer than a row is cut."""
    pieces = (piece for example in examples for piece in _fitting(example, width))
    rows = pack(pieces, lambda piece: len(piece.tokens), width) if packed else ([p] for p in pieces)
    while batch := list(islice(rows, count)):
        yield batch + [[] for _ in range(count - len(batch))]


def _fitting(example: Piece | None, width: int) -> Iterator[Piece]:
    while example:
        piece, example = example.cut(width)
        yield piece


def continuous(examples: Iterable[Piece], count: int, width: int, packed: bool) -> Iterator[Rows]:
    """Yields batches in which what overflows a row goes on in the same row of the next batch."""
    source, left = iter(examples), list[Piece | None]([None] * count)
    while True:
        batch: Rows = [[] for _ in range(count)]
        for lane, row in enumerate(batch):
            room = width
            while room and (packed or not row) and (example := left[lane] or next(source, None)):
                piece, left[lane] = example.cut(room)
                row.append(piece)
                room -= len(piece.tokens)
        if not any(batch):
            return
        yield batch
