"""The call of `fit` that a callback is in. Keras tells a callback neither its arguments nor that an
error or an interrupt has ended it."""

import threading
import time
import traceback
from collections.abc import Callable
from types import FrameType

_POLL_SECONDS = 0.1


def skips_validation() -> bool:
    """Whether it validates only some epochs."""
    return (fit := _frame()) is not None and fit.f_locals.get("validation_freq", 1) != 1


def after_each_epoch(action: Callable[[], None]) -> None:
    """Call this once every callback, wherever it stands in the list, has seen an epoch's end."""
    callbacks = fit.f_locals.get("callbacks") if (fit := _frame()) else None
    if not (tell_all := getattr(type(callbacks), "on_epoch_end", None)):
        return

    def on_epoch_end(*arguments: object, **options: object) -> None:
        tell_all(callbacks, *arguments, **options)
        action()

    callbacks.on_epoch_end = on_epoch_end  # type: ignore[union-attr]


def afterwards(action: Callable[[], None]) -> None:
    """Call this, in another thread, once `fit` has ended in any way."""

    def watch(frame: FrameType) -> None:
        while _is_running(frame):
            time.sleep(_POLL_SECONDS)
        action()

    if fit := _frame():
        threading.Thread(target=watch, args=[fit], name="tunebook-fit", daemon=True).start()


def _frame() -> FrameType | None:
    callers = (frame for frame, _ in traceback.walk_stack(None))
    return next((frame for frame in callers if frame.f_code.co_name == "fit"), None)


def _is_running(frame: FrameType) -> bool:
    """Walking another thread's stack would race with it."""
    try:
        frame.clear()
    except RuntimeError:
        return True
    return False
