"""The one description of a picture, a clip or a song in a user's folder."""

from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Annotated

from pydantic import Field

from tunebook.data import words
from tunebook.data.config import DatasetConfig
from tunebook.values import Unset

Size = tuple[int, int]  # width, height
Bucket = tuple[int, int, int]  # frames, height, width


@dataclass(frozen=True, order=True)
class Window:
    """`frames` moments, 1 / `fps` seconds apart, from `first` such intervals into the clip."""

    first: int
    frames: int
    fps: float

    @property
    def start(self) -> float:
        return self.first / self.fps

    @property
    def end(self) -> float:
        return (self.first + self.frames) / self.fps

    def __str__(self) -> str:
        return f"{self.start:.2f} to {self.end:.2f} s"


@dataclass(frozen=True)
class ControlFile:
    """One of an example's several controls."""

    digest: str  # SHA-256 of the file
    size: Size


@dataclass(frozen=True)
class DataFile:
    """A data file. Two are equal if training on them is the same. Unknown fields have defaults."""

    path: str  # within its folder
    caption: str | None = None
    digest: str = ""  # SHA-256 of the file
    held_out: bool = False
    mask: str | None = None  # SHA-256 of its mask's file
    control: str | tuple[ControlFile, ...] | None = None  # SHA-256 of its control, or several
    # What its folder says of it.
    repeats: int = 1
    label: str | None = None
    is_class: bool = False
    # What reading it tells. A picture's size is as displayed, and a clip's length as it plays.
    width: int = field(default=0, compare=False)
    height: int = field(default=0, compare=False)
    frames: int | Unset = field(default=None, compare=False)
    seconds: float | Unset = field(default=None, compare=False)
    notes: int | None = field(default=None, compare=False)  # of a song, drums included
    # A run does not store the rest. `file` is where it is on this machine. `content` is a digest
    # that its near-duplicates share, which keeps them on one side of a held-out split. `mark` is
    # "excluded" or "held_out", if its folder's marks say so.
    file: Annotated[Path | Unset, Field(exclude=True)] = field(default=None, compare=False)
    content: Annotated[str, Field(exclude=True)] = field(default="", compare=False)
    mark: Annotated[str | None, Field(exclude=True)] = field(default=None, compare=False)

    @property
    def size(self) -> Size | None:
        return (self.width, self.height) if self.width else None

    @property
    def control_digests(self) -> list[str]:
        """The SHA-256 of each of its controls, in order."""
        if isinstance(self.control, tuple):
            return [file.digest for file in self.control]
        return [self.control] if self.control else []

    @property
    def references(self) -> tuple[ControlFile, ...]:
        """Its controls after the first, which have shapes of their own."""
        return self.control[1:] if isinstance(self.control, tuple) else ()

    @property
    def noun(self) -> str:
        return "song" if self.notes else "clip" if self.frames else "picture"

    def text(self, config: DatasetConfig) -> str:
        """Returns the file's caption, or else the prompt, or else its folder's label."""
        prompt = config.class_prompt if self.is_class else config.prompt
        return self.caption or prompt or self.label or ""

    def captions(self, config: DatasetConfig) -> list[str]:
        """Returns the texts that the file may be trained with."""
        text = self.text(config)
        lines = text.split("\n") if config.caption_variants else []
        texts = [line.strip() for line in lines if line.strip()] or [text]
        if (config.shuffle_tags or config.tag_dropout) and not self.is_class:
            tags = config.shuffle_tags, config.tag_dropout, config.keep_tags, config.tag_variants
            variants = (words.tag_variants(text, config.seed, *tags) for text in texts)
            texts = list(chain.from_iterable(variants))
        if not config.trigger:
            return texts
        if self.is_class:  # which shows what the trigger does not mean
            return [
                " ".join(words.fill_placeholder(text, "").split()).strip(" ,") for text in texts
            ]
        if config.layout == "ai-toolkit":  # to which "asks" has the trigger "sks"
            return [
                text if config.trigger in text else f"{config.trigger} {text}" for text in texts
            ]
        return [words.with_trigger(text, config.trigger) for text in texts]
