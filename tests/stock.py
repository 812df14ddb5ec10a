"""Text-to-image training and sampling, written with diffusers and peft alone."""

import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers
from diffusers import DDPMScheduler, DiffusionPipeline
from diffusers.pipelines.qwenimage.pipeline_qwenimage_edit import calculate_dimensions
from peft import LoKrConfig, LoraConfig, inject_adapter_in_model
from PIL import Image
from transformers.pytorch_utils import Conv1D

from tests.helpers import distance
from tunebook.training.kinds import initial_a
from tunebook.training.streams import Purpose, gaussian

# The stand-in UNet as its original code names it.
UNET = {
    "down_blocks.0.resnets.0": "input_blocks.1.0",
    "down_blocks.0.downsamplers.0.conv": "input_blocks.2.0.op",
    "down_blocks.1.resnets.0": "input_blocks.3.0",
    "down_blocks.1.attentions.0": "input_blocks.3.1",
    **{f"mid_block.resnets.{n}": f"middle_block.{2 * n}" for n in (0, 1)},
    "mid_block.attentions.0": "middle_block.1",
    **{f"up_blocks.{n // 2}.resnets.{n % 2}": f"output_blocks.{n}.0" for n in range(4)},
    **{f"up_blocks.0.attentions.{n}": f"output_blocks.{n}.1" for n in (0, 1)},
    "up_blocks.0.upsamplers.0.conv": "output_blocks.1.2.conv",
    **{"conv1": "in_layers.2", "conv2": "out_layers.3", "time_emb_proj": "emb_layers.1"},
    **{"conv_shortcut": "skip_connection", "conv_in": "input_blocks.0.0", "conv_out": "out.2"},
    **{f"time_embedding.linear_{n}": f"time_embed.{2 * n - 2}" for n in (1, 2)},
    **{f"add_embedding.linear_{n}": f"label_emb.0.{2 * n - 2}" for n in (1, 2)},
    "conv_norm_out": "out.0",
}


def load(model, marks_pictures=True):
    if not (Path(model) / "processor").exists():
        return DiffusionPipeline.from_pretrained(model)

    class NoVideo(transformers.Qwen2VLProcessor):  # that part needs torchvision
        def __init__(self, image_processor, tokenizer, **_):
            super().__init__(image_processor, tokenizer)

    processor = NoVideo.from_pretrained(model, subfolder="processor", backend="pil")
    pipeline = DiffusionPipeline.from_pretrained(model, processor=processor)

    def with_token_types(_, arguments, given):
        """transformers gives its model all that the processor makes, and diffusers drops this."""
        types = torch.tensor(processor.create_mm_token_type_ids(given["input_ids"].tolist()))
        return arguments, given | {"mm_token_type_ids": types}

    if marks_pictures:
        pipeline.text_encoder.register_forward_pre_hook(with_token_types, with_kwargs=True)
    return pipeline


def denoiser(pipeline):
    return pipeline.unet if "unet" in pipeline.components else pipeline.transformer


def text_length(pipeline):
    is_flux = type(pipeline).__name__ == "FluxPipeline"
    is_schnell = is_flux and not pipeline.transformer.config.guidance_embeds
    return {"max_sequence_length": 256} if is_schnell else {}


def clip_skip(pipeline, counted_from_the_last):
    """diffusers counts the layers that it skips beyond the model's usual one."""
    if not counted_from_the_last:
        return {}
    vars(pipeline.text_encoder)["text_model"] = pipeline.text_encoder  # which transformers dropped
    return {"clip_skip": counted_from_the_last - 1 - ("XL" in type(pipeline).__name__)}


def for_vae(pipeline, pixels):
    values = torch.from_numpy(pixels).permute(0, 3, 1, 2) / 127.5 - 1
    return values[:, :, None] if "Qwen" in type(pipeline).__name__ else values


@torch.no_grad()
def vae_draw(pipeline, config, batch):
    """The batch's pictures as the VAE's own latents. Only the random numbers are Tunebook's."""
    pixels = for_vae(pipeline, batch.pixels)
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
    return residuals(pipeline, config, batch) ** 2


def residuals(pipeline, config, batch):
    latents, noise = vae_draw(pipeline, config, batch), torch.from_numpy(batch.noise)
    timesteps, captions = torch.from_numpy(batch.timesteps), [c or "" for c in batch.captions]
    kinds = {"Flux2": _klein, "Flux": _flux, "ZImage": _z_image, "Qwen": _qwen, "Stable": _unet}
    function = next(own for name, own in kinds.items() if name in type(pipeline).__name__)
    return function(pipeline, config, batch, latents, noise, timesteps, captions)


def _unet(pipeline, config, batch, latents, noise, timesteps, captions):
    latents = latents * pipeline.vae.config.scaling_factor
    scheduler = DDPMScheduler.from_config(pipeline.scheduler.config)
    text, _, *pooled = pipeline.encode_prompt(
        prompt=captions,
        device="cpu",
        num_images_per_prompt=1,
        do_classifier_free_guidance=False,
        **clip_skip(pipeline, config.clip_skip),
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
    return prediction - target


def _size_and_crop(path, target):
    original = Image.open(path).size[::-1]
    scale = max(np.divide(target, original))
    corner = [round((side * scale - cut) / 2) for side, cut in zip(original, target, strict=True)]
    return [*original, *corner, *target]


def _flux(pipeline, config, batch, latents, noise, timesteps, captions):
    vae, (count, _, height, width) = pipeline.vae.config, latents.shape
    latents = (latents - vae.shift_factor) * vae.scaling_factor
    sigmas = timesteps.float() / 1000
    text, pooled, text_ids = pipeline.encode_prompt(captions, **text_length(pipeline))
    is_dev = pipeline.transformer.config.guidance_embeds
    noised = torch.lerp(latents, noise, sigmas.view(-1, 1, 1, 1))
    tokens = pipeline._pack_latents(noised, *noised.shape)
    ids = pipeline._prepare_latent_image_ids(count, height // 2, width // 2, "cpu", text.dtype)
    if batch.controls is not None:
        with torch.no_grad():
            shape = count, latents.shape[1], *batch.pixels.shape[1:3], text.dtype, "cpu"
            _, seen, _, more = pipeline.prepare_latents(for_vae(pipeline, batch.controls), *shape)
        tokens, ids = torch.cat([tokens, seen], 1), torch.cat([ids, more])
    packed = pipeline.transformer(
        hidden_states=tokens,
        timestep=sigmas,
        guidance=torch.full([count], float(config.guidance)) if is_dev else None,
        pooled_projections=pooled,
        encoder_hidden_states=text,
        txt_ids=text_ids,
        img_ids=ids,
    ).sample[:, : height * width // 4]
    prediction = pipeline._unpack_latents(
        packed, *batch.pixels.shape[1:3], pipeline.vae_scale_factor
    )
    return prediction - (noise - latents)


def _klein(pipeline, config, batch, latents, noise, timesteps, captions):
    latents = pipeline.vae.bn(pipeline._patchify_latents(latents))
    noise, sigmas = pipeline._patchify_latents(noise), timesteps.float() / 1000
    with torch.no_grad():
        text, text_ids = pipeline.encode_prompt(captions)
    ids = pipeline._prepare_latent_ids(latents)
    tokens, every = (
        pipeline._pack_latents(torch.lerp(latents, noise, sigmas.view(-1, 1, 1, 1))),
        ids,
    )
    if batch.controls is not None:
        with torch.no_grad():
            seen, more = zip(
                *(
                    pipeline.prepare_image_latents([each[None]], 1, None, "cpu", torch.float32)
                    for each in for_vae(pipeline, batch.controls)
                ),
                strict=True,
            )
        tokens, every = (
            torch.cat([tokens, torch.cat(seen)], 1),
            torch.cat([ids, torch.cat(more)], 1),
        )
    packed = pipeline.transformer(
        hidden_states=tokens,
        timestep=sigmas,
        encoder_hidden_states=text,
        txt_ids=text_ids,
        img_ids=every,
    ).sample[:, : ids.shape[1]]
    prediction = pipeline._unpack_latents_with_ids(packed, ids)
    return pipeline._unpatchify_latents(prediction - (noise - latents))


def _z_image(pipeline, config, batch, latents, noise, timesteps, captions):
    vae, sigmas = pipeline.vae.config, timesteps.float() / 1000
    latents = (latents - vae.shift_factor) * vae.scaling_factor
    with torch.no_grad():
        texts, _ = pipeline.encode_prompt(list(captions), do_classifier_free_guidance=False)
    noised = torch.lerp(latents, noise, sigmas.view(-1, 1, 1, 1))
    answers = pipeline.transformer(list(noised.unsqueeze(2)), 1 - sigmas, texts).sample
    return torch.stack(answers).squeeze(2) - (latents - noise)


def _qwen(pipeline, config, batch, latents, noise, timesteps, captions):
    """One example at a time, so that no text is padded."""
    vae, (_, channels, _, height, width) = pipeline.vae.config, latents.shape
    mean, std = (torch.tensor(x).view(-1, 1, 1) for x in (vae.latents_mean, vae.latents_std))
    latents, sigmas, answers = (latents[:, :, 0] - mean) / std, timesteps.float() / 1000, []
    noised = torch.lerp(latents, noise, sigmas.view(-1, 1, 1, 1))
    for at, caption in enumerate(captions):
        pictures, seen = [noised[at, None]], {}
        with torch.no_grad():
            if batch.controls is not None:
                pixels = for_vae(pipeline, batch.controls[at, None])
                pictures.append(pipeline._encode_vae_image(pixels, None))
                area = (384 if "Plus" in type(pipeline).__name__ else 1024) ** 2
                size = calculate_dimensions(area, width / height)[1::-1]
                seen["image"] = pipeline.image_processor.resize(
                    Image.fromarray(batch.controls[at]), *size
                )
            text, _ = pipeline.encode_prompt(caption, **seen)
        tokens = [pipeline._pack_latents(each, 1, channels, height, width) for each in pictures]
        packed = pipeline.transformer(
            hidden_states=torch.cat(tokens, 1),
            encoder_hidden_states=text,
            timestep=sigmas[at, None],
            img_shapes=[[(1, height // 2, width // 2)] * len(tokens)],
        ).sample[:, : height * width // 4]
        answers.append(pipeline._unpack_latents(packed, *batch.pixels.shape[1:3], 8)[:, :, 0])
    return torch.cat(answers) - (noise - latents)


@torch.no_grad()
def losses(pipeline, run, step):
    return errors(pipeline, run.config, run.batch(step)).mean((1, 2, 3)).numpy()


def draw(pipeline, prompt, seed, size, steps, guidance, **more):
    """(height, width, 3) in levels out of 255."""
    options = {"num_inference_steps": steps, "guidance_scale": guidance, **text_length(pipeline)}
    if "Qwen" in type(pipeline).__name__:
        options |= {"guidance_scale": None, "true_cfg_scale": guidance, "negative_prompt": ""}
    generator = torch.Generator().manual_seed(seed)
    shape = {"width": size[0], "height": size[1], "output_type": "np"}
    return pipeline(prompt=prompt, generator=generator, **shape, **options, **more).images[0] * 255


def add_adapter(model, config, targets, start=""):
    """Puts peft's layers of the config's kind on a model. Returns their weights under Tunebook's
    names, which begin with `start`. Only their random first values are Tunebook's."""
    layers = [
        name
        for name, layer in model.named_modules()
        if isinstance(layer, torch.nn.Linear | torch.nn.Conv2d | Conv1D)
        if any(f".{name}".endswith(f".{target}") for target in targets)
    ]
    if config.adapter == "lokr":
        rank = 10_000 if config.lokr_full_rank else config.rank
        options = {"alpha": config.alpha * rank / config.rank, "init_weights": "lycoris"}
        options |= {"decompose_factor": config.lokr_factor or -1}
        kind = LoKrConfig(r=rank, target_modules=layers, **options)
    else:
        options = {"use_dora": config.adapter == "dora", "lora_dropout": config.lora_dropout or 0}
        kind = LoraConfig(r=config.rank, lora_alpha=config.alpha, target_modules=layers, **options)
    inject_adapter_in_model(kind, model)
    weights = {}
    for name, weight in model.named_parameters():
        if ".default" in name:
            layer, _, factor = (start + name.partition(".default")[0]).rpartition(".")
            weights[f"{layer}.{factor}.weight"] = weight
            if factor in ("lora_A", "lokr_w1", "lokr_w2_a"):
                stream = layer if factor == "lora_A" else f"{layer}.{factor}.weight"
                weight.data = torch.from_numpy(initial_a(config.seed, stream, tuple(weight.shape)))
    return weights


def as_stored(tensors):
    """peft keeps a convolution's magnitude with four axes."""
    arrays = {name: tensor.detach().numpy() for name, tensor in tensors.items()}
    return {k: v.ravel() if "magnitude" in k else v for k, v in arrays.items()}


def _add_to_clip(pipeline, config):
    weights = {}
    for name, encoder in pipeline.components.items():
        if type(encoder).__name__.startswith("CLIPTextModel"):
            start = f"{name}." if hasattr(encoder, "text_model") else f"{name}.text_model."
            targets = ("q_proj", "k_proj", "v_proj", "out_proj", "fc1", "fc2")
            weights |= add_adapter(encoder, config, targets, start)
    return weights


def assert_matches_a_plain_loop(
    run, objective=lambda errors, batch: errors.flatten(1).mean(1), errors=errors, make=None
):
    """Losses at each step, and at the end the adapter and the running mean of every gradient.
    `make` gives another optimizer than AdamW for the weights."""
    config = run.config
    pipeline = load(config.model)
    models, weights = {"": denoiser(pipeline)}, {}
    if getattr(pipeline, "transformer_2", None):
        models["transformer_2."] = pipeline.transformer_2
    for start, model in models.items():
        weights |= add_adapter(model, config, config.targets, start)
    groups = [{"params": list(weights.values())}]
    if rate := config.text_encoder_learning_rate:
        weights |= (of_clip := _add_to_clip(pipeline, config))
        groups.append({"params": list(of_clip.values()), "lr": rate})
    optimizer = torch.optim.AdamW(groups, config.learning_rate, weight_decay=0.01)
    optimizer = make(weights.values()) if make else optimizer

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

    assert distance(run.adapter().weights, as_stored(weights)) < 1e-3
    if make:
        return
    with zipfile.ZipFile(run.checkpoints()[config.steps]) as archive:
        moments = safetensors.numpy.load(archive.read(f"{config.steps:07d}_optimizer.safetensors"))
    used = {key: own for key, weight in weights.items() if (own := optimizer.state[weight])}
    gradients = as_stored({f"{key}.exp_avg": own["exp_avg"] for key, own in used.items()})
    assert distance({k: v for k, v in moments.items() if k.endswith("exp_avg")}, gradients) < 1e-3
