"""A progress bar that can never cost a step."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from tqdm.auto import tqdm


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
    """A function that shows a step and a note, or without `steps`, the note alone.

    Failures to print are ignored: Ctrl-C on `tunebook train | tee` closes the pipe, and the step
    must still be saved.
    """
    bar = None
    with suppress(OSError):
        # No smoothing: previews and saves come in bursts, and the time left should include them.
        look = {"desc": name, "unit": unit, "smoothing": 0, "disable": not shown}
        if steps is None:
            look |= {"bar_format": "{desc}: {elapsed}{postfix}", "leave": False}
        bar = _Bar(initial=first, total=steps, miniters=0, **look)

    def show(step: int, note: str) -> None:
        if bar is not None:
            bar.set_postfix_str(note, refresh=False)
            bar.update(step - bar.n)

    try:
        yield show
    finally:
        if bar is not None:
            with suppress(OSError):
                bar.close()
