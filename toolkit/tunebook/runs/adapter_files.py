"""Finding an adapter on disk."""

import io
import os
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from tunebook.adapters import foreign, names, peft_format, single_file
from tunebook.adapters.adapter import PEFT, Adapter
from tunebook.adapters.base_model import Base, BaseSource, as_base
from tunebook.adapters.lazy import in_memory
from tunebook.adapters.tensors import Tensors, load_arrays, open_tensors
from tunebook.errors import TunebookError
from tunebook.runs import checkpoints, record
from tunebook.runs.reader import RunReader
from tunebook.runs.remote.replica import local_path
from tunebook.text import parse_json, read_text
from tunebook.training.task import Arrays

MAX_BYTES = 8 << 30
_PICKLED = (".bin", ".ckpt", ".pt", ".pth")
_MEMBER = re.compile(r"(\d{7})_adapter\.safetensors")  # in our checkpoints, and in mflux's
_BUFFERS = "buffers.safetensors"

Source = Adapter | str | os.PathLike[str]


def as_adapter(source: Source, whole: bool = True, base: BaseSource | None = None) -> Adapter:
    """Returns the adapter that a user gave, itself or by path. Unless it is wanted `whole`, another
    tool's file is read a layer at a time, as it is used. `base` is where its frozen weights are.
    """
    if isinstance(source, str | os.PathLike):
        return read_any(local_path(source), whole=whole, base=base).as_update()
    if not isinstance(source, Adapter):
        hint = "; resize gives an adapter and its error" if isinstance(source, tuple) else ""
        raise TunebookError(
            f"give an adapter, a run or a path, not a {type(source).__name__}{hint}"
        )
    return _on_base(source, as_base(base)).as_update()


def _on_base(adapter: Adapter, base: Base | None) -> Adapter:
    return replace(adapter, base=base) if base else adapter


def _locate(path: Path) -> Path:
    """Returns the adapter's file, if `path` is a folder that holds one and is not a run."""
    if not path.is_dir() or record.is_run(path):
        return path
    found = sorted(path.glob("[!.]*.safetensors"))
    if len(found) != 1:
        raise TunebookError(f"{path}: holds {len(found)} safetensors files; name the adapter's")
    return found[0]


def _experts(folder: Path) -> list[Path]:
    """Returns a folder's high-noise and low-noise adapters, if it holds one of each."""
    if not folder.is_dir():
        return []
    adapters = [*folder.glob("[!.]*.safetensors"), *folder.glob(f"*_noise/{peft_format.WEIGHTS}")]
    found = [
        [path for path in adapters if _names_level(path.relative_to(folder), level)]
        for level in ("high", "low")
    ]
    is_pair = len(adapters) == 2 and list(map(len, found)) == [1, 1] and found[0] != found[1]
    return [paths[0] for paths in found] if is_pair else []


def _names_level(path: Path, level: str) -> bool:
    return not {level, f"{level}noise"}.isdisjoint(re.split(r"[^a-z]+", str(path).lower()))


def read_any(
    path: Path, family: str | None = None, whole: bool = True, base: BaseSource | None = None
) -> Adapter:
    """Reads the adapter of a run, a checkpoint, another tool's file, or a folder with one such
    file or with one for each expert. `family` is that of the model that it is to be put on, and
    `base` is where that model's weights are, which some forms of DoRA cannot be read without."""
    if pair := _experts(path):
        high, low = (read_any(file, "wan", whole, base) for file in pair)
        return replace(names.join_parts(high, low), name=path.absolute().name)
    path, given = _locate(path), as_base(base)
    if path.is_dir():
        return _on_base(RunReader(path).adapter(), given)
    if path.suffix.lower() in _PICKLED:
        raise TunebookError(f"{path}: is pickled, and is never opened; give a safetensors file")
    opener: Callable[[], BinaryIO]
    step, buffers = None, Arrays()
    try:
        if path.suffix.lower() == ".safetensors":
            _refuse_large(path, path.stat().st_size)
            tensors = open_tensors(path)
            is_usual = path.name in (peft_format.WEIGHTS, single_file.DIFFUSERS_NAME)
            opener, name = (
                lambda: path.open("rb"),
                path.absolute().parent.name if is_usual else path.name,
            )
        else:
            raw, buffers, step = _unzip(path)
            opener, name = partial(io.BytesIO, raw), checkpoints.title(path, step)
            tensors = Tensors(opener, str(path))
        if "tunebook" in tensors.notes:
            with opener() as file:
                adapter = checkpoints.parse_adapter(file.read(), str(path)).completed(buffers)
        else:
            adapter = _read_export(path, tensors, family, given)
    except OSError as error:
        raise TunebookError(f"{path}: cannot be read ({error.strerror})") from error
    cure = "give its path to resize, or to merge with a rank, which take a layer at a time"
    return replace(
        adapter,
        weights=in_memory(adapter.weights, str(path), cure) if whole else adapter.weights,
        base=given,
        name=name,
        sources=(path.absolute(),),
        origin=checkpoints.origin(path),
        step=step,
    )


def _read_export(path: Path, tensors: Tensors, family: str | None, base: Base | None) -> Adapter:
    """Reads another tool's file, or an export of ours with what that holds besides LoRA."""
    config = _peft_config(path, tensors)
    trained, buffers = peft_format.take_extras(tensors, str(path))
    # Only its name says which of a base model's two experts a file is for.
    named = Path(path.parent.name) if path.name == peft_format.WEIGHTS else Path(path.name)
    prefix = f"{names.SECOND_EXPERT}." if _names_level(named, "low") else ""
    adapter = foreign.read(tensors, str(path), config, family, base, prefix)
    if not trained and not buffers:
        return adapter
    options = {**adapter.peft_options, "modules_to_save": (config or {}).get("modules_to_save")}
    weights = {**adapter.weights, **trained}
    return replace(adapter, weights=weights, buffers=buffers, peft_options=options)


def _peft_config(path: Path, tensors: Tensors) -> dict[str, Any] | None:
    beside = path.with_name(peft_format.CONFIG)
    if not any(key.startswith(PEFT) for key in tensors.shapes) or not beside.exists():
        return None
    try:
        return dict(parse_json(read_text(beside, 16 << 20)))
    except (ValueError, TypeError) as error:
        raise TunebookError(f"{beside}: {error}") from error


def _unzip(path: Path) -> tuple[bytes, Arrays, int]:
    """Returns a checkpoint's adapter, its buffers and its step. The rest is twice their size."""
    with checkpoints.opened(path) as archive:
        found = [match for name in archive.namelist() if (match := _MEMBER.fullmatch(name))]
        if len(found) != 1:
            raise ValueError(f"it holds {len(found)} adapters")
        _refuse_large(path, archive.getinfo(found[0][0]).file_size)
        has_buffers = _BUFFERS in archive.namelist()
        buffers = load_arrays(archive.read(_BUFFERS), str(path)) if has_buffers else {}
        return archive.read(found[0][0]), buffers, int(found[0][1])


def _refuse_large(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise TunebookError(f"{path}: is larger than an adapter's limit of {MAX_BYTES >> 30} GiB")
