"""What `show` gave for the held-out examples that a run has done worst on."""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from tunebook.custom.blame import blamed
from tunebook.custom.data import Examples, fixed_draw
from tunebook.custom.record import CustomRecord
from tunebook.runs import atomic
from tunebook.runs.record import INPUTS
from tunebook.text import ordinary
from tunebook.training.task import CallbackError, HeldOut

MOST_SHOWN = 500  # of each evaluation, since a picture takes milliseconds to store


def _index_of(record: CustomRecord) -> Path:
    return record.user_config.out / INPUTS / f"held_out_{record.data_version:08x}.json"


def shown_files(record: CustomRecord) -> dict[int, str]:
    """Returns the names of the files in `inputs`, with spaces between, by index into `held_out`."""
    with suppress(OSError, ValueError, AttributeError):
        stored = json.loads(ordinary(_index_of(record)).read_bytes())
        return {int(index): str(names) for index, names in stored.items()}
    return {}


def keeper(
    record: CustomRecord,
    examples: Examples,
    keep: Callable[[Any], str] | None,
    warnings: list[str],
) -> Callable[[HeldOut], None]:
    """Returns a Task's `keep_held_out`. `keep` stores what `show` gives, and names its files."""
    known = shown_files(record)

    def keep_worst(measured: HeldOut) -> None:
        nonlocal keep
        worst = measured.examples[np.argsort(-measured.measured["loss"])[:MOST_SHOWN]].tolist()
        if not keep or not (new := [number for number in worst if ~number not in known]):
            return
        try:
            for number in new:
                with blamed("show", [number]):
                    known[~number] = keep(examples.read(fixed_draw(number)))
        except CallbackError as error:  # which is not worth a run
            warnings.append(f"The held-out examples cannot be shown: {error}")
            keep = None
        atomic.write(_index_of(record), json.dumps(known).encode())

    return keep_worst
