"""Settings that are valid alone, but that a model cannot take."""

import math

from tunebook.core.config import MIDI_KEYS, Config
from tunebook.core.errors import TunebookError, require
from tunebook.core.protocols import Encoders, Family
from tunebook.core.settings import Settings
from tunebook.core.values import MAX_CAPTION_BYTES
from tunebook.store.pictures import MAX_STRIP
from tunebook.store.record import Record

_NEED_TEXT = ("class_prompt", "caption_dropout", "preview_prompts", "quantize")
_NEED_VIDEO = ("frames", "buckets", "fps", "windows", "preview_bucket")
_NOT_FOR_MIDI = (
    *("masks", "repeats", "resolution", "crops", "flip", "class_prompt", "class_images"),
    *("prior_weight", "timestep_power", "guidance", "rank", "alpha", "targets", "preview_steps"),
    *("preview_guidance", "quantize", "gradient_checkpointing", *_NEED_VIDEO),
    *("memory_budget", "checkpointed_blocks", "class_data", "trigger"),
)
_MAX_CLIPS = 2_000_000_000  # pixels, in all the frames of one step's samples


def refuse_long_texts(config: Config) -> None:
    """A new run's texts are held to the limit on a caption. A stored one's have to keep opening."""
    texts = {key: getattr(config, key) or "" for key in ("prompt", "trigger", "class_prompt")}
    texts |= {f"examples: {name}": text for name, text in (config.examples or {}).items()}
    texts |= {"preview_prompts": max(config.preview_prompts or [""], key=len)}
    for name, text in texts.items():
        if len(text.encode(errors="replace")) > MAX_CAPTION_BYTES:
            raise TunebookError(
                f"{name}: is longer than the limit of {MAX_CAPTION_BYTES >> 10} KiB"
            )


def refuse_unsuited(
    record: Record, settings: Settings, family: Family, encoders: Encoders | None
) -> None:
    model = record.asked.model
    if settings.backend not in family.networks:
        raise TunebookError(f'{model}: backend "mlx" trains only FLUX.1; use backend "torch"')
    if (settings.backend, settings.precision) == ("mlx", "float16"):
        raise TunebookError('MLX has no loss scaling for float16; set precision to "auto"')
    for key in _NEED_TEXT if encoders is None else ():
        if getattr(settings, key):
            raise TunebookError(f"{model}: is not a text-to-image model, so {key} does not apply")
    if family.frame_step and settings.class_data:
        raise TunebookError(
            f"{settings.class_data}: holds class pictures, which a video model is not trained on; "
            "leave out class_data, and keep that folder outside the data"
        )
    for key in ("class_prompt",) if family.frame_step else _NEED_VIDEO:
        if getattr(settings, key):
            kind = "a video model" if family.frame_step else "not a video model"
            raise TunebookError(f"{model}: is {kind}, so {key} does not apply")
    for key in (key for key in MIDI_KEYS if getattr(record.asked, key) is not None):
        raise TunebookError(f"{model}: is not a T5 model for MIDI, so {key} does not apply")
    if settings.quantize and settings.backend == "torch":
        require("quantize", "quantize on torch", "bitsandbytes")


def refuse_all_but_midi(config: Config) -> None:
    if config.backend == "mlx":
        raise TunebookError(
            f'{config.model}: backend "mlx" trains only FLUX.1; use backend "torch"'
        )
    for key in _NOT_FOR_MIDI:
        if getattr(config, key) not in (Config.model_fields[key].default, False):
            raise TunebookError(f"{config.model}: trains on MIDI, so {key} does not apply")


def refuse_large_previews(settings: Settings, family: Family) -> None:
    count = settings.preview_count * len(settings.preview_prompts or [""])
    pixels, window = count * math.prod(settings.sample_size), settings.sample_window
    for amount, limit in (
        (pixels, MAX_STRIP),
        (pixels * (window.frames if window else 0), _MAX_CLIPS),
    ):
        if settings.preview_every and amount > limit:
            raise TunebookError(
                f"{count} samples at a time are more than the limit of {limit // 10**6} "
                "megapixels; lower preview_count, or give fewer preview_prompts"
            )
    timesteps = getattr(family.objective, "kept", None)
    if timesteps is not None and settings.preview_steps > len(timesteps):
        raise TunebookError(f"preview_steps can be at most {len(timesteps)} here")
