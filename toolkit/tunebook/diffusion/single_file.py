"""A base model that is one safetensors file, in its original code's layout.

diffusers' own converters rename its parts, once, into the cache. A folder of links then makes one
pipeline of those and of the parts that the file lacks, and that is read like any other.
"""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from diffusers.loaders import single_file_utils as converters
from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES

from tunebook import hub
from tunebook.diffusion import parts
from tunebook.diffusion.models import INDEX, Pretrained
from tunebook.errors import TunebookError
from tunebook.runs import atomic, cache

_Tensors = dict[str, torch.Tensor]
_DENOISERS = ("unet", "transformer")
_WITHIN = "model.diffusion_model."  # where a file with several parts has its denoiser
_OPEN_CLIP = ("conditioner.embedders.1.model.", "cond_stage_model.model.")
# What the names of each other part start with.
_PREFIXES = {
    "first_stage_model.": "vae",
    "vae.": "vae",
    "cond_stage_model.transformer.": "text_encoder",
    "conditioner.embedders.0.transformer.": "text_encoder",
    "text_encoders.clip_l.transformer.": "text_encoder",
    "text_encoders.t5xxl.transformer.": "text_encoder_2",
    **dict(zip(_OPEN_CLIP, ("text_encoder_2", "text_encoder"), strict=True)),
}
# The kinds that diffusers tells from a file's names, and that we train.
_KINDS = (
    *("v1", "v2", "xl_base", "flux-dev", "flux-schnell", "z-image-turbo"),
    *("ltx-video", "ltx-video-0.9.1", "wan-t2v-1.3B", "wan-t2v-14B", "wan-i2v-14B"),
)
_SCALES = ("scaled_fp8", ".scale_weight", ".weight_scale", ".absmax", ".comfy_quant", ".qweight")
_SCHEDULER = "scheduler/scheduler_config.json"
_SHARD_BYTES = 2 << 30


@dataclass(frozen=True)
class SingleFile:
    path: Path
    pipeline: str  # the published model that has its configs, and the parts that it lacks
    prefixes: dict[str, str]  # by part, but for the denoiser
    is_velocity: bool  # as the file says
    has_zero_terminal_snr: bool

    @property
    def parts(self) -> tuple[str, ...]:
        return *_DENOISERS, *self.prefixes

    def completed(self, rest: Pretrained, v_prediction: bool | None, weights: bool) -> Pretrained:
        """Returns the whole model, given the `rest` of it. Without `weights`, only configs."""
        if rest.module == "ddpm" or rest.index.get("boundary_ratio") is not None:
            raise TunebookError(f"{self.path}: one file cannot be a model like {self.pipeline}")
        own = [part for part in self.parts if part in parts.names(rest.folder)]
        digest = hub.fingerprint([self.path])
        folders = {path.name: path for path in rest.folder.iterdir() if path.is_dir()}
        folders |= {part: self._converted(rest.folder, part, digest) for part in own if weights}
        index, scheduler = self._scheduling(rest, v_prediction)
        del folders["scheduler"]
        key = {name: str(path) for name, path in sorted(folders.items())}, index, scheduler
        if not (folder := cache.path("pipelines", key, suffix="")).exists():
            with atomic.folder(folder) as scratch:
                atomic.write(scratch / INDEX, json.dumps(index).encode())
                atomic.write(scratch / _SCHEDULER, json.dumps(scheduler).encode())
                for name, path in folders.items():
                    (scratch / name).symlink_to(path)
        remarks = [f"{self.path.name} gives the {', '.join(own)}; the rest is {self.pipeline}'s"]
        if "unet" in own:
            remarks.append(f"Its prediction type is {scheduler.get('prediction_type', 'epsilon')}")
        variants = rest.variants | dict.fromkeys(own, "")
        fingerprint = cache.digest(digest, rest.fingerprint)
        return replace(
            rest, folder=folder, fingerprint=fingerprint, variants=variants, remarks=(*remarks,)
        )

    def _scheduling(self, rest: Pretrained, v_prediction: bool | None) -> tuple[Any, Any]:
        """Returns the pipeline's index and its scheduler's config."""
        index, scheduler = rest.index, hub.read_config(rest.folder / _SCHEDULER)
        if "unet" not in index:
            if v_prediction is not None:
                raise TunebookError(f"{self.path}: is a flow model, so v_prediction does not apply")
            return index, scheduler
        if v_prediction is not None or self.is_velocity:
            scheduler["prediction_type"] = "epsilon" if v_prediction is False else "v_prediction"
        if self.has_zero_terminal_snr and scheduler.get("prediction_type") == "v_prediction":
            index["scheduler"] = ["diffusers", "EulerDiscreteScheduler"]  # PNDM cannot start there
            scheduler |= {"rescale_betas_zero_snr": True, "timestep_spacing": "trailing"}
        return index, scheduler

    def _converted(self, published: Path, part: str, digest: str) -> Path:
        config = published / part / "config.json"
        folder = cache.path("models", digest, part, hub.read_config(config), suffix="")
        if folder.exists():
            return folder
        model = parts.skeleton(published, part)
        stem = "model" if "text" in part else "diffusion_pytorch_model"
        shards = list(_shards(self._renamed(model, part)))
        with atomic.folder(folder) as scratch:
            atomic.copy(config, scratch / config.name)
            files: dict[str, str] = {}
            for number, shard in enumerate(shards, 1):
                name = f"{stem}-{number:05}-of-{len(shards):05}.safetensors"
                _save(shard, scratch / name)
                files |= dict.fromkeys(shard, name)
            listing = json.dumps({"metadata": {}, "weight_map": files})
            atomic.write(scratch / f"{stem}.safetensors.index.json", listing.encode())
        return folder

    def _renamed(self, model: Any, part: str) -> _Tensors:
        """Returns a part's weights under diffusers' names, if they are just those of the model."""
        every, prefix = safetensors.torch.load_file(self.path), self.prefixes.get(part, _WITHIN)
        own = {name: each for name, each in every.items() if name.startswith(prefix)}
        own = own or {k: v for k, v in every.items() if not k.startswith(tuple(_PREFIXES))}
        found = {name.removeprefix(prefix): each for name, each in own.items()}
        expected = dict(model.named_parameters())
        unlike = f"{self.path}: its {part} is not like that of {self.pipeline}"
        cure = "give the model that it was tuned from as `pipeline`"
        try:
            if prefix in _OPEN_CLIP:
                found = converters.convert_open_clip_checkpoint(model, own, prefix)
            elif "text" not in part and not expected.keys() <= found.keys():
                convert = SINGLE_FILE_LOADABLE_CLASSES[type(model).__name__][
                    "checkpoint_mapping_fn"
                ]
                found = convert(checkpoint=own, config=model.config)
        except (KeyError, IndexError, ValueError, RuntimeError) as error:
            raise TunebookError(f"{unlike} ({error!r}); {cure}") from error
        # Only some releases of transformers have this level in CLIP.
        found = {name.removeprefix("text_model."): each for name, each in found.items()}
        renamed = {}
        for name, weight in model.state_dict().items():
            stored = found.pop(name.removeprefix("text_model."), None)
            if stored is not None and stored.squeeze().shape == weight.squeeze().shape:
                renamed[name] = stored.reshape(weight.shape)  # some convolutions are 1×1
            elif stored is not None or name in expected:
                has = "missing" if stored is None else f"{tuple(stored.shape)}"
                raise TunebookError(f"{unlike}: {name} is {has}, not {(*weight.shape,)}; {cure}")
        if part in _DENOISERS and (more := [name for name in found if "blocks." in name]):
            raise TunebookError(f"{unlike}: it also has {more[0]}; {cure}")
        return renamed


def read(path: Path, pipeline: str | None) -> SingleFile:
    """Returns what a file's header tells. `pipeline` is the user's choice, if there is one."""
    shapes, notes = _header(path)
    if any("lora_" in name or ".lora." in name or "lokr_" in name for name in shapes):
        raise TunebookError(
            f"{path}: is an adapter; give its base as `model`, and it as start_from"
        )
    if scale := next((name for name in shapes if name.endswith(_SCALES)), None):
        raise TunebookError(
            f"{path}: is already quantised ({scale}); give the bf16, fp16 or plain fp8 file, and "
            "set `quantize`"
        )
    prefixes = {
        part: start
        for start, part in _PREFIXES.items()
        if any(name.startswith(start) for name in shapes)
    }
    is_velocity = "v_pred" in shapes or notes.get("modelspec.prediction_type") == "v"
    return SingleFile(
        path, pipeline or _usual(path, shapes), prefixes, is_velocity, "ztsnr" in shapes
    )


def _header(path: Path) -> tuple[_Tensors, dict[str, str]]:
    """Returns a tensor with no values for each name, and the file's metadata."""
    if not path.exists():
        raise TunebookError(f"{path}: no such model file")
    if path.suffix.lower() == ".gguf":
        raise TunebookError(f"{path}: is already quantised; give the model's safetensors file")
    if path.suffix.lower() in (".ckpt", ".pt", ".pth", ".bin"):
        raise TunebookError(f"{path}: is pickled, and is never opened; give a safetensors file")
    try:
        with safetensors.safe_open(path, "pt") as file:
            shapes = {name: file.get_slice(name).get_shape() for name in file.offset_keys()}
            notes = file.metadata() or {}
    except (OSError, safetensors.SafetensorError) as error:
        raise TunebookError(
            f"{path}: is not a whole safetensors file ({error}). A model is such a file, a "
            "diffusers folder or a hub name"
        ) from error
    return {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}, notes


def _usual(path: Path, shapes: _Tensors) -> str:
    """Returns the published model of the file's family."""
    if any(name.endswith("transformer_blocks.0.img_mod.1.weight") for name in shapes):
        return "Qwen/Qwen-Image"
    kind = converters.infer_diffusers_model_type(shapes)
    is_known = kind != "v1" or f"{_WITHIN}input_blocks.0.0.weight" in shapes  # v1 is its last guess
    if kind in _KINDS and is_known:
        return str(converters.fetch_diffusers_config(shapes)["pretrained_model_name_or_path"])
    what = f'looks like "{kind}"' if is_known else "has the names of no model that we know"
    raise TunebookError(
        f"{path}: {what}. If it was tuned from one that Tunebook trains, such as a FLUX.2 klein, "
        "give that one's hub name or folder as `pipeline`"
    )


def _shards(weights: _Tensors) -> Iterator[_Tensors]:
    shard, size = _Tensors(), 0
    for name, weight in weights.items():
        if shard and size + weight.nbytes > _SHARD_BYTES:
            yield shard
            shard, size = {}, 0
        shard[name], size = weight, size + weight.nbytes
    yield shard


def _save(shard: Mapping[str, torch.Tensor], path: Path) -> None:
    """Saves copies, since some weights are parts of one. bfloat16 holds every 8-bit float exactly,
    and both back ends read it."""
    own = {
        name: each.to(torch.bfloat16 if each.element_size() == 1 else each.dtype, copy=True)
        for name, each in shard.items()
    }
    try:
        safetensors.torch.save_file({k: v.contiguous() for k, v in own.items()}, path)
    except safetensors.SafetensorError as error:
        raise OSError(str(error)) from error
