"""mflux's DreamBooth file, train.json, as Config values."""

import math
import os
from collections import defaultdict
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from tunebook.adapters.names import MFLUX_LAYERS
from tunebook.values import AboveZero, Amount, Bits, Count, Positive, Rank, Side, Table, Texts

_MODELS = {"dev": "black-forest-labs/FLUX.1-dev", "schnell": "black-forest-labs/FLUX.1-schnell"}


class _Loop(Table):
    num_epochs: Positive
    batch_size: Positive


class _Optimizer(Table):
    name: Literal["Adam", "AdamW"]
    learning_rate: AboveZero


class _Save(Table):
    output_path: Annotated[str, Field(pattern=r"\S")]
    checkpoint_frequency: Count


class _Instrumentation(Table):
    plot_frequency: Count = 0
    generate_image_frequency: Count = 0
    validation_prompt: str | None = None


class _Range(Table):
    start: Count | None = None
    end: Count | None = None
    indices: tuple[Count, ...] | None = None

    @model_validator(mode="after")
    def _one_form(self) -> Self:
        if self.indices and (self.start, self.end) != (None, None):
            raise ValueError("give either start and end, or indices")
        if not self.indices and (self.start is None or (self.end or 0) <= self.start):
            raise ValueError("names no block; give indices, or a start and a larger end")
        return self

    def names(self, stack: str) -> list[str]:
        spans = self.indices or [f"{self.start}-{(self.end or 0) - 1}"]
        return [f"{stack}.{span}" for span in spans]


class _Blocks(Table):
    block_range: _Range
    layer_types: Texts
    lora_rank: Rank


class _Layers(Table):
    transformer_blocks: _Blocks | None = None
    single_transformer_blocks: _Blocks | None = None

    @model_validator(mode="after")
    def _some(self) -> Self:
        if not (self.transformer_blocks or self.single_transformer_blocks):
            raise ValueError("needs transformer_blocks, single_transformer_blocks or both")
        return self


class _Image(Table):
    image: str
    prompt: str


class _Examples(Table):
    path: str
    images: Annotated[tuple[_Image, ...], Field(min_length=1)]


class _File(Table):
    model: str
    seed: Count
    steps: Positive
    guidance: Amount
    quantize: Bits | None = None
    width: Side
    height: Side
    training_loop: _Loop
    optimizer: _Optimizer
    save: _Save
    instrumentation: _Instrumentation | None = None
    lora_layers: _Layers
    examples: _Examples
    backend: Literal["torch", "mlx"] = "mlx"


def recognise(values: Any) -> bool:
    """Returns whether parsed values look like mflux's train.json."""
    return isinstance(values, dict) and bool(values.keys() & {"training_loop", "lora_layers"})


class Setting(NamedTuple):
    """The value of one Config key, and where in the file it comes from."""

    value: Any
    sources: str = ""  # the starts of the file's dotted keys, divided by spaces
    is_copy: bool = True  # or else it is worked out from them


def translate(values: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Returns the Config values of a file in `folder`."""
    return {key: setting.value for key, setting in settings(values, folder).items()}


def settings(values: dict[str, Any], folder: Path) -> dict[str, Setting]:
    """Returns each Config key's setting. Raises pydantic's ValidationError, which names the file's
    own keys."""
    file = _File.model_validate(values)
    loop, watch = file.training_loop, file.instrumentation or _Instrumentation()
    model = _MODELS.get(file.model.strip().lower(), file.model)
    if os.path.isdir(model) and not (folder / model).is_dir():
        model = os.path.abspath(model)  # like output_path, from the working folder

    # A picture that is listed twice is seen twice as often, with either prompt.
    prompts: dict[str, list[str]] = defaultdict(list)
    for entry in file.examples.images:
        prompts[os.path.normpath(entry.image)].append(entry.prompt.replace("\n", " "))
    captions = {image: "\n".join(texts) for image, texts in prompts.items()}
    repeats = {image: len(texts) for image, texts in prompts.items() if len(texts) > 1}
    out = os.path.abspath(os.path.expanduser(file.save.output_path))
    steps = loop.num_epochs * math.ceil(len(file.examples.images) / loop.batch_size)
    decay = 0.01 if file.optimizer.name == "AdamW" else 0
    targets = [
        {
            "layers": [MFLUX_LAYERS.get(layer, layer) for layer in blocks.layer_types],
            "blocks": blocks.block_range.names(stack),
            "rank": blocks.lora_rank,
        }
        for stack, blocks in file.lora_layers
        if blocks
    ]
    return {
        "model": Setting(model, "model", is_copy=False),
        "data": Setting(file.examples.path or ".", "examples.path"),
        "out": Setting(out, "save.output_path"),
        "examples": Setting(captions, "examples.images", is_copy=False),
        "repeats": Setting(repeats),
        "caption_variants": Setting(True),
        "resolution": Setting((file.width, file.height), "width height", is_copy=False),
        "steps": Setting(steps, "training_loop.num_epochs", is_copy=False),
        "batch_size": Setting(loop.batch_size, "training_loop.batch_size"),
        "seed": Setting(file.seed, "seed"),
        "learning_rate": Setting(file.optimizer.learning_rate, "optimizer.learning_rate"),
        "weight_decay": Setting(decay, "optimizer.name", is_copy=False),
        "schedule": Setting("constant"),
        "warmup_steps": Setting(0),
        "max_grad_norm": Setting(0),
        "guidance": Setting(file.guidance, "guidance"),
        "targets": Setting(targets, "lora_layers", is_copy=False),
        "checkpoint_every": Setting(file.save.checkpoint_frequency, "save.checkpoint_frequency"),
        "evaluate_every": Setting(watch.plot_frequency, "instrumentation.plot_frequency"),
        "preview_every": Setting(
            watch.generate_image_frequency, "instrumentation.generate_image_frequency"
        ),
        "preview_prompts": Setting(watch.validation_prompt, "instrumentation.validation_prompt"),
        "preview_count": Setting(1),
        "preview_steps": Setting(file.steps, "steps"),
        "preview_guidance": Setting(file.guidance),
        "backend": Setting(file.backend, "backend"),
        "quantize": Setting(file.quantize, "quantize"),
    }
