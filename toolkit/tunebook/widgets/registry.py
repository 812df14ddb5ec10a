"""The instruments that are open. A cell that is run again gets the same one, or each time would add
another that follows the run."""

from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from tunebook.runs.reader import RunReader
from tunebook.widgets.instrument import Instrument

MOST_OPEN = 50
Widget = TypeVar("Widget", bound=Instrument)
# By what they show, with the folders of their runs. Those that were last asked for come last.
opened: dict[tuple[Hashable, tuple[Path, ...]], Any] = {}


def shared(name: Hashable, runs: Sequence[RunReader], make: Callable[[], Widget]) -> Widget:
    """Returns the open instrument of this name for these runs, or a new one. Past the limit, the
    oldest whose runs are idle are closed."""
    key = name, tuple(run.folder for run in runs)
    earlier = opened.pop(key, None)
    opened[key] = widget = earlier if earlier is not None and earlier.comm else make()
    for old in list(opened)[:-MOST_OPEN]:
        if not opened[old].is_live:
            opened.pop(old).close()
    return widget
