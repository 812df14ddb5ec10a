"""The checkpoint picker."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from tunebook.errors import tell
from tunebook.runs import scores as stored_scores
from tunebook.runs.export import EarlierExportError, export
from tunebook.runs.reader import RunReader
from tunebook.views import checkpoints, scores, style
from tunebook.views.markup import tag, words
from tunebook.views.panels import panels_of
from tunebook.views.sample_grid import SampleGrid
from tunebook.widgets.page import Page
from tunebook.widgets.watch import stamp_files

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
        saved, best, requests = list(run.checkpoints()), checkpoints.favourite(run), grid.requests()
        scored = stored_scores.read(run.folder)
        key = run.log.position()[0], best, *saved
        notes = page.cached("notes", key, lambda: panels_of(run).sample_notes(run))
        with page.row():
            first, last = page.stretch(run.log.last_step())
            notes = notes if notes and page.checkbox("nearest picture", True) else None
            number = page.pager(len(requests), checkpoints.PAGE)
            if self._sample:
                missing = checkpoints.unsampled(run, first, last, grid.has)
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
        steps = checkpoints.columns(run, first, last)

        def heading(step: int) -> str:
            title = words("div.tb-text", checkpoints.column_title(run, step, best).strip())
            named = {"name": _CHOSEN, "value": f"step {step}", "aria_label": f"Choose step {step}"}
            radio = tag("input", type="radio", checked=step == chosen, **named)
            return tag("label", title, radio * (step in saved))

        def html() -> str:
            rows = style.paged(range(len(requests)), number, checkpoints.PAGE)
            hint = words("p", f"Click a sample to enlarge it. {notes.hint if notes else ''}")
            return hint + grid.html(steps, requests, rows, heading, notes)

        shown = key, repr(scored), number, bool(notes), *steps, *map(grid.version, steps)
        page.add(words("h4", checkpoints.headline(run)), "" if requests else "No samples yet")
        advice = scores.recommend(run)
        page.add(words("div.tb-note", advice.reason if advice else ""))
        page.show("samples", (shown, chosen), html if requests else str)
        page.enlarged = partial(grid.enlarged, requests)
        asked = {"first_step": first, "last_step": last, "nearest": bool(notes)}
        page.save(shown, lambda: checkpoints.plot_checkpoints(run, number, **asked))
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
