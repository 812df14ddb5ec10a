"""Writing an adapter for another library."""

from pathlib import Path

import safetensors

from tunebook.adapters import layout, names, peft_format, single_file
from tunebook.adapters.adapter import Adapter
from tunebook.core.errors import TunebookError, tell, warn
from tunebook.store import atomic

FORMATS = ("peft", "diffusers", "kohya", "comfyui")


def export(adapter: Adapter, out: Path, format: str | None) -> Path:
    """Write the adapter into the folder `out`, and say what loads it. It replaces an earlier export
    and nothing else, and never a file that it was made from.

    For the formats that are one file, `out` may be that file. With no format, it is "diffusers",
    unless peft is the only library known to load the adapter.
    """
    adapter = adapter.as_lora()
    is_known = layout.is_for_a_known_model(adapter)
    if is_pefts := peft_format.is_pefts(adapter):  # as BLIP is, whose parts have a pipeline's names
        is_known &= not any(layer.startswith(names.TEXT_ENCODER) for layer in adapter.alphas)
    if format is None:
        format = "peft" if is_pefts and not is_known and _file(out, "-") != out else "diffusers"
    if format == "peft":
        files = {out / name: raw for name, raw in peft_format.peft_files(adapter).items()}
        marked, readers = out / peft_format.WEIGHTS, "peft's PeftModel.from_pretrained"
    elif format == "diffusers":
        marked = _file(out, single_file.DIFFUSERS_NAME)
        content, readers = single_file.diffusers_file(adapter)
        files = {marked: content}
        if adapter.family not in (None, "ddpm") and "ComfyUI" not in readers:
            readers += '. For ComfyUI, use format "comfyui"'
    elif format in ("kohya", "comfyui"):
        marked = _file(out, f"{out.resolve().name}.safetensors")  # ComfyUI lists adapters by name
        content, readers = single_file.kohya_file(adapter)
        if "ComfyUI" not in readers:
            readers += ". No form of it is known that ComfyUI is sure to read"
        files = {marked: content}
    else:
        raise TunebookError(f'unknown format "{format}"; the formats are {", ".join(FORMATS)}')
    if any(path.exists() for path in files) and not _is_ours(marked):
        raise TunebookError(
            f"{out}: holds an adapter that Tunebook did not export; choose another folder"
        )
    if marked.exists() and any(each.exists() and each.samefile(marked) for each in adapter.sources):
        raise TunebookError(f"{marked}: is where this adapter came from; choose another name")
    if not is_known and (format != "peft" or (adapter.keys and not is_pefts)):
        odd = (layer for layer in adapter.alphas if not names.kinds_with([layer]))
        warn(
            f"{out}: {next(odd, min(adapter.alphas))} is not a layer of a model that Tunebook "
            "knows. Its weights are exact and its names are kept, but other tools may expect others"
        )
    for path, content in files.items():
        atomic.write(path, content)
    tell(f"{out if format == 'peft' else marked}: loads with {readers}")
    return out


def _file(out: Path, name: str) -> Path:
    return out if out.suffix.lower() == ".safetensors" and not out.is_dir() else out / name


def _is_ours(weights: Path) -> bool:
    try:
        with safetensors.safe_open(weights, "numpy") as file:
            return bool((file.metadata() or {}).items() >= peft_format.MARK.items())
    except (OSError, safetensors.SafetensorError):
        return False
