"""What a dataset's folders mean to other trainers. kohya's `img/10_sks dog` holds pictures that are
seen ten times, for example."""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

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
    return [Problem(name, message, False) for name, file in files.items() if _is_config(file)]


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

_Folders = dict[PurePosixPath, tuple[int, str]]  # the repeats and the label of each


@dataclass(frozen=True)
class Role:
    repeats: int = 1
    label: str | None = None  # the caption of a picture that has none
    is_class: bool = False


@dataclass(frozen=True)
class Layout:
    roles: dict[str, Role]  # by path, without the files that are left out
    class_folder: str | None
    left_out: list[str]  # folders
    notes: list[str]  # what was understood, besides the roles
    problems: list[Problem]

    def leaves_out(self, path: str) -> bool:
        return any(PurePosixPath(path).is_relative_to(folder) for folder in self.left_out)


def read_layout(
    paths: Collection[str],
    kept: Collection[Path] = (),
    excluded: Collection[str] = (),
    trains_all: bool = False,
) -> Layout:
    """Returns the role of each of a folder's pictures and clips. What is `kept`, such as a folder
    that the config names, is never left out. With `trains_all`,
    folders of 0 repeats, pairs for editing and a doubtful `reg` are trained as the subject."""
    parents = {path: PurePosixPath(path).parent for path in paths}
    folders = sorted({each for own in set(parents.values()) for each in (own, *own.parents)})
    classes = _outermost([each for each in folders if _CLASS.fullmatch(each.name)])
    if all(any(own.is_relative_to(each) for each in classes) for own in set(parents.values())):
        classes = []  # they are all that there is
    numbered, ordinal = _numbered(folders, is_kohyas=bool(classes))
    homes = {own: _numbered_ancestor(own, numbered) for own in folders}
    reg = classes[0] if numbered and len(classes) == 1 else None
    in_class = {own for own in folders if reg and own.is_relative_to(reg)}
    subjects = numbered.keys() - in_class
    around = {each for subject in subjects for each in subject.parents}
    outputs = [
        each
        for each in folders
        if _OUTPUTS.fullmatch(each.name) and each.parent in around and each not in around
        if not any(folder.is_relative_to(each) for folder in kept)
    ]

    unrepeated = [
        each
        for each in folders
        if each.name.startswith("0_") or (each in numbered and not numbered[each][0])
        if not trains_all and not any(folder.is_relative_to(each) for folder in kept)
    ]

    roles, loose = {}, []
    for path, own in parents.items():
        if any(own.is_relative_to(each) for each in unrepeated):
            continue
        if home := homes[own]:
            roles[path] = Role(max(numbered[home][0], 1), numbered[home][1], own in in_class)
        elif not any(own.is_relative_to(each) for each in outputs):
            roles[path] = Role(is_class=own in in_class)
            if subjects and own not in in_class:
                loose.append(path)

    notes = [f"{each}: the numbers of its folders are taken for an order" for each in ordinal]
    notes += [f"{folder}: holds kohya's own output, and is left out" for folder in outputs]
    notes += [
        f"{each}: has 0 repeats, and is left out; rename it to train on it" for each in unrepeated
    ]
    if loose:
        others = f" and {len(loose) - 1:,} more" if len(loose) > 1 else ""
        notes.append(f"{loose[0]}{others}: outside the numbered folders")
    alike = [each for each in around if _MAYBE_CLASS.search(each.name)]
    alike = [each for each in alike if not all(own.is_relative_to(each) for own in subjects)]
    advice = "would be trained as the subject; give it as class_data, or else rename it"
    doubtful = _outermost(sorted({*classes, *alike} - in_class))
    # A folder that is called `reg` surely holds class pictures, and one such as `class_a` may not.
    certain = [each for each in classes if not any(f.is_relative_to(each) for f in kept)]
    problems = [Problem(str(each), advice, each in certain and not trains_all) for each in doubtful]
    trained = roles.keys() - set(excluded)
    paired = pair_problems(
        sorted(p for p in trained if not any(map(parents[p].is_relative_to, kept)))
    )
    problems += [replace(each, blocks_training=not trains_all) for each in paired]
    if unrepeated and not roles:
        problems.append(Problem(str(unrepeated[0]), "has 0 repeats, so nothing is left; rename it"))
    left_out = [str(each) for each in (*outputs, *unrepeated)]
    return Layout(roles, str(reg) if reg else None, left_out, notes, problems)


def describe(roles: Mapping[str, Role], notes: list[str]) -> list[str]:
    """Returns a line for each folder whose files have a role, and then the notes."""
    groups = Counter(
        (PurePosixPath(path).parent, role) for path, role in roles.items() if role != Role()
    )
    lines = [f"{folder}: {_in_words(role, count)}" for (folder, role), count in groups.items()]
    more = [f"and {len(lines) - _MOST_NOTES:,} more folders"] if len(lines) > _MOST_NOTES else []
    return lines[:_MOST_NOTES] + more + notes[:_MOST_NOTES]


def unused_beside(folder: Path, layout: Layout) -> list[str]:
    """Returns a note if the folder is kohya's `img`, and its class pictures lie beside it."""
    with suppress(OSError):
        if not layout.class_folder and any(role.label for role in layout.roles.values()):
            names = (each.name for each in sorted(folder.parent.iterdir()) if each != folder)
            unused = "is not used unless it is given as class_data"
            return [f"../{name}: {unused}" for name in names if _CLASS.fullmatch(name)]
    return []


def _outermost(folders: list[PurePosixPath]) -> list[PurePosixPath]:
    found = set(folders)
    return [each for each in folders if found.isdisjoint(each.parents)]


def _numbered_ancestor(folder: PurePosixPath, numbered: _Folders) -> PurePosixPath | None:
    return next((each for each in (folder, *folder.parents) if each in numbered), None)


def _numbered(folders: list[PurePosixPath], is_kohyas: bool) -> tuple[_Folders, list[str]]:
    """Returns kohya's folders, and the parents of those that are only kept in order by their
    numbers, as in `1_front`, `2_side`, `3_back`, or `0_cat`, `1_dog`, or `01_intro`."""
    siblings: dict[PurePosixPath, _Folders] = defaultdict(dict)
    for folder in folders:
        if found := _NUMBERED.fullmatch(folder.name):
            siblings[folder.parent][folder] = int(found[1]), found[2].strip()
    numbered: _Folders = {}
    ordinal = []
    for parent, own in siblings.items():
        numbers, labels = sorted(n for n, _ in own.values()), {label for _, label in own.values()}
        counts_up = numbers == list(range(numbers[0], numbers[0] + len(numbers)))
        is_order = counts_up and numbers[0] <= 1 and len(numbers) >= 2 + numbers[0]
        is_order |= any(re.match(r"0\d", folder.name) for folder in own)
        if is_order and not is_kohyas and len(labels) == len(own):
            ordinal.append(str(parent))
        else:
            numbered |= own
    return numbered, ordinal


def _in_words(role: Role, count: int) -> str:
    parts = [counted(count, "class picture" if role.is_class else "file")]
    if role.label or role.repeats > 1:
        parts.append(counted(role.repeats, "repeat"))
    if role.label:
        parts.append(f'"{role.label}" where there is no caption')
    return ", ".join(parts)
