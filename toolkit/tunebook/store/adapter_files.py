"""Finding an adapter on disk."""

import io
import os
import re
import zipfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from tunebook.adapters import foreign, peft_format, single_file
from tunebook.adapters.adapter import Adapter
from tunebook.adapters.recognise import PEFT
from tunebook.adapters.tensors import Tensors
from tunebook.core.errors import TunebookError
from tunebook.core.text import parse_json, read_text
from tunebook.store import checkpoints, record
from tunebook.store.reader import RunReader
from tunebook.store.record import DamagedError

MAX_BYTES = 8 << 30
_PICKLED = (".bin", ".ckpt", ".pt", ".pth")
_MEMBER = re.compile(r"(\d{7})_adapter\.safetensors")  # in our checkpoints, and in mflux's

Source = Adapter | str | os.PathLike[str]


def as_adapter(source: Source, whole: bool = True) -> Adapter:
    """Unless it is wanted `whole`, another tool's file is read a layer at a time, as it is used."""
    if isinstance(source, str | os.PathLike):
        return read_any(Path(os.path.expanduser(source)), whole=whole).as_lora()
    if not isinstance(source, Adapter):
        hint = "; resize gives an adapter and its error" * isinstance(source, tuple)
        raise TunebookError(
            f"give an adapter, a run or a path, not a {type(source).__name__}{hint}"
        )
    return source.as_lora()


def _locate(path: Path) -> Path:
    """The adapter's file, if `path` is a folder that holds one and is not a run."""
    if not path.is_dir() or record.is_run(path):
        return path
    found = sorted(path.glob("[!.]*.safetensors"))
    if len(found) != 1:
        raise TunebookError(f"{path}: holds {len(found)} safetensors files; name the adapter's")
    return found[0]


def read_any(path: Path, family: str | None = None, whole: bool = True) -> Adapter:
    """A run's newest, or a checkpoint's; or another tool's file, or the folder that holds one.
    `family` is that of the model that it is to be put on."""
    path = _locate(path)
    if path.is_dir():
        return RunReader(path).adapter()
    if path.suffix.lower() in _PICKLED:
        raise TunebookError(f"{path}: is pickled, and is never opened; give a safetensors file")
    opener: Callable[[], BinaryIO]
    try:
        if path.suffix.lower() == ".safetensors":
            _refuse_large(path, path.stat().st_size)
            is_usual = path.name in (peft_format.WEIGHTS, single_file.DIFFUSERS_NAME)
            opener, name = (
                lambda: path.open("rb"),
                path.absolute().parent.name if is_usual else path.name,
            )
        else:
            raw, name = _unzip(path)
            opener = partial(io.BytesIO, raw)
        tensors = Tensors(opener, str(path))
        if "tunebook" in tensors.notes:
            with opener() as file:
                adapter = Adapter.from_bytes(file.read(), str(path))
        else:
            adapter = foreign.read(tensors, str(path), _peft_config(path, tensors), family)
    except OSError as error:
        raise TunebookError(f"{path}: cannot be read ({error.strerror})") from error
    weights = dict(adapter.weights) if whole else adapter.weights
    return replace(adapter, weights=weights, name=name, sources=(path.absolute(),))


def _peft_config(path: Path, tensors: Tensors) -> dict[str, Any] | None:
    beside = path.with_name(peft_format.CONFIG)
    if not any(key.startswith(PEFT) for key in tensors.shapes) or not beside.exists():
        return None
    try:
        return dict(parse_json(read_text(beside, 16 << 20)))
    except (ValueError, TypeError) as error:
        raise TunebookError(f"{beside}: {error}") from error


def _unzip(path: Path) -> tuple[bytes, str]:
    """A checkpoint's adapter alone, which is a third of it, and what to call it."""
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                found = [match for name in archive.namelist() if (match := _MEMBER.fullmatch(name))]
                if len(found) != 1:
                    raise ValueError(f"it holds {len(found)} adapters")
                _refuse_large(path, archive.getinfo(found[0][0]).file_size)
                return archive.read(found[0][0]), checkpoints.title(path, int(found[0][1]))
        except (TunebookError, MemoryError):
            raise
        except Exception as error:  # zipfile raises a dozen types, according to which byte is wrong
            raise DamagedError(
                f"{path}: cut short, damaged or not a checkpoint ({error})"
            ) from error


def _refuse_large(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise TunebookError(f"{path}: is larger than an adapter's limit of {MAX_BYTES >> 30} GiB")
