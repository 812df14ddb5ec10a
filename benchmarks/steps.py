"""One optimizer step, beside diffusers and peft, and beside mflux. The FLUX case on torch takes
the real width where there is a CUDA GPU. Needs Linux, and for `mlx`, mflux 0.24.0."""

from contextlib import ExitStack
from functools import partial

import numpy as np
import torch
from props import HEADS, MID_FLUX, enlarge
from racing import CORGI, DDPM, afresh, apart, interleaved, main, row, spread

import tunebook as tb
from tunebook.backends.memory import keep_freed
from tunebook.config import choose_job
from tunebook.data.buckets import base_size
from tunebook.diffusion.job import new_record
from tunebook.diffusion.models import model_of
from tunebook.diffusion.training import assemble
from tunebook.training.task import untracked
from tunebook.training.workers import ALONE

ON_GPU = torch.cuda.is_available()
DEVICE, DTYPE = ("cuda", torch.bfloat16) if ON_GPU else ("cpu", torch.float32)
SAME = {"precision": "auto" if ON_GPU else "float32", "optimizer": "adamw"}  # as the peers' are
# With the stand-in's VAE, a token is 8 × 8 pixels.
TOKENS, WORDS = (4096 if ON_GPU else 256), 512
FEW_WORDS = 64
REAL_WIDTH = {"num_attention_heads": 24, **HEADS}
KLEIN = REAL_WIDTH | {"num_layers": 1, "num_single_layers": 2, "axes_dims_rope": (32,) * 4}


def our_step(values, words=None):
    config = tb.Config(data=CORGI, out="unused", prompt="a dog", **SAME | values)
    keep_freed()  # as the command and a background run do
    record = new_record(choose_job(config)[1])
    job, state = assemble(None, record, model_of(record), None)
    job.prepare(state, ALONE, untracked)
    batch = (
        job.data.load(job.data.plan(1))
        if job.data.conditioning is None
        else _flux_batch(job, words)
    )
    return partial(job.learner(state, 0).step, batch, 1e-4)


def _flux_batch(job, words):
    count, reading = job.config.batch_size, job.family.text_encoder.shapes
    latent = job.family.latents.shape(base_size(job.config), None)
    shapes = {"noised": latent, "target": latent, **reading}
    shapes |= {"text": (words, reading["text"][1]), "timestep": (), "guidance": (), "weight": ()}
    chance = np.random.default_rng(0)
    return {name: chance.random((count, *shape), np.float32) for name, shape in shapes.items()}


def peft_step(model, targets, predict, kind="lora"):
    """At rank 16, which is our default. With no `targets`, only the first bias is trained: no LoRA
    can cost less than that."""
    from diffusers.training_utils import cast_training_params
    from peft import LoKrConfig, LoraConfig, inject_adapter_in_model

    model.requires_grad_(False)
    if targets:
        config = LoraConfig(r=16, lora_alpha=16, target_modules=targets, use_dora=kind == "dora")
        if kind == "lokr":
            config = LoKrConfig(r=16, alpha=16, target_modules=targets, init_weights="lycoris")
        inject_adapter_in_model(config, model)
        cast_training_params(model)
    else:
        model.to(memory_format=torch.channels_last).conv_in.bias.requires_grad_(True)
    optimizer = torch.optim.AdamW([w for w in model.parameters() if w.requires_grad], 1e-4)

    def step():
        with torch.autocast(DEVICE, torch.bfloat16, enabled=model.device.type == "cuda"):
            prediction = predict().sample.float()
        (prediction - torch.randn_like(prediction)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def peft_unet(with_lora, kind="lora"):
    from diffusers import UNet2DModel
    from plain_loop import TARGETS

    model, noised = UNet2DModel.from_pretrained(DDPM), torch.randn(4, 3, 32, 32)
    return peft_step(
        model, TARGETS * with_lora, lambda: model(noised, torch.randint(1000, [4])), kind
    )


def peft_flux(folder, checkpointing, kind="lora"):
    from diffusers import FluxTransformer2DModel

    from tunebook.diffusion.families.flux import ATTENTION

    model = FluxTransformer2DModel.from_pretrained(folder / "transformer", dtype=DTYPE).to(DEVICE)
    if checkpointing:
        model.enable_gradient_checkpointing()
    config = model.config
    shapes = {
        "hidden_states": (1, TOKENS, config.in_channels),
        "encoder_hidden_states": (1, WORDS, config.joint_attention_dim),
        "pooled_projections": (1, config.pooled_projection_dim),
        **{"timestep": (1,), "guidance": (1,), "img_ids": (TOKENS, 3), "txt_ids": (WORDS, 3)},
    }
    inputs = {name: torch.rand(shape, device=DEVICE) for name, shape in shapes.items()}
    return peft_step(model, ATTENTION, lambda: model(**inputs), kind)


def mflux_step(count):
    """mflux's own FLUX.2 transformer and LoRA layers in float32, driven as its trainer drives them:
    an example at a time within one gradient, and with no validation pass."""
    import tunebook.backends.mlx  # noqa: F401  # for the same BLAS

    # isort: split
    import mlx.core as mx
    from mflux.models.common.config.model_config import ModelConfig
    from mflux.models.common.lora.layer.linear_lora_layer import LoRALinear
    from mflux.models.flux2.model.flux2_transformer.transformer import Flux2Transformer
    from mlx import nn, optimizers

    from tunebook.diffusion.families.flux import ATTENTION

    ModelConfig.precision = mx.float32
    model = Flux2Transformer(**KLEIN, in_channels=16, joint_attention_dim=24).freeze()
    names = {name.removesuffix(".0") for name in ATTENTION} | {"to_qkv_mlp_proj"}
    for attention in (b.attn for b in model.transformer_blocks + model.single_transformer_blocks):
        for name in attention.keys() & names:
            attention[name] = LoRALinear.from_linear(attention[name], r=16)
    shapes = (1, TOKENS, 16), (1, FEW_WORDS, 24)
    examples = [[mx.random.normal(shape) for shape in shapes] for _ in range(count)]
    rest = mx.array(500.0), mx.zeros((TOKENS, 4)), mx.zeros((FEW_WORDS, 4))
    optimizer = optimizers.AdamW(1e-4)

    def loss():
        return mx.stack([(model(*x, *rest) - x[0]).square().mean() for x in examples]).mean()

    def step():
        gradients = optimizers.clip_grad_norm(nn.value_and_grad(model, loss)()[1], 1)[0]
        optimizer.update(model, gradients)
        mx.eval(model.parameters(), optimizer.state)

    return step


def race(contenders, rounds):
    """Prints each one beside the first, and returns the first one's peak bytes."""
    with ExitStack() as stack:
        ready = {name: stack.enter_context(apart(*how)) for name, how in contenders.items()}
        results = interleaved(ready, rounds)
    baseline = next(iter(results.values()))
    row("contender", "seconds a step", "times as fast as the first", "peak GB")
    for name, own in results.items():
        speed = spread(baseline[:, 0] / own[:, 0])
        row(name, f"{np.median(own[:, 0]):.2f}", speed, f"{own[-1, 1] / 1e9:.2f}")
    return baseline[-1, 1]


def unet():
    ours = our_step, {"model": DDPM, "device": "cpu"}
    auto = our_step, ours[1] | {"precision": "auto"}
    contenders = {"peft": (peft_unet, True), "Tunebook": ours, "no LoRA": (peft_unet, False)}
    race(contenders | {'Tunebook, "auto"': auto}, 21)


def flux():
    folder = afresh(enlarge, "flux-dev", {"transformer": MID_FLUX | (REAL_WIDTH if ON_GPU else {})})

    def ours(**changes):
        values = {"model": folder, "backend": "torch", "resolution": [8 * int(TOKENS**0.5)] * 2}
        return our_step, values | changes, WORDS

    unchecked = ours(gradient_checkpointing=False)
    budget = int(0.9 * race({"peft": (peft_flux, folder, False), "Tunebook": unchecked}, 4))
    fitted = ours(memory_budget=budget)
    chosen = afresh(_chosen, fitted[1])
    contenders = {
        "peft, every block checkpointed": (peft_flux, folder, True),
        "Tunebook, the same": ours(gradient_checkpointing=True),
        f"Tunebook, in {budget / 1e9:.2f} GB: {chosen}": fitted,
    }
    race(contenders, 3)


def kinds():
    folder = afresh(enlarge, "flux-dev", {"transformer": MID_FLUX | (REAL_WIDTH if ON_GPU else {})})
    wide = {"model": folder, "backend": "torch", "resolution": [8 * int(TOKENS**0.5)] * 2}
    wide["gradient_checkpointing"] = False
    for kind in ("dora", "lokr"):
        ours = our_step, {"model": DDPM, "device": "cpu", "adapter": kind}
        race({f"peft, {kind}, UNet": (peft_unet, True, kind), "Tunebook": ours}, 11)
        ours = our_step, wide | {"adapter": kind}, WORDS
        race({f"peft, {kind}, FLUX": (peft_flux, folder, False, kind), "Tunebook": ours}, 4)


def _chosen(values):
    return tb.plan(tb.Config(data=CORGI, out="unused", prompt="a dog", **SAME | values)).chosen


def mlx():
    folder = afresh(enlarge, "flux2-klein", {"transformer": KLEIN})
    values = {"model": folder, "backend": "mlx", "resolution": [128, 128], "precision": "float32"}
    for count in (4, 1):
        ours = values | {"batch_size": count, "gradient_checkpointing": False}
        theirs = {f"mflux, batch {count}": (mflux_step, count)}
        race(theirs | {"Tunebook": (our_step, ours, FEW_WORDS)}, 3)


if __name__ == "__main__":
    main(unet, flux, kinds, mlx)
