"""What a run on a folder records besides its settings: its files, and its published model."""

import math
import posixpath
import re
import zlib
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tunebook.adapters.adapter import Adapter
from tunebook.config import Config
from tunebook.data import clips
from tunebook.data.data_file import DataFile
from tunebook.data.folders import plain
from tunebook.data.words import has_trigger, with_trigger
from tunebook.errors import TunebookError, suggest
from tunebook.runs.reader import RunReader
from tunebook.runs.record import Record
from tunebook.training.config import with_defaults
from tunebook.training.task import State

EPOCH = "epoch"  # the fact that is the number of examples in one
_MOST_COMPARED = 8  # files, to tell a folder by. Each may be a long clip


@dataclass(frozen=True)
class FolderRecord(Record):
    user_config: Config
    # Every example that the run has ever had, only ever added to: the log refers to them by index.
    examples: tuple[DataFile, ...] = ()
    active: tuple[int, ...] = ()  # those in use now, in order, without class pictures
    class_active: tuple[int, ...] = ()
    model_revision: str | None = None
    model_variants: dict[str, str] = field(default_factory=dict)
    family: str | None = None
    start_fingerprint: str | None = None  # of the adapter in `start_from`
    # What `memory_budget` has `chosen`, and the settings that it was chosen `for`.
    memory_fit: dict[str, Any] = field(default_factory=dict)

    def filled(self, config: Config) -> Config:
        found: dict[str, Any] = {}
        if config.resolutions:
            found["resolution"] = max(config.resolutions)
        if steps := self.steps_for(config):
            found["steps"] = steps
        if self.class_active:  # without class_data, they are those in kohya's `reg`
            folder = posixpath.commonpath([posixpath.dirname(e.path) for e in self.class_in_use])
            found["class_data"] = config.data / re.sub(r"/\d+_[^/]*$", "", folder)
        if self.has_rank_of_its_start:
            config = config.model_copy(update={"rank": None, "alpha": None})
        return with_defaults(config, self.defaults, self.chosen | found)

    def steps_for(self, config: Config) -> int | None:
        """Returns the steps of a config's `epochs`. An epoch keeps the length that it first had."""
        if not config.epochs or EPOCH not in self.facts:
            return None
        batch_size = config.batch_size or self.defaults["batch_size"]
        return math.ceil(round(float(config.epochs * self.facts[EPOCH] / batch_size), 6))

    def adapter(self, state: State) -> Adapter:
        return Adapter(
            state.weights, state.alphas, self.user_config.model, self.family, self.trigger
        )

    @property
    def data_version(self) -> int:
        return zlib.crc32(repr(self.active).encode())

    def data_difference(self, saved: Record) -> str | None:
        trained = getattr(saved, "examples", ())
        if trained != self.examples[: len(trained)]:  # a run only adds to its list
            return "it was trained on other pictures, clips or songs"
        return None

    def moved_data(self, places: Collection[Path]) -> Path | None:
        """Files that are still in the run's own folders have only been copied."""
        config = self.config
        recorded = list(filter(None, (config.data, config.held_out, config.class_data)))
        trained = [each for each in self.in_use if not each.held_out]
        held_out = [each for each in self.in_use if each.held_out]
        for group in filter(None, (trained, held_out, self.class_in_use)):
            found = next((place for place in places if _holds(place, group)), None)
            if found and not any(_holds(folder, group) for folder in recorded):
                return found
        return None

    def example_called(self, name: Any) -> str:
        trained = [each.path for each in self.in_use + self.class_in_use if not each.held_out]
        if (path := plain(str(name))) not in trained:
            raise TunebookError(
                f'{self.user_config.out}: has not trained on "{name}"; {suggest(path, trained)}'
            )
        return path

    def indices_of(self, name: int | str) -> list[int]:
        """A class picture in a folder of its own may have the name of one of the subject's."""
        named = [at for at, each in enumerate(self.examples) if each.path == name]
        return [at for at in named if not self.examples[at].is_class] or named

    @property
    def has_rank_of_its_start(self) -> bool:
        """Whether all layers are from `start_from`, whose rank and alpha are in `defaults`."""
        return (
            bool(self.start_fingerprint) and not self.user_config.targets and self.first_format > 6
        )

    @property
    def chosen(self) -> dict[str, Any]:
        """The config values that `memory_budget` decides."""
        return self.memory_fit.get("chosen", {}) if self.user_config.memory_budget else {}

    @property
    def in_use(self) -> list[DataFile]:
        return [self.examples[index] for index in self.active]

    @property
    def class_in_use(self) -> list[DataFile]:
        return [self.examples[index] for index in self.class_active]

    @property
    def usual_prompt(self) -> str:
        """The prompt of samples: the config's, or else the commonest caption."""
        asked = self.user_config
        if asked.prompt:
            return with_trigger(asked.prompt, asked.trigger) if asked.trigger else asked.prompt
        return self._commonest() or asked.trigger or ""

    @property
    def trigger(self) -> str:
        """The trained words that call up the subject: the config's `trigger`, or its `prompt` or
        the folder's label if a caption has that, or else the commonest caption."""
        asked, texts = self.user_config, self._trained_texts()
        if asked.trigger:
            return asked.trigger
        examples = [each for each in self.in_use if not each.held_out]
        labels = Counter[str | None]()
        for each in examples:
            labels[each.label] += each.repeats
        uncaptioned = {each.text(asked) for each in examples if not each.caption}
        for words in (asked.prompt, *(label for label, _ in labels.most_common(1))):
            if words and (words in uncaptioned or any(has_trigger(t, words) for t in texts)):
                return words
        return self._commonest()

    def _trained_texts(self) -> Counter[str]:
        counts = Counter[str]()
        for each in self.in_use:
            if not each.held_out and (text := each.captions(self.user_config)[0]):
                counts[text] += each.repeats
        return counts

    def _commonest(self) -> str:
        return next((text for text, _ in self._trained_texts().most_common(1)), "")


def _holds(folder: Path, examples: Sequence[DataFile]) -> bool:
    """Whether a folder has at least half of some of these files, by name and content."""
    some, found = examples[:: math.ceil(len(examples) / _MOST_COMPARED)], 0
    for example in some:
        with suppress(OSError, ValueError):
            if (folder / example.path).is_file():
                found += clips.digest(folder / example.path) == example.digest
    return 2 * found >= len(some)


def record_of(run: RunReader) -> FolderRecord:
    """Returns a run's record, or raises if it does not train on a folder."""
    record = run.record
    return run.require(record if isinstance(record, FolderRecord) else None, "folder of examples")


def ranked_names(run: RunReader, indices: Sequence[int]) -> dict[int, str]:
    """Returns the paths of these examples, except class pictures and files no longer in use."""
    record = record_of(run)
    return {index: record.examples[index].path for index in set(indices) & set(record.active)}


def trained_on(record: FolderRecord) -> list[DataFile]:
    """Returns the files that a run trains on now, class pictures included. Those that are held out,
    were taken out at a resume, or have no weight in a branch are not among them."""
    left_out = set(record.left_out)
    active = (index for index in (*record.active, *record.class_active) if index not in left_out)
    return [record.examples[index] for index in active if not record.examples[index].held_out]
