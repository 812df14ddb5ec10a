"""The instruments that are open. A cell that is run again gets the same one, or each time would add
another that follows the run."""

from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from tunebook.runs.reader import RunReader
from tunebook.widgets.instrument import Instrument

MOST_OPEN = 50
Widget = TypeVar("Widget", bound=Instrument)
# By what they show, with their runs' folders and jobs. Those last asked for come last.
opened: dict[tuple[Hashable, tuple[tuple[Path, str], ...]], Any] = {}


def shared(name: Hashable, runs: Sequence[RunReader], make: Callable[[], Widget]) -> Widget:
    """Returns the open instrument of this name for these runs, or a new one. Past the limit, the
    oldest whose runs are idle are closed."""
    # An instrument's buttons depend on the job, and another may have taken the folder over.
    key = name, tuple((run.folder, run.record.kind) for run in runs)
    widget: Widget | None = opened.pop(key, None)
    if widget is None or not widget.comm:
        widget = make()
    else:
        widget.reopen()
    opened[key] = widget
    for old in list(opened)[:-MOST_OPEN]:
        if not opened[old].is_live:
            opened.pop(old).close()
    return widget
