"""The functions that check, caption and weed a data folder."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from tunebook.data import buckets, edits, layout, looks
from tunebook.data.data_file import DataFile, Size
from tunebook.data.folders import Problem, listed_problems
from tunebook.data.scan import VIDEO, Dataset, decode, file_counts, scan
from tunebook.diffusion import captioning, embeddings
from tunebook.errors import TunebookError, counted, printable
from tunebook.launch.progress import tracked
from tunebook.midi.songs import SONGS
from tunebook.training.task import Track

_MEASURED_KEYS = ("width", "height", "frames", "notes", "seconds")
_PROBLEM_KEYS = ("path", "message", "blocks_training")
_LOOK_KEYS = ("outlier", "blurred", "scaled_up", "copy_of", "likeness")


@dataclass(frozen=True, repr=False)
class Report:
    """A folder's `items`, `problems` and `notes`. Displaying it shows the pictures as they will be
    read, or after a look, their map."""

    folder: Path
    items: list[DataFile]
    problems: list[Problem]
    notes: list[str]  # what was understood of its layout
    excluded: list[str]  # by its marks, and so not read

    def __repr__(self) -> str:
        captioned = sum(item.caption is not None for item in self.items)
        clips = sum(item.frames is not None for item in self.items)
        songs = sum(item.notes is not None for item in self.items)
        counts = file_counts(len(self.items) - clips - songs, clips, songs)
        counts += f", {captioned} with a caption"
        summary = f"{self.folder.name}: {counts}, {counted(len(self.problems), 'problem')}"
        return listed_problems(printable("\n  ".join([summary, *self.notes])), self.problems)

    def to_dict(self) -> dict[str, Any]:
        """Returns what `tunebook check --json` prints."""
        return {
            "items": [_item_dict(item) for item in self.items],
            "problems": [
                {key: getattr(problem, key) for key in _PROBLEM_KEYS} for problem in self.problems
            ],
        } | {key: value for key in ("notes", "excluded") if (value := getattr(self, key))}

    def _repr_html_(self) -> str:
        from tunebook.diffusion.views.dataset import check_figure, map_figure
        from tunebook.views import markup, plot_dataset

        title, *lines = [line.strip() for line in repr(self).split("\n")]
        if looked := {item.path: item for item in self.items if isinstance(item, looks.Looked)}:
            figure = map_figure(looked, looked)
            return markup.with_notes(figure, "A map of the pictures", [title, *lines])
        if 2 * sum(bool(item.notes) for item in self.items) > len(self.items):
            return markup.with_notes(plot_dataset(self.folder), "The songs", [repr(self)])
        return markup.with_notes(check_figure(self.items, title), "The pictures", lines)


def _item_dict(item: DataFile) -> dict[str, Any]:
    facts: dict[str, Any] = {"path": item.path, "caption": item.caption}
    facts |= {key: value for key in _MEASURED_KEYS if (value := getattr(item, key))}
    if item.repeats > 1:
        facts["repeats"] = item.repeats
    facts |= {key: True for key in ("is_class", "held_out") if getattr(item, key)}
    if isinstance(item, looks.Looked):
        facts |= {key: getattr(item, key) for key in _LOOK_KEYS}
    return facts


def check(
    folder: str | os.PathLike[str],
    *,
    look: bool = False,
    resolution: int | tuple[int, int] | None = None,
    image_model: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> Report:
    """Reads every picture, clip, song and caption in a folder, and lists every problem.

    With `look`, DINOv2 or another `image_model` embeds each picture, once. That finds the picture
    that does not belong, copies and blur; and pictures too small for `resolution`, by default 512.

    Example: `tb.check("photos", look=True).problems`
    """
    if not look and (resolution is not None or image_model is not None):
        raise TunebookError("resolution and image_model are for a look; add look=True, or --look")
    report = _report(decode(scan(_resolved(folder), (*VIDEO, SONGS))))
    if not look:
        return report
    model, track = embeddings.name_of(image_model or looks.MODEL), partial(tracked, shown=progress)
    return _with_look(report, model, 512 if resolution is None else resolution, track)


def _report(dataset: Dataset) -> Report:
    files = dataset.trainable
    items = [replace(f, caption=f.label) if f.label and not f.caption else f for f in files]
    notes = [*dataset.layout.notes, *layout.unused_beside(dataset.folder, dataset.layout)]
    notes = layout.describe(items, notes) + dataset.describe_marks()
    problems = [*dataset.trainable_problems, *dataset.layout.problems]
    return Report(dataset.folder, items, problems, notes, dataset.excluded)


def _with_look(report: Report, model: str, resolution: int | Size, track: Track) -> Report:
    """Returns the report with what the pictures' embeddings and sizes add to it."""
    buckets.usual_sizes(resolution)  # refuses a bad one
    files = [item for item in report.items if item.size]
    if report.items and not files:
        raise TunebookError(f"{report.folder}: has no picture or clip to look at")
    verdict = embeddings.judge(files, model, track)
    gains = {file.path: looks.enlargement(file, resolution) for file in files}
    size = resolution if isinstance(resolution, int) else buckets.words(resolution)
    problems = report.problems + verdict.problems
    problems += [
        Problem(path, f"would be scaled up {gain:.1f} times at resolution {size}", False)
        for path, gain in gains.items()
        if gain
    ]
    problems.sort(key=lambda problem: problem.path)
    items = [
        looks.Looked(**vars(item), **vars(look), scaled_up=bool(gains[item.path]))
        if (look := verdict.looks.get(item.path))
        else item
        for item in report.items
    ]
    return replace(report, items=items, problems=problems, notes=report.notes + verdict.notes)


def caption(
    folder: str | os.PathLike[str],
    *,
    trigger: str | None = None,
    instruction: str | None = None,
    model: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    keep_edits: bool = False,
    progress: bool = True,
) -> dict[str, str]:
    """Has a vision-language model caption the pictures and clips of a folder, and returns the new
    captions by file. Called again, it goes on where it stopped.

    Args:
        trigger: Words that begin each caption.
        instruction: What the model is asked about each picture.
        model: A hub name or a folder. The default suits this machine.
        overwrite: Whether to replace the captions that a person wrote or accepted. Those that a
            model wrote are replaced if you give any of the three above, and they are not as then.
            One that was written or changed in the dataset browser counts as a person's.
        keep_edits: Whether a caption that was removed or undone stays so. Use it in a cell that
            is run again.

    Example: `tb.caption("photos", trigger="sks dog")`
    """
    if overwrite and keep_edits:
        raise TunebookError("overwrite replaces what keep_edits keeps; choose one or the other")
    given = [str(text or "").strip() or None for text in (trigger, instruction, model)]
    replaced: captioning.Replaced = "all" if overwrite else "the model's" if any(given) else "none"
    track = partial(tracked, shown=progress)
    method = captioning.Method(*given)
    return captioning.caption(_resolved(folder), method, replaced, track, keep_edits=keep_edits)


def exclude(
    folder: str | os.PathLike[str], names: str | Iterable[str], *, keep_edits: bool = False
) -> None:
    """Marks these files of a folder so that no check or run uses them. They stay where they are,
    and the dataset browser can include them again.

    With `keep_edits`, a file that was included again or held out stays so. Use it in a cell that
    is run again.

    Example: `tb.exclude("photos", ["07.jpg", "garden/02.jpg"])`
    """
    given = [names] if isinstance(names, str | os.PathLike) else names
    edits.exclude(_resolved(folder), list(map(os.fspath, given)), keep_edits)


def _resolved(folder: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(folder)).resolve()
