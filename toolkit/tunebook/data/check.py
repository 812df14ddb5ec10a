"""The dataset check: every item and every problem, before any model loads."""

import os
import posixpath
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from tunebook.data import clips, images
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
    frames: int | None = None  # of a clip, as it plays
    seconds: float | None = None


@dataclass(frozen=True, repr=False)
class Findings:
    folder: Path
    items: list[Item]
    problems: list[Problem]

    def __repr__(self) -> str:
        captioned = sum(item.caption is not None for item in self.items)
        moving = sum(item.frames is not None for item in self.items)
        counts = f"{kinds(len(self.items) - moving, moving)}, {captioned} with a caption"
        summary = f"{self.folder.name}: {counts}, {_count(len(self.problems), 'problem')}"
        return "\n  ".join([summary, *map(str, self.problems)])

    def to_dict(self) -> dict[str, Any]:
        """What `tunebook check --json` prints."""
        keys = ("path", "caption", "width", "height", "frames", "seconds")
        return {
            "items": [
                {key: getattr(item, key) for key in (keys if item.frames else keys[:4])}
                for item in self.items
            ],
            "problems": [asdict(problem) for problem in self.problems],
        }


def check_folder(folder: Path, without: Path | None = None, *, video: bool = True) -> Findings:
    """Without `video`, as a model of pictures sees it: no clips, and a GIF's first frame."""
    return _read(folder, *list_folder(folder, without, video=video), video)


def list_folder(
    folder: Path, without: Path | None = None, *, video: bool = True
) -> tuple[dict[str, Path], dict[str, str], list[Problem]]:
    """The pictures and clips, their captions, and the problems that show before any is opened."""
    files, problems = scan(folder, without)
    suffixes = {name: posixpath.splitext(name)[1].lower() for name in files}
    pictures = [
        name
        for name, file in files.items()
        if suffixes[name] in images.SUFFIXES or (video and clips.is_clip(file))
    ]
    if not pictures and not problems:
        cause = "holds no pictures (JPEG, PNG, WebP, HEIC, AVIF, TIFF, BMP or GIF)"
        if video:
            cause += " or clips (such as MP4, MOV, MKV or WebM)"
        elif not clips.SUFFIXES.isdisjoint(suffixes.values()):
            cause += "; its clips need a video model"
        problems.append(Problem(str(folder), cause))
    problems += [
        Problem(name, "is in a format that is not read, so it is left out; save it as PNG", False)
        for name in files
        if suffixes[name] in _UNREAD
    ]
    captions, caption_problems = read_captions(files, pictures, with_lists=video)
    return {name: files[name] for name in pictures}, captions, problems + caption_problems


def check_listed(folder: Path, captions: Mapping[str, str], *, video: bool) -> Findings:
    """Only the files that are named, with these captions."""
    named = {name: plain(name) for name in captions}
    find = finder(folder)
    files = {named[name]: find(name) for name in captions}
    texts = {named[name]: text.strip() for name, text in captions.items() if text.strip()}
    return _read(folder, files, texts, [], video)


def _read(
    folder: Path,
    files: Mapping[str, Path],
    captions: Mapping[str, str],
    problems: list[Problem],
    video: bool,
) -> Findings:
    def inspect(name: str) -> Item | Problem:
        try:
            if video and clips.is_clip(file := files[name]):
                clip = clips.probe(file)
                facts = *clip.size, clips.digest(file), file, clip.frames, clip.seconds
                return Item(name, captions.get(name), *facts)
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


def kinds(pictures: int, moving: int) -> str:
    """As in "3 clips and 1 picture"."""
    counts = [_count(moving, "clip")] * bool(moving)
    return " and ".join(counts + [_count(pictures, "picture")] * bool(pictures or not moving))


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
