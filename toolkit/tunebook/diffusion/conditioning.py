"""What a denoiser is told besides its noised input: a caption, and for some models a control. Each
is encoded once, and read from the cache."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tunebook.diffusion.family import Encoders
from tunebook.runs import cache
from tunebook.runs.cache import Encoder
from tunebook.training.task import Arrays, Pixels, Track, untracked
from tunebook.training.workers import ALONE, Workers

_LABELS = {"texts": "Encoding captions", "controls": "Encoding controls"}


@dataclass(frozen=True)
class Control:
    """An edit's input, or a clip's first frame."""

    name: str  # says what it was made from
    pixels: Callable[[], Pixels]
    frames: int = 1  # of the clip that it starts


class Conditioning:
    def __init__(self, encoders: Encoders) -> None:
        self._encoders = encoders
        # The place of each in the cache, with its encoder and a function that gives its input.
        self.entries: dict[Path, tuple[Encoder, Callable[[], Any]]] = {}

    def include(self, texts: Iterable[str], control: Control | None = None) -> None:
        for text in texts:
            self.entries.update(self._entries(text, control))

    def are_encoded(self) -> bool:
        return all(map(cache.find, self.entries))

    def prepare(self, track: Track = untracked, workers: Workers = ALONE) -> None:
        for kind, label in _LABELS.items():
            with workers.share([at for at in self.entries if at.parent.name == kind]) as own:
                if own:
                    encoder, _ = self.entries[own[0]]
                    cache.fill({at: self.entries[at][1] for at in own}, encoder, track, label)

    def read(self, text: str, control: Control | None = None) -> Arrays:
        found: Arrays = {}
        for entry, maker in self._entries(text, control):
            self.entries.setdefault(entry, maker)
            found |= cache.read(entry, self.prepare)  # the cache may be emptied under the run
        return found

    def _entries(
        self, text: str, control: Control | None
    ) -> Iterator[tuple[Path, tuple[Encoder, Callable[[], Any]]]]:
        reader, viewer = self._encoders.text, self._encoders.control
        if control and self._encoders.text_sees_control:
            place = cache.path("texts", text, control.name, reader.identity)
            yield place, (reader, lambda: (text, control.pixels()))
        else:
            yield cache.path("texts", text, reader.identity), (reader, lambda: text)
        if control and viewer:
            place = cache.path("controls", control.name, control.frames, viewer.identity)
            yield place, (viewer, lambda: (control.pixels(), control.frames))
