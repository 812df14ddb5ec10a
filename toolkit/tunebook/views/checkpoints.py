"""Which checkpoint do I keep?"""

import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from tunebook.errors import tell
from tunebook.runs import scores as stored_scores
from tunebook.runs.export import EarlierExportError, export
from tunebook.runs.reader import RunLike, RunReader, as_run
from tunebook.runs.samples import Still
from tunebook.views import scores, style
from tunebook.views.chart import between, spread
from tunebook.views.job_views import Note, views_of, words_of
from tunebook.views.markup import tag, words
from tunebook.views.page import Page
from tunebook.views.samples import SampleGrid, places, row_name, whole_stills
from tunebook.views.watch import stamp_files

PAGE, COLUMNS = 4, 6


def plot_checkpoints(
    run: RunLike,
    page: int = 1,
    *,
    first_step: int | None = None,
    last_step: int | None = None,
    nearest: bool = True,
) -> Figure:
    """Draws four samples a page, before training and at up to five steps, with the best marked.
    With `nearest`, a diffusion run has the most alike training picture under each sample."""
    run = as_run(run)
    run.require(run.kind.stills, "samples")
    best, rows = favourite(run), labels(run)
    steps = columns(run, first_step, last_step)
    shown = style.paged(list(enumerate(rows)), page, PAGE)
    notes = views_of(run).sample_notes(run) if nearest and shown else None
    pitch = 1.42 if notes else 1  # of a row, in the widths of a sample
    inch = 7.6 / COLUMNS
    figure = style.figure(1.25 + inch * pitch * max(len(shown), 0.3), layout="none")
    style.heading(figure, headline(run))
    if not shown:
        style.nothing_yet(figure, "No samples yet")
        return figure
    style.subheading(figure, f"{style.page_words(rows, page, PAGE)}. {notes.hint if notes else ''}")

    axes = style.placed(figure, 1.35, 1.15, 7.6, inch * pitch * len(shown))
    style.frameless(axes)
    bottom = pitch * len(shown) - 0.5
    axes.set(xlim=(-0.5, COLUMNS - 0.5), ylim=(bottom, -0.5), autoscale_on=False)
    for x, step in enumerate(steps):
        own = whole_stills(run, step)
        at = places([each[:2] for each in own], [each[:2] for each in rows])
        for y, (row, _) in enumerate(shown):
            if row not in at:
                axes.text(x, y * pitch, "not sampled", ha="center", color="#666666", fontsize=9)
                continue
            style.cell(axes, sample := own[at[row]].content, x, y * pitch, letters=21)
            if notes and not isinstance(sample, str):
                _draw_note(axes, notes.of(sample), x, y * pitch)
        ink = style.WARNING if step == best else "black"
        axes.text(
            x, -0.56, column_title(run, step, best), ha="center", va="bottom", color=ink, size=9
        )
        if step == best:
            frame = Rectangle((x - 0.5, -0.5), 1, bottom + 0.5, fill=False, clip_on=False)
            axes.add_patch(frame).set(edgecolor=style.VERMILION, linewidth=2, zorder=3)
    names = [row_name(still, 17, 5, "seed") for _, still in shown]
    axes.set_yticks([y * pitch for y in range(len(shown))], names, **style.literal())
    axes.tick_params(length=0)
    return figure


def favourite(run: RunReader) -> int | None:
    """Returns the checkpoint that the run's scores speak for, or without scores, its loss."""
    chosen = scores.recommend(run)
    return chosen.step if chosen else run.best_step()


def headline(run: RunReader) -> str:
    return f"Checkpoints: keep one that {words_of(run).keep}"


def labels(run: RunReader) -> list[Still]:
    """Returns the latest samples that are whole, whose labels name the rows."""
    latest = (whole_stills(run, step) for step in reversed(run.sample_steps()))
    return next(filter(None, latest), [])


def columns(run: RunReader, first: int | None, last: int | None) -> list[int]:
    """Returns step 0 and up to five steps with samples, which are checkpoints where possible."""
    sampled, saved = set(run.sample_steps()), list(run.checkpoints())
    if sampled >= set(ideal := ideal_columns(run, first, last)[1:]) and len(ideal) == COLUMNS - 1:
        return [0, *ideal]
    chosen = _choose([step for step in saved if step in sampled], favourite(run), first, last)
    others = _choose(
        sorted(sampled.difference(chosen)), None, first, last, COLUMNS - 1 - len(chosen)
    )
    return [0, *sorted(chosen + others)]


def ideal_columns(run: RunReader, first: int | None, last: int | None) -> list[int]:
    """Returns the columns that there would be if every checkpoint had samples."""
    return [0, *_choose(list(run.checkpoints()), favourite(run), first, last)]


def unsampled(
    run: RunReader, first: int | None, last: int | None, is_sampled: Callable[[int], bool]
) -> list[int]:
    """Returns the ideal columns that lack samples. Step 0 can be drawn later only where it is the
    base model."""
    is_base = run.kind.has_adapter and not getattr(run.config, "start_from", None)
    steps = ideal_columns(run, first, last)[not is_base :]
    return [step for step in steps if not is_sampled(step)] if run.checkpoints() else []


def _choose(
    steps: Sequence[int],
    best: int | None,
    first: int | None,
    last: int | None,
    most: int = COLUMNS - 1,
) -> list[int]:
    """Returns an even spread of those within a stretch, in which the best has a place."""
    inside = steps[between(np.array(steps), first or 1, last)]
    chosen = [inside[at] for at in spread(len(inside), most)]
    if best and best not in chosen and (first or 0) <= best <= (last or best):
        if len(chosen) == most:
            chosen.remove(min(chosen[:-1], key=lambda step: abs(step - best)))
        chosen.append(best)
    return sorted(chosen)


def _draw_note(axes: Axes, note: Note, x: float, y: float) -> None:
    style.show(axes, note.picture, x - 0.3, y + 0.68, side=0.36)
    words = f"{style.shorten(note.name, 11)}\n{note.verdict}"
    ink = style.WARNING if note.is_warning else "#444444"
    axes.text(x - 0.09, y + 0.68, words, va="center", color=ink, **style.literal(8))


def column_title(run: RunReader, step: int, best: int | None) -> str:
    """Returns three lines: whether the step is the best, its name, and its loss."""
    said = words_of(run)
    name = f"step {step:,}" if step else said.base
    note = "no checkpoint" * (step not in (0, *run.checkpoints()))
    if scored := stored_scores.read(run.folder).by_step.get(step):
        note = "★ recommended" if step == best else "copies" * scores.copies(scored) or note
        return f"{note}\n{name}\nlikeness {np.mean(scored['likeness']):.2f}"
    note = "★ best" if step == best else note
    for key, words in (("held_out_loss", "held-out"), ("fixed_loss", said.fixed)):
        steps, losses = run.log.curve(key)
        for loss in losses[between(steps, step, step)]:
            return f"{note}\n{name}\n{words} {loss:.4g}"
    return f"{note}\n{name}\n "


_CHOSEN = "Checkpoint"
_QUESTION = "Question"  # its value is the export that waits for an answer, and what is asked


class _Export(NamedTuple):
    step: int
    out: Path
    format: str


class CheckpointPicker:
    """`sample` stores the samples of some steps in the run, and `score` the scores of all, if its
    job can draw later."""

    def __init__(
        self,
        run: RunReader,
        sample: Callable[[Sequence[int]], object] | None,
        score: Callable[[], object] | None,
    ) -> None:
        run.require(run.kind.stills, "samples")
        self._run, self._sample, self._score, self._grid = run, sample, score, SampleGrid(run)

    def build(self, page: Page) -> None:
        run, grid = self._run, self._grid
        saved, best, requests = list(run.checkpoints()), favourite(run), grid.requests()
        scored = stored_scores.read(run.folder)
        key = run.log.position()[0], best, *saved
        notes = page.cached("notes", key, lambda: views_of(run).sample_notes(run))
        with page.row():
            first, last = page.stretch(run.log.last_step())
            notes = notes if notes and page.checkbox("nearest picture", True) else None
            number = page.pager(len(requests), PAGE)
            if self._sample:
                missing = unsampled(run, first, last, grid.has)
                tip = "Load the model, and draw checkpoints that have no samples"
                can_draw = bool(missing) and not run.status.alive
                draw = partial(self._sample, missing)
                page.button("Sample more", draw, tip, is_enabled=can_draw, is_slow=True)
            if self._score:
                tip = "Draw with each checkpoint, and score that. Downloads up to 0.9 GB, once"
                has_work = not scored.by_step.keys() >= set(saved)
                page.button("Score", self._score, tip, is_enabled=has_work, is_slow=True)

        typed = page.values.get(_CHOSEN)
        chosen = int(typed.split()[1]) if typed else best or max(saved, default=0)
        steps = columns(run, first, last)

        def heading(step: int) -> str:
            title = words("div.tb-text", column_title(run, step, best).strip())
            named = {"name": _CHOSEN, "value": f"step {step}", "aria_label": f"Choose step {step}"}
            radio = tag("input", type="radio", checked=step == chosen, **named)
            return tag("label", title, radio * (step in saved))

        def html() -> str:
            rows = style.paged(range(len(requests)), number, PAGE)
            hint = words("p", f"Click a sample to enlarge it. {notes.hint if notes else ''}")
            return hint + grid.html(steps, requests, rows, heading, notes)

        shown = key, repr(scored), number, bool(notes), *steps, *map(grid.version, steps)
        page.add(words("h4", headline(run)), "" if requests else "No samples yet")
        advice = scores.recommend(run)
        page.add(words("div.tb-note", advice.reason if advice else ""))
        page.show("samples", (shown, chosen), html if requests else str)
        page.enlarged = partial(grid.enlarged, requests)
        asked = {"first_step": first, "last_step": last, "nearest": bool(notes)}
        page.save(shown, lambda: plot_checkpoints(run, number, **asked))
        if saved and run.kind.has_adapter:
            self._offer_export(page, saved, chosen)
        if scored.by_step:
            page.add(words("p", scores.explanation(run)))
            page.charts("Scored steps", (repr(scored), best), lambda *_: scores.score_charts(run))
            page.save((repr(scored), best), partial(scores.plot_scores, run))

    def _offer_export(self, page: Page, saved: Sequence[int], chosen: int) -> None:
        run = self._run
        # One that has been pruned stays chosen, and its export says so.
        offered = {f"step {step}": step for step in sorted({*saved, chosen})}
        with page.row():
            page.select(_CHOSEN, offered, f"step {chosen}")
            format = page.select(
                "Format", {name: name for name in ("peft", "diffusers", "comfyui")}
            )
            usual = f"adapters/{run.folder.name}-step-{chosen}"
            usual += ".safetensors" * (format != "peft")
            out = page.text("Export to", placeholder=usual).strip() or usual
            wanted = _Export(chosen, Path(os.path.expanduser(out)), format)
            page.watch(out)
            page.button("Export", partial(self._export, page, wanted), is_primary=True)
        self._ask_to_replace(page, wanted)

    def _ask_to_replace(self, page: Page, wanted: _Export) -> None:
        """Adds the question that Export has raised, for as long as it is about the same files."""
        question = page.values.get(_QUESTION)
        if question and question[:2] != (wanted, stamp_files([wanted.out])):
            question = page.values[_QUESTION] = None
        if question:
            page.polls = True  # to see the files go
            with page.row("div.tb-note"), page.row():
                page.add(words("span", f"{question[2]}. Replace it with step {wanted.step:,}?"))
                page.button("Replace", partial(self._export, page, wanted, may_replace=True))
                page.button("Keep it", partial(page.values.pop, _QUESTION, None))
        else:
            page.add(page.outcome("Replace"))

    def _export(self, page: Page, wanted: _Export, may_replace: bool = False) -> None:
        page.values[_QUESTION] = None
        try:
            adapter = self._run.adapter(wanted.step)
            export(adapter, wanted.out, wanted.format, may_replace=may_replace)
        except EarlierExportError as earlier:
            page.values[_QUESTION] = wanted, stamp_files([wanted.out]), str(earlier)
        else:
            tell(f"This is the adapter of step {wanted.step:,}.")
