"""Going back to an earlier step, or off to a new folder, without losing anything."""

import itertools
import os
import sys
from pathlib import Path

from tunebook.runs import atomic, checkpoints, held_out, metrics, samples, scores, status
from tunebook.runs import record as records
from tunebook.runs.checkpoints import Checkpoint
from tunebook.runs.record import INPUTS, Record

SET_ASIDE = "_set_aside"


def has_trained(folder: Path) -> bool:
    return bool(checkpoints.listing(folder) or metrics.Log(folder).last_step())


def rewind(folder: Path, record: Record, step: int) -> Path | None:
    """Makes the run end at `step`. Returns the folder that its later part moved to, if any.

    That folder is a run of its own. Checkpoints leave first and the newest first, so a kill at any
    point leaves a run whose log reaches at least as far as its checkpoints.
    """
    later = [path for saved, path in checkpoints.listing(folder).items() if saved > step]
    aside = None
    with atomic.writing(folder):
        if later or _outran_its_checkpoints(folder, record, step):
            places = (folder / SET_ASIDE / str(number) for number in itertools.count(1))
            aside = next(place for place in places if not place.exists())
            _copy_all_but_checkpoints(folder, aside)
            records.write(aside, record)
            (aside / checkpoints.FOLDER).mkdir()
            for path in reversed(later):
                os.replace(path, aside / checkpoints.FOLDER / path.name)
        _cut(folder, step)
    return aside


def _cut(folder: Path, step: int) -> None:
    last = step or -1  # step 0 has no checkpoint, so it is measured afresh
    metrics.truncate(folder, last)
    held_out.remove(folder, after=last)
    samples.remove(folder, later := range(last + 1, sys.maxsize))
    scores.remove_grids(folder, later)


def _outran_its_checkpoints(folder: Path, record: Record, step: int) -> bool:
    """Returns whether checkpoints were deleted. A kill alone leaves only a few steps, which are
    soon made again.
    """
    beyond = metrics.Log(folder).last_step() - step
    state, every = status.last_written(folder)["state"], record.config.checkpoint_every
    if state == "finished" or (state == "stopped" and every == 0):  # it saved its last step
        return beyond > 0
    return beyond > (every or beyond)


def go_on_in(checkpoint: Checkpoint, record: Record, folder: Path) -> None:
    """Makes `folder` a run that ends at a checkpoint, with its past if that is at hand."""
    inherit(checkpoints.home(checkpoint.path), checkpoint.step, record, folder)
    atomic.copy(checkpoint.path, checkpoints.path_of(folder, checkpoint.step))


def inherit(source: Path | None, step: int, record: Record, folder: Path) -> None:
    """Gives `folder` its record, and all that another run had at a step but its checkpoints."""
    records.write(folder, record)
    if source:
        _copy_all_but_checkpoints(source, folder)
    _cut(folder, step)


def _copy_all_but_checkpoints(source: Path, target: Path) -> None:
    for name in (INPUTS, held_out.FOLDER, samples.FOLDER, scores.GRIDS_FOLDER):
        for path in (source / name).glob("[!.]*.*"):
            copy = target / name / path.name
            if copy.exists() and copy.samefile(path):
                continue
            try:
                # These files are replaced, never edited, so two runs can share one on disk.
                copy.parent.mkdir(parents=True, exist_ok=True)
                os.link(path, copy)
            except OSError:
                atomic.copy(path, copy)
    if (source / metrics.NAME).exists():
        atomic.copy(source / metrics.NAME, target / metrics.NAME)
