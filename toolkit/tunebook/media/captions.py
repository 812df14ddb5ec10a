"""Pairing pictures, clips and songs with captions, from sidecar files, metadata files and lists."""

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from tunebook.errors import TunebookError
from tunebook.media import metadata
from tunebook.media.folders import Problem, portable
from tunebook.text import read_text
from tunebook.values import MAX_CAPTION_BYTES

_MOST_STRAYS = 20  # of a table's rows that name no file, as in one for a larger dataset
SIDECARS = (".txt", ".caption")
_NOTES = ("readme", "license", "licence", "credits", "copying", "notice", "attribution")
_NEAR_MISS = re.compile(r"(metadata|captions?)\.(csv|tsv|jsonl?|xlsx|parquet)")


class Home(NamedTuple):
    """A place where a picture's caption is written."""

    file: Path
    key: str  # the picture's name in that row, or nothing for a sidecar
    caption: str


_Found = tuple[str, Home, str]  # a picture, its caption, and that place in words


def clean(text: str) -> str:
    return text.replace("\r\n", "\n").encode(errors="replace").decode().strip()


class Finder:
    """Finds pictures by name, with or without the suffix. The exact letter case wins."""

    def __init__(self, pictures: Collection[str], noun: str = "picture") -> None:
        self.noun = noun  # what a message calls one
        self._exact: dict[str, list[str]] = defaultdict(list)
        self._folded: dict[str, list[str]] = defaultdict(list)
        for picture in pictures:
            for name in (picture, posixpath.splitext(picture)[0]):
                self._exact[name].append(picture)
                self._folded[name.casefold()].append(picture)

    def __call__(self, name: str) -> list[str]:
        found = self._exact.get(name) or self._folded.get(name.casefold(), [])
        return [name] if name in found else found


def read_captions(
    files: Mapping[str, Path],
    pictures: Collection[str],
    with_lists: bool,
    noun: str,
    excluded: Collection[str] = (),
) -> tuple[dict[str, str], dict[str, list[Home]], list[Problem]]:
    """Returns the caption of each picture that has one, where they are, and any problems."""
    find, lists = Finder(pictures, noun), _lists(files) if with_lists else {}
    paired = {*lists, *lists.values()}
    sidecars = [name for name in files if name.lower().endswith(SIDECARS) and name not in paired]
    tables = [name for name in files if posixpath.basename(name).lower() in metadata.NAMES]
    found = [entry for name in sidecars for entry in _sidecar(name, files[name], find)]
    found += [entry for name in tables for entry in _table(name, files[name], find)]
    for name, texts in lists.items():
        found += _table(name, files[name], find, files[texts])

    def is_unused(sidecar: str) -> bool:
        owners = find(posixpath.splitext(sidecar)[0]) if sidecar.lower().endswith(SIDECARS) else []
        return bool(owners) and all(each in excluded for each in owners)

    problems = [each for each in found if isinstance(each, Problem) and not is_unused(each.path)]
    problems += [
        Problem(name, "is not read; put captions in metadata.csv or metadata.jsonl", False)
        for name in files
        if name not in tables and _NEAR_MISS.fullmatch(posixpath.basename(name).lower())
    ]
    captions: dict[str, str] = {}
    sources: dict[str, str] = {}
    homes = defaultdict(list)
    for picture, home, source in (entry for entry in found if not isinstance(entry, Problem)):
        homes[picture].append(home)
        if not (caption := home.caption):
            continue
        first = sources.setdefault(picture, source)
        if captions.setdefault(picture, caption) != caption:
            message = f"has different captions in {first} and {source}; the first is used"
            problems.append(Problem(picture, message, blocks_training=False))
    return captions, dict(homes), problems


def unread(files: Collection[str], pictures: Collection[str]) -> list[str]:
    """Returns the files that seem meant as captions, in a folder where no picture got one: tables,
    and sidecars that have a picture's name in another folder."""
    places = {posixpath.splitext(each)[0].lower() for each in pictures}
    names = set(map(posixpath.basename, places))

    def is_meant(path: str) -> bool:
        place, suffix = posixpath.splitext(path)
        is_astray = posixpath.basename(place) in names and place not in places
        return bool(_NEAR_MISS.fullmatch(posixpath.basename(path))) or (
            suffix in SIDECARS and is_astray
        )

    return [name for name in files if is_meant(name.lower())]


def refuse_hiding(folder: Path, pictures: Collection[str]) -> None:
    """Raises if a table outside a folder has a caption for any of these in it. A sidecar would
    take the place of that caption, which its writer has not seen."""
    folder = Path(os.path.abspath(folder))
    for parent in folder.parents if pictures else ():
        within = portable(folder.relative_to(parent).as_posix())
        find = Finder([f"{within}/{each}" for each in pictures])
        for table, texts in _tables_in(parent):
            found = _table(table.name, table, find, texts)
            if any(not isinstance(each, Problem) and each[1].caption for each in found):
                raise TunebookError(
                    f"{texts or table}: has captions for files in {folder.name}, which sidecars "
                    f"would hide; work on {parent} instead"
                )


def _tables_in(folder: Path) -> list[tuple[Path, Path | None]]:
    """Returns each metadata file in a folder, and any videos.txt with its prompts."""
    try:
        names = os.listdir(folder)
    except OSError:
        return []
    tables = dict.fromkeys(name for name in names if name.lower() in metadata.NAMES) | _lists(names)
    return [
        (folder / name, folder / texts if texts else None)
        for name, texts in tables.items()
        if os.path.isfile(folder / name)
    ]


def _lists(files: Collection[str]) -> dict[str, str]:
    """Returns each videos.txt with the prompts.txt or prompt.txt beside it."""
    spelt = {name.lower(): name for name in files}
    return {
        name: spelt[beside]
        for lower, name in spelt.items()
        if posixpath.basename(lower) == "videos.txt"
        for texts in ("prompt.txt", "prompts.txt")
        if (beside := posixpath.join(posixpath.dirname(lower), texts)) in spelt
    }


def _sidecar(name: str, file: Path, find: Finder) -> Iterator[_Found | Problem]:
    pictures = find(posixpath.splitext(name)[0])
    if not pictures:
        if PurePosixPath(name).stem.lower() not in _NOTES:
            yield Problem(name, f"is a caption with no {find.noun} of that name", False)
        return
    doubts: list[str] = []
    try:
        text = read_text(file, MAX_CAPTION_BYTES, doubts.append)
    except ValueError as error:
        yield Problem(name, str(error))
        return
    yield from (Problem(name, doubt, blocks_training=False) for doubt in doubts)
    yield from ((picture, Home(file, "", clean(text)), name) for picture in pictures)


def _table(
    name: str, file: Path, find: Finder, texts: Path | None = None
) -> Iterator[_Found | Problem]:
    doubts: dict[Path, str] = {}
    doubt, strays = doubts.__setitem__, 0
    try:
        rows = metadata.read_lists(file, texts, doubt) if texts else metadata.read_rows(file, doubt)
    except ValueError as error:
        yield Problem(name, str(error), not isinstance(error, metadata.NoCaptionsError))
        return
    for path, message in doubts.items():
        yield Problem(posixpath.join(posixpath.dirname(name), portable(path.name)), message, False)
    for row in rows:
        written = portable(row.file.encode(errors="replace").decode()).replace("\\", "/")
        written = written.removeprefix(f"{portable(file.parent.absolute().as_posix())}/")
        pictures = find(posixpath.normpath(posixpath.join(posixpath.dirname(name), written)))
        if row.fault:
            yield Problem(name, f"line {row.line}: {row.fault}")
        elif len(row.caption.encode(errors="replace")) > MAX_CAPTION_BYTES:
            limit = f"{MAX_CAPTION_BYTES >> 10} KiB"
            yield Problem(name, f"line {row.line}: the caption is longer than the limit of {limit}")
        elif not pictures:
            message = f"line {row.line}: is a caption with no {find.noun} named {written!r:.200}"
            strays += 1
            if strays <= _MOST_STRAYS:
                yield Problem(name, message, blocks_training=False)
        else:
            home = Home(texts or file, row.file, clean(row.caption))
            yield from ((picture, home, f"{name} line {row.line}") for picture in pictures)
    if strays > _MOST_STRAYS:
        message = f"has {strays - _MOST_STRAYS:,} more captions with no {find.noun}"
        yield Problem(name, message, blocks_training=False)
