"""FLUX.1's transformer on MLX. It is sized by the diffusers config and reads the same weights."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tunebook.backends.mlx import layers  # before MLX itself, so that it finds OpenBLAS

# isort: split
import mlx.core as mx

from tunebook.backends.mlx.layers import Model, Tensors
from tunebook.core.protocols import Network, Shapes
from tunebook.core.settings import Settings
from tunebook.models.objectives import squared_error

_EPSILON = 1e-6
_WAVES = 256  # the width of a timestep's embedding
# A stream's layers: q, k and v, then the norms of q and k.
_PICTURE = ("to_q", "to_k", "to_v", "norm_q", "norm_k")
_TEXT = ("add_q_proj", "add_k_proj", "add_v_proj", "norm_added_q", "norm_added_k")


def network(shards: Sequence[Path], config: Mapping[str, Any]) -> Network:
    def build(settings: Settings, device: mx.Device, dtype: mx.Dtype) -> Model:
        blocks = [*_blocks(config), *_blocks(config, "single_")]
        checkpointed = blocks[: settings.checkpointed(len(blocks))]
        return layers.load(shards, shapes(config), dtype, settings.quantize, checkpointed)

    return Network(build, partial(predict, config=config), squared_error)


def shapes(config: Mapping[str, Any]) -> Shapes:
    """Every weight that `predict` reads."""
    head = config["attention_head_dim"]
    width, patch = head * config["num_attention_heads"], config["in_channels"]
    linear = {
        "x_embedder": (width, patch),
        "context_embedder": (width, config["joint_attention_dim"]),
        "norm_out.linear": (2 * width, width),
        "proj_out": (config["out_channels"] or patch, width),
    }
    embedded = {"timestep": _WAVES, "text": config["pooled_projection_dim"]}
    for kind, size in (
        embedded | ({"guidance": _WAVES} if config["guidance_embeds"] else {})
    ).items():
        name = f"time_text_embed.{kind}_embedder"
        linear |= {f"{name}.linear_1": (width, size), f"{name}.linear_2": (width, width)}
    norms = []
    for block in _blocks(config):
        for names, end, out in ((_PICTURE, "", "to_out.0"), (_TEXT, "_context", "to_add_out")):
            linear |= {f"{block}.attn.{name}": (width, width) for name in (*names[:3], out)}
            linear[f"{block}.norm1{end}.linear"] = (6 * width, width)
            linear[f"{block}.ff{end}.net.0.proj"] = (4 * width, width)
            linear[f"{block}.ff{end}.net.2"] = (width, 4 * width)
            norms += [f"{block}.attn.{name}" for name in names[3:]]
    for block in _blocks(config, "single_"):
        linear |= {f"{block}.attn.{name}": (width, width) for name in _PICTURE[:3]}
        linear[f"{block}.norm.linear"] = (3 * width, width)
        linear[f"{block}.proj_mlp"] = (4 * width, width)
        linear[f"{block}.proj_out"] = (width, 5 * width)
        norms += [f"{block}.attn.{name}" for name in _PICTURE[3:]]
    return {
        **{f"{name}.weight": shape for name, shape in linear.items()},
        **{f"{name}.bias": shape[:1] for name, shape in linear.items()},
        **{f"{name}.weight": (head,) for name in norms},
    }


def predict(model: Model, batch: Tensors, config: Mapping[str, Any]) -> mx.array:
    """The velocity, in float32, shaped as `noised`: (n, channels, height, width)."""
    count, channels, height, width = batch["noised"].shape
    rows, columns, words = height // 2, width // 2, batch["text"].shape[1]
    patches = batch["noised"].reshape(count, channels, rows, 2, columns, 2)
    patches = patches.transpose(0, 2, 4, 1, 3, 5)
    picture = model.linear("x_embedder", patches.reshape(count, rows * columns, -1))
    text = model.linear("context_embedder", batch["text"])

    embedded = _embed(model, "timestep", _waves(batch["timestep"]))
    if config["guidance_embeds"]:
        embedded = embedded + _embed(model, "guidance", _waves(batch["guidance"] * 1000))
    condition = _silu(embedded + _embed(model, "text", batch["pooled"]))[:, None]
    turns = _turns(words, rows, columns, config["axes_dims_rope"])

    for name in _blocks(config):
        text, picture = model.block(partial(_double, turns=turns), name, text, picture, condition)
    both = mx.concatenate([text, picture], axis=1)
    for name in _blocks(config, "single_"):
        both = model.block(partial(_single, turns=turns), name, both, condition)

    scale, shift = model.linear("norm_out.linear", condition).split(2, axis=-1)
    answer = model.linear("proj_out", _modulate(both[:, words:], shift, scale))
    answer = answer.astype(mx.float32).reshape(patches.shape).transpose(0, 3, 1, 4, 2, 5)
    return answer.reshape(count, channels, height, width)


def _blocks(config: Mapping[str, Any], kind: str = "") -> list[str]:
    return [f"{kind}transformer_blocks.{index}" for index in range(config[f"num_{kind}layers"])]


def _double(
    model: Model, block: str, text: mx.array, picture: mx.array, condition: mx.array, turns: Tensors
) -> list[mx.array]:
    """Text and picture have weights of their own, and attend to each other."""
    streams = ((text, _TEXT, "_context", "to_add_out"), (picture, _PICTURE, "", "to_out.0"))
    controls, heads = [], []
    for x, names, end, _ in streams:
        shift, scale, *rest = model.linear(f"{block}.norm1{end}.linear", condition).split(
            6, axis=-1
        )
        controls.append(rest)
        heads.append(_heads(model, block, names, _modulate(x, shift, scale)))
    joined = [mx.concatenate(list(pair), axis=2) for pair in zip(*heads, strict=True)]
    attended = _attend(joined, turns).split((text.shape[1],), axis=1)
    results = []
    for (x, _, end, out), own, control in zip(streams, attended, controls, strict=True):
        gate, shift, scale, mlp_gate = control
        x = x + gate * model.linear(f"{block}.attn.{out}", own)
        hidden = _gelu(model.linear(f"{block}.ff{end}.net.0.proj", _modulate(x, shift, scale)))
        results.append(x + mlp_gate * model.linear(f"{block}.ff{end}.net.2", hidden))
    return results


def _single(model: Model, block: str, x: mx.array, condition: mx.array, turns: Tensors) -> mx.array:
    """One stream, with attention and the MLP side by side."""
    shift, scale, gate = model.linear(f"{block}.norm.linear", condition).split(3, axis=-1)
    normed = _modulate(x, shift, scale)
    attended = _attend(_heads(model, block, _PICTURE, normed), turns)
    hidden = _gelu(model.linear(f"{block}.proj_mlp", normed))
    return x + gate * model.linear(f"{block}.proj_out", mx.concatenate([attended, hidden], axis=-1))


def _heads(model: Model, block: str, names: Sequence[str], x: mx.array) -> list[mx.array]:
    """q, k and v, each (n, heads, tokens, head width)."""
    norms = [model.frozen[f"{block}.attn.{name}.weight"] for name in names[3:]]
    q, k, v = (
        model.linear(f"{block}.attn.{name}", x).reshape(*x.shape[:2], -1, norms[0].size)
        for name in names[:3]
    )
    q, k = mx.fast.rms_norm(q, norms[0], _EPSILON), mx.fast.rms_norm(k, norms[1], _EPSILON)
    return [part.swapaxes(1, 2) for part in (q, k, v)]


def _attend(heads: Sequence[mx.array], turns: Tensors) -> mx.array:
    def rotate(x: mx.array) -> mx.array:
        even, odd = x.reshape(*x.shape[:-1], -1, 2).split(2, axis=-1)
        pair = even * turns["cos"] - odd * turns["sin"], odd * turns["cos"] + even * turns["sin"]
        return mx.concatenate(list(pair), axis=-1).reshape(x.shape).astype(x.dtype)

    q, k, v = heads
    out = mx.fast.scaled_dot_product_attention(rotate(q), rotate(k), v, scale=q.shape[-1] ** -0.5)
    return out.swapaxes(1, 2).flatten(2)


def _turns(words: int, rows: int, columns: int, axes: Sequence[int]) -> Tensors:
    """Each token's rotation, (tokens, head width / 2, 1). Text stays at the origin."""
    places = np.zeros((3, words + rows * columns))
    places[1:, words:] = np.indices((rows, columns)).reshape(2, -1)
    rates = [10_000 ** (-np.arange(0, size, 2) / size) for size in axes]
    angles = np.hstack([np.outer(*pair) for pair in zip(places, rates, strict=True)])[..., None]
    return {f.__name__: mx.array(f(angles).astype(np.float32)) for f in (np.cos, np.sin)}


def _waves(values: mx.array) -> mx.array:
    half = _WAVES // 2
    # Rounded where diffusers rounds: at a guidance of 3,500, the last bit of a rate shows.
    exponents = np.float32(-math.log(10_000)) * np.arange(half, dtype=np.float32) / np.float32(half)
    angles = values[:, None] * mx.array(np.exp(exponents, dtype=np.float64).astype(np.float32))
    return mx.concatenate([angles.cos(), angles.sin()], axis=-1)


def _embed(model: Model, kind: str, x: mx.array) -> mx.array:
    name = f"time_text_embed.{kind}_embedder"
    return model.linear(f"{name}.linear_2", _silu(model.linear(f"{name}.linear_1", x)))


def _modulate(x: mx.array, shift: mx.array, scale: mx.array) -> mx.array:
    return mx.fast.layer_norm(x, None, None, _EPSILON) * (1 + scale) + shift


def _silu(x: mx.array) -> mx.array:
    return x * mx.sigmoid(x)


def _gelu(x: mx.array) -> mx.array:
    return 0.5 * x * (1 + mx.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
