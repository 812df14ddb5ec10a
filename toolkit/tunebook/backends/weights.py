"""What both back ends ask of a model's frozen weights as they load them."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import safetensors

from tunebook.errors import TunebookError
from tunebook.training.task import Shapes

_BLOCK = re.compile(r".*?(blocks?|layers|refiner)\.(\d+\.)?")


def places(files: Sequence[Path], expected: Shapes) -> Mapping[str, Path]:
    """Returns the file of each weight, once the headers show just the names and shapes expected."""
    found, shapes = {}, {}
    for file in files:
        try:
            with safetensors.safe_open(file, "numpy") as opened:
                for name in opened.offset_keys():
                    found[name], shapes[name] = file, tuple(opened.get_slice(name).get_shape())
        except (OSError, safetensors.SafetensorError) as error:
            raise TunebookError(
                f"{file}: is cut short or damaged ({error}); delete it and fetch it again"
            ) from error
    for name in sorted(shapes.keys() | expected.keys()):
        if shapes.get(name) != expected.get(name):
            raise TunebookError(
                f"{files[0].parent}: its weights do not match its config.json: {name} is "
                f"{shapes.get(name, 'missing')} and should be {expected.get(name, 'absent')}"
            )
    return found


def is_quantized(name: str, shape: tuple[int, ...]) -> bool:
    """Whether it is a linear layer in a block. Embeddings and the last layer are small, and
    sensitive."""
    return bool(_BLOCK.match(name)) and len(shape) == 2 and shape[1] % 32 == 0


def by_block(shapes: Shapes) -> list[list[str]]:
    """Returns the weights of each block that may be quantised, or kept off the device."""
    found = defaultdict(list)
    for name, shape in shapes.items():
        if (block := _BLOCK.match(name)) and is_quantized(name, shape):
            found[block[0]].append(name)
    return list(found.values())
