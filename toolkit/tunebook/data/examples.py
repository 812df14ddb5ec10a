"""A run's examples: listed from its folders, and compared with those it began with."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path, PurePosixPath

from tunebook.core.config import Config, revise
from tunebook.core.errors import TunebookError, suggest, warn
from tunebook.core.protocols import Medium
from tunebook.data import clips, songs
from tunebook.data.check import check_folder, check_listed
from tunebook.data.folders import Problem, plain, scan
from tunebook.data.images import read_bytes
from tunebook.data.masks import check_masks, pair_masks
from tunebook.music import files as midi
from tunebook.music.lessons import Recipe
from tunebook.store.record import Example, Record


def source(config: Config, held_out: bool) -> Path:
    """The folder that an example's path is relative to.

    A held-out folder inside the data is read as part of it, so one metadata file can serve both,
    unless the data is only the files in `examples`.
    """
    if not (held_out and config.held_out):
        return config.data
    is_inside = config.held_out.is_relative_to(config.data) and not config.examples
    return config.data if is_inside else config.held_out


def survey(config: Config, ask_model: Callable[[], Medium]) -> list[Example]:
    """The model is asked about only if its answer matters, since that may take a download."""
    folders = {config.data, source(config, held_out=True)}
    names = (name for each in folders for name in (*scan(each)[0], *(config.examples or ())))
    telling = (*clips.SUFFIXES, *midi.SUFFIXES, ".gif", "videos.txt")
    return survey_as(
        config, ask_model() if any(n.lower().endswith(telling) for n in names) else None
    )


def survey_as(config: Config, medium: Medium | None) -> list[Example]:
    """The examples on disk now. Raises with every problem at once if one blocks training."""
    if config.masks and config.data.is_relative_to(config.masks):
        raise TunebookError(f"{config.masks}: holds the data too; give masks a folder of their own")
    examples: list[Example] = []
    found: list[tuple[Path, Problem]] = []
    noun, tunes = "song" if medium == "midi" else "picture", dict[str, str]()
    folders = dict.fromkeys([config.data, source(config, held_out=True)])
    for folder in folders:
        masks: dict[str, str] = {}
        if config.examples and folder == config.data:
            findings = check_listed(folder, config.examples, medium=medium)
        else:
            findings = check_folder(folder, without=config.masks, medium=medium)
        found += [(folder, problem) for problem in findings.problems]
        if config.masks and folder == config.data and medium != "midi":
            masks, faults = check_masks(config.masks, findings.items)
            # With a list of examples, the other pictures' masks are not strays.
            found += [(config.masks, p) for p in faults if p.blocks_training or not config.examples]
        for item in findings.items:
            places = (item.file, item.file.parent.resolve())  # a link may lead into held_out
            held_out = any(config.held_out and p.is_relative_to(config.held_out) for p in places)
            if folder == source(config, held_out):
                facts = item.digest, held_out, masks.get(item.path), item.width, item.height
                length = item.frames or 0, item.seconds or 0, item.notes or 0
                tunes[item.digest] = item.tune or item.digest
                examples.append(Example(item.path, item.caption, *facts, *length))
    problems = [f"{folder / problem.path}: {problem.message}" for folder, problem in found]
    if any(problem.blocks_training for _, problem in found):
        raise TunebookError("\n  ".join(["the data has problems:", *problems]))
    if not examples and medium == "midi":
        raise TunebookError("\n  ".join([f"{config.data}: has nothing to train on", *problems]))
    if config.held_out and not any(example.held_out for example in examples):
        raise TunebookError(f"{config.held_out}: held_out should be a folder with {noun}s in it")
    if medium == "midi" and not config.held_out:
        spared = songs.held_out(
            [tunes[e.digest] for e in examples], Recipe.of(config).held_out_share
        )
        examples = [replace(each, held_out=tunes[each.digest] in spared) for each in examples]
    trained = {tunes[example.digest]: example.path for example in examples if not example.held_out}
    if not trained:
        raise TunebookError(f"{config.data}: every {noun} is held out; none is left to train on")
    problems += [
        f"{source(config, True) / example.path}: is held out, but {trained[tune]} is "
        f"the same {noun} and is trained on"
        for example in examples
        if example.held_out and (tune := tunes[example.digest]) in trained
    ]
    if problems:
        warn("\n  ".join(["training goes on despite these problems:", *problems]))
    return examples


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
    """How often each example is in an epoch. A file's own entry counts before its folder's."""

    def names(example: Example) -> list[str]:
        path = PurePosixPath(plain(example.path))
        return [str(part) for part in (path, *path.parents)]

    wanted = {plain(name): times for name, times in (record.asked.repeats or {}).items()}
    # With the examples that the run once had, so that one of them may be taken away.
    valid = {name for each in record.examples if not each.held_out for name in names(each)}
    for name in wanted.keys() - valid:
        raise TunebookError(
            f'repeats: no training picture or folder is called "{name}"; {suggest(name, valid)}'
        )
    owns = (names(record.examples[index]) for index in indices)
    return [next((wanted[name] for name in own if name in wanted), 1) for own in owns]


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
    held_out = key == "held_out"
    folder = source(config, held_out)
    active = record.in_use
    if key == "masks" and config.masks:
        masked = {example.path: example.mask for example in active if example.mask}
        with suppress(ValueError):
            files = pair_masks(config.masks, list(masked))[0]
            return any(read_bytes(file)[1] == masked[path] for path, file in files.items())
        return False
    for example in islice((e for e in active if e.held_out == held_out), 10):
        with suppress(ValueError):
            if clips.digest(folder / example.path) == example.digest:
                return not held_out or (folder / example.path).is_relative_to(config.held_out or "")
    return False


def differences(record: Record, now: Sequence[Example]) -> list[str]:
    """A line for each file that is not as the run knows it."""
    old = {(e.held_out, e.path): e for e in record.in_use}
    new = {(e.held_out, e.path): e for e in now}
    lines = []
    for key in sorted(old.keys() | new.keys()):
        name = f"{key[1]} (held out)" if key[0] else key[1]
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
    return lines


def adopt(record: Record, now: Sequence[Example]) -> Record:
    """The record with `now` in use. Earlier examples keep their indices, for the steps they had."""
    indices = {example: index for index, example in enumerate(record.examples)}
    active = tuple(indices.setdefault(example, len(indices)) for example in now)
    measured = dict(zip(now, now, strict=True))  # equal, but with a size where format 1 had none
    return replace(record, examples=tuple(measured.get(e, e) for e in indices), active=active)
