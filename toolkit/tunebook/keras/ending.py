"""Learning that `fit` has ended. Keras tells a callback nothing of an error or an interrupt."""

import atexit
import sys
import threading
from collections.abc import Callable
from pathlib import Path

from tunebook.runs import lock


def watch(folder: Path, release: Callable[[], None]) -> Callable[[], None]:
    """Has `release` called once the `fit` that is running cannot be: when its cell or its thread
    ends, when this thread waits for the run or begins it again, or when Python exits.

    Returns a function that takes this back.
    """
    key, ipython = (folder, threading.get_ident()), sys.modules.get("IPython")
    is_main = threading.current_thread() is threading.main_thread()
    shell = ipython.get_ipython() if ipython and is_main else None

    def after_cell(*_: object) -> None:
        release()

    def after(thread: threading.Thread) -> None:
        thread.join()
        release()

    def stop() -> None:
        del lock.by_callback[key]
        atexit.unregister(release)
        if shell:
            shell.events.unregister("post_run_cell", after_cell)

    lock.by_callback[key] = release
    atexit.register(release)
    if shell:
        shell.events.register("post_run_cell", after_cell)
    if not is_main:
        threading.Thread(target=after, args=[threading.current_thread()], daemon=True).start()
    return stop
