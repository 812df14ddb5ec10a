"""mflux's DreamBooth file, train.json, as Config values."""

import math
import os
from collections import defaultdict
from pathlib import Path
from typing import Annotated, Any, Literal, Self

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
    return isinstance(values, dict) and bool(values.keys() & {"training_loop", "lora_layers"})


def translate(values: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Returns Config values. Raises pydantic's ValidationError, which names the file's own keys."""
    file = _File.model_validate(values)
    loop, watch = file.training_loop, file.instrumentation or _Instrumentation()
    model = _MODELS.get(file.model.strip().lower(), file.model)
    if os.path.isdir(model) and not (folder / model).is_dir():
        model = os.path.abspath(model)  # like output_path, from the working folder

    # A picture that is listed twice is seen twice as often, with either prompt.
    prompts: dict[str, list[str]] = defaultdict(list)
    for entry in file.examples.images:
        prompts[os.path.normpath(entry.image)].append(entry.prompt.replace("\n", " "))
    repeats = {image: len(each) for image, each in prompts.items() if len(each) > 1}
    return {
        "model": model,
        "data": file.examples.path or ".",
        "out": os.path.abspath(os.path.expanduser(file.save.output_path)),
        "examples": {image: "\n".join(each) for image, each in prompts.items()},
        "repeats": repeats,
        "caption_variants": True,
        "resolution": (file.width, file.height),
        "steps": loop.num_epochs * math.ceil(len(file.examples.images) / loop.batch_size),
        "batch_size": loop.batch_size,
        "seed": file.seed,
        "learning_rate": file.optimizer.learning_rate,
        "weight_decay": 0.01 if file.optimizer.name == "AdamW" else 0,
        "schedule": "constant",
        "warmup_steps": 0,
        "max_grad_norm": 0,
        "guidance": file.guidance,
        "targets": [
            {
                "layers": [MFLUX_LAYERS.get(layer, layer) for layer in blocks.layer_types],
                "blocks": blocks.block_range.names(stack),
                "rank": blocks.lora_rank,
            }
            for stack, blocks in file.lora_layers
            if blocks
        ],
        "checkpoint_every": file.save.checkpoint_frequency,
        "evaluate_every": watch.plot_frequency,
        "preview_every": watch.generate_image_frequency,
        "preview_prompts": watch.validation_prompt,
        "preview_count": 1,
        "preview_steps": file.steps,
        "preview_guidance": file.guidance,
        "backend": file.backend,
        "quantize": file.quantize,
    }
