"""What does the model make? A run's samples, in rows by request and columns by step."""

import bisect
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import lru_cache

from matplotlib.figure import Figure

from tunebook.errors import TunebookError
from tunebook.runs import samples
from tunebook.runs.atomic import stamp
from tunebook.runs.reader import RunLike, RunReader, as_run
from tunebook.runs.samples import Still
from tunebook.text import ordinary
from tunebook.training.task import Pixels
from tunebook.views.chart import spread
from tunebook.views.gallery import NOT_SAMPLED, Card, Gallery, Heading, Media, Row, picture_html
from tunebook.views.job_views import SampleNotes, words_of
from tunebook.views.markup import words

Request = tuple[int | None, str]  # a sample's seed and label
_MOST_ROWS, _MOST_COLUMNS, _MOST_TEXT_COLUMNS = 8, 8, 5
_SIDE = 384  # pixels in a widget's grid, which asks for the whole picture when one is enlarged


def plot_samples(run: RunLike, last_step: int | None = None) -> Figure:
    """Draws the same samples at up to eight steps, from the first to `last_step`, by default the
    latest."""
    run = as_run(run)
    run.require(run.job.read_stills, "samples")
    return samples_gallery(run, last_step).figure()


def samples_gallery(run: RunReader, last_step: int | None = None) -> Gallery:
    """Returns the latest requests' samples, over the steps that have them."""
    grid = SampleGrid(run)
    steps = [step for step in run.sample_steps() if last_step is None or step <= last_step]
    latest = grid.requests(last_step)[:_MOST_ROWS]
    if not latest:
        return Gallery(words_of(run).samples, [], "No samples yet")

    def matches(step: int) -> bool:
        """A resume may have changed the prompts, and a row should be of one."""
        return all(a == b for a, b in zip(grid.column(step)[0], latest, strict=False))

    if not matches(steps[0]):
        steps = steps[bisect.bisect(steps, False, key=matches) :]
    has_text = any(isinstance(media.content, str) for media in grid.column(steps[-1])[1])
    spaced = spread(len(steps), _MOST_TEXT_COLUMNS if has_text else _MOST_COLUMNS)
    chosen = [steps[at] for at in spaced if matches(steps[at])]
    return grid.gallery(words_of(run).samples, chosen, latest, range(len(latest)))


def whole_stills(run: RunReader, step: int | None) -> list[Still]:
    """Returns a step's samples, or none if their files are missing or damaged."""
    try:
        return run.stills(step)
    except TunebookError:
        return []


def request_name(request: Request) -> str:
    """Returns words such as "a dog, seed 3"."""
    seed, label = request
    return ", ".join(filter(None, [label, "" if seed is None else f"seed {seed}"]))


class SampleGrid:
    """Makes galleries of a run's samples, and keeps the columns that it has read. With `is_whole`,
    as for a report, every picture has its full size and every clip plays."""

    def __init__(self, run: RunReader, is_whole: bool = False) -> None:
        self._run, self._is_whole = run, is_whole
        self._columns = lru_cache(16)(self._read_column)
        self._notes = lru_cache(48)(_note)

    def version(self, step: int) -> Hashable:
        """Returns a value that changes when a step is sampled again."""
        paths = (samples.path_of(self._run.folder, step, end) for end in (".png", ".json"))
        return tuple(map(stamp, paths))

    def column(self, step: int) -> tuple[list[Request], list[Media]]:
        """Returns a step's requests and their samples, or none if those are not whole."""
        return self._columns(step, self.version(step))

    def has(self, step: int) -> bool:
        """Returns whether a step has samples, and they are whole."""
        return bool(self.column(step)[0])

    def requests(self, last_step: int | None = None) -> list[Request]:
        """Returns the seeds and labels of the latest whole samples, which name the rows."""
        for step in reversed(self._run.sample_steps()):
            if (last_step is None or step <= last_step) and self.has(step):
                return self.column(step)[0]
        return []

    def gallery(
        self,
        title: str,
        steps: Sequence[int],
        requests: Sequence[Request],
        rows: Sequence[int],
        headings: Sequence[Heading] = (),
        notes: SampleNotes | None = None,
    ) -> Gallery:
        """Returns these rows of `requests` at these steps, which by default head the columns."""
        hint, annotate = notes or ("", None)
        cards: dict[int, list[Card]] = {row: [] for row in rows}
        for step in steps:
            sampled, column = self.column(step)
            places = _places(sampled, requests)
            for row in rows:
                if row not in places:
                    cards[row].append(Card([NOT_SAMPLED]))
                    continue
                media = column[places[row]]
                inset = self._notes(annotate, media) if annotate else None
                is_playing = self._is_whole or step == steps[-1]
                if is_playing and (mp4 := self._mp4(step, places[row])):
                    media = replace(media, mp4=mp4)
                label = request_name(requests[row]) or f"sample {row + 1}"
                cards[row].append(Card([media], label=label, place=(row, step), inset=inset))
        headings = headings or [Heading(f"step {step:,}") for step in steps]
        shown = [
            Row(cards[row], request_name(requests[row]), headings if row == rows[0] else ())
            for row in rows
        ]
        reachable = steps if self._is_whole else self._run.sample_steps()
        return Gallery(title, shown, hint, steps=reachable)

    def enlarged(self, requests: Sequence[Request], row: int, step: int) -> str:
        """Returns the HTML of one sample, exactly as it was drawn."""
        stills = whole_stills(self._run, step)
        if (at := _places([still[:2] for still in stills], requests).get(row)) is None:
            return words("span.tb-text", "This was not sampled at this step.")
        if isinstance(content := stills[at].content, str):
            return words("span.tb-text", content or "(empty)")
        if mp4 := self._mp4(step, at):
            return Media(content, mp4=mp4).html
        return picture_html(content, None, is_lossless=True)

    def _mp4(self, step: int, at: int) -> bytes:
        try:
            path = samples.path_of(self._run.folder, step, f"_{at + 1}.mp4")
            return ordinary(path).read_bytes()
        except OSError:
            return b""

    def _read_column(self, step: int, version: Hashable) -> tuple[list[Request], list[Media]]:
        stills, side = whole_stills(self._run, step), None if self._is_whole else _SIDE
        column = [Media(still.content, side).shrunk() for still in stills]
        return [still[:2] for still in stills], column


def _note(annotate: Callable[[Pixels], Card], sample: Media) -> Card | None:
    return None if isinstance(sample.content, str) else annotate(sample.content)


def _places(sampled: Sequence[Request], rows: Sequence[Request]) -> dict[int, int]:
    """Returns where each row's sample is among those of a step. A resume may have changed the
    prompts, so some may be missing."""
    places = {}
    for row, request in enumerate(rows):
        matching = [at for at, other in enumerate(sampled) if other == request]
        if (repeat := rows[:row].count(request)) < len(matching):
            places[row] = matching[repeat]
    return places
