"""These tests start Ray or a server, or load TensorFlow. `make cluster` runs them, within
tools/offline."""

import importlib
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

import tunebook as tb
from tests.helpers import ROOT, until

# On the second node, reading the inputs of a run called "poisoned" fails once it has begun.
POISON = """
import os, sys
def refuse(event, arguments):
    if event == "open" and "/poisoned/inputs/" in (path := str(arguments[0])):
        if os.path.exists(path.split("/inputs/")[0] + "/_checkpoints"):
            raise ZeroDivisionError("a fault on one node")
sys.addaudithook(refuse)
"""

# `ray start --address` runs only with a switch under which Ray looks for a route to the outside.
JOIN = """
import sys
from ray._private.node import Node
from ray._private.parameter import RayParams
own = {"num_cpus": 1, "resources": {"TPU": 0}, "object_store_memory": 200_000_000}
own |= {"min_worker_port": 0, "max_worker_port": 0, "dashboard_agent_listen_port": 0}
node = Node(RayParams(gcs_address=sys.argv[1], **own), head=False)
sys.stdin.read()
"""


@pytest.fixture(scope="session", autouse=True)
def _offline():
    assert os.environ.get("TUNEBOOK_OFFLINE"), "run these with `make cluster`"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """One process starts the two nodes, and runs all the tests that need them. They come last,
    since idle nodes would slow the other tests."""
    items.sort(key=lambda item: "cluster" in item.fixturenames)
    for item in items:
        if "cluster" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("cluster"))


@pytest.fixture(params=["keras", "tf_keras"])
def keras(request):
    return importlib.import_module(request.param)


def hiding(folder):
    """The start of a command that sees the folder empty. tools/offline gives the right to mount."""
    return ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', str(folder)]


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    """Two nodes with a core each. The second cannot see what is in `private`."""
    import ray

    private, hooks = tmp_path_factory.mktemp("private"), tmp_path_factory.mktemp("hooks")
    (hooks / "sitecustomize.py").write_text(
        (ROOT / "tests/site/sitecustomize.py").read_text() + POISON
    )
    subprocess.run([*hiding(private), "true"], check=True)
    # A process for each group of workers, which waits for a cloud to take a node back.
    os.environ["RAY_TRAIN_ENABLE_PREEMPTION_WATCHER"] = "0"
    address = tb.start_ray(1)
    command = [*hiding(private), sys.executable, "-c", JOIN, address]
    environment = os.environ | {"PYTHONPATH": f"{hooks}:{os.environ['PYTHONPATH']}"}
    try:
        with subprocess.Popen(command, stdin=subprocess.PIPE, env=environment):
            until(lambda: ray.cluster_resources().get("CPU") == 2)
            yield SimpleNamespace(address=address, private=private)
    finally:
        ray.shutdown()
        del os.environ["RAY_TRAIN_ENABLE_PREEMPTION_WATCHER"]
