"""Starting Ray on this machine, so that it contacts nothing outside."""

import os
import site
import sys
from pathlib import Path

from tunebook.errors import TunebookError, require
from tunebook.runs import atomic

LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # on any system, Ray then uses 127.0.0.1


def start_ray(cpus: int | None = None) -> str:
    """Starts a Ray cluster on this machine, connects to it, and returns its address. It ends with
    this process, or at `ray.shutdown()`. A process that is connected already stays so."""
    require("ray", "A Ray cluster", "ray")
    if cpus is not None and cpus < 1:
        raise TunebookError(f"cpus is a whole number from 1 up, not {cpus}")
    quieten()
    import ray

    if not ray.is_initialized():
        _start(cpus)
    return str(ray.get_runtime_context().gcs_address)


def quieten() -> None:
    """Without Ray's dashboard, Ray Train complains every second. Ray reads this when imported."""
    os.environ.setdefault("RAY_DEDUP_LOGS_SKIP_REGEX", "Failed to query Ray Train Controller")


def _start(cpus: int | None) -> None:
    import ray
    from ray._private import ray_constants
    from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled

    # A head asks cloud metadata addresses where it is, even with usage statistics off, unless its
    # home has this file. It looks after `init` has returned, so the folder must last.
    home = Path.home() / ".ray/tunebook"
    atomic.write(home / "ray_bootstrap_config.yaml", b"{}\n")
    interface = "lo0" if sys.platform == "darwin" else "lo"
    # The same Tunebook as here, even where it was found through a change to sys.path.
    ours = str(Path(__file__).parents[2])
    path = [os.environ.get("PYTHONPATH"), ours * (ours not in site.getsitepackages())]
    for_workers = {
        "HOME": str(Path.home()),
        "PYTHONPATH": os.pathsep.join(filter(None, path)),
        **dict.fromkeys(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], interface),
    }
    for_head = {"HOME": str(home), "PYTHONUSERBASE": site.getuserbase(), **LOOPBACK}
    for_head["RAY_USAGE_STATS_ENABLED"] = "0"
    ensure_token_if_auth_enabled()  # in the user's own home, where whoever connects will look
    if (token := home.parent / "auth_token").exists() and "RAY_AUTH_TOKEN_PATH" not in os.environ:
        for_head["RAY_AUTH_TOKEN_PATH"] = str(token)
    before = {name: os.environ.get(name) for name in for_head}
    os.environ.update(for_head)
    ray_constants.ENABLE_RAY_CLUSTER = False  # LOOPBACK, which Ray read when it was imported
    try:
        ray.init(
            "local",
            num_cpus=cpus,
            resources={"TPU": 0},  # or it would ask a metadata address about them
            include_dashboard=False,
            runtime_env={"env_vars": for_workers},
        )
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
