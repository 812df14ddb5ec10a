"""A progress bar that can never cost a step."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from tqdm.auto import tqdm

from tunebook.errors import in_a_notebook, printable
from tunebook.runs.status import Status


class _Bar(tqdm):  # type: ignore[misc]
    def display(self, *args: object, **kwargs: object) -> object:
        # Caught this deep because tqdm keeps its global lock if drawing raises.
        with suppress(OSError):
            return super().display(*args, **kwargs)
        return False


@contextmanager
def progress_bar(
    first: int, steps: int | None, name: str, shown: bool, unit: str = "step"
) -> Iterator[Callable[[int, str], None]]:
    """Yields a function that shows a step and a note, or without `steps`, the note alone.

    Failures to print are ignored: Ctrl-C on `tunebook train | tee` closes the pipe, and the step
    must still be saved.
    """
    bar = None
    with suppress(OSError):
        # No smoothing: previews and saves come in bursts, and the time left should include them.
        look = {"desc": printable(name), "unit": unit, "smoothing": 0, "disable": not shown}
        if not in_a_notebook() and not (sys.stderr and sys.stderr.isatty()):
            look |= {"mininterval": 60, "maxinterval": 60}  # a log file keeps every redraw
        if steps is None:
            look |= {"bar_format": "{desc}: {elapsed}{postfix}", "leave": False}
        bar = _Bar(initial=first, total=steps, miniters=0, **look)

    def show(step: int, note: str) -> None:
        if bar is not None:
            bar.set_postfix_str(printable(note), refresh=False)
            bar.update(step - bar.n)

    try:
        yield show
    finally:
        if bar is not None:
            with suppress(OSError):
                bar.close()


@contextmanager
def run_progress(name: str, shown: bool) -> Iterator[Callable[[Status], None]]:
    """Yields a function that shows the status of a run in another process: what it is doing while
    it starts, such as a download, and then its steps."""
    bars: dict[str, Callable[[int, str], None]] = {}

    def show(now: Status) -> None:
        if now.state in ("starting", "running") and now.state not in bars:
            cleanup.close()
            first, steps = (now.step, now.steps) if now.state == "running" else (0, None)
            bars[now.state] = cleanup.enter_context(progress_bar(first, steps, name, shown))
        if "running" in bars:
            bars["running"](now.step, "")
        elif now.state == "starting":
            bars["starting"](0, now.message.partition("\n")[0])

    with ExitStack() as cleanup:
        yield show


def tracked(items: Sequence[Any], label: str, shown: bool) -> Iterator[Any]:
    """Yields the items under a progress bar."""
    with progress_bar(0, len(items), label, shown and bool(items), unit="item") as show:
        for done, item in enumerate(items, 1):
            yield item
            show(done, "")
