"""run.json: what a run is. Each checkpoint carries a copy."""

import json
import os
import posixpath
import re
from collections import Counter
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from tunebook.adapters.adapter import KERAS, MIDI
from tunebook.core import trigger
from tunebook.core.config import PATHS, Config, with_defaults
from tunebook.core.errors import TunebookError
from tunebook.core.schedule import Leg
from tunebook.core.settings import Settings
from tunebook.store import atomic

FORMAT = 7
NAME = "run.json"
_MARK = "tunebook_format"  # the first key, which tells this run.json from any other tool's


class DamagedError(TunebookError):
    """A file of a run is not whole."""


@dataclass(frozen=True)
class Example:
    path: str  # within its folder
    caption: str | None
    digest: str  # SHA-256 of the file
    held_out: bool
    mask: str | None = None  # SHA-256 of its mask's file
    # As displayed. Format 1 has none; a resume fills them in.
    width: int = field(default=0, compare=False)
    height: int = field(default=0, compare=False)
    # Of a clip, as it plays. A picture has none.
    frames: int = field(default=0, compare=False)
    seconds: float = field(default=0, compare=False)
    notes: int = field(default=0, compare=False)  # of a MIDI file
    # What its folder says of it.
    repeats: int = 1
    label: str | None = None
    is_class: bool = False

    def text(self, config: Config | Settings) -> str:
        """Its caption, or else what stands in for one."""
        prompt = config.class_prompt if self.is_class else config.prompt
        return self.caption or prompt or self.label or ""

    def captions(self, config: Config | Settings) -> list[str]:
        """The texts that it may be trained with."""
        text = self.text(config)
        lines = text.split("\n") if config.caption_variants else []
        texts = [line.strip() for line in lines if line.strip()] or [text]
        if not config.trigger:
            return texts
        if self.is_class:  # which shows what the trigger does not mean
            return [" ".join(trigger.filled(each, "").split()).strip(" ,") for each in texts]
        return [trigger.added(each, config.trigger) for each in texts]


@dataclass(frozen=True)
class Record:
    asked: Config
    # Every example that the run has ever had, only ever added to: the log refers to them by index.
    examples: tuple[Example, ...] = ()
    active: tuple[int, ...] = ()  # those in use now, in order, without class pictures
    class_active: tuple[int, ...] = ()
    first_format: int = FORMAT  # that of the release which began it, and by which it reads its data
    # The model's defaults as they were at the start, so that a later release cannot change a run.
    defaults: dict[str, Any] = field(default_factory=dict)
    legs: tuple[Leg, ...] = ()
    model_revision: str | None = None
    model_fingerprint: str | None = None
    model_variants: dict[str, str] = field(default_factory=dict)
    family: str | None = None
    start_fingerprint: str | None = None  # of the adapter in `start_from`
    facts: dict[str, Any] = field(default_factory=dict)  # a Keras run's settings
    # What `memory_budget` has `chosen`, and the settings that it was chosen `for`.
    fit: dict[str, Any] = field(default_factory=dict)
    # Where the pictures were before the run moved, if their relative place exists too.
    former_paths: dict[str, str] = field(default_factory=dict)

    @cached_property
    def config(self) -> Config:
        asked, found = self.asked, {}
        if self.class_active:  # without class_data, they are those in kohya's `reg`
            folder = posixpath.commonpath([posixpath.dirname(e.path) for e in self.class_in_use])
            found["class_data"] = asked.data / re.sub(r"/\d+_[^/]*$", "", folder)
        if self.has_rank_of_its_start:
            asked = asked.model_copy(update={"rank": None, "alpha": None})
        return with_defaults(asked, self.defaults | self.chosen | found)

    @property
    def has_rank_of_its_start(self) -> bool:
        """Whether its layers are all from `start_from`, whose rank and alpha are in `defaults`."""
        return bool(self.start_fingerprint) and not self.asked.targets and self.first_format > 6

    @property
    def chosen(self) -> dict[str, Any]:
        """The config values that `memory_budget` decides."""
        return self.fit.get("chosen", {}) if self.asked.memory_budget else {}

    @property
    def is_midi(self) -> bool:
        """Known from its files, so before its model has been read too."""
        return self.family == MIDI or any(example.notes for example in self.examples[:1])

    @property
    def is_keras(self) -> bool:
        """Its user's own `fit` trains it, so it has curves and checkpoints, and nothing else."""
        return self.family == KERAS

    def refuse_keras(self, lacks: str) -> None:
        if self.is_keras:
            raise TunebookError(f"{self.asked.out}: is a Keras run, which has no {lacks}")

    @property
    def in_use(self) -> list[Example]:
        return [self.examples[index] for index in self.active]

    @property
    def class_in_use(self) -> list[Example]:
        return [self.examples[index] for index in self.class_active]

    @property
    def usual_prompt(self) -> str:
        """The prompt of samples: the config's, or else the commonest caption."""
        asked = self.asked
        if asked.prompt:
            return trigger.added(asked.prompt, asked.trigger) if asked.trigger else asked.prompt
        return self._commonest() or asked.trigger or ""

    @property
    def trigger(self) -> str:
        """The words that call up the subject, and only such as the run trains on: the config's
        `trigger`, or its `prompt` or its folder's label if a caption has that, or else the
        commonest caption."""
        asked, texts = self.asked, self._trained_texts()
        if asked.trigger:
            return asked.trigger
        examples = [each for each in self.in_use if not each.held_out]
        labels = Counter[str | None]()
        for each in examples:
            labels[each.label] += each.repeats
        uncaptioned = {each.text(asked) for each in examples if not each.caption}
        for words in (asked.prompt, *(label for label, _ in labels.most_common(1))):
            if words and (words in uncaptioned or any(trigger.is_in(t, words) for t in texts)):
                return words
        return self._commonest()

    def _trained_texts(self) -> Counter[str]:
        counts = Counter[str]()
        for each in self.in_use:
            if not each.held_out and (text := each.captions(self.asked)[0]):
                counts[text] += each.repeats
        return counts

    def _commonest(self) -> str:
        return next((text for text, _ in self._trained_texts().most_common(1)), "")

    def to_bytes(self, folder: Path) -> bytes:
        """JSON for a run in `folder`. Paths are kept relative too, for the day when both move."""
        config = self.asked.model_dump(exclude={"out"})
        paths = {key: str(config[key]) for key in PATHS if os.path.isabs(config[key] or "")}
        content = {
            _MARK: FORMAT,
            "config": config | paths,
            "relative_paths": {key: os.path.relpath(path, folder) for key, path in paths.items()},
            "defaults": self.defaults,
            "legs": self.legs,
            "model_revision": self.model_revision,
            "model_fingerprint": self.model_fingerprint,
            "model_variants": self.model_variants,
            "family": self.family,
            "start_fingerprint": self.start_fingerprint,
            "facts": self.facts,
            "fit": self.fit,
            "first_format": self.first_format,
            "active": self.active,
            "class_active": self.class_active,
            "examples": [asdict(example) for example in self.examples],
        }
        return json.dumps(content, indent=1).encode() + b"\n"

    @classmethod
    def from_bytes(cls, raw: bytes, folder: Path, name: Path) -> Self:
        try:
            content = json.loads(raw)
            if content[_MARK] > FORMAT:
                raise TunebookError(f"{name}: written by a newer Tunebook; upgrade to open it")
            if content[_MARK] == 1:
                content |= {"model_variants": {}, "family": "ddpm", "start_fingerprint": None}
            config = content["config"] | {"out": folder}
            for key, relative in content["relative_paths"].items():
                if (
                    (folder / relative).exists()
                    if key == "start_from"
                    else (folder / relative).is_dir()
                ):
                    config[key] = os.path.realpath(folder / relative)
            return cls(
                # A hub name stays one, even if the working folder has a folder of that name.
                asked=Config(**config).model_copy(update={"model": config["model"]}),
                examples=tuple(Example(**example) for example in content["examples"]),
                active=tuple(content["active"]),
                class_active=tuple(content.get("class_active", ())),
                first_format=content.get("first_format", content[_MARK]),
                defaults=content["defaults"],
                legs=tuple((last, total) for last, total in content["legs"]),
                model_revision=content["model_revision"],
                model_fingerprint=content["model_fingerprint"],
                model_variants=content["model_variants"],
                family=content["family"],
                start_fingerprint=content["start_fingerprint"],
                facts=content.get("facts", {}),
                fit=content.get("fit", {}),
                former_paths={
                    key: content["config"][key]
                    for key in ("data", "held_out", "masks", "class_data")
                    if content["config"].get(key) != config.get(key)
                },
            )
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise DamagedError(
                f"{name}: damaged, or not a Tunebook run ({type(error).__name__}: {error})"
            ) from error


def is_run(folder: Path) -> bool:
    try:
        with (folder / NAME).open("rb") as file:
            return _MARK.encode() in file.read(64)
    except OSError:
        return False


def read(folder: Path) -> Record:
    return Record.from_bytes(read_bytes(folder), folder, folder / NAME)


def read_bytes(folder: Path) -> bytes:
    try:
        return (folder / NAME).read_bytes()
    except OSError as error:
        inside = next(filter(is_run, sorted(folder.glob("*/"))), None)
        hint = f". It holds runs, such as {inside}" if inside else ""
        raise DamagedError(
            f"{folder}: not a run folder; its {NAME} cannot be read ({error.strerror}){hint}"
        ) from error


def write(folder: Path, record: Record) -> None:
    atomic.write(folder / NAME, record.to_bytes(folder))
