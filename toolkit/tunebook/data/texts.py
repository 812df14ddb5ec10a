"""Captions and prompts, encoded once and read from the cache."""

from collections.abc import Iterable
from functools import partial
from pathlib import Path

from tunebook.runs import cache
from tunebook.runs.cache import Encoder
from tunebook.training.task import Arrays, Track, untracked
from tunebook.training.workers import ALONE, Workers


class Texts:
    def __init__(self, encoder: Encoder, texts: Iterable[str]) -> None:
        self._encoder = encoder
        self.entries: dict[str, Path] = {}  # the place of each in the cache
        self.include(texts)

    def include(self, texts: Iterable[str]) -> None:
        self.entries |= {text: cache.path("texts", text, self._encoder.identity) for text in texts}

    def are_encoded(self) -> bool:
        return all(map(cache.find, self.entries.values()))

    def prepare(self, track: Track = untracked, workers: Workers = ALONE) -> None:
        with workers.share(list(self.entries)) as own:
            inputs = {self.entries[text]: partial(str, text) for text in own}
            cache.fill(inputs, self._encoder, track, "Encoding captions")

    def __getitem__(self, text: str) -> Arrays:
        return cache.read(self.entries[text], self.prepare)  # it may be emptied under the run
