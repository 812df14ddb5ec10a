"""Base models that are one file. diffusers' `from_single_file` is the judge of what they hold."""

import re
import shutil

import diffusers
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import tunebook as tb
from tests import stock
from tests.helpers import edit_json
from tests.stock import UNET
from tunebook.diffusion import models, single_file

# The stand-in's VAE and open_clip as their original code names them.
VAE = {
    **{f"down_blocks.{n}.resnets": f"down.{n}.block" for n in range(3)},
    **{f"up_blocks.{n}.resnets": f"up.{2 - n}.block" for n in range(3)},
    **{f"down_blocks.{n}.downsamplers.0": f"down.{n}.downsample" for n in range(3)},
    **{f"up_blocks.{n}.upsamplers.0": f"up.{2 - n}.upsample" for n in range(3)},
    **{f"mid_block.resnets.{n}": f"mid.block_{n + 1}" for n in (0, 1)},
    **{"mid_block.attentions.0": "mid.attn_1", "group_norm": "norm", "to_out.0": "proj_out"},
    **{"to_q": "q", "to_k": "k", "to_v": "v", "conv_norm_out": "norm_out"},
}
OPEN_CLIP = {
    "text_model.encoder.layers": "transformer.resblocks",
    "text_model.embeddings.position_embedding.weight": "positional_embedding",
    "text_model.embeddings.token_embedding": "token_embedding",
    **{"text_model.final_layer_norm": "ln_final", "text_projection.weight": "text_projection"},
    **{"layer_norm1": "ln_1", "layer_norm2": "ln_2", "fc1": "c_fc", "fc2": "c_proj"},
    "self_attn": "attn",
}


def tuned(model, table=None, prefix=""):
    """Its weights, a little changed and renamed."""
    generator, found = torch.Generator().manual_seed(1), {}
    for name, weight in model.state_dict().items():
        if table is UNET and "resnets" in name:
            name = name.replace("norm1", "in_layers.0").replace("norm2", "out_layers.0")
        if table:
            name = re.sub("|".join(map(re.escape, table)), lambda match: table[match[0]], name)
        found[prefix + name] = weight + 0.02 * torch.randn(weight.shape, generator=generator)
    return found


def fused(tensors, parts, whole):
    for name in [name for name in tensors if parts[0] in name]:
        own = [tensors.pop(name.replace(parts[0], part)) for part in parts]
        tensors[name.replace(parts[0], whole)] = torch.cat(own)
    return tensors


def sdxl_tensors(folder):
    pipeline = stock.load(folder)
    vae = tuned(pipeline.vae, VAE, "first_stage_model.")
    vae |= {k: v[..., None, None] for k, v in vae.items() if v.ndim == 2}  # 1×1 convolutions there
    first = tuned(pipeline.text_encoder).items()
    start = "conditioner.embedders.0.transformer.text_model."
    second = tuned(pipeline.text_encoder_2, OPEN_CLIP, "conditioner.embedders.1.model.")
    return {
        **tuned(pipeline.unet, UNET, "model.diffusion_model."),
        **vae,
        **{start + name.removeprefix("text_model."): each for name, each in first},
        **fused(second, ("q_proj.", "k_proj.", "v_proj."), "in_proj_"),
    }


@pytest.fixture
def sdxl(stand_in, tmp_path):
    def save(more=None, notes=None):
        path = tmp_path / "tuned.safetensors"
        save_file(sdxl_tensors(stand_in("sdxl")) | (more or {}), path, notes)
        return {"model": path, "pipeline": stand_in("sdxl")}

    return save


def loaded(model, pipeline):
    """diffusers knows the text encoders only at their real depth, so they are made again here."""
    theirs = stock.load(pipeline)
    for part in ("unet", "vae"):
        kind = type(getattr(theirs, part))
        setattr(theirs, part, kind.from_single_file(model, config=str(pipeline), subfolder=part))
    for encoder in (theirs.text_encoder, theirs.text_encoder_2):
        weights = tuned(encoder)  # open_clip has its projection the other way round
        encoder.load_state_dict({k: v.T if "projection" in k else v for k, v in weights.items()})
    return theirs


def test_an_sdxl_file_trains_as_what_diffusers_loads_from_it(tune, sdxl, stand_in, tmp_path):
    file = sdxl()
    theirs = loaded(**file)
    theirs.save_pretrained(tmp_path / "folder")
    bare = shutil.ignore_patterns("*.safetensors")  # the file has every part
    file["pipeline"] = shutil.copytree(stand_in("sdxl"), tmp_path / "configs", ignore=bare)
    run = tb.fit(tune("sdxl", preview_every=4, **file))
    folder = tb.fit(tune("sdxl", "folder run", model=tmp_path / "folder", preview_every=4))
    assert np.array_equal(run.metrics()["loss"], folder.metrics()["loss"])
    assert np.array_equal(run.samples(4), folder.samples(4))
    assert run.metrics()["loss"][0] != tb.fit(tune("sdxl", "base", steps=1)).metrics()["loss"][0]


@pytest.mark.parametrize(
    ("more", "notes", "asked", "is_velocity"),
    [
        ({}, None, None, False),
        ({"v_pred": torch.zeros(0)}, None, None, True),
        ({}, {"modelspec.prediction_type": "v"}, None, True),
        ({}, {"modelspec.predict_key": "v"}, None, True),
        ({"v_pred": torch.zeros(0)}, {"modelspec.prediction_type": "epsilon"}, None, True),
        ({}, None, True, True),
        ({"v_pred": torch.zeros(0)}, None, False, False),
    ],
)
def test_v_prediction_is_the_files_or_the_users(tune, sdxl, more, notes, asked, is_velocity):
    config = tune("sdxl", v_prediction=asked, **sdxl(more, notes))
    kind = "v_prediction" if is_velocity else "epsilon"
    assert models.load_family(models.of(config, weights=False)).objective.prediction == kind
    assert f"Its prediction type is {kind}" in tb.plan(config).notes


def test_zero_terminal_snr_trains_and_draws_as_diffusers_does(tune, sdxl, tmp_path):
    file = sdxl({"v_pred": torch.zeros(0), "ztsnr": torch.zeros(0)})
    run = tb.fit(tune("sdxl", preview_every=4, **file))
    how = {"prediction_type": "v_prediction", "rescale_betas_zero_snr": True}
    theirs = loaded(**file)
    theirs.scheduler = theirs.scheduler.from_config(
        theirs.scheduler.config, timestep_spacing="trailing", **how
    )
    assert stock.losses(theirs, run, 1) == pytest.approx(run.batch(1).losses, rel=1e-4)
    drawn = stock.draw(theirs, "caption 0", 0, (32, 32), 2, 5)
    assert np.abs(run.samples(0)[0] - drawn).max() < 0.6


def test_a_run_resumes_exactly_after_the_file_moved_and_the_cache_went(
    tune, sdxl, stopped_at, cache, tmp_path
):
    file = sdxl()
    straight = tb.fit(tune("sdxl", "straight", **file))
    run = stopped_at(tune("sdxl", **file), 2)
    shutil.rmtree(cache)
    moved = shutil.copy(file["model"], tmp_path / "moved.safetensors")
    sdxl({"model.diffusion_model.out.2.bias": torch.ones(4)})
    with pytest.raises(tb.TunebookError, match="has other weights"):
        tb.resume(run)
    resumed = tb.resume(run, model=moved)
    assert np.array_equal(resumed.metrics()["loss"], straight.metrics()["loss"])


def test_a_dora_on_a_lone_denoiser_has_the_files_weights_and_the_pipelines_clip(
    tune, stand_in, tmp_path
):
    tensors = sdxl_tensors(stand_in("sdxl"))
    save_file({k: v for k, v in tensors.items() if "diffusion_model" in k}, tmp_path / "unet.sft")
    still = {"learning_rate": 1e-12, "text_encoder_learning_rate": 1e-12, "adapter": "dora"}
    model = {"model": tmp_path / "unet.sft", "pipeline": stand_in("sdxl")}
    run = tb.fit(tune("sdxl", steps=1, **model, **still))
    assert any(layer.startswith("text_encoder_2") for layer in run.adapter().alphas)
    assert tb.diff(run, run.export(tmp_path / "out", "comfyui")).total.norm_a < 1e-4


@pytest.mark.parametrize("family", ["z-image", "qwen-image"])
def test_a_denoiser_alone_in_8_bit_floats_takes_the_rest_from_its_pipeline(
    tune, stand_in, tmp_path, family
):
    pipeline = stock.load(stand_in(family))
    small = {k: v.to(torch.float8_e4m3fn) for k, v in tuned(pipeline.transformer).items()}
    pipeline.transformer.load_state_dict({name: each.float() for name, each in small.items()})
    if family == "z-image":
        table = {"all_final_layer.2-1": "final_layer", "all_x_embedder.2-1": "x_embedder"}
        table |= {"to_out.0": "out", "norm_q": "q_norm", "norm_k": "k_norm"}
        small = {re.sub("|".join(table), lambda m: table[m[0]], k): v for k, v in small.items()}
        small = fused(small, ("to_q", "to_k", "to_v"), "qkv")
    path = tmp_path / "dit.safetensors"
    save_file({f"model.diffusion_model.{name}": each for name, each in small.items()}, path)
    run = tb.fit(tune(family, model=path, pipeline=stand_in(family), steps=1))
    assert stock.losses(pipeline, run, 1) == pytest.approx(run.batch(1).losses, rel=1e-4)


@pytest.mark.slow
def test_a_flux_file_of_the_real_width_gives_the_weights_that_diffusers_reads(
    tune, stand_in, tmp_path
):
    """diffusers splits a single block's first layer only at the real width."""
    width, head, small = 3072, 128, 32
    folder = shutil.copytree(stand_in("flux-schnell"), tmp_path / "wide")
    sizes = {"num_layers": 1, "num_single_layers": 1, "axes_dims_rope": [16, 56, 56]}
    edit_json(
        folder / "transformer/config.json", attention_head_dim=head, num_attention_heads=24, **sizes
    )
    layers = {"img_in": (1, 16), "txt_in": (1, small), "time_in.in_layer": (1, 256)}
    layers |= {"vector_in.in_layer": (1, small), "final_layer.adaLN_modulation.1": (2, width)}
    layers |= {f"{name}_in.out_layer": (1, width) for name in ("time", "vector")}
    block = {"mod.lin": (6, 1), "attn.qkv": (3, 1), "attn.proj": (1, 1)}
    block |= {"mlp.0": (4, 1), "mlp.2": (1, 4)}
    both = {f"double_blocks.0.{s}_{k}": v for s in ("img", "txt") for k, v in block.items()}
    single = {"linear1": (7, 1), "linear2": (1, 5), "modulation.lin": (3, 1)}
    both |= {f"single_blocks.0.{name}": shape for name, shape in single.items()}
    shapes = {k: (rows * width, columns) for k, (rows, columns) in layers.items()}
    shapes |= {k: (rows * width, columns * width) for k, (rows, columns) in both.items()}
    shapes["final_layer.linear"] = (16, width)
    torch.manual_seed(0)
    tensors = {f"{k}.bias": torch.randn(rows).bfloat16() for k, (rows, _) in shapes.items()}
    tensors |= {
        f"{k}.weight": tensors[f"{k}.bias"][:, None].repeat(1, n) for k, (_, n) in shapes.items()
    }
    for start in ("double_blocks.0.img_attn", "double_blocks.0.txt_attn", "single_blocks.0"):
        tensors |= {f"{start}.norm.{k}_norm.scale": torch.randn(head) for k in ("query", "key")}
    save_file(tensors, original := tmp_path / "original.safetensors")
    as_comfyui = {k.replace("_norm.scale", "_norm.weight"): v for k, v in tensors.items()}
    save_file(as_comfyui, path := tmp_path / "flux.safetensors")
    del tensors, as_comfyui
    assert single_file.read(path, None).pipeline == "black-forest-labs/FLUX.1-schnell"

    (shard,) = models.of(tune("flux-schnell", model=path, pipeline=folder)).weights("transformer")
    theirs = diffusers.FluxTransformer2DModel.from_single_file(
        original, config=str(folder), subfolder="transformer", dtype=torch.bfloat16
    ).state_dict()
    ours = load_file(shard)
    assert ours.keys() == theirs.keys()
    assert all(torch.equal(ours[name].bfloat16(), weight) for name, weight in theirs.items())
    original.unlink(), path.unlink(), shard.unlink()


def test_the_published_model_is_told_from_the_names(sdxl, stand_in, tmp_path):
    marker = {
        "conditioner.embedders.1.model.transformer.resblocks.9.mlp.c_proj.bias": torch.ones(1)
    }
    assert "stable-diffusion-xl-base" in single_file.read(sdxl(marker)["model"], None).pipeline
    path = tmp_path / "other.safetensors"
    save_file(tuned(stock.load(stand_in("sd15")).unet, UNET, "model.diffusion_model."), path)
    assert "stable-diffusion-v1-5" in single_file.read(path, None).pipeline
    save_file(tuned(stock.load(stand_in("qwen-image")).transformer), path)
    assert single_file.read(path, None).pipeline == "Qwen/Qwen-Image"


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.safetensors", None, "no such model file"),
        ("a.safetensors", b"<html>", "is not a whole safetensors file"),
        ("a.ckpt", b"", "is pickled, and is never opened"),
        ("a.gguf", b"GGUF", "is already quantised"),
        ("a.safetensors", ["img_in.weight", "scaled_fp8"], "is already quantised"),
        ("a.safetensors", ["lora_unet_x.lora_down.weight"], "is an adapter"),
        ("a.safetensors", ["classifier.weight"], "has the names of no model that we know"),
    ],
)
def test_a_file_that_is_no_base_is_refused_with_the_cause(tune, tmp_path, name, content, cause):
    if isinstance(content, bytes):
        (tmp_path / name).write_bytes(content)
    elif content:
        save_file({key: torch.ones(2, 2) for key in content}, tmp_path / name)
    with pytest.raises(tb.TunebookError, match=f"{name}: {cause}"):
        tb.plan(tune("sdxl", model=tmp_path / name))


@pytest.mark.parametrize("other", ["sd15", "flux-dev"])
def test_a_file_of_another_family_than_its_pipeline_is_refused(tune, sdxl, stand_in, other):
    with pytest.raises(tb.TunebookError, match=r"is not like that of .* as `pipeline`"):
        tb.fit(tune("sdxl", **sdxl() | {"pipeline": stand_in(other)}))
