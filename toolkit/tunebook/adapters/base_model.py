"""The frozen weights of a base model, which DoRA's update depends on. They are read a layer at a
time, from a torch module or from files that are on this machine. Nothing is downloaded."""

import math
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from tunebook.adapters import names
from tunebook.adapters.tensors import open_tensors
from tunebook.errors import TunebookError
from tunebook.training.lora import uncompiled
from tunebook.training.streams import Floats

_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
_DENOISERS = ("unet", "transformer")
_PART = re.compile(r"(?:text_encoder(?:_\d)?|transformer_2)\.")
_WRAPPERS = re.compile(r"^base_model\.model\.|\.base(_layer)?(?=\.weight$)")
_SCALES = ("weight_scale", "scale_weight", "weight_scale_inv")  # beside a quantised weight


class Module(Protocol):
    """A torch module, as far as it is used here."""

    def named_parameters(self, *, remove_duplicate: bool) -> Any: ...

    def named_buffers(self) -> Any: ...

    def named_modules(self) -> Any: ...


BaseSource = str | os.PathLike[str] | Module


class _Place(NamedTuple):
    """Where a weight is in a file."""

    file: Path
    key: str
    start: int = 0  # its first row, since it may be a part of a fused layer
    shift: int = 0  # how far its rows are rolled


@dataclass(frozen=True, eq=False)
class Base:
    """A model's weights, by the names of an adapter's layers."""

    source: Path | Module  # a pipeline's folder, a model's folder, a safetensors file or a module
    rest: "Base | None" = None  # the pipeline that has the text encoders which one file lacks

    @property
    def is_one_file(self) -> bool:
        return isinstance(self.source, Path) and self.source.is_file()

    def __str__(self) -> str:
        return str(self.source) if isinstance(self.source, Path) else type(self.source).__name__

    def shape(self, layer: str) -> tuple[int, ...] | None:
        """Returns the shape of a layer's weight as it is stored, or None if there is none."""
        key = self._key(layer)
        return self._index[key][1] if key else None

    def weight(self, layer: str, shape: tuple[int, int], is_transposed: bool = False) -> Floats:
        """Returns a layer's weight, which should be of `shape`: (outputs, all else). A file does
        not say which layers are transformers' Conv1D, so `is_transposed` says if the model has any.
        """
        if not (key := self._key(layer)):
            raise TunebookError(
                f"{self}: has no layer {layer}; give the very model that the adapter was trained "
                "on, with its text encoders"
            )
        place, stored = self._index[key]
        stem = (place.key if isinstance(place, _Place) else key).removesuffix("weight")
        is_scaled = any(stem + end in self._index for end in _SCALES)
        if is_scaled or not (isinstance(place, _Place) or place.is_floating_point()):
            raise TunebookError(f"{self}: {layer} is quantised; give the unquantised base model")
        if not isinstance(self.source, Path):
            is_transposed = key in self._transposed
        if is_transposed and stored == shape[::-1]:
            return self._read(place, stored[0]).T
        if (*stored[:1], math.prod(stored[1:])) != shape:
            raise TunebookError(
                f"{self}: {layer} is {stored}, and the adapter is for {shape}; give the model that "
                "it was trained on"
            )
        return self._read(place, stored[0]).reshape(shape)

    def _read(self, place: Any, rows: int) -> Floats:
        if isinstance(place, _Place):
            stored = open_tensors(place.file)[place.key][place.start : place.start + rows]
            return np.roll(stored, place.shift, axis=0) if place.shift else stored
        return np.asarray(place.detach().cpu().float().numpy())

    def _key(self, layer: str) -> str | None:
        """Returns the name of a layer's weight. transformers saves some models with one level more
        or less than they have in memory, such as CLIP's `text_model`."""
        part = found[0] if (found := _PART.match(layer)) else ""
        name = f"{layer.removeprefix(part)}.weight"
        for key in (part + name, part + name.partition(".")[2]):
            if key in self._index and key != "weight":
                return key
        deeper = [
            key
            for key in self._index
            if key.startswith(part) and key.removeprefix(part).partition(".")[2] == name
            if part or not _PART.match(key)
        ]
        return deeper[0] if len(deeper) == 1 else None

    @cached_property
    def _index(self) -> dict[str, tuple[Any, tuple[int, ...]]]:
        """Each tensor's place and shape. In a module, a place is the tensor itself."""
        if not isinstance(self.source, Path):
            # Not its `state_dict`, in which a model that `tb.train` has adapted adds the update.
            weights = [*self.source.named_parameters(remove_duplicate=False)]
            weights += self.source.named_buffers()
            held = {uncompiled(k): (v, tuple(v.shape)) for k, v in weights}
            return {_unwrapped(name): entry for name, entry in held.items()} | held
        index: dict[str, tuple[Any, tuple[int, ...]]] = {}
        for file, prefix in _files(self.source).items():
            shapes = open_tensors(file).shapes
            index |= dict(_originals(file, shapes)) if file == self.source else {}
            index |= {prefix + key: (_Place(file, key), shape) for key, shape in shapes.items()}
        parts = {key.partition(".")[0] for key in index}
        for key, entry in self.rest._index.items() if self.rest else ():
            if key.startswith(names.TEXT_ENCODER) and key.partition(".")[0] not in parts:
                index[key] = entry
        return index

    @cached_property
    def _transposed(self) -> set[str]:
        assert not isinstance(self.source, Path)
        modules = self.source.named_modules()
        return {_unwrapped(f"{name}.weight") for name, layer in modules if hasattr(layer, "nf")}


def _unwrapped(name: str) -> str:
    return _WRAPPERS.sub("", uncompiled(name))


_Entry = tuple[str, tuple[_Place, tuple[int, ...]]]
_DENOISER_KEY = re.compile(r"(?:model\.diffusion_model\.)?(.+)\.weight")
_CLIP_KEY = re.compile(
    r"(?:cond_stage_model|conditioner\.embedders\.0|text_encoders\.clip_l)\.transformer\.(.+)"
)
_OPEN_CLIP_KEY = re.compile(
    r"(cond_stage_model|conditioner\.embedders\.[01])\.model\.transformer\.resblocks\.(\d+)\.(.+)"
)
_OPEN_CLIP = {
    "attn.in_proj_weight": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "attn.out_proj.weight": ["self_attn.out_proj"],
    "mlp.c_fc.weight": ["mlp.fc1"],
    "mlp.c_proj.weight": ["mlp.fc2"],
}


def _originals(file: Path, shapes: Mapping[str, tuple[int, ...]]) -> Iterator[_Entry]:
    """Yields the layers of a single file in its original code's layout, by diffusers' names."""
    matrices = [key for key, shape in shapes.items() if len(shape) > 1]
    stems = {key: found[1] for key in matrices if (found := _DENOISER_KEY.fullmatch(key))}
    flat = {key: stem.replace(".", "_") for key, stem in stems.items()}
    counted = names.from_original_unet(flat.values())
    readings = [
        {
            key: layers
            for key, name in flat.items()
            if (layers := names.layers_of(counted.get(name, name), naming, is_flat=True))
        }
        for naming in names.NAMINGS
    ]
    held = max(readings, key=len)
    for key in matrices:
        if found := _CLIP_KEY.fullmatch(key):
            held[key] = [f"text_encoder.{found[1].removesuffix('.weight')}"]
        elif found := _OPEN_CLIP_KEY.fullmatch(key):
            part = "text_encoder_2" if found[1].endswith("1") else "text_encoder"
            block = f"{part}.text_model.encoder.layers.{found[2]}"
            held[key] = [f"{block}.{layer}" for layer in _OPEN_CLIP.get(found[3], ())]
    for key, layers in held.items():
        (rows, *rest), start = shapes[key], 0
        counts = [rows] if len(layers) == 1 else names.row_counts(layers, rest[0])
        shift = rows // 2 if stems.get(key) == names.FINAL_NORM else 0
        for layer, count in zip(layers, counts, strict=True) if sum(counts) == rows else ():
            yield f"{layer}.weight", (_Place(file, key, start, shift), (count, *rest))
            start += count


def _files(path: Path) -> dict[Path, str]:
    """Returns a model's files, each with what goes before its keys. Of several variants, such as
    fp16, the plain one comes last, and so counts."""
    if path.is_file():
        return {path: ""}
    folders = {path: ""}
    if any((path / name).is_dir() for name in _DENOISERS):
        parts = {part: f"{part.name}." for part in path.iterdir() if _PART.match(f"{part.name}.")}
        folders = parts | {path / name: "" for name in _DENOISERS}
    return {
        file: prefix
        for folder, prefix in folders.items()
        for file in sorted(folder.glob("[!.]*.safetensors"), key=lambda f: -f.name.count("."))
    }


def _cached(name: str) -> Path | None:
    """Returns a hub model's folder in Hugging Face's cache. Its name may end in "@commit"."""
    name, _, commit = name.partition("@")
    if not _HUB_NAME.fullmatch(name):
        return None
    # As huggingface_hub finds it, which is not installed without torch.
    home = os.environ.get("HF_HOME") or Path(
        os.environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface"
    )
    cache = os.environ.get("HF_HUB_CACHE") or Path(home, "hub")
    folder = Path(os.path.expanduser(cache), f"models--{name.replace('/', '--')}")
    snapshots = {snapshot.name: snapshot for snapshot in folder.glob("snapshots/*")}
    if commit:
        return snapshots.get(commit)
    if len(snapshots) == 1:  # which has no branch's name if it was fetched by its commit
        return snapshots.popitem()[1]
    main = folder / "refs" / "main"
    return snapshots.get(main.read_text().strip()) if main.is_file() else None


def find_base(model: str) -> Base | None:
    """Returns the model that an adapter names, if its files are on this machine."""
    path = Path(model) if os.path.isabs(model) else _cached(model)
    return Base(path) if path and os.path.exists(path) and _files(path) else None


def as_base(source: BaseSource | None) -> Base | None:
    """Returns the base model that a user gave, if any."""
    if source is None:
        return None
    if not isinstance(source, str | os.PathLike):
        if not hasattr(source, "named_parameters"):
            raise TunebookError(
                "base: give a model's folder, file or hub name, or a torch module, not a "
                f"{type(source).__name__}"
            )
        return Base(source)
    path = os.path.abspath(os.path.expanduser(source))
    if found := find_base(path) or find_base(os.fspath(source)):
        return found
    raise TunebookError(
        f"{os.fspath(source)}: has no safetensors files on this machine, and a base model is never "
        "downloaded for this; give its folder, or fetch it first with `hf download`"
    )
