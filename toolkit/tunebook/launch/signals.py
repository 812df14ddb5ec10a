"""Turning Ctrl-C, Jupyter's interrupt and a shutdown notice into "save, then stop"."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType


@contextmanager
def deferred() -> Iterator[list[int]]:
    """Yields a list that collects stop signals, for the loop to act on between steps.

    A second Ctrl-C interrupts at once. That is safe too; it only loses the unsaved steps.
    """
    received: list[int] = []
    if threading.current_thread() is not threading.main_thread():
        yield received  # Python gives signals to the main thread alone
        return

    def note(number: int, _: FrameType | None) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # nohup means "keep going"
        numbers.append(signal.SIGHUP)
    previous = {number: signal.signal(number, note) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def obey(received: list[int], folder: Path, step: int) -> None:
    """Once all is saved, ends as the signals asked, if there were any."""
    if signal.SIGINT in received:
        raise KeyboardInterrupt(f"{folder}: saved and stopped at step {step}; resume to go on")
    if received:
        raise SystemExit(128 + received[0])
