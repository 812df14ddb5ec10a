"""What a run keeps of a pretrained model besides weights: its config and its tokenizer. A merged
export needs them as they were, since a user may have changed either."""

import io
import json
import os
import re
import tempfile
import zipfile
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from tunebook.backends import frameworks
from tunebook.custom.prepared import Prepared
from tunebook.custom.record import CustomRecord
from tunebook.errors import DamagedError
from tunebook.runs import atomic
from tunebook.runs.record import INPUTS
from tunebook.text import downloaded, ordinary

ORIGIN = "origin.json"  # among the files of the config
_MOST_BYTES = 1 << 30
_IN_THE_CACHE = re.compile(r"/models--([^/]+?)--([^/]+)/snapshots/[^/]+/?$")


@dataclass(frozen=True)
class Origin:
    """What a merged export needs that is in no config."""

    name: str  # of the base, on the hub or as a folder; empty if the model was not pretrained
    folder: str  # that folder's whole path, or nothing
    end_tokens: list[int]  # with which the model has learnt to end an answer


def name_of(model: Any, tokenizer: Any) -> str:
    """Returns a pretrained model's name on the hub or its folder, or else nothing."""
    if not type(model).__module__.startswith("mlx_lm."):
        return str(getattr(model, "name_or_path", "") or "")
    name = str(getattr(tokenizer, "name_or_path", ""))  # mlx-lm's model does not know it
    return "/".join(cached.groups()) if (cached := _IN_THE_CACHE.search(name)) else name


def path_of(folder: Path, record: CustomRecord, part: str) -> Path:
    """Returns the file of the "config" or the "tokenizer". Each version of the data and the code
    has its own, so that an earlier checkpoint keeps the names of its classes."""
    return folder / INPUTS / f"{part}_{record.data_version:08x}_{len(record.code_changes)}.zip"


def keep(folder: Path, record: CustomRecord, model: Any, tokenizer: Any, data: object) -> None:
    """Stores the two in a run's folder, as far as there are any and they are new."""
    name, framework = name_of(model, tokenizer), frameworks.name_of(model)
    ends = data.end_tokens() if isinstance(data, Prepared) else []
    origin = Origin(name, os.path.abspath(name) if os.path.isdir(name) else "", ends)
    try:
        files = frameworks.pretrained(framework).config_files(model)
    except (TypeError, ValueError):  # a config that holds a tensor, say, trains all the same
        files = {}
    if files and (name or framework == "torch"):
        files[ORIGIN] = json.dumps(asdict(origin)).encode()
        _store(path_of(folder, record, "config"), files)
    if tokenizer is not None:
        _store(path_of(folder, record, "tokenizer"), files_of(tokenizer))


def is_empty(tokenizer: Any) -> bool:
    """For a model that has no tokenizer's files, transformers makes one that knows no word."""
    return hasattr(tokenizer, "all_special_ids") and len(tokenizer) <= len(
        tokenizer.all_special_ids
    )


def files_of(tokenizer: Any) -> dict[str, bytes]:
    """Returns the files that a tokenizer saves, without any code."""
    with tempfile.TemporaryDirectory() as scratch, atomic.writing(Path(scratch)):
        tokenizer.save_pretrained(scratch)
        files = (path for path in sorted(Path(scratch).rglob("*.*")) if path.suffix != ".py")
        return {path.relative_to(scratch).as_posix(): path.read_bytes() for path in files}


def _store(path: Path, files: Mapping[str, bytes]) -> None:
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in files.items():  # undated, so that the same files are not stored anew
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED, 1)
    if not path.exists() or downloaded(path).read_bytes() != buffer.getvalue():
        atomic.write(path, buffer.getvalue())


def unpack(path: Path, folder: Path) -> None:
    """Writes the files of one of the two into a folder."""
    try:
        with zipfile.ZipFile(ordinary(path)) as archive:
            if sum(member.file_size for member in archive.infolist()) > _MOST_BYTES:
                raise ValueError("it holds over 1 GiB")
            archive.extractall(folder, [n for n in archive.namelist() if not n.endswith(".py")])
    except (zipfile.BadZipFile, ValueError, EOFError) as error:
        raise DamagedError(f"{path}: is damaged ({error})") from error
