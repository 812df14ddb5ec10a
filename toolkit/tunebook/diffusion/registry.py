"""Which family trains each class of pipeline. Importing this loads no framework.

Only a model's own index chooses among these. A run folder just names its family, for display.
"""

import importlib
import os
import sys
from collections.abc import Callable
from functools import lru_cache, partial
from importlib.metadata import EntryPoints, entry_points

from tunebook.diffusion.family import Family, Pretrained, Registration
from tunebook.errors import TunebookError
from tunebook.launch import inherited

ENTRY_POINTS = "tunebook.families"  # each is named for a pipeline's class, and registers on import
_PREFIX = "family of "


def _load(module: str, source: Pretrained) -> Family:
    family: Family = importlib.import_module(f"tunebook.diffusion.families.{module}").load(source)
    return family


def _ours(module: str, *parts: str, **traits: bool) -> Registration:
    return Registration(partial(_load, module), parts, **traits)  # type: ignore[arg-type]


_USUAL = ("text_encoder", "vae", "transformer")
_FLUX = _ours("flux", "text_encoder_2", *_USUAL)
_QWEN_IMAGE = _ours("qwen_image", *_USUAL, overflows_float16=True)
_BUILT_IN = {
    "DDPMPipeline": _ours("ddpm"),
    "DDIMPipeline": _ours("ddpm"),
    "StableDiffusionPipeline": _ours("sd", "text_encoder", "vae", "unet"),
    "StableDiffusionXLPipeline": _ours("sdxl", "text_encoder", "text_encoder_2", "vae", "unet"),
    "FluxPipeline": _FLUX,
    "FluxKontextPipeline": _FLUX,
    "Flux2KleinPipeline": _ours("flux2", *_USUAL),
    "ZImagePipeline": _ours("z_image", *_USUAL, overflows_float16=True),
    "QwenImagePipeline": _QWEN_IMAGE,
    "QwenImageEditPipeline": _QWEN_IMAGE,
    "QwenImageEditPlusPipeline": _QWEN_IMAGE,
    "LTXPipeline": _ours("ltx", *_USUAL, is_video=True),
    "WanPipeline": _ours("wan", *_USUAL, is_video=True),
    "WanImageToVideoPipeline": _ours("wan", *_USUAL, "image_encoder", is_video=True),
}


def _installed() -> EntryPoints:
    """A search reads a file of every package, so it is repeated only after an install."""
    return _search(
        tuple((each, os.path.getmtime(each)) for each in sys.path if os.path.exists(each))
    )


@lru_cache(maxsize=1)
def _search(_folders: object) -> EntryPoints:
    return entry_points(group=ENTRY_POINTS)


def add(pipeline: str, registration: Callable[[], Registration]) -> None:
    """Adds a user's family. It is asked for at each use, since a cell may have changed its code."""
    inherited.offer(_PREFIX + pipeline, registration)


def find(pipeline: str) -> Registration | None:
    """Returns the user's family for a pipeline, or else an installed package's, or else ours."""
    if _PREFIX + pipeline not in inherited.names():
        for point in _installed().select(name=pipeline):
            try:
                point.load()
            except Exception as error:  # a package's import may raise anything
                raise TunebookError(
                    f"{point.value}, the installed family of {pipeline}, cannot be imported "
                    f"({type(error).__name__}: {error})"
                ) from error
            if _PREFIX + pipeline not in inherited.names():
                raise TunebookError(f"{point.value}: does not register a family for {pipeline}")
    found: Registration | None = inherited.get(_PREFIX + pipeline)
    return found or _BUILT_IN.get(pipeline)


def from_outside() -> list[str]:
    """Returns the pipelines whose family is a user's or a package's. It imports none of them."""
    added = (name.removeprefix(_PREFIX) for name in inherited.names() if name.startswith(_PREFIX))
    return sorted({*added, *_installed().names})


def pipelines() -> list[str]:
    return list(dict.fromkeys([*_BUILT_IN, *from_outside()]))
