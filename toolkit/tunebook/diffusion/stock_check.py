"""The check that holds a family to diffusers' stock pipeline of the same model."""

import inspect
import os
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import diffusers
import numpy as np
import torch
from PIL import Image

from tunebook import hub
from tunebook.adapters import peft_format, single_file
from tunebook.adapters.adapter import Adapter
from tunebook.backends.memory import release
from tunebook.backends.torch import lora
from tunebook.backends.torch.device import choose_device, undisturbed
from tunebook.data.buckets import View, sample_view
from tunebook.diffusion import memory, models
from tunebook.diffusion.adapter_layers import shapes_of, targeted
from tunebook.diffusion.config import DiffusionConfig
from tunebook.diffusion.family import Predict, SampleRequest
from tunebook.diffusion.latent import TextToImage
from tunebook.diffusion.noise import conditions, host_values
from tunebook.diffusion.record import DiffusionRecord
from tunebook.diffusion.training import DiffusionSetup, make_setup
from tunebook.errors import TunebookError, listed
from tunebook.training.config import revise
from tunebook.training.kinds import B
from tunebook.training.streams import Floats, Purpose, gaussian
from tunebook.training.task import Arrays, State

_PROMPT = "a red fox in the snow"
_SEED = 7
_MOST_APART = {"cpu": 1e-3, "other": 5e-3}  # pixels in [-1, 1]. A GPU's convolutions use TF32
_MOST_UNRECOVERED = 0.1  # of a latent whose values have a deviation of 1


def check(
    model: str | os.PathLike[str],
    *,
    resolution: int | None = None,
    steps: int = 4,
    device: str = "auto",
    **options: Any,
) -> dict[str, float]:
    """Raises unless a model's family draws what its stock pipeline does, with and without an
    exported adapter, and trains towards what its sampler follows. Returns each gap.

    It computes in float32, so a small model with random weights is the quickest to check.

    Example: `families.check("models/tiny-sana", use_resolution_binning=False)`

    Args:
        model: A pipeline's folder or its name on the hub.
        resolution: The side of the pictures. The default is the family's.
        steps: Those of the sampler.
        device: As in a config.
        **options: Further arguments of the stock pipeline, where its defaults are not the family's.
    """
    given = {"model": model, "resolution": resolution, "preview_steps": steps, "device": device}
    with tempfile.TemporaryDirectory() as folder, undisturbed():
        setup, family = _set_up(given, Path(folder))
        plain = targeted(shapes_of(family, with_text=False), setup.config)
        adapted = replace(plain, weights=_made_random(plain.weights))
        request = _request(setup)
        faults = _unlike_its_shapes(family, request.text)
        faults += _without_gradient(setup, family, adapted, request)
        ours = [_draw(setup, family, state, request) for state in (plain, adapted)]
        adapter = Adapter(adapted.weights, adapted.alphas, "", family.name)
        theirs = _draw_with_stock(setup, request, adapter, options)

    gaps = {
        "samples": _gap(ours[0], theirs[0]),
        "samples with an exported adapter": _gap(ours[1], theirs[1]),
        "objective": _unrecovered(family, request),
    }
    most = _MOST_APART.get(choose_device(device).type, _MOST_APART["other"])
    if not gaps["samples"] <= most:
        faults.append(
            f"its samples differ from the stock pipeline's by {gaps['samples']:.2g}, on a scale of "
            "-1 to 1. Look at its text encoding, `predict`, its sampler and its guidance, and pass "
            "any options that the pipeline needs"
        )
    elif not gaps["samples with an exported adapter"] <= min(most, _gap(*ours) / 10):
        faults.append("the stock pipeline draws something else with an adapter that it exported")
    if not gaps["objective"] <= _MOST_UNRECOVERED:
        faults.append(
            "a model that had learnt its `objective` perfectly would draw a latent that is "
            f"{gaps['objective']:.0%} off, so that is not what the sampler expects"
        )
    if faults:
        raise TunebookError(listed(f"{model}: the family {family.name} fails its check", faults))
    return gaps


def _set_up(given: Mapping[str, Any], folder: Path) -> tuple[DiffusionSetup, TextToImage]:
    fixed = {"precision": "float32", "backend": "torch", "prompt": _PROMPT, "rank": 4}
    config = DiffusionConfig(data=folder, out=folder, **given, **fixed)  # type: ignore[arg-type]
    pretrained = models.model_of(DiffusionRecord(config, "diffusion"))
    family = models.load_family(pretrained)
    if not isinstance(family, TextToImage):
        raise TunebookError(f"{config.model}: reads no text, and only such models are checked")
    if family.control == "always":
        pixels = np.random.default_rng(_SEED).integers(0, 256, (8, 8, 3), np.uint8)
        Image.fromarray(pixels).resize((256, 256)).save(file := folder / "control.png")
        controls = None if family.frame_step else folder
        config = revise(config, {"preview_control": file, "controls": controls})
    record = DiffusionRecord(config, "diffusion")
    return make_setup(folder, record, pretrained, family, State({})), family


def _made_random(weights: Arrays) -> Arrays:
    """Returns the weights of an adapter that changes its model plainly."""
    return {
        name: 0.3 * gaussian(_SEED, Purpose.NOISE, at, weight.shape) if name.endswith(B) else weight
        for at, (name, weight) in enumerate(weights.items())
    }


def _request(setup: DiffusionSetup) -> SampleRequest:
    config, view = setup.config, sample_view(setup.config)
    text, blank = setup.encoded(_PROMPT), setup.encoded("")
    drawing = config.preview_steps, config.preview_guidance
    return SampleRequest(_SEED, view.size, *drawing, view.window, text, blank)


def _unlike_its_shapes(family: TextToImage, encoded: Arrays) -> list[str]:
    """The memory estimate has only the shapes that a family states."""
    stated = family.text_encoder.shapes
    given = {k: v.shape for k, v in encoded.items() if k not in ("control", "picture")}
    fits = given.keys() == stated.keys() and all(
        shape[0] <= stated[k][0] and shape[1:] == tuple(stated[k][1:]) for k, shape in given.items()
    )
    return [] if fits else [f"its text encoder gives {given}, and its shapes say {dict(stated)}"]


def _without_gradient(
    setup: DiffusionSetup, family: TextToImage, state: State, request: SampleRequest
) -> list[str]:
    """Takes a training pass on two examples, and estimates its memory as a plan would."""
    config, shape = setup.config, family.latents.shape(request.size, request.window)
    rows = request.text | conditions(1, request.size, request.size, (0, 0), request.window)
    arrays = {name: np.stack([value, value]) for name, value in rows.items()}
    arrays |= family.objective.noise_levels([0.05, 0.999], shape)
    arrays["noised"] = gaussian(_SEED, Purpose.NOISE, 0, (2, *shape))
    device = choose_device(config.device)
    model = family.build(config, state, device, torch.float32)
    batch: dict[str, Any] = {
        name: torch.tensor(value, device=device) for name, value in arrays.items()
    }
    batch |= host_values(arrays)
    with torch.enable_grad():
        prediction = family.predict(model, batch)
        if prediction.shape != batch["noised"].shape:
            raise TunebookError(
                f"{config.model}: `predict` gives {tuple(prediction.shape)} for a batch of latents "
                f"that is {arrays['noised'].shape}"
            )
        if prediction.requires_grad:
            prediction.square().mean().backward()
    gradients = [weight.grad for weight in lora.trainable(model).values()]
    memory.Footprint.of(family, config, state, [View(request.size, window=request.window)])
    has_gradient = any(each is not None and each.any() for each in gradients)
    return [] if has_gradient else ["no gradient reaches the adapter through `predict`"]


def _draw(
    setup: DiffusionSetup, family: TextToImage, state: State, request: SampleRequest
) -> Floats:
    release()
    call = partial(setup.learner(state, 0).apply, family.predict)
    predict = Predict(call, choose_device(setup.config.device), 1)
    (picture,) = family.sample(predict, [request], setup.config)
    return np.clip(picture, -1, 1)


def _draw_with_stock(
    setup: DiffusionSetup, request: SampleRequest, adapter: Adapter, options: Mapping[str, Any]
) -> list[Floats]:
    """Returns the stock pipeline's sample, and its sample with the adapter's export."""
    release()
    source, out = setup.pretrained, setup.config.out
    with hub.quiet():
        pipeline = diffusers.DiffusionPipeline.from_pretrained(
            source.folder,
            variant=next(filter(None, source.variants.values()), None),
            use_safetensors=True,
            dtype=torch.float32,
            **{name: None for name in ("safety_checker",) if name in source.index},
        ).to(choose_device(setup.config.device))
    pipeline.set_progress_bar_config(disable=True)
    accepted = inspect.signature(pipeline).parameters
    usual: dict[str, Any] = {"guidance_scale": request.guidance, "output_type": "np"}
    usual |= {"width": request.size[0], "height": request.size[1]}
    if request.window:
        usual |= {"num_frames": request.window.frames, "frame_rate": request.window.fps}
    if setup.sample_control:
        usual["image"] = Image.fromarray(setup.sample_control.pixels())
    usual = {name: value for name, value in usual.items() if name in accepted}

    def draw() -> Floats:
        generator = torch.Generator().manual_seed(request.seed)
        arguments = usual | {"num_inference_steps": request.steps, "generator": generator}
        try:
            with hub.quiet():
                (picture,) = pipeline(prompt=_PROMPT, **{**arguments, **options})[0]
        except (ValueError, TypeError) as error:
            raise TunebookError(
                f"{setup.config.model}: the stock pipeline raised {error!r}. Give `check` the "
                "options that it needs, such as use_resolution_binning=False for a small model"
            ) from error
        return np.asarray(np.moveaxis(picture, -1, 0) * 2 - 1)

    plain = draw()
    with hub.quiet():
        _load_export(pipeline, adapter, out)
    return [plain, draw()]


def _load_export(pipeline: Any, adapter: Adapter, folder: Path) -> None:
    """A pipeline that has no loader of its own gets the adapter from peft."""
    if hasattr(pipeline, "load_lora_weights"):
        name = single_file.DIFFUSERS_NAME
        (folder / name).write_bytes(single_file.diffusers_file(adapter).content)
        pipeline.load_lora_weights(folder, weight_name=name)
        return
    from peft import PeftModel

    for name, content in peft_format.peft_files(adapter).items():
        (folder / name).write_bytes(content)
    denoiser = pipeline.unet if "unet" in pipeline.components else pipeline.transformer
    PeftModel.from_pretrained(denoiser, folder)  # which puts its layers into the denoiser


def _gap(one: Floats, other: Floats) -> float:
    return float(np.sqrt(np.square(one - other).mean())) if one.shape == other.shape else np.inf


def _unrecovered(family: TextToImage, request: SampleRequest) -> float:
    """Returns how far from a known latent the sampler ends, if each prediction is the very target
    that training would have for that latent at that timestep."""
    shape = family.latents.shape(request.size, request.window)
    clean = gaussian(_SEED, Purpose.NOISE, 1, (1, *shape))
    edge = np.geomspace(1e-9, 1e-3, 500)  # a flow's first and last timesteps are rare in training
    every = family.objective.noise_levels([*edge, *np.linspace(0, 1, 4001), *(1 - edge)], shape)

    def oracle(batch: Mapping[str, Any]) -> torch.Tensor:
        at = np.abs(every["timestep"] - float(batch["timestep"][0])).argmin()
        levels = {name: values[at : at + 1] for name, values in every.items()}
        noise = (batch["noised"].numpy() - levels["signal"] * clean) / levels["sigma"].clip(1e-6)
        return torch.from_numpy(family.objective.target(clean, noise, levels))

    alone = replace(family, postprocess_latent=lambda latent, _: latent)
    predict = Predict(oracle, torch.device("cpu"), 1)
    (latent,) = alone.denoise(predict, [replace(request, steps=50)])
    return _gap(latent.numpy(), clean)
