"""Where a run's exports and samples must not be written."""

import os
from pathlib import Path

from tunebook.errors import TunebookError
from tunebook.runs.record import Record, is_run

# The settings that name a folder in which any picture is taken for an example, or a part of one.
_DATA = ("data", "held_out", "class_data", "masks", "controls")


def refuse_among_data(out: Path, record: Record) -> None:
    """Raises if `out` is in one of a run's data folders, where the next run would train on its
    samples."""
    # A link within the data is followed by training, as is one that leads into it.
    places = {Path(os.path.realpath(each)) for each in (out, *Path(os.path.abspath(out)).parents)}
    recorded = [
        folder
        for key in set(_DATA) & set(record.config.PATHS)
        for folder in (getattr(record.config, key), record.former_paths.get(key))
        if folder and not is_run(Path(folder))  # a Keras run has no data folder, and names its own
    ]
    around = (
        folder
        for folder in recorded
        if any(place.is_relative_to(os.path.realpath(folder)) for place in places)
    )
    # A folder that was renamed or moved is known by its files.
    every = sorted({each for place in places for each in (place, *place.parents)})
    if folder := next(around, None) or record.moved_data(every):
        raise TunebookError(
            f"{out}: is among the training data in {folder}, where the next run would train on "
            "any sample; choose a place outside that folder"
        )
