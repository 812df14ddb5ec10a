"""The one scan of a data folder, whose result the check, training and the browser each filter.

`scan` lists the files with their captions and marks, and decodes none, so it is quick for 100,000.
`decode` then reads them, for their sizes, digests and faults.
"""

import os
import posixpath
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from tunebook.data import clips, images, similarity, text_data
from tunebook.data.captions import Finder, Home, read_captions
from tunebook.data.config import DatasetConfig
from tunebook.data.data_file import DataFile
from tunebook.data.folders import (
    EXCLUDED,
    HELD_OUT,
    MARKS_FILE,
    Marks,
    Problem,
    finder,
    list_files,
    plain,
    read_marks,
)
from tunebook.data.layout import Layout, dataset_configs, pair_problems, read_layout
from tunebook.data.subsets import list_subsets
from tunebook.errors import counted

_SONG_SUFFIXES = (".mid", ".midi", ".kar", ".rmi", ".smf")
_UNSUPPORTED = {".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".raf", ".rw2"}
_UNSUPPORTED |= {".exr", ".jp2", ".jxl", ".psd", ".svg", ".tga"}
_MOST_NAMED = 5  # files, in a note on the marks


@dataclass(frozen=True)
class Medium:
    """One kind of file that a job trains on."""

    noun: str
    formats: str  # for a message that none was found
    needs: str  # for a message that some were found, which this model does not read
    suffixes: Collection[str]
    takes: Callable[[Path], bool]
    # Yields the file with what decoding it tells, and any lesser problems. Raises ValueError.
    # Without it, such files can be listed and counted, but not decoded.
    read: Callable[[DataFile], Iterable[DataFile | Problem]] | None = None
    # Marks the files to hold out, where a config names no folder of them.
    hold_out: Callable[[DatasetConfig, list[DataFile]], list[DataFile]] = similarity.hold_out


def _read_picture(file: DataFile) -> Iterator[DataFile]:
    raw, digest = images.read_bytes(file.file)
    width, height = images.checked_size(raw)
    yield replace(file, digest=digest, width=width, height=height)


def _read_clip(file: DataFile) -> Iterator[DataFile]:
    clip, digest = clips.probe(file.file), clips.digest(file.file)
    sized = replace(file, digest=digest, width=clip.size[0], height=clip.size[1])
    yield replace(sized, frames=clip.frames, seconds=clip.seconds)


PICTURES = Medium(
    noun="picture",
    formats="pictures (JPEG, PNG, WebP, HEIC, AVIF, TIFF, BMP or GIF)",
    needs="its pictures need a diffusion model",
    suffixes=images.SUFFIXES,
    takes=lambda file: file.suffix.lower() in images.SUFFIXES,
    read=_read_picture,
)
CLIPS = Medium(
    noun="clip",
    formats="clips (such as MP4, MOV, MKV or WebM)",
    needs="its clips need a video model",
    suffixes=clips.SUFFIXES,
    takes=clips.is_clip,
    read=_read_clip,
)
VIDEO = (PICTURES, CLIPS)  # of two media that take a file, such as a GIF, the later reads it
# Any scan can tell that a folder holds songs. Only the MIDI job can decode them.
SONG_FILES = Medium(
    noun="song",
    formats="MIDI files (.mid, .midi, .kar, .rmi or .smf)",
    needs='its MIDI files need a T5 model, such as "google-t5/t5-small"',
    suffixes=_SONG_SUFFIXES,
    takes=lambda file: file.name.lower().endswith(_SONG_SUFFIXES),
)
EVERY_MEDIUM = (*VIDEO, SONG_FILES)


@dataclass(frozen=True, eq=False)
class Dataset:
    """What a folder holds of some media. Every path is relative to the folder."""

    folder: Path
    media: Sequence[Medium]
    files: dict[str, DataFile]  # with their captions and marks, the excluded ones too
    problems: list[Problem]  # of the files; the layout has those of the folders' names
    marks: Marks
    homes: dict[str, list[Home]] = field(default_factory=dict)  # where each caption is written
    # A config and a run's rules may set these three.
    fixed_layout: Layout | None = None  # in place of what the folders' names say
    kept_folders: Collection[Path] = ()  # which no layout leaves out
    trains_every_folder: bool = False

    @cached_property
    def included(self) -> dict[str, DataFile]:
        """The files that no mark excludes."""
        return {path: file for path, file in self.files.items() if file.mark != EXCLUDED}

    @cached_property
    def excluded(self) -> list[str]:
        return [path for path, file in self.files.items() if file.mark == EXCLUDED]

    @cached_property
    def captions(self) -> dict[str, str]:
        return {path: file.caption for path, file in self.files.items() if file.caption}

    @cached_property
    def find(self) -> Finder:
        return Finder(self.files)

    @cached_property
    def layout(self) -> Layout:
        """What the folders' names say. Excluded files and damaged pictures count towards that, so
        that excluding or mending one changes no other file's role."""
        if self.fixed_layout:
            return self.fixed_layout
        pictures, visuals = tuple(images.SUFFIXES), (*images.SUFFIXES, *clips.SUFFIXES)
        damaged = (problem.path for problem in self.problems if problem.blocks_training)
        paths = [path for path, file in self.included.items() if not file.notes]
        paths += [path for path in damaged if path.lower().endswith(pictures)]
        paths += [path for path in self.excluded if path.lower().endswith(visuals)]
        return read_layout(paths, self.kept_folders, self.excluded, self.trains_every_folder)

    @cached_property
    def with_roles(self) -> dict[str, DataFile]:
        """The files that the layout does not leave out, each with the repeats, label and class that
        its folder gives it."""
        files = map(self.layout.apply, self.files.values())
        return {file.path: file for file in files if file}

    @property
    def trainable(self) -> list[DataFile]:
        """The files that neither a mark nor the layout leaves out, with their roles."""
        return [file for file in self.with_roles.values() if file.mark != EXCLUDED]

    @property
    def trainable_problems(self) -> list[Problem]:
        """The files' problems, but for those in folders that the layout leaves out."""
        return [problem for problem in self.problems if not self.layout.leaves_out(problem.path)]

    def describe_marks(self) -> list[str]:
        """Returns a note on the files that are excluded, and one on those that are held out."""
        held_out = [path for path, file in self.files.items() if file.held_out]
        notes = []
        for verb, paths in (("excludes", self.excluded), ("holds out", held_out)):
            more = f" and {len(paths) - _MOST_NAMED:,} more" if len(paths) > _MOST_NAMED else ""
            if paths:
                notes.append(f"{MARKS_FILE}: {verb} {', '.join(paths[:_MOST_NAMED])}{more}")
        return notes


def scan(folder: Path, media: Sequence[Medium], without: Collection[Path | None] = ()) -> Dataset:
    """Returns a folder's files of these media, but for those in the subfolders `without`."""
    found, problems = list_files(folder, without)
    if not folder.is_dir():
        problems = [Problem(str(folder), text_data.why_no_folder(folder))]
    chosen = {path: medium for path in found if (medium := _medium_of(found[path], media))}
    if not chosen and not problems:
        problems.append(Problem(str(folder), _why_empty(found, media)))
    if PICTURES in media:
        cause = "is in a format that is not read, so it is left out; save it as PNG"
        problems += [
            Problem(path, cause, False, is_left_out=True)
            for path in found
            if _suffix(path) in _UNSUPPORTED
        ]
    marks, mark_problems = read_marks(found)
    problems += mark_problems + dataset_configs(found)

    excluded = {path for path in chosen if marks.use.get(path) == EXCLUDED}
    has_only_songs = chosen and not any(medium in VIDEO for medium in chosen.values())
    noun = SONG_FILES.noun if has_only_songs else PICTURES.noun
    captions, homes, faults = read_captions(found, list(chosen), CLIPS in media, noun, excluded)
    problems += [problem for problem in faults if problem.path not in excluded]
    if chosen and len(excluded) == len(chosen):
        problems.append(Problem(str(folder), f"every {noun} is excluded; include some again"))
    files = (DataFile(path, captions.get(path), file=found[path]) for path in chosen)
    return Dataset(folder, media, _marked(files, marks), problems, marks, homes)


def scan_listed(folder: Path, media: Sequence[Medium], captions: Mapping[str, str]) -> Dataset:
    """Returns only the files that a config's `examples` names, with the captions that it gives."""
    find = finder(folder)
    found = {plain(name): find(name) for name in captions}
    texts = {plain(name): text.strip() for name, text in captions.items() if text.strip()}
    marks, problems = read_marks(found)
    files = (DataFile(path, texts.get(path), file=file) for path, file in found.items())
    return Dataset(folder, media, _marked(files, marks), problems, marks, fixed_layout=Layout())


def scan_subsets(folder: Path, media: Sequence[Medium], config: DatasetConfig) -> Dataset:
    """Returns the files that the trainer of a config's `layout` takes from `data` or `class_data`,
    with the captions and roles that it gives them."""
    found, problems, notes = list_subsets(config, folder)
    marks, mark_problems = read_marks({path: file.file for path, file in found.items()})
    problems = [problem for problem in problems if marks.use.get(problem.path) != EXCLUDED]
    dataset = Dataset(
        folder, media, _marked(found.values(), marks), problems + mark_problems, marks
    )
    # The other trainer takes each file of a pair as a picture of its own, so these only warn.
    pairs = [replace(pair, blocks_training=False) for pair in pair_problems(dataset.included)]
    return replace(dataset, fixed_layout=Layout(notes=notes, problems=pairs))


def decode(dataset: Dataset, only: Collection[str] | None = None) -> Dataset:
    """Reads every file that is not excluded, or `only` some. In the result, a file that cannot be
    read is among the problems and not among the files. Without CLIPS, a GIF is its first frame."""

    def read(file: DataFile) -> list[DataFile | Problem]:
        medium = _medium_of(file.file, dataset.media) or dataset.media[0]
        if medium.read is None:
            return [Problem(file.path, f"is a {medium.noun}, which this model does not read")]
        try:
            return list(medium.read(file))
        except ValueError as error:
            return [Problem(file.path, str(error))]

    wanted = [file for path, file in dataset.included.items() if only is None or path in only]
    with images.strict(), ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        results = [result for results in pool.map(read, wanted) for result in results]
    files = {result.path: result for result in results if isinstance(result, DataFile)}
    problems = dataset.problems + [result for result in results if isinstance(result, Problem)]
    problems += _duplicates(files.values())
    files |= {path: dataset.files[path] for path in dataset.excluded}
    return replace(dataset, files=files, problems=sorted(problems, key=lambda found: found.path))


def file_counts(pictures: int, clips: int, songs: int = 0) -> str:
    """Returns words such as "3 clips and 1 picture"."""
    counts = {"MIDI file": songs, "clip": clips, "picture": pictures}
    return " and ".join(counted(n, noun) for noun, n in counts.items() if n) or "0 pictures"


def _medium_of(file: Path, media: Sequence[Medium]) -> Medium | None:
    return next((medium for medium in reversed(media) if medium.takes(file)), None)


def _suffix(path: str) -> str:
    return posixpath.splitext(path)[1].lower()


def _why_empty(files: Mapping[str, Path], media: Sequence[Medium]) -> str:
    """Returns the message for a folder with none of these media, which says what it has instead."""
    suffixes, nouns = set(map(_suffix, files)), {medium.noun for medium in media}
    others = (medium for medium in EVERY_MEDIUM if medium.noun not in nouns)
    hints = [medium.needs for medium in others if not suffixes.isdisjoint(medium.suffixes)]
    if not hints and (advice := text_data.advice_for_folder(files)):
        return advice
    return "; ".join(["holds no " + " or ".join(medium.formats for medium in media), *hints])


def _marked(files: Iterable[DataFile], marks: Marks) -> dict[str, DataFile]:
    """Returns the files by path, each with its mark."""
    marked = {file.path: file for file in files}
    for path, mark in marks.use.items():
        if path in marked:
            marked[path] = replace(marked[path], mark=mark, held_out=mark == HELD_OUT)
    return marked


def _duplicates(files: Iterable[DataFile]) -> Iterator[Problem]:
    originals: dict[str, str] = {}
    for file in sorted(files, key=lambda file: not file.caption):  # a copy often lacks one
        if (original := originals.setdefault(file.digest, file.path)) != file.path:
            yield Problem(file.path, f"is a duplicate of {original}", False)
