"""What both back ends ask of a model's frozen weights, as they load them or go back to them."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import filterfalse
from pathlib import Path
from typing import Any

from tunebook.adapters.names import TEXT_ENCODER
from tunebook.adapters.tensors import open_tensors
from tunebook.errors import TunebookError
from tunebook.training.kinds import in_full
from tunebook.training.task import Shapes

MOST_ROUNDED_AWAY = 0.02  # the share of an update that may be lost when it is merged
_BLOCK = re.compile(r".*?(blocks?|layers|refiner)\.(\d+\.)?")
_UNUSED = re.compile(r"blocks\.\d+\.attn2\.norm_added_q\.weight|norm_final\.weight")


def places(files: Sequence[Path], expected: Shapes) -> Mapping[str, Path]:
    """Returns the file of each weight, once the headers show just the names and shapes expected."""
    found, shapes = {}, {}
    for file in files:
        try:
            header = open_tensors(file).shapes
        except TunebookError as error:
            raise TunebookError(
                f"{error}. It is cut short or damaged; delete it and fetch it again"
            ) from error
        for name in filterfalse(is_unused, header):
            found[name], shapes[name] = file, header[name]
    for name in sorted(shapes.keys() | expected.keys()):
        if shapes.get(name) != expected.get(name):
            raise TunebookError(
                f"{files[0].parent}: its weights do not match its config.json: {name} is "
                f"{shapes.get(name, 'missing')} and should be {expected.get(name, 'absent')}"
            )
    return found


def is_unused(name: str) -> bool:
    """Returns whether it is a weight that published files hold and no layer reads: a norm of Wan's
    image-to-video models, or one of Z-Image's. diffusers skips them too."""
    return bool(_UNUSED.fullmatch(name))


def is_quantized(name: str, shape: tuple[int, ...]) -> bool:
    """Whether it is a linear layer in a denoiser's block. Embeddings and the last layer are small,
    and sensitive."""
    is_in_block = _BLOCK.match(name) and not name.startswith(TEXT_ENCODER)
    return bool(is_in_block) and len(shape) == 2 and shape[1] % 32 == 0


def by_block(shapes: Shapes) -> list[list[str]]:
    """Returns the weights of each block that may be kept off the device. A UNet's `proj_in` gets
    its input by columns, for which torch has another product, with other last bits."""
    found = defaultdict(list)
    for name, shape in shapes.items():
        if is_quantized(name, shape) and not name.endswith(".proj_in.weight"):
            found[block_of(name)].append(name)
    return list(found.values())


def block_of(name: str) -> str:
    """Returns the start of a weight's name that says which block it is in, if it is in one."""
    block = _BLOCK.match(name)
    return block[0] if block else ""


def refuse_weights_beside_adapter(trainable: Collection[str], layers: Collection[str]) -> None:
    """Raises unless switching off the adapter on these layers would give the frozen base model."""
    if not layers:
        raise TunebookError("the model has no adapter to switch off")
    if others := in_full(trainable, layers):
        raise TunebookError(
            f"{others[0]} trains in full beside the adapter, so switching that off would not give "
            "the base model. Use a second copy of the model"
        )


def share_rounded_away(layers: Iterable[tuple[Any, Any]]) -> float:
    """Takes each layer's update, and the change that merging it makes to the weight. Where an
    update is below half the spacing of 16-bit numbers, the sum rounds back to the weight. Rounding
    that is only noise leaves the update's own direction whole, so this measures along that."""
    whole = remaining = 0.0
    for update, change in layers:
        whole += (update * update).sum().item()
        remaining += (update * change).sum().item()
    return 1 - remaining / whole if whole else 0
