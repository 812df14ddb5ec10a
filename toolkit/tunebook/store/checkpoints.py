"""Checkpoints: one uncompressed zip a step, holding all that a resume needs."""

import json
import os
import re
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import safetensors.numpy

from tunebook.adapters.adapter import Adapter
from tunebook.core.errors import TunebookError, warn
from tunebook.core.protocols import State
from tunebook.store import atomic
from tunebook.store import record as records
from tunebook.store.metrics import Curve
from tunebook.store.record import DamagedError, Record

FORMAT = 1
FOLDER = "_checkpoints"
_FACTS = "checkpoint.json"
_NAME = re.compile(r"(\d{7})_checkpoint\.zip")


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    step: int
    record: Record
    adapter: Adapter
    state: State
    environment: dict[str, str]  # what the bits depend on: versions, device, threads


def path_of(folder: Path, step: int) -> Path:
    return folder / FOLDER / f"{step:07d}_checkpoint.zip"


def listing(folder: Path) -> dict[int, Path]:
    """A run's checkpoint files by step, oldest first."""
    found = ((_NAME.fullmatch(path.name), path) for path in sorted((folder / FOLDER).glob("*.zip")))
    return {int(match[1]): path for match, path in found if match}


def home(path: Path) -> Path | None:
    """The run folder that a checkpoint file lies in, if it lies in one."""
    return path.parent.parent if path.parent.name == FOLDER and _NAME.fullmatch(path.name) else None


def title(path: Path, step: int) -> str:
    """What a figure calls a checkpoint."""
    run = home(path.absolute())
    return f"{run.name}, step {step}" if run else path.name


def write(
    folder: Path, step: int, record: Record, state: State, environment: Mapping[str, str]
) -> None:
    alphas = dict(sorted(state.alphas.items()))
    adapter = Adapter(state.weights, alphas, record.asked.model, record.family, record.trigger)
    facts = {"format": FORMAT, "step": step, "environment": dict(environment)}
    members = {
        _FACTS: json.dumps(facts, indent=1).encode(),
        records.NAME: record.to_bytes(folder),
        f"{step:07d}_adapter.safetensors": adapter.to_bytes(),
        f"{step:07d}_optimizer.safetensors": safetensors.numpy.save(state.optimizer),
    }
    with atomic.replacing(path_of(folder, step)) as file, zipfile.ZipFile(file, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)


def read(path: Path) -> Checkpoint:
    """A checkpoint whose every byte has passed the zip's checksums."""
    try:
        file = path.open("rb")
    except OSError as error:
        raise TunebookError(f"{path}: cannot be read ({error.strerror})") from error
    try:
        with file, zipfile.ZipFile(file) as archive:
            facts = json.loads(archive.read(_FACTS))
            if facts["format"] > FORMAT:
                raise TunebookError(f"{path}: written by a newer Tunebook; upgrade to open it")
            step, environment = facts["step"], facts["environment"]
            record = archive.read(records.NAME)
            weights = archive.read(f"{step:07d}_adapter.safetensors")
            optimizer = safetensors.numpy.load(archive.read(f"{step:07d}_optimizer.safetensors"))
    except (TunebookError, MemoryError):
        raise
    except Exception as error:  # zipfile raises a dozen types, according to which byte is wrong
        raise DamagedError(f"{path}: cut short, damaged or not a checkpoint ({error})") from error
    if "peft" in environment:  # its layers round differently
        environment["the LoRA code"] = "peft's"
    adapter = replace(Adapter.from_bytes(weights, str(path)), name=title(path, step))
    return Checkpoint(
        path=path,
        step=step,
        record=Record.from_bytes(record, home(path) or path.parent, path),
        adapter=adapter,
        state=State(adapter.weights, optimizer, adapter.alphas),
        environment=environment,
    )


def newest(folder: Path) -> Checkpoint | None:
    """The newest checkpoint that is whole, with a warning for each damaged one after it."""
    for path in reversed(listing(folder).values()):
        try:
            return read(path)
        except DamagedError as error:
            warn(f"{error}; going back to before it")
        except TunebookError:
            if os.path.lexists(path):
                raise
            return newest(folder)  # a live run has pruned it, and so has a newer one
    return None


def best(folder: Path, scores: Curve) -> int | None:
    """The step of the checkpoint with the lowest score."""
    steps, values = scores
    saved = np.isin(steps, list(listing(folder)))
    return int(steps[saved][values[saved].argmin()]) if saved.any() else None


def prune(folder: Path, keep: int, scores: Curve) -> list[Path]:
    """Remove all but the newest `keep` checkpoints and the best one. Returns what was removed."""
    spared = best(folder, scores)
    removed = [path for step, path in list(listing(folder).items())[:-keep] if step != spared]
    for path in removed:
        with atomic.writing(path):
            path.unlink()
    return removed
