"""Checkpoints: one uncompressed zip a step, holding all that a resume needs."""

import json
import math
import os
import re
import time
import zipfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO

import numpy as np

from tunebook.adapters.adapter import Adapter
from tunebook.adapters.tensors import load_arrays, write_arrays
from tunebook.errors import DamagedError, TunebookError, amount, warn
from tunebook.runs import atomic, migrate
from tunebook.runs import record as records
from tunebook.runs.job import job_named, job_names
from tunebook.runs.metrics import Curve
from tunebook.runs.record import INPUTS, Record
from tunebook.text import downloaded
from tunebook.training.streams import Floats
from tunebook.training.task import Arrays, State

FORMAT = 1
FOLDER = "_checkpoints"
_FACTS = "checkpoint.json"
# Fields of a State. Each that is not empty is a member.
_OPTIONAL = ("buffers", "unaveraged", "attributes")
# The weights that a full fine-tune began with, against which each layer's movement is measured.
FIRST_WEIGHTS = f"{INPUTS}/first_weights.safetensors"
# Weights hardly compress, though another trainer may deflate the zeros of a first step.
_MOST_INFLATION, _SMALL = 20, 64 << 20
_GLANCE_BYTES = 1 << 14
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


def step_of(name: str) -> int | None:
    """Returns the step of the checkpoint that has this name or path, if it is one's."""
    return int(match[1]) if (match := _NAME.fullmatch(os.path.basename(name))) else None


def listing(folder: Path) -> dict[int, Path]:
    """Returns a run's checkpoint files by step, oldest first."""
    paths = sorted((folder / FOLDER).glob("*.zip"))
    return {step: path for path in paths if (step := step_of(path.name)) is not None}


def home(path: Path) -> Path | None:
    """Returns the run folder that a checkpoint file lies in, if it lies in one."""
    return path.parent.parent if path.parent.name == FOLDER and _NAME.fullmatch(path.name) else None


def title(path: Path, step: int) -> str:
    """Returns what a figure calls a checkpoint."""
    run = home(path.absolute())
    return f"{run.name}, step {step}" if run else path.name


def write(
    folder: Path, step: int, record: Record, state: State, environment: Mapping[str, str]
) -> None:
    adapter = record.adapter(replace(state, alphas=dict(sorted(state.alphas.items()))))
    facts = {"format": FORMAT, "step": step, "environment": dict(environment)}
    members = {f"{step:07d}_optimizer": state.optimizer}
    members |= {name: arrays for name in _OPTIONAL if (arrays := getattr(state, name))}
    with atomic.replacing(path_of(folder, step)) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr(_FACTS, json.dumps(facts, indent=1))
        archive.writestr(records.NAME, records.dump(record, folder))
        with _member(archive, f"{step:07d}_adapter") as member:
            adapter.write(member)
        for name, arrays in members.items():
            with _member(archive, name) as member:
                write_arrays(member, arrays)


def _member(archive: zipfile.ZipFile, name: str) -> IO[bytes]:
    """Opens a new safetensors file, which may grow past the 2 GiB of a plain zip's member."""
    entry = zipfile.ZipInfo(f"{name}.safetensors", time.localtime()[:6])
    return archive.open(entry, "w", force_zip64=True)


@contextmanager
def opened(path: Path) -> Iterator[zipfile.ZipFile]:
    """Opens a checkpoint, and turns any failure to read it into an error that names it."""
    if path.exists() and not path.is_file():  # opening a pipe would wait for ever
        raise TunebookError(f"{path}: cannot be read (it is not an ordinary file)")
    try:
        file = downloaded(path).open("rb")
    except OSError as error:
        raise TunebookError(f"{path}: cannot be read ({error.strerror})") from error
    try:
        with file, zipfile.ZipFile(file) as archive:
            inflated = sum(member.file_size for member in archive.infolist())
            if inflated > max(_MOST_INFLATION * os.fstat(file.fileno()).st_size, _SMALL):
                raise ValueError(f"it would unpack to {amount(inflated)}")
            yield archive
    except (TunebookError, MemoryError):
        raise
    except Exception as error:  # zipfile raises a dozen types, according to which byte is wrong
        raise DamagedError(f"{path}: cut short, damaged or not a checkpoint ({error})") from error


def is_whole(path: Path) -> bool:
    """Returns whether a file passes its zip's checksums. It takes little memory."""
    with suppress(TunebookError), opened(path) as archive:
        return archive.testzip() is None
    return False


def origin(path: Path) -> Path | None:
    """Returns the file of the weights that a checkpoint's run began with, if it has one."""
    run = home(path.absolute())
    return run / FIRST_WEIGHTS if run and (run / FIRST_WEIGHTS).exists() else None


def read(path: Path) -> Checkpoint:
    """Returns a checkpoint whose every byte has passed the zip's checksums."""
    with opened(path) as archive:
        facts = json.loads(archive.read(_FACTS))
        if facts["format"] > FORMAT:
            raise TunebookError(f"{path}: written by a newer Tunebook; upgrade to open it")
        step, environment = facts["step"], facts["environment"]
        record = archive.read(records.NAME)
        weights = archive.read(f"{step:07d}_adapter.safetensors")
        optimizer = _arrays(archive, f"{step:07d}_optimizer.safetensors")
        optional = {
            name: _arrays(archive, member)
            for name in _OPTIONAL
            if (member := f"{name}.safetensors") in archive.namelist()
        }
    adapter = parse_adapter(weights, str(path))
    adapter = replace(adapter, name=title(path, step), origin=origin(path), step=step)
    adapter = replace(adapter, sources=(path.absolute(),))
    return Checkpoint(
        path=path,
        step=step,
        record=records.parse(record, home(path) or path.parent, path),
        adapter=adapter.completed(optional.get("buffers", {})),
        state=State(adapter.weights, optimizer, adapter.alphas, kind=adapter.kind, **optional),
        environment=migrate.upgrade_environment(environment),
    )


def glance(path: Path, names: Collection[str]) -> tuple[str, Floats] | None:
    """Returns the name and the first values of one of these trained weights, if the checkpoint has
    any in float32. It reads little else, and so checks nothing."""
    with opened(path) as archive:
        member = next(name for name in archive.namelist() if name.endswith("_adapter.safetensors"))
        with archive.open(member) as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            wide = [name for name in names if header.get(name, {}).get("dtype") == "F32"]
            if not wide:
                return None
            name = min(wide, key=lambda name: header[name]["data_offsets"])
            start, end = header[name]["data_offsets"]
            file.seek(start, os.SEEK_CUR)
            return name, np.frombuffer(file.read(min(end - start, _GLANCE_BYTES)), "<f4")


def parse_adapter(raw: bytes, name: str) -> Adapter:
    """Returns a checkpoint's adapter. A whole model's has its job's words on how to load it."""
    adapter = Adapter.from_bytes(raw, name, default_family=migrate.FIRST_FAMILY)
    if adapter.kind:
        return adapter
    if not adapter.family or adapter.family not in job_names():
        raise TunebookError(f"{name}: has no adapter's layers, and is not a known job's model")
    return replace(adapter, whole_model=job_named(adapter.family).wording.whole_model)


def _arrays(archive: zipfile.ZipFile, member: str) -> Arrays:
    try:
        return load_arrays(archive.read(member), member)
    except TunebookError as error:  # for `opened` to name the checkpoint, as damaged
        raise ValueError(error) from error


def newest(folder: Path, at_most: float = math.inf) -> Checkpoint | None:
    """Returns the newest checkpoint that is whole, with a warning for each damaged one after it."""
    for path in [path for step, path in listing(folder).items() if step <= at_most][::-1]:
        try:
            return read(path)
        except DamagedError as error:
            warn(f"{error}; going back to before it")
        except TunebookError:
            if os.path.lexists(path):
                raise
            return newest(folder, at_most)  # a live run has pruned it, and so has a newer one
    return None


def best(folder: Path, scores: Curve) -> int | None:
    """Returns the step of the checkpoint with the lowest score."""
    steps, values = scores
    saved = np.isin(steps, list(listing(folder)))
    return int(steps[saved][values[saved].argmin()]) if saved.any() else None


def prune(folder: Path, keep: int, scores: Curve) -> list[Path]:
    """Removes all but the newest `keep` checkpoints and the best one, and returns the removed."""
    spared = best(folder, scores)
    removed = [path for step, path in list(listing(folder).items())[:-keep] if step != spared]
    for path in removed:
        with atomic.writing(path):
            path.unlink()
    return removed
