"""A run's samples as HTML, with a row for each request and a column for each step."""

import json
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache

from tunebook.runs import samples
from tunebook.runs.atomic import stamp
from tunebook.runs.reader import RunReader
from tunebook.views import gallery
from tunebook.views.markup import tag, words
from tunebook.views.panels import SampleNotes
from tunebook.views.samples import Request, places, whole_stills

_SIDE = 384  # pixels in a widget's grid, which asks for the whole picture when one is enlarged


class SampleGrid:
    """It keeps the columns that it has encoded. With `is_whole`, as for a report, every picture has
    its own size and every clip plays."""

    def __init__(self, run: RunReader, is_whole: bool = False) -> None:
        self._run, self._is_whole = run, is_whole
        self._column = lru_cache(32)(self._read_column)
        self._notes = lru_cache(32)(self._read_notes)

    def version(self, step: int) -> Hashable:
        """Returns a value that changes when a step is sampled again."""
        paths = (samples.path_of(self._run.folder, step, end) for end in (".png", ".json"))
        return tuple(map(stamp, paths))

    def has(self, step: int) -> bool:
        """Whether a step has samples, and they are whole."""
        return bool(self._column(step, self.version(step))[0])

    def requests(self, last_step: int | None = None) -> list[Request]:
        """Returns the seeds and labels of the latest whole samples, which name the rows."""
        steps = (
            s for s in reversed(self._run.sample_steps()) if last_step is None or s <= last_step
        )
        return next(filter(None, (self._column(s, self.version(s))[0] for s in steps)), [])

    def html(
        self,
        steps: Sequence[int],
        requests: Sequence[Request],
        rows: Sequence[int],
        heading: Callable[[int], str] = lambda step: words("div", f"step {step:,}"),
        notes: SampleNotes | None = None,
    ) -> str:
        """Returns these rows of `requests` at these steps. `heading` gives a column's HTML."""
        cells = [tag("div.tb-heading", heading(step)) for step in steps]
        for row in rows:
            seed, label = requests[row]
            name = ", ".join(filter(None, [label, "" if seed is None else f"seed {seed}"]))
            cells.append(words("div.tb-request", name))
            for step in steps:
                own, shown = self._column(step, self.version(step))
                if (at := places(own, requests).get(row)) is None:
                    cells.append(words("div.tb-missing", "not sampled"))
                    continue
                is_playing = self._is_whole or step == steps[-1]
                inner = (is_playing and self._clip(step, at)) or shown[at]
                place = {"data_row": row, "data_step": step}
                sample = gallery.enlargeable(inner, name or f"sample {row + 1}", **place)
                note = self._notes(step, self.version(step), notes)[at] if notes else ""
                cells.append(tag("div", sample, note))
        every = steps if self._is_whole else self._run.sample_steps()
        return tag(
            "div.tb-gallery.tb-grid",
            *cells,
            style=f"--columns: {len(steps)}",
            data_steps=json.dumps(list(every)),
        )

    def enlarged(self, requests: Sequence[Request], row: int, step: int) -> str:
        """Returns one sample exactly as it was drawn."""
        stills = whole_stills(self._run, step)
        if (at := places([each[:2] for each in stills], requests).get(row)) is None:
            return words("span.tb-text", "This was not sampled at this step.")
        return self._clip(step, at) or gallery.content(stills[at].content, None, is_exact=True)

    def _clip(self, step: int, at: int) -> str:
        try:
            return gallery.clip(
                samples.path_of(self._run.folder, step, f"_{at + 1}.mp4").read_bytes()
            )
        except OSError:
            return ""

    def _read_column(self, step: int, _: Hashable) -> tuple[list[Request], list[str]]:
        stills, side = whole_stills(self._run, step), None if self._is_whole else _SIDE
        return [each[:2] for each in stills], [gallery.content(e.content, side) for e in stills]

    def _read_notes(self, step: int, _: Hashable, notes: SampleNotes) -> list[str]:
        pictures = (each.content for each in whole_stills(self._run, step))
        found = (notes.of(each) for each in pictures if not isinstance(each, str))
        return [
            tag(
                "div.tb-nearest" + ".tb-warning" * note.is_warning,
                gallery.picture(note.picture, 96),
                words("span.tb-text", f"{note.name}\n{note.verdict}"),
            )
            for note in found
        ]
