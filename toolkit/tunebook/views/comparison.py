"""What sets some runs apart."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from tunebook.errors import TunebookError, printable
from tunebook.runs import record as records
from tunebook.runs.reader import RunReader, as_run
from tunebook.runs.record import Record
from tunebook.values import MOST_RUNS
from tunebook.views import style
from tunebook.views.panels import Setting, panels_of

Sources = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
_DASHES = ("-", "--", ":", "-.")


def find_runs(sources: Sources) -> list[RunReader]:
    """Returns the runs. A folder that is not one stands for the runs in it."""
    found: dict[Path, RunReader] = {}
    for source in [sources] if isinstance(sources, str | os.PathLike) else sources:
        folder = Path(os.path.expanduser(source))
        inside = [] if records.is_run(folder) else filter(records.is_run, folder.glob("*/"))
        paths = sorted(inside, key=_by_value)
        for run in map(as_run, paths) if paths else [as_run(source)]:
            found.setdefault(run.folder, run)
            if len(found) > MOST_RUNS:
                raise TunebookError(f"{source}: at most {MOST_RUNS} runs are compared at a time")
    if not found:
        raise TunebookError("there are no runs to compare")
    return list(found.values())


def _by_value(folder: Path) -> list[str | float]:
    """Sorts rank=4 before rank=16, and 5e-05 before 0.001."""
    parts = re.split(r"([0-9]+(?:\.[0-9]+)?(?:e[-+][0-9]+)?)", folder.name)
    return [float(part) if at % 2 else part for at, part in enumerate(parts)]


def differences(runs: Sequence[RunReader]) -> dict[str, list[str]]:
    """Returns each setting that is not the same in all, in words, run by run."""
    recorded = [run.record for run in runs]
    if len(set(map(type, recorded))) > 1:
        return {"model": [os.path.basename(each.user_config.model) for each in recorded]}
    # A run that is waiting for its turn knows nothing of its model yet, and is like its neighbours.
    begun = {each.user_config.model: each for each in recorded if each.defaults}
    tables = []
    for run, record in zip(runs, recorded, strict=True):
        if not record.defaults and (other := begun.get(record.user_config.model)):
            record = replace(
                record, defaults=other.defaults, model_fingerprint=other.model_fingerprint
            )
        without = Setting(", ".join(map(str, record.without)) or "nothing", set(record.without))
        steps = ", ".join(f"{step:,}" for step in record.code_changes)
        edits = Setting(f"after step {steps}" if steps else "none", record.code_changes)
        own = {"without": without, "code changes": edits}
        tables.append(panels_of(run).settings(record, record.config) | own)
    found = {}
    for key in dict.fromkeys(key for table in tables for key in table):
        known = [table[key].identity for table in tables if key in table]
        is_derived = all(_is_derived(record, key) for record in recorded)
        if any(each != known[0] for each in known) and not is_derived:
            settings = [table.get(key, Setting("none", None)) for table in tables]
            found[key] = _told_apart(*map(list, zip(*settings, strict=True)))
    return found


def _is_derived(record: Record, key: str) -> bool:
    """Whether it only follows from other settings, as alpha does from the rank."""
    is_unset = getattr(record.user_config, key, False) is None
    return is_unset and key not in (*record.defaults, *record.facts, *record.user_config.PATHS)


def first_unlike_step(runs: Sequence[RunReader]) -> int | None:
    """Returns the first step of runs with the same settings if their losses differ there by more
    than rounding. What no setting shows, such as a file that the loss reads, has then changed."""
    tables = [table for run in runs if run.kind.batch and len((table := run.log.table())["step"])]
    firsts = {int(table["step"][0]) for table in tables}
    losses = [table["loss"][0] for table in tables]
    if len(firsts) != 1 or np.allclose(losses, losses[0], rtol=1e-3, atol=0):
        return None
    return firsts.pop()


def incomparable(runs: Sequence[RunReader], settings: Iterable[str]) -> list[str]:
    """Returns those of these settings that change what a loss measures."""
    return [key for key in settings if any(key in panels_of(run).measured_by for run in runs)]


def _told_apart(words: list[str], values: list[object]) -> list[str]:
    """One folder may have held other files for each run."""
    told = []
    for word, value in zip(words, values, strict=True):
        namesakes = [v for at, v in enumerate(values) if words[at] == word and v not in values[:at]]
        is_unclear = len(namesakes) > 1 and value in namesakes
        told.append(f"{word} (version {namesakes.index(value) + 1})" if is_unclear else word)
    return told


def line_name(number: int, run: RunReader) -> str:
    return printable(f"{number}. {run.folder.name}")


def line_look(number: int) -> tuple[str, str]:
    """Returns a colour and dashes, which together tell 28 runs apart."""
    turn, colour = divmod(number - 1, len(style.PALETTE))
    return style.PALETTE[colour], _DASHES[turn % len(_DASHES)]
