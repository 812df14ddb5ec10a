"""Trained weights in memory, and as the safetensors file that a checkpoint holds."""

import io
import json
import os
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import IO, Any, NamedTuple, Self

import numpy as np
import safetensors
from pydantic import BaseModel, ConfigDict, FiniteFloat, PositiveInt, ValidationError

from tunebook.adapters.base_model import Base, find_base
from tunebook.adapters.lazy import lazy_layer
from tunebook.adapters.tensors import Tensors, load_arrays, open_tensors, write_arrays
from tunebook.errors import TunebookError
from tunebook.training import kinds
from tunebook.training.kinds import DORA, LORA, A, B, in_full
from tunebook.training.lora import uncompiled
from tunebook.training.streams import Floats
from tunebook.training.task import Arrays


class _Facts(BaseModel):
    model_config = ConfigDict(strict=True)

    base_model: str
    alphas: dict[str, FiniteFloat]
    kind: str | None = None
    family: str | None = None
    trigger: str = ""
    pipeline: str = ""
    clip_skip: PositiveInt | None = None
    peft: dict[str, Any] = {}
    caveat: str = ""


def _parse_facts(text: str, newest_format: int) -> dict[str, Any]:
    """Returns the facts in the metadata. Raises ValueError if one is missing or of another type.
    Of a newer format, only its number is checked."""
    try:
        facts = json.loads(text)
        if facts["format"] <= newest_format:
            _Facts.model_validate(facts)
    except ValidationError as error:
        raise ValueError(f"its metadata has a wrong {error.errors()[0]['loc'][0]}") from error
    except (RecursionError, KeyError, TypeError) as error:
        raise ValueError("its metadata is not Tunebook's") from error
    return dict(facts)


FORMAT = 1
_OPTIONAL_FACTS = ("pipeline", "clip_skip")
PEFT = "base_model.model."


class Keys(NamedTuple):
    """A layer's keys in the file that it was read from."""

    down: str
    up: str
    alpha: str | None

    @property
    def stem(self) -> str:
        """What all the layer's keys begin with."""
        return re.split(r"[._]lora\d?[._](?!.*lora)", self.down)[0]

    @property
    def spelling(self) -> tuple[str, str]:
        """The prefix and the suffix that a tool puts around a layer's name."""
        return re.split(r"(?<!^lora)[._]", self.down)[0], self.down.rpartition("lora")[2]


@dataclass(frozen=True, eq=False)
class Adapter:
    """An adapter's weights, which `training.kinds` lays out for each kind. Any other weights were
    trained in full, and have the model's own names. If `kind` is None, all were."""

    weights: Arrays  # `<layer>.lora_A.weight` (rank, in, ...), `.lora_B.weight` (out, rank, ...)
    alphas: dict[str, float]  # by layer
    base_model: str
    family: str | None = None  # of the model, or for a whole model the name of its job
    trigger: str = ""  # the prompt that calls up the subject
    name: str = ""  # for a figure or a message: its file, or its run and step
    sources: tuple[Path, ...] = ()  # the files that it was made from, which no export replaces
    biases: Arrays = field(default_factory=dict)  # what some layers add to their bias
    # Where the family is not certain, an export goes back to these, which other tools could read.
    keys: Mapping[str, Keys] = field(default_factory=dict)
    peft_options: Mapping[str, Any] = field(default_factory=dict)
    # What else the model needs, and no optimizer trained: BatchNorm's statistics, added tokens.
    buffers: Arrays = field(default_factory=dict)
    origin: Path | None = None  # the file of the values that whole weights began with
    step: int | None = None  # of the checkpoint that it is, which an export records
    kind: str | None = LORA  # a key of `kinds.TITLES`, or None for a whole model's trained weights
    # Follows its name in the error for using a whole model as LoRA. A job can say how to load it.
    whole_model: str = "holds a model's trained weights, not a LoRA adapter"
    base: Base | None = None  # where its frozen weights are, if not where `base_model` says
    # What a run trained on, or completed its single file from: a folder, or "name@commit".
    pipeline: str = ""
    clip_skip: int | None = None  # at which it was trained, if that is not the model's own
    base_prefix: str = ""  # before its layers' names, in a base model with a second denoiser

    def __repr__(self) -> str:
        size = sum(weight.size for weight in self.weights.values())
        model = self.base_model or "an unnamed model"
        if self.kind is None:
            return f"<Trained weights for {model}: {size:,} of them>"
        return f"<Adapter for {model}: {len(self.alphas)} layers, {size:,} weights>"

    def as_lora(self) -> Self:
        """Returns itself, or raises if it is not a LoRA adapter."""
        if self.kind != LORA:
            cause = f"is a {self.title} adapter, not LoRA" if self.kind else self.whole_model
            raise TunebookError(f"{self.name}: {cause}")
        return self

    def as_update(self) -> Self:
        """Returns itself, or raises if what it changed in its model is not known."""
        return self if self.origin else self.as_layers()

    def as_layers(self) -> Self:
        """Returns itself, or raises if it is a whole model's weights and no kind of adapter."""
        return self if self.kind else self.as_lora()

    @property
    def title(self) -> str:
        """Its kind, as that is written: LoRA, DoRA or LoKr."""
        return kinds.TITLES[self.kind or LORA]

    @cached_property
    def found_base(self) -> Base | None:
        """The base model that it was given, or else the one that it names, if that is at hand."""
        published = find_base(self.pipeline)
        is_path = os.path.isabs(self.base_model)
        base = self.base or (
            find_base(self.base_model) if is_path or not self.pipeline else published
        )
        return replace(base, rest=published) if base and published and base.is_one_file else base

    def require_base(self, cause: str) -> Base:
        """Returns its base model, or raises. `cause` says what about it needs the model."""
        if self.found_base is None:
            named = f"{self.base_model} is not on this machine" if self.base_model else ""
            raise TunebookError(
                f"{self.name or 'the adapter'}: {cause}, so its update depends on the base model's "
                f"weights, and {named or 'it names no model'}. Give the model, its folder or its "
                "hub name as base=, or to a command as --base. For a figure or a widget, give it "
                "to tb.load_adapter first"
            )
        return self.found_base

    def frozen(self, layer: str) -> Floats:
        """Returns the base model's weight of a layer, as (outputs, all else)."""
        is_transposed = bool(self.peft_options.get("fan_in_fan_out"))
        key = f"{layer}.weight"
        if (held := self.buffers.get(key, self.weights.get(key))) is not None:
            is_transposed &= held.shape[::-1] == self.shape(layer)
            return held.T if is_transposed else held.reshape(len(held), -1)
        base = self.require_base("is a DoRA adapter")
        name = self.base_prefix + layer if base.shape(self.base_prefix + layer) else layer
        weight = base.weight(name, self.shape(layer), is_transposed)
        if not isinstance(base.source, Path) and self._is_merged_into(layer, weight):
            raise TunebookError(
                f"{base}: already has {self.name or 'the adapter'} merged into {layer}; "
                "give a new copy of the model as it was before training"
            )
        return weight

    def _is_merged_into(self, layer: str, weight: Floats) -> bool:
        """Returns whether a weight's rows have just the lengths that a trained DoRA gives them."""
        if self.kind != DORA or not self.weights[layer + B].any():
            return False
        lengths = np.linalg.norm(weight.astype(np.float64), axis=1)
        return np.allclose(lengths, abs(self.weights[layer + kinds.MAGNITUDE]), 5e-7, 0)

    def shape(self, layer: str) -> tuple[int, int]:
        """Returns (outputs, all else) of the weight that a layer adapts."""
        if (lazy := lazy_layer(self.weights, layer)) and lazy.outline:
            return lazy.outline[:2]
        shapes = kinds.layer_shapes(self.weights, layer)
        return kinds.matrix_shape(self.kind or LORA, shapes)

    def refuse_extras(self, cause: str) -> None:
        """Raises if it holds anything besides LoRA. `cause` ends the sentence that says so."""
        if extras := [*self.in_full, *self.buffers]:
            raise TunebookError(
                f"{self.name or 'the adapter'}: holds {extras[0]} besides its {self.title} layers, "
                f"{cause}"
            )

    @cached_property
    def in_full(self) -> list[str]:
        """The names of the weights that were trained in full."""
        return sorted(in_full(self.weights, self.alphas))

    @cached_property
    def layers(self) -> dict[str, list[str]]:
        """The names of each layer's weights. Beside LoRA, a weight trained in full stands alone."""
        if self.kind:
            adapted = {
                layer: [layer + end for end in kinds.SUFFIXES if layer + end in self.weights]
                for layer in self.alphas
            }
            return adapted | {name: [name] for name in self.in_full}
        grouped = defaultdict(list)
        for name in sorted(self.weights, reverse=True):  # so that "weight" comes before "bias"
            grouped[name.rpartition(".")[0] or name].append(name)
        return dict(grouped)

    def first_value(self, name: str) -> Floats | None:
        """Returns the value that a weight trained in full began with, if its run is at hand."""
        if self.origin is None or name not in self.weights:
            return None
        tensors, stored_names = self._first
        return tensors[stored_names.get(name, name)]

    @cached_property
    def _first(self) -> tuple[Tensors, dict[str, str]]:
        tensors = open_tensors(self.origin or Path())
        return tensors, {uncompiled(name): name for name in tensors.shapes}

    def completed(self, buffers: Arrays) -> Self:
        """Returns a checkpoint's adapter with its buffers, under an uncompiled model's names."""
        options = dict(self.peft_options)
        if names := options.get("weight_names"):
            options["weight_names"] = {uncompiled(k): uncompiled(v) for k, v in names.items()}
        alphas = _uncompiled(self.alphas)
        return replace(
            self,
            weights=_uncompiled(self.weights),
            alphas=alphas,
            buffers=_uncompiled(buffers) if options else {},
            keys={k: Keys(PEFT + k + A, PEFT + k + B, None) for k in alphas if options},
            peft_options=options,
        )

    def update(self, layer: str, frozen: Floats | None = None) -> Floats:
        """Returns what the adapter adds to a layer's weight, as (outputs, all else). DoRA needs
        that weight, and reads it from the base model unless it is given as `frozen`."""
        if self.kind == DORA and frozen is None:
            frozen = self.frozen(layer)
        return kinds.update(kinds.weights_of(self.weights, layer), self.alphas[layer], frozen)

    def rank(self, layer: str) -> int:
        return kinds.rank_of(kinds.layer_shapes(self.weights, layer))

    def scale(self, layer: str) -> float:
        return self.alphas[layer] / self.rank(layer)

    def matrices(self, layer: str) -> tuple[Floats, Floats]:
        """Returns A as (rank, inputs) and B as (outputs, rank), a convolution's too."""
        down, up = self.weights[layer + A], self.weights[layer + B]
        return down.reshape(len(down), -1), up.reshape(len(up), -1)

    def factors(self, layer: str, alpha: float | None = None) -> tuple[Floats, Floats]:
        """Returns A and B that give the layer's update under another alpha, by default its rank."""
        ratio = np.float32(self.alphas[layer] / (alpha or self.rank(layer)))
        return self.weights[layer + A], self.weights[layer + B] * ratio

    def all_biases(self) -> Arrays:
        """Returns a bias for each layer if any has one, since peft gives all layers one or none."""
        rows = {k: len(self.weights[k + B]) for k in self.alphas if self.biases}
        return {k: self.biases.get(k, np.zeros(count, np.float32)) for k, count in rows.items()}

    def to_bytes(self) -> bytes:
        self.write(file := io.BytesIO())
        return file.getvalue()

    def write(self, file: IO[bytes]) -> None:
        facts = {"format": FORMAT, "base_model": self.base_model, "alphas": self.alphas}
        facts |= {"family": self.family, "trigger": self.trigger}
        if self.kind not in (None, LORA):  # which a reader tells apart by the alphas
            facts["kind"] = self.kind
        facts |= {key: value for key in _OPTIONAL_FACTS if (value := getattr(self, key))}
        if self.peft_options:  # earlier releases read no such file without a "caveat"
            facts |= {"peft": self.peft_options, "caveat": ""}
        write_arrays(file, self.weights, {"tunebook": json.dumps(facts)})

    @classmethod
    def from_bytes(cls, raw: bytes, name: str, default_family: str | None = None) -> Self:
        """Reads what `to_bytes` wrote. `default_family` is for a file that does not name one."""
        try:
            notes = Tensors(partial(io.BytesIO, raw), name).notes
            if "tunebook" not in notes:
                raise TunebookError(
                    f"{name}: not an adapter from a Tunebook checkpoint, so its scale is unknown"
                )
            facts = _parse_facts(notes["tunebook"], FORMAT)
            if facts["format"] > FORMAT:
                raise TunebookError(f"{name}: written by a newer Tunebook; upgrade to read it")
            adapter = cls(
                load_arrays(raw, name),
                facts["alphas"],
                facts["base_model"],
                facts.get("family", default_family),
                facts.get("trigger", ""),
                kind=_kind_in(facts, name),
                **{key: facts[key] for key in _OPTIONAL_FACTS if key in facts},
            )
            _check_layers(adapter)
        except (ValueError, KeyError, AttributeError, safetensors.SafetensorError) as error:
            raise TunebookError(f"{name}: not a whole safetensors file ({error})") from error
        if adapter.kind and adapter.in_full and "peft" not in facts:
            raise TunebookError(
                f"{name}: weights are missing or unknown, such as {adapter.in_full[0]}"
            )
        return replace(adapter, peft_options=facts.get("peft", {}))


def _kind_in(facts: Mapping[str, Any], name: str) -> str | None:
    """Returns the kind of a file's adapter. A file that has layers and names no kind is LoRA."""
    kind: str | None = facts.get("kind", LORA if facts["alphas"] else None)
    if kind not in kinds.TITLES and (kind is not None or facts["alphas"]):
        raise TunebookError(
            f'{name}: is an adapter of the kind "{kind!s:.40}", and this Tunebook knows only '
            f"{', '.join(kinds.TITLES)}; upgrade to read it"
        )
    return kind


def _check_layers(adapter: Adapter) -> None:
    """Raises ValueError unless each layer has all its weights, finite and of shapes that fit."""
    if adapter.kind is None:
        return
    for layer in adapter.alphas:
        stored = kinds.weights_of(adapter.weights, layer)
        try:
            kinds.matrix_shape(adapter.kind, kinds.shapes_of(stored))
        except ValueError as error:
            raise ValueError(f"{layer} {error}") from None
        weights = stored.values()
        if not all(weight.dtype.kind == "f" and np.isfinite(weight).all() for weight in weights):
            raise ValueError(f"the weights of {layer} are not finite floats")


def _uncompiled(values: Mapping[str, Any]) -> dict[str, Any]:
    return {uncompiled(name): value for name, value in values.items()}
