"""metrics.jsonl: a line for each step and each evaluation, in order of step."""

import itertools
import json
import math
import os
import stat
import threading
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, Self

import numpy as np
from numpy.typing import NDArray
from pydantic_core import from_json

from tunebook.errors import DamagedError
from tunebook.runs import cache
from tunebook.runs.atomic import writing
from tunebook.text import ordinary
from tunebook.training.task import Arrays

NAME = "metrics.jsonl"
CURVES = ("fixed_loss", "held_out_loss")
_NUMBERS = ("step", "loss", "grad_norm", "learning_rate", "seconds", "time")
_LISTS_START = len(_NUMBERS) + 1  # in a step's row, after those and its line's offset
_WORTH_CACHING = 4 << 20  # bytes of log, which take about a tenth of a second to parse
# One line with a million examples must not make a small log take all memory. These allow each step
# of a log of any length to be padded to over a thousand examples.
_PADDED_NUMBERS, _PADDED_NUMBERS_A_BYTE = 1 << 24, 32

Line = dict[str, Any]
Curve = tuple[NDArray[Any], NDArray[Any]]  # steps, values


def append(folder: Path, line: Mapping[str, Any]) -> None:
    with writing(folder / NAME), (folder / NAME).open("ab") as file:
        file.write(json.dumps(line, allow_nan=False, separators=(",", ":")).encode() + b"\n")


def sync(folder: Path) -> None:
    """Puts the log on disk, so that no checkpoint outlives the curve that leads to it."""
    with writing(folder / NAME), (folder / NAME).open("ab") as file:
        os.fsync(file.fileno())


def truncate(folder: Path, last_step: int) -> None:
    """Drops every line after a step, and any half line."""
    if not (folder / NAME).exists():
        return
    table = Log(folder).table()
    end = int(table["offset"][table["step"] <= last_step].max(initial=0))
    with writing(folder / NAME), (folder / NAME).open("r+b") as file:
        file.seek(end)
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


def _without_waiting(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NONBLOCK)


def _is_in_place(file: BinaryIO, line: bytes, end: int) -> bool:
    """A resume cuts the log and writes on. Every line holds the time, so one that was read is still
    in its place only if nothing before it was cut."""
    file.seek(end - len(line))
    return file.read(len(line)) == line


def _checksum(file: BinaryIO, end: int) -> int:
    """Returns the CRC-32 of a file's first `end` bytes."""
    file.seek(0)
    checksum = 0
    while chunk := file.read(min(1 << 20, end - file.tell())):
        checksum = zlib.crc32(chunk, checksum)
    return checksum


class _Rows:
    """Rows of numbers that are only added to, so a view of them stays true and costs no copy."""

    def __init__(self, width: int) -> None:
        self.count, self.last = 0, -math.inf
        self._columns = np.empty((width, 0))

    @classmethod
    def of(cls, columns: NDArray[np.float64]) -> Self:
        rows = cls(len(columns))
        if columns.size:
            rows._columns, rows.count, rows.last = columns, columns.shape[1], columns[0, -1]
        return rows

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


class _Steps(_Rows):
    """A row for each training step: its numbers, then several lists with an entry for each of its
    examples. Every list is padded with NaN to the length that the largest step has."""

    def fits(self, row: Sequence[float]) -> bool:
        return len(row) == len(self._columns) or not self.count

    def add_padded(self, row: Sequence[float], lists: int, limit: int) -> None:
        """Adds a row that does not fit as it is. Raises ValueError or TypeError if it is damaged,
        or if padding would bring the table above `limit` numbers."""
        width = max(len(row), len(self._columns))
        if len(row) == _LISTS_START or width * self.count > limit:
            raise ValueError("it has no examples, or too many for this log")
        if not math.isfinite(sum(row)) or row[0] <= self.last:
            raise ValueError("not finite, or out of order")
        if width > len(self._columns):
            self._columns = _padded(self._columns, lists, width)
        self.add([row[0]] * width)  # takes the step's place, since `add` refuses NaN
        self._columns[:, [self.count - 1]] = _padded(np.array([row], float).T, lists, width)


def _padded(columns: NDArray[np.float64], lists: int, width: int) -> NDArray[np.float64]:
    """Returns (numbers, steps) as (width, steps), with NaN at the end of each of its lists."""
    padded = np.full((width, columns.shape[1]), np.nan)
    padded[:_LISTS_START] = columns[:_LISTS_START]
    before, after = (np.split(table[_LISTS_START:], lists) for table in (columns, padded))
    for values, room in zip(before, after, strict=True):
        room[: len(values)] = values
    return padded


class Log:
    """Follows a log as it grows, reading only what is new. A long one's numbers are cached, so
    that the next process goes on from there. Threads may share one."""

    def __init__(self, folder: Path, columns: Sequence[str] = ()) -> None:
        """`columns` names the lists that a job adds to each step, with a number for each
        example."""
        self._path = folder / NAME
        self._lists = ("example", "example_loss", *columns)
        self._entry = cache.path(
            "logs", os.path.abspath(self._path), self._lists, "crc32", "padded", "evaluated"
        )
        self._guard = threading.Lock()
        self._cuts = self._offset = 0
        self._forget()

    def _forget(self) -> None:
        self._cuts += self._offset > 0
        self._offset = self._cached = self._checksum = 0
        self._tail = b""
        self._steps = _Steps(_LISTS_START)
        self._curves = {name: _Rows(2) for name in (*CURVES, "score")}
        self._parts = {name: _Rows(1) for name in CURVES}
        self._named: dict[str, _Rows] = {}
        self._evaluated: list[str] = []  # those of the named curves that evaluations measure
        self._scored_data: int | None = None
        self._scores_held_out = False
        self._has_gradients = True

    def numbers(self) -> dict[str, Curve]:
        """Returns every curve that the log has, by name."""
        table = self.table()
        keys = [key for key in _NUMBERS[1:-1] if key != "grad_norm" or self._has_gradients]
        curves = {key: (table["step"], table[key]) for key in keys}
        curves |= {name: self.curve(name) for name in CURVES}
        return curves | {name: each for name, each in self.named().items() if name not in curves}

    def table(self) -> Arrays:
        """Returns read-only floats with a row a training step: `step`, `loss`, `grad_norm`,
        `learning_rate`, `seconds`, `time` and the line's `offset`, each (steps,); and `example`,
        `example_loss` and the job's columns, each (steps, examples in the largest step). A step
        with fewer examples ends in NaN in all of those, since any integer may be an `example`."""
        with self._guard:
            self._catch_up()
            columns = self._steps.columns()
        names = (*_NUMBERS, "offset")
        lists = (part.T for part in np.split(columns[len(names) :], len(self._lists)))
        return dict(zip((*names, *self._lists), (*columns[: len(names)], *lists), strict=True))

    def last_step(self) -> int:
        steps = self.table()["step"]
        return int(steps[-1]) if len(steps) else 0

    def line(self, step: int) -> Line | None:
        """Returns all that was logged of one training step."""
        table = self.table()
        row = np.searchsorted(table["step"], step)
        with suppress(IndexError, OSError), ordinary(self._path).open("rb") as file:
            file.seek(int(table["offset"][row]))
            line = _parse(file.readline())
            return line if line and line["step"] == step and "loss" in line else None
        return None

    def curve(self, name: str) -> Curve:
        """Returns one of CURVES, or "score", which by default decides the best checkpoint. It
        is the held-out loss if there is any, or else the fixed loss, since the data changed."""
        with self._guard:
            self._catch_up()
            steps, values = self._curves[name].columns()
        return steps, values

    def scores(self, since: int) -> Curve:
        """Returns the points of "score" that come after a step."""
        steps, values = self.curve("score")
        return steps[steps > since], values[steps > since]

    def parts(self, name: str) -> Curve:
        """Returns the steps of one of CURVES that is a sum, and its terms as (parts, steps)."""
        with self._guard:
            self._catch_up()
            columns = self._parts[name].columns()
        return columns[0], columns[1:]

    def named(self) -> dict[str, Curve]:
        """Returns the curves of any other metrics, such as accuracy."""
        with self._guard:
            self._catch_up()
            return {name: (*rows.columns(),) for name, rows in self._named.items()}

    def evaluations(self) -> dict[str, Curve]:
        """Returns every curve that evaluations have measured, by name."""
        with self._guard:
            self._catch_up()
            every = {name: self._curves[name] for name in CURVES}
            every |= {name: self._named[name] for name in self._evaluated}
            return {name: (*rows.columns(),) for name, rows in every.items() if rows.count}

    def by_step(self, name: str) -> dict[int, float]:
        steps, values = self.curve(name)
        return dict(zip(steps.astype(int).tolist(), values.tolist(), strict=True))

    def position(self) -> tuple[int, int]:
        """Returns how often the log has been cut, and how much of it there is now."""
        with self._guard:
            self._catch_up()
            return self._cuts, self._offset

    def _catch_up(self) -> None:
        try:
            file = open(self._path, "rb", opener=_without_waiting)  # noqa: SIM115
        except FileNotFoundError:
            self._forget()
            return
        with file:
            if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                raise DamagedError(f"{self._path}: is a pipe or a device, and not a log")
            if not _is_in_place(file, self._tail, self._offset):
                self._forget()
            if not self._offset and os.fstat(file.fileno()).st_size > _WORTH_CACHING:
                self._recall(file)
            file.seek(self._offset)
            for raw in file:
                if not raw.endswith(b"\n"):
                    break
                # A damaged line costs only itself.
                with suppress(ValueError, TypeError, KeyError, OverflowError):
                    self._take(_parse(raw) or {})
                self._offset += len(raw)
                self._tail, self._checksum = raw, zlib.crc32(raw, self._checksum)
        if self._offset - self._cached > max(_WORTH_CACHING, self._cached // 8):
            self._remember()

    def _groups(self) -> dict[str, dict[str, _Rows]]:
        return {"curve": self._curves, "parts": self._parts, "named": self._named}

    def _remember(self) -> None:
        tables = {
            f"{k}/{name}": rows
            for k, group in self._groups().items()
            for name, rows in group.items()
        }
        flags = self._scored_data, self._scores_held_out, self._has_gradients, self._evaluated
        content = [self._offset, self._checksum, self._tail.hex(), list(tables), flags]
        columns = {
            str(at): each.columns() for at, each in enumerate([self._steps, *tables.values()])
        }
        cache.put(self._entry, content, columns)
        self._cached = self._offset

    def _recall(self, file: BinaryIO) -> None:
        if not (found := cache.get(self._entry)):
            return
        (offset, checksum, tail, keys, flags), columns = found
        if _checksum(file, offset) == checksum:  # since then, any part may have been repaired
            self._checksum = checksum
            self._offset, self._cached, self._tail = offset, offset, bytes.fromhex(tail)
            self._scored_data, self._scores_held_out, self._has_gradients, self._evaluated = flags
            self._steps = _Steps.of(columns["0"])
            for at, (group, _, name) in enumerate((key.partition("/") for key in keys), 1):
                self._groups()[group][name] = _Rows.of(columns[str(at)])

    def _take(self, line: Line) -> None:
        if "loss" in line:
            self._has_gradients = "grad_norm" in line
            lists = [line[key] for key in self._lists] if "example" in line else []
            if len(set(map(len, lists))) > 1:
                raise ValueError("its lists differ in length")
            numbers = [line.get(k, 0) if k == "grad_norm" else line[k] for k in _NUMBERS]
            row = [*numbers, self._offset, *itertools.chain(*lists)]
            if self._steps.fits(row):
                self._steps.add(row)
            else:
                limit = _PADDED_NUMBERS + _PADDED_NUMBERS_A_BYTE * self._offset
                self._steps.add_padded(row, len(self._lists), limit)
        for name in line.keys() & CURVES:
            self._curves[name].add([line["step"], line[name]])
            if parts := line.get(f"{name}_parts"):
                self._parts[name].add([line["step"], *parts])
        if line.keys() & CURVES:
            self._score(line)
        for name, value in dict(line.get("metrics", {})).items():
            self._named.setdefault(name, _Rows(2)).add([line["step"], value])
            if "loss" not in line and name not in self._evaluated:
                self._evaluated.append(name)

    def _score(self, line: Line) -> None:
        is_held_out = "held_out_loss" in line  # which some evaluations may lack
        if line.get("data") != self._scored_data or is_held_out > self._scores_held_out:
            self._curves["score"], self._scored_data = _Rows(2), line.get("data")
            self._scores_held_out = is_held_out
        if is_held_out == self._scores_held_out:
            score = line["held_out_loss" if is_held_out else "fixed_loss"]
            self._curves["score"].add([line["step"], score])
