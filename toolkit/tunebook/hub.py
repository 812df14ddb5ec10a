"""Getting a model's files, and telling whether they are the ones that a run began with."""

import hashlib
import json
import math
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import safetensors

from tunebook.adapters.tensors import open_tensors
from tunebook.backends.memory import naming_exhaustion
from tunebook.errors import TunebookError
from tunebook.text import read_file

# The forms of weights that a run in each precision prefers. Many SDXL repositories have only fp16.
VARIANTS = {
    "float32": ("", "bf16", "fp16"),
    "bfloat16": ("bf16", "fp16", ""),
    "float16": ("fp16", "", "bf16"),
}
_BLOCK, _BLOCKS = 1 << 16, 256


def fetch(
    model: str,
    revision: str | None,
    patterns: Sequence[str],
    is_whole: Callable[[Path], object],
    extra: Sequence[str] = (),
    report: Callable[[int, int], None] | None = None,
) -> tuple[Path, str | None]:
    """Returns a folder with the files that match, and the hub's commit. The network is used only if
    the cached folder is not whole (another program may have fetched just some parts), and then
    `extra` files come too. `report` is told the bytes received and their total."""
    if os.path.isabs(model):
        if not os.path.isdir(model):
            raise TunebookError(f"{model}: no such model folder")
        return Path(model), None

    from huggingface_hub import errors, get_token, snapshot_download

    def download(offline: bool) -> tuple[Path, str]:
        wanted = [*patterns, *(() if offline else extra)]
        folder = Path(
            snapshot_download(
                model,
                revision=revision,
                allow_patterns=wanted,
                local_files_only=offline,
                tqdm_class=_reporting(report) if report else None,
            )
        )
        return folder, folder.name

    try:
        with suppress(errors.LocalEntryNotFoundError):  # also raised for a download cut short
            folder, commit = download(offline=True)
            if is_whole(folder):
                return folder, commit
        return download(offline=False)
    except errors.GatedRepoError as error:
        cure = (
            "your token has no access yet. Accept its terms at {page} with the account that "
            "`hf auth whoami` names, and let the token read gated repositories"
            if get_token()
            else "no token was found. Accept its terms at {page}, then run `hf auth login` or "
            "set HF_TOKEN"
        )
        page = f"https://huggingface.co/{model}"
        raise TunebookError(f"{model}: is gated, and {cure.format(page=page)}") from error
    except Exception as error:  # the hub's own errors, and those of its HTTP client
        cause = str(error).strip().partition("\n")[0]
        raise TunebookError(
            f"{model}: is not a folder here, and cannot be downloaded from the hub ({cause}). "
            "Check the name and the connection; for a private or gated model, run `hf auth login`"
        ) from error


def _reporting(report: Callable[[int, int], None]) -> Any:
    """Returns the hub's progress bar class, made to report about once a second, shown or not."""
    from huggingface_hub.utils.tqdm import tqdm

    # There is a bar for the bytes received and one for those written. Either may be ahead.
    done, reported_at = Counter[int](), -math.inf

    class Bar(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            self._counts_bytes = options.get("unit") == "B"
            super().__init__(*arguments, **options)  # type: ignore[no-untyped-call]

        def update(self, n: int = 1) -> Any:
            nonlocal reported_at
            if self._counts_bytes:
                done[id(self)] += n
                if self.total and time.monotonic() - reported_at > 1:
                    reported_at = time.monotonic()
                    report(min(max(done.values()), self.total), self.total)
            return super().update(n)

    return Bar


@contextmanager
def quiet() -> Iterator[None]:
    """Keeps transformers from drawing its own bars, and from asking for torchvision, which a
    pipeline's import makes it do and which is not needed."""
    from transformers.utils import logging

    level, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    if had_bars:
        logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if had_bars:
            logging.enable_progress_bar()


def load_whole(model_class: Any, folder: Path, **options: Any) -> Any:
    """Loads a model from safetensors with its library's loader. Raises if a weight is missing."""
    try:
        for file in weight_files(folder, options.get("variant") or ""):
            open_tensors(file)
    except TunebookError as error:
        raise TunebookError(f"{folder}: its weights are not whole ({error})") from error
    try:
        with naming_exhaustion("this machine"):
            model, loading = model_class.from_pretrained(
                folder, use_safetensors=True, output_loading_info=True, **options
            )
        if loading["missing_keys"]:  # which the loader fills with random numbers
            raise ValueError(f"{min(loading['missing_keys'])} is missing")
    except (OSError, ValueError, RuntimeError, safetensors.SafetensorError) as error:
        raise TunebookError(f"{folder}: its weights are not whole ({error})") from error
    return model


def weight_patterns(part: str, variant: str = "") -> list[str]:
    """Returns glob patterns for one variant of a part's weights, whole or in shards."""
    stem = f"{part}/*model" + (f".{variant}" if variant else "")
    return [f"{stem}.safetensors", f"{stem}-?????-of-?????.safetensors"]


def weight_files(part: Path, variant: str) -> list[Path]:
    """Returns the weight files in a part's folder. Shards count only if all are there."""
    files = matches(part.parent, weight_patterns(part.name, variant))
    shards = [file for file in files if "-of-" in file.name]
    if shards and len(shards) == int(shards[0].stem[-5:]):
        return shards
    return [file for file in files if file not in shards]


def read_config(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(read_file(path, 16 << 20)))
    except (OSError, ValueError, TypeError) as error:
        raise TunebookError(f"{path}: is missing or cannot be read ({error})") from error


def fingerprint(files: Sequence[Path]) -> str:
    """Returns a hash of each file's size and of up to 16 MiB spread evenly through it.

    Training changes weights throughout a file, so samples tell two models apart without reading
    gigabytes at every resume.
    """
    digest = hashlib.sha256()
    for path in files:
        size = path.stat().st_size
        digest.update(size.to_bytes(8))
        with path.open("rb") as file:
            for offset in range(0, size, max(_BLOCK, size // _BLOCKS)):
                file.seek(offset)
                digest.update(file.read(_BLOCK))
    return digest.hexdigest()


def matches(folder: Path, patterns: Sequence[str], *, hidden: bool = False) -> list[Path]:
    """Returns the files that match. Hidden ones, such as a Mac leaves, count only with `hidden`."""
    found = {path for pattern in patterns for path in folder.glob(pattern)}
    return sorted(path for path in found if path.is_file() and (hidden or path.name[0] != "."))


def has_one_of_each(groups: list[list[str]]) -> Callable[[Path], bool]:
    """Returns a test that a folder has a file of each group of patterns."""
    return lambda folder: all(matches(folder, group) for group in groups)
