"""Captions and prompts, encoded once and read from the cache."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from tunebook.core import trigger
from tunebook.core.errors import listed
from tunebook.core.protocols import Arrays, Encoder, Encoders, Track
from tunebook.core.settings import Settings
from tunebook.core.team import ALONE, Team
from tunebook.store import arrays, cache
from tunebook.store.record import DamagedError, Record


class Texts:
    def __init__(self, encoder: Encoder, texts: Iterable[str]) -> None:
        self._encoder = encoder
        self._texts = list(dict.fromkeys(texts))

    @property
    def entries(self) -> set[Path]:
        return set(map(self._path, self._texts))

    def include(self, texts: Iterable[str]) -> bool:
        """Need these too. True if one of them, or any other, has yet to be encoded."""
        self._texts = list(dict.fromkeys([*self._texts, *texts]))
        return any(self._find(text) is None for text in self._texts)

    def prepare(self, track: Track, team: Team = ALONE) -> None:
        """Encode what the cache lacks. If it lacks nothing, no encoder loads."""
        with team.share(self._texts) as own:
            if unknown := [text for text in own if self._find(text) is None]:
                encoded = self._encoder.encode(track(unknown, "Encoding captions"))
                for result, text in zip(encoded, unknown, strict=True):
                    arrays.write(self._path(text), result)

    def __getitem__(self, text: str) -> Arrays:
        if found := self._find(text):
            return found
        self.prepare(lambda items, _: items)  # the cache was emptied or damaged under the run
        return arrays.read(self._path(text))

    def _find(self, text: str) -> Arrays | None:
        with suppress(DamagedError):
            return arrays.read(self._path(text))
        return None

    def _path(self, text: str) -> Path:
        return cache.path("texts", text, self._encoder.identity)


def preview_prompts(record: Record) -> Sequence[str]:
    prompts, word = record.asked.preview_prompts or [record.usual_prompt], record.asked.trigger
    return [trigger.filled(prompt, word) if word else prompt for prompt in prompts]


def sources(record: Record, settings: Settings) -> dict[str, str]:
    """Every text that the run needs, and where it comes from. The empty one means no caption."""
    found = {"": ""}
    for example in record.in_use + record.class_in_use:
        where = example.path if example.caption or not settings.prompt else "prompt"
        found |= {text: where for text in example.captions(settings) if text not in found}
    extra = dict.fromkeys(preview_prompts(record), "preview_prompts")
    return extra | {settings.class_prompt or "": "class_prompt"} | found


def caption_warnings(record: Record, settings: Settings, encoders: Encoders) -> list[str]:
    examples, texts = record.in_use, sources(record, settings)
    lost = encoders.lost_words(texts)
    files = "files" if settings.fps else "pictures"
    found = {
        f"these {files} have no caption; add captions, or set `prompt`:": [
            example.path for example in examples if example.captions(settings) == [""]
        ],
        "these class pictures have no caption; add captions, or set `class_prompt`:": [
            example.path for example in record.class_in_use if example.captions(settings) == [""]
        ],
        "these texts have [trigger], which is read as it stands; take it out, or set `trigger`:": [
            where for text, where in texts.items() if trigger.PLACEHOLDER.search(text)
        ],
        "these captions have several lines, and each is read as one text; set caption_variants "
        "to true for one line at a time, or to false to keep this:": [
            example.path
            for example in examples
            if settings.caption_variants is None and "\n" in (example.caption or "")
        ],
        "these texts are longer than the encoder takes, and lose their last words:": [
            f"{texts[text]}: {words:.1000}{'…' * (len(words) > 1000)}"
            for text, words in lost.items()
        ],
    }
    return [listed(heading, lines) for heading, lines in found.items() if lines]
