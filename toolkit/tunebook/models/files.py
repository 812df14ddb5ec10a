"""Getting a model's files, and telling whether they are the ones that a run began with."""

import hashlib
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from tunebook.core.errors import TunebookError

_BLOCK, _BLOCKS = 1 << 16, 256


def fetch(model: str, revision: str | None, patterns: Sequence[str]) -> tuple[Path, str | None]:
    """A folder with the files that match, and the hub's commit. A cached model needs no network."""
    if os.path.isabs(model):
        if not os.path.isdir(model):
            raise TunebookError(f"{model}: no such model folder")
        return Path(model), None

    from huggingface_hub import errors, snapshot_download

    def download(offline: bool) -> tuple[Path, str]:
        wanted = list(patterns)
        folder = Path(
            snapshot_download(
                model, revision=revision, allow_patterns=wanted, local_files_only=offline
            )
        )
        return folder, folder.name

    try:
        with suppress(errors.LocalEntryNotFoundError):  # also raised for a download cut short
            folder, commit = download(offline=True)
            if _matches(folder, patterns):
                return folder, commit
        return download(offline=False)
    except errors.GatedRepoError as error:
        raise TunebookError(
            f"{model}: is gated; accept its terms at https://huggingface.co/{model}, "
            "then run `hf auth login`"
        ) from error
    except Exception as error:  # the hub's own errors, and those of its HTTP client
        cause = str(error).strip().partition("\n")[0]
        raise TunebookError(
            f"{model}: is not a folder here, and cannot be downloaded from the hub ({cause}). "
            "Check the name and the connection; for a private model, run `hf auth login`"
        ) from error


def fingerprint(folder: Path, patterns: Sequence[str]) -> str:
    """A hash of each file's size and of up to 16 MiB spread evenly through it.

    Training changes weights throughout a file, so samples tell two models apart without reading
    gigabytes at every resume.
    """
    digest = hashlib.sha256()
    for path in _matches(folder, patterns):
        size = path.stat().st_size
        digest.update(size.to_bytes(8))
        with path.open("rb") as file:
            for offset in range(0, size, max(_BLOCK, size // _BLOCKS)):
                file.seek(offset)
                digest.update(file.read(_BLOCK))
    return digest.hexdigest()


def _matches(folder: Path, patterns: Sequence[str]) -> list[Path]:
    return sorted({path for pattern in patterns for path in folder.glob(pattern) if path.is_file()})
