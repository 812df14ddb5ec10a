"""What a Ray cluster has to offer a run, and whether its machines can see the run's files."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tunebook.errors import TunebookError
from tunebook.runs import atomic, cache
from tunebook.runs.paths import config_paths
from tunebook.training.config import TrainingConfig

_PATIENCE_SECONDS = 300


@dataclass(frozen=True)
class Places:
    resource: str  # "GPU" or "CPU"
    each: int  # how many of it a worker gets
    nodes: list[dict[str, Any]]  # those that have it

    @property
    def count(self) -> int:
        return sum(int(node["Resources"][self.resource]) // self.each for node in self.nodes)


def places(config: TrainingConfig) -> Places:
    """Returns a GPU for each worker, or as many cores as every worker can have."""
    alive = [node for node in ray.nodes() if node["Alive"]]

    def having(resource: str) -> list[dict[str, Any]]:
        return [node for node in alive if node["Resources"].get(resource, 0) >= 1]

    if config.device == "cuda" or (config.device == "auto" and having("GPU")):
        return Places("GPU", 1, having("GPU"))
    most = max((int(node["Resources"]["CPU"]) for node in having("CPU")), default=1)
    choices = [Places("CPU", cores, having("CPU")) for cores in range(most, 0, -1)]
    return next((each for each in choices if each.count >= config.workers), choices[-1])


def shared_cache(config: TrainingConfig, nodes: list[dict[str, Any]], marker: Path) -> Path | None:
    """Returns this machine's cache, if the nodes all see it. Raises if one cannot see the files
    that the run trains on, or `marker`, which is in the run's folder."""
    keys = {str(path): key for key, path in config_paths(config)}  # by path
    keys = {path: key for path, key in keys.items() if path[:1] == "/" and os.path.exists(path)}
    witness = cache.folder().absolute() / f".{marker.name}"
    atomic.write(witness, b"")
    try:
        answers = _look(nodes, [str(marker), *keys, str(witness)])
    finally:
        witness.unlink(missing_ok=True)
    ours = sys.modules["tunebook"].__version__
    for node, (version, unseen) in zip(nodes, answers, strict=True):
        name = f"the Ray node {node['NodeManagerHostname']} ({node['NodeManagerAddress']})"
        if version != ours:
            has = f"Tunebook {version}" if version else "no Tunebook"
            raise TunebookError(f"{name} has {has}; install {ours} on every node")
        for path in (path for path in unseen if path != str(witness)):
            key, place = (keys[path], path) if path in keys else ("out", config.out)
            raise TunebookError(
                f"{place}: {name} cannot see it. `{key}` must be on a filesystem "
                "that all nodes share, such as NFS, at the same path on each"
            )
    return None if any(unseen for _, unseen in answers) else witness.parent


def _look(nodes: list[dict[str, Any]], paths: list[str]) -> list[tuple[str, list[str]]]:
    # Defined here, so that it travels whole to a node that has no Tunebook.
    def look() -> tuple[str, list[str]]:
        import importlib
        import time

        try:
            version = importlib.import_module("tunebook").__version__
        except ImportError:
            version = ""
        for _ in range(10):  # a network filesystem takes a moment to show a new file
            if not (unseen := [path for path in paths if not os.path.exists(path)]):
                break
            time.sleep(0.3)
        return version, unseen

    task = ray.remote(num_cpus=0)(look)
    pinned = (NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in nodes)
    asked = [task.options(scheduling_strategy=strategy).remote() for strategy in pinned]
    try:
        return list(ray.get(asked, timeout=_PATIENCE_SECONDS))
    except ray.exceptions.RayError as error:
        raise TunebookError(f"a Ray node did not answer: {error}") from error
