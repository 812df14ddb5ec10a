"""The picture that the samples of an editing or an image-to-video model start from. A run keeps a
copy, so it can draw where its data is not."""

from functools import partial
from pathlib import Path

from PIL import Image

from tunebook.diffusion.checks import preview_prompts
from tunebook.diffusion.conditioning import Control
from tunebook.diffusion.dataset import PictureDataset
from tunebook.diffusion.input_files import input_name, input_path
from tunebook.diffusion.inputs import Input
from tunebook.errors import TunebookError
from tunebook.media import images, strips
from tunebook.media.buckets import View, sample_view
from tunebook.media.record import FolderRecord
from tunebook.training.task import Pixels

FACT = "preview_control"  # in a record, the name of its copy


def chosen(record: FolderRecord, data: PictureDataset) -> Input:
    """Returns the config's `preview_control`, or else the control of an example that has the
    samples' first prompt, a held-out one first."""
    config, size = record.config, sample_view(record.config).size
    file = config.preview_control
    if file and (file.exists() or FACT not in record.facts):
        name = input_name(digest_of(file), size)
        return Input(name, lambda: images.crop(_decoded(file), size))
    if file or not record.examples:
        return Input(record.facts[FACT], partial(_kept, record))

    def order(index: int) -> tuple[bool, bool]:
        example = record.examples[index]
        return example.captions(config)[0] != preview_prompts(record)[0], not example.held_out

    index = min(data.framing.centres, key=order)
    centre = data.framing.centres[index][0]
    return data.originals.control(record.examples[index], View(size, window=centre.window))


def as_control(record: FolderRecord, picture: Input, data: PictureDataset) -> Control:
    """Outside training there are no examples, and then nothing is written to the run."""
    view = sample_view(record.config)

    def pixels() -> Pixels:
        whole = data.inputs.pixels(picture) if record.examples else picture.make()
        return images.crop(Image.fromarray(whole), view.size)

    name = f"{picture.name}_for_{view.size[0]}x{view.size[1]}"
    return Control(name, pixels, view.window.frames if view.window else 1)


def digest_of(file: Path) -> str:
    _decoded(file)
    return images.read_bytes(file)[1]


def _decoded(file: Path) -> Image.Image:
    try:
        with images.strict():
            return images.decode(images.read_bytes(file)[0])[0]
    except ValueError as error:
        raise TunebookError(f"{file}: {error}; preview_control should be one picture") from error


def _kept(record: FolderRecord) -> Pixels:
    picture: Pixels = strips.read(input_path(record.asked.out, record.facts[FACT]))[0]
    return picture
