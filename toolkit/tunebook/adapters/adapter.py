"""A LoRA adapter in memory, and as the safetensors file that a checkpoint holds."""

import json
from dataclasses import dataclass
from typing import Self

import safetensors.numpy

from tunebook.core.errors import TunebookError
from tunebook.core.protocols import Arrays

FORMAT = 1
A, B = ".lora_A.weight", ".lora_B.weight"


@dataclass(frozen=True, eq=False)
class Adapter:
    """LoRA weights. A layer's update is alpha / rank × B·A."""

    weights: Arrays  # `<layer>.lora_A.weight` (rank, in, ...) and `.lora_B.weight` (out, rank, ...)
    alphas: dict[str, float]  # by layer
    base_model: str

    def __repr__(self) -> str:
        size = sum(weight.size for weight in self.weights.values())
        return f"<Adapter for {self.base_model}: {len(self.alphas)} layers, {size:,} weights>"

    @classmethod
    def trained(cls, weights: Arrays, alpha: float, base_model: str) -> Self:
        layers = sorted(key.removesuffix(A) for key in weights if key.endswith(A))
        return cls(weights, dict.fromkeys(layers, alpha), base_model)

    def to_bytes(self) -> bytes:
        # One metadata entry: safetensors orders several at random, and equal weights should give
        # equal files.
        facts = {"format": FORMAT, "base_model": self.base_model, "alphas": self.alphas}
        return safetensors.numpy.save(self.weights, {"tunebook": json.dumps(facts)})

    @classmethod
    def from_bytes(cls, raw: bytes, name: str) -> Self:
        try:
            header = json.loads(raw[8 : 8 + int.from_bytes(raw[:8], "little")])
            if "tunebook" not in header.get("__metadata__", {}):
                raise TunebookError(
                    f"{name}: not an adapter from a Tunebook checkpoint, so its scale is unknown"
                )
            facts = json.loads(header["__metadata__"]["tunebook"])
            if facts["format"] > FORMAT:
                raise TunebookError(f"{name}: written by a newer Tunebook; upgrade to read it")
            adapter = cls(safetensors.numpy.load(raw), facts["alphas"], facts["base_model"])
        except (ValueError, KeyError, AttributeError, safetensors.SafetensorError) as error:
            raise TunebookError(f"{name}: not a whole safetensors file ({error})") from error
        stray = adapter.weights.keys() ^ {layer + end for layer in adapter.alphas for end in (A, B)}
        if stray:
            raise TunebookError(f"{name}: weights are missing or unknown, such as {min(stray)}")
        return adapter
