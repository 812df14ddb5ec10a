"""Training a claimed run in a process of its own, which outlives this one."""

import importlib
import io
import marshal
import os
import pickle
import subprocess
import sys
import types
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from tunebook.errors import TunebookError
from tunebook.runs import status
from tunebook.runs.atomic import writing
from tunebook.runs.lock import Lock

# The first process exits at once, so the trainer is nobody's child: editors that end a kernel's
# whole process tree miss it, and it leaves no zombie. It starts a new program, because Metal does
# not work in a process that was only forked.
_DETACH = "import os, sys; os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ)"


def spawn(lock: Lock, code: bytes = b"") -> None:
    """Hands the run and its lock to a new process. `code` is from `pack`, if the run needs any."""
    detach("dispatch", [lock], code)


def pack(make_task: Any) -> bytes:
    """Returns a user's own functions, model and data, with where their modules are imported from.
    These bytes go through a pipe to a process that we start, and never into a file."""
    import cloudpickle

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: object) -> Any:
            """cloudpickle drops a function's file name, without which an error has no lines."""
            if isinstance(value, types.CodeType):
                return marshal.loads, (marshal.dumps(value),)
            return super().reducer_override(value)

    # MLX takes its BLAS when it is first imported, and another would give other bits.
    mlx = sys.modules.get("tunebook.backends.mlx")
    first = [mlx.__name__] if mlx and mlx.BLAS == "OpenBLAS" else []
    pickle.dump(([os.path.abspath(each) for each in sys.path], first), packed := io.BytesIO())
    try:
        Pickler(packed).dump(make_task)
    except (pickle.PicklingError, TypeError, AttributeError, RuntimeError) as error:
        raise TunebookError(
            f"the model, the data or a function cannot be sent to another process ({error}). It "
            "may refer to an open file, a lock or a widget; leave that out, or train here"
        ) from error
    return packed.getvalue()


def unpack(code: bytes) -> Any:
    """Returns what `pack` was given, or None for no bytes."""
    if not code:
        return None
    packed = io.BytesIO(code)
    paths, first = pickle.load(packed)
    sys.path += [each for each in paths if each not in sys.path]
    for name in first:
        importlib.import_module(name)
    return pickle.load(packed)


def detach(module: str, locks: Sequence[Lock], given: bytes = b"") -> None:
    """Runs a module's `main` on these locks. Its argv is a folder and a descriptor for each, and it
    reads `given` as its input. What it prints goes to the first run's log."""
    folder = locks[0].folder
    pairs = [str(part) for lock in locks for part in (lock.folder, lock.descriptor)]
    command, environment = python(f"from tunebook.launch.{module} import main; main()")
    with ExitStack() as cleanup, writing(folder / status.OUTPUT):
        for lock in locks:
            cleanup.enter_context(lock)
        output = cleanup.enter_context((folder / status.OUTPUT).open("ab"))
        launcher = subprocess.run(
            [sys.executable, "-I", "-S", "-c", _DETACH, *command, *pairs],
            input=given,
            stdout=output,
            stderr=output,
            env=environment,
            pass_fds=[lock.descriptor for lock in locks],
            start_new_session=True,  # out of reach of the kernel's interrupt and the terminal's end
        )
    if launcher.returncode:
        raise TunebookError(f"{folder}: training could not start; see {status.OUTPUT} there")


def python(code: str) -> tuple[list[str], dict[str, str]]:
    """Returns the command and the environment for another process that runs this code."""
    # The same Tunebook as here, even where it was found through a change to sys.path.
    code = f"import sys; sys.path.append({str(Path(__file__).parents[2])!r})\n{code}"
    # Jupyter's inline backend is of no use outside a kernel.
    environment = {name: value for name, value in os.environ.items() if name != "MPLBACKEND"}
    if "google.colab" in sys.modules:  # where only the kernel can read the token, a Secret
        from huggingface_hub import get_token

        environment |= {"HF_TOKEN": token} if (token := get_token()) else {}
    # -P: a file of the user's called torch.py or random.py is not ours to import.
    return [sys.executable, "-P", "-u", "-X", "faulthandler", "-c", code], environment
