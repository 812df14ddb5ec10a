"""The songs of a folder or a run, each read only when it is asked for."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeGuard

from tunebook.core.config import Config
from tunebook.core.errors import TunebookError
from tunebook.data import songs
from tunebook.data.check import list_folder
from tunebook.data.folders import scan
from tunebook.music import files
from tunebook.music.lessons import Recipe, Song
from tunebook.store import record as records
from tunebook.store import songs as stored
from tunebook.store.reader import as_run


@dataclass(frozen=True)
class Listing:
    name: str
    file: Path
    captions: tuple[str, ...]
    is_held_out: bool = False


class Setlist:
    def __init__(self, source: str | os.PathLike[str]) -> None:
        self.folder = Path(os.path.expanduser(source)).resolve()
        self.problems: list[str] = []
        if records.is_run(self.folder):
            record = as_run(source)._record()
            self.recipe = Recipe.of(record.config)
            self.listings = [
                Listing(
                    each.path,
                    stored.path_of(self.folder, each),
                    tuple(each.captions(record.config)),
                    each.held_out,
                )
                for each in record.in_use
            ]
            return
        self.recipe = Recipe.of(Config(model="-", data=self.folder, out=self.folder))
        found, captions, problems = list_folder(self.folder, medium="midi")
        self.problems = list(map(str, problems))
        self.listings = [
            Listing(name, file, tuple(map(str.strip, captions.get(name, "").split("\n"))))
            for name, file in found.items()
        ]

    def read(self, listing: Listing) -> Song:
        try:
            score = files.parse(songs.read_bytes(listing.file)[0])
            if not len(score.notes):
                raise ValueError("has no notes")
        except ValueError as error:
            raise TunebookError(f"{listing.name}: {error}") from error
        return Song(score, self.recipe, list(listing.captions))

    def select(self, show: object, search: str) -> list[Listing]:
        tests = {
            "all": lambda _: True,
            "problems": self._is_faulty,
            "dropped": self._is_faulty,
            "no caption": lambda listing: not any(listing.captions),
        }
        if not isinstance(show, str) or show not in tests:
            raise TunebookError(f"for songs, show is one of {', '.join(tests)}; not {show!r}")
        wanted = search.casefold()
        named = (e for e in self.listings if wanted in "\n".join((e.name, *e.captions)).casefold())
        return list(filter(tests[show], named))

    def _is_faulty(self, listing: Listing) -> bool:
        with suppress(TunebookError):
            return files.UNENDED in self.read(listing).score.unread
        return True


def is_music(source: object) -> TypeGuard[str | os.PathLike[str]]:
    """A MIDI run, or a folder that has more songs than pictures and clips."""
    if not isinstance(source, str | os.PathLike):
        return False
    folder = Path(os.path.expanduser(source)).resolve()
    if records.is_run(folder):
        return as_run(source)._record().is_midi
    count = sum(name.lower().endswith(files.SUFFIXES) for name in scan(folder)[0])
    return bool(count) and count > len(list_folder(folder, medium="video")[0])
