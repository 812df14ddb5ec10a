"""Text-to-image training and sampling, written with diffusers and peft alone."""

import zipfile

import numpy as np
import pytest
import safetensors.numpy
import torch
from diffusers import DDPMScheduler, DiffusionPipeline
from peft import LoraConfig
from PIL import Image

from tests.helpers import distance
from tunebook.core.lora import initial_a
from tunebook.core.streams import Purpose, gaussian


def load(model):
    return DiffusionPipeline.from_pretrained(model)


def denoiser(pipeline):
    return pipeline.unet if "unet" in pipeline.components else pipeline.transformer


def text_length(pipeline):
    is_schnell = "Klein" not in str(type(pipeline)) and not denoiser(pipeline).config.get(
        "guidance_embeds", True
    )
    return {"max_sequence_length": 256} if is_schnell else {}


@torch.no_grad()
def vae_draw(pipeline, config, batch):
    """The batch's pictures as the VAE's own latents. Only the random numbers are Tunebook's."""
    pixels = torch.from_numpy(batch.pixels).permute(0, 3, 1, 2) / 127.5 - 1
    posterior = pipeline.vae.encode(pixels).latent_dist
    first, shape = (batch.step - 1) * config.batch_size, (2, *posterior.mean.shape[1:])
    purposes = [Purpose.NOISE, Purpose.CLASS_NOISE][: len(pixels) // config.batch_size]
    spread = [
        gaussian(config.seed, purpose, first + slot, shape)[1]
        for purpose in purposes
        for slot in range(config.batch_size)
    ]
    return posterior.mean + posterior.std * torch.from_numpy(np.stack(spread))


def errors(pipeline, config, batch):
    """The squared error at each place of each latent, (n, channels, height, width)."""
    latents, noise = vae_draw(pipeline, config, batch), torch.from_numpy(batch.noise)
    timesteps, captions = torch.from_numpy(batch.timesteps), [c or "" for c in batch.captions]
    kind = type(pipeline).__name__
    function = {"FluxPipeline": _flux, "Flux2KleinPipeline": _klein}.get(kind, _unet)
    return function(pipeline, config, batch, latents, noise, timesteps, captions)


def _unet(pipeline, config, batch, latents, noise, timesteps, captions):
    latents = latents * pipeline.vae.config.scaling_factor
    scheduler = DDPMScheduler.from_config(pipeline.scheduler.config)
    with torch.no_grad():
        text, _, *pooled = pipeline.encode_prompt(
            prompt=captions,
            device="cpu",
            num_images_per_prompt=1,
            do_classifier_free_guidance=False,
        )
    added = None
    if pooled:
        sizes = [
            _size_and_crop(config.data / path, batch.pixels.shape[1:3]) for path in batch.paths
        ]
        added = {"text_embeds": pooled[0], "time_ids": torch.tensor(sizes)}
    noised = scheduler.add_noise(latents, noise, timesteps)
    prediction = pipeline.unet(noised, timesteps, text, added_cond_kwargs=added).sample
    is_velocity = scheduler.config.prediction_type == "v_prediction"
    target = scheduler.get_velocity(latents, noise, timesteps) if is_velocity else noise
    return (prediction - target) ** 2


def _size_and_crop(path, target):
    original = Image.open(path).size[::-1]
    scale = max(np.divide(target, original))
    corner = [round((side * scale - cut) / 2) for side, cut in zip(original, target, strict=True)]
    return [*original, *corner, *target]


def _flux(pipeline, config, batch, latents, noise, timesteps, captions):
    vae, (count, _, height, width) = pipeline.vae.config, latents.shape
    latents = (latents - vae.shift_factor) * vae.scaling_factor
    sigmas = timesteps.float() / 1000
    with torch.no_grad():
        text, pooled, text_ids = pipeline.encode_prompt(captions, **text_length(pipeline))
    is_dev = pipeline.transformer.config.guidance_embeds
    noised = torch.lerp(latents, noise, sigmas.view(-1, 1, 1, 1))
    packed = pipeline.transformer(
        hidden_states=pipeline._pack_latents(noised, *noised.shape),
        timestep=sigmas,
        guidance=torch.full([count], float(config.guidance)) if is_dev else None,
        pooled_projections=pooled,
        encoder_hidden_states=text,
        txt_ids=text_ids,
        img_ids=pipeline._prepare_latent_image_ids(
            count, height // 2, width // 2, "cpu", text.dtype
        ),
    ).sample
    prediction = pipeline._unpack_latents(
        packed, *batch.pixels.shape[1:3], pipeline.vae_scale_factor
    )
    return (prediction - (noise - latents)) ** 2


def _klein(pipeline, config, batch, latents, noise, timesteps, captions):
    latents = pipeline.vae.bn(pipeline._patchify_latents(latents))
    noise, sigmas = pipeline._patchify_latents(noise), timesteps.float() / 1000
    with torch.no_grad():
        text, text_ids = pipeline.encode_prompt(captions)
    ids = pipeline._prepare_latent_ids(latents)
    packed = pipeline.transformer(
        hidden_states=pipeline._pack_latents(torch.lerp(latents, noise, sigmas.view(-1, 1, 1, 1))),
        timestep=sigmas,
        encoder_hidden_states=text,
        txt_ids=text_ids,
        img_ids=ids,
    ).sample
    prediction = pipeline._unpack_latents_with_ids(packed, ids)
    return pipeline._unpatchify_latents((prediction - (noise - latents)) ** 2)


@torch.no_grad()
def losses(pipeline, run, step):
    return errors(pipeline, run.config, run.batch(step)).mean((1, 2, 3)).numpy()


def draw(pipeline, prompt, seed, size, steps, guidance):
    """(height, width, 3) in levels out of 255."""
    options = {"num_inference_steps": steps, "guidance_scale": guidance, **text_length(pipeline)}
    generator = torch.Generator().manual_seed(seed)
    shape = {"width": size[0], "height": size[1], "output_type": "np"}
    return pipeline(prompt=prompt, generator=generator, **shape, **options).images[0] * 255


def assert_matches_a_plain_loop(
    run, objective=lambda errors, batch: errors.flatten(1).mean(1), errors=errors
):
    """Losses at each step, and at the end the adapter and the running mean of every gradient."""
    config = run.config
    pipeline = load(config.model)
    model = denoiser(pipeline)
    layers = [
        name
        for name, layer in model.named_modules()
        if isinstance(layer, torch.nn.Linear) and name.endswith(config.targets)
    ]
    model.add_adapter(LoraConfig(r=config.rank, lora_alpha=config.alpha, target_modules=layers))
    weights = {n.replace(".default", ""): w for n, w in model.named_parameters() if "lora_" in n}
    for name in (name for name in weights if "lora_A" in name):
        start = initial_a(config.seed, name.partition(".lora_A")[0], tuple(weights[name].shape))
        weights[name].data = torch.from_numpy(start)
    optimizer = torch.optim.AdamW(weights.values(), config.learning_rate, weight_decay=0.01)

    for step in range(1, config.steps + 1):
        batch = run.batch(step)
        losses = objective(errors(pipeline, config, batch), batch)
        subject, *prior = losses.split(config.batch_size)
        (subject.mean() + sum(config.prior_weight * each.mean() for each in prior)).backward()
        norm = torch.nn.utils.clip_grad_norm_(weights.values(), config.max_grad_norm)
        optimizer.step()
        optimizer.zero_grad()
        assert batch.losses == pytest.approx(losses.tolist(), rel=1e-4)
        assert run.metrics()["grad_norm"][step - 1] == pytest.approx(float(norm), rel=1e-3)

    with zipfile.ZipFile(run.checkpoints()[config.steps]) as archive:
        moments = safetensors.numpy.load(archive.read(f"{config.steps:07d}_optimizer.safetensors"))
    gradients = {f"{k}.exp_avg": optimizer.state[w]["exp_avg"].numpy() for k, w in weights.items()}
    assert distance({key: moments[key] for key in gradients}, gradients) < 1e-3
    assert (
        distance(run.adapter().weights, {k: w.detach().numpy() for k, w in weights.items()}) < 1e-3
    )
