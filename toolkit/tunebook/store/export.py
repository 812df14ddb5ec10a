"""Writing an adapter for another library."""

from pathlib import Path

import safetensors

from tunebook.adapters import layout, peft_format, single_file
from tunebook.adapters.adapter import Adapter
from tunebook.core.errors import TunebookError, warn
from tunebook.store import atomic

FORMATS = ("peft", "diffusers", "kohya")
_UNTRIED = "its weights are exact, but other tools may expect another name"


def export(adapter: Adapter, out: Path, format: str) -> Path:
    """Write the adapter into the folder `out`. It replaces an earlier export and nothing else, and
    never a file that it was made from.

    For the formats that are one file, `out` may be that file.
    """
    adapter = adapter.as_lora()
    if format == "peft":
        files = {out / name: raw for name, raw in peft_format.peft_files(adapter).items()}
        marked = out / peft_format.WEIGHTS
    elif format == "diffusers":
        marked = _file(out, single_file.DIFFUSERS_NAME)
        files = {marked: single_file.diffusers_file(adapter)}
    elif format == "kohya":
        marked = _file(out, f"{out.resolve().name}.safetensors")  # ComfyUI lists adapters by name
        files = {marked: single_file.kohya_file(adapter)}
    else:
        raise TunebookError(f'unknown format "{format}"; the formats are {", ".join(FORMATS)}')
    if any(path.exists() for path in files) and not _is_ours(marked):
        raise TunebookError(
            f"{out}: holds an adapter that Tunebook did not export; choose another folder"
        )
    if marked.exists() and any(each.exists() and each.samefile(marked) for each in adapter.sources):
        raise TunebookError(f"{marked}: is where this adapter came from; choose another name")
    unknown = next((layer for layer in adapter.alphas if not layout.is_known(layer)), None)
    if unknown and adapter.family is None and format != "peft":  # which takes any model's names
        warn(f"{out}: {unknown} is not a layer of a model that Tunebook knows; {_UNTRIED}")
    for path, content in files.items():
        atomic.write(path, content)
    return out


def _file(out: Path, name: str) -> Path:
    return out if out.suffix.lower() == ".safetensors" and not out.is_dir() else out / name


def _is_ours(weights: Path) -> bool:
    try:
        with safetensors.safe_open(weights, "numpy") as file:
            return bool((file.metadata() or {}).items() >= peft_format.MARK.items())
    except (OSError, safetensors.SafetensorError):
        return False
