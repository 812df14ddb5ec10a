"""The dataset check: every item and every problem, before any model loads."""

import os
import posixpath
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from tunebook.data import images
from tunebook.data.captions import read_captions
from tunebook.data.folders import Problem, finder, plain, scan

_UNREAD = {".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".raf", ".rw2"}
_UNREAD |= {".exr", ".jp2", ".jxl", ".psd", ".svg", ".tga"}


@dataclass(frozen=True)
class Item:
    path: str  # within the folder
    caption: str | None
    width: int  # as displayed
    height: int
    digest: str  # SHA-256 of the file
    file: Path


@dataclass(frozen=True, repr=False)
class Findings:
    folder: Path
    items: list[Item]
    problems: list[Problem]

    def __repr__(self) -> str:
        captioned = sum(item.caption is not None for item in self.items)
        counts = f"{_count(len(self.items), 'picture')}, {captioned} with a caption"
        summary = f"{self.folder.name}: {counts}, {_count(len(self.problems), 'problem')}"
        return "\n  ".join([summary, *map(str, self.problems)])

    def to_dict(self) -> dict[str, Any]:
        """What `tunebook check --json` prints."""
        keys = ("path", "caption", "width", "height")
        return {
            "items": [{key: getattr(item, key) for key in keys} for item in self.items],
            "problems": [asdict(problem) for problem in self.problems],
        }


def check_folder(folder: Path, without: Path | None = None) -> Findings:
    return _read(folder, *list_folder(folder, without))


def list_folder(
    folder: Path, without: Path | None = None
) -> tuple[dict[str, Path], dict[str, str], list[Problem]]:
    """The pictures, their captions, and the problems that show before any picture is opened."""
    files, problems = scan(folder, without)
    suffixes = {name: posixpath.splitext(name)[1].lower() for name in files}
    pictures = [name for name in files if suffixes[name] in images.SUFFIXES]
    if not pictures and not problems:
        kinds = "JPEG, PNG, WebP, HEIC, AVIF, TIFF, BMP or GIF"
        problems.append(Problem(str(folder), f"holds no pictures ({kinds})"))
    problems += [
        Problem(name, "is in a format that is not read, so it is left out; save it as PNG", False)
        for name in files
        if suffixes[name] in _UNREAD
    ]
    captions, caption_problems = read_captions(files, pictures)
    return {name: files[name] for name in pictures}, captions, problems + caption_problems


def check_listed(folder: Path, captions: Mapping[str, str]) -> Findings:
    """Only the files that are named, with these captions."""
    named = {name: plain(name) for name in captions}
    find = finder(folder)
    files = {named[name]: find(name) for name in captions}
    texts = {named[name]: text.strip() for name, text in captions.items() if text.strip()}
    return _read(folder, files, texts, [])


def _read(
    folder: Path, files: Mapping[str, Path], captions: Mapping[str, str], problems: list[Problem]
) -> Findings:
    def inspect(name: str) -> Item | Problem:
        try:
            raw, digest = images.read_bytes(files[name])
            _, (width, height) = images.decode(raw, at_least=64)
        except ValueError as error:
            return Problem(name, str(error))
        return Item(name, captions.get(name), width, height, digest, files[name])

    with images.strict(), ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        results = list(pool.map(inspect, files))
    items = [result for result in results if isinstance(result, Item)]
    problems += [result for result in results if isinstance(result, Problem)]

    firsts: dict[str, str] = {}
    for item in items:
        if (first := firsts.setdefault(item.digest, item.path)) != item.path:
            problems.append(Problem(item.path, f"is a duplicate of {first}", False))
    return Findings(folder, items, sorted(problems, key=lambda problem: problem.path))


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
