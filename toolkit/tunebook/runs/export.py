"""Writing an adapter for another library, with its model card."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from tunebook.adapters import names, peft_format, single_file
from tunebook.adapters.adapter import Adapter
from tunebook.adapters.tensors import open_tensors
from tunebook.errors import TunebookError, tell, warn
from tunebook.runs import atomic, checkpoints
from tunebook.runs import record as records
from tunebook.runs.cards import is_card, merged_files, write_card
from tunebook.runs.paths import as_tuple, config_paths
from tunebook.runs.record import Record
from tunebook.training.kinds import LOKR, LORA

FORMATS = ("peft", "diffusers", "kohya", "comfyui")
MERGED = "merged"  # a format that only a run of `tb.train` has
_PEFT_READER = "peft's PeftModel.from_pretrained"
_OTHER_FILES = (".bin", ".ckpt", ".gguf", ".npz", ".pt", ".pth")  # that no export is
FILE_SUFFIXES = (*_OTHER_FILES, ".safetensors")
# The settings that name a folder in which any picture is taken for an example, or a part of one.
_DATA = ("data", "held_out", "class_data", "masks", "controls")


def refuse_among_data(out: Path, record: Record) -> None:
    """Raises if `out` is in one of a run's data folders, where the next run would train on its
    samples."""
    # A link within the data is followed by training, as is one that leads into it.
    places = {Path(os.path.realpath(path)) for path in (out, *Path(os.path.abspath(out)).parents)}
    recorded = [folder for _, folder in config_paths(record.config, _DATA)]
    recorded += [folder for key in _DATA for folder in as_tuple(record.former_paths.get(key))]
    around = (
        folder
        for folder in recorded
        if any(place.is_relative_to(os.path.realpath(folder)) for place in places)
    )
    # A folder that was renamed or moved is known by its files.
    every = sorted({path for place in places for path in (place, *place.parents)})
    if folder := next(around, None) or record.moved_data(every):
        raise TunebookError(
            f"{out}: is among the training data in {folder}, where the next run would train on "
            "any sample; choose a place outside that folder"
        )


def check_destination(adapter: Adapter, out: Path) -> None:
    """Raises if an export to `out` would lie among the data of a run that the adapter came from."""
    for folder in filter(None, map(checkpoints.home, adapter.sources)):
        if records.is_run(folder):
            refuse_among_data(out, records.read(folder))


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
    unless peft is the only library known to load the adapter as it is.
    """
    check_destination(adapter, out)
    adapter = without_paths(adapter)
    if format == MERGED:
        raise TunebookError(f'{adapter.name}: only `run.export` has format "{MERGED}"')
    if merged_files(out) is not None:
        raise TunebookError(
            f"{out}: holds a merged model, to which transformers would add this adapter once more; "
            "choose another folder"
        )
    if out.suffix.lower() in _OTHER_FILES and not out.is_dir():
        raise TunebookError(f"{out}: an export is a folder or a .safetensors file; name one")
    if refusal := adapter.peft_options.get("refusal"):
        raise TunebookError(
            f"{adapter.name}: cannot be exported, since {refusal}. Use `run.load_into(model)`"
        )
    if "weight_names" in adapter.peft_options and format in (None, "peft"):
        _write(adapter, [_folder(out, peft_format.wrapped_files(adapter))], out, True, may_replace)
        return out
    adapter = adapter.as_layers()
    is_known = names.is_for_a_known_model(adapter)
    if is_pefts := peft_format.is_pefts(adapter):  # as BLIP is, whose parts have a pipeline's names
        is_known &= not any(layer.startswith(names.TEXT_ENCODER) for layer in adapter.alphas)
    if format is None and (adapter.in_full or adapter.buffers):
        format = "peft"
    elif format is None:
        is_lokr = adapter.kind == LOKR and usual_format(adapter) == "peft"
        needs_peft = (is_pefts and not is_known) or (is_lokr and is_known)
        format = "peft" if needs_peft and _file(out, "-") != out else "diffusers"
    if experts := names.experts(adapter):
        adapter.refuse_extras("which cannot be divided among its experts")
    parts = experts or {"": adapter}
    exports = [_in_format(part, out, format, expert) for expert, part in parts.items()]
    _write(adapter, exports, out, format == "peft", may_replace)
    if not is_known and (format != "peft" or (adapter.keys and not is_pefts)):
        odd = (layer for layer in adapter.alphas if not names.namings_with([layer]))
        warn(
            f"{out}: {next(odd, min(adapter.alphas))} is not a layer of a model that Tunebook "
            "knows. Its weights are exact and its names are kept, but other tools may expect others"
        )
    return out


def usual_format(adapter: Adapter) -> str:
    """Returns "peft", or "diffusers" for an adapter with text-encoder layers, since a peft folder
    is for one model."""
    has_encoders = any(layer.startswith(names.TEXT_ENCODER) for layer in adapter.alphas)
    return "diffusers" if has_encoders and not peft_format.is_pefts(adapter) else "peft"


def without_paths(adapter: Adapter) -> Adapter:
    """An export is for sharing, so a base model on this machine keeps only its name."""

    def public(model: str) -> str:
        is_path = re.match(r"[/~\\]|\.\.?[/\\]|[A-Za-z]:[/\\]", model)
        return re.split(r"[/\\]", model.rstrip("/\\"))[-1] if is_path else model

    options, key = dict(adapter.peft_options), "base_model_name_or_path"
    if named := options.get("config", {}).get(key):
        options["config"] = options["config"] | {key: public(named)}
    base = adapter.base if adapter.kind in (None, LORA) else adapter.found_base
    return replace(adapter, base_model=public(adapter.base_model), peft_options=options, base=base)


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
        folder = _folder(out / expert, peft_format.peft_files(adapter))
        is_converted = adapter.kind == LOKR and not peft_format.lokr_factor(adapter)
        return (
            folder._replace(readers=_PEFT_READER + single_file.AS_LORA) if is_converted else folder
        )
    if format in FORMATS:
        adapter.refuse_extras(f'which format "{format}" has no place for; use format "peft"')
    if format == "diffusers":
        path = _file(out, single_file.DIFFUSERS_NAME)
        content, readers = single_file.diffusers_file(adapter)
        if adapter.family in names.FAMILIES and "ComfyUI" not in readers:
            readers += '. For ComfyUI, use format "comfyui"'
    elif format in ("kohya", "comfyui"):
        path = _file(out, f"{out.resolve().name}.safetensors")  # ComfyUI lists adapters by name
        content, readers = single_file.kohya_file(adapter, format == "comfyui")
        if "ComfyUI" not in readers:
            readers += ". No form of it is known that ComfyUI is sure to read"
    else:
        known = ", ".join([*FORMATS, MERGED])
        raise TunebookError(f'unknown format "{format}"; the formats are {known}')
    if expert:
        path = path.with_stem(f"{path.stem}_{expert}")
    if expert == names.EXPERTS[1] and "diffusers'" in readers:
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
    taken = [path for planned in exports for path in planned.files if path.exists()]
    if is_card(place):
        taken.append(place)
    if taken and not may_replace:
        raise EarlierExportError(f"{taken[0]}: is there already, from an earlier export")
    for files, marked, readers in exports:
        for path, content in files.items():
            atomic.write(path, content)
        tell(f"{marked.parent if is_folder else marked}: loads with {readers}")
    write_card(adapter, place, exports[-1].readers)


def _file(out: Path, name: str) -> Path:
    return out if out.suffix.lower() == ".safetensors" and not out.is_dir() else out / name


def _is_ours(weights: Path) -> bool:
    try:
        return open_tensors(weights).notes.items() >= peft_format.MARK.items()
    except TunebookError:
        return False
