"""Examples of different lengths: cutting a batch so that little of it is padding, and padding
tokenised examples."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tunebook.backends.frameworks import as_array
from tunebook.custom.objective import IGNORED
from tunebook.errors import TunebookError
from tunebook.training.task import Arrays, MicroBatch

LENGTH = "length"  # of each example, in a batch that is cut and in its passes
# The tokens of padding that take as long as one more pass, by the kind of device. A run keeps
# those that it began with. A CPU's suits SmolLM2-135M in bfloat16; the others are estimates.
PASS_COSTS = {"cpu": 48, "mps": 256, "cuda": 1024}
_IDS, _MASK = "input_ids", "attention_mask"
_OF_THE_ANSWER = ("labels", "decoder_input_ids", "decoder_attention_mask")  # with its own length


def passes(lengths: NDArray[Any], most: int, pass_cost: int) -> list[list[int]]:
    """Returns the rows of each pass, the longest first. They are at `most` so many, and are chosen
    for the least sum of their padded tokens and of `pass_cost` for each pass."""
    order = np.argsort(lengths, kind="stable")
    widths, counts = np.unique(lengths, return_counts=True)
    edges = np.concatenate([[0], np.cumsum(counts)])
    # The least cost of the examples below each edge, and where the last of their groups starts.
    least, starts = np.zeros(len(edges)), np.zeros(len(edges), int)
    for end, width in enumerate(widths, 1):
        sizes = edges[end] - edges[:end]
        costs = least[:end] + sizes * width + -(-sizes // most) * pass_cost
        least[end], starts[end] = costs.min(), costs.argmin()
    found, end = [], len(widths)
    while end:
        group = order[edges[starts[end]] : edges[end]]
        found += [
            sorted(rows.tolist()) for rows in np.array_split(group, -(-len(group) // most))[::-1]
        ]
        end = starts[end]
    return found


def cut(pass_cost: int, batch: Arrays, most: int) -> Iterator[MicroBatch]:
    """A Task's `micro_batches`. A batch without lengths is taken as it is."""
    lengths = batch.get(LENGTH, np.ones(len(batch["read"])))
    for rows in passes(lengths, most, pass_cost):
        yield MicroBatch(
            rows, {k: batch[k][rows].astype(object) for k in ("read", LENGTH) if k in batch}
        )


def is_tokenised(example: Any) -> bool:
    return isinstance(example, Mapping) and _is_row(example.get(_IDS))


def _is_row(value: Any) -> bool:
    if isinstance(value, list):
        return not value or isinstance(value[0], int | float | np.number)
    return getattr(value, "ndim", 0) == 1


def input_length(example: Any) -> int:
    """Returns the length of a tokenised example with any padding that it has, or else 1."""
    return len(example[_IDS]) if is_tokenised(example) else 1


def lacks_mask(examples: Sequence[Any]) -> bool:
    """Returns whether `padded` would give these examples an attention mask."""
    is_uneven = all(map(is_tokenised, examples)) and len(set(map(input_length, examples))) > 1
    return is_uneven and _MASK not in examples[0]


def unpadded_length(example: Any) -> int:
    """Returns the length of a tokenised example without the padding at its end."""
    count = input_length(example)
    if not is_tokenised(example) or not _is_row(example.get(_MASK)):
        return count
    if len(mask := example[_MASK]) != count or not count or mask[-1]:
        return count
    rows = {key: as_array(example[key]) for key in _by_token([example]) if key != _IDS}
    used = np.any([row != (IGNORED if key == "labels" else 0) for key, row in rows.items()], axis=0)
    return int(np.flatnonzero(used).max(initial=0)) + 1


def _by_token(examples: Sequence[Mapping[str, Any]]) -> list[str]:
    """Returns the keys that have a number for each token."""
    return [
        key
        for key in examples[0]
        if all(_is_row(each.get(key)) and len(each[key]) == len(each[_IDS]) for each in examples)
    ]


def padded(examples: Sequence[Any], pad_token: int, adds_mask: bool, trims: bool) -> Sequence[Any]:
    """Returns tokenised examples at one length, padded on the right. With `trims`, that leaves out
    any padding that all of them came with. Other examples are returned as they are."""
    if not all(map(is_tokenised, examples)):
        return examples
    if lacks_mask(examples) or (adds_mask and _MASK not in examples[0]):
        examples = [{**each, _MASK: [1] * input_length(each)} for each in examples]
    widths = dict.fromkeys(
        _by_token(examples), max(map(unpadded_length if trims else input_length, examples))
    )
    for key in _OF_THE_ANSWER:
        if key not in widths and all(_is_row(each.get(key)) for each in examples):
            widths[key] = max(len(each[key]) for each in examples)

    def fitted(key: str, row: Any) -> Any:
        if len(row) >= (width := widths[key]):
            return row[:width]
        fill = _fill(key, pad_token)
        if isinstance(row, list):
            return [*row, *[type(row[0])(fill) if row else fill] * (width - len(row))]
        return np.pad(as_array(row), (0, width - len(row)), constant_values=fill)

    return [{**each, **{key: fitted(key, each[key]) for key in widths}} for each in examples]


def _fill(key: str, pad_token: int) -> int:
    if key == "labels":
        return IGNORED
    if key.endswith(_IDS):
        return pad_token
    if key.endswith(("mask", "weights", "type_ids", "position_ids")):
        return 0
    raise TunebookError(
        f"{key!r} has a number for each token, and no usual value for padding. Call it 'labels' if "
        "-100 should mark the padding, take it out, or give a `collate` function"
    )
