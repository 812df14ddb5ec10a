"""Which checkpoint do I keep? Samples by step with the best marked, and the picker that exports
one."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from tunebook.errors import tell
from tunebook.runs import judging
from tunebook.runs import scores as stored_scores
from tunebook.runs.cards import merged_files
from tunebook.runs.export import MERGED, EarlierExportError, export
from tunebook.runs.reader import RunLike, RunReader, as_run
from tunebook.views import scores, style
from tunebook.views.chart import between, spread
from tunebook.views.gallery import Gallery, Heading
from tunebook.views.job_views import SampleNotes, views_of, words_of
from tunebook.views.markup import tag, words
from tunebook.views.page import Page
from tunebook.views.samples import SampleGrid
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
    run.require(run.job.read_stills, "samples")
    grid = SampleGrid(run)
    rows = style.paged(range(len(requests := grid.requests())), page, PAGE)
    notes = views_of(run).sample_notes(run, False) if nearest and rows else None
    gallery = checkpoints_gallery(run, grid, columns(run, first_step, last_step), rows, notes)
    return replace(
        gallery, hint=f"{style.page_words(requests, page, PAGE)}. {gallery.hint}"
    ).figure()


def checkpoints_gallery(
    run: RunReader,
    grid: SampleGrid,
    steps: Sequence[int],
    rows: Sequence[int],
    notes: SampleNotes | None,
    chosen: int | None = None,
) -> Gallery:
    """Returns these rows of samples at these steps. With `chosen`, a checkpoint's heading is a
    radio button."""
    title = f"Checkpoints of {run.folder.name}: keep one that {words_of(run).keep}"
    if not rows:
        return Gallery(title, [], "No samples yet")
    best, saved, headings = favourite(run), run.checkpoints(), []
    for step in steps:
        radio = ""
        if chosen is not None and step in saved:
            names = {"name": _CHOSEN, "value": f"step {step}", "aria_label": f"Choose step {step}"}
            radio = tag("input", type="radio", checked=step == chosen, **names)
        headings.append(Heading(_column_title(run, step, best).strip(), step == best, radio))
    return grid.gallery(title, steps, grid.requests(), rows, headings, notes)


def favourite(run: RunReader) -> int | None:
    """Returns the checkpoint that the run's scores speak for, or without scores, its loss."""
    chosen = scores.recommend(run)
    return chosen.step if chosen else run.best_step()


def _best(run: RunReader) -> str:
    """Returns which checkpoint is best and by what, for a run that has no samples to show it."""
    if not (step := run.best_step()):
        return ""
    metric = judging.metric_of(run.record, run.log)
    steps, signed = judging.scores(run.record, run.log)
    value = signed[steps == step][0] * (-1 if run.config.maximize else 1)
    return f"The best checkpoint is step {step:,}, with {metric} {value:.4g}."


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


def _column_title(run: RunReader, step: int, best: int | None) -> str:
    """Returns up to three lines: whether the step is the best, its name, and its score or loss."""
    terms = words_of(run)
    name = f"step {step:,}" if step else terms.base
    note = "" if step in (0, *run.checkpoints()) else "no checkpoint"
    if scored := stored_scores.read(run.folder).by_step.get(step):
        if step == best:
            note = "★ recommended"
        elif scores.copies(scored):
            note = "copies"
        return f"{note}\n{name}\nlikeness {np.mean(scored['likeness']):.2f}"
    if step == best:
        note = "★ best"
    for key, label in (("held_out_loss", "held-out"), ("fixed_loss", terms.fixed)):
        steps, losses = run.log.curve(key)
        for loss in losses[between(steps, step, step)]:
            return f"{note}\n{name}\n{label} {loss:.4g}"
    return f"{note}\n{name}"


_CHOSEN = "Checkpoint"
_QUESTION = "Question"  # its value is the export that waits for an answer, and what is asked


class _Export(NamedTuple):
    step: int
    out: Path
    format: str


class CheckpointPicker:
    """`sample` stores the samples of some steps in the run, and `score` the scores of all, if its
    job can draw later. Step 0 can be drawn later only if the run `starts_from_base` model.
    `merge` writes a step's merged model into a folder, if the run can make one."""

    def __init__(
        self,
        run: RunReader,
        sample: Callable[[Sequence[int]], object] | None,
        score: Callable[[], object] | None,
        starts_from_base: bool,
        merge: Callable[[Path, int], object] | None = None,
    ) -> None:
        run.require(run.job.read_stills, "samples")
        self._run, self._sample, self._score, self._grid = run, sample, score, SampleGrid(run)
        self._starts_from_base, self._merge = starts_from_base, merge

    def build(self, page: Page) -> None:
        run, grid = self._run, self._grid
        saved, best, requests = list(run.checkpoints()), favourite(run), grid.requests()
        scored = stored_scores.read(run.folder)
        key = run.log.position()[0], best, *saved
        notes = page.cached("notes", key, lambda: views_of(run).sample_notes(run, False))
        with page.row():
            first, last = page.stretch(run.log.last_step())
            notes = notes if notes and page.checkbox("nearest picture", True) else None
            number = page.pager(len(requests), PAGE)
            if self._sample:
                missing = self._unsampled(first, last)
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

        def html() -> str:
            rows = style.paged(range(len(requests)), number, PAGE)
            # Outside a form, all the radio buttons of one name in a notebook are one group.
            return tag("form", checkpoints_gallery(run, grid, steps, rows, notes, chosen).html())

        shown = key, repr(scored), number, bool(notes), *steps, *map(grid.version, steps)
        advice = scores.recommend(run)
        page.add(words("div.tb-note", advice.reason if advice else "" if requests else _best(run)))
        page.show("samples", (shown, chosen), html)
        page.enlarged = partial(grid.enlarged, requests)
        options = {"first_step": first, "last_step": last, "nearest": bool(notes)}
        page.save(shown, lambda: plot_checkpoints(run, number, **options))
        if saved and run.record.HAS_ADAPTER:
            self._offer_export(page, saved, chosen)
        if scored.by_step:
            page.add(words("p", scores.explanation(run)))
            page.charts("Scored steps", (repr(scored), best), lambda *_: scores.score_charts(run))
            page.save((repr(scored), best), partial(scores.plot_scores, run))

    def _unsampled(self, first: int | None, last: int | None) -> list[int]:
        """Returns the ideal columns that lack samples, and can be drawn."""
        if not self._run.checkpoints():
            return []
        steps = ideal_columns(self._run, first, last)
        return [s for s in steps if (s or self._starts_from_base) and not self._grid.has(s)]

    def _offer_export(self, page: Page, saved: Sequence[int], chosen: int) -> None:
        run = self._run
        # One that has been pruned stays chosen, and its export says so.
        offered = {f"step {step}": step for step in sorted({*saved, chosen})}
        with page.row():
            page.select(_CHOSEN, offered, f"step {chosen}")
            formats = ("peft", MERGED) if self._merge else ("peft", "diffusers", "comfyui")
            format = page.select("Format", {name: name for name in formats})
            is_merged = format == MERGED
            usual = f"{'models' if is_merged else 'adapters'}/{run.folder.name}-step-{chosen}"
            if format not in ("peft", MERGED):
                usual += ".safetensors"
            out = page.text("Export to", placeholder=usual).strip() or usual
            wanted = _Export(chosen, Path(os.path.expanduser(out)), format)
            page.watch(out)
            press = partial(self._export, page, wanted)
            page.button("Export", press, is_primary=True, is_slow=is_merged)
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
                press = partial(self._export, page, wanted, may_replace=True)
                page.button("Replace", press, is_slow=wanted.format == MERGED)
                page.button("Keep it", partial(page.values.pop, _QUESTION, None))
        else:
            page.add(page.outcome("Replace"))

    def _export(self, page: Page, wanted: _Export, may_replace: bool = False) -> None:
        page.values[_QUESTION] = None
        try:
            if not (self._merge and wanted.format == MERGED):
                adapter = self._run.adapter(wanted.step)
                export(adapter, wanted.out, wanted.format, may_replace=may_replace)
            elif may_replace or merged_files(wanted.out) is None:
                self._merge(wanted.out, wanted.step)
            else:
                raise EarlierExportError(f"{wanted.out}: is there already, from an earlier export")
        except EarlierExportError as earlier:
            page.values[_QUESTION] = wanted, stamp_files([wanted.out]), str(earlier)
        else:
            what = "model" if wanted.format == MERGED else "adapter"
            tell(f"This is the {what} of step {wanted.step:,}.")
