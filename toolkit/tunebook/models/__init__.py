"""Model families, recognised from a model's own files. Importing this loads no framework."""

import importlib
import json
from dataclasses import dataclass
from pathlib import Path

from tunebook.core.errors import TunebookError, require
from tunebook.core.protocols import Family
from tunebook.models import files

INDEX = "model_index.json"
# Early repositories keep these at the top; save_pretrained gives each part a folder.
_UNET = ("config.json", "diffusion_pytorch_model*.safetensors*")
_DDPM = (*_UNET, *(f"unet/{name}" for name in _UNET), "scheduler_config.json", "scheduler/*.json")

# Pipeline class: the family's module, and its parts that have weights.
_FAMILIES = {
    "DDPMPipeline": ("ddpm", ()),
    "DDIMPipeline": ("ddpm", ()),
    "StableDiffusionPipeline": ("sd", ("text_encoder", "vae", "unet")),
    "StableDiffusionXLPipeline": ("sdxl", ("text_encoder", "text_encoder_2", "vae", "unet")),
    "FluxPipeline": ("flux", ("text_encoder", "text_encoder_2", "vae", "transformer")),
    "Flux2KleinPipeline": ("flux2", ("text_encoder", "vae", "transformer")),
}


@dataclass(frozen=True)
class Pretrained:
    """A model whose files are on this machine."""

    folder: Path
    revision: str | None  # the commit, for a model from the hub
    fingerprint: str
    module: str

    def family(self) -> Family:
        if self.module != "ddpm":
            require("torch", "A text-to-image model", "transformers")
        family: Family = importlib.import_module(f"{__name__}.{self.module}").load(self.folder)
        return family


def locate(model: str, revision: str | None, *, weights: bool = True) -> Pretrained:
    """Find a model by folder or hub name, and download only what its family reads."""
    index, revision = files.fetch(model, revision, [INDEX])
    try:
        kind = json.loads((index / INDEX).read_bytes())["_class_name"]
        module, parts = _FAMILIES.get(kind, ("", ()))
    except (OSError, ValueError, KeyError, TypeError):
        raise TunebookError(
            f"{model}: has no readable {INDEX}; give a diffusers pipeline, by folder or hub name"
        ) from None
    if not module:
        raise TunebookError(f"{model}: is a {kind}; Tunebook trains {', '.join(_FAMILIES)}")
    small = ["scheduler/*.json", "tokenizer*/*", *(f"{part}/*.json" for part in parts)]
    patterns = small if parts else [name for name in _DDPM if weights or name.endswith(".json")]
    folder, _ = files.fetch(model, revision, patterns)
    for part in parts if weights else ():
        patterns += _fetch_weights(model, revision, folder / part)
    return Pretrained(folder, revision, files.fingerprint(folder, patterns), module)


def _fetch_weights(model: str, revision: str | None, part: Path) -> list[str]:
    for variant in files.VARIANTS:
        if not files.weight_files(part)[0]:
            files.fetch(model, revision, files.weight_patterns(part.name, variant), cached=False)
    found, variant = files.weight_files(part)
    if not found:
        raise TunebookError(
            f"{part}: needs whole weights in safetensors form; pickled .bin weights are "
            "never opened"
        )
    return files.weight_patterns(part.name, variant)
