"""The pictures that samples start from: the config's, an example's, or a run's copies of those."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from PIL import Image

from tunebook.data import buckets, images, samples
from tunebook.data.buckets import View
from tunebook.data.data_file import Size
from tunebook.diffusion.checks import preview_prompts
from tunebook.diffusion.dataset import Control, PictureDataset
from tunebook.diffusion.inputs import Input, input_name, input_path
from tunebook.diffusion.record import DiffusionRecord
from tunebook.errors import TunebookError
from tunebook.runs.paths import as_tuple
from tunebook.training.task import Pixels


def pictures(
    record: DiffusionRecord, data: PictureDataset, size: Size, multiple: int
) -> list[Input]:
    """Returns the config's `preview_control`, or else the controls of an example that has the
    samples' first prompt, a held-out one first."""
    config, copies = record.config, as_tuple(record.preview_control)

    def given(slot: int, file: Path) -> Input:
        if not file.exists() and slot < len(copies):
            return _copy(record, copies[slot])
        scaled = _size_at(slot, _decoded(file).size, size, multiple)
        name = input_name(images.read_bytes(file)[1], scaled)
        return Input(name, lambda: images.crop(_decoded(file), scaled))

    if files := as_tuple(config.preview_control):
        return [given(slot, file) for slot, file in enumerate(files)]
    if not record.examples:
        return [_copy(record, name) for name in copies or [""]]

    def order(index: int) -> tuple[bool, bool]:
        example = record.examples[index]
        return example.captions(config)[0] != preview_prompts(record)[0], not example.held_out

    index = min(data.framing.centres, key=order)
    example, window = record.examples[index], data.framing.centres[index][0].window
    return data.originals.controls(example, buckets.centre_view(example, size, multiple, window))


def as_control(
    record: DiffusionRecord, given: Sequence[Input], data: PictureDataset, view: View, multiple: int
) -> Control:
    """Returns pictures as the controls of samples that are shaped as `view`. Outside training
    there are no examples, and then nothing is written to the run."""

    def pixels(slot: int) -> Pixels:
        picture = given[slot]
        whole = Image.fromarray(data.inputs.pixels(picture) if record.examples else picture.make())
        return images.crop(whole, _size_at(slot, whole.size, view.size, multiple))

    size = f"{view.size[0]}x{view.size[1]}"
    first, *references = (
        Control(f"{picture.name}_{'beside' if slot else 'for'}_{size}", partial(pixels, slot))
        for slot, picture in enumerate(given)
    )
    return replace(
        first, frames=view.window.frames if view.window else 1, references=tuple(references)
    )


def _size_at(slot: int, original: Size, sample: Size, multiple: int) -> Size:
    """Returns a control's size. The first has the sample's, and each other one its own shape."""
    return buckets.reference_size(original, sample, multiple) if slot else sample


def digest_of(file: Path) -> str:
    """Returns the SHA-256 of a picture, or raises if it cannot be read."""
    _decoded(file)
    return images.read_bytes(file)[1]


def _decoded(file: Path) -> Image.Image:
    try:
        with images.strict():
            return images.decode(images.read_bytes(file)[0])[0]
    except ValueError as error:
        raise TunebookError(f"{file}: {error}; preview_control should be one picture") from error


def _copy(record: DiffusionRecord, name: str) -> Input:
    return Input(name, lambda: samples.read_strip(input_path(record.user_config.out, name))[0])
