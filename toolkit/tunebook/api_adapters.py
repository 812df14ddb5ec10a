"""The functions on adapters that a user calls. Each takes an adapter, a run or a path."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from tunebook.adapters import diff as comparing
from tunebook.adapters import edit
from tunebook.adapters.adapter import Adapter
from tunebook.core.errors import TunebookError
from tunebook.store.adapter_files import Source, as_adapter
from tunebook.store.export import export


def load_adapter(source: Source) -> Adapter:
    """A run's newest, or a checkpoint's; or a peft, diffusers, kohya or mflux file or folder."""
    return as_adapter(source)


def save_adapter(adapter: Source, out: str | os.PathLike[str], format: str | None = None) -> Path:
    """Write it as `Run.export` does, and return `out`. The default format is "diffusers", or "peft"
    for a peft adapter of a model that Tunebook does not know."""
    return export(as_adapter(adapter), Path(os.path.expanduser(out)), format)


def diff(a: Source, b: Source) -> comparing.Difference:
    """Norms, distance and cosine of two adapters' updates, for each layer and in `total`."""
    return comparing.diff(as_adapter(a, whole=False), as_adapter(b, whole=False))


def merge(adapters: Iterable[Source], weights: Iterable[float] | None = None) -> Adapter:
    """The weighted sum of the updates, exactly. A layer's rank is the sum of its ranks."""
    if isinstance(adapters, Adapter | str | os.PathLike) or isinstance(weights, int | float):
        raise TunebookError(
            "give a list of adapters and one of weights, as in merge([a, b], [0.7, 0.3])"
        )
    return edit.merge(list(map(as_adapter, adapters)), None if weights is None else list(weights))


def resize(adapter: Source, rank: int) -> tuple[Adapter, float]:
    """The nearest adapter with no layer above `rank`, and the error as a share of the norm."""
    return edit.resize(as_adapter(adapter), rank)


def scale(adapter: Source, by: float = 1, blocks: Mapping[str, float] | None = None) -> Adapter:
    """Every update times `by`, and times its block's factor; 0 mutes a block."""
    if not isinstance(blocks, Mapping | None):
        raise TunebookError('blocks: give a factor for each, as in {"mid_block": 0}')
    return edit.scale(as_adapter(adapter), by, blocks)
