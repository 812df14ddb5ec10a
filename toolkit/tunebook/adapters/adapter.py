"""A LoRA adapter in memory, and as the safetensors file that a checkpoint holds."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from tunebook.core.errors import TunebookError
from tunebook.core.lora import A, B
from tunebook.core.protocols import Arrays
from tunebook.core.streams import Floats

FORMAT = 1
MIDI, KERAS = "midi", "keras"  # the families whose weights are a whole model, with no LoRA layers


class Keys(NamedTuple):
    """A layer's keys in the file that it was read from."""

    down: str
    up: str
    alpha: str | None

    @property
    def spelling(self) -> tuple[str, str]:
        """What a tool puts before a layer's name, and after it."""
        return re.split(r"(?<!^lora)[._]", self.down)[0], self.down.rpartition("lora")[2]


@dataclass(frozen=True, eq=False)
class Adapter:
    """LoRA weights. A layer's update is alpha / rank × B·A."""

    weights: Arrays  # `<layer>.lora_A.weight` (rank, in, ...) and `.lora_B.weight` (out, rank, ...)
    alphas: dict[str, float]  # by layer
    base_model: str
    family: str | None = None  # "ddpm", "sd", "sdxl", "flux", "flux2", "ltx" or "wan", if certain
    trigger: str = ""  # the prompt that calls up the subject
    name: str = ""  # for a figure or a message: its file, or its run and step
    sources: tuple[Path, ...] = ()  # the files that it was made from, which no export replaces
    biases: Arrays = field(default_factory=dict)  # what some layers add to their bias
    # Where the family is not certain, an export goes back to these, which other tools could read.
    keys: Mapping[str, Keys] = field(default_factory=dict)
    peft_options: Mapping[str, Any] = field(default_factory=dict)

    def __repr__(self) -> str:
        size = sum(weight.size for weight in self.weights.values())
        model = self.base_model or "an unnamed model"
        if self.family == MIDI:
            return f"<Text-to-MIDI decoder for {model}: {size:,} weights>"
        if self.family == KERAS:
            return f"<Keras model {model}: {size:,} weights>"
        return f"<Adapter for {model}: {len(self.alphas)} layers, {size:,} weights>"

    def as_lora(self) -> Self:
        """Itself, unless it is a whole model."""
        if self.family == MIDI:
            raise TunebookError(
                f"{self.name}: is a whole text-to-MIDI model, not a LoRA adapter; share its "
                "checkpoint file, and play it with tunebook.midi.Composer"
            )
        if self.family == KERAS:
            raise TunebookError(
                f"{self.name}: is a whole Keras model, not a LoRA adapter; load it with "
                "tunebook.keras.load_weights"
            )
        return self

    def rank(self, layer: str) -> int:
        return len(self.weights[layer + A])

    def scale(self, layer: str) -> float:
        return self.alphas[layer] / self.rank(layer)

    def matrices(self, layer: str) -> tuple[Floats, Floats]:
        """A as (rank, inputs) and B as (outputs, rank), a convolution's too."""
        down, up = self.weights[layer + A], self.weights[layer + B]
        return down.reshape(len(down), -1), up.reshape(len(up), -1)

    def factors(self, layer: str, alpha: float | None = None) -> tuple[Floats, Floats]:
        """A and B that give the layer's update under another alpha, by default its rank."""
        ratio = np.float32(self.alphas[layer] / (alpha or self.rank(layer)))
        return self.weights[layer + A], self.weights[layer + B] * ratio

    def all_biases(self) -> Arrays:
        """If any layer has a bias, one for each: peft gives all layers one, or none."""
        rows = {k: len(self.weights[k + B]) for k in self.alphas if self.biases}
        return {k: self.biases.get(k, np.zeros(count, np.float32)) for k, count in rows.items()}

    def to_bytes(self) -> bytes:
        # One metadata entry: safetensors orders several at random, and equal weights should give
        # equal files.
        facts = {"format": FORMAT, "base_model": self.base_model, "alphas": self.alphas}
        facts |= {"family": self.family, "trigger": self.trigger}
        return safetensors.numpy.save(self.weights, {"tunebook": json.dumps(facts)})

    @classmethod
    def from_bytes(cls, raw: bytes, name: str) -> Self:
        try:
            notes = metadata_of(raw)
            if "tunebook" not in notes:
                safetensors.deserialize(raw)  # a file that is cut short should say so
                raise TunebookError(
                    f"{name}: not an adapter from a Tunebook checkpoint, so its scale is unknown"
                )
            facts = json.loads(notes["tunebook"])
            if facts["format"] > FORMAT:
                raise TunebookError(f"{name}: written by a newer Tunebook; upgrade to read it")
            about = facts["base_model"], facts.get("family", "ddpm"), facts.get("trigger", "")
            adapter = cls(safetensors.numpy.load(raw), facts["alphas"], *about)
        except (ValueError, KeyError, AttributeError, safetensors.SafetensorError) as error:
            raise TunebookError(f"{name}: not a whole safetensors file ({error})") from error
        stray = adapter.weights.keys() ^ {layer + end for layer in adapter.alphas for end in (A, B)}
        if stray and adapter.family not in (MIDI, KERAS):
            raise TunebookError(f"{name}: weights are missing or unknown, such as {min(stray)}")
        return adapter


def metadata_of(raw: bytes) -> dict[str, str]:
    """A safetensors file's metadata; none if its header is not whole."""
    try:
        return dict(json.loads(raw[8 : 8 + int.from_bytes(raw[:8], "little")])["__metadata__"])
    except (ValueError, KeyError, TypeError, RecursionError):
        return {}


def widen(halves: NDArray[np.uint16]) -> Floats:
    """The float32 values of bfloat16 bits."""
    return np.left_shift(halves, 16, dtype=np.uint32).view(np.float32)
