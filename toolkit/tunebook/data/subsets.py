"""A dataset as kohya, ai-toolkit or mflux reads it: just its files, captions and repeats."""

import itertools
import math
import os
import posixpath
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from tunebook.data import images
from tunebook.data.captions import MAX_TABLE_BYTES, SIDECARS, Finder, clean
from tunebook.data.config import DatasetConfig, Subset
from tunebook.data.data_file import DataFile
from tunebook.data.folders import Problem, list_files, plain, portable
from tunebook.errors import counted
from tunebook.text import parse_json, read_text
from tunebook.values import MAX_CAPTION_BYTES, MAX_REPEATS

_PICTURES = (".png", ".jpg", ".jpeg", ".webp")
_KOHYA_PICTURES = tuple(case(s) for s in (*_PICTURES, ".bmp") for case in (str.lower, str.upper))
_CLIPS = (".mp4", ".avi", ".mov", ".webm", ".mkv", ".wmv", ".m4v", ".flv")
_WILDCARD = re.compile(r"(\{\{|\}\}|\{[^{}]+\})")
_MOST_VARIANTS = 256  # of a caption with wildcards; each is encoded


def subsets_in(config: DatasetConfig, folder: Path) -> list[Subset]:
    """Returns the subsets that lie in `data` or `class_data`, which is none without a `layout`."""
    if not config.layout:
        return []
    subsets = config.subsets or [Subset(numbered=config.layout == "kohya")]
    return [s for s in subsets if folder == (config.class_data if s.is_class else config.data)]


def list_subsets(
    config: DatasetConfig, folder: Path
) -> tuple[dict[str, DataFile], list[Problem], list[str]]:
    """Returns the files that the trainer of `layout` takes from `data` or `class_data`, by path,
    with their problems and notes on what it skips. A file in two subsets has their repeats."""
    files: dict[str, DataFile] = {}
    problems: list[Problem] = []
    notes: list[str] = []
    for given in subsets_in(config, folder):
        for subset in _numbered(folder, given, problems, notes) if given.numbered else [given]:
            for file in _subset_files(config, folder, subset, problems, notes):
                if earlier := files.get(file.path):
                    if (
                        replace(file, repeats=earlier.repeats) != earlier
                        or file.file != earlier.file
                    ):
                        cause = "is in two subsets that read it differently; keep one of them"
                        problems.append(Problem(file.path, cause))
                    file = replace(file, repeats=file.repeats + earlier.repeats)
                files[file.path] = file
    if not files and not any(problem.blocks_training for problem in problems):
        cause = f"holds nothing that {config.layout} trains on"
        problems.append(Problem(str(folder), "; ".join([cause, *notes[:3]])))
    return files, problems, notes


def balanced(repeats: list[int], subjects: int) -> list[int]:
    """Returns class pictures' repeats as kohya sets them, to match the `subjects` of an epoch.

    It takes them in order until it has enough, and gives the rest none. If they are too few, it
    adds one repeat to each in turn.
    """
    if (missing := subjects - sum(repeats)) > 0 and repeats:
        rounds, first = divmod(missing, len(repeats))
        return [times + rounds + int(at < first) for at, times in enumerate(repeats)]
    before = itertools.accumulate(repeats, initial=0)
    return [times if taken < subjects else 0 for times, taken in zip(repeats, before, strict=False)]


def _numbered(
    root: Path, subset: Subset, problems: list[Problem], notes: list[str]
) -> Iterator[Subset]:
    """Yields a subset for each subfolder such as `10_sks dog`."""
    try:
        names = sorted(os.listdir(root / subset.folder))
    except OSError as error:
        problems.append(Problem(subset.folder, f"cannot be read ({error.strerror})"))
        return
    for name in names:
        path = posixpath.normpath(posixpath.join(subset.folder, name))
        if not (root / path).is_dir():
            if name.endswith(_KOHYA_PICTURES) and not name.startswith("."):
                notes.append(f"{path}: is in no folder such as `10_sks dog`, and is left out")
            continue
        number, _, words = name.partition("_")
        repeats = int(number) if re.fullmatch(r" *\+?\d+ *", number) else 0
        if repeats > MAX_REPEATS:
            cause = f"has more than the limit of {MAX_REPEATS:,} repeats; rename it"
            problems.append(Problem(path, cause))
        elif repeats:
            from_name = {
                "folder": path,
                "repeats": repeats * subset.repeats,
                "prompt": portable(words),
            }
            yield subset.model_copy(update=from_name)
        elif not name.startswith("."):
            notes.append(f"{path}: has no repeats in its name, and is left out")


def _subset_files(
    config: DatasetConfig, root: Path, subset: Subset, problems: list[Problem], notes: list[str]
) -> Iterator[DataFile]:
    """Yields one subset's files, by their paths within `root`."""
    folder = root / subset.folder
    files, faults = list_files(
        folder,
        [other for other in (config.masks, *config.control_folders) if other != folder],
        recursive=config.layout == "ai-toolkit" or bool(subset.metadata_file),
        follow_links=config.layout != "ai-toolkit",
    )
    texts: Mapping[str, str | None]
    if subset.metadata_file:
        texts = _from_metadata(root / subset.metadata_file, folder, files, subset, faults)
    else:
        texts = _from_sidecars(config, files, subset, faults)
        others = [n for n in files if n not in texts and n.lower().endswith(tuple(images.SUFFIXES))]
        if others and not (config.layout == "mflux" and config.controls):
            left_out = f"{counted(len(others), 'picture')} that {config.layout} skips"
            notes.append(f"{subset.folder}: has {left_out}, such as {others[0]}")

    def within(name: str) -> str:
        return plain(posixpath.join(subset.folder, name))

    for name, text in texts.items():
        label = subset.prompt or None
        if text == "" and config.layout == "kohya":
            label = None  # a blank caption is trained as it is
        prompt = (config.class_prompt if subset.is_class else config.prompt) or label or ""
        try:
            caption = _as_trained(config, subset, text or prompt)
        except ValueError as error:
            faults.append(Problem(name, str(error)))
            continue
        yield DataFile(
            within(name),
            (caption or None) if text or caption != prompt else None,
            repeats=subset.repeats,
            label=label,
            is_class=subset.is_class,
            file=files[name],
        )
    problems += [replace(fault, path=within(fault.path)) for fault in faults]


def _from_sidecars(
    config: DatasetConfig, files: Mapping[str, Path], subset: Subset, problems: list[Problem]
) -> dict[str, str | None]:
    """Returns the files that the trainer takes, each with the text of its caption file or None."""
    if config.layout == "kohya":
        names = [name for name in files if name.endswith(_KOHYA_PICTURES)]
    else:
        suffixes = _PICTURES + _CLIPS if subset.clips else _PICTURES
        names = [name for name in files if name.lower().endswith(suffixes)]
        names = [name for name in names if name.split("/")[-2:-1] != ["_controls"]]
    stems = {name: posixpath.splitext(name)[0] for name in names}
    if config.layout == "mflux" and any(stem.endswith("_out") for stem in stems.values()):
        stems = _edited(stems, bool(config.controls), problems)

    texts, unread = dict[str, str | None](), []
    for name, stem in stems.items():
        sidecars = [stem + subset.caption_extension] if subset.caption_extension else []
        if sidecars and config.layout == "kohya" and stem.count("_") >= 4:
            # Its tool for cropping faces adds four numbers to a picture's name.
            sidecars.append(stem.rsplit("_", 4)[0] + subset.caption_extension)
        sidecar = next((sidecar for sidecar in sidecars if sidecar in files), None)
        texts[name] = _read(sidecar, files[sidecar], problems) if sidecar else None
        if not sidecar and config.layout == "mflux":
            problems.append(Problem(name, f"has no caption, which mflux needs; add {stem}.txt"))
        elif sidecars and not sidecar:
            unread += [stem + suffix for suffix in SIDECARS if stem + suffix in files]
    if unread:
        cause = (
            f"is not read, since `caption_extension` is {subset.caption_extension} in `subsets` "
            f"({counted(len(unread), 'such caption')} here)"
        )
        problems.append(Problem(unread[0], cause, blocks_training=False))
    if config.layout == "kohya" and not subset.wildcards:
        texts = {name: text and text.partition("\n")[0] for name, text in texts.items()}
    return {name: text and _without_blank_lines(text, subset) for name, text in texts.items()}


def _without_blank_lines(text: str, subset: Subset) -> str:
    if subset.wildcards:
        return "\n".join(line.strip() for line in text.split("\n") if line.strip())
    return clean(text)


def _read(name: str, file: Path, problems: list[Problem]) -> str | None:
    try:
        return read_text(
            file, MAX_CAPTION_BYTES, lambda doubt: problems.append(Problem(name, doubt, False))
        )
    except ValueError as error:
        problems.append(Problem(name, str(error)))
        return None


def _edited(stems: dict[str, str], has_controls: bool, problems: list[Problem]) -> dict[str, str]:
    """Returns mflux's `NAME_out` pictures, each with the stem of its caption, `NAME_in`."""
    results = {n: s.removesuffix("out") + "in" for n, s in stems.items() if s.endswith("_out")}
    inputs = set(results.values())
    if not has_controls:
        cause = "is the result of an edit; give the folder of its input, NAME_in, as `controls`"
        problems.append(Problem(min(results), cause))
    problems += [
        Problem(name, "is not one of a pair, NAME_in and NAME_out, as the others are; move it away")
        for name, stem in stems.items()
        if name not in results and stem not in inputs and not stem.startswith("preview")
    ]
    return results


def _from_metadata(
    file: Path, folder: Path, files: Mapping[str, Path], subset: Subset, problems: list[Problem]
) -> dict[str, str]:
    """Returns the pictures that kohya's metadata file names, each with its caption and tags."""
    try:
        text = read_text(
            file,
            MAX_TABLE_BYTES,
            lambda doubt: problems.append(Problem(str(file), doubt, False)),
        )
        if file.suffix == ".jsonl":
            lines = [parse_json(line) for line in text.split("\n") if line.strip()]
            rows = {row["image_path"]: row for row in lines}
        else:
            rows = parse_json(text)
        given = {
            plain(key): (clean(row.get("caption") or ""), clean(row.get("tags") or ""))
            for key, row in rows.items()
        }
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        form = 'should be as kohya writes it: {"01.png": {"caption": "a dog"}}'
        problems.append(Problem(str(file), str(error) if isinstance(error, ValueError) else form))
        return {}
    find = Finder([name for name in files if name.lower().endswith(tuple(images.SUFFIXES))])
    texts = {}
    for key, (caption, tags) in given.items():
        name = portable(os.path.relpath(os.path.realpath(key), folder.resolve()))
        if not (pictures := find(name if os.path.isabs(key) else key)):
            problems.append(Problem(str(file), f"names {key!r:.200}, which is not in {folder}"))
        elif len(caption + tags) > MAX_CAPTION_BYTES:
            problems.append(Problem(str(file), f"has too long a caption for {key!r:.200}"))
        elif subset.wildcards:
            lines = _without_blank_lines(caption, subset).split("\n")
            tags = tags.replace("\n", ",")
            texts[pictures[0]] = "\n".join(",".join(filter(None, (line, tags))) for line in lines)
        else:
            texts[pictures[0]] = ",".join(filter(None, (caption, tags)))
    return texts


def _as_trained(config: DatasetConfig, subset: Subset, text: str) -> str:
    """Returns a caption with all that its trainer does to it each time, a variant to a line."""
    text = " ".join(filter(None, (subset.caption_prefix, text, subset.caption_suffix)))
    if subset.wildcards:
        text = "\n".join(_variants(text))
    elif config.layout == "kohya":
        text = text.partition("\n")[0]
    for separator in subset.tag_separators:
        text = text.replace(separator, ",")
    if config.layout == "ai-toolkit":
        shared = config.trigger or ""
        for word in (shared if subset.trigger is None else subset.trigger, shared):
            text = text.replace("[name]", word).replace("[trigger]", word)
            if word not in text and not subset.is_class:
                text = f"{word} {text}"
    return text.strip()


def _variants(text: str) -> Iterator[str]:
    """Yields each line with each choice for its `{a|b}`. `{{` and `}}` stand for braces."""
    lines = [[_choices(part) for part in _WILDCARD.split(line)] for line in text.split("\n")]
    counts = [math.prod(map(len, line)) for line in lines]
    if sum(counts) > _MOST_VARIANTS:
        raise ValueError(f"has more than {_MOST_VARIANTS} versions of its caption; use fewer {{|}}")
    # A line is as likely as any other, however many versions it has.
    per_line = math.lcm(*counts) if math.lcm(*counts) <= _MOST_VARIANTS else max(counts)
    for line in lines:
        yield from map(
            "".join, itertools.islice(itertools.cycle(itertools.product(*line)), per_line)
        )


def _choices(part: str) -> list[str]:
    if part in ("{{", "}}"):
        return [part[0]]
    return part[1:-1].split("|") if _WILDCARD.fullmatch(part) else [part]
