"""The functions that check, caption and weed a data folder."""

import os
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from tunebook.data import edits, looks
from tunebook.data.scan import VIDEO, Findings, check_folder, with_layout
from tunebook.diffusion import captioning, embeddings
from tunebook.errors import TunebookError
from tunebook.launch.progress import tracked
from tunebook.midi.songs import SONGS

_LOOK_KEYS = ("outlier", "blurred", "scaled_up", "copy_of", "likeness")


class Report(Findings):
    """A folder's `items`, `problems` and `notes`. Displaying it shows the pictures as they will be
    read, or after a look, their map."""

    def to_dict(self) -> dict[str, Any]:
        found = super().to_dict()
        for item, facts in zip(self.items, found["items"], strict=True):
            facts |= {key: getattr(item, key) for key in _LOOK_KEYS if hasattr(item, key)}
        return found

    def _repr_html_(self) -> str:
        from tunebook.diffusion.views.dataset import findings_figure, map_figure
        from tunebook.views import markup, plot_dataset

        lines = [line.strip() for line in repr(self).split("\n")]
        if looked := {each.path: each for each in self.items if isinstance(each, looks.Looked)}:
            return markup.with_notes(map_figure(looked, looked), "A map of the pictures", lines)
        if 2 * sum(bool(item.notes) for item in self.items) > len(self.items):
            return markup.with_notes(plot_dataset(self.folder), "The songs", [repr(self)])
        return markup.with_notes(findings_figure(self), "The pictures", lines[1:])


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
    findings = with_layout(check_folder(_resolved(folder), (*VIDEO, SONGS)))
    if look:
        model, size = embeddings.name_of(image_model or looks.MODEL), resolution
        track = partial(tracked, shown=progress)
        findings = embeddings.look(findings, model, 512 if size is None else size, track)
    return Report(**vars(findings))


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
    given = [str(each or "").strip() or None for each in (trigger, instruction, model)]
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
