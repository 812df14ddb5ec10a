"""These tests start Ray or load TensorFlow. `make cluster` runs them, within tools/offline."""

import os
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.helpers import until

# On the second node, reading the inputs of a run called "poisoned" fails once it has begun.
POISON = """
import os, sys
def refuse(event, arguments):
    if event == "open" and "/poisoned/inputs/" in (path := str(arguments[0])):
        if os.path.exists(path.split("/inputs/")[0] + "/_checkpoints"):
            raise ZeroDivisionError("a fault on one node")
sys.addaudithook(refuse)
"""


@pytest.fixture(scope="session", autouse=True)
def _offline():
    assert os.environ.get("TUNEBOOK_OFFLINE"), "run these with `make cluster`"


def hiding(folder):
    """The start of a command that sees the folder empty, if the system allows that."""
    script = ["sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', str(folder)]
    command = ["unshare", "--mount", *script]
    is_allowed = sys.platform == "linux" and not subprocess.run([*command, "true"]).returncode
    return command if is_allowed else []


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    """Two nodes with a core each. The second cannot see what is in `private`."""
    import ray

    private, hooks = tmp_path_factory.mktemp("private"), tmp_path_factory.mktemp("hooks")
    (hooks / "sitecustomize.py").write_text(POISON)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    address, apart = f"127.0.0.1:{port}", hiding(private)
    start = [Path(sys.executable).with_name("ray"), "start", "--block", "--num-cpus=1"]
    start += ['--resources={"TPU": 0}', "--object-store-memory=200000000"]
    start += ["--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"]

    with ExitStack() as cleanup:
        cleanup.enter_context(pytest.MonkeyPatch.context()).setenv("RAY_AUTH_TOKEN", "a test's own")

        def node(command, **environment):
            process = cleanup.enter_context(subprocess.Popen(command, env=os.environ | environment))
            cleanup.callback(process.terminate)

        node([*start, "--head", f"--port={port}", "--include-dashboard=false"])
        node([*apart, *start, f"--address={address}"], PYTHONPATH=str(hooks))
        ray.init(address, log_to_driver=False)
        cleanup.callback(ray.shutdown)
        until(lambda: ray.cluster_resources().get("CPU") == 2)
        yield SimpleNamespace(address=address, private=private if apart else None)
