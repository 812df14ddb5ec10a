"""Finding an adapter on disk."""

from pathlib import Path

from tunebook.adapters import foreign, peft_format
from tunebook.adapters.adapter import Adapter, metadata_of
from tunebook.core.errors import TunebookError
from tunebook.core.text import parse_json, read_text
from tunebook.store import checkpoints, record
from tunebook.store.reader import RunReader

MAX_BYTES = 8 << 30
_PICKLED = (".bin", ".ckpt", ".pt", ".pth")


def read_own(path: Path) -> Adapter:
    """The adapter of a run folder or a checkpoint, or in the safetensors file out of one."""
    if path.is_dir():
        return RunReader(path).adapter()
    if path.suffix.lower() != ".safetensors":
        return checkpoints.read(path).adapter
    return Adapter.from_bytes(_read(path), str(path))


def read_any(path: Path) -> Adapter:
    """One of ours; or a peft, diffusers or kohya file, or the folder that holds one."""
    if path.is_dir() and not record.is_run(path):
        found = sorted(path.glob("[!.]*.safetensors"))
        if len(found) != 1:
            raise TunebookError(f"{path}: holds {len(found)} safetensors files; name the adapter's")
        path = found[0]
    if path.suffix.lower() in _PICKLED:
        raise TunebookError(f"{path}: is pickled, and is never opened; give a safetensors file")
    if path.is_dir() or path.suffix.lower() != ".safetensors":
        return read_own(path)
    raw = _read(path)
    if "tunebook" in metadata_of(raw):
        return Adapter.from_bytes(raw, str(path))
    config, beside = None, path.with_name(peft_format.CONFIG)
    if b'"base_model.model.' in raw[: 1 << 16] and beside.exists():
        try:
            config = dict(parse_json(read_text(beside, 16 << 20)))
        except (ValueError, TypeError) as error:
            raise TunebookError(f"{beside}: {error}") from error
    return foreign.read(raw, str(path), config)


def _read(path: Path) -> bytes:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise TunebookError(
                f"{path}: is larger than an adapter's limit of {MAX_BYTES >> 30} GiB"
            )
        return path.read_bytes()
    except OSError as error:
        raise TunebookError(f"{path}: cannot be read ({error.strerror})") from error
