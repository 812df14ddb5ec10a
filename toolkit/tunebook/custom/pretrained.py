"""What a run keeps of a pretrained model besides weights: its config and its tokenizer. A merged
export needs them as they were, since a user may have changed either."""

import io
import re
import tempfile
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tunebook.backends import frameworks
from tunebook.errors import DamagedError
from tunebook.runs import atomic
from tunebook.runs.record import INPUTS
from tunebook.text import downloaded, ordinary

CONFIG, TOKENIZER = f"{INPUTS}/config.zip", f"{INPUTS}/tokenizer.zip"
_MOST_BYTES = 1 << 30
_IN_THE_CACHE = re.compile(r"/models--([^/]+?)--([^/]+)/snapshots/[^/]+/?$")


def name_of(model: Any, tokenizer: Any) -> str:
    """Returns a model's name on the hub or its folder, or else the name of its class."""
    name = getattr(model, "name_or_path", "")
    if type(model).__module__.startswith("mlx_lm."):  # of which only the tokenizer knows it
        name = str(getattr(tokenizer, "name_or_path", ""))
        if cached := _IN_THE_CACHE.search(name):
            name = "/".join(cached.groups())
    return str(name or type(model).__name__)


def keep(folder: Path, model: Any, tokenizer: Any) -> None:
    """Stores the two in a run's folder, as far as there are any."""
    _store(folder / CONFIG, frameworks.pretrained(frameworks.name_of(model)).config_files(model))
    if tokenizer is not None:
        _store(folder / TOKENIZER, files_of(tokenizer))


def files_of(tokenizer: Any) -> dict[str, bytes]:
    """Returns the files that a tokenizer saves, without any code."""
    with tempfile.TemporaryDirectory() as scratch, atomic.writing(Path(scratch)):
        tokenizer.save_pretrained(scratch)
        files = (path for path in sorted(Path(scratch).rglob("*.*")) if path.suffix != ".py")
        return {path.relative_to(scratch).as_posix(): path.read_bytes() for path in files}


def _store(path: Path, files: Mapping[str, bytes]) -> None:
    if not files:
        return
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
