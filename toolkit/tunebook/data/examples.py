"""A run's examples: the files that its config takes from its folders, with their masks and
controls."""

import os
import posixpath
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np

from tunebook.data import clips, images
from tunebook.data.buckets import mismatch
from tunebook.data.captions import Finder
from tunebook.data.config import DatasetConfig
from tunebook.data.data_file import DataFile
from tunebook.data.folders import HELD_OUT, Problem, list_files, listed_problems, plain
from tunebook.data.images import read_bytes
from tunebook.data.layout import Layout, Role, describe, pair_problems, read_layout, unused_beside
from tunebook.data.record import ConfigT, FolderRecord, FolderRecordT, Rules
from tunebook.data.scan import (
    PICTURES,
    Findings,
    Medium,
    check_folder,
    check_listed,
    describe_marks,
    read_listing,
)
from tunebook.data.subsets import balanced, list_subsets, subsets_in
from tunebook.errors import TunebookError, suggest, warn
from tunebook.runs.migrate import is_caption_by_line
from tunebook.training.config import revise
from tunebook.training.streams import Floats
from tunebook.training.task import Pixels

_TODAYS_RULES = Rules()


def source(config: DatasetConfig, example: DataFile) -> Path:
    """Returns the folder that an example's path is relative to."""
    if example.is_class:
        return _scan_root(config, config.class_data)
    return _scan_root(config, config.held_out if example.held_out else None)


def _scan_root(config: DatasetConfig, folder: Path | None) -> Path:
    """Returns the folder to scan for `folder`. One inside the data is read as part of it, so one
    metadata file can serve both, unless `examples` or `layout` chooses the data's files."""
    is_whole = not config.examples and not config.layout
    is_inside = folder and folder.is_relative_to(config.data) and is_whole
    return config.data if is_inside or not folder else folder


def _folders(config: DatasetConfig) -> list[Path]:
    homes = (_scan_root(config, each) for each in (None, config.held_out, config.class_data))
    return list(dict.fromkeys(homes))


class Survey(NamedTuple):
    examples: list[DataFile]
    notes: list[str]  # what was understood of the folders, as the config then leaves it
    excluded: list[str]


def file_names(config: DatasetConfig) -> list[str]:
    """Returns the lower-case names of all the files that a config may train on."""
    names = list(config.examples or ())
    for folder in _folders(config):
        if subsets_in(config, folder):
            names += list_subsets(config, folder)[0].every_file
        else:
            names += list_files(folder)[0]
    return [name.lower() for name in names]


def survey(config: DatasetConfig, media: Sequence[Medium], rules: Rules = _TODAYS_RULES) -> Survey:
    """Reads the examples on disk now. Raises with every problem at once if one blocks training."""
    _refuse_nesting(config)
    examples: list[DataFile] = []
    problems: list[Problem] = []
    notes: list[str] = []
    excluded: list[str] = []
    noun, is_visual = media[0].noun, PICTURES in media
    if _has_class_subsets(config) and not config.class_data:
        raise TunebookError("subsets: one has is_class, so give its folder as class_data")
    for folder in _folders(config):
        masks: dict[str, str] = {}
        is_listed = bool(config.examples) and folder == config.data
        findings, layout = _read_folder(config, folder, media, rules)
        faults = [each for each in findings.problems if not layout.leaves_out(each.path)]
        faults += [each for each in layout.problems if not _is_given(config, folder / each.path)]
        problems += _within(folder, faults)
        notes += layout.notes
        if not config.class_data and not config.layout:
            notes += unused_beside(folder, layout)
        notes += describe_marks(findings)
        excluded += findings.excluded
        if config.masks and folder == config.data and is_visual:
            masks, faults = _check_partners(config.masks, findings.items, findings.excluded, "mask")
            # With a list of examples, the other pictures' masks are not strays.
            problems += _within(
                config.masks, [p for p in faults if p.blocks_training or not is_listed]
            )
        is_replaced = False
        for item in (item for item in findings.items if item.path in layout.roles):
            role, held_out = layout.roles[item.path], _lies_in(item.file, config.held_out)
            is_given = _lies_in(item.file, config.class_data)
            if _has_class_subsets(config):  # whose folder may hold the subject's too
                is_given = role.is_class
            if role.is_class and config.class_data and not is_given and not held_out:
                is_replaced = True
                continue
            is_class = (is_given or role.is_class) and not held_out
            is_apart = _scan_root(config, config.held_out) != folder
            if item.held_out and not held_out and (is_class or is_apart):
                cause = "it is a class picture" if is_class else "held_out names another folder"
                unused = f"is marked as held out, but {cause}; it is neither trained nor measured"
                problems.append(Problem(str(folder / item.path), unused, False))
                continue
            example = replace(item, held_out=held_out or item.held_out, mask=masks.get(item.path))
            example = replace(example, repeats=role.repeats, label=role.label, is_class=is_class)
            if folder == source(config, example):
                examples.append(example)
        if is_replaced:
            unused = "is left out, since class_data takes its place"
            problems.append(Problem(str(folder / str(layout.class_folder)), unused, False))
    if config.controls and is_visual and examples:
        if config.class_prompt or any(example.is_class for example in examples):
            raise TunebookError("class pictures have no controls; train on pairs without them")
        unread = [os.path.relpath(p.path, config.data) for p in problems if p.blocks_training]
        examples, faults = _with_controls(config.controls, examples, excluded + unread)
        faults = [each for each in faults if each.blocks_training or not config.examples]
        problems += _within(config.controls, faults)
    if any(problem.blocks_training for problem in problems):
        raise TunebookError(listed_problems("the data has problems:", problems))
    if excluded and not examples:
        raise TunebookError(f"{config.data}: every {noun} is excluded; none is left to train on")
    if not examples and not is_visual:
        raise TunebookError(listed_problems(f"{config.data}: has nothing to train on", problems))
    if config.held_out and not any(example.held_out for example in examples):
        raise TunebookError(f"{config.held_out}: held_out should be a folder with {noun}s in it")
    if config.class_data and not any(example.is_class for example in examples):
        raise TunebookError(
            f"{config.class_data}: class_data should be a folder with {noun}s in it"
        )
    if not config.held_out:
        examples = _with_marks(media[0].hold_out(config, examples))
    if config.layout == "kohya" and _has_class_subsets(config):
        examples = _as_many_as_subjects(examples, notes)
    trained = {each.content or each.digest: each.path for each in examples if not each.held_out}
    if all(example.held_out or example.is_class for example in examples):
        aside = "held out or a class picture" if any(e.is_class for e in examples) else "held out"
        raise TunebookError(f"{config.data}: every {noun} is {aside}; none is left to train on")
    # A copy would make memorising look like learning. A look-alike may be another picture.
    digests = {each.digest for each in examples if not each.held_out}
    leaks = [
        Problem(
            str(source(config, example) / example.path),
            f"is held out, but {trained[content]} is the same {noun} and is trained on; remove "
            "or exclude one of them",
            blocks_training=rules.refuses_held_out_copies and example.digest in digests,
        )
        for example in examples
        if example.held_out and (content := example.content or example.digest) in trained
    ]
    if any(problem.blocks_training for problem in leaks):
        raise TunebookError(listed_problems("the data has problems:", leaks))
    problems += leaks
    if problems:
        warn(listed_problems("training goes on despite these problems:", problems))
    return Survey(examples, describe(_roles(config, examples), notes), excluded)


def _read_folder(
    config: DatasetConfig, folder: Path, media: Sequence[Medium], rules: Rules
) -> tuple[Findings, Layout]:
    if subsets_in(config, folder):
        listing, layout = list_subsets(config, folder)
        # The other trainer takes each file as a picture of its own, so these only warn.
        paired = [replace(each, blocks_training=False) for each in pair_problems(listing.files)]
        return read_listing(folder, listing, media), replace(layout, problems=paired)
    if is_listed := bool(config.examples) and folder == config.data:
        findings = check_listed(folder, config.examples or {}, media)
    else:
        findings = check_folder(folder, media, without=(config.masks, config.controls))
    return findings, _layout(config, findings, rules, is_listed or PICTURES not in media)


def _has_class_subsets(config: DatasetConfig) -> bool:
    return any(subset.is_class for subset in config.subsets or ())


def _as_many_as_subjects(examples: list[DataFile], notes: list[str]) -> list[DataFile]:
    """Returns the examples with only the class pictures that kohya takes, at its repeats."""
    others = [each for each in examples if not each.is_class]
    classes = [each for each in examples if each.is_class]
    subjects = sum(each.repeats for each in others if not each.held_out)
    repeats = balanced([each.repeats for each in classes], subjects)
    if unused := repeats.count(0):
        notes.append(f"the last {unused:,} of the class pictures are left out, as kohya has enough")
    return others + [replace(e, repeats=n) for e, n in zip(classes, repeats, strict=True) if n]


def _with_marks(examples: Sequence[DataFile]) -> list[DataFile]:
    """A file that is marked as held out is so, whichever side a share would put it on."""
    return [replace(each, held_out=True) if each.mark == HELD_OUT else each for each in examples]


def _layout(config: DatasetConfig, findings: Findings, rules: Rules, is_plain: bool) -> Layout:
    """Returns the folder's layout."""
    if rules.reads_folder_names and not is_plain:
        root, named = findings.folder, (config.held_out, config.class_data)
        inside = [each.relative_to(root) for each in named if each and each.is_relative_to(root)]
        return read_layout(findings.visuals(), inside, findings.excluded, rules.trains_every_folder)
    unseen = [
        path for path in findings.visuals() if not rules.reads_mpo and path[-4:].lower() == ".mpo"
    ]
    roles = {item.path: Role() for item in findings.items if item.path not in unseen}
    return Layout(roles, None, unseen, [], [])


def _roles(config: DatasetConfig, examples: Sequence[DataFile]) -> dict[str, Role]:
    """Returns the role of each training file that has a folder label or is a class picture."""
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


def _refuse_nesting(config: DatasetConfig) -> None:
    names = {"masks": "masks", "controls": "controls", "class_data": "class pictures"}
    if _has_class_subsets(config):
        del names["class_data"]
    if config.layout == "mflux" and config.controls == config.data:
        del names["controls"]
    for key, name in names.items():
        if (folder := getattr(config, key)) and config.data.is_relative_to(folder):
            raise TunebookError(f"{folder}: holds the data too; give {name} a folder of their own")


def _within(folder: Path, problems: Sequence[Problem]) -> list[Problem]:
    return [replace(problem, path=str(folder / problem.path)) for problem in problems]


def _lies_in(file: Path, folder: Path | None) -> bool:
    places = file, file.parent.resolve()  # a link may lead into it
    return any(folder and place.is_relative_to(folder) for place in places)


def _is_given(config: DatasetConfig, folder: Path) -> bool:
    return folder in (config.class_data, config.held_out)


def as_known(record: FolderRecord, config: DatasetConfig, now: list[DataFile]) -> list[DataFile]:
    """Returns the files on disk as a run that has begun takes them."""
    if record.rules.decodes_tables_by_line:
        stored = {each.path: each.caption or "" for each in record.in_use + record.class_in_use}
        now = [
            replace(each, caption=stored[each.path])
            if each.caption and is_caption_by_line(stored.get(each.path, ""), each.caption)
            else each
            for each in now
        ]
    return _keep_split(record, config, now)


def _keep_split(record: FolderRecord, config: DatasetConfig, now: list[DataFile]) -> list[DataFile]:
    """Returns the examples, with those that the run knows kept in their train or held-out split.
    A new file goes with any known one that has the same content."""
    share = config.held_out_share
    is_by_share = share or (share is None and any(each.notes for each in now))  # as songs are
    if config.held_out or record.user_config.held_out or not is_by_share:
        return now
    if not any(each.held_out for each in (*now, *record.in_use)):
        return now
    marked = set(record.marked_held_out)  # whose mark may be gone by now
    every = (*record.examples, *record.in_use)
    known = [each for each in every if not each.is_class and each.path not in marked]
    sides = {key: each.held_out for each in known for key in (each.path, each.digest)}
    own = [(each, sides.get(each.digest, sides.get(each.path))) for each in now]
    copies = {each.content: side for each, side in own if each.content and side is not None}
    kept = [
        each
        if each.is_class
        else replace(
            each, held_out=copies.get(each.content, each.held_out) if side is None else side
        )
        for each, side in own
    ]
    kept = _with_marks(kept)
    if all(example.held_out for example in kept):
        raise TunebookError(
            f"{config.data}: every {now[0].noun} is held out; none is left to train on"
        )
    return kept


def repeated(record: FolderRecord, indices: Sequence[int]) -> list[int]:
    """Returns how often each example is in an epoch. In `repeats`, a file's own entry counts
    before its folder's. Without either, the folder's name decides."""
    wanted = _wanted_repeats(record.user_config.dataset)
    # With the examples that the run once had, so that one of them may be taken away.
    # A file that held_out_share chose may be named too, since its user could not know of that.
    named = (
        each for each in record.examples if not (each.held_out and record.user_config.held_out)
    )
    excluded = map(DataFile, record.excluded)
    valid = {name for each in (*named, *excluded) for name in _names(each)}
    if unknown := wanted.keys() - valid:
        name = min(unknown)
        raise TunebookError(
            f'repeats: no training picture or folder is called "{name}"; {suggest(name, valid)}'
        )
    return [_times(record.examples[index], wanted) for index in indices]


def _wanted_repeats(config: DatasetConfig) -> dict[str, int]:
    return {plain(name): times for name, times in (config.repeats or {}).items()}


def _names(example: DataFile) -> list[str]:
    path = PurePosixPath(plain(example.path))
    return [str(part) for part in (path, *path.parents)]


def _times(example: DataFile, wanted: dict[str, int]) -> int:
    return next((wanted[name] for name in _names(example) if name in wanted), example.repeats)


def relocate(record: FolderRecord[ConfigT]) -> ConfigT:
    """Returns the run's config, with each folder where the run's pictures really are.

    A run that moved alone may find unrelated files in the place where its data used to be
    relative to it.
    """
    config = record.user_config
    for key, former in record.former_paths.items():
        if key in ("model", "pipeline", "start_from", "preview_control"):
            continue
        other = revise(config, {key: former})
        if _has_run_files(other.dataset, record, key) and not _has_run_files(
            config.dataset, record, key
        ):
            config = other
    return config


def _has_run_files(config: DatasetConfig, record: FolderRecord, key: str) -> bool:
    active = record.in_use + record.class_in_use
    if noun := PARTNERS.get(key):
        digests = {each.path: getattr(each, noun) for each in active if getattr(each, noun)}
        with suppress(ValueError):
            files = find_partners(getattr(config, key), list(digests), noun)[0]
            return any(read_bytes(file)[1] == digests[path] for path, file in files.items())
        return False
    sides = key == "held_out", key == "class_data"
    for example in islice((e for e in active if (e.held_out, e.is_class) == sides), 10):
        file = source(config, example) / example.path
        with suppress(ValueError):
            if clips.digest(file) == example.digest:
                return file.is_relative_to(getattr(config, key) or "")
    return False


def adopt(
    record: FolderRecordT, now: Sequence[DataFile], excluded: Sequence[str] = ()
) -> FolderRecordT:
    """Returns the record with `now` in use. Earlier examples keep their indices in the log."""
    indices = {example: index for index, example in enumerate(record.examples)}
    places = [(indices.setdefault(example, len(indices)), example.is_class) for example in now]
    measured = dict(zip(now, now, strict=True))  # equal, but with a size if the run stored none
    return replace(
        record,
        excluded=tuple(excluded),
        marked_held_out=tuple(each.path for each in now if each.mark == HELD_OUT),
        examples=tuple(measured.get(e, e) for e in indices),
        active=tuple(index for index, is_class in places if not is_class),
        class_active=tuple(index for index, is_class in places if is_class),
    )


PARTNERS = {"masks": "mask", "controls": "control"}  # a config key: its field of a DataFile
_MOST_MISMATCH = {"mask": 0.02, "control": 0.05}  # of aspect ratios. Editors round their sizes


def find_partners(
    folder: Path, pictures: Sequence[str], noun: str
) -> tuple[dict[str, Path], list[Problem]]:
    """Returns each picture's partner (at the same path, with any suffix) and any problems."""
    files, problems = list_files(folder)
    find = Finder(pictures)
    found: dict[str, Path] = {}
    stems = {
        name: stem
        for name, (stem, suffix) in zip(files, map(posixpath.splitext, files), strict=True)
        if suffix.lower() in images.SUFFIXES
    }
    # In mflux's pairs, 01_in.png is the control of 01_out.png, which lies beside it.
    inputs = {name: stem for name, stem in stems.items() if stem.endswith("_in")}
    results = {n: find(s.removesuffix("in") + "out") for n, s in inputs.items() if not find(s)}
    edited = {picture for owners in results.values() for picture in owners}
    for name, stem in stems.items():
        if name in edited or (edited and stem.startswith("preview") and not results.get(name)):
            continue
        file = files[name]
        owners = results.get(name) or ([name] if name in find(name) else find(stem))
        if not owners:
            problems.append(Problem(name, f"is a {noun} with no picture of that name", False))
        for picture in owners:
            if found.setdefault(picture, file) != file:
                problems.append(Problem(name, f"is a second {noun} for {picture}; remove one"))
    if not found and not any(problem.blocks_training for problem in problems):
        problems.append(Problem(str(folder), f"holds no {noun} that is named as a picture is"))
    return found, problems


def _check_partners(
    folder: Path, items: Sequence[DataFile], excluded: Sequence[str], noun: str
) -> tuple[dict[str, str], list[Problem]]:
    """Returns the SHA-256 of each picture's partner, and any problems with them."""
    files, problems = find_partners(folder, [*(item.path for item in items), *excluded], noun)
    digests = {}
    for item in items:
        if item.path not in files:
            continue
        try:
            if files[item.path] == item.file:
                raise ValueError(f"has no {noun} but itself; add one named NAME_in for NAME_out")
            raw, digests[item.path] = images.read_bytes(files[item.path])
            with images.strict():
                image, (width, height) = images.decode(raw, mask=noun == "mask")
            if mismatch((item.width, item.height), (width, height)) > _MOST_MISMATCH[noun]:
                raise ValueError(
                    f"is {width} × {height} and its picture is {item.width} × {item.height}; "
                    "they should have the same shape"
                )
            if noun == "mask" and not image.getbbox():
                raise ValueError("is all black, so its picture would teach nothing")
        except ValueError as error:
            problems.append(Problem(str(files[item.path]), str(error)))
    return digests, problems


def _with_controls(
    folder: Path, examples: Sequence[DataFile], excluded: Sequence[str]
) -> tuple[list[DataFile], list[Problem]]:
    """Returns the examples with their controls. Each needs one of its own, a held-out one too."""
    digests, problems = _check_partners(folder, examples, excluded, "control")
    counts = Counter(each.path for each in examples)
    for name, count in counts.items() if digests else ():
        if name not in digests:
            cause = f"has no control for {name}; add one of that name, or exclude the picture"
            problems.append(Problem(str(folder), cause))
        elif count > 1:
            cause = f"has one control for two pictures called {name}; rename one pair"
            problems.append(Problem(str(folder), cause))
    return [replace(each, control=digests.get(each.path)) for each in examples], problems


def loss_weights(mask: Pixels, shape: tuple[int, ...]) -> Floats:
    """Returns weights of (1, *shape) with mean 1, so masked and unmasked losses are comparable."""
    height, width = shape[-2:]
    blocks = mask[..., 0].reshape(height, len(mask) // height, width, -1).mean(axis=(1, 3))
    return np.broadcast_to(np.asarray(blocks / (blocks.mean() or 1), np.float32), (1, *shape))
