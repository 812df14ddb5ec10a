"""The table of a comparison: a row for each run, with its settings and its metrics."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tunebook.runs.reader import RunReader
from tunebook.runs.status import Status
from tunebook.views import style
from tunebook.views.dashboard import cause, describe
from tunebook.views.gallery import Media
from tunebook.views.grouping import Origin
from tunebook.views.markup import flags, tag, words
from tunebook.views.paired import line_look, line_name
from tunebook.views.run_set import Look
from tunebook.views.samples import whole_stills
from tunebook.views.settings import CODE_CHANGES, UNSEEN, incomparable, spoken
from tunebook.views.standings import Standings, metric_names
from tunebook.views.table import THUMBNAIL_SIDE, Axis, Row, Table

SORT = "Sort by"  # its value is a column's name, after a minus sign for the highest first
RUN, STEP, STATE = "run", "step", "state"
_MOST_SETTINGS = 12
_MOST_SAMPLES = 4


@dataclass(frozen=True)
class Cells:
    """A column of the table, with an entry for each run."""

    values: Sequence[Any]
    words: Sequence[str]


@dataclass(frozen=True)
class Thumbnails:
    """A run's samples in its row, and the words that say which step they are of."""

    pictures: Sequence[Media] = ()
    caption: str = ""
    is_off_step: bool = False  # whether it lacks the step that the table shows


def usual_sample_step(look: Look) -> int:
    """Returns the latest of the steps at which most runs have samples. Where some have finished,
    only those count, so that a run which ended early does not take the rest back with it."""
    finished = [each for each in look.progress if each.status.state == "finished"]
    for runs in (finished, look.progress):
        if votes := Counter(step for each in runs for step in each.run.sample_steps() if step):
            return max(votes, key=lambda step: (votes[step], step))
    return 0


def pictures_of(run: RunReader, step: int | None) -> list[Media]:
    """Returns the first few of a step's samples that are pictures, by default the latest step's."""
    contents = (still.content for still in whole_stills(run, step))
    pictures = [content for content in contents if not isinstance(content, str)]
    return [Media(picture, THUMBNAIL_SIDE).shrunk() for picture in pictures[:_MOST_SAMPLES]]


def thumbnails_at(run: RunReader, step: int) -> Thumbnails:
    """Returns a run's samples of a step, or failing that, of the nearest. Those from before
    training or before a failure never stand in, since they look better than the run is."""
    sampled = run.sample_steps()
    if step in sampled:
        pictures = pictures_of(run, step)
        return Thumbnails(pictures, f"samples of step {step:,}" if pictures else "")
    nearest = min(filter(None, sampled), key=lambda other: abs(other - step), default=None)
    if not (pictures := pictures_of(run, nearest)):
        return Thumbnails()
    if nearest is None or run.status.has_failed:
        return Thumbnails([], f"no samples of step {step:,}", is_off_step=True)
    return Thumbnails(pictures, f"samples of step {nearest:,}, not {step:,}", is_off_step=True)


def columns_of(look: Look, found: Standings) -> dict[str, Cells]:
    """Returns the settings that differ, then each metric at the `step` that a run is judged at."""
    progress = look.progress
    measured = [run.metrics_at(step) for run, step in zip(progress, found.steps, strict=True)]
    results: dict[str, Cells] = {}
    for name in sorted(metric_names(progress), key=lambda name: name != found.metric):
        values = [at_step.get(name) for at_step in measured]
        results[name] = Cells(values, ["" if v is None else f"{v:.4g}" for v in values])
    results[STEP] = Cells(found.steps, [f"{step:,}" if step else "" for step in found.steps])
    states = [_state(run.status) for run in progress]
    results[STATE] = Cells([run.status.state for run in progress], states)
    notes = [run.run.record.user_config.notes for run in progress]
    if any(notes):
        results["notes"] = Cells(notes, [style.shorten(note or "", 200) for note in notes])
    settings = {}
    for column in found.settings.columns:
        is_taken = column.name in (RUN, *results)
        name = f"{column.origin.name.lower()}.{column.name}" if is_taken else column.name
        settings[name] = Cells(column.values, column.words)
    # A wide table scrolls, and these must stay in view.
    return settings | {k: results[k] for k in (found.metric, STEP, STATE) if k in results} | results


def _state(status: Status) -> str:
    if status.state == "finished" and status.step == status.steps:
        return "finished"
    return f"{describe(status)}\n{cause(status)}".strip()


def in_order(look: Look, found: Standings, columns: Mapping[str, Cells], sort: str) -> list[int]:
    """Returns the runs' places, by a column, or by default with the leader's first. A run that has
    no value there comes last."""
    name, is_descending = sort.removeprefix("-"), sort.startswith("-")
    if name != RUN and name not in columns:
        return found.order()
    values = look.numbers if name == RUN else columns[name].values

    def key(at: int) -> tuple[bool, float, str]:
        is_number = isinstance(values[at], int | float)
        return not is_number, values[at] if is_number else 0, str(values[at])

    known = [at for at in found.order() if values[at] is not None]
    known.sort(key=key, reverse=is_descending)
    return [*known, *(at for at in found.order() if values[at] is None)]


def headline(found: Standings) -> str:
    runs, columns = [run.run for run in found.progress], found.settings.columns
    names = [spoken(column.name) for column in columns]
    if "loss" in incomparable(runs, (c.name for c in columns if c.origin == Origin.RUN)):
        return "These runs have different losses, which do not compare"
    if CODE_CHANGES in names:
        return "These runs differ in when their code changed, so their losses do not compare"
    if names == [UNSEEN]:
        return (
            "These runs have the same settings but other first losses, so their code or data differ"
        )
    if names:
        return f"These runs differ only in {', '.join(names)}"
    return ("There are no runs yet", "One run", "These runs have the same settings")[
        min(len(runs), 2)
    ]


def _standing(found: Standings, at: int) -> str:
    """Returns a word for a run whose setting leads, or may be as good as the one that does."""
    if len(found.groups) > 1 and at in found.groups[0].members:
        return "best setting" if found.is_clear else "tied" if found.is_tie else "leads"
    return "tied" if any(at in group.members for group in found.tied) else ""


def table_html(
    look: Look,
    found: Standings,
    columns: Mapping[str, Cells],
    pictures: Mapping[int, Thumbnails],
    sort: str,
) -> str:
    """`pictures` has an entry for each run that is shown, by its place and in order."""

    def heading(name: str) -> str:
        order = {name: "ascending", f"-{name}": "descending"}.get(sort)
        is_best_high = name == found.metric and found.is_higher_better
        first, second = (f"-{name}", name) if is_best_high else (name, f"-{name}")
        following = {first: second, second: ""}.get(sort, first)
        button = words("button", name, data_name=SORT, data_value=following, title="Sort by this")
        return tag("th", button, aria_sort=order)

    rows = [tag("tr", heading(RUN), *map(heading, columns))]
    for at, shown in pictures.items():
        name, standing = line_name(look.numbers[at], look.progress[at].run), _standing(found, at)
        buttons = (picture.button(f"{name}: {shown.caption}") for picture in shown.pictures)
        strip = tag("div.tb-strip.tb-thumbnail", *buttons)
        caption = words("div.tb-warning" if shown.is_off_step else "div.tb-hint", shown.caption)
        cells = [tag("td", words("b", name), words("div.tb-flags", standing), strip, caption)]
        for column in columns.values():
            look_of = flags(number=isinstance(column.values[at], int | float))
            cells.append(tag(f"td{look_of}", words("div", style.shorten(column.words[at], 200))))
        rows.append(tag("tr" + flags(leading=standing), *cells))
    hint = f"Each run's metrics are those of the step shown, which is its best by {found.metric}."
    if found.shared_step:
        hint = "Each run's metrics are those of the step shown."
    table = tag("div.tb-wide", tag("table.tb-table.tb-runs.tb-gallery", *rows))
    return words("h4", headline(found)) + words("p", f"{hint} Click a heading to sort.") + table


def table_for_figure(look: Look, found: Standings, pictures: Mapping[int, Thumbnails]) -> Table:
    """Returns the same rows with their settings in a line, since a figure cannot scroll."""
    rows = []
    for at, shown in pictures.items():
        run, step, facts = look.progress[at], found.steps[at], []
        if step:
            facts.append(
                f"{found.metric} {run.result(found.metric, step).value:.4g} at step {step:,}"
            )
        rows.append(
            Row(
                line_name(look.numbers[at], run.run),
                note="; ".join(filter(None, [_standing(found, at), shown.caption])),
                text=", ".join(f"{c.name}={c.words[at]}" for c in found.settings.columns),
                pictures=shown.pictures,
                result="\n".join([describe(run.status), *facts, cause(run.status)]).strip(),
                line=line_look(look.numbers[at]),
            )
        )
    return Table(headline(found), rows)


def settings_table(found: Standings, over: str | None) -> Table | None:
    """Returns the leading settings with their spread, if any has been trained more than once."""
    if len(found.groups) < 2 or all(len(group.values) == 1 for group in found.groups):
        return None
    shown = found.groups[:_MOST_SETTINGS]
    rows = [
        Row(
            group.label,
            note=_standing(found, group.members[0]),
            result=f"{group.mean:.4g}",
            value=group.mean,
            interval=(min(group.values), max(group.values)),
            tip=", ".join(f"{value:.4g}" for value in group.values),
        )
        for group in shown
    ]
    way, more = "higher" if found.is_higher_better else "lower", len(found.groups) - len(shown)
    title = f"Each setting's mean, and its range over {over}s: {way} is better"
    hint = f"{more:,} more settings are behind these." if more else ""
    return Table(title, rows, hint, Axis(found.metric, origin=shown[0].mean))
