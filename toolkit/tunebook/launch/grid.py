"""A config for every combination of some values."""

import hashlib
import itertools
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from tunebook.errors import TunebookError
from tunebook.training.config import AnyConfig, TrainingConfig, revise
from tunebook.values import MOST_RUNS


def expand(config: AnyConfig, grid: Mapping[str, Any]) -> list[AnyConfig]:
    """Returns the configs. Each has a folder in `config.out` that is named for its values, so a
    wider grid finds the runs of a narrower one."""
    if not grid or "out" in grid:
        raise TunebookError("give lists of values for keys other than `out`, as in rank=[4, 16]")
    lists = {}
    for key, values in grid.items():
        is_list = isinstance(values, Iterable) and not isinstance(
            values, str | Mapping | TrainingConfig
        )
        lists[key] = list(itertools.islice(values, MOST_RUNS + 1)) if is_list else []
        if not lists[key]:
            raise TunebookError(f"{key}: give a list of values to try, not {values!r}")
    if math.prod(map(len, lists.values())) > MOST_RUNS:
        raise TunebookError(f"this grid has more than the limit of {MOST_RUNS} runs")
    configs = {}
    for values in itertools.product(*lists.values()):
        # NumPy's numbers, as from logspace, become Python's.
        plain = (value.tolist() if hasattr(value, "tolist") else value for value in values)
        changed = revise(config, dict(zip(lists, plain, strict=True)))
        name = ",".join(f"{key}={_word(getattr(changed, key))}" for key in sorted(lists))
        name = name if len(name) <= 200 else f"{name[:190]}-{_digest(name)}"
        configs[name] = revise(changed, {"out": config.out / name})
    return list(configs.values())


def _word(value: object) -> str:
    """Returns a word that is safe in a file name, and differs for two values even without case."""
    text = repr(value).removesuffix(".0").lower() if isinstance(value, int | float | None) else ""
    if text or (
        isinstance(value, str) and re.fullmatch(r"(?!none$)[a-z0-9][a-z0-9_.-]{0,23}", value)
    ):
        return text or str(value)
    words = re.findall(r"[a-z0-9]+", str(value).rpartition("/")[2].lower())
    return f"{'-'.join(words)[:16]}-{_digest(str(value))}"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:6]
