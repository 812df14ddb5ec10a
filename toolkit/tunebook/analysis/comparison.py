"""What sets some runs apart."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from tunebook.core.config import PATHS, Config, Target, with_defaults
from tunebook.core.errors import TunebookError
from tunebook.core.grid import MOST_RUNS
from tunebook.data.plan import amount
from tunebook.store import record as records
from tunebook.store.reader import RunReader, as_run
from tunebook.store.record import Record

# With another value for one of these, the same weights would have another fixed-noise loss.
_MEASURED_BY = {"model", "quantize", "data", "held_out", "masks", "resolution", "guidance"}
_MEASURED_BY |= {"prompt", "caption_variants", "seed"}
_MEASURED_BY |= {"bars", "sequence_length", "held_out_share", "vocab", "loss"}

Sources = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


def find_runs(sources: Sources) -> list[RunReader]:
    """Runs, where a folder that is not one stands for the runs in it."""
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
    """rank=4 before rank=16, and 5e-05 before 0.001."""
    parts = re.split(r"([0-9]+(?:\.[0-9]+)?(?:e[-+][0-9]+)?)", folder.name)
    return [float(part) if at % 2 else part for at, part in enumerate(parts)]


def differences(runs: Sequence[RunReader]) -> dict[str, list[str]]:
    """Each setting that is not the same in all, in words, run by run. Files go by their content,
    so a run that came from another machine does not differ in its paths."""
    recorded = [run._record() for run in runs]
    if any(each.is_keras for each in recorded):
        return _keras_differences(recorded)
    defaults = {each.asked.model: each.defaults for each in recorded if each.defaults}
    prints = {each.asked.model: each.model_fingerprint for each in recorded if each.defaults}
    # A run that is waiting for its turn has no defaults yet, and will get its neighbours'.
    configs = [
        each.config
        if each.defaults
        else with_defaults(each.asked, defaults.get(each.asked.model, {}))
        for each in recorded
    ]
    found = {}
    for key in (key for key in Config.model_fields if key != "out"):
        values: list[object] = [getattr(config, key) for config in configs]
        words = [describe(key, value) for value in values]
        if key == "model":
            values = [
                each.model_fingerprint or prints.get(each.asked.model) or each.asked.model
                for each in recorded
            ]
        elif key in PATHS:
            values = [_content(each, key) for each in recorded]
        # Left unset, these follow from the rank or the budget.
        follows = key in ("alpha", "micro_batch_size", "checkpointed_blocks") and all(
            getattr(each.asked, key) is None for each in recorded
        )
        if any(value != values[0] for value in values) and not follows:
            found[key] = _told_apart(words, values)
    return found


def _keras_differences(recorded: Sequence[Record]) -> dict[str, list[str]]:
    if not all(each.is_keras for each in recorded):
        return {"model": [describe("model", each.asked.model) for each in recorded]}
    keys = dict.fromkeys(key for each in recorded for key in each.facts)
    values = {key: [each.facts.get(key) for each in recorded] for key in keys}
    differing = (key for key in keys if len(set(values[key]) - {None}) > 1)
    return {key: [describe(key, value) for value in values[key]] for key in differing}


def incomparable(settings: Iterable[str]) -> list[str]:
    return [key for key in settings if key in _MEASURED_BY]


def describe(key: str, value: object) -> str:
    """A setting in a few words. Of a path, only the last part."""
    if key == "memory_budget" and isinstance(value, int):
        return amount(value)
    if key in (*PATHS, "out") and os.path.isabs(str(value)):
        return Path(str(value)).name
    if isinstance(value, Target):
        parts = (f"{k} {describe(k, v)}" for k, v in value if v is not None)
        return f"({'; '.join(parts)})"
    if isinstance(value, dict):
        return ", ".join(f"{k}: {v}" for k, v in value.items())
    if isinstance(value, tuple):
        return (" × " if key == "resolution" else ", ").join(describe("", each) for each in value)
    return "none" if value is None else f"{value:.10g}" if isinstance(value, float) else str(value)


def _content(record: Record, key: str) -> object:
    if key == "start_from":
        return record.start_fingerprint or record.asked.start_from
    if key == "masks":
        return sorted((each.digest, each.mask) for each in record.in_use if each.mask)
    own = [each for each in record.in_use if each.held_out == (key == "held_out")]
    examples = record.class_in_use if key == "class_data" else own
    return sorted(
        (each.digest, each.caption or each.label or "", each.repeats) for each in examples
    )


def _told_apart(words: list[str], values: list[object]) -> list[str]:
    """One folder may have held other pictures for each run."""
    told = []
    for word, value in zip(words, values, strict=True):
        namesakes = [v for at, v in enumerate(values) if words[at] == word and v not in values[:at]]
        is_unclear = len(namesakes) > 1 and value in namesakes
        told.append(f"{word} (version {namesakes.index(value) + 1})" if is_unclear else word)
    return told
