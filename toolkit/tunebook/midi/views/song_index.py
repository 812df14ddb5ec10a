"""The songs of a folder or a run, each read only when it is asked for."""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from tunebook.config import Config
from tunebook.data.check import VIDEO, list_folder
from tunebook.data.data_file import DataFile
from tunebook.data.folders import scan
from tunebook.data.record import record_of
from tunebook.errors import TunebookError
from tunebook.midi import files, songs
from tunebook.midi.examples import Recipe, Song
from tunebook.midi.songs import SONGS
from tunebook.runs import record as records
from tunebook.runs.reader import as_run


class SongIndex:
    def __init__(self, source: str | os.PathLike[str]) -> None:
        self.folder = Path(os.path.expanduser(source)).resolve()
        self.problems: list[str] = []
        if records.is_run(self.folder):
            record = record_of(as_run(source))
            self.recipe = Recipe.of(record.config)
            self.listings = [
                replace(
                    each,
                    caption="\n".join(each.captions(record.config)),
                    file=songs.stored_path(self.folder, each),
                )
                for each in record.in_use
            ]
            return
        self.recipe = Recipe.of(Config(model="-", data=self.folder, out=self.folder))
        found = list_folder(self.folder, [SONGS])
        self.problems = [*map(str, found.problems), *(f"{e}: is excluded" for e in found.excluded)]
        self.listings = [
            DataFile(name, found.captions.get(name), file=file, held_out=name in found.marks.use)
            for name, file in found.files.items()
        ]

    def read(self, listing: DataFile) -> Song:
        try:
            score = files.parse(songs.read_bytes(listing.file)[0])
            if not len(score.notes):
                raise ValueError("has no notes")
        except ValueError as error:
            raise TunebookError(f"{listing.path}: {error}") from error
        return Song(score, self.recipe, list(map(str.strip, (listing.caption or "").split("\n"))))

    def select(self, show: object, search: str) -> list[DataFile]:
        tests = {
            "all": lambda _: True,
            "problems": self._is_faulty,
            "dropped": self._is_faulty,
            "no caption": lambda listing: not listing.caption,
        }
        if not isinstance(show, str) or show not in tests:
            raise TunebookError(f"for songs, show is one of {', '.join(tests)}; not {show!r}")
        wanted = search.casefold()
        named = (e for e in self.listings if wanted in f"{e.path}\n{e.caption or ''}".casefold())
        return list(filter(tests[show], named))

    def _is_faulty(self, listing: DataFile) -> bool:
        with suppress(TunebookError):
            return files.UNENDED in self.read(listing).score.unread
        return True


def is_music(source: object) -> bool:
    """Returns whether the source is a folder that has more songs than pictures and clips."""
    if not isinstance(source, str | os.PathLike):
        return False
    folder = Path(os.path.expanduser(source)).resolve()
    count = sum(map(SONGS.takes, scan(folder)[0].values()))
    return bool(count) and count > len(list_folder(folder, VIDEO).every_file)
