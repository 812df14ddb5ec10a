"""A run's examples: the files that its config takes from its folders, with their masks and
controls."""

import os
import posixpath
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice, permutations
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np

from tunebook.data import clips, images
from tunebook.data.buckets import mismatch
from tunebook.data.captions import Finder
from tunebook.data.config import DatasetConfig
from tunebook.data.data_file import ControlFile, DataFile, Size
from tunebook.data.folders import (
    HELD_OUT,
    Problem,
    list_files,
    listed_problems,
    plain,
    refuse_blocking,
    within_folder,
)
from tunebook.data.images import read_bytes
from tunebook.data.layout import Layout, describe, unused_beside
from tunebook.data.record import ConfigT, FolderRecord, Rules
from tunebook.data.scan import PICTURES, Dataset, Medium, decode, scan, scan_listed, scan_subsets
from tunebook.data.subsets import balanced, list_subsets, subsets_in
from tunebook.errors import TunebookError, suggest, warn
from tunebook.runs.paths import as_tuple, config_paths, one_or_tuple
from tunebook.training.config import revise
from tunebook.training.streams import Floats
from tunebook.training.task import Pixels

_TODAYS_RULES = Rules()
PARTNERS = {"masks": "mask", "controls": "control"}  # a config key: what one of its files is called
_MOST_MISMATCH = {"mask": 0.02, "control": 0.05}  # of aspect ratios. Editors round their sizes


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
    homes = (_scan_root(config, folder) for folder in (None, config.held_out, config.class_data))
    return list(dict.fromkeys(homes))


class Survey(NamedTuple):
    """What a config takes from all of its folders."""

    examples: list[DataFile]
    notes: list[str]  # what was understood of the folders, as the config then leaves it
    excluded: list[str]


def file_names(config: DatasetConfig) -> list[str]:
    """Returns the lower-case names of all the files that a config may train on."""
    names = list(config.examples or ())
    for folder in _folders(config):
        if subsets_in(config, folder):
            names += list_subsets(config, folder)[0]
        else:
            names += list_files(folder)[0]
    return [name.lower() for name in names]


def survey(config: DatasetConfig, media: Sequence[Medium], rules: Rules = _TODAYS_RULES) -> Survey:
    """Reads the examples on disk now. Raises with every problem at once if one blocks training."""
    _refuse_misplaced_folders(config)
    examples: list[DataFile] = []
    problems: list[Problem] = []
    notes: list[str] = []
    excluded: list[str] = []
    for folder in _folders(config):
        dataset = decode(_scan(config, folder, media, rules))
        files, folder_problems = _folder_examples(config, dataset)
        examples += files
        problems += folder_problems
        notes += _folder_notes(config, dataset)
        excluded += dataset.excluded
    if config.controls and PICTURES in media and examples:
        blocked = [os.path.relpath(p.path, config.data) for p in problems if p.blocks_training]
        examples, control_problems = _with_controls(config, examples, excluded + blocked)
        problems += control_problems
    refuse_blocking(problems)
    _refuse_empty_folders(config, media, examples, excluded, problems)

    if not config.held_out:
        examples = with_marked_held_out(media[0].hold_out(config, examples))
    if config.layout == "kohya" and _has_class_subsets(config):
        examples = _as_many_as_subjects(examples, notes)
    _refuse_nothing_trained(config, examples, media[0].noun)
    leaks = _held_out_copies(config, examples, media[0].noun, rules)
    refuse_blocking(leaks)
    if problems or leaks:
        warn(listed_problems("training goes on despite these problems:", problems + leaks))
    # With a `layout`, two folders may give one file, and it is counted once.
    trained = {file.path: file for file in _as_trained(config, examples)}
    return Survey(examples, describe(trained.values(), notes), excluded)


def _scan(config: DatasetConfig, folder: Path, media: Sequence[Medium], rules: Rules) -> Dataset:
    """Scans one of a config's folders in the way that the config and the run's rules say."""
    if subsets_in(config, folder):
        return scan_subsets(folder, media, config)
    if config.examples and folder == config.data:
        dataset = scan_listed(folder, media, config.examples)
    else:
        dataset = scan(folder, media, without=(config.masks, *config.control_folders))
    if rules.reads_folder_names and PICTURES in media and not dataset.fixed_layout:
        named = filter(None, (config.held_out, config.class_data))
        kept = [path.relative_to(folder) for path in named if path.is_relative_to(folder)]
        return replace(dataset, kept_folders=kept, trains_every_folder=rules.trains_every_folder)
    unread = [] if rules.reads_mpo else [p for p in dataset.files if p.lower().endswith(".mpo")]
    return replace(dataset, fixed_layout=Layout(dict.fromkeys(unread), left_out=unread))


def _folder_examples(
    config: DatasetConfig, dataset: Dataset
) -> tuple[list[DataFile], list[Problem]]:
    """Returns the examples that a config takes from one folder, and that folder's problems."""
    folder, layout = dataset.folder, dataset.layout
    named = config.class_data, config.held_out  # which the user has said the meaning of
    of_layout = [problem for problem in layout.problems if folder / problem.path not in named]
    masks, mask_problems = _masks(config, dataset)
    problems = within_folder(folder, dataset.trainable_problems + of_layout) + mask_problems

    examples, is_class_folder_replaced = [], False
    has_class_subsets = _has_class_subsets(config)  # whose folder may hold the subject's too
    is_held_out_elsewhere = _scan_root(config, config.held_out) != folder
    for file in dataset.trainable:
        in_held_out = _lies_in(file.file, config.held_out)
        in_class_data = (
            file.is_class if has_class_subsets else _lies_in(file.file, config.class_data)
        )
        is_class = (in_class_data or file.is_class) and not in_held_out
        if is_class and config.class_data and not in_class_data:
            is_class_folder_replaced = True
        elif file.held_out and not in_held_out and (is_class or is_held_out_elsewhere):
            cause = "it is a class picture" if is_class else "held_out names another folder"
            unused = f"is marked as held out, but {cause}; it is neither trained nor measured"
            problems.append(Problem(str(folder / file.path), unused, False))
        else:
            held_out, mask = in_held_out or file.held_out, masks.get(file.path)
            examples.append(replace(file, held_out=held_out, mask=mask, is_class=is_class))
    if is_class_folder_replaced:
        unused = "is left out, since class_data takes its place"
        problems.append(Problem(str(folder / str(layout.class_folder)), unused, False))
    return [example for example in examples if source(config, example) == folder], problems


def _folder_notes(config: DatasetConfig, dataset: Dataset) -> list[str]:
    notes = list(dataset.layout.notes)
    if not config.class_data and not config.layout:
        notes += unused_beside(dataset.folder, dataset.layout)
    return notes + dataset.describe_marks()


def _refuse_empty_folders(
    config: DatasetConfig,
    media: Sequence[Medium],
    examples: Sequence[DataFile],
    excluded: Sequence[str],
    problems: Sequence[Problem],
) -> None:
    noun = media[0].noun
    if excluded and not examples:
        raise TunebookError(f"{config.data}: every {noun} is excluded; none is left to train on")
    if not examples and PICTURES not in media:
        raise TunebookError(listed_problems(f"{config.data}: has nothing to train on", problems))
    if config.held_out and not any(example.held_out for example in examples):
        raise TunebookError(f"{config.held_out}: held_out should be a folder with {noun}s in it")
    if config.class_data and not any(example.is_class for example in examples):
        raise TunebookError(
            f"{config.class_data}: class_data should be a folder with {noun}s in it"
        )


def _refuse_nothing_trained(config: DatasetConfig, examples: Sequence[DataFile], noun: str) -> None:
    if all(example.held_out or example.is_class for example in examples):
        aside = "held out or a class picture" if any(e.is_class for e in examples) else "held out"
        raise TunebookError(f"{config.data}: every {noun} is {aside}; none is left to train on")


def _held_out_copies(
    config: DatasetConfig, examples: Sequence[DataFile], noun: str, rules: Rules
) -> list[Problem]:
    """Returns a problem for each held-out file that is also trained on, which would make memorising
    look like learning. A near-duplicate only warns, since it may be another picture."""
    trained = [example for example in examples if not example.held_out]
    paths = {example.content or example.digest: example.path for example in trained}
    digests = {example.digest for example in trained}
    return [
        Problem(
            str(source(config, example) / example.path),
            f"is held out, but {paths[content]} is the same {noun} and is trained on; remove "
            "or exclude one of them",
            blocks_training=rules.refuses_held_out_copies and example.digest in digests,
        )
        for example in examples
        if example.held_out and (content := example.content or example.digest) in paths
    ]


def _has_class_subsets(config: DatasetConfig) -> bool:
    return any(subset.is_class for subset in config.subsets or ())


def _as_many_as_subjects(examples: list[DataFile], notes: list[str]) -> list[DataFile]:
    """Returns the examples with only the class pictures that kohya takes, at its repeats."""
    others = [example for example in examples if not example.is_class]
    classes = [example for example in examples if example.is_class]
    subjects = sum(example.repeats for example in others if not example.held_out)
    repeats = balanced([example.repeats for example in classes], subjects)
    if unused := repeats.count(0):
        notes.append(f"the last {unused:,} of the class pictures are left out, as kohya has enough")
    return others + [replace(e, repeats=n) for e, n in zip(classes, repeats, strict=True) if n]


def with_marked_held_out(examples: Sequence[DataFile]) -> list[DataFile]:
    """Holds out each file that is marked so, whichever side a share has put it on."""
    return [replace(file, held_out=True) if file.mark == HELD_OUT else file for file in examples]


def _as_trained(config: DatasetConfig, examples: Sequence[DataFile]) -> Iterator[DataFile]:
    """Yields each training file that has a folder's label or is a class picture, by its path from
    `data`, and with the role that the config's `repeats` and prompts leave it."""
    wanted = _wanted_repeats(config)
    for file in examples:
        if not file.held_out and (file.label or file.is_class):
            prompt = config.class_prompt if file.is_class else config.prompt
            yield DataFile(
                os.path.relpath(source(config, file) / file.path, config.data),
                repeats=_times(file, wanted),
                label=None if prompt else file.label,
                is_class=file.is_class,
            )


def _refuse_misplaced_folders(config: DatasetConfig) -> None:
    names = {"masks": "masks", "controls": "controls", "class_data": "class pictures"}
    if _has_class_subsets(config):
        del names["class_data"]
    folders = config_paths(config, names)
    if config.layout == "mflux" and config.control_folders[:1] == (config.data,):
        folders.remove(("controls", config.data))
    for key, folder in folders:
        if config.data.is_relative_to(folder):
            raise TunebookError(
                f"{folder}: holds the data too; give {names[key]} a folder of their own"
            )
    for inner, outer in permutations(config.control_folders, 2):
        if inner.is_relative_to(outer):
            cause = "is in `controls` twice" if inner == outer else f"lies within {outer}"
            raise TunebookError(f"{inner}: {cause}; give each control a folder of its own")
    if _has_class_subsets(config) and not config.class_data:
        raise TunebookError("subsets: one has is_class, so give its folder as class_data")


def _lies_in(file: Path, folder: Path | None) -> bool:
    """Returns whether a file is in a folder, if only through a link that leads into it."""
    if folder is None:
        return False
    return file.is_relative_to(folder) or file.parent.resolve().is_relative_to(folder)


def repeated(record: FolderRecord, indices: Sequence[int]) -> list[int]:
    """Returns how often each example is in an epoch. In `repeats`, a file's own entry counts
    before its folder's. Without either, the folder's name decides."""
    wanted = _wanted_repeats(record.user_config.dataset)
    # With the examples that the run once had, so that one of them may be taken away.
    # A file that held_out_share chose may be named too, since its user could not know of that.
    named = (
        example
        for example in record.examples
        if not (example.held_out and record.user_config.held_out)
    )
    excluded = map(DataFile, record.excluded)
    valid = {name for example in (*named, *excluded) for name in _names(example)}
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
        for slot, path in enumerate(as_tuple(former)):
            paths = as_tuple(getattr(config, key))
            other = revise(config, {key: one_or_tuple([*paths[:slot], path, *paths[slot + 1 :]])})
            was_there = _has_run_files(other.dataset, record, key, slot)
            if was_there and not _has_run_files(config.dataset, record, key, slot):
                config = other
    return config


def partner_digest(example: DataFile, key: str, slot: int = 0) -> str | None:
    """Returns the SHA-256 of an example's file in "masks", or in that folder of "controls"."""
    digests = [example.mask] if key == "masks" else example.control_digests
    return digests[slot] if slot < len(digests) else None


def _has_run_files(config: DatasetConfig, record: FolderRecord, key: str, slot: int) -> bool:
    """Returns whether the run's files are in a key's folder. `slot` says which, of several."""
    active = record.in_use + record.class_in_use
    if noun := PARTNERS.get(key):
        digests = {e.path: digest for e in active if (digest := partner_digest(e, key, slot))}
        with suppress(ValueError):
            files = find_partners(as_tuple(getattr(config, key))[slot], list(digests), noun)[0]
            return any(read_bytes(file)[1] == digests[path] for path, file in files.items())
        return False
    sides = key == "held_out", key == "class_data"
    for example in islice((e for e in active if (e.held_out, e.is_class) == sides), 10):
        file = source(config, example) / example.path
        with suppress(ValueError):
            if clips.digest(file) == example.digest:
                return file.is_relative_to(getattr(config, key) or "")
    return False


def find_partners(
    folder: Path, pictures: Sequence[str], noun: str
) -> tuple[dict[str, Path], list[Problem]]:
    """Returns each picture's partner, and any problems. A partner is a mask, which says where the
    loss counts, or a control, which an editing model starts from. It has the picture's path within
    `folder`, with any suffix."""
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
    folder: Path,
    items: Sequence[DataFile],
    excluded: Sequence[str],
    noun: str,
    is_aligned: bool = True,
) -> tuple[dict[str, str], dict[str, Size], list[Problem]]:
    """Returns the SHA-256 and the size of each picture's partner, and any problems with them. One
    that `is_aligned` is cropped with its picture, and so must have its shape."""
    files, problems = find_partners(folder, [*(item.path for item in items), *excluded], noun)
    digests, sizes = {}, {}
    for item in items:
        if item.path not in files:
            continue
        try:
            if files[item.path] == item.file:
                raise ValueError(f"has no {noun} but itself; add one named NAME_in for NAME_out")
            raw, digests[item.path] = images.read_bytes(files[item.path])
            with images.strict():
                image, (width, height) = images.decode(raw, mask=noun == "mask")
            sizes[item.path] = width, height
            is_alike = mismatch((item.width, item.height), (width, height)) <= _MOST_MISMATCH[noun]
            if is_aligned and not is_alike:
                raise ValueError(
                    f"is {width} × {height} and its picture is {item.width} × {item.height}; "
                    "they should have the same shape"
                )
            if noun == "mask" and not image.getbbox():
                raise ValueError("is all black, so its picture would teach nothing")
        except ValueError as error:
            problems.append(Problem(str(files[item.path]), str(error)))
    return digests, sizes, problems


def _masks(config: DatasetConfig, dataset: Dataset) -> tuple[dict[str, str], list[Problem]]:
    """Returns the SHA-256 of the mask of each picture that has one, and any problems with them."""
    if not config.masks or dataset.folder != config.data or PICTURES not in dataset.media:
        return {}, []
    pictures = list(dataset.included.values())
    digests, _, problems = _check_partners(config.masks, pictures, dataset.excluded, "mask")
    return digests, _partner_problems(config, config.masks, problems)


def _with_controls(
    config: DatasetConfig, examples: Sequence[DataFile], unused: Sequence[str]
) -> tuple[list[DataFile], list[Problem]]:
    """Returns the examples with their controls. Each needs one of its own in every folder, and so
    does one that is held out."""
    if config.class_prompt or any(example.is_class for example in examples):
        raise TunebookError("class pictures have no controls; train on pairs without them")
    found, problems = [], []
    for slot, folder in enumerate(config.control_folders):
        files, folder_problems = _controls_in(folder, examples, unused, is_first=slot == 0)
        found.append(files)
        problems += _partner_problems(config, folder, folder_problems)

    def paired(example: DataFile) -> DataFile:
        if not all(example.path in files for files in found):  # which is among the problems
            return example
        controls = tuple(files[example.path] for files in found)
        return replace(example, control=controls if len(controls) > 1 else controls[0].digest)

    return list(map(paired, examples)), problems


def _controls_in(
    folder: Path, examples: Sequence[DataFile], unused: Sequence[str], is_first: bool
) -> tuple[dict[str, ControlFile], list[Problem]]:
    """Returns each example's control in one folder, and any problems with them."""
    digests, sizes, problems = _check_partners(folder, examples, unused, "control", is_first)
    counts = Counter(example.path for example in examples)
    for name, count in counts.items() if digests else ():
        if name not in digests:
            cause = f"has no control for {name}; add one of that name, or exclude the picture"
            problems.append(Problem(str(folder), cause))
        elif count > 1:
            cause = f"has one control for two pictures called {name}; rename one pair"
            problems.append(Problem(str(folder), cause))
    return {path: ControlFile(digests[path], size) for path, size in sizes.items()}, problems


def _partner_problems(
    config: DatasetConfig, folder: Path, problems: Sequence[Problem]
) -> list[Problem]:
    """Returns the problems to report. Where `examples` lists the pictures, the masks and controls
    of the others are no strays."""
    return within_folder(folder, [p for p in problems if p.blocks_training or not config.examples])


def loss_weights(mask: Pixels, shape: tuple[int, ...]) -> Floats:
    """Returns weights of (1, *shape) with mean 1, so masked and unmasked losses are comparable."""
    height, width = shape[-2:]
    blocks = mask[..., 0].reshape(height, len(mask) // height, width, -1).mean(axis=(1, 3))
    return np.broadcast_to(np.asarray(blocks / (blocks.mean() or 1), np.float32), (1, *shape))
