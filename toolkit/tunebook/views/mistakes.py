"""What does it get wrong? The held-out examples with the highest loss, and for two runs, those that
one gets right and the other does not."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from matplotlib.figure import Figure

from tunebook.errors import TunebookError, counted
from tunebook.runs import held_out, judging
from tunebook.runs.atomic import stamp
from tunebook.runs.reader import IS_ONE_LOSS, RunLike, RunReader, Step, as_run
from tunebook.runs.record import INPUTS
from tunebook.training.task import LOSS_WEIGHT, WEIGHT_OF
from tunebook.views import style
from tunebook.views.gallery import Media
from tunebook.views.job_views import views_of
from tunebook.views.page import Page
from tunebook.views.settings import differences, incomparable
from tunebook.views.table import THUMBNAIL_SIDE, Axis, Row, Table

PAGE, _PAGE_OF_TWO = 10, 5


@dataclass(frozen=True)
class Mistake:
    """One held-out example at one step."""

    index: int  # into `held_out`
    loss: float
    metrics: dict[str, float]


def require_examples(run: RunReader) -> None:
    run.require(views_of(run).held_out_examples, "results for each held-out example")
    if not getattr(run.record, "held_out", None):
        raise TunebookError(f"{run.folder}: has no held-out examples; give tb.train `held_out`")
    if IS_ONE_LOSS in (run.log.line(run.log.last_step()) or {}):
        raise TunebookError(
            f"{run.folder}: its loss gives one number for a whole batch, so its examples cannot be "
            "told apart; give a number for each example"
        )


def measured_steps(run: RunReader) -> list[int]:
    """Earlier ones may be of other examples, or by another loss."""
    return [step for step in held_out.steps(run.folder) if step > run.record.comparable_since]


def chosen_step(run: RunReader, step: Step) -> int:
    steps = measured_steps(run)
    if not steps:
        raise TunebookError(f"{run.folder}: has kept no result for each held-out example, so far")
    if step == "best":
        return best if (best := run.best_step()) in steps else steps[-1]
    if step is not None and step not in steps:
        listed = ", ".join(map(str, steps[-12:]))
        raise TunebookError(
            f'{run.folder}: step is "best" or an evaluation ({listed}), not {step!r}'
        )
    return int(step or steps[-1])


def mistakes(run: RunReader, step: Step = "best") -> list[Mistake]:
    """Returns the held-out examples that count, with the highest loss first."""
    require_examples(run)
    found = held_out.read(run.folder, chosen_step(run, step))
    counts = found.measured.get(LOSS_WEIGHT, np.ones(len(found.examples))) > 0
    names = [name for name in found.measured if name != "loss" and not name.startswith(WEIGHT_OF)]
    columns = [found.measured[name][counts].tolist() for name in ("loss", *names)]
    every = [
        Mistake(~number, loss, dict(zip(names, values, strict=True)))
        for number, loss, *values in zip(found.examples[counts].tolist(), *columns, strict=True)
    ]
    return sorted(every, key=lambda mistake: (-mistake.loss, mistake.index))


def _right_or_wrong(run: RunReader, *lists: Sequence[Mistake]) -> tuple[str, float] | None:
    """Returns a metric that is 0 or 1 for every example, and its value for a right one."""
    config, every = run.record.user_config, [mistake for found in lists for mistake in found]
    ways = {(config.metric or "").removeprefix("held_out_"): bool(config.maximize)}
    for name in every[0].metrics if every else ():
        ways.setdefault(name, judging.is_higher_better(name))  # type: ignore[arg-type]
    for name, is_higher_better in ways.items():
        if is_higher_better is not None and all(m.metrics.get(name) in (0, 1) for m in every):
            return name, float(is_higher_better)
    return None


def _rows(runs: Sequence[RunReader], results: Mapping[int, tuple[str, float]]) -> list[Row]:
    """Each run has kept what `show` gave for the examples that it did worst on."""
    shown: dict[int, Sequence[np.ndarray | str]] = {}
    for run in runs:
        if (read := views_of(run).held_out_examples) and (missing := results.keys() - shown):
            shown |= {index: items for index, items in read(run, list(missing)).items() if items}
    rows = []
    for index, (result, value) in results.items():
        items = shown.get(index, ())
        pictures = [Media(item, THUMBNAIL_SIDE) for item in items if not isinstance(item, str)]
        text = "\n".join(style.shorten(item, 300) for item in items if isinstance(item, str))
        rows.append(Row(f"held-out example {index}", "", text, pictures[:4], result, value))
    return rows


def _in_words(mistake: Mistake, has_loss: bool = True) -> str:
    numbers = ({"loss": mistake.loss} if has_loss else {}) | mistake.metrics
    return ", ".join(f"{name} {value:.3g}" for name, value in numbers.items())


def _hint(rows: Sequence[Row]) -> str:
    is_bare = rows and not any(row.text or row.pictures for row in rows)
    return "The run kept what `show` gave, if anything, for its 500 worst only." if is_bare else ""


def worst_table(run: RunReader, step: int, every: Sequence[Mistake], page: int) -> Table:
    shown = style.paged(every, page, PAGE)
    rows = _rows([run], {m.index: (_in_words(m).replace(", ", "\n"), m.loss) for m in shown})
    hint = "A sure answer that counts as wrong often has a wrong label."
    if judged := _right_or_wrong(run, every):
        wrong = sum(mistake.metrics[judged[0]] != judged[1] for mistake in every)
        hint = f"It gets {wrong:,} of {len(every):,} wrong, by {judged[0]}. {hint}"
    title = f"The held-out examples that {run.folder.name} does worst on, at step {step:,}"
    return Table(title, rows, f"{hint} {_hint(rows)}".strip(), Axis("loss"))


@dataclass(frozen=True)
class Advantage:
    """The examples on which one run does better than another, the largest gap first."""

    title: str
    runs: tuple[RunReader, RunReader]
    examples: list[tuple[Mistake, Mistake]]
    compares_losses: bool

    def table(self, page: int) -> Table:
        results = {}
        for ours, theirs in self.examples[(page - 1) * _PAGE_OF_TWO :][:_PAGE_OF_TWO]:
            sides = zip(("this run", "the other"), (ours, theirs), strict=True)
            lines = (f"{side}: {_in_words(found, self.compares_losses)}" for side, found in sides)
            results[ours.index] = "\n".join(lines), theirs.loss - ours.loss
        rows = _rows(self.runs, results)
        axis = Axis("how much lower its loss is") if self.compares_losses else None
        return Table(self.title, rows, _hint(rows), axis)


def advantages(a: RunReader, b: RunReader, steps: tuple[Step, Step]) -> list[Advantage]:
    """Returns where `a` does better, and where `b` does."""
    at = [chosen_step(run, step) for run, step in zip((a, b), steps, strict=True)]
    lists = [mistakes(run, step) for run, step in zip((a, b), at, strict=True)]
    unlike = differences([a, b])
    if "held_out" in unlike:
        raise TunebookError(f"{a.folder} and {b.folder.name} have different held-out examples")
    compares_losses = not incomparable([a, b], unlike, "held_out_loss")
    judged = _right_or_wrong(a, *lists)
    if not (judged or compares_losses):
        raise TunebookError(
            f"{a.folder} and {b.folder.name} have different losses, which do not compare. Give "
            'both a metric that says whether an example is right, such as "accuracy"'
        )
    names = [f"{run.folder.name} (step {step:,})" for run, step in zip((a, b), at, strict=True)]
    found = []
    for better, worse in ((0, 1), (1, 0)):
        others = {mistake.index: mistake for mistake in lists[worse]}
        pairs = [(ours, others[ours.index]) for ours in lists[better] if ours.index in others]
        if judged:
            name, right = judged
            pairs = [p for p in pairs if p[0].metrics[name] == right != p[1].metrics[name]]
            claim = f"right that {names[worse]} gets wrong"
        else:
            pairs = [(ours, theirs) for ours, theirs in pairs if ours.loss < theirs.loss]
            claim = f"with a lower loss than {names[worse]} does"
        pairs.sort(key=lambda pair: (pair[0].loss if compares_losses else 0) - pair[1].loss)
        title = f"{names[better]} gets {counted(len(pairs), 'example')} {claim}"
        found.append(Advantage(title, (a, b), pairs, compares_losses))
    return found


def _longest(both: Sequence[Advantage]) -> int:
    return max(len(advantage.examples) for advantage in both)


def plot_mistakes(
    run: RunLike, other: RunLike | None = None, *, step: Step = "best", page: int = 1
) -> Figure:
    """Draws the held-out examples that a run does worst on; or with `other`, those that each of the
    two gets right and the other wrong."""
    reader = as_run(run)
    if other is None:
        every = mistakes(reader, step)
        return worst_table(reader, chosen_step(reader, step), every, page).figure()
    both = advantages(reader, as_run(other), (step, step))
    style.paged(range(_longest(both)), page, _PAGE_OF_TWO)  # raises past the last
    return style.stacked(*(advantage.table(page).draw for advantage in both))


def show_mistakes(page: Page, runs: Sequence[RunReader]) -> None:
    steps = []
    with page.row():
        for label, run in zip(("Step", "The other's step"), runs, strict=False):
            best = chosen_step(run, "best")
            options = {"best": best} | {f"{step:,}": step for step in measured_steps(run)}
            steps.append(page.select(label, options))
    key = tuple(stamp(held_out.path_of(r.folder, s)) for r, s in zip(runs, steps, strict=True))
    key += tuple(stamp(run.folder / INPUTS) for run in runs)  # where `show` adds a moment later
    if len(runs) == 1:
        every = page.cached("mistakes", key, partial(mistakes, runs[0], steps[0]))
        number = page.pager(len(every), PAGE, of=tuple(steps))
        tables = page.cached(
            "tables", (key, number), lambda: [worst_table(runs[0], steps[0], every, number)]
        )
    else:
        both = page.cached(
            "mistakes", key, partial(advantages, runs[0], runs[1], (steps[0], steps[1]))
        )
        number = page.pager(_longest(both), _PAGE_OF_TWO, of=tuple(steps))
        tables = page.cached("tables", (key, number), lambda: [side.table(number) for side in both])
    page.show("shown", (key, number), lambda: "".join(table.html() for table in tables))
    page.save((key, number), lambda: style.stacked(*(table.draw for table in tables)))
