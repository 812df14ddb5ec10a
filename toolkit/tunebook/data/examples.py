"""A run's examples: listed from its folders, and compared with those it began with."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from tunebook.core.config import Config, revise
from tunebook.core.errors import TunebookError, suggest, warn
from tunebook.core.protocols import Medium
from tunebook.data import clips, songs
from tunebook.data.check import Findings, check_folder, check_listed
from tunebook.data.folders import Problem, listed_problems, plain, scan
from tunebook.data.images import read_bytes
from tunebook.data.layout import Layout, Role, describe, read_layout, unused_beside
from tunebook.data.masks import check_masks, pair_masks
from tunebook.music import files as midi
from tunebook.music.lessons import Recipe
from tunebook.store.record import FORMAT, Example, Record


def source(config: Config, example: Example) -> Path:
    """The folder that an example's path is relative to."""
    own = config.class_data if example.is_class else config.held_out if example.held_out else None
    return _home(config, own)


def _home(config: Config, folder: Path | None) -> Path:
    """A folder of held-out or class pictures inside the data is read as part of it, so one
    metadata file can serve both, unless the data is only the files in `examples`."""
    is_inside = folder and folder.is_relative_to(config.data) and not config.examples
    return config.data if is_inside or not folder else folder


def _folders(config: Config) -> list[Path]:
    homes = (_home(config, each) for each in (None, config.held_out, config.class_data))
    return list(dict.fromkeys(homes))


class Survey(NamedTuple):
    examples: list[Example]
    notes: list[str]  # what was understood of the folders, as the config then leaves it


def survey(config: Config, ask_model: Callable[[], Medium], first_format: int = FORMAT) -> Survey:
    """The model is asked about only if its answer matters, since that may take a download."""
    names = (n for each in _folders(config) for n in (*scan(each)[0], *(config.examples or ())))
    telling = (*clips.SUFFIXES, *midi.SUFFIXES, ".gif", "videos.txt")
    medium = ask_model() if any(name.lower().endswith(telling) for name in names) else None
    return survey_as(config, medium, first_format)


def survey_as(config: Config, medium: Medium | None, first_format: int = FORMAT) -> Survey:
    """The examples on disk now. Raises with every problem at once if one blocks training."""
    _refuse_nesting(config)
    examples: list[Example] = []
    problems: list[Problem] = []
    notes: list[str] = []
    noun, tunes = "song" if medium == "midi" else "picture", dict[str, str]()
    for folder in _folders(config):
        masks: dict[str, str] = {}
        if is_listed := bool(config.examples) and folder == config.data:
            findings = check_listed(folder, config.examples or {}, medium=medium)
        else:
            findings = check_folder(folder, without=config.masks, medium=medium)
        layout = _layout(config, findings, first_format, is_listed or medium == "midi")
        faults = [each for each in findings.problems if not layout.leaves_out(each.path)]
        faults += [each for each in layout.problems if not _is_given(config, folder / each.path)]
        problems += _within(folder, faults)
        notes += layout.notes + ([] if config.class_data else unused_beside(folder, layout))
        if config.masks and folder == config.data and medium != "midi":
            masks, faults = check_masks(config.masks, findings.items)
            # With a list of examples, the other pictures' masks are not strays.
            problems += _within(
                config.masks, [p for p in faults if p.blocks_training or not is_listed]
            )
        is_replaced = False
        for item in (item for item in findings.items if item.path in layout.roles):
            role, held_out = layout.roles[item.path], _lies_in(item.file, config.held_out)
            is_given = _lies_in(item.file, config.class_data)
            if role.is_class and config.class_data and not is_given and not held_out:
                is_replaced = True
                continue
            is_class = (is_given or role.is_class) and not held_out
            facts = item.digest, held_out, masks.get(item.path), item.width, item.height
            length = item.frames or 0, item.seconds or 0, item.notes or 0
            meaning = role.repeats, role.label, is_class
            example = Example(item.path, item.caption, *facts, *length, *meaning)
            if folder == source(config, example):
                tunes[item.digest] = item.tune or item.digest
                examples.append(example)
        if is_replaced:
            unused = "is left out, since class_data takes its place"
            problems.append(Problem(str(folder / str(layout.class_folder)), unused, False))
    if any(problem.blocks_training for problem in problems):
        raise TunebookError(listed_problems("the data has problems:", problems))
    if not examples and medium == "midi":
        raise TunebookError(listed_problems(f"{config.data}: has nothing to train on", problems))
    if config.held_out and not any(example.held_out for example in examples):
        raise TunebookError(f"{config.held_out}: held_out should be a folder with {noun}s in it")
    if config.class_data and not any(example.is_class for example in examples):
        raise TunebookError(
            f"{config.class_data}: class_data should be a folder with {noun}s in it"
        )
    if medium == "midi" and not config.held_out:
        spared = songs.held_out(
            [tunes[e.digest] for e in examples], Recipe.of(config).held_out_share
        )
        examples = [replace(each, held_out=tunes[each.digest] in spared) for each in examples]
    trained = {tunes[example.digest]: example.path for example in examples if not example.held_out}
    if all(example.held_out or example.is_class for example in examples):
        aside = "held out" + " or a class picture" * any(each.is_class for each in examples)
        raise TunebookError(f"{config.data}: every {noun} is {aside}; none is left to train on")
    problems += [
        Problem(
            str(source(config, example) / example.path),
            f"is held out, but {trained[tune]} is the same {noun} and is trained on",
        )
        for example in examples
        if example.held_out and (tune := tunes[example.digest]) in trained
    ]
    if problems:
        warn(listed_problems("training goes on despite these problems:", problems))
    return Survey(examples, describe(_roles(config, examples), notes))


def _layout(config: Config, findings: Findings, first_format: int, is_plain: bool) -> Layout:
    """A run that began before format 7 saw no meaning in folder names, and no .mpo files."""
    if first_format > 6 and not is_plain:
        named = (each for each in (config.held_out, config.class_data) if each)
        inside = [
            n.relative_to(findings.folder) for n in named if n.is_relative_to(findings.folder)
        ]
        return read_layout(findings.visuals(), inside)
    unseen = [
        path for path in findings.visuals() if first_format < 7 and path[-4:].lower() == ".mpo"
    ]
    roles = {item.path: Role() for item in findings.items if item.path not in unseen}
    return Layout(roles, None, unseen, [], [])


def _roles(config: Config, examples: Sequence[Example]) -> dict[str, Role]:
    """Returns what becomes of the training files whose folders have a meaning."""
    wanted = _wanted_repeats(config)
    return {
        os.path.relpath(source(config, each) / each.path, config.data): Role(
            _times(each, wanted),
            None if (config.class_prompt if each.is_class else config.prompt) else each.label,
            each.is_class,
        )
        for each in examples
        if not each.held_out and (each.label or each.is_class)
    }


def _refuse_nesting(config: Config) -> None:
    for key, name in (("masks", "masks"), ("class_data", "class pictures")):
        if (folder := getattr(config, key)) and config.data.is_relative_to(folder):
            raise TunebookError(f"{folder}: holds the data too; give {name} a folder of their own")


def _within(folder: Path, problems: Sequence[Problem]) -> list[Problem]:
    return [replace(problem, path=str(folder / problem.path)) for problem in problems]


def _lies_in(file: Path, folder: Path | None) -> bool:
    places = file, file.parent.resolve()  # a link may lead into it
    return any(folder and place.is_relative_to(folder) for place in places)


def _is_given(config: Config, folder: Path) -> bool:
    return folder in (config.class_data, config.held_out)


def keep_sides(record: Record, config: Config, now: list[Example]) -> list[Example]:
    """Where a share of the songs is held out, those that a run knows stay on their side."""
    if not record.is_midi or config.held_out or record.asked.held_out:
        return now
    sides = {key: each.held_out for each in record.examples for key in (each.path, each.digest)}
    kept = [replace(e, held_out=sides.get(e.digest, sides.get(e.path, e.held_out))) for e in now]
    if all(example.held_out for example in kept):
        raise TunebookError(f"{config.data}: every song is held out; none is left to train on")
    return kept


def repeated(record: Record, indices: Sequence[int]) -> list[int]:
    """How often each example is in an epoch. In `repeats`, a file's own entry counts before its
    folder's. Without either, the folder's name decides."""
    wanted = _wanted_repeats(record.asked)
    # With the examples that the run once had, so that one of them may be taken away.
    valid = {name for each in record.examples if not each.held_out for name in _names(each)}
    for name in wanted.keys() - valid:
        raise TunebookError(
            f'repeats: no training picture or folder is called "{name}"; {suggest(name, valid)}'
        )
    return [_times(record.examples[index], wanted) for index in indices]


def _wanted_repeats(config: Config) -> dict[str, int]:
    return {plain(name): times for name, times in (config.repeats or {}).items()}


def _names(example: Example) -> list[str]:
    path = PurePosixPath(plain(example.path))
    return [str(part) for part in (path, *path.parents)]


def _times(example: Example, wanted: dict[str, int]) -> int:
    return next((wanted[name] for name in _names(example) if name in wanted), example.repeats)


def relocate(record: Record) -> Config:
    """The run's config, with each folder where the run's pictures really are.

    A run that moved alone may find unrelated files in the place where its data used to be
    relative to it.
    """
    config = record.asked
    for key, former in record.former_paths.items():
        other = revise(config, {key: former})
        if _holds(other, record, key) and not _holds(config, record, key):
            config = other
    return config


def _holds(config: Config, record: Record, key: str) -> bool:
    active = record.in_use + record.class_in_use
    if key == "masks" and config.masks:
        masked = {example.path: example.mask for example in active if example.mask}
        with suppress(ValueError):
            files = pair_masks(config.masks, list(masked))[0]
            return any(read_bytes(file)[1] == masked[path] for path, file in files.items())
        return False
    sides = key == "held_out", key == "class_data"
    for example in islice((e for e in active if (e.held_out, e.is_class) == sides), 10):
        file = source(config, example) / example.path
        with suppress(ValueError):
            if clips.digest(file) == example.digest:
                return file.is_relative_to(getattr(config, key) or "")
    return False


def differences(record: Record, now: Sequence[Example]) -> list[str]:
    """A line for each file that is not as the run knows it."""
    old, new = (
        {
            (" (held out)" * e.held_out + " (class picture)" * e.is_class, e.path): e
            for e in examples
        }
        for examples in (record.in_use + record.class_in_use, now)
    )
    lines = []
    for key in sorted(old.keys() | new.keys()):
        name = key[1] + key[0]
        if key not in old:
            lines.append(f"{name}: was added")
        elif key not in new:
            lines.append(f"{name}: is gone")
        elif old[key].digest != new[key].digest:
            kind = "song" if old[key].notes else "clip" if old[key].frames else "picture"
            lines.append(f"{name}: the {kind} changed")
        elif old[key].mask != new[key].mask:
            lines.append(f"{name}: its mask changed")
        elif old[key].caption != new[key].caption:
            was, is_now = (f"{example.caption!r:.80}" for example in (old[key], new[key]))
            lines.append(f"{name}: the caption changed from {was} to {is_now}")
        elif old[key] != new[key]:
            lines.append(f"{name}: its folder's name is read another way, since others changed")
    return lines


def adopt(record: Record, now: Sequence[Example]) -> Record:
    """The record with `now` in use. Earlier examples keep their indices, for the steps they had."""
    indices = {example: index for index, example in enumerate(record.examples)}
    places = [(indices.setdefault(example, len(indices)), example.is_class) for example in now]
    measured = dict(zip(now, now, strict=True))  # equal, but with a size where format 1 had none
    return replace(
        record,
        examples=tuple(measured.get(e, e) for e in indices),
        active=tuple(index for index, is_class in places if not is_class),
        class_active=tuple(index for index, is_class in places if is_class),
    )
