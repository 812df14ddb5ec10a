"""What the two FLUXes share on MLX: tokens, positions, embeddings and joint attention."""

import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tunebook.backends.mlx.layers import (
    Model,
    Tensors,
    Trainable,
    load_frozen,  # before MLX itself, so that it finds OpenBLAS
)
from tunebook.diffusion.config import DiffusionConfig
from tunebook.diffusion.family import Denoiser, checkpointed, latents_in
from tunebook.training.task import Shapes, State

# isort: split
import mlx.core as mx

Sizes = Mapping[str, Any]  # a transformer's diffusers config
TIME_WIDTH = 256  # the width of a timestep's embedding
# A stream's layers: q, k and v, then the norms of q and k.
PICTURE = ("to_q", "to_k", "to_v", "norm_q", "norm_k")
TEXT = ("add_q_proj", "add_k_proj", "add_v_proj", "norm_added_q", "norm_added_k")
_EPSILON = 1e-6


def denoiser(
    shapes: Callable[[Sizes], Shapes],
    predict: Callable[[Model, Tensors, Sizes], mx.array],
    shards: Sequence[Path],
    sizes: Sizes,
) -> Denoiser:
    def build(
        config: DiffusionConfig, state: State, device: mx.Device, dtype: mx.Dtype
    ) -> Trainable:
        all_blocks = [*blocks(sizes), *blocks(sizes, "single_")]
        recomputed = all_blocks[: checkpointed(config, len(all_blocks))]
        model = load_frozen(shards, shapes(sizes), dtype, config.quantize, recomputed)
        return Trainable(model, state)

    return Denoiser(build, lambda model, batch: predict(model.current(), dict(batch), sizes))


def blocks(sizes: Sizes, prefix: str = "") -> list[str]:
    return [f"{prefix}transformer_blocks.{index}" for index in range(sizes[f"num_{prefix}layers"])]


def tokens(batch: Tensors) -> mx.array:
    """Returns 2×2 patches as (n, tokens, 4 × channels), those of any control last."""
    per_picture = []
    for latent in latents_in(batch):
        count, channels, height, width = latent.shape
        patches = latent.reshape(count, channels, height // 2, 2, width // 2, 2)
        per_picture.append(patches.transpose(0, 2, 4, 1, 3, 5).reshape(count, -1, 4 * channels))
    return mx.concatenate(per_picture, axis=1)


def velocity(model: Model, both: mx.array, condition: mx.array, batch: Tensors) -> mx.array:
    """Returns the last layer's output for the noised tokens, in float32, shaped as `noised`."""
    count, channels, height, width = batch["noised"].shape
    picture_tokens = both[:, batch["text"].shape[1] :][:, : height * width // 4]
    scale, shift = model.linear("norm_out.linear", condition).split(2, axis=-1)
    answer = model.linear("proj_out", modulate(picture_tokens, shift, scale)).astype(mx.float32)
    patches = answer.reshape(count, height // 2, width // 2, channels, 2, 2)
    return patches.transpose(0, 3, 1, 4, 2, 5).reshape(count, channels, height, width)


def rotations(batch: Tensors, axes: Sequence[int], theta: float, control_time: int) -> Tensors:
    """Returns each token's rotation, (tokens, head width / 2, 1). A picture's axes are its time,
    row and column. Text stays at the origin, unless there is a fourth axis for it."""
    words, grids = batch["text"].shape[1], []
    for index, latent in enumerate(latents_in(batch)):
        grid = np.indices((1, latent.shape[2] // 2, latent.shape[3] // 2)).reshape(3, -1)
        grid[0] = index * control_time
        grids.append(grid)
    places = np.zeros((len(axes), words + sum(grid.shape[1] for grid in grids)))
    places[:3, words:] = np.hstack(grids)
    places[3:, :words] = np.arange(words)
    rates = [theta ** (-np.arange(0, size, 2) / size) for size in axes]
    angles = np.hstack([np.outer(*pair) for pair in zip(places, rates, strict=True)])[..., None]
    return {f.__name__: mx.array(f(angles).astype(np.float32)) for f in (np.cos, np.sin)}


def double_block(
    model: Model,
    block: str,
    streams: Sequence[mx.array],
    modulations: Sequence[mx.array],
    rope: Tensors,
    feed_forward: Callable[[Model, str, mx.array], mx.array],
) -> list[mx.array]:
    """Runs text and picture, in that order, with separate weights and joint attention."""
    controls, per_stream = [modulation.split(6, axis=-1) for modulation in modulations], []
    for x, names, (shift, scale, *_) in zip(streams, (TEXT, PICTURE), controls, strict=True):
        normed = modulate(x, shift, scale)
        projected = [model.linear(f"{block}.attn.{name}", normed) for name in names[:3]]
        per_stream.append(heads(model, block, names, projected))
    joined = [mx.concatenate(list(pair), axis=2) for pair in zip(*per_stream, strict=True)]
    attended = attend(joined, rope).split((streams[0].shape[1],), axis=1)
    results, layers = [], (("ff_context", "to_add_out"), ("ff", "to_out.0"))
    for x, (mlp, out), seen, control in zip(streams, layers, attended, controls, strict=True):
        gate, shift, scale, mlp_gate = control[2:]
        x = x + gate * model.linear(f"{block}.attn.{out}", seen)
        results.append(
            x + mlp_gate * feed_forward(model, f"{block}.{mlp}", modulate(x, shift, scale))
        )
    return results


def heads(
    model: Model, block: str, names: Sequence[str], projected: Sequence[mx.array]
) -> list[mx.array]:
    """Returns q, k and v, normed, and each as (n, heads, tokens, head width)."""
    norms = [model.frozen[f"{block}.attn.{name}.weight"] for name in names[3:]]
    q, k, v = (values.reshape(*values.shape[:2], -1, norms[0].size) for values in projected)
    q, k = mx.fast.rms_norm(q, norms[0], _EPSILON), mx.fast.rms_norm(k, norms[1], _EPSILON)
    return [part.swapaxes(1, 2) for part in (q, k, v)]


def attend(heads: Sequence[mx.array], rope: Tensors) -> mx.array:
    def rotate(x: mx.array) -> mx.array:
        even, odd = x.reshape(*x.shape[:-1], -1, 2).split(2, axis=-1)
        pair = even * rope["cos"] - odd * rope["sin"], odd * rope["cos"] + even * rope["sin"]
        return mx.concatenate(list(pair), axis=-1).reshape(x.shape).astype(x.dtype)

    q, k, v = heads
    out = mx.fast.scaled_dot_product_attention(rotate(q), rotate(k), v, scale=q.shape[-1] ** -0.5)
    return out.swapaxes(1, 2).flatten(2)


def sinusoids(values: mx.array) -> mx.array:
    half = TIME_WIDTH // 2
    # Rounded where diffusers rounds: at a guidance of 3,500, the last bit of a rate shows.
    exponents = np.float32(-math.log(10_000)) * np.arange(half, dtype=np.float32) / np.float32(half)
    angles = values[:, None] * mx.array(np.exp(exponents, dtype=np.float64).astype(np.float32))
    return mx.concatenate([angles.cos(), angles.sin()], axis=-1)


def embed(model: Model, name: str, x: mx.array) -> mx.array:
    return model.linear(f"{name}.linear_2", silu(model.linear(f"{name}.linear_1", x)))


def modulate(x: mx.array, shift: mx.array, scale: mx.array) -> mx.array:
    return mx.fast.layer_norm(x, None, None, _EPSILON) * (1 + scale) + shift


def silu(x: mx.array) -> mx.array:
    return x * mx.sigmoid(x)
