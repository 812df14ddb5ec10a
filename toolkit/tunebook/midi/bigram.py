"""The loss to beat: each column predicted from its value in the token before, by counting."""

from collections import Counter
from collections.abc import Iterable

import numpy as np

from tunebook.midi.vocab import TYPE, Tokens, Vocabulary, scored


class Bigram:
    """A bigram model with Witten-Bell smoothing. It backs off to "the same value again" as well as
    to a value's frequency, or an unseen instrument would cost it dearly at every note."""

    def __init__(self, vocab: Vocabulary, sequences: Iterable[Tokens]) -> None:
        self._sizes = vocab.sizes
        self._pairs = [Counter[tuple[int, int]]() for _ in self._sizes]
        for tokens in sequences:
            for counts, pairs in zip(self._pairs, _pairs(tokens), strict=True):
                counts.update(pairs)

    def losses(self, sequences: list[Tokens]) -> list[float]:
        """Returns each column's loss, in nats for each token after the accompaniment."""
        asked = [_pairs(tokens) for tokens in sequences]
        count = sum(len(each[TYPE]) + 1 for each in asked)
        return [
            self._loss(column, [pair for each in asked for pair in each[column]]) / count
            for column in range(len(self._sizes))
        ]

    def _loss(self, column: int, pairs: list[tuple[int, int]]) -> float:
        counts, size = self._pairs[column], self._sizes[column]
        (before, after), times = np.array(list(counts)).T, np.array(list(counts.values()))
        seen, kinds = np.bincount(before, times, size), np.bincount(before, minlength=size).clip(1)
        usual = (np.bincount(after, times, size) + 1) / (times.sum() + size)
        again = times[before == after].sum() / (times.sum() + 1)
        old, new = np.array(pairs).T
        fallback = again * (old == new) + (1 - again) * usual[new]
        met = np.array([counts[pair] for pair in pairs])
        return float(-np.log((met + kinds[old] * fallback) / (seen[old] + kinds[old])).sum())


def _pairs(tokens: Tokens) -> list[list[tuple[int, int]]]:
    return [
        list(zip(tokens[:-1][rows, at].tolist(), tokens[1:][rows, at].tolist(), strict=True))
        for at, rows in enumerate(scored(tokens[1:, TYPE]))
    ]
