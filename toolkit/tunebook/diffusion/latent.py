"""Latent diffusion: the text encoders, the VAE, and the `TextToImage` that each family fills in.

Text encoders are run by the stock pipeline's own `encode_prompt`. The VAE always works in float32,
since SDXL's overflows in less, and a video VAE works in tiles.
"""

import bisect
import inspect
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import diffusers
import numpy as np
import torch

from tunebook import hub
from tunebook.adapters.names import SECOND_EXPERT
from tunebook.backends.memory import advising, empty_caches, release
from tunebook.backends.torch import distributed, frozen
from tunebook.backends.torch.device import (
    choose_device,
    choose_precision,
    half_precision,
    repeatable,
    seeded,
)
from tunebook.backends.torch.tensors import uploaded
from tunebook.data.data_file import Size, Window
from tunebook.diffusion import parts
from tunebook.diffusion.config import DiffusionConfig
from tunebook.diffusion.family import (
    INDEX,
    ControlUse,
    Denoiser,
    Encoders,
    Objective,
    Predict,
    Pretrained,
    SampleRequest,
)
from tunebook.diffusion.noise import conditions, from_pixels, host_values, to_pixels
from tunebook.diffusion.parts import with_adapter
from tunebook.errors import TunebookError
from tunebook.runs.cache import Encoder
from tunebook.training.streams import Floats
from tunebook.training.task import Arrays, Pixels, Shapes, State


@dataclass(frozen=True)
class TextEncoderSpec:
    """How a family encodes a caption."""

    encode: Callable[[Any, Any], Mapping[str, torch.Tensor]]  # (pipeline, text) -> a batch of one
    shapes: Shapes  # of what that gives, for the longest text; `text` is (tokens, width)
    tokenizer: str = "tokenizer"  # the one that reads furthest
    wrap: Callable[[Any, str], str] = lambda tokenizer, text: text  # in a chat template, say
    pipeline: str | None = None  # the class that reads it, if that is not the model's own
    # For an encoder that reads a whole text with its control: `encode` then takes a tuple of
    # the text and each control.
    processor: Callable[[Path], Any] | None = None
    reference_tokens: int = 0  # that each control after the first adds to the longest text
    version: int = 1  # raised when the same weights and text come to give another encoding
    # What a run adds: see `text_encoders`. `variant` names all that changes an encoding.
    variant: tuple[str, ...] = ()
    prepare: Callable[[Any], None] = lambda pipeline: None
    tokenize: Callable[[str], Arrays] = lambda text: {}


@dataclass(frozen=True)
class Clip:
    """A family's CLIP encoders, which a run may train, or read at another layer."""

    parts: tuple[str, ...]
    # (the encoders, their tokens, skip) -> the entries of the encoding that come from them
    encode: Callable[[Sequence[Any], Sequence[torch.Tensor], int], Mapping[str, torch.Tensor]]
    skip: int = 0  # the layer that is read, of which 1 is the last; 0 where there is no choice


def text_encoder_identity(source: Pretrained, spec: TextEncoderSpec, precision: str) -> str:
    folder = source.folder
    used = parts.names(folder, "text_encoder") + parts.names(folder, "tokenizer")
    prints = [parts.fingerprint(source, part) for part in sorted(used)]
    if spec.processor:  # whose pipelines each have a template of their own
        prints += [parts.fingerprint(source, "processor"), source.index["_class_name"]]
    if spec.version > 1:
        prints.append(f"version {spec.version}")
    prints += [*spec.variant, *_outside_code(source)]
    return repr((prints, _prompt_options(folder), spec.shapes, precision))


def _outside_code(source: Pretrained) -> list[str]:
    """Returns what makes an edit to a user's family miss the cache."""
    code = source.registration.code
    return [code, source.index["_class_name"]] if code else []


def encode_texts(
    source: Pretrained,
    spec: TextEncoderSpec,
    device: torch.device,
    dtype: torch.dtype,
    texts: Iterable[Any],
) -> Iterator[Arrays]:
    """Encodes texts one at a time, so that an encoding's bits do not depend on the other texts."""
    cure = "close what else uses that memory, or use a model with a smaller encoder"
    if dtype == torch.float32 and half_precision(device) == "bfloat16":
        cure = 'resume with precision = "bfloat16"'
    with advising(device, "text encoder", cure):
        pipeline = source.read(_text_pipeline, source, spec, device, dtype)
        spec.prepare(pipeline)
    try:
        for text in texts:
            with torch.no_grad(), repeatable(device), advising(device, "text encoder", cure):
                encoded = spec.encode(pipeline, text)
            yield {name: value[0].detach().float().cpu().numpy() for name, value in encoded.items()}
    finally:
        del pipeline
        release()


def lost_words(folder: Path, spec: TextEncoderSpec, texts: Iterable[str]) -> dict[str, str]:
    """Returns the end of each overlong text, from the start of the first word that is cut."""
    if spec.processor:
        return {}
    tokenizer = parts.tokenizer(folder, spec.tokenizer)
    room: int = spec.shapes["text"][0] - tokenizer.num_special_tokens_to_add()
    ending = spec.wrap(tokenizer, "\0").partition("\0")[2]

    def fits(words: str) -> bool:
        wrapped = spec.wrap(tokenizer, words).removesuffix(ending)
        return len(tokenizer.encode(wrapped, add_special_tokens=False, verbose=False)) <= room

    def rest(text: str) -> str:
        # Not every script has spaces.
        ends = [word.end() for word in re.finditer(r"\S{1,30}", text)]
        kept = bisect.bisect(ends, False, key=lambda end: not fits(text[:end]))
        return text[ends[kept - 1] if kept else 0 :].strip()

    return {text: lost for text in texts if not fits(text) and (lost := rest(text))}


def _prompt_options(folder: Path) -> dict[str, Any]:
    """Returns the pipeline's own settings, such as SDXL's force_zeros_for_empty_prompt."""
    index = hub.read_config(folder / INDEX)
    return {key: value for key, value in index.items() if isinstance(value, bool)}


def _text_pipeline(
    source: Pretrained, spec: TextEncoderSpec, device: torch.device, dtype: torch.dtype
) -> Any:
    """Returns the stock pipeline with only its tokenizers and text encoders loaded."""
    folder = source.folder
    with hub.quiet():
        pipeline_class = getattr(diffusers, spec.pipeline or source.index["_class_name"])
    accepted = inspect.signature(pipeline_class).parameters
    given: dict[str, Any] = {name: None for name, p in accepted.items() if p.default is p.empty}
    given |= _prompt_options(folder) | {"requires_safety_checker": False, "add_watermarker": False}
    given |= {name: parts.tokenizer(folder, name) for name in parts.names(folder, "tokenizer")}
    for name in parts.names(folder, "text_encoder"):
        given[name] = parts.load(source, name, device, dtype)
    if spec.processor:
        given["processor"] = spec.processor(folder / "processor")
    return pipeline_class(**{name: value for name, value in given.items() if name in accepted})


_SMALLER = "start a new run with a lower resolution"
_NO_PREVIEWS = f"resume with preview_every = 0, or {_SMALLER}"


def encode_pixels(
    source: Pretrained, device: torch.device, pictures: Iterable[Pixels]
) -> Iterator[Arrays]:
    vae = _load_vae(source, device)
    device = vae.device
    try:
        for pixels in pictures:
            with torch.no_grad(), repeatable(device), advising(device, "VAE", _SMALLER):
                values = from_pixels(pixels[None])
                is_still = is_video_vae(vae) and pixels.ndim == 3
                picture = torch.from_numpy(values[:, :, None] if is_still else values).to(device)
                mean, log_variance = moments(vae, picture)
            centre, spread = _statistics(vae, mean)
            found = {"mean": (mean - centre) / spread}
            if log_variance is not None:
                found["log_variance"] = log_variance - 2 * spread.log()
            yield {name: _to_numpy(moment[0], source) for name, moment in found.items()}
    finally:
        del vae
        release()


def moments(vae: Any, picture: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Returns a latent's mean and log-variance. An autoencoder such as Sana's has no variance."""
    output = vae.encode(picture)
    posterior = getattr(output, "latent_dist", None)
    return (output[0], None) if posterior is None else (posterior.mean, posterior.logvar)


def decode_latents(
    source: Pretrained, device: torch.device, latents: Iterable[torch.Tensor]
) -> Iterator[Floats]:
    """Decodes (1, channels, ...) latents to (3, ...) pictures or clips."""
    vae = _load_vae(source, device)
    device = vae.device
    try:
        for latent in (latent.to(device) for latent in latents):
            empty_caches()  # the denoiser's spare buffers
            latent = latent[:, :, None] if is_video_vae(vae) and latent.ndim == 4 else latent
            centre, spread = _statistics(vae, latent)
            # Later LTX-Video decoders take a timestep, and some add noise of their own.
            timestep = [latent.new_zeros(1)] if vae.config.get("timestep_conditioning") else []
            adds_noise = any(vae.config.get("decoder_inject_noise", ()))
            rng = seeded(device) if adds_noise else nullcontext()
            with torch.no_grad(), repeatable(device), advising(device, "VAE", _NO_PREVIEWS), rng:
                picture = vae.decode(latent * spread + centre, *timestep).sample
            yield _to_numpy(picture[0], source)
    finally:
        del vae
        release()


def round_trip(source: Pretrained, device: str, pictures: Iterable[Pixels]) -> list[Pixels]:
    """Encodes and decodes pictures of (height, width, 3)."""
    where = choose_device(device)
    latents = [
        torch.from_numpy(encoded["mean"][None])
        for encoded in encode_pixels(source, where, pictures)
    ]
    decoded = (to_pixels(picture[None])[0] for picture in decode_latents(source, where, latents))
    return [
        picture.reshape(picture.shape[-3:]) for picture in decoded
    ]  # a video VAE gives one frame


def _load_vae(source: Pretrained, device: torch.device) -> Any:
    vae = parts.load(source, "vae", device, torch.float32)
    if source.is_video:
        vae.enable_tiling()
    return vae


def _to_numpy(values: torch.Tensor, source: Pretrained) -> Floats:
    """Returns the values with no axis of frames for a picture model, which may have a video VAE."""
    return (values if source.is_video or values.ndim == 3 else values[:, 0]).cpu().numpy()


def is_video_vae(vae: Any) -> bool:
    return any(isinstance(layer, torch.nn.Conv3d) for layer in vae.modules())


def _statistics(vae: Any, latent: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the shift and the divisor that normalise the VAE's raw latent."""
    # By channel. Wan has them in its config, and LTX-Video among its weights.
    held = vae.config if vae.config.get("latents_mean") else dict(vae.named_buffers())
    if "latents_mean" in held:
        centre, spread = (torch.as_tensor(held[f"latents_{k}"]).to(latent) for k in ("mean", "std"))
        scale, shape = vae.config.get("scaling_factor", 1), (-1, *[1] * (latent.ndim - 2))
        return centre.view(shape), spread.view(shape) / scale
    if not hasattr(vae, "bn"):
        shift, scale = vae.config.get("shift_factor") or 0, vae.config.scaling_factor
        return latent.new_tensor(shift), latent.new_tensor(1 / scale)
    # FLUX.2 has a statistic for each channel at each place in a 2×2 patch.
    patches = latent.shape[2] // 2, latent.shape[3] // 2
    spread = (vae.bn.running_var + vae.config.batch_norm_eps).sqrt()
    return vae.bn.running_mean.view(-1, 2, 2).tile(patches), spread.view(-1, 2, 2).tile(patches)


# The usual starting point for DreamBooth LoRA. None of these was tuned on real weights.
DEFAULTS = {
    "steps": 1000,
    "batch_size": 1,
    "learning_rate": 1e-4,
    "schedule": "constant",
    "warmup_steps": 0,
    "max_grad_norm": 1,
    "timestep_power": 1,
    "rank": 16,
    "checkpoint_every": 100,
    "evaluate_every": 100,
    "preview_every": 250,
    "preview_count": 2,
    "gradient_checkpointing": True,
}
_VIDEO_DEFAULTS = DEFAULTS | {
    "targets": ["to_q", "to_k", "to_v", "to_out.0"],
    "windows": 4,
    "preview_count": 1,
    "preview_steps": 30,
}


@dataclass(frozen=True)
class Latents:
    """How a VAE maps pixels to latents."""

    channels: int
    scale: int  # pixels to a latent's side
    resolution: int  # that the VAE was made for
    frame_step: int = 0  # frames to a latent, after the first; 0 for a VAE of pictures

    def shape(self, size: Size, window: Window | None) -> tuple[int, ...]:
        """Returns a latent's shape: (channels, height, width), with any frames before height."""
        frames = [(window.frames - 1) // self.frame_step + 1] if window else []
        return self.channels, *frames, size[1] // self.scale, size[0] // self.scale


def latents_of(folder: Path, in_channels: int, patch: int = 1) -> Latents:
    config = parts.config(folder, "vae")
    if in_channels != config["latent_channels"] * patch**2 or config.get("latents_mean"):
        raise TunebookError(
            f"{folder}: is an inpainting, control or other variant, which is not trained"
        )
    scale = 2 ** (len(config["block_out_channels"]) - 1)
    return Latents(config["latent_channels"], scale, int(np.min(config["sample_size"])))


def classifier_free(
    prompted: torch.Tensor, plain: Callable[[], torch.Tensor], guidance: float
) -> torch.Tensor:
    """Returns a prediction that is pushed away from the one for no prompt."""
    return prompted if guidance <= 1 else (base := plain()) + guidance * (prompted - base)


_Controls = Iterable[tuple[Pixels, int]]  # each control, and the frames of the clip that it starts


def as_latents(source: Pretrained, device: torch.device, controls: _Controls) -> Iterator[Arrays]:
    for encoded in encode_pixels(source, device, (pixels for pixels, _ in controls)):
        yield {"control": encoded["mean"]}


@dataclass(frozen=True)
class ControlEncoder:
    """How a family encodes a control: an edit's input, or a clip's first frame."""

    use: ControlUse
    encode: Callable[[Pretrained, torch.device, _Controls], Iterator[Arrays]] = as_latents
    shapes: Callable[[tuple[int, ...]], Shapes] = lambda latent: {"control": latent}
    parts: tuple[str, ...] = ("vae",)  # that `encode` reads
    # Whether `predict` reads the controls after the first, as `control_2`, `control_3` and so on.
    takes_several: bool = False


_InitSampler = Callable[[int, tuple[int, ...], torch.Generator], tuple[Any, torch.Tensor]]
_Guide = Callable[[torch.Tensor, Callable[[], torch.Tensor], float], torch.Tensor]


def init_sampler(
    folder: Path,
    corrections: Mapping[str, Any],
    steps: int,
    shape: tuple[int, ...],
    generator: torch.Generator,
) -> tuple[Any, torch.Tensor]:
    """Returns the model's own scheduler, with these corrections to its config, and its noise."""
    saved = parts.config(folder, "scheduler")
    scheduler = parts.scheduler(folder, **{k: v for k, v in corrections.items() if k in saved})
    scheduler.set_timesteps(steps)
    noise = torch.randn(shape, generator=generator)
    return scheduler, noise * getattr(scheduler, "init_noise_sigma", 1)


@dataclass(frozen=True)
class TextToImage:
    """The `Family` of a latent diffusion model that draws pictures or clips from text."""

    name: str
    source: Pretrained
    defaults: Mapping[str, Any]  # config values. Those that it lacks are the usual ones
    latents: Latents
    objective: Objective
    text_encoder: TextEncoderSpec
    predict: Callable[[Any, Mapping[str, torch.Tensor]], torch.Tensor]
    patch: int = 1  # latents to a token's side
    # (steps, a latent's shape, generator) -> a scheduler that is ready to step, and the noise.
    # None is the model's own scheduler, and Gaussian noise.
    init_sampler: _InitSampler | None = None
    # (the prediction, a second pass with the negative prompt, guidance) -> what is followed
    guide: _Guide | None = classifier_free
    clip: Clip | None = None
    control_encoder: ControlEncoder = ControlEncoder("never")
    mlx: Callable[[], Denoiser] | None = None
    trims_text: bool = False
    has_experts: bool = False  # then a second denoiser is the first one's SECOND_EXPERT
    # (a sample's last latent, what it was conditioned on) -> the latent to decode
    postprocess_latent: Callable[[torch.Tensor, Arrays], torch.Tensor] = lambda latent, _: latent
    live_parts: tuple[str, ...] = ()  # the text encoders that a run has put in the denoiser

    def __post_init__(self) -> None:
        usual = _VIDEO_DEFAULTS if self.frame_step else DEFAULTS
        defaults = {**usual, "resolution": self.latents.resolution, **self.defaults}
        object.__setattr__(self, "defaults", defaults)

    @property
    def denoiser(self) -> str:
        """The part of the pipeline that gets the adapter."""
        return "unet" if "unet" in self.source.index else "transformer"

    @property
    def clip_parts(self) -> tuple[str, ...]:
        return self.clip.parts if self.clip else ()

    @property
    def takes_negative(self) -> bool:
        return self.guide is not None

    @property
    def control(self) -> ControlUse:
        return self.control_encoder.use

    @property
    def takes_several_controls(self) -> bool:
        return self.control_encoder.takes_several

    @property
    def is_guided(self) -> bool:
        return bool(self.guide) or self.defaults["preview_guidance"] > 1

    @property
    def multiple(self) -> int:
        return self.latents.scale * self.patch

    @property
    def frame_step(self) -> int:
        return self.latents.frame_step

    @property
    def denoisers(self) -> Mapping[str, Callable[[], Denoiser]]:
        makers = {"torch": lambda: Denoiser(self.build, self.predict)}
        if self.mlx:
            makers["mlx"] = self.mlx

        def reading_source(make: Callable[[], Denoiser]) -> Denoiser:
            denoiser = self.source.read(make)
            return replace(denoiser, build=partial(self.source.read, denoiser.build))

        return {name: partial(reading_source, make) for name, make in makers.items()}

    def skeleton(self) -> Any:
        make = partial(parts.skeleton, self.source.folder)
        return self.source.read(self._joined, make, make)

    def build(
        self, config: DiffusionConfig, state: State, device: torch.device, dtype: torch.dtype
    ) -> Any:
        shard = distributed.is_sharded(config)
        offloaded = (
            parts.offloaded_weights(self.skeleton(), config) if config.offloaded_blocks else []
        )

        def loaded(part: str) -> Any:
            start = "" if part == self.denoiser else f"{part}."
            part_offloaded = {
                name.removeprefix(start) for name in offloaded if name.startswith(start)
            }
            empty = parts.skeleton(self.source.folder, part, with_buffers=True)
            files = self.source.weights(part)
            return frozen.load(empty, files, device, dtype, config.quantize, shard, part_offloaded)

        def encoder(part: str) -> Any:
            return parts.load(self.source, part, device, dtype).to(device)

        return with_adapter(self._joined(loaded, encoder), config, state, device)

    def _joined(self, make: Callable[[str], Any], make_encoder: Callable[[str], Any]) -> Any:
        model = make(self.denoiser)
        if self.has_experts:
            model.add_module(SECOND_EXPERT, make(SECOND_EXPERT))
        for part in self.live_parts:
            model.add_module(part, parts.named_as_in_files(make_encoder(part)).eval())
        return model

    def encoders(self, config: DiffusionConfig) -> Encoders:
        return self.source.read(self._encoders, config)

    def _encoders(self, config: DiffusionConfig) -> Encoders:
        source, device, control_encoder = (
            self.source,
            choose_device(config.device),
            self.control_encoder,
        )
        precision = choose_precision(config.precision, device)
        control = None
        if control_encoder.use != "never":
            prints = [parts.fingerprint(source, part) for part in control_encoder.parts]
            prints += _outside_code(source)
            identity = repr((prints, control_encoder.shapes((1, 1, 1, 1))))
            control = Encoder(identity, partial(control_encoder.encode, source, device))
        return Encoders(
            text=Encoder(
                text_encoder_identity(source, self.text_encoder, precision),
                partial(encode_texts, source, self.text_encoder, device, getattr(torch, precision)),
            ),
            picture=Encoder(
                parts.fingerprint(source, "vae"), partial(encode_pixels, source, device)
            ),
            lost_words=partial(source.read, lost_words, source.folder, self.text_encoder),
            control=control,
            text_sees_control=bool(self.text_encoder.processor),
            tokenize=self.text_encoder.tokenize,
        )

    def sample(
        self, predict: Predict, requests: Iterable[SampleRequest], config: DiffusionConfig
    ) -> Iterator[Floats]:
        groups = (self.denoise(predict, some) for some in _alike(requests, predict.at_once))
        latents = itertools.chain.from_iterable(groups)
        return decode_latents(self.source, choose_device(config.device), latents)

    def denoise(self, predict: Predict, requests: Sequence[SampleRequest]) -> list[torch.Tensor]:
        """Denoises as the stock pipeline does with a seeded CPU generator, on either back end. The
        requests share each pass of the model, and all stays on the device."""
        first, count, device = requests[0], len(requests), predict.device
        guidance = first.guidance or 0
        extra = conditions(guidance, first.size, first.size, (0, 0), first.window)
        shape = (1, *self.latents.shape(first.size, first.window))
        generators = [torch.Generator().manual_seed(request.seed) for request in requests]
        # A scheduler remembers its sample's earlier steps, so each has its own.
        begin = self.init_sampler or partial(init_sampler, self.source.folder, {})
        schedulers, latents = zip(
            *(self.source.read(begin, first.steps, shape, g) for g in generators),
            strict=True,
        )
        latent, timesteps = torch.cat(latents).to(device), schedulers[0].timesteps
        is_random = "generator" in inspect.signature(schedulers[0].step).parameters

        @cache
        def prompts(is_blank: bool) -> tuple[Arrays, dict[str, torch.Tensor]]:
            rows = [extra | (each.blank if is_blank else each.text) for each in requests]
            arrays = {key: np.stack([row[key] for row in rows]) for key in rows[0]}
            return arrays, {key: torch.from_numpy(v).to(device) for key, v in arrays.items()}

        def forward(noised: torch.Tensor, timestep: torch.Tensor, is_blank: bool) -> torch.Tensor:
            (arrays, batch), times = prompts(is_blank), timestep.repeat(count)
            on_host = host_values(arrays | {"timestep": times.numpy()})
            return predict(
                {**batch, **on_host, "noised": noised, "timestep": uploaded(times, device)}
            )

        for timestep in timesteps:
            rows = list(zip(schedulers, latent.split(1), generators, strict=True))
            noised = torch.cat([_scaled(scheduler, row, timestep) for scheduler, row, _ in rows])
            prediction = forward(noised, timestep, False)
            if self.guide:
                prediction = self.guide(
                    prediction, partial(forward, noised, timestep, True), guidance
                )
            stepped = [
                scheduler.step(
                    predicted, timestep, row, **({"generator": generator} if is_random else {})
                )
                for (scheduler, row, generator), predicted in zip(
                    rows, prediction.split(1), strict=True
                )
            ]
            latent = torch.cat([each.prev_sample for each in stepped])
        pairs = zip(latent.split(1), requests, strict=True)
        return [self.postprocess_latent(row, request.text) for row, request in pairs]


def _scaled(scheduler: Any, latent: torch.Tensor, timestep: torch.Tensor) -> Any:
    return getattr(scheduler, "scale_model_input", lambda same, _: same)(latent, timestep)


def _alike(requests: Iterable[SampleRequest], most: int) -> Iterator[list[SampleRequest]]:
    """Yields the requests in order, with those together that may share a pass."""

    def kind(request: SampleRequest) -> object:
        shapes = [{k: v.shape for k, v in each.items()} for each in (request.text, request.blank)]
        return request.size, request.steps, request.guidance, request.window, shapes

    left = iter(requests)
    while some := list(itertools.islice(left, most)):
        yield from (list(same) for _, same in itertools.groupby(some, kind))
