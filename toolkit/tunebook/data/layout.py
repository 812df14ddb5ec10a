"""What a dataset's folder names mean. kohya's `img/10_sks dog` holds pictures that are seen ten
times and show `sks dog`, and its `reg` holds class pictures. Only names are read here."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import PurePosixPath

from tunebook.core.errors import counted
from tunebook.data.folders import Problem

# A year or a leading zero is no count of repeats, and a date has no letter after its first number.
_NUMBERED = re.compile(r"(0|[1-9]\d{0,2})_(.*[^\W\d_].*)")
_CLASS = re.compile(r"reg(s|ulari[sz]ation)?([_ -]?(images|imgs?|data))?", re.IGNORECASE)
_OUTPUTS = ("model", "log", "logs", "output")  # which kohya writes beside `img`, samples included
_MOST_NOTES = 20


@dataclass(frozen=True)
class Role:
    repeats: int = 1
    label: str | None = None  # the caption of a picture that has none
    is_class: bool = False


@dataclass(frozen=True)
class Layout:
    roles: dict[str, Role]  # by path, without the files that are left out
    notes: list[str]  # what was understood
    problems: list[Problem]


def read_layout(paths: Collection[str]) -> Layout:
    """Returns the role of each of a folder's pictures and clips."""
    numbered, ordinal = _numbered(paths)
    homes = {
        path: next((each for each in PurePosixPath(path).parents if each in numbered), None)
        for path in paths
    }
    tops = {path: path.partition("/")[0] * ("/" in path) for path in paths}
    in_class = {path for path in paths if _CLASS.fullmatch(tops[path])}
    notes = [
        f"{each}: the numbers of its folders count up, so they are no repeats" for each in ordinal
    ]
    if not numbered or len(in_class) == len(paths):
        in_class, doubtful = set(), {tops[path] for path in in_class if len(in_class) < len(paths)}
        advice = "is trained as the subject; if it holds class pictures, give it as class_data"
        problems = [Problem(folder, advice, False) for folder in sorted(doubtful)]
    else:
        problems = []

    roles, unused, loose = {}, Counter[str](), []
    has_subject = any(homes[path] for path in paths if path not in in_class)
    for path, home in homes.items():
        if home:
            repeats, label = numbered[home]
            roles[path] = Role(max(repeats, 1), label, path in in_class)
        elif has_subject and tops[path].lower() in _OUTPUTS:
            unused[tops[path]] += 1
        else:
            roles[path] = Role(is_class=path in in_class)
            loose += [path] * (has_subject and path not in in_class)

    groups = Counter((str(homes[p] or tops[p]), r) for p, r in roles.items() if r != Role())
    notes += [f"{folder}: {_in_words(role, count)}" for (folder, role), count in groups.items()]
    notes += [f"{folder}: holds kohya's own output, and is left out" for folder in unused]
    if loose:
        others = f" and {len(loose) - 1:,} more" * (len(loose) > 1)
        notes.append(f"{loose[0]}{others}: outside the numbered folders, so seen once")
    problems += [
        Problem(str(folder), "kohya skips 0 repeats, but here it is seen once; move it away", False)
        for folder, (repeats, _) in numbered.items()
        if not repeats
    ]
    more = [f"and {len(notes) - _MOST_NOTES:,} more folders"] * (len(notes) > _MOST_NOTES)
    return Layout(roles, notes[:_MOST_NOTES] + more, problems)


def _numbered(paths: Collection[str]) -> tuple[dict[PurePosixPath, tuple[int, str]], list[str]]:
    """Returns the repeats and label of each of kohya's folders, and the parents of those that are
    only kept in order by their numbers, as in `1_front`, `2_side`, `3_back` or `0_cat`, `1_dog`."""
    siblings: dict[PurePosixPath, dict[PurePosixPath, tuple[int, str]]] = defaultdict(dict)
    parents = {PurePosixPath(path).parent for path in paths}
    for folder in sorted({each for parent in parents for each in (parent, *parent.parents)}):
        if found := _NUMBERED.fullmatch(folder.name):
            siblings[folder.parent][folder] = int(found[1]), found[2].strip()
    numbered: dict[PurePosixPath, tuple[int, str]] = {}
    ordinal = []
    for parent, folders in siblings.items():
        numbers = sorted(number for number, _ in folders.values())
        counts_up = numbers == list(range(numbers[0], numbers[0] + len(numbers)))
        if counts_up and numbers[0] <= 1 and len(numbers) >= 2 + numbers[0]:
            ordinal.append(str(parent))
        else:
            numbered |= folders
    return numbered, ordinal


def _in_words(role: Role, count: int) -> str:
    parts = [counted(count, "class picture" if role.is_class else "file")]
    if role.label:
        parts += [counted(role.repeats, "repeat"), f'"{role.label}" where there is no caption']
    return ", ".join(parts)
