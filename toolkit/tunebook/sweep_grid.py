"""The combinations of a sweep's values, and the folder of each."""

import hashlib
import itertools
import math
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tunebook.custom.references import digest_of_function
from tunebook.errors import TunebookError
from tunebook.redaction import redact, redact_value
from tunebook.training.config import AnyConfig, TrainingConfig, revise
from tunebook.values import MOST_RUNS, Table, as_json


def as_stored(values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns arguments as a comparison shows them. A function or a class goes by its name."""
    stored = {}
    for key, value in values.items():
        try:
            stored[key] = redact_value(key, as_json(value))
        except ValueError:
            name = getattr(value, "__name__", "<lambda>")
            stored[key] = _word(value) if name == "<lambda>" else name
    return stored


def expand(config: AnyConfig, grid: Mapping[str, Any]) -> list[AnyConfig]:
    """Returns the configs, each with a folder in `config.out`."""
    configs = {}
    for values in combinations_of(grid):
        changed = revise(config, values)
        name = folder_name({key: getattr(changed, key) for key in values})
        configs[name] = revise(changed, places(config, config.out / name))
    return list(configs.values())


def places(sweep: TrainingConfig, out: Path) -> dict[str, Any]:
    """Returns a run's `out`, and its own folder in the sweep's mirror."""
    return {"out": out, "mirror": sweep.mirror and f"{sweep.mirror}/{out.name}"}


def combinations_of(grid: Mapping[str, Any]) -> list[dict[str, Any]]:
    if not grid:
        raise TunebookError("give lists of values to try, as in rank=[4, 16]")
    lists = {}
    for key, values in grid.items():
        is_list = isinstance(values, Iterable) and not isinstance(
            values, str | Mapping | TrainingConfig
        )
        given = itertools.islice(values, MOST_RUNS + 1) if is_list else ()
        # NumPy's numbers, as from logspace, become Python's.
        lists[key] = [v.tolist() if isinstance(v, np.generic | np.ndarray) else v for v in given]
        if not lists[key]:
            raise TunebookError(f"{key}: give a list of values to try, not {values!r}")
    if math.prod(map(len, lists.values())) > MOST_RUNS:
        raise TunebookError(f"this grid has more than the limit of {MOST_RUNS:,} runs")
    return [dict(zip(lists, row, strict=True)) for row in itertools.product(*lists.values())]


def folder_name(values: Mapping[str, Any]) -> str:
    """Returns a run's folder, which is named for its values, so that a wider grid finds the runs of
    a narrower one."""
    safe = {
        key: redact_value(key, value)
        for key, value in values.items()
        if isinstance(value, str | int)
    }
    name = ",".join(f"{key}={_word(safe.get(key, values[key]))}" for key in sorted(values))
    return name if len(name) <= 200 else f"{name[:190]}-{_digest(name)}"


def _word(value: object) -> str:
    """Returns a word that is safe in a file name, and differs for two values even without case."""
    text = repr(value).removesuffix(".0").lower() if isinstance(value, int | float | None) else ""
    if text or (
        isinstance(value, str) and re.fullmatch(r"(?!none$)[a-z0-9][a-z0-9_.-]{0,23}", value)
    ):
        return text or str(value)
    whole = str(value)
    if not is_plain(value):
        whole = digest_of_function(value)  # its text would leave most of it out, or vary
        text = getattr(value, "__name__", type(value).__name__)
    words = re.findall(r"[a-z0-9]+", (text or redact(whole)).rpartition("/")[2].lower())
    return f"{'-'.join(words)[:16]}-{_digest(whole)}"


def is_plain(value: object) -> bool:
    if isinstance(value, list | tuple | dict):
        return all(map(is_plain, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str | int | float | os.PathLike | Table | None)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:6]
