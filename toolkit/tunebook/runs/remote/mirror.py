"""What a mirror holds: a run's files under their own names, and three that make them one run.

A bucket can neither append to a file nor change two at once. So the log is kept in blocks, and so
is an index that lists each file as it comes or goes. mirror.json says how much of each counts, and
replacing it is the only step that changes the run.
"""

import io
import json
import os
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import BinaryIO

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from tunebook.errors import DamagedError, TunebookError
from tunebook.runs import checkpoints, held_out, samples, scores
from tunebook.runs import record as records
from tunebook.runs.heartbeat import Beat
from tunebook.runs.remote.store import AbsentError, Store, Version, in_parallel
from tunebook.runs.status import RunState

FORMAT = 1
HEAD, LOG, INDEX = "mirror.json", "_log", "_index"
# Checkpoints are looked for first, so that whatever was written before one is found with it.
FOLDERS = (checkpoints.FOLDER, records.INPUTS, samples.FOLDER, held_out.FOLDER, scores.GRIDS_FOLDER)
_OURS = re.compile(rf"{re.escape(records.NAME)}|(?:{'|'.join(FOLDERS)})/\w[\w.=+-]{{0,200}}")
BLOCK = 256 << 10
_MOST_HEAD_BYTES, _MOST_INDEX_BYTES, _MOST_LOG_BYTES = 1 << 20, 1 << 28, 1 << 36

Files = dict[str, Version]
Read = Callable[[int, int], bytes]  # (start, end) within one block


class Written(BaseModel, frozen=True):
    """What status.json has."""

    state: RunState
    message: str
    first_step: int


class Head(BaseModel, frozen=True):
    tunebook_mirror: int = FORMAT
    heartbeat: Beat  # whose `place` is the one folder that may write the mirror
    status: Written
    log_bytes: int = Field(ge=0, le=_MOST_LOG_BYTES)
    index_bytes: int = Field(ge=0, le=_MOST_INDEX_BYTES)


def is_ours(name: str) -> bool:
    """Returns whether a run has files of this name. No other is sent, and no other fetched."""
    return bool(_OURS.fullmatch(name))


def is_mirror(folder: str | os.PathLike[str]) -> bool:
    return os.path.isfile(os.path.join(folder, HEAD))


def read_head(store: Store) -> Head | None:
    if (raw := store.find(HEAD, _MOST_HEAD_BYTES)) is None:
        return None
    try:
        if json.loads(raw)["tunebook_mirror"] > FORMAT:
            raise TunebookError(f"{store.url}: written by a newer Tunebook; upgrade to open it")
        return Head.model_validate_json(raw)
    except (ValueError, KeyError, TypeError, RecursionError):
        raise DamagedError(
            f"{store.url}/{HEAD}: damaged, or not Tunebook's. Each file in {checkpoints.FOLDER} "
            "there can still be resumed"
        ) from None


def saved_steps(files: Files) -> dict[int, str]:
    """Returns the names of the checkpoints by step, oldest first."""
    names = sorted(name for name in files if name.startswith(checkpoints.FOLDER))
    return {step: name for name in names if (step := checkpoints.step_of(name)) is not None}


class Index:
    """A mirror's list of files, which is read on from where it was left."""

    _LINE = TypeAdapter(tuple[str, Version | None])

    def __init__(self, store: Store) -> None:
        self._store, self.content, self.files = store, io.BytesIO(), Files()

    def follow(self, size: int) -> None:
        before = self.size
        kept = follow(self.content, partial(read_block, self._store, INDEX), size)
        self._take(kept if kept == before else 0)

    @property
    def size(self) -> int:
        return self.content.seek(0, os.SEEK_END)

    def with_changes(self, changes: dict[str, Version | None]) -> "Index":
        """Returns a longer index. None is for a file that has gone."""
        if not changes:
            return self
        longer, lines = Index(self._store), (json.dumps(line) + "\n" for line in changes.items())
        longer.content.write(self.content.getvalue() + "".join(lines).encode())
        longer.files = self.files
        longer._take(self.size)
        return longer

    def _take(self, start: int) -> None:
        files = dict(self.files) if start else {}  # another thread may be reading them
        self.content.seek(start)
        for line in self.content:
            if not line.endswith(b"\n"):
                self.content.truncate(self.size - len(line))
                break
            try:
                name, version = self._LINE.validate_json(line)
            except ValidationError:
                raise DamagedError(f"{self._store.url}/{INDEX}: has a damaged line") from None
            if version is None:
                files.pop(name, None)
            elif is_ours(name):
                files[name] = version
        self.files = files


def read_block(store: Store, name: str, start: int, end: int) -> bytes:
    """Returns some bytes of the log or the index. A drive that had not finished syncing when its
    machine went may lack them."""
    number, offset = divmod(start, BLOCK)
    try:
        return store.read(f"{name}/{number:07d}", offset, offset + end - start)
    except AbsentError:
        return b""


def length_of(blocks: dict[str, Version]) -> int:
    """Returns the bytes of a log that can be read without a gap, given a listing of its blocks."""
    length = 0
    while block := blocks.get(f"{length // BLOCK:07d}"):
        length += min(block.size, BLOCK)
        if block.size < BLOCK:
            break
    return length


def write_blocks(store: Store, name: str, file: BinaryIO, start: int, end: int) -> None:
    """Sends each block that has any of these bytes of a file."""
    for first, last in _pieces(start, end):
        number = first // BLOCK
        file.seek(number * BLOCK)
        store.write(f"{name}/{number:07d}", file.read(last - number * BLOCK))


def _pieces(start: int, end: int) -> Iterator[tuple[int, int]]:
    while start < end:
        yield start, (start := min(start - start % BLOCK + BLOCK, end))


def last_line(file: BinaryIO, end: int) -> tuple[bytes, int]:
    """Returns the last whole line within `end` bytes, and where it ends."""
    reach = 1 << 14
    while True:
        file.seek(start := max(end - reach, 0))
        text = file.read(end - start)
        whole = text[: text.rfind(b"\n") + 1]
        if (before := whole.rfind(b"\n", 0, -1) + 1) or not start:
            return whole[before:], start + len(whole)
        reach *= 16


def shared_length(file: BinaryIO, read: Read, size: int) -> int:
    """Returns a length up to which a file and a remote one of `size` bytes are the same. Every line
    holds a time, so one that is in its place vouches for all before it."""
    end, back = min(file.seek(0, os.SEEK_END), size), BLOCK // 16
    while end > 0:
        line, end = last_line(file, end)
        if b"".join(read(*piece) for piece in _pieces(end - len(line), end)) == line:
            return end
        end, back = end - back, back * 4
    return 0


def follow(file: BinaryIO, read: Read, size: int) -> int:
    """Makes a file the same as a remote one of `size` bytes, and returns how much of it stayed."""
    kept = shared_length(file, read, size)
    file.seek(kept)
    file.truncate()
    for start in range(kept, size, 64 * BLOCK):
        pieces = list(_pieces(start, min(start + 64 * BLOCK, size)))
        fetched = in_parallel(lambda piece: read(*piece), pieces)
        for (first, last), content in zip(pieces, fetched, strict=True):
            if file.write(content) < last - first:
                return kept
    return kept
