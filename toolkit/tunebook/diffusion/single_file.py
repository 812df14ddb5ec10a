"""A base model that is one safetensors file, in its original code's layout.

Its parts are given diffusers' names, once, in the cache. A folder of links then makes one pipeline
of those and of the parts that the file lacks, and that is read like any other.
"""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from diffusers.loaders import single_file_utils as converters
from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES

from tunebook import hub
from tunebook.adapters.tensors import open_tensors
from tunebook.backends.weights import is_unused
from tunebook.diffusion import parts
from tunebook.diffusion.config import DiffusionConfig
from tunebook.diffusion.family import INDEX, Pretrained
from tunebook.errors import TunebookError
from tunebook.runs import atomic, cache

Tensors = dict[str, torch.Tensor]
DENOISER_PREFIX = "model.diffusion_model."  # where a file with several parts has its denoiser

# The prefix without which diffusers' converter for a class finds nothing.
_CONVERTER_PREFIXES = {"UNet2DConditionModel": DENOISER_PREFIX, "AutoencoderKLLTXVideo": "vae."}
# The levels that a text encoder's names have or lack, by its class and transformers' release.
_WRAPPERS = re.compile(r"^((text_|language_)?model\.)+")
_WAN22_LEVEL = re.compile(r"(encoder|decoder)\.(down|up)samples\.(\d+)\.\2samples\.(\d+)\.(.+)")
_WAN22_RESNET = {
    "residual.0": "norm1",
    "residual.2": "conv1",
    "residual.3": "norm2",
    "residual.6": "conv2",
    "shortcut": "conv_shortcut",
}


def convert(model: Any, weights: Tensors) -> tuple[Tensors, list[str]]:
    """Returns the weights under the model's names, and the names of those that it has no place for.

    Raises ValueError if a weight is missing or has another shape.
    """
    expected = {_unwrapped(name) for name, _ in model.named_parameters()}
    if not expected <= set(map(_unwrapped, weights)):
        try:
            weights = _renamed(model, weights)
        except (KeyError, IndexError, RuntimeError) as error:
            raise ValueError(repr(error)) from error
    found = {_unwrapped(name): tensor for name, tensor in weights.items()}
    converted = {}
    for name, weight in model.state_dict().items():
        stored = found.pop(_unwrapped(name), None)
        if stored is None and name == "lm_head.weight":
            if name in expected:  # ComfyUI leaves it out, since only hidden states are read
                converted[name] = torch.zeros(weight.shape, dtype=torch.bfloat16)
        elif stored is not None and stored.squeeze().shape == weight.squeeze().shape:
            converted[name] = stored.reshape(weight.shape)  # some convolutions are 1×1
        elif stored is not None or _unwrapped(name) in expected:
            has = "missing" if stored is None else f"{tuple(stored.shape)}"
            raise ValueError(f"{name} is {has}, not {tuple(weight.shape)}")
    return converted, [name for name in found if not is_unused(name)]


def with_flux_scales(weights: Tensors) -> Tensors:
    """Returns the weights with FLUX's norms ending in `.scale`. ComfyUI saves `.weight`."""
    norm = re.compile(r"(\.norm\.(query|key)_norm)\.weight$")
    return {norm.sub(r"\1.scale", name): tensor for name, tensor in weights.items()}


def _unwrapped(name: str) -> str:
    return _WRAPPERS.sub("", name)


def _renamed(model: Any, weights: Tensors) -> Tensors:
    model_class = type(model).__name__
    if "positional_embedding" in weights:
        prefixed = {f"clip.{name}": tensor for name, tensor in weights.items()}
        return dict(converters.convert_open_clip_checkpoint(model, prefixed, "clip."))
    if model_class in ("AutoencoderKLWan", "AutoencoderKLQwenImage"):
        renamed = {_wan22_vae_name(name): tensor for name, tensor in weights.items()}
        return dict(converters.convert_wan_vae_to_diffusers(renamed))
    if model_class == "AutoencoderKLFlux2":
        # It is FLUX.1's with a batch norm, and with each `quant_conv` inside its coder.
        inside = re.compile(r"^(en|de)coder\.(?=(post_)?quant_conv\.)")
        moved = {inside.sub("", name): tensor for name, tensor in weights.items()}
        norm = {name: tensor for name, tensor in weights.items() if name.startswith("bn.")}
        return dict(converters.convert_ldm_vae_checkpoint(moved, model.config)) | norm
    if model_class not in SINGLE_FILE_LOADABLE_CLASSES:
        return weights
    prefix = _CONVERTER_PREFIXES.get(model_class, "")
    prefixed = {prefix + name: tensor for name, tensor in with_flux_scales(weights).items()}
    rename = SINGLE_FILE_LOADABLE_CLASSES[model_class]["checkpoint_mapping_fn"]
    return dict(rename(checkpoint=prefixed, config=model.config))


def _wan22_vae_name(name: str) -> str:
    """Renames a weight in a level of Wan 2.2's VAE. diffusers' converter knows only Wan 2.1's."""
    if not (found := _WAN22_LEVEL.fullmatch(name)):
        return name
    coder, direction, level, place, rest = found.groups()
    block, (layer, _, ending) = f"{coder}.{direction}_blocks.{level}", rest.rpartition(".")
    if layer in _WAN22_RESNET:
        return f"{block}.resnets.{place}.{_WAN22_RESNET[layer]}.{ending}"
    return f"{block}.{direction}sampler.{rest}"


_DENOISERS = ("unet", "transformer")
# What the names of each other part start with.
_PREFIXES = {
    "first_stage_model.": "vae",
    "vae.": "vae",
    "cond_stage_model.transformer.": "text_encoder",
    "cond_stage_model.model.": "text_encoder",
    "conditioner.embedders.0.transformer.": "text_encoder",
    "conditioner.embedders.1.model.": "text_encoder_2",
    "text_encoders.clip_l.transformer.": "text_encoder",
    "text_encoders.t5xxl.transformer.": "text_encoder_2",
}
# The prefix of a model's only text encoder, whichever that is.
_ONLY_ENCODER = re.compile(r"text_encoders\.\w+\.transformer\.|conditioner\.embedders\.0\.model\.")
# The kinds that diffusers tells from a file's names, and that we train.
_KINDS = (
    *("v1", "v2", "xl_base", "flux-dev", "flux-schnell", "z-image-turbo"),
    *("ltx-video", "ltx-video-0.9.1", "wan-t2v-1.3B", "wan-t2v-14B", "wan-i2v-14B"),
)
# The kinds whose names fit several models, each of which is trained in its own way.
_AMBIGUOUS = {
    "v2": "SD 2 for 512 pixels, which predicts noise, or for 768, which predicts velocity",
    "z-image-turbo": "Tongyi-MAI/Z-Image or Tongyi-MAI/Z-Image-Turbo",
    "wan-t2v-14B": "Wan-AI/Wan2.1-T2V-14B-Diffusers, or one of Wan 2.2's two experts, which is not "
    "trained alone",
    "wan-i2v-14B": "Wan-AI/Wan2.1-I2V-14B-480P-Diffusers or its 720P form, "
    "Wan-AI/Wan2.2-TI2V-5B-Diffusers, or one of Wan 2.2's two experts, which is not trained alone",
}
_EDITORS = {"flux-dev": "FLUX.1 dev or Kontext", "qwen-image": "Qwen-Image or a Qwen-Image-Edit"}
_EDIT_2511 = "__index_timestep_zero__"  # ComfyUI's mark for what diffusers calls zero_cond_t
# The ends of names that show an objective which is not trained.
_OTHER_OBJECTIVES = {
    "edm_vpred.sigma_max": "an EDM",
    "edm_vpred.sigma_min": "an EDM",
    "edm_mean": "an EDM",
    "time_embed.cond_proj.weight": "an LCM",
    "time_embedding.cond_proj.weight": "an LCM",
    "__x0__": "an x0-predicting",
}
_PREDICTIONS = {"v": "v_prediction", "eps": "epsilon"}  # as a header has them: as diffusers does
_SCALES = ("scaled_fp8", ".scale_weight", ".weight_scale", ".absmax", ".comfy_quant", ".qweight")
_SCHEDULER = "scheduler/scheduler_config.json"
_SHARD_BYTES = 2 << 30
_CURE = "give the hub name or folder of the model that it was tuned from as `pipeline`"


@dataclass(frozen=True)
class SingleFile:
    path: Path
    pipeline: str  # the published model that has its configs, and the parts that it lacks
    prefixes: dict[str, str]  # by part, but for the denoiser
    shapes: Tensors  # with no values
    metadata: dict[str, str]
    is_guessed: bool  # see `Rules.guesses_single_file`

    @property
    def parts(self) -> tuple[str, ...]:
        return *_DENOISERS, *self.prefixes

    @property
    def is_video(self) -> bool:
        return _model_type(self.shapes).startswith(("wan", "ltx"))

    def refuse_unsuited(self, config: DiffusionConfig) -> None:
        """Raises if the file has an objective that is not trained, or may be another model."""
        for ending, objective in _OTHER_OBJECTIVES.items():
            if self._has(ending):
                raise TunebookError(
                    f"{self.path}: is {objective} model (it has {ending}), whose objective is not "
                    "trained; train on the model that it was tuned from"
                )
        if config.pipeline:
            return
        model_type = _model_type(self.shapes)
        choices = _AMBIGUOUS.get(model_type)
        # An editor that is given no picture trains just as the model that it was tuned from.
        if config.controls or self._has(_EDIT_2511):
            choices = choices or _EDITORS.get(model_type)
        if model_type == "ltx-video" and "vae" not in self.prefixes:
            choices = "any release of LTX-Video, each of which has its own VAE"
        if choices:
            raise TunebookError(f"{self.path}: could be {choices}; {_CURE}")

    def completed(self, rest: Pretrained, v_prediction: bool | None, weights: bool) -> Pretrained:
        """Returns the whole model, given the `rest` of it. Without `weights`, only configs."""
        self._refuse_other_pipeline(rest)
        in_file = [part for part in self.parts if part in parts.names(rest.folder)]
        digest = hub.fingerprint([self.path])
        folders = {path.name: path for path in rest.folder.iterdir() if path.is_dir()}
        converted = {}
        for part in in_file if weights else ():
            part_config = hub.read_config(rest.folder / part / "config.json")
            converted[part] = cache.path("models", digest, part, part_config, suffix="")
        folders |= converted
        index, scheduler = self._scheduling(rest, v_prediction)
        del folders["scheduler"]
        key = {name: str(path) for name, path in sorted(folders.items())}, index, scheduler
        folder = cache.path("pipelines", key, suffix="")
        makers = {
            place: partial(self._convert, rest.folder, part, digest)
            for part, place in converted.items()
        }
        makers[folder] = partial(_link, folders, index, scheduler)
        remarks = [
            f"{self.path.name} gives the {', '.join(in_file)}; the rest is {self.pipeline}'s"
        ]
        if "unet" in in_file:
            remarks.append(f"Its prediction type is {scheduler.get('prediction_type', 'epsilon')}")
        cache.sweep()  # a killed conversion may have left gigabytes
        cache.fill_folders(makers)
        return replace(
            rest,
            folder=folder,
            fingerprint=cache.digest(digest, rest.fingerprint),
            variants=rest.variants | dict.fromkeys(in_file, ""),
            remarks=(*remarks,),
            cached_folders=makers,
        )

    def _has(self, ending: str) -> bool:
        return any(name.endswith(ending) for name in self.shapes)

    def _refuse_other_pipeline(self, rest: Pretrained) -> None:
        if rest.registration.parts == ():
            raise TunebookError(f"{self.path}: one file cannot be a model like {self.pipeline}")
        if rest.index.get("boundary_ratio") is not None:
            raise TunebookError(
                f"{self.path}: one file holds only one of the two experts of {self.pipeline}; give "
                "that model as `model`"
            )
        if self._has(_EDIT_2511) and not self.is_guessed:
            denoiser = hub.read_config(rest.folder / "transformer/config.json")
            if not denoiser.get("zero_cond_t"):
                raise TunebookError(
                    f"{self.path}: is Qwen-Image-Edit-2511 (it has {_EDIT_2511}), and "
                    f"{self.pipeline} is not; {_CURE}"
                )

    def _scheduling(self, rest: Pretrained, v_prediction: bool | None) -> tuple[Any, Any]:
        """Returns the pipeline's index and its scheduler's config."""
        index, scheduler = rest.index, hub.read_config(rest.folder / _SCHEDULER)
        if "unet" not in index:
            if v_prediction is not None:
                raise TunebookError(f"{self.path}: is a flow model, so v_prediction does not apply")
            return index, scheduler
        if v_prediction is not None:
            scheduler["prediction_type"] = "v_prediction" if v_prediction else "epsilon"
        elif stated := self._stated_prediction():
            scheduler["prediction_type"] = stated
        if "ztsnr" in self.shapes and scheduler.get("prediction_type") == "v_prediction":
            index["scheduler"] = ["diffusers", "EulerDiscreteScheduler"]  # PNDM cannot start there
            scheduler |= {"rescale_betas_zero_snr": True, "timestep_spacing": "trailing"}
        return index, scheduler

    def _stated_prediction(self) -> str | None:
        """Returns the prediction type that an SD or SDXL file states, if it states one."""
        stated = self.metadata.get("modelspec.prediction_type")
        if "v_pred" in self.shapes or stated == "v":
            return "v_prediction"
        stated = stated or self.metadata.get("modelspec.predict_key")  # as ComfyUI calls it
        if not stated or self.is_guessed:
            return None
        prediction = _PREDICTIONS.get(stated.lower(), stated.lower())
        if prediction not in _PREDICTIONS.values():
            raise TunebookError(
                f"{self.path}: its header says that it predicts {stated!r:.40}, and only noise and "
                "velocity are trained. If the header is wrong, set v_prediction"
            )
        return prediction

    def _convert(self, published: Path, part: str, digest: str, folder: Path) -> None:
        """Writes a part into a folder, as its library's save_pretrained would."""
        if hub.fingerprint([self.path]) != digest:
            raise TunebookError(f"{self.path}: changed while it was in use; put it back and resume")
        stem = "model" if "text" in part else "diffusion_pytorch_model"
        shards = list(_shards(self._weights(parts.skeleton(published, part), part)))
        atomic.copy(published / part / "config.json", folder / "config.json")
        files: dict[str, str] = {}
        for number, shard in enumerate(shards, 1):
            name = f"{stem}-{number:05}-of-{len(shards):05}.safetensors"
            _save(shard, folder / name)
            files |= dict.fromkeys(shard, name)
        listing = json.dumps({"metadata": {}, "weight_map": files})
        atomic.write(folder / f"{stem}.safetensors.index.json", listing.encode())

    def _weights(self, model: Any, part: str) -> Tensors:
        """Returns a part's weights under diffusers' names, if they are just those of the model."""
        all_weights = safetensors.torch.load_file(self.path)
        prefix, others = self.prefixes.get(part, DENOISER_PREFIX), (*_PREFIXES, "text_encoders.")
        part_weights = {
            k.removeprefix(prefix): v for k, v in all_weights.items() if k.startswith(prefix)
        }
        part_weights = part_weights or {
            k: v for k, v in all_weights.items() if not k.startswith(others)
        }
        unlike = f"{self.path}: its {part} is not like that of {self.pipeline}"
        try:
            converted, spare = convert(model, part_weights)
        except ValueError as error:
            raise TunebookError(f"{unlike}: {error}; {_CURE}") from error
        for name in spare if part in _DENOISERS else ():
            # Outside the blocks, it may be the guidance embedder that tells dev from schnell.
            if "blocks." in name or (name.endswith(".weight") and not self.is_guessed):
                raise TunebookError(f"{unlike}: it also has {name}; {_CURE}")
        return converted


def read(path: Path, pipeline: str | None, is_guessed: bool = False) -> SingleFile:
    """Returns what a file's header tells. `pipeline` is the user's choice, if there is one."""
    shapes, metadata = _header(path)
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
    is_flux = any("single_blocks." in name or "single_transformer_" in name for name in shapes)
    for found in filter(None, map(_ONLY_ENCODER.match, () if is_guessed else shapes)):
        # FLUX.1's T5 is its second encoder, and LTX-Video's is its only one.
        if not (is_flux and found[0] in _PREFIXES):
            prefixes = {k: v for k, v in prefixes.items() if v != found[0]}
            prefixes["text_encoder"] = found[0]
    return SingleFile(
        path, pipeline or _usual(path, shapes), prefixes, shapes, metadata, is_guessed
    )


def _header(path: Path) -> tuple[Tensors, dict[str, str]]:
    """Returns a tensor with no values for each name, and the file's metadata."""
    if not path.exists():
        raise TunebookError(f"{path}: no such model file")
    if path.suffix.lower() == ".gguf":
        raise TunebookError(f"{path}: is already quantised; give the model's safetensors file")
    if path.suffix.lower() in (".ckpt", ".pt", ".pth", ".bin"):
        raise TunebookError(f"{path}: is pickled, and is never opened; give a safetensors file")
    try:
        file = open_tensors(path)
    except TunebookError as error:
        raise TunebookError(
            f"{error}. A model is a safetensors file, a diffusers folder or a hub name"
        ) from error
    return {
        name: torch.empty(shape, device="meta") for name, shape in file.shapes.items()
    }, file.notes


def _model_type(shapes: Tensors) -> str:
    """Returns diffusers' name for the kind of model that has these weights, or "" for none."""
    if any(name.endswith("transformer_blocks.0.img_mod.1.weight") for name in shapes):
        return "qwen-image"
    try:
        model_type = str(converters.infer_diffusers_model_type(with_flux_scales(shapes)))
    except (KeyError, IndexError, ValueError, UnboundLocalError):  # it has part of some model
        return ""
    if model_type != "v1":  # which is diffusers' last guess
        return model_type
    if f"{DENOISER_PREFIX}label_emb.0.0.weight" in shapes:  # with no text encoder to tell it by
        return "xl_base"
    return "v1" if f"{DENOISER_PREFIX}input_blocks.0.0.weight" in shapes else ""


def _usual(path: Path, shapes: Tensors) -> str:
    """Returns the published model of the file's family."""
    model_type = _model_type(shapes)
    if model_type == "qwen-image":
        return "Qwen/Qwen-Image"
    if model_type in _KINDS:
        published = converters.DIFFUSERS_DEFAULT_PIPELINE_PATHS[model_type]
        return str(published["pretrained_model_name_or_path"])
    what = f'looks like "{model_type}"' if model_type else "has the names of no model that we know"
    raise TunebookError(
        f"{path}: {what}. If it was tuned from one that Tunebook trains, such as a FLUX.2 klein, "
        "give that one's hub name or folder as `pipeline`"
    )


def _link(folders: Mapping[str, Path], index: Any, scheduler: Any, pipeline: Path) -> None:
    """Writes a pipeline whose parts are links to these folders."""
    atomic.write(pipeline / INDEX, json.dumps(index).encode())
    atomic.write(pipeline / _SCHEDULER, json.dumps(scheduler).encode())
    for name, path in folders.items():
        (pipeline / name).symlink_to(path)


def _shards(weights: Tensors) -> Iterator[Tensors]:
    shard, size = Tensors(), 0
    for name, weight in weights.items():
        if shard and size + weight.nbytes > _SHARD_BYTES:
            yield shard
            shard, size = {}, 0
        shard[name], size = weight, size + weight.nbytes
    yield shard


def _save(shard: Mapping[str, torch.Tensor], path: Path) -> None:
    """Saves copies, since some weights are parts of one. bfloat16 holds every 8-bit float exactly,
    and both back ends read it."""
    tensors = {
        name: tensor.to(torch.bfloat16 if tensor.element_size() == 1 else tensor.dtype, copy=True)
        for name, tensor in shard.items()
    }
    try:
        safetensors.torch.save_file({k: v.contiguous() for k, v in tensors.items()}, path)
    except safetensors.SafetensorError as error:
        raise OSError(str(error)) from error
