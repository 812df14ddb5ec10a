"""Model families, recognised from a model's own files. Importing this loads no framework."""

import importlib
import json
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tunebook.adapters.adapter import MIDI
from tunebook.backends.offline import import_bitsandbytes
from tunebook.core.errors import TunebookError, require
from tunebook.core.protocols import Family, Medium
from tunebook.models import files

INDEX = "model_index.json"
_CONFIG = "config.json"
# Early repositories keep these at the top; save_pretrained gives each part a folder.
_UNET = ("config.json", "diffusion_pytorch_model*.safetensors*")
_DDPM = (*_UNET, *(f"unet/{name}" for name in _UNET), "scheduler_config.json", "scheduler/*.json")
_VOCABULARIES = ("tokenizer.json", "vocab.json", "spiece.model")

# Pipeline class: the family's module, and its parts that have weights.
_FAMILIES = {
    "DDPMPipeline": ("ddpm", ()),
    "DDIMPipeline": ("ddpm", ()),
    "StableDiffusionPipeline": ("sd", ("text_encoder", "vae", "unet")),
    "StableDiffusionXLPipeline": ("sdxl", ("text_encoder", "text_encoder_2", "vae", "unet")),
    "FluxPipeline": ("flux", ("text_encoder", "text_encoder_2", "vae", "transformer")),
    "Flux2KleinPipeline": ("flux2", ("text_encoder", "vae", "transformer")),
    "LTXPipeline": ("ltx", ("text_encoder", "vae", "transformer")),
    "WanPipeline": ("wan", ("text_encoder", "vae", "transformer")),
}
_VIDEO = ("ltx", "wan")


@dataclass(frozen=True)
class Pretrained:
    """A model whose files are on this machine."""

    folder: Path
    revision: str | None  # the commit, for a model from the hub
    fingerprint: str
    module: str
    variants: dict[str, str]  # of each part's weights: "", "bf16" or "fp16"

    def family(self) -> Family:
        if self.module != "ddpm":
            require("torch", "A text-to-image model", "transformers")
        import_bitsandbytes()
        family: Family = importlib.import_module(f"{__name__}.{self.module}").load(self)
        return family

    def weights(self, part: str) -> list[Path]:
        return files.weight_files(self.folder / part, self.variants.get(part, ""))


def locate(
    model: str,
    revision: str | None,
    variants: Mapping[str, str] | None = None,
    *,
    weights: bool = True,
    precision: Callable[[], str] = lambda: "float32",
    report: Callable[[str, int, int], None] = lambda *_: None,
) -> Pretrained:
    """Find a model by folder or hub name, and download only what its family reads.

    A run gives the `variants` that it began with, whatever else this machine has. Otherwise a
    download takes the form that suits the run's `precision`, and is told to `report` part by part.
    """
    folder, revision, module, parts = _recognise(model, revision)
    if module == MIDI:
        return _locate_t5(model, revision, folder, weights)
    if not parts:
        return _locate_ddpm(model, revision, folder, weights)
    configs = ["scheduler/scheduler_config.json", *(f"{part}/config.json" for part in parts)]
    tokenizers = [part.replace("text_encoder", "tokenizer") for part in parts if "text" in part]
    needed = [[name] for name in configs]
    needed += [[f"{part}/{name}" for name in _VOCABULARIES] for part in tokenizers]
    patterns = ["scheduler/*.json", "tokenizer*/*", *(f"{part}/*.json" for part in parts)]
    files.fetch(model, revision, patterns, _has_one_of_each(needed))

    # Only files that every copy must have, so that a fuller one is still the same model.
    found, essential = {}, configs
    for part in parts if weights else ():
        wanted = (variants or {}).get(part)
        found[part] = _fetch_weights(model, revision, folder / part, wanted, precision, report)
        essential += files.weight_patterns(part, found[part])
    fingerprint = files.fingerprint(files.matches(folder, essential))
    return Pretrained(folder, revision, fingerprint, module, found)


def lacks_weights(model: str, revision: str | None, variants: Mapping[str, str]) -> bool:
    """Whether `locate` would download weights of a text-to-image or video model."""
    if os.path.isabs(model):
        return False
    folder, _, _, parts = _recognise(model, revision)
    return not all(_on_disk(folder / part, variants.get(part)) for part in parts)


def medium(model: str) -> Medium:
    """What it trains on. Downloads no more than the model's index."""
    module = _recognise(model, None)[2]
    return "midi" if module == MIDI else "video" if module in _VIDEO else "pictures"


def _recognise(model: str, revision: str | None) -> tuple[Path, str | None, str, tuple[str, ...]]:
    folder, revision = files.fetch(
        model, revision, [INDEX], lambda at: (at / INDEX).exists() or _is_t5(at), [_CONFIG]
    )
    if not (folder / INDEX).exists() and _is_t5(folder):
        return folder, revision, MIDI, ()
    try:
        index = json.loads((folder / INDEX).read_bytes())
        module, parts = _FAMILIES.get(index["_class_name"], ("", ()))
    except (OSError, ValueError, KeyError, TypeError):
        raise TunebookError(
            f"{model}: has no readable {INDEX}; give a diffusers pipeline, or for MIDI a T5 "
            "model, by folder or hub name"
        ) from None
    if not module:
        kinds = ", ".join(_FAMILIES)
        raise TunebookError(f"{model}: is a {index['_class_name']}; Tunebook trains {kinds}")
    if index.get("boundary_ratio") or index.get("expand_timesteps"):
        raise TunebookError(f"{model}: is Wan 2.2, and Tunebook trains Wan 2.1")
    return folder, revision, module, parts


def _locate_ddpm(model: str, revision: str | None, folder: Path, weights: bool) -> Pretrained:
    patterns = [name for name in _DDPM if weights or name.endswith(".json")]
    needed = [["scheduler_config.json", "scheduler/*.json"]]
    needed += [[name, f"unet/{name}"] for name in _UNET if name in patterns]
    files.fetch(model, revision, patterns, _has_one_of_each(needed))
    read = files.matches(folder, patterns, hidden=True)  # as stored runs count them
    return Pretrained(folder, revision, files.fingerprint(read), "ddpm", {})


def _is_t5(folder: Path) -> bool:
    with suppress(TunebookError):
        return bool(files.read_config(folder / _CONFIG).get("model_type") == "t5")
    return False


def _locate_t5(model: str, revision: str | None, folder: Path, weights: bool) -> Pretrained:
    tensors = ["model.safetensors", "model-?????-of-?????.safetensors"] * weights
    needed = [[_CONFIG], ["tokenizer.json", "spiece.model"], *filter(None, [tensors])]
    patterns = [name for group in needed for name in group]
    patterns += ["tokenizer_config.json", "model.safetensors.index.json"]
    files.fetch(model, revision, patterns, _has_one_of_each(needed))
    for name in (group[0] for group in needed if not files.matches(folder, group)):
        hint = "; pickled .bin weights are never opened" * (name in tensors)
        raise TunebookError(f"{model}: has no {name}{hint}")
    fingerprint = files.fingerprint(files.matches(folder, [_CONFIG, *tensors]))
    return Pretrained(folder, revision, fingerprint, MIDI, {})


def _has_one_of_each(groups: list[list[str]]) -> Callable[[Path], bool]:
    return lambda folder: all(files.matches(folder, group) for group in groups)


def _on_disk(part: Path, wanted: str | None) -> list[str]:
    choices = files.VARIANTS["float32"] if wanted is None else [wanted]
    return [variant for variant in choices if files.weight_files(part, variant)]


def _fetch_weights(
    model: str,
    revision: str | None,
    part: Path,
    wanted: str | None,
    precision: Callable[[], str],
    report: Callable[[str, int, int], None],
) -> str:
    """The variant that is now on disk: one that was already, or else the best on offer."""
    if present := _on_disk(part, wanted):
        return present[0]
    choices = files.VARIANTS["float32" if part.name == "vae" else precision()]
    for variant in choices if wanted is None else [wanted]:
        patterns = files.weight_patterns(part.name, variant)
        files.fetch(model, revision, patterns, lambda _: False, report=partial(report, part.name))
        if files.weight_files(part, variant):
            return variant
    which = f"the {wanted} weights that the run began with" if wanted else "whole weights"
    raise TunebookError(
        f"{part}: needs {which} in safetensors form; pickled .bin weights are never opened"
    )
