"""FLUX.2's transformer on MLX. It is sized by the diffusers config and reads the same weights."""

from functools import partial

# These come before MLX itself, so that it finds OpenBLAS.
from tunebook.diffusion.families import mlx_layers as layers
from tunebook.diffusion.families.mlx_layers import PICTURE, TEXT, Sizes, blocks

# isort: split
import mlx.core as mx

from tunebook.backends.mlx.layers import Model, Tensors
from tunebook.training.task import Shapes


def shapes(config: Sizes) -> Shapes:
    """Returns the shape of every weight that `predict` reads. No layer has a bias."""
    head = config["attention_head_dim"]
    width, patch = head * config["num_attention_heads"], config["in_channels"]
    hidden = int(width * config["mlp_ratio"])
    found: dict[str, tuple[int, ...]] = {
        "x_embedder": (width, patch),
        "context_embedder": (width, config["joint_attention_dim"]),
        "time_guidance_embed.timestep_embedder.linear_1": (width, layers.TIME_WIDTH),
        "time_guidance_embed.timestep_embedder.linear_2": (width, width),
        "double_stream_modulation_img.linear": (6 * width, width),
        "double_stream_modulation_txt.linear": (6 * width, width),
        "single_stream_modulation.linear": (3 * width, width),
        "norm_out.linear": (2 * width, width),
        "proj_out": (config["out_channels"] or patch, width),
    }
    for block in blocks(config):
        for names, mlp, out in ((PICTURE, "ff", "to_out.0"), (TEXT, "ff_context", "to_add_out")):
            found |= {f"{block}.attn.{name}": (width, width) for name in (*names[:3], out)}
            found |= {f"{block}.attn.{name}": (head,) for name in names[3:]}
            found[f"{block}.{mlp}.linear_in"] = (2 * hidden, width)
            found[f"{block}.{mlp}.linear_out"] = (width, hidden)
    for block in blocks(config, "single_"):
        found |= {f"{block}.attn.{name}": (head,) for name in PICTURE[3:]}
        found[f"{block}.attn.to_qkv_mlp_proj"] = (3 * width + 2 * hidden, width)
        found[f"{block}.attn.to_out"] = (width, width + hidden)
    return {f"{name}.weight": shape for name, shape in found.items()}


def predict(model: Model, batch: Tensors, config: Sizes) -> mx.array:
    """Returns the velocity, in float32, shaped as `noised`: (n, channels, height, width)."""
    picture = model.linear("x_embedder", layers.tokens(batch))
    text = model.linear("context_embedder", batch["text"])
    time = layers.sinusoids(batch["timestep"])
    condition = layers.silu(layers.embed(model, "time_guidance_embed.timestep_embedder", time))
    condition = condition[:, None]
    rope = layers.rotations(batch, config["axes_dims_rope"], config["rope_theta"], control_time=10)

    # All blocks of a kind share their modulation.
    modulations = [
        model.linear(f"double_stream_modulation_{s}.linear", condition) for s in ("txt", "img")
    ]
    for name in blocks(config):
        text, picture = model.block(partial(_double, rope=rope), name, text, picture, *modulations)
    both = mx.concatenate([text, picture], axis=1)
    modulation = model.linear("single_stream_modulation.linear", condition)
    for name in blocks(config, "single_"):
        both = model.block(partial(_single, rope=rope), name, both, modulation)
    return layers.velocity(model, both, condition, batch)


denoiser = partial(layers.denoiser, shapes, predict)


def _double(
    model: Model,
    block: str,
    text: mx.array,
    picture: mx.array,
    *modulations: mx.array,
    rope: Tensors,
) -> list[mx.array]:
    return layers.double_block(model, block, (text, picture), modulations, rope, _feed_forward)


def _feed_forward(model: Model, name: str, x: mx.array) -> mx.array:
    return model.linear(f"{name}.linear_out", _swiglu(model.linear(f"{name}.linear_in", x)))


def _single(model: Model, block: str, x: mx.array, modulation: mx.array, rope: Tensors) -> mx.array:
    """Runs a single-stream block, whose two layers each serve both attention and the MLP."""
    shift, scale, gate = modulation.split(3, axis=-1)
    both = model.linear(f"{block}.attn.to_qkv_mlp_proj", layers.modulate(x, shift, scale))
    *projected, hidden = both.split(tuple(count * x.shape[-1] for count in (1, 2, 3)), axis=-1)
    attended = layers.attend(layers.heads(model, block, PICTURE, projected), rope)
    joined = mx.concatenate([attended, _swiglu(hidden)], axis=-1)
    return x + gate * model.linear(f"{block}.attn.to_out", joined)


def _swiglu(x: mx.array) -> mx.array:
    gate, value = x.split(2, axis=-1)
    return layers.silu(gate) * value
