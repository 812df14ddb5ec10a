"""Text-to-video training and sampling, written with diffusers alone."""

import numpy as np
import torch
from diffusers import LTXPipeline, WanImageToVideoPipeline
from PIL import Image

from tunebook.diffusion import inputs
from tunebook.training.streams import Purpose, gaussian


def exact_frames(batch, originals):
    """Each example's, cut from what was written to its file."""
    windows = map(inputs.window_of, batch.inputs)
    return [
        originals[path][window.first :][: window.frames] if window else originals[path]
        for path, window in zip(batch.paths, windows, strict=True)
    ]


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
    rows = zip(noised, noise - latents, timesteps, text[0], pixels[:, :, 0], strict=True)
    return torch.cat([_wan(pipeline, config, *(each[None] for each in row)) for row in rows])


def _wan(pipeline, config, noised, target, timestep, text, first):
    """One clip's errors. The pipeline's own code makes what it is told of its first frame."""
    model, given, seen, counted = pipeline.transformer, noised, None, 1
    if pipeline.config.boundary_ratio and timestep < 1000 * pipeline.config.boundary_ratio:
        model = pipeline.transformer_2
    if config.image_to_video or isinstance(pipeline, WanImageToVideoPipeline):
        with torch.no_grad():
            shape = noised.shape[1], *first.shape[2:], 4 * noised.shape[2] - 3, torch.float32, "cpu"
            _, known, *mask = from_a_frame(pipeline).prepare_latents(first, 1, *shape)
            if model.config.image_dim:
                pixels = ((first[0] + 1) * 127.5).round().byte().permute(1, 2, 0).numpy()
                seen = pipeline.encode_image(Image.fromarray(pixels))
        if mask:
            (counted,) = mask
            given = (1 - counted) * known + counted * noised
            timestep = (counted[0, 0, :, ::2, ::2] * timestep).flatten()[None]
        else:
            given = torch.cat([noised, known], 1)
    return counted * (model(given, timestep, text, seen).sample - target) ** 2


def from_a_frame(pipeline):
    """Wan 2.2's 5B model is published as a pipeline from text."""
    if isinstance(pipeline, WanImageToVideoPipeline):
        return pipeline
    return WanImageToVideoPipeline(**pipeline.components, expand_timesteps=True)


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


def draw(pipeline, config, prompt, seed, bucket, first=None):
    """(frames, height, width, 3) in levels out of 255."""
    pipeline.vae.enable_tiling()
    options = dict(zip(("num_frames", "height", "width"), bucket, strict=True))
    options |= {"frame_rate": config.fps} if isinstance(pipeline, LTXPipeline) else {}
    options |= {"num_inference_steps": config.preview_steps, "output_type": "np"}
    options |= {"guidance_scale": config.preview_guidance}
    if first is not None:
        pipeline, options["image"] = from_a_frame(pipeline), Image.fromarray(first)
    generator = torch.Generator().manual_seed(seed)
    return pipeline(prompt=prompt, generator=generator, **options).frames[0] * 255
