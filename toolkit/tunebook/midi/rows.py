"""Laying examples out in the rows of batches, in a way that can be left and taken up again."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import NamedTuple

from tunebook.midi.batches import pack
from tunebook.midi.vocab import Tokens


class Piece(NamedTuple):
    """An example's tokens, or some of them."""

    tokens: Tokens
    text: str
    id: object
    place: int = 0  # of the example in its epoch
    start: int = 0  # where in the example it begins

    def cut(self, count: int) -> tuple["Piece", "Piece | None"]:
        rest = self._replace(tokens=self.tokens[count:], start=self.start + count)
        return self._replace(tokens=self.tokens[:count]), rest if len(rest.tokens) else None


Rows = list[list[Piece]]
Given = list[list[int]]  # the row, start and end of each piece of an example that a batch has had


class Layout(Iterator[Rows]):
    """Yields batches of `count` rows of `width` tokens.

    Packing reads ahead, and a long example spans batches. So `unfinished` has the places of the
    examples that were read and are not all given. Another Layout goes on from those, as `resumed`,
    and the examples after them.
    """

    def __init__(
        self,
        resumed: Iterable[tuple[Piece, Given]],
        examples: Iterable[Piece],
        count: int,
        width: int,
        continuous: bool,
        packed: bool,
    ) -> None:
        self.unfinished: dict[int, Given] = {}
        self._lengths: dict[int, int] = {}
        begun = [(self._noted(example, given), given) for example, given in resumed]
        fresh = (self._noted(example, []) for example in examples)
        lay_out = _continuous_rows if continuous else _whole_rows
        self._batches = lay_out(begun, fresh, count, width, packed)

    def __next__(self) -> Rows:
        batch = next(self._batches)
        for number, row in enumerate(batch):
            for piece in row:
                span = [number, piece.start, piece.start + len(piece.tokens)]
                self.unfinished[piece.place] = given = [*self.unfinished[piece.place], span]
                if sum(end - start for _, start, end in given) == self._lengths[piece.place]:
                    del self.unfinished[piece.place], self._lengths[piece.place]
        return batch

    def _noted(self, example: Piece, given: Given) -> Piece:
        self.unfinished[example.place], self._lengths[example.place] = given, len(example.tokens)
        return example


def _whole_rows(
    begun: list[tuple[Piece, Given]], fresh: Iterator[Piece], count: int, width: int, packed: bool
) -> Iterator[Rows]:
    """Only an example that is longer than a row is cut."""
    rest = (
        piece
        for example, given in begun
        for piece in _fitting(example, width)
        if all(piece.start != start for _, start, _ in given)
    )
    pieces = chain(rest, (piece for example in fresh for piece in _fitting(example, width)))
    rows = pack(pieces, lambda piece: len(piece.tokens), width) if packed else ([p] for p in pieces)
    while batch := list(islice(rows, count)):
        yield batch + [[] for _ in range(count - len(batch))]


def _fitting(example: Piece | None, width: int) -> Iterator[Piece]:
    while example:
        piece, example = example.cut(width)
        yield piece


def _continuous_rows(
    begun: list[tuple[Piece, Given]], fresh: Iterator[Piece], count: int, width: int, packed: bool
) -> Iterator[Rows]:
    """What overflows a row goes on in the same row of the next batch."""
    left = list[Piece | None]([None] * count)
    for example, given in begun:
        lane, _, end = given[-1]
        left[lane] = example.cut(end)[1]
    while True:
        batch: Rows = [[] for _ in range(count)]
        for lane, row in enumerate(batch):
            room = width
            while room and (packed or not row) and (taken := left[lane] or next(fresh, None)):
                piece, left[lane] = taken.cut(room)
                row.append(piece)
                room -= len(piece.tokens)
        if not any(batch):
            return
        yield batch
