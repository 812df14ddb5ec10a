"""A run's curves and samples as a TensorBoard log."""

import itertools
import os
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tunebook.errors import TunebookError, require
from tunebook.runs import samples
from tunebook.runs.atomic import writing
from tunebook.runs.reader import RunReader
from tunebook.text import ordinary

_SUFFIX = ".tunebook"
_POLL_SECONDS = 2


class TensorboardLog:
    """Writes to `<logdir>/<the run's name>`, in the place of an earlier mirror of the same run."""

    def __init__(self, run: RunReader, logdir: Path) -> None:
        require("tensorboard", "A TensorBoard mirror", "tensorboard")
        self._run = run
        self._owner = f".{zlib.crc32(os.fsencode(run.folder)):08x}{_SUFFIX}"
        if (logdir / run.folder.name).resolve() == run.folder:
            raise TunebookError(f"{logdir}: holds the run itself; choose a folder such as `logs`")
        # Two sweeps have runs of the same name.
        numbered = (f"{run.folder.name} ({number})" for number in itertools.count(2))
        names = itertools.chain([run.folder.name], numbered)
        self.folder = next(
            logdir / name
            for name in names
            if all(path.name.endswith(self._owner) for path in (logdir / name).glob(f"*{_SUFFIX}"))
        )
        self._cuts: int | None = None

    def follow(self) -> None:
        """Keeps up until the run ends, or a newer mirror takes this one's place."""
        while True:
            alive = self._run.status.alive
            if not self.update() or not alive:
                return
            time.sleep(_POLL_SECONDS)

    def update(self) -> bool:
        """Writes what is new. Returns False if the file is gone."""
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.summary.writer.record_writer import RecordWriter

        events: list[Any] = []
        with writing(self.folder):
            if self._cuts is not None and not self._file.exists():
                return False
            if (cuts := self._run.log.position()[0]) != self._cuts:
                self._begin(cuts)
                # A TensorBoard that is open forgets what it had from this step on.
                start = Event(step=0, session_log=SessionLog(status=SessionLog.START))
                events = [Event(wall_time=time.time(), file_version="brain.Event:2"), start]
            with self._file.open("ab") as file:
                records = RecordWriter(file)
                for source in (events, self._scalars(), self._samples()):
                    for event in source:
                        records.write(event.SerializeToString())
        return True

    def _begin(self, cuts: int) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        for earlier in self.folder.glob(f"events.out.tfevents.*{_SUFFIX}"):
            earlier.unlink(missing_ok=True)
        self._file = (
            self.folder / f"events.out.tfevents.{time.time_ns()}.{os.getpid()}{self._owner}"
        )
        self._cuts, self._written, self._sampled = cuts, dict[str, int](), set[int]()

    def _scalars(self) -> Iterator[Any]:
        for name, (steps, values) in self._run.log.numbers().items():
            new, self._written[name] = slice(self._written.get(name, 0), None), len(steps)
            for step, moment, value in zip(*self._timed(steps[new]), values[new], strict=True):
                yield _event(step, moment, tag=name, simple_value=value)

    def _samples(self) -> Iterator[Any]:
        new = [step for step in self._run.sample_steps() if step not in self._sampled]
        files = samples.by_step(self._run.folder) if new else {}
        for step, moment in zip(*self._timed(np.array(new)), strict=True):
            shown = [path for path in files[int(step)] if path.suffix in (".png", ".txt")]
            try:
                values = [_summary(path) for path in shown]
            except FileNotFoundError:
                continue  # the run is going back, and the next update starts again
            self._sampled.add(int(step))
            yield from (_event(step, moment, **value) for value in values)

    def _timed(self, steps: Any) -> tuple[Any, Any]:
        table = self._run.log.table()
        if not len(table["step"]):
            return steps, np.full(len(steps), time.time())
        return steps, np.interp(steps, table["step"], table["time"])


def _event(step: float, moment: float, **value: Any) -> Any:
    from tensorboard.compat.proto.event_pb2 import Event

    return Event(step=int(step), wall_time=moment, summary={"value": [value]})


def _summary(path: Path) -> dict[str, Any]:
    """Returns the fields of a summary that holds a sample's picture or text."""
    tag, content = f"samples{path.stem[7:]}", ordinary(path).read_bytes()
    if path.suffix == ".png":
        return {"tag": tag, "image": {"encoded_image_string": content}}
    indented = b"    " + content.replace(b"\n", b"\n    ")  # so that it is not read as Markdown
    tensor = {"dtype": "DT_STRING", "string_val": [indented]}
    return {"tag": tag, "tensor": tensor, "metadata": {"plugin_data": {"plugin_name": "text"}}}
