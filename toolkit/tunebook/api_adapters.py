"""The functions on adapters that a user calls. Each takes an adapter, a run or a path."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from tunebook.adapters import diff as comparing
from tunebook.adapters import edit
from tunebook.adapters.adapter import Adapter
from tunebook.errors import TunebookError
from tunebook.runs.adapter_files import Source, as_adapter
from tunebook.runs.export import export


def load_adapter(source: Source) -> Adapter:
    """Reads the adapter of a run, a checkpoint, or a peft, diffusers, kohya or mflux file."""
    return as_adapter(source)


def save_adapter(adapter: Source, out: str | os.PathLike[str], format: str | None = None) -> Path:
    """Writes it as `Run.export` does, and returns `out`. The default format is "diffusers", or
    "peft" for a peft adapter of a model that Tunebook does not know."""
    return export(as_adapter(adapter), Path(os.path.expanduser(out)), format)


def diff(a: Source, b: Source) -> comparing.Difference:
    """Returns the norms, distance and cosine of two adapters' updates, by layer and in `total`.

    Example: `tb.diff(run.adapter(50), run.adapter(100)).total.distance`
    """
    return comparing.diff(as_adapter(a, whole=False), as_adapter(b, whole=False))


def merge(adapters: Iterable[Source], weights: Iterable[float] | None = None) -> Adapter:
    """Returns the exact weighted sum of the updates. A layer's rank is the sum of its ranks."""
    if isinstance(adapters, Adapter | str | os.PathLike) or isinstance(weights, int | float):
        raise TunebookError(
            "give a list of adapters and one of weights, as in merge([a, b], [0.7, 0.3])"
        )
    return edit.merge(list(map(_as_lora, adapters)), None if weights is None else list(weights))


def resize(adapter: Source, rank: int) -> tuple[Adapter, float]:
    """Returns the nearest adapter with no layer above `rank`, and its relative error."""
    return edit.resize(_as_lora(adapter), rank)


def scale(adapter: Source, by: float = 1, blocks: Mapping[str, float] | None = None) -> Adapter:
    """Returns the adapter with every update times `by` and its block's factor. 0 mutes a block."""
    if not isinstance(blocks, Mapping | None):
        raise TunebookError('blocks: give a factor for each, as in {"mid_block": 0}')
    return edit.scale(_as_lora(adapter), by, blocks)


def _as_lora(source: Source) -> Adapter:
    return as_adapter(source).as_lora()
