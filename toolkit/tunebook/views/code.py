"""What changed in the code between two runs?"""

from collections.abc import Hashable, Mapping

from tunebook.runs.provenance import code_diff, other_differences
from tunebook.runs.reader import RunReader
from tunebook.views import style
from tunebook.views.markup import tag, words
from tunebook.views.page import Page
from tunebook.views.paired import line_name

_MOST_LINES, _MOST_DRAWN = 400, 24
_ELEMENTS = {"-": "del", "+": "ins", "@": "b"}
_COLOURS = {"-": style.WARNING, "+": style.BLUE, "@": "black"}


def usual_pair(runs: Mapping[int, RunReader]) -> tuple[int, int] | None:
    """Returns the numbers of the last run and of the last before it that had other code; or if none
    had, another commit or other libraries."""
    made = {number: run.record.provenance for number, run in runs.items()}
    *earlier, last = [number for number in made if made[number].libraries] or [0]
    edited = (n for n in reversed(earlier) if made[n].code != made[last].code)
    moved = (n for n in reversed(earlier) if any(other_differences(made[n], made[last])))
    other = next(edited, None) or next(moved, None)
    return (other, last) if other else None


def changed_lines(old: RunReader, new: RunReader) -> list[str]:
    before, after = old.record.provenance, new.record.provenance
    if not (before.libraries and after.libraries):
        return ["One of these runs is from a release that did not record its code."]
    lines = list(code_diff(before.code, after.code)) or ["Their recorded code is the same."]
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES:] = ["`tunebook diff` shows the rest."]
    return [*lines, *other_differences(before, after)]


def _title(pair: tuple[int, int]) -> str:
    return f"What changed in the code: - is run {pair[0]}, and + is run {pair[1]}"


def draw_changes(sheet: style.Sheet, runs: Mapping[int, RunReader], pair: tuple[int, int]) -> None:
    sheet.heading(_title(pair))
    lines = changed_lines(*(runs[number] for number in pair))
    if len(lines) > _MOST_DRAWN:
        lines = [line for line in lines if not line.startswith(" ")]
    if len(lines) > _MOST_DRAWN:
        lines[_MOST_DRAWN:] = ["…"]
    for line in lines:
        sheet.code(line, _COLOURS.get(line[:1], style.QUIET))
    sheet.top += 0.15


def show_changes(
    page: Page, runs: Mapping[int, RunReader], key: Hashable
) -> tuple[int, int] | None:
    """Returns the numbers of the two runs that are chosen, if any differ."""
    if not (usual := page.cached("code pair", key, lambda: usual_pair(runs))):
        return None
    names = {line_name(number, run): number for number, run in runs.items()}
    with page.row():
        old = page.select("Code of", names, line_name(usual[0], runs[usual[0]]))
        new = page.select("beside that of", names, line_name(usual[1], runs[usual[1]]))

    def html() -> str:
        lines = changed_lines(runs[old], runs[new])
        marked = (words(_ELEMENTS.get(line[:1], "span"), line) for line in lines)
        return words("h4", _title((old, new))) + tag("div.tb-diff", *marked)

    page.show("code", (key, old, new), html)
    return old, new
