"""metrics.jsonl: a line for each step and each evaluation, in order of step."""

import json
import math
import os
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic_core import from_json

from tunebook.core.protocols import Arrays
from tunebook.store.atomic import writing

NAME = "metrics.jsonl"
CURVES = ("fixed_loss", "held_out_loss")
_NUMBERS = ("step", "loss", "grad_norm", "learning_rate", "seconds", "time")
_LISTS = ("example", "timestep", "example_loss")

Line = dict[str, Any]
Curve = tuple[NDArray[Any], NDArray[Any]]  # steps, values


def append(folder: Path, line: Mapping[str, Any]) -> None:
    with writing(folder / NAME), (folder / NAME).open("ab") as file:
        file.write(json.dumps(line, allow_nan=False, separators=(",", ":")).encode() + b"\n")


def sync(folder: Path) -> None:
    """Put the log on disk, so that no checkpoint outlives the curve that leads to it."""
    with writing(folder / NAME), (folder / NAME).open("ab") as file:
        os.fsync(file.fileno())


def truncate(folder: Path, last_step: int) -> None:
    """Drop every line after a step, and any half line."""
    if not (folder / NAME).exists():
        return
    with writing(folder / NAME), (folder / NAME).open("r+b") as file:
        end = 0
        for raw in file:
            line = _parse(raw)
            if not raw.endswith(b"\n") or (line and line["step"] > last_step):
                break
            end += len(raw)
        file.truncate(end)


def _parse(raw: bytes) -> Line | None:
    try:
        line = from_json(raw)  # twice as quick as the standard library
    except ValueError:
        return None
    return line if isinstance(line, dict) and isinstance(line.get("step"), int) else None


class _Rows:
    """Rows of numbers that are only added to, so a view of them stays true and costs no copy."""

    def __init__(self, width: int) -> None:
        self.count, self.last = 0, -math.inf
        self._columns = np.empty((width, 0))

    def add(self, row: Sequence[float]) -> None:
        """The first number is the step. Raises ValueError or TypeError for a damaged row."""
        if not math.isfinite(sum(row)) or row[0] <= self.last:
            raise ValueError("not finite, or out of order")
        if not self.count:
            self._columns = np.empty((len(row), 16))
        elif self.count == self._columns.shape[1]:
            self._columns = np.hstack([self._columns, np.empty_like(self._columns)])
        self._columns[:, self.count] = row
        self.count, self.last = self.count + 1, row[0]

    def columns(self) -> NDArray[np.float64]:
        view = self._columns[:, : self.count]
        view.flags.writeable = False
        return view


class Log:
    """Follows a log as it grows, reading only what is new. Threads may share one."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / NAME
        self._guard = threading.Lock()
        self._cuts = self._offset = 0
        self._forget()

    def _forget(self) -> None:
        self._cuts += self._offset > 0
        self._offset = 0
        self._tail = b""
        self._steps = _Rows(len(_NUMBERS) + 1)
        self._curves = {name: _Rows(2) for name in (*CURVES, "score")}
        self._parts = {name: _Rows(1) for name in CURVES}
        self._named: dict[str, _Rows] = {}
        self._scored_data: int | None = None
        self._scores_held_out = False

    def numbers(self) -> dict[str, Curve]:
        """Every curve that the log has, by name."""
        table = self.table()
        is_keras = len(table["step"]) and not table["example"].size
        keys = [key for key in _NUMBERS[1:-1] if key != "grad_norm" or not is_keras]
        curves = {key: (table["step"], table[key]) for key in keys}
        curves |= {name: self.curve(name) for name in CURVES}
        return curves | {name: each for name, each in self.named().items() if name not in curves}

    def table(self) -> Arrays:
        """Read-only floats with a row a training step: `step`, `loss`, `grad_norm`,
        `learning_rate`, `seconds`, `time` and the line's `offset`, each (steps,), and `example`,
        `timestep` and `example_loss`, each (steps, examples in a batch)."""
        with self._guard:
            self._catch_up()
            columns = self._steps.columns()
        names = (*_NUMBERS, "offset")
        lists = (part.T for part in np.split(columns[len(names) :], len(_LISTS)))
        return dict(zip((*names, *_LISTS), (*columns[: len(names)], *lists), strict=True))

    def last_step(self) -> int:
        steps = self.table()["step"]
        return int(steps[-1]) if len(steps) else 0

    def line(self, step: int) -> Line | None:
        """All that was logged of one training step."""
        table = self.table()
        row = np.searchsorted(table["step"], step)
        with suppress(IndexError, OSError), self._path.open("rb") as file:
            file.seek(int(table["offset"][row]))
            line = _parse(file.readline())
            return line if line and line["step"] == step and "loss" in line else None
        return None

    def curve(self, name: str) -> Curve:
        """One of CURVES, or "score", which "best" goes by: held-out loss if there is any, else
        fixed-noise loss, since the data last changed. Losses on other pictures do not compare."""
        with self._guard:
            self._catch_up()
            steps, values = self._curves[name].columns()
        return steps, values

    def parts(self, name: str) -> Curve:
        """Of one of CURVES, where it is a sum: its steps, and (parts, steps)."""
        with self._guard:
            self._catch_up()
            columns = self._parts[name].columns()
        return columns[0], columns[1:]

    def named(self) -> dict[str, Curve]:
        """A Keras model's other metrics, such as accuracy, at the end of each epoch."""
        with self._guard:
            self._catch_up()
            return {name: (*rows.columns(),) for name, rows in self._named.items()}

    def by_step(self, name: str) -> dict[int, float]:
        steps, values = self.curve(name)
        return dict(zip(steps.astype(int).tolist(), values.tolist(), strict=True))

    def position(self) -> tuple[int, int]:
        """How often the log has been cut, and how much of it there is now."""
        with self._guard:
            self._catch_up()
            return self._cuts, self._offset

    def _catch_up(self) -> None:
        try:
            file = self._path.open("rb")
        except FileNotFoundError:
            self._forget()
            return
        with file:
            # A resume cuts the log and writes on. Every line holds the time, so the last line
            # read is still in its place only if nothing before it was cut.
            file.seek(self._offset - len(self._tail))
            if file.read(len(self._tail)) != self._tail:
                self._forget()
                file.seek(0)
            for raw in file:
                if not raw.endswith(b"\n"):
                    break
                # A damaged line costs only itself.
                with suppress(ValueError, TypeError, KeyError, OverflowError):
                    self._take(_parse(raw) or {})
                self._offset += len(raw)
                self._tail = raw

    def _take(self, line: Line) -> None:
        if "loss" in line and "epoch" in line:  # Keras tells no more of a batch
            self._steps.add([*(({"grad_norm": 0} | line)[key] for key in _NUMBERS), self._offset])
        elif "loss" in line:
            examples, losses = line["example"], line["example_loss"]
            timesteps = [0] * len(examples) if "phrase" in line else line["timestep"]
            if len(examples) == len(timesteps) == len(losses) > 0:
                numbers = [line[key] for key in _NUMBERS]
                self._steps.add([*numbers, self._offset, *examples, *timesteps, *losses])
        for name in line.keys() & CURVES:
            self._curves[name].add([line["step"], line[name]])
            if parts := line.get(f"{name}_parts"):
                self._parts[name].add([line["step"], *parts])
        if "fixed_loss" in line:
            self._score(line)
        for name, value in dict(line.get("metrics", {})).items():
            self._named.setdefault(name, _Rows(2)).add([line["step"], value])

    def _score(self, line: Line) -> None:
        is_held_out = "held_out_loss" in line  # Keras may validate only some epochs
        if line.get("data") != self._scored_data or is_held_out > self._scores_held_out:
            self._curves["score"], self._scored_data = _Rows(2), line.get("data")
            self._scores_held_out = is_held_out
        if is_held_out == self._scores_held_out:
            score = line["held_out_loss" if is_held_out else "fixed_loss"]
            self._curves["score"].add([line["step"], score])
