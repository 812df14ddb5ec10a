"""metrics.jsonl: a line for each step and each evaluation, in order of step."""

import json
import os
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tunebook.store.atomic import writing

NAME = "metrics.jsonl"
CURVES = ("fixed_loss", "held_out_loss")

Line = dict[str, Any]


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
        line = json.loads(raw)
    except ValueError:
        return None
    return line if isinstance(line, dict) and isinstance(line.get("step"), int) else None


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
        self._steps: dict[int, Line] = {}
        self._curves: dict[str, dict[int, float]] = {name: {} for name in CURVES}
        self._scores: dict[int, float] = {}
        self._scored_data: int | None = None

    def steps(self) -> dict[int, Line]:
        """The line of each training step, by step."""
        with self._guard:
            self._catch_up()
            return dict(self._steps)

    def curve(self, name: str) -> dict[int, float]:
        with self._guard:
            self._catch_up()
            return dict(self._curves[name])

    def position(self) -> tuple[int, int]:
        """How often the log has been cut, and how much of it there is now."""
        with self._guard:
            self._catch_up()
            return self._cuts, self._offset

    def scores(self) -> dict[int, float]:
        """What "best" goes by: held-out loss if there is any, else fixed-noise loss, since the
        data last changed. Losses on other pictures cannot be compared."""
        with self._guard:
            self._catch_up()
            return dict(self._scores)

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
                self._offset += len(raw)
                self._tail = raw
                self._take(_parse(raw) or {})

    def _take(self, line: Line) -> None:
        if "loss" in line:
            self._steps[line["step"]] = line
        for name in line.keys() & CURVES:
            self._curves[name][line["step"]] = line[name]
        if "fixed_loss" in line:
            if line.get("data") != self._scored_data:
                self._scores, self._scored_data = {}, line.get("data")
            self._scores[line["step"]] = line.get("held_out_loss") or line["fixed_loss"]
