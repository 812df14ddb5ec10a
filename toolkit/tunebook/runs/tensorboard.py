"""A run's curves and samples as a TensorBoard log."""

import itertools
import os
import time
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tunebook.errors import TunebookError, require
from tunebook.runs import samples
from tunebook.runs.atomic import writing
from tunebook.runs.reader import RunReader
from tunebook.text import ordinary

_SUFFIX = ".tunebook"
_POLL_SECONDS = 2
_POINTS_AT_A_TIME = 50_000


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
                for event in events:
                    records.write(event.SerializeToString())
                file.writelines(self._scalars())
                for event in self._samples():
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

    def _scalars(self) -> Iterator[bytes]:
        """Yields the records of the curves' new points."""
        for name, (steps, values) in self._run.log.numbers().items():
            first, self._written[name] = self._written.get(name, 0), len(steps)
            for start in range(first, len(steps), _POINTS_AT_A_TIME):
                new = slice(start, start + _POINTS_AT_A_TIME)
                points = _points(name, *self._timed(steps[new]), values[new])
                yield from (_records(list(alike)) for _, alike in itertools.groupby(points, len))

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


def _points(name: str, steps: Any, moments: Any, values: Any) -> Iterator[bytes]:
    """Yields a serialised event for each point of a curve."""
    event = _event(0, 0, tag=name)
    summary = event.summary.value[0]
    for point in zip(steps.astype(int).tolist(), moments.tolist(), values.tolist(), strict=True):
        event.step, event.wall_time, summary.simple_value = point
        yield event.SerializeToString()


def _records(events: Sequence[bytes]) -> bytes:
    """Returns what RecordWriter writes for these events, which have one length. It takes their
    checksums a byte at a time in Python, which is most of the time of a long run's mirror."""
    content = np.frombuffer(b"".join(events), np.uint8).reshape(len(events), -1)
    length = np.array([[content.shape[1]]], "<u8").view(np.uint8)
    header = np.hstack([length, _checksums(length)]).repeat(len(events), axis=0)
    return np.hstack([header, content, _checksums(content)]).tobytes()


def _checksums(rows: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Returns each row's CRC-32C, masked as in a TFRecord, as (rows, 4) bytes."""
    table = np.arange(256, dtype=np.uint32)
    for _ in range(8):
        table = np.where(table & 1, (table >> 1) ^ 0x82F63B78, table >> 1)
    crc = np.full(len(rows), 0xFFFFFFFF, np.uint32)
    for column in rows.T:
        crc = table[(crc ^ column) & 0xFF] ^ (crc >> 8)
    masked = ((~crc >> 15) | (~crc << 17)) + 0xA282EAD8
    return np.asarray(masked, "<u4")[:, None].view(np.uint8)


def _summary(path: Path) -> dict[str, Any]:
    """Returns the fields of a summary that holds a sample's picture or text."""
    tag, content = f"samples{path.stem[7:]}", ordinary(path).read_bytes()
    if path.suffix == ".png":
        return {"tag": tag, "image": {"encoded_image_string": content}}
    indented = b"    " + content.replace(b"\n", b"\n    ")  # so that it is not read as Markdown
    tensor = {"dtype": "DT_STRING", "string_val": [indented]}
    return {"tag": tag, "tensor": tensor, "metadata": {"plugin_data": {"plugin_name": "text"}}}
