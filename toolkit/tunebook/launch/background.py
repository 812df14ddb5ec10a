"""Training a claimed run in a process of its own, which outlives this one."""

import os
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from tunebook.core.errors import TunebookError
from tunebook.store import status
from tunebook.store.atomic import writing
from tunebook.store.lock import Lock

# The first process exits at once, so the trainer is nobody's child: editors that end a kernel's
# whole process tree miss it, and it leaves no zombie. It starts a new program, because Metal does
# not work in a process that was only forked.
_DETACH = "import os, sys; os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ)"


def spawn(lock: Lock) -> None:
    """Hand the run and its lock to a new process."""
    detach("worker", [lock])


def detach(module: str, locks: Sequence[Lock]) -> None:
    """Run a module's `main` on these locks. Its argv is a folder and a descriptor for each.
    What it prints goes to the first run's log."""
    folder = locks[0].folder
    pairs = [str(part) for lock in locks for part in (lock.folder, lock.descriptor)]
    command, environment = python(f"from tunebook.launch.{module} import main; main()")
    with ExitStack() as cleanup, writing(folder / status.OUTPUT):
        for lock in locks:
            cleanup.enter_context(lock)
        output = cleanup.enter_context((folder / status.OUTPUT).open("ab"))
        launcher = subprocess.run(
            [sys.executable, "-I", "-S", "-c", _DETACH, *command, *pairs],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env=environment,
            pass_fds=[lock.descriptor for lock in locks],
            start_new_session=True,  # out of reach of the kernel's interrupt and the terminal's end
        )
    if launcher.returncode:
        raise TunebookError(f"{folder}: training could not start; see {status.OUTPUT} there")


def python(code: str) -> tuple[list[str], dict[str, str]]:
    """The command and the environment for another process that runs this code."""
    # The same Tunebook as here, even where it was found through a change to sys.path.
    code = f"import sys; sys.path.append({str(Path(__file__).parents[2])!r})\n{code}"
    # Jupyter's inline backend is of no use outside a kernel.
    environment = {name: value for name, value in os.environ.items() if name != "MPLBACKEND"}
    if "google.colab" in sys.modules:  # where only the kernel can read the token, a Secret
        from huggingface_hub import get_token

        environment |= {"HF_TOKEN": token} if (token := get_token()) else {}
    # -P: a file of the user's called torch.py or random.py is not ours to import.
    return [sys.executable, "-P", "-u", "-X", "faulthandler", "-c", code], environment
