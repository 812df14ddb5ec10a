"""FLUX.1's transformer on MLX. It is sized by the diffusers config and reads the same weights."""

import math
from functools import partial

# These come before MLX itself, so that it finds OpenBLAS.
from tunebook.diffusion.families import mlx_layers as layers
from tunebook.diffusion.families.mlx_layers import PICTURE, TEXT, Sizes, blocks

# isort: split
import mlx.core as mx

from tunebook.backends.mlx.layers import Model, Tensors
from tunebook.training.task import Shapes


def shapes(config: Sizes) -> Shapes:
    """Returns the shape of every weight that `predict` reads."""
    head = config["attention_head_dim"]
    width, patch = head * config["num_attention_heads"], config["in_channels"]
    linear = {
        "x_embedder": (width, patch),
        "context_embedder": (width, config["joint_attention_dim"]),
        "norm_out.linear": (2 * width, width),
        "proj_out": (config["out_channels"] or patch, width),
    }
    embedded = {"timestep": layers.TIME_WIDTH, "text": config["pooled_projection_dim"]}
    if config["guidance_embeds"]:
        embedded["guidance"] = layers.TIME_WIDTH
    for embedder, size in embedded.items():
        name = f"time_text_embed.{embedder}_embedder"
        linear |= {f"{name}.linear_1": (width, size), f"{name}.linear_2": (width, width)}
    norms = []
    for block in blocks(config):
        for names, end, out in ((PICTURE, "", "to_out.0"), (TEXT, "_context", "to_add_out")):
            linear |= {f"{block}.attn.{name}": (width, width) for name in (*names[:3], out)}
            linear[f"{block}.norm1{end}.linear"] = (6 * width, width)
            linear[f"{block}.ff{end}.net.0.proj"] = (4 * width, width)
            linear[f"{block}.ff{end}.net.2"] = (width, 4 * width)
            norms += [f"{block}.attn.{name}" for name in names[3:]]
    for block in blocks(config, "single_"):
        linear |= {f"{block}.attn.{name}": (width, width) for name in PICTURE[:3]}
        linear[f"{block}.norm.linear"] = (3 * width, width)
        linear[f"{block}.proj_mlp"] = (4 * width, width)
        linear[f"{block}.proj_out"] = (width, 5 * width)
        norms += [f"{block}.attn.{name}" for name in PICTURE[3:]]
    return {
        **{f"{name}.weight": shape for name, shape in linear.items()},
        **{f"{name}.bias": shape[:1] for name, shape in linear.items()},
        **{f"{name}.weight": (head,) for name in norms},
    }


def predict(model: Model, batch: Tensors, config: Sizes) -> mx.array:
    """Returns the velocity, in float32, shaped as `noised`: (n, channels, height, width)."""
    picture = model.linear("x_embedder", layers.tokens(batch))
    text = model.linear("context_embedder", batch["text"])

    def embed(embedder: str, x: mx.array) -> mx.array:
        return layers.embed(model, f"time_text_embed.{embedder}_embedder", x)

    embedded = embed("timestep", layers.sinusoids(batch["timestep"]))
    if config["guidance_embeds"]:
        embedded = embedded + embed("guidance", layers.sinusoids(batch["guidance"] * 1000))
    condition = layers.silu(embedded + embed("text", batch["pooled"]))[:, None]
    rope = layers.rotations(batch, config["axes_dims_rope"], 10_000, control_time=1)

    for name in blocks(config):
        text, picture = model.block(partial(_double, rope=rope), name, text, picture, condition)
    both = mx.concatenate([text, picture], axis=1)
    for name in blocks(config, "single_"):
        both = model.block(partial(_single, rope=rope), name, both, condition)
    return layers.velocity(model, both, condition, batch)


denoiser = partial(layers.denoiser, shapes, predict)


def _double(
    model: Model, block: str, text: mx.array, picture: mx.array, condition: mx.array, rope: Tensors
) -> list[mx.array]:
    modulations = [
        model.linear(f"{block}.norm1{end}.linear", condition) for end in ("_context", "")
    ]
    return layers.double_block(model, block, (text, picture), modulations, rope, _feed_forward)


def _feed_forward(model: Model, name: str, x: mx.array) -> mx.array:
    return model.linear(f"{name}.net.2", _gelu(model.linear(f"{name}.net.0.proj", x)))


def _single(model: Model, block: str, x: mx.array, condition: mx.array, rope: Tensors) -> mx.array:
    """Runs a single-stream block, with attention and the MLP side by side."""
    shift, scale, gate = model.linear(f"{block}.norm.linear", condition).split(3, axis=-1)
    normed = layers.modulate(x, shift, scale)
    projected = [model.linear(f"{block}.attn.{name}", normed) for name in PICTURE[:3]]
    attended = layers.attend(layers.heads(model, block, PICTURE, projected), rope)
    hidden = _gelu(model.linear(f"{block}.proj_mlp", normed))
    return x + gate * model.linear(f"{block}.proj_out", mx.concatenate([attended, hidden], axis=-1))


def _gelu(x: mx.array) -> mx.array:
    return 0.5 * x * (1 + mx.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
