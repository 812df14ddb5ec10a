"""A past step's batch, made again from its line in the log and the run's inputs."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tunebook.core.noise import Pixels, clean_and_noise, from_pixels, mix
from tunebook.core.streams import Floats, Purpose, positions
from tunebook.store import arrays, movies, pictures
from tunebook.store.metrics import Line
from tunebook.store.record import Record

DROPPED = -1  # in the place of a caption's number


@dataclass(frozen=True, eq=False, repr=False)
class Batch:
    """One step's examples, exactly as the model saw them. Class pictures come last."""

    step: int
    paths: list[str]
    captions: list[str | None]
    # (n, height, width, 3), after the flip, the crop and the resize. For a video model, it is
    # (n, frames, height, width, 3), from the run's compressed copies.
    pixels: Pixels
    masks: Pixels | None  # (n, height, width); 255 where the loss counts in full
    # Each (n, channels, ...): of the picture, or of its latent if the model has a VAE.
    clean: Floats
    noise: Floats
    noised: Floats  # the model's input
    timesteps: NDArray[Any]
    losses: Floats
    inputs: list[str]  # their names in the run folder

    def __repr__(self) -> str:
        return f"<Batch of step {self.step}: {', '.join(self.paths)}>"


def class_picture_name(example: int) -> str:
    return f"class picture {-example}"


def input_pixels(folder: Path, name: str) -> Pixels:
    """(frames, height, width, 3). A picture is one frame."""
    window = pictures.window_of(name)
    if window and window.frames > 1:
        return movies.read(pictures.movie_path(folder, name))
    return pictures.read(pictures.input_path(folder, name))


def rebuild(folder: Path, record: Record, line: Line) -> Batch:
    config, indices = record.config, line["example"]
    assert config.batch_size is not None
    names = line.get("input")
    if names is None:  # format 1 had only the centre square
        assert isinstance(config.resolution, int)
        size = config.resolution, config.resolution
        names = [pictures.input_name(record.examples[index].digest, size) for index in indices]
    pixels = np.stack([input_pixels(folder, name) for name in names])
    pixels = pixels if config.fps else pixels[:, 0]

    places, drawn = positions(line["step"], config.batch_size), []
    for slot, name in enumerate(names):
        if record.family == "ddpm":
            source = {"mean": from_pixels(pixels[slot : slot + 1])[0]}
        else:
            source = arrays.read(pictures.latent_path(folder, name, record))
        purpose = Purpose.CLASS_NOISE if slot >= config.batch_size else Purpose.NOISE
        drawn.append(clean_and_noise(config.seed, purpose, places[slot % len(places)], **source))
    clean, noise = map(np.stack, zip(*drawn, strict=True))
    signal, sigma = (np.array(line[key], np.float32) for key in ("signal", "sigma"))

    masks = (
        np.full((len(names), *pixels.shape[-3:-1]), 255, np.uint8) if "mask_input" in line else None
    )
    for slot, name in enumerate(line.get("mask_input", ())):
        if name and masks is not None:
            masks[slot] = pictures.read(pictures.input_path(folder, name))[0, ..., 0]

    def caption(index: int, number: int) -> str | None:
        if index < 0:
            return config.class_prompt
        return (
            None if number == DROPPED else record.examples[index].captions(config)[number] or None
        )

    return Batch(
        step=line["step"],
        paths=[record.examples[i].path if i >= 0 else class_picture_name(i) for i in indices],
        captions=list(map(caption, indices, line.get("caption", [0] * len(indices)))),
        pixels=pixels,
        masks=masks,
        clean=clean,
        noise=noise,
        noised=mix(clean, noise, signal, sigma),
        timesteps=np.array(line["timestep"]),
        losses=np.array(line["example_loss"], np.float32),
        inputs=names,
    )
