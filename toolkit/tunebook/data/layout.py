"""What a dataset's folders mean to other trainers. kohya's `img/10_sks dog` holds pictures that are
seen ten times, for example."""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePath, PurePosixPath
from typing import NamedTuple

from tunebook.data.data_file import DataFile
from tunebook.data.folders import Problem
from tunebook.errors import counted
from tunebook.text import read_text

# The words for one of a pair: an edit's input or result, a control picture, a mask.
_PARTNER = re.compile(
    r"(?<![a-z])(?:in|inputs?|before|start|source|src|ref|reference|control(?:s|net)?|ctrl|cond"
    r"|condition(?:ing)?|masks?|masklabel|condlabel|orig(?:inals?)?|depth|canny|(?:open)?pose|lq"
    r"|out|outputs?|after|end|targets?|tgt|results?|edit(?:ed)?|gt)(?![a-z])"
    r"(?:_?\d(?=/))?"
)
_NEUTRAL = re.compile(r"(?<![a-z])(?:images?|imgs?|train)(?![a-z])")
# A letter tells partners apart too, but also takes of one scene. It counts if all are in pairs.
_LETTER = re.compile(r"(?<=[\d_-])[abrt]$|(?:^|(?<=/)|(?<=train))[ab](?=/)")
_DATASET_TABLE = re.compile(r"^\s*\[\[(datasets|directory|subsets)\b", re.MULTILINE)


def pair_problems(pictures: Collection[str]) -> list[Problem]:
    """Returns a problem if pictures come in pairs, as `01_in.png` and `01_out.png` do, or
    `control/01.png` and `01.png`."""
    found = _groups(pictures, _PARTNER)
    if not found:
        found = [group for group in _groups(pictures, _LETTER) if len(group) == 2]
        if len(found) < 3 or 2 * len(found) < len(pictures):
            return []
    first, second, *_ = found[0]
    message = (
        f"goes with {second}, and the folder has {counted(len(found), 'such pair')}. For an "
        "editing model, put the inputs in a folder under their results' names, and give it as "
        "`controls`; give a folder of masks as `masks`. If they are unrelated, rename one of each"
    )
    return [Problem(first, message)]


def _groups(pictures: Collection[str], side: re.Pattern[str]) -> list[list[str]]:
    """Returns the groups of files whose names differ only by what `side` matches."""
    alike: dict[str, dict[tuple[str, ...], str]] = defaultdict(dict)
    for path in pictures:
        name = posixpath.splitext(path)[0].lower()
        name = re.sub(r"(control[^/]*/[^/]+)_\d$", r"\1", name)  # one of several for a picture
        rest = " ".join(re.findall(r"[^\W_]+", _NEUTRAL.sub("", side.sub("", name))))
        alike[rest][tuple(side.findall(name))] = path
    return [sorted(group.values()) for group in alike.values() if len(group) > 1]


def dataset_configs(files: Mapping[str, Path]) -> list[Problem]:
    """Returns a problem for each dataset config of kohya, musubi-tuner or diffusion-pipe."""
    message = (
        "is another trainer's dataset config, and is not read. Set repeats, resolution, prompt "
        "and class_data in the run's own config, which `tunebook import` writes from kohya's"
    )
    return [
        Problem(name, message, False, is_left_out=True)
        for name, file in files.items()
        if _is_config(file)
    ]


def _is_config(file: Path) -> bool:
    if file.suffix.lower() != ".toml":
        return False
    with suppress(ValueError):
        if _DATASET_TABLE.search(read_text(file, 1 << 20)):
            return True
    return "dataset" in file.stem.lower()


# A year is no count of repeats, a date has no letter after its first number, and the last two are
# cameras' own folders.
_NUMBERED = re.compile(r"(?!(?:19|20)\d\d_)(\d{1,4})_(?!(?:PANA|FUJI)$)(.*[^\W\d_].*)")
_CLASS = re.compile(r"(regs?|regulari[sz]ation|class(?=.))([_ -]?(images|imgs?|data))?", re.I)
_MAYBE_CLASS = re.compile(r"(?<![a-z])(regs?|regulari[sz]ation|class)(?![a-z])", re.I)
_OUTPUTS = re.compile(r"model|logs?|output", re.I)  # which kohya writes beside `img`, with samples
_MOST_NOTES = 20

_Numbered = dict[PurePosixPath, tuple[int, str]]  # the repeats and the label of each folder


class _Role(NamedTuple):
    repeats: int = 1
    label: str | None = None  # the caption of a picture that has none
    is_class: bool = False


_PLAIN = _Role()


@dataclass(frozen=True)
class Layout:
    """What the names of a dataset's folders say. The default says nothing of any file."""

    roles: Mapping[str, _Role | None] = field(default_factory=dict)  # None leaves a file out
    class_folder: str | None = None
    left_out: Sequence[str] = ()  # the paths in which problems do not matter
    notes: Sequence[str] = ()  # what was understood, besides the roles
    problems: Sequence[Problem] = ()

    def apply(self, file: DataFile) -> DataFile | None:
        """Returns a file with the role that its folder gives it, or None if it is left out."""
        role = self.roles.get(file.path, _PLAIN)
        if role is None:
            return None
        return file if role == _PLAIN else replace(file, **role._asdict())

    def leaves_out(self, path: str) -> bool:
        return _is_within(PurePosixPath(path), self.left_out)


def read_layout(
    paths: Collection[str], kept: Collection[Path], excluded: Collection[str], trains_all: bool
) -> Layout:
    """Returns the role of each of a folder's pictures and clips.

    What is `kept`, such as a folder that the config names, is never left out. With `trains_all`,
    folders of 0 repeats, pairs for editing and a doubtful `reg` are trained as the subject.
    """
    # pathlib is slow, so its work is done once for all the files of a folder.
    parents = {path: posixpath.dirname(path) for path in paths}
    folders = {parent: PurePosixPath(parent) for parent in set(parents.values())}
    tree = _Tree(folders.values(), kept, trains_all)
    folder_roles = {parent: tree.role(folder) for parent, folder in folders.items()}
    roles = {path: folder_roles[parent] for path, parent in parents.items()}

    notes = tree.notes()
    if tree.subjects and (loose := [path for path, role in roles.items() if role == _PLAIN]):
        others = f" and {len(loose) - 1:,} more" if len(loose) > 1 else ""
        notes.append(f"{loose[0]}{others}: outside the numbered folders")

    problems = tree.doubtful_folders()
    named = {parent for parent, folder in folders.items() if _is_within(folder, kept)}
    trained = {path for path, role in roles.items() if role and parents[path] not in named}
    pairs = pair_problems(sorted(trained.difference(excluded)))
    problems += [replace(problem, blocks_training=not trains_all) for problem in pairs]
    if tree.unrepeated and not any(roles.values()):
        cause = "has 0 repeats, so nothing is left; rename it"
        problems.append(Problem(str(tree.unrepeated[0]), cause))
    left_out = [str(folder) for folder in (*tree.outputs, *tree.unrepeated)]
    return Layout(roles, str(tree.reg) if tree.reg else None, left_out, notes, problems)


class _Tree:
    """A dataset's folders, sorted by what their names mean. `parents` are those that hold files."""

    def __init__(
        self, parents: Collection[PurePosixPath], kept: Collection[Path], trains_all: bool
    ) -> None:
        self._kept, self._trains_all = kept, trains_all
        folders = sorted({folder for parent in parents for folder in (parent, *parent.parents)})
        self._classes = _outermost([folder for folder in folders if _CLASS.fullmatch(folder.name)])
        if all(_is_within(parent, self._classes) for parent in parents):
            self._classes = []  # they are all that there is
        self._numbered, self._ordinal = _numbered(folders, is_kohyas=bool(self._classes))
        self.reg = self._classes[0] if self._numbered and len(self._classes) == 1 else None
        self._in_reg = {f for f in folders if self.reg and f.is_relative_to(self.reg)}
        self.subjects = self._numbered.keys() - self._in_reg
        self._above = {folder for subject in self.subjects for folder in subject.parents}
        self.outputs = [f for f in folders if self._is_output(f) and not self._is_kept(f)]
        self.unrepeated = [f for f in folders if self._has_no_repeats(f) and not self._is_kept(f)]

    def role(self, folder: PurePosixPath) -> _Role | None:
        """Returns the role of a folder's files, or None if they are left out."""
        if _is_within(folder, self.unrepeated):
            return None
        for ancestor in (folder, *folder.parents):
            if ancestor in self._numbered:
                repeats, label = self._numbered[ancestor]
                return _Role(max(repeats, 1), label, folder in self._in_reg)
        return None if _is_within(folder, self.outputs) else _Role(is_class=folder in self._in_reg)

    def notes(self) -> list[str]:
        groups = (
            (self._ordinal, "the numbers of its folders are taken for an order"),
            (self.outputs, "holds kohya's own output, and is left out"),
            (self.unrepeated, "has 0 repeats, and is left out; rename it to train on it"),
        )
        return [f"{folder}: {note}" for folders, note in groups for folder in folders]

    def doubtful_folders(self) -> list[Problem]:
        """Returns a problem for each folder that seems to hold class pictures, and is not read so.
        One that is called `reg` surely does, and one such as `class_a` may not."""
        alike = [
            folder
            for folder in self._above
            if _MAYBE_CLASS.search(folder.name)
            if not all(subject.is_relative_to(folder) for subject in self.subjects)
        ]
        certain = [folder for folder in self._classes if not self._is_kept(folder)]
        advice = "would be trained as the subject; give it as class_data, or else rename it"
        return [
            Problem(str(folder), advice, folder in certain and not self._trains_all)
            for folder in _outermost(sorted({*self._classes, *alike} - self._in_reg))
        ]

    def _is_kept(self, folder: PurePosixPath) -> bool:
        return any(kept.is_relative_to(folder) for kept in self._kept)

    def _is_output(self, folder: PurePosixPath) -> bool:
        is_beside_subjects = folder.parent in self._above and folder not in self._above
        return is_beside_subjects and bool(_OUTPUTS.fullmatch(folder.name))

    def _has_no_repeats(self, folder: PurePosixPath) -> bool:
        is_zero = folder in self._numbered and not self._numbered[folder][0]
        return (is_zero or folder.name.startswith("0_")) and not self._trains_all


def describe(files: Iterable[DataFile], notes: Sequence[str]) -> list[str]:
    """Returns a line for each folder whose files have a role, and then the notes."""
    groups = Counter(
        (posixpath.dirname(file.path) or ".", _Role(file.repeats, file.label, file.is_class))
        for file in files
    )
    lines = [
        f"{folder}: {_in_words(role, count)}"
        for (folder, role), count in groups.items()
        if role != _PLAIN
    ]
    more = [f"and {len(lines) - _MOST_NOTES:,} more folders"] if len(lines) > _MOST_NOTES else []
    return [*lines[:_MOST_NOTES], *more, *notes[:_MOST_NOTES]]


def unused_beside(folder: Path, layout: Layout) -> list[str]:
    """Returns a note if the folder is kohya's `img`, and its class pictures lie beside it."""
    with suppress(OSError):
        if not layout.class_folder and any(role and role.label for role in layout.roles.values()):
            names = (other.name for other in sorted(folder.parent.iterdir()) if other != folder)
            unused = "is not used unless it is given as class_data"
            return [f"../{name}: {unused}" for name in names if _CLASS.fullmatch(name)]
    return []


def _is_within(path: PurePosixPath, folders: Iterable[PurePath | str]) -> bool:
    return any(path.is_relative_to(folder) for folder in folders)


def _outermost(folders: list[PurePosixPath]) -> list[PurePosixPath]:
    found = set(folders)
    return [folder for folder in folders if found.isdisjoint(folder.parents)]


def _numbered(
    folders: list[PurePosixPath], is_kohyas: bool
) -> tuple[_Numbered, list[PurePosixPath]]:
    """Returns kohya's folders, and the parents of those that are only kept in order by their
    numbers, as in `1_front`, `2_side`, `3_back`, or `0_cat`, `1_dog`, or `01_intro`."""
    by_parent: dict[PurePosixPath, _Numbered] = defaultdict(dict)
    for folder in folders:
        if found := _NUMBERED.fullmatch(folder.name):
            by_parent[folder.parent][folder] = int(found[1]), found[2].strip()
    numbered: _Numbered = {}
    ordinal = []
    for parent, siblings in by_parent.items():
        numbers = sorted(number for number, _ in siblings.values())
        labels = {label for _, label in siblings.values()}
        counts_up = numbers == list(range(numbers[0], numbers[0] + len(numbers)))
        is_order = counts_up and numbers[0] <= 1 and len(numbers) >= 2 + numbers[0]
        is_order |= any(re.match(r"0\d", folder.name) for folder in siblings)
        if is_order and not is_kohyas and len(labels) == len(siblings):
            ordinal.append(parent)
        else:
            numbered |= siblings
    return numbered, ordinal


def _in_words(role: _Role, count: int) -> str:
    parts = [counted(count, "class picture" if role.is_class else "file")]
    if role.label or role.repeats > 1:
        parts.append(counted(role.repeats, "repeat"))
    if role.label:
        parts.append(f'"{role.label}" where there is no caption')
    return ", ".join(parts)
