"""The dataset check: every item and every problem, before any model loads."""

import os
import posixpath
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from tunebook.core.errors import counted, printable
from tunebook.core.protocols import Medium
from tunebook.data import clips, images, songs, strays
from tunebook.data.captions import read_captions
from tunebook.data.folders import Problem, finder, listed_problems, plain, scan
from tunebook.data.layout import Role, describe, read_layout, unused_beside
from tunebook.music import files as midi

NO_MIDI = "holds no MIDI files (.mid, .midi, .kar or .rmi)"
_UNREAD = {".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".raf", ".rw2"}
_UNREAD |= {".exr", ".jp2", ".jxl", ".psd", ".svg", ".tga"}


@dataclass(frozen=True)
class Item:
    path: str  # within the folder
    caption: str | None
    width: int  # as displayed; 0 for a MIDI file
    height: int
    digest: str  # SHA-256 of the file
    file: Path
    frames: int | None = None  # of a clip, as it plays
    seconds: float | None = None
    notes: int | None = None  # of a MIDI file, drums included
    tune: str = ""  # the same for MIDI files with the same notes
    repeats: int = 1
    is_class: bool = False


@dataclass(frozen=True, repr=False)
class Findings:
    folder: Path
    items: list[Item]
    problems: list[Problem]
    notes: list[str] = field(default_factory=list)  # what was understood of its layout

    def __repr__(self) -> str:
        captioned = sum(item.caption is not None for item in self.items)
        moving = sum(item.frames is not None for item in self.items)
        played = sum(item.notes is not None for item in self.items)
        counts = kinds(len(self.items) - moving - played, moving, played)
        counts += f", {captioned} with a caption"
        summary = f"{self.folder.name}: {counts}, {counted(len(self.problems), 'problem')}"
        return listed_problems(printable("\n  ".join([summary, *self.notes])), self.problems)

    def visuals(self) -> list[str]:
        """Returns the paths of the pictures and clips, unreadable pictures included."""
        unread = (each.path for each in self.problems if each.blocks_training)
        pictures = (path for path in unread if path.lower().endswith(tuple(images.SUFFIXES)))
        return [*(item.path for item in self.items if not item.notes), *pictures]

    def to_dict(self) -> dict[str, Any]:
        """What `tunebook check --json` prints."""
        keys = ("width", "height", "frames", "notes", "seconds")
        return {
            "items": [
                {"path": item.path, "caption": item.caption}
                | {key: value for key in keys if (value := getattr(item, key))}
                | ({"repeats": item.repeats} if item.repeats > 1 else {})
                | ({"is_class": True} if item.is_class else {})
                for item in self.items
            ],
            "problems": [asdict(problem) for problem in self.problems],
        } | ({"notes": self.notes} if self.notes else {})


def with_layout(findings: Findings) -> Findings:
    """Returns the findings with what the folder's layout says of each picture and clip."""
    layout = read_layout(findings.visuals())
    items = [
        replace(
            item, caption=item.caption or role.label, repeats=role.repeats, is_class=role.is_class
        )
        for item in findings.items
        if (role := Role() if item.notes else layout.roles.get(item.path))
    ]
    notes = describe(layout.roles, layout.notes + unused_beside(findings.folder, layout))
    problems = [each for each in findings.problems if not layout.leaves_out(each.path)]
    return Findings(findings.folder, items, problems + layout.problems, notes)


def check_folder(folder: Path, without: Path | None = None, *, medium: Medium | None) -> Findings:
    """As a model of one medium sees it, or with all that any would read. To a model of pictures,
    a GIF is its first frame."""
    return _read(folder, *list_folder(folder, without, medium=medium), medium)


def list_folder(
    folder: Path, without: Path | None = None, *, medium: Medium | None
) -> tuple[dict[str, Path], dict[str, str], list[Problem]]:
    """The files to train on, their captions, and the problems that show before any is opened."""
    files, problems = scan(folder, without)
    suffixes = {name: posixpath.splitext(name)[1].lower() for name in files}
    video = medium in ("video", None)
    played = [name for name in files if medium in ("midi", None) and _is_midi(name)]
    pictures = [
        name
        for name, file in files.items()
        if medium != "midi"
        and (suffixes[name] in images.SUFFIXES or (video and clips.is_clip(file)))
    ]
    if not pictures and not played and not problems:
        problems.append(Problem(str(folder), _nothing_for(medium, set(suffixes.values()))))
    problems += [
        Problem(name, "is in a format that is not read, so it is left out; save it as PNG", False)
        for name in files
        if suffixes[name] in _UNREAD and medium != "midi"
    ]
    problems += strays.pairs(pictures) + strays.dataset_configs(files)
    chosen, noun = sorted(pictures + played), "MIDI file" if played and not pictures else "picture"
    captions, caption_problems = read_captions(files, chosen, video, noun)
    return {name: files[name] for name in chosen}, captions, problems + caption_problems


def _is_midi(name: str) -> bool:
    return name.lower().endswith(midi.SUFFIXES)


def _nothing_for(medium: Medium | None, suffixes: set[str]) -> str:
    if medium == "midi":
        return NO_MIDI
    cause = "holds no pictures (JPEG, PNG, WebP, HEIC, AVIF, TIFF, BMP or GIF)"
    if medium != "pictures":
        cause += " or clips (such as MP4, MOV, MKV or WebM)"
    elif not clips.SUFFIXES.isdisjoint(suffixes):
        cause += "; its clips need a video model"
    if medium is None:
        cause += " or MIDI files"
    elif not suffixes.isdisjoint(midi.SUFFIXES):
        cause += '; its MIDI files need a T5 model, such as "google-t5/t5-small"'
    return cause


def check_listed(folder: Path, captions: Mapping[str, str], *, medium: Medium | None) -> Findings:
    """Only the files that are named, with these captions."""
    named = {name: plain(name) for name in captions}
    find = finder(folder)
    files = {named[name]: find(name) for name in captions}
    texts = {named[name]: text.strip() for name, text in captions.items() if text.strip()}
    return _read(folder, files, texts, [], medium)


def _read(
    folder: Path,
    files: Mapping[str, Path],
    captions: Mapping[str, str],
    problems: list[Problem],
    medium: Medium | None,
) -> Findings:
    def inspect(name: str) -> Item | Problem:
        try:
            if medium == "midi" or (medium is None and _is_midi(name)):
                return _song(name, captions.get(name), files[name], problems)
            if medium != "pictures" and clips.is_clip(file := files[name]):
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


def _song(name: str, caption: str | None, file: Path, problems: list[Problem]) -> Item | Problem:
    raw, digest = songs.read_bytes(file)
    score = midi.parse(raw)
    if not len(score.notes):
        return Problem(name, "has no notes, so it is left out", False)
    if count := score.unread.get(midi.UNENDED):
        cure = "is ended by the next note of its pitch, or else by the song's end"
        problems.append(
            Problem(name, f"has {counted(count, 'note')} with no end; each {cure}", False)
        )
    facts = score.seconds, len(score.notes), songs.tune(score)
    return Item(name, caption, 0, 0, digest, file, None, *facts)


def kinds(pictures: int, moving: int, played: int = 0) -> str:
    """As in "3 clips and 1 picture"."""
    counts = {"MIDI file": played, "clip": moving, "picture": pictures}
    return " and ".join(counted(n, noun) for noun, n in counts.items() if n) or "0 pictures"
