"""A past step's batch and samples. The batch is made again from the log and the run's inputs."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tunebook.data import samples
from tunebook.diffusion.inputs import input_path, latent_path, movie_path, window_of
from tunebook.diffusion.noise import clean_and_noise, from_pixels, mix
from tunebook.diffusion.record import record_of
from tunebook.errors import DamagedError
from tunebook.runs import arrays
from tunebook.runs.metrics import Line
from tunebook.runs.reader import RunReader
from tunebook.runs.samples import numbered
from tunebook.training.streams import Floats, Purpose, positions
from tunebook.training.task import Pixels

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
    controls: Pixels | None = None  # (n, height, width, 3): an edit's input, or a first frame

    def __repr__(self) -> str:
        return f"<Batch of step {self.step}: {', '.join(self.paths)}>"


def class_picture_name(example: int) -> str:
    return f"class picture {-example}"


def input_pixels(folder: Path, name: str) -> Pixels:
    """Returns (frames, height, width, 3). A picture is one frame."""
    window = window_of(name)
    if window and window.frames > 1:
        return samples.read_mp4(movie_path(folder, name))
    return samples.read_strip(input_path(folder, name))


def read_batch(run: RunReader, line: Line) -> Batch:
    folder, record = run.folder, record_of(run)
    config = record.config
    indices, names = line["example"], line["input"]
    pixels = np.stack([input_pixels(folder, name) for name in names])
    pixels = pixels if config.fps else pixels[:, 0]

    places, drawn = positions(line["step"], config.batch_size), []
    for slot, name in enumerate(names):
        if record.family == "ddpm":
            source = {"mean": from_pixels(pixels[slot : slot + 1])[0]}
        else:
            source = arrays.read(latent_path(folder, name, record))
        purpose = Purpose.CLASS_NOISE if slot >= config.batch_size else Purpose.NOISE
        drawn.append(clean_and_noise(config, purpose, places[slot % len(places)], **source))
    clean, noise = map(np.stack, zip(*drawn, strict=True))
    signal, sigma = (np.array(line[key], np.float32) for key in ("signal", "sigma"))

    masks = None
    if "mask_input" in line:
        masks = np.full((len(names), *pixels.shape[-3:-1]), 255, np.uint8)
        for slot, name in enumerate(line["mask_input"]):
            if name:
                masks[slot] = samples.read_strip(input_path(folder, name))[0, ..., 0]

    controls = [input_pixels(folder, name)[0] for name in line.get("control_input", ())]

    def caption(index: int, number: int) -> str | None:
        if index < 0:
            return config.class_prompt
        if number == DROPPED:
            return None
        return record.examples[index].captions(config)[number] or None

    return Batch(
        step=line["step"],
        paths=[record.examples[i].path if i >= 0 else class_picture_name(i) for i in indices],
        captions=list(map(caption, indices, line["caption"])),
        pixels=pixels,
        masks=masks,
        clean=clean,
        noise=noise,
        noised=mix(clean, noise, signal, sigma),
        timesteps=np.array(line["timestep"]),
        losses=np.array(line["example_loss"], np.float32),
        inputs=names,
        controls=np.stack(controls) if controls else None,
    )


def read_samples(run: RunReader, step: int) -> Pixels:
    """Returns (n, height, width, 3), or for a video model (n, frames, height, width, 3)."""
    stills = samples.sample_pixels(run, step)
    if not run.config.fps:
        return stills
    clips = numbered(run.folder, step, ".mp4")
    if len(clips) != len(stills):
        raise DamagedError(f"{run.folder}: a sample's MP4 of step {step} is missing")
    return np.stack([samples.read_mp4(path) for path in clips])
