"""Writing an adapter for another library."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from tunebook.adapters import layout, names, peft_format, single_file
from tunebook.adapters.adapter import Adapter
from tunebook.adapters.tensors import open_tensors
from tunebook.errors import TunebookError, tell, warn
from tunebook.runs import atomic, card

FORMATS = ("peft", "diffusers", "kohya", "comfyui")
_PEFT_READER = "peft's PeftModel.from_pretrained"
_OTHER_FILES = (".bin", ".ckpt", ".gguf", ".npz", ".pt", ".pth")  # that no export is


class EarlierExportError(TunebookError):
    """An export would replace an earlier one, and was told not to."""


class _Export(NamedTuple):
    files: dict[Path, bytes]
    marked: Path  # the file that says whether an export is Tunebook's
    readers: str


def export(adapter: Adapter, out: Path, format: str | None, *, may_replace: bool = True) -> Path:
    """Writes the adapter and its model card into the folder `out`, and says what loads it. It
    replaces an earlier export and nothing else, and never a file that it was made from.

    For the formats that are one file, `out` may be that file. With no format, it is "diffusers",
    unless peft is the only library known to load the adapter.
    """
    card.check_destination(adapter, out)
    adapter = _without_paths(adapter)
    if out.suffix.lower() in _OTHER_FILES and not out.is_dir():
        raise TunebookError(f"{out}: an export is a folder or a .safetensors file; name one")
    if refusal := adapter.peft_options.get("refusal"):
        raise TunebookError(
            f"{adapter.name}: cannot be exported, since {refusal}. Use `run.load_into(model)`"
        )
    if "weight_names" in adapter.peft_options and format in (None, "peft"):
        _write(adapter, [_folder(out, peft_format.wrapped_files(adapter))], out, True, may_replace)
        return out
    adapter = adapter.as_lora()
    is_known = layout.is_for_a_known_model(adapter)
    if is_pefts := peft_format.is_pefts(adapter):  # as BLIP is, whose parts have a pipeline's names
        is_known &= not any(layer.startswith(names.TEXT_ENCODER) for layer in adapter.alphas)
    if format is None and (adapter.in_full or adapter.buffers):
        format = "peft"
    elif format is None:
        format = "peft" if is_pefts and not is_known and _file(out, "-") != out else "diffusers"
    if experts := layout.experts(adapter):
        adapter.refuse_extras("which cannot be divided among its experts")
    each = experts or {"": adapter}
    exports = [_in_format(own, out, format, expert) for expert, own in each.items()]
    _write(adapter, exports, out, format == "peft", may_replace)
    if not is_known and (format != "peft" or (adapter.keys and not is_pefts)):
        odd = (layer for layer in adapter.alphas if not names.kinds_with([layer]))
        warn(
            f"{out}: {next(odd, min(adapter.alphas))} is not a layer of a model that Tunebook "
            "knows. Its weights are exact and its names are kept, but other tools may expect others"
        )
    return out


def _without_paths(adapter: Adapter) -> Adapter:
    """An export is for sharing, so a base model on this machine keeps only its name."""

    def public(model: str) -> str:
        is_path = re.match(r"[/~\\]|\.\.?[/\\]|[A-Za-z]:[/\\]", model)
        return re.split(r"[/\\]", model.rstrip("/\\"))[-1] if is_path else model

    options, key = dict(adapter.peft_options), "base_model_name_or_path"
    if base := options.get("config", {}).get(key):
        options["config"] = options["config"] | {key: public(base)}
    return replace(adapter, base_model=public(adapter.base_model), peft_options=options)


def _folder(out: Path, files: Mapping[str, bytes]) -> _Export:
    if _file(out, "-") == out:
        raise TunebookError(
            f'{out}: names a file, and format "peft" is a folder of two. Name a folder, or for a '
            'diffusion model choose format "comfyui" or "diffusers"'
        )
    placed = {out / name: raw for name, raw in files.items()}
    return _Export(placed, out / peft_format.WEIGHTS, _PEFT_READER)


def _in_format(adapter: Adapter, out: Path, format: str, expert: str) -> _Export:
    """Every loader takes one expert at a time, so each has a file or a folder with its name."""
    if format == "peft":
        return _folder(out / expert, peft_format.peft_files(adapter))
    if format in FORMATS:
        adapter.refuse_extras(f'which format "{format}" has no place for; use format "peft"')
    if format == "diffusers":
        path = _file(out, single_file.DIFFUSERS_NAME)
        content, readers = single_file.diffusers_file(adapter)
        if adapter.family not in (None, "ddpm") and "ComfyUI" not in readers:
            readers += '. For ComfyUI, use format "comfyui"'
    elif format in ("kohya", "comfyui"):
        path = _file(out, f"{out.resolve().name}.safetensors")  # ComfyUI lists adapters by name
        content, readers = single_file.kohya_file(adapter)
        if "ComfyUI" not in readers:
            readers += ". No form of it is known that ComfyUI is sure to read"
    else:
        raise TunebookError(f'unknown format "{format}"; the formats are {", ".join(FORMATS)}')
    if expert:
        path = path.with_stem(f"{path.stem}_{expert}")
    if expert == layout.EXPERTS[1]:
        readers += ". For the low-noise expert, diffusers needs load_into_transformer_2=True"
    return _Export({path: content}, path, readers)


def _write(
    adapter: Adapter, exports: list[_Export], out: Path, is_folder: bool, may_replace: bool
) -> None:
    for files, marked, _ in exports:
        if any(path.exists() for path in files) and not _is_ours(marked):
            raise TunebookError(
                f"{out}: holds an adapter that Tunebook did not export; choose another folder"
            )
        if marked.exists() and any(s.exists() and s.samefile(marked) for s in adapter.sources):
            raise TunebookError(f"{marked}: is where this adapter came from; choose another name")
    is_one_file = not is_folder and _file(out, "-") == out
    place = out.with_suffix(".md") if is_one_file else out / "README.md"
    taken = [path for each in exports for path in each.files if path.exists()]
    if card.is_card(place):
        taken.append(place)
    if taken and not may_replace:
        raise EarlierExportError(f"{taken[0]}: is there already, from an earlier export")
    for files, marked, readers in exports:
        for path, content in files.items():
            atomic.write(path, content)
        tell(f"{marked.parent if is_folder else marked}: loads with {readers}")
    card.write(adapter, place, exports[-1].readers)


def _file(out: Path, name: str) -> Path:
    return out if out.suffix.lower() == ".safetensors" and not out.is_dir() else out / name


def _is_ours(weights: Path) -> bool:
    try:
        return open_tensors(weights).notes.items() >= peft_format.MARK.items()
    except TunebookError:
        return False
