"""Text-to-video training and sampling, written with diffusers alone."""

import numpy as np
import torch
from diffusers import LTXPipeline

from tunebook.core.streams import Purpose, gaussian


def errors(pipeline, config, batch, frames, rates=None):
    """The squared error at each place of each latent. `frames` are the exact ones of the batch's
    clips, and only the random numbers are Tunebook's."""
    pipeline.vae.enable_tiling()
    with torch.no_grad():
        pixels = torch.from_numpy(np.stack(frames)).permute(0, 4, 1, 2, 3) / 127.5 - 1
        posterior = pipeline.vae.encode(pixels).latent_dist
        captions = [caption or "" for caption in batch.captions]
        length = 128 if isinstance(pipeline, LTXPipeline) else 512
        text = pipeline.encode_prompt(
            captions, do_classifier_free_guidance=False, max_sequence_length=length
        )
    first, shape = (batch.step - 1) * config.batch_size, (2, *posterior.mean.shape[1:])
    drawn = [gaussian(config.seed, Purpose.NOISE, first + at, shape) for at in range(len(frames))]
    noise, spread = torch.from_numpy(np.stack(drawn, axis=1))
    latents = posterior.mean + posterior.std * spread
    timesteps = torch.from_numpy(batch.timesteps).float()
    if isinstance(pipeline, LTXPipeline):
        return _ltx(pipeline, latents, noise, timesteps, text, rates or [config.fps] * len(frames))

    vae = pipeline.vae.config
    mean, std = (torch.tensor(x).view(1, -1, 1, 1, 1) for x in (vae.latents_mean, vae.latents_std))
    latents = (latents - mean) / std
    noised = torch.lerp(latents, noise, timesteps.view(-1, 1, 1, 1, 1) / 1000)
    return (pipeline.transformer(noised, timesteps, text[0]).sample - (noise - latents)) ** 2


def _ltx(pipeline, latents, noise, timesteps, text, rates):
    vae, (frames, height, width) = pipeline.vae, latents.shape[2:]
    latents = pipeline._normalize_latents(
        latents, vae.latents_mean, vae.latents_std, vae.config.scaling_factor
    )
    packed = pipeline._pack_latents(
        torch.lerp(latents, noise, timesteps.view(-1, 1, 1, 1, 1) / 1e3)
    )
    answers = [
        pipeline.transformer(
            hidden_states=packed[at, None],
            encoder_hidden_states=text[0][at, None],
            encoder_attention_mask=text[1][at, None],
            timestep=timesteps[at, None],
            **{"num_frames": frames, "height": height, "width": width},
            rope_interpolation_scale=(8 / rate, 32, 32),
        ).sample
        for at, rate in enumerate(rates)
    ]
    prediction = pipeline._unpack_latents(torch.cat(answers), frames, height, width)
    return (prediction - (noise - latents)) ** 2


def draw(pipeline, config, prompt, seed, bucket):
    """(frames, height, width, 3) in levels out of 255."""
    pipeline.vae.enable_tiling()
    options = dict(zip(("num_frames", "height", "width"), bucket, strict=True))
    options |= {"frame_rate": config.fps} if isinstance(pipeline, LTXPipeline) else {}
    options |= {"num_inference_steps": config.preview_steps, "output_type": "np"}
    options |= {"guidance_scale": config.preview_guidance}
    return (
        pipeline(prompt, generator=torch.Generator().manual_seed(seed), **options).frames[0] * 255
    )
