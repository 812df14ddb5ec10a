"""Finding an adapter on disk, and writing it for another library."""

from pathlib import Path

import safetensors

from tunebook.adapters import peft_format
from tunebook.adapters.adapter import Adapter
from tunebook.core.errors import TunebookError
from tunebook.store import atomic, checkpoints

FORMATS = ("peft",)


def read_adapter(path: Path) -> Adapter:
    """The adapter in a checkpoint, or in the safetensors file out of one."""
    if path.suffix.lower() != ".safetensors":
        return checkpoints.read(path).adapter
    try:
        return Adapter.from_bytes(path.read_bytes(), str(path))
    except OSError as error:
        raise TunebookError(f"{path}: cannot be read ({error.strerror})") from error


def export(adapter: Adapter, out: Path, format: str) -> Path:
    """Write the adapter into the folder `out`. It replaces an earlier export and nothing else."""
    if format not in FORMATS:
        raise TunebookError(f'unknown format "{format}"; the formats are {", ".join(FORMATS)}')
    files = peft_format.peft_files(adapter)
    if any((out / name).exists() for name in files) and not _is_ours(out / peft_format.WEIGHTS):
        raise TunebookError(
            f"{out}: holds an adapter that Tunebook did not export; choose another folder"
        )
    for name, content in files.items():
        atomic.write(out / name, content)
    return out


def _is_ours(weights: Path) -> bool:
    try:
        with safetensors.safe_open(weights, "numpy") as file:
            return bool(file.metadata() == peft_format.MARK)
    except (OSError, safetensors.SafetensorError):
        return False
