"""Training a claimed run in a process of its own, which outlives this one."""

import os
import subprocess
import sys
from pathlib import Path

from tunebook.core.errors import TunebookError
from tunebook.store import status
from tunebook.store.atomic import writing
from tunebook.store.lock import Lock

# The first process exits at once, so the trainer is nobody's child: editors that end a kernel's
# whole process tree miss it, and it leaves no zombie.
_DETACH = """
import os
if os.fork():
    os._exit(0)
from tunebook.launch.worker import main
main()
"""


def spawn(lock: Lock) -> None:
    """Hand the run and its lock to a new process."""
    folder = lock.folder
    # The same Tunebook as here, even where it was found through a change to sys.path.
    package_root = str(Path(__file__).parents[2])
    code = f"import sys; sys.path.append({package_root!r})\n{_DETACH}"
    # Jupyter's inline backend is of no use outside a kernel.
    environment = {name: value for name, value in os.environ.items() if name != "MPLBACKEND"}
    # -P: a file of the user's called torch.py or random.py is not ours to import.
    python = [sys.executable, "-P", "-u", "-X", "faulthandler"]
    with lock, writing(folder / status.OUTPUT), (folder / status.OUTPUT).open("ab") as output:
        launcher = subprocess.run(
            [*python, "-c", code, str(folder), str(lock.descriptor)],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env=environment,
            pass_fds=[lock.descriptor],
            start_new_session=True,  # out of reach of the kernel's interrupt and the terminal's end
        )
    if launcher.returncode:
        raise TunebookError(f"{folder}: training could not start; see {status.OUTPUT} there")
