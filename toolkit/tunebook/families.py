"""Adding a family of diffusion models from a notebook's cell or another package. docs/families.md
describes each name here."""

import hashlib
import re
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from tunebook.custom.blame import is_library
from tunebook.custom.references import digest_of_function, empty_containers
from tunebook.diffusion import parts, registry
from tunebook.diffusion.family import Pretrained, Registration
from tunebook.diffusion.latent import ControlEncoder, Latents, TextEncoderSpec, TextToImage
from tunebook.diffusion.noise import Diffusion, Flow
from tunebook.diffusion.stock_check import check
from tunebook.errors import TunebookError

__all__ = [
    "ControlEncoder",
    "Diffusion",
    "Flow",
    "Latents",
    "Pretrained",
    "TextEncoderSpec",
    "TextToImage",
    "check",
    "config",
    "register",
    "scheduler",
]

_Load = TypeVar("_Load", bound=Callable[[Pretrained], TextToImage])
# What was once empty is taken for a cache or a log that the family itself fills, and so is no edit.
_memos: dict[int, object] = {}
_NEEDED_DEFAULTS = ("targets", "preview_steps", "preview_guidance")


def register(
    *pipelines: str, is_video: bool = False, overflows_float16: bool = False
) -> Callable[[_Load], _Load]:
    """Has a function's `TextToImage` train every model whose index names one of these pipelines.

    Example:
        @families.register("SanaPipeline")
        def load(source):
            return families.TextToImage(name="sana", source=source, ...)

    Args:
        *pipelines: The names of diffusers' classes.
        is_video: Whether the models train on clips.
        overflows_float16: Whether they need float32 on a GPU that has no bfloat16.
    """
    if not pipelines or not all(isinstance(name, str) for name in pipelines):
        raise TunebookError('name the pipeline\'s class, as in @families.register("SanaPipeline")')

    def add(load: _Load) -> _Load:
        def registration() -> Registration:
            checked = partial(_checked, load)
            return Registration(checked, None, is_video, overflows_float16, _digest(load))

        for name in pipelines:
            registry.add(name, registration)
        return load

    return add


def config(source: Pretrained, part: str) -> dict[str, Any]:
    """Returns the config of a part, such as "transformer", "vae" or "scheduler", with its class's
    defaults for what the file leaves out."""
    return parts.config(source.folder, part)


def scheduler(source: Pretrained) -> Any:
    """Returns a new copy of the model's own scheduler."""
    return parts.scheduler(source.folder)


def _digest(load: Callable[..., Any]) -> str:
    """Returns a digest of the function and all that it uses, or of an installed package's files."""
    package = sys.modules.get(getattr(load, "__module__", "").partition(".")[0])
    if (file := getattr(package, "__file__", None)) and is_library(file):
        files = Path(file).parent.rglob("*.py") if hasattr(package, "__path__") else [Path(file)]
        digest = hashlib.sha256(b"".join(map(Path.read_bytes, sorted(files)))).hexdigest()[:32]
    else:
        _memos.update((id(each), each) for each in empty_containers(load))
        digest = digest_of_function(load, _memos.values())
    return f"{sys.version_info.major}.{sys.version_info.minor} {digest}"


def _checked(load: Callable[[Pretrained], Any], source: Pretrained) -> TextToImage:
    family = load(source)
    whose = f"the family of {source.index['_class_name']}"
    if not isinstance(family, TextToImage):
        raise TunebookError(
            f"{whose}: its function gave a {type(family).__name__}, not a TextToImage"
        )
    lacking = [key for key in _NEEDED_DEFAULTS if key not in family.defaults]
    lacking += [
        key for key in ("frames", "fps") if family.frame_step and key not in family.defaults
    ]
    causes = {
        f"its defaults lack {', '.join(lacking)}": lacking,
        'its name should be a short word, such as "sana"': family.name == "ddpm"
        or not re.fullmatch(r"[a-z0-9][a-z0-9._-]{0,39}", family.name),
        'the shapes of its text encoder lack "text"': "text" not in family.text_encoder.shapes,
        "a video model needs both is_video=True and a frame_step in its Latents": source.is_video
        != bool(family.frame_step),
    }
    for cause in (cause for cause, applies in causes.items() if applies):
        raise TunebookError(f"{whose}: {cause}")
    return family
