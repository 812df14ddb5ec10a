"""Model families, recognised from a model's own files. Importing this loads no framework."""

import importlib
import json
from dataclasses import dataclass
from pathlib import Path

from tunebook.core.errors import TunebookError
from tunebook.core.protocols import Family
from tunebook.models import files

_INDEX = "model_index.json"
# Early repositories keep these at the top; save_pretrained gives each part a folder.
_UNET = ("config.json", "diffusion_pytorch_model*.safetensors*")
_DDPM = (*_UNET, *(f"unet/{name}" for name in _UNET), "scheduler_config.json", "scheduler/*.json")

# Pipeline class: the family's module, and the files that it reads.
_FAMILIES = {
    "DDPMPipeline": ("ddpm", _DDPM),
    "DDIMPipeline": ("ddpm", _DDPM),
}


@dataclass(frozen=True)
class Pretrained:
    """A model whose files are on this machine."""

    folder: Path
    revision: str | None  # the commit, for a model from the hub
    fingerprint: str
    module: str

    def family(self) -> Family:
        family: Family = importlib.import_module(f"{__name__}.{self.module}").load(self.folder)
        return family


def locate(model: str, revision: str | None) -> Pretrained:
    """Find a model by folder or hub name, and download only what its family reads."""
    index, revision = files.fetch(model, revision, [_INDEX])
    try:
        kind = json.loads((index / _INDEX).read_bytes())["_class_name"]
    except (OSError, ValueError, KeyError, TypeError):
        raise TunebookError(
            f"{model}: has no readable {_INDEX}; give a diffusers pipeline, by folder or hub name"
        ) from None
    if kind not in _FAMILIES:
        raise TunebookError(f"{model}: is a {kind}; Tunebook trains {', '.join(_FAMILIES)}")
    module, patterns = _FAMILIES[kind]
    folder, _ = files.fetch(model, revision, patterns)
    return Pretrained(folder, revision, files.fingerprint(folder, patterns), module)
