"""Model files as their makers and ComfyUI publish them, and files that could be two models."""

import re
import shutil
from functools import partial

import diffusers
import numpy as np
import pytest
import torch
from diffusers.loaders.single_file_utils import convert_wan_vae_to_diffusers
from PIL import Image
from safetensors.torch import load_file, save_file

import tunebook as tb
from tests import stock
from tests.adapters.test_t5_layers import KOHYA, write
from tests.diffusion.test_single_file_base import VAE, fused, tuned
from tunebook.data.record import Rules
from tunebook.diffusion.record import DiffusionRecord
from tunebook.runs import arrays
from tunebook.runs.migrate import _rules

DENOISER = "model.diffusion_model."
WEIGHTS = "transformer/diffusion_pytorch_model.safetensors"


def renamed(tensors, table, prefix=""):
    for pattern, new in table.items():
        tensors = {re.sub(pattern, new, name): each for name, each in tensors.items()}
    return {prefix + name: each.clone() for name, each in tensors.items()}


def wan_vae(vae):
    """Its weights under the names of Wan's own code."""
    table = {r"^quant_conv": "conv1", r"^post_quant_conv": "conv2"}
    table |= {r"(resnets\.\d|blocks\.\d+)\.conv1": r"\1.residual.2", r"\.conv2": ".residual.6"}
    table |= {"norm1": "residual.0", "norm2": "residual.3", "conv_shortcut": "shortcut"}
    table |= {"conv_in": "conv1", "norm_out": "head.0", "conv_out": "head.2"}
    for place, block in enumerate(("resnets.0", "attentions.0", "resnets.1")):
        table[f"mid_block.{block}"] = f"middle.{place}"
    if vae.config.get("is_residual"):  # Wan 2.2's keeps each level's blocks together
        table[r"(down|up)_blocks\.(\d)\.resnets"] = r"\1samples.\2.\1samples"
        table[r"(down|up)_blocks\.(\d)\.\1sampler"] = r"\1samples.\2.\1samples.3"
        return renamed(vae.state_dict(), table)
    table["down_blocks"] = "downsamples"
    table[r"up_blocks\.(\d)\.upsamplers\.0"] = r"up_blocks.\1.resnets.3"
    table[r"up_blocks\.(\d)\.resnets\.(\d)"] = lambda m: f"upsamples.{4 * int(m[1]) + int(m[2])}"
    original = renamed(vae.state_dict(), table)
    assert convert_wan_vae_to_diffusers(dict(original)).keys() == vae.state_dict().keys()
    return original


def klein_transformer(transformer):
    """Its weights as ComfyUI saves them."""
    own = fused(
        transformer.state_dict(), ("attn.to_q.", "attn.to_k.", "attn.to_v."), "img_attn.qkv."
    )
    own = fused(own, ("attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj"), "txt_attn.qkv")
    last = own.pop("norm_out.linear.weight")
    own["final_layer.adaLN_modulation.1.weight"] = last.roll(len(last) // 2, 0)
    table = {"single_transformer_blocks": "single_blocks", "transformer_blocks": "double_blocks"}
    table |= {"attn.to_qkv_mlp_proj": "linear1", r"attn\.to_out\.0": "img_attn.proj"}
    table |= {"attn.to_out": "linear2", "attn.to_add_out": "txt_attn.proj"}
    for letter, word in (("q", "query"), ("k", "key")):
        table[rf"(single_blocks\.\d)\.attn\.norm_{letter}"] = rf"\1.norm.{word}_norm"
        table[f"attn.norm_{letter}"] = f"img_attn.norm.{word}_norm"
        table[f"attn.norm_added_{letter}"] = f"txt_attn.norm.{word}_norm"
    for ours, theirs in (("ff", "img_mlp"), ("ff_context", "txt_mlp")):
        table |= {f"{ours}.linear_in": f"{theirs}.0", f"{ours}.linear_out": f"{theirs}.2"}
    table |= {"x_embedder": "img_in", "context_embedder": "txt_in", r"\.linear\.": ".lin."}
    table |= {"time_guidance_embed.timestep_embedder": "time_in", "^proj_out": "final_layer.linear"}
    return renamed(own, table | {"linear_1": "in_layer", "linear_2": "out_layer"})


def ldm_vae(vae):
    table = {re.escape(ours): theirs for ours, theirs in VAE.items()}
    table |= {"^quant_conv": "encoder.quant_conv", "^post_quant_conv": "decoder.post_quant_conv"}
    return renamed(vae.state_dict(), table)


QWEN_VL = {"model.visual": "visual", "model.language_model": "model", "lm_head.*": ""}
# By family: what ComfyUI calls its text encoder, and how it names that encoder's weights.
ENCODERS = {
    "wan": ("umt5xxl", {}),
    "wan22-5b": ("umt5xxl", {}),
    "ltx-video": ("t5xxl", {}),
    "qwen-image": ("qwen25_7b", QWEN_VL),
    "flux2-klein": ("qwen3_4b", {"lm_head.*": ""}),
    "z-image": ("qwen3_4b", {"^": "model."}),
}


@pytest.mark.parametrize("family", ENCODERS)
def test_an_all_in_one_file_trains_as_the_folder_of_the_same_weights(
    tune, film, stand_in, tmp_path, family
):
    pipeline = stock.load(stand_in(family))
    if family in ("wan", "qwen-image"):  # diffusers' converter knows only the real one's blocks
        pipeline.vae = type(pipeline.vae)(base_dim=4)
    pipeline.text_encoder.load_state_dict(tuned(pipeline.text_encoder))
    pipeline.save_pretrained(folder := tmp_path / "folder")
    bare = shutil.copytree(folder, tmp_path / "bare", ignore=shutil.ignore_patterns("*.safet*"))
    denoiser = pipeline.transformer.state_dict()
    if family == "flux2-klein":
        denoiser = klein_transformer(pipeline.transformer)
    if family in ("flux2-klein", "z-image"):
        vae = ldm_vae(pipeline.vae)
        vae = renamed(vae, {r"^(en|de)coder\.(?=\w*quant)": ""} if family == "z-image" else {})
    else:
        vae = pipeline.vae.state_dict() if family == "ltx-video" else wan_vae(pipeline.vae)
    name, table = ENCODERS[family]
    text = renamed(pipeline.text_encoder.state_dict(), table)
    text.pop("", None)
    tensors = renamed(denoiser, {}, DENOISER) | renamed(vae, {}, "vae.")
    tensors |= renamed(text, {}, f"text_encoders.{name}.transformer.")
    tensors[f"text_encoders.{name}.logit_scale"] = torch.tensor(4.6)
    save_file(tensors, file := tmp_path / "all.safetensors")

    make = film if family.startswith(("wan", "ltx")) else tune
    run = tb.fit(make(family, model=file, pipeline=bare, steps=1))
    theirs = tb.fit(make(family, "folder run", model=folder, steps=1))
    assert np.array_equal(run.batch(1).losses, theirs.batch(1).losses)


def test_wans_unused_norm_is_skipped_in_a_folder_and_in_a_file(film, stand_in, tmp_path):
    model = shutil.copytree(stand_in("wan-i2v"), tmp_path / "published")
    weights = renamed(load_file(model / WEIGHTS), {})
    norms = {name: each for name, each in weights.items() if "norm_added_k" in name}
    save_file(weights | renamed(norms, {"added_k": "added_q"}), model / WEIGHTS)
    diffusers.WanTransformer3DModel.from_pretrained(model / "transformer")
    file = shutil.copy(model / WEIGHTS, tmp_path / "i2v.safetensors")
    expected = tb.fit(film("wan-i2v", steps=1)).batch(1).losses
    for name, given in {"a": {"model": model}, "b": {"model": file, "pipeline": model}}.items():
        assert np.array_equal(
            tb.fit(film("wan-i2v", name, steps=1, **given)).batch(1).losses, expected
        )


def wan(channels, width=5120):
    return {"patch_embedding.weight": (width, channels, 1, 2, 2), "head.modulation": (1, 2, width)}


SD2 = {f"{DENOISER}input_blocks.2.1.transformer_blocks.0.attn2.to_k.weight": (1, 1024)}
QWEN = {"transformer_blocks.0.img_mod.1.weight": (1, 1)}
FLUX_DEV = {"img_in.weight": (1, 64), "guidance_in.in_layer.bias": (1,)}
FLUX_DEV |= {"double_blocks.0.img_attn.norm.key_norm.weight": (1,)}


@pytest.mark.parametrize(
    ("shapes", "edits", "choices"),
    [
        (SD2, False, "SD 2"),
        ({"layers.0.adaLN_modulation.0.weight": (1, 1)}, False, "Z-Image-Turbo"),
        (wan(16), False, "experts"),
        (wan(36), False, "720P"),
        (wan(48, 3072), False, "5B"),
        ({"patchify_proj.weight": (1, 1)}, False, "LTX-Video"),
        (QWEN | {"__index_timestep_zero__": (0,)}, False, "Qwen-Image-Edit"),
        (QWEN, True, "Qwen-Image-Edit"),
        (FLUX_DEV, True, "Kontext"),
    ],
)
def test_a_file_that_could_be_two_models_needs_its_pipeline(
    tune, pairs, tmp_path, shapes, edits, choices
):
    file = tmp_path / "which.safetensors"
    save_file({name: torch.zeros(shape).half() for name, shape in shapes.items()}, file)
    with pytest.raises(tb.TunebookError, match=f"could be .*{choices}.* as `pipeline`"):
        tb.plan((pairs if edits else tune)("sdxl", model=file))


@pytest.mark.parametrize(
    ("key", "notes", "cause"),
    [
        ("edm_vpred.sigma_max", None, "is an EDM model"),
        ("edm_mean", None, "is an EDM model"),
        (f"{DENOISER}time_embed.cond_proj.weight", None, "is an LCM model"),
        ("other", {"modelspec.prediction_type": "flow"}, "says that it predicts 'flow'"),
    ],
)
def test_a_file_with_another_objective_is_refused(tune, stand_in, tmp_path, key, notes, cause):
    file = tmp_path / "other.safetensors"
    save_file({f"{DENOISER}out.2.bias": torch.ones(4), key: torch.ones(1)}, file, notes)
    with pytest.raises(tb.TunebookError, match=cause):
        tb.plan(tune("sdxl", model=file, pipeline=stand_in("sdxl")))


def test_a_file_is_refused_with_the_pipeline_of_a_sibling(tune, stand_in, tmp_path):
    file = shutil.copy(stand_in("flux-dev") / WEIGHTS, tmp_path / "dev.safetensors")
    with pytest.raises(tb.TunebookError, match=r"it also has .*guidance_embedder"):
        tb.fit(tune("flux-dev", model=file, pipeline=stand_in("flux-schnell")))
    with pytest.raises(tb.TunebookError, match="only one of the two experts"):
        tb.plan(tune("wan", model=file, pipeline=stand_in("wan22")))
    save_file({f"{DENOISER}__index_timestep_zero__": torch.zeros(0)}, file)
    with pytest.raises(tb.TunebookError, match="is Qwen-Image-Edit-2511"):
        tb.plan(tune("qwen-image", model=file, pipeline=stand_in("qwen-image")))


def test_v_prediction_is_refused_where_a_folder_says_otherwise(tune):
    with pytest.raises(tb.TunebookError, match="says that it predicts epsilon"):
        tb.plan(tune("sd15", v_prediction=True))


@pytest.fixture
def begun_in_format_8(monkeypatch, stopped_at):
    """Trains the first step of a config as a run that began in that format."""

    def train(config):
        record = partial(DiffusionRecord, rules=Rules(**_rules(8)))
        with monkeypatch.context() as patch:
            patch.setattr("tunebook.diffusion.job.DiffusionRecord", record)
            return stopped_at(config, 1)

    return train


def test_a_stored_run_resumes_on_a_file_that_now_needs_its_pipeline(
    tune, stand_in, tmp_path, monkeypatch, begun_in_format_8
):
    """It took the file for Z-Image Turbo, and left the file's own text encoder unread."""
    repository = tmp_path / "hub/models--Tongyi-MAI--Z-Image-Turbo"
    shutil.copytree(stand_in("z-image"), repository / "snapshots" / ("0" * 40))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("0" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    encoder = tuned(stock.load(stand_in("z-image")).text_encoder)
    tensors = renamed(load_file(stand_in("z-image") / WEIGHTS), {}, DENOISER)
    tensors |= renamed(encoder, {}, "text_encoders.qwen3_4b.transformer.model.")
    save_file(tensors, file := tmp_path / "z.safetensors")
    run = tb.resume(begun_in_format_8(tune("z-image", model=file, steps=2)))
    straight = tb.fit(tune("z-image", "folder run", steps=2))
    assert np.array_equal(run.metrics()["loss"], straight.metrics()["loss"])
    with pytest.raises(tb.TunebookError, match="as `pipeline`"):
        tb.fit(tune("z-image", "new", model=file))


def test_only_a_stored_run_of_qwen_image_edit_keeps_diffusers_positions(
    pairs, stand_in, cache, begun_in_format_8
):
    def gap(run, marks_pictures):
        """How far the nearest cached encoding is from the reference's, for the first example."""
        batch, pipeline = run.batch(1), stock.load(stand_in("qwen-image-edit"), marks_pictures)
        seen = pipeline.image_processor.resize(Image.fromarray(batch.controls[0]), 384, 384)
        with torch.no_grad():
            theirs = pipeline.encode_prompt(batch.captions[0], image=seen)[0][0].numpy()
        ours = (arrays.read(entry)["text"] for entry in cache.glob("texts/*"))
        return min(np.abs(each - theirs).max() for each in ours if each.shape == theirs.shape)

    square = {"resolution": (32, 32), "steps": 2}
    with pytest.warns(UserWarning, match="as a line of text"):
        stored = tb.resume(begun_in_format_8(pairs("qwen-image-edit", "stored", **square)))
    assert gap(stored, marks_pictures=False) < 1e-5 < gap(stored, marks_pictures=True)
    assert gap(tb.fit(pairs("qwen-image-edit", **square)), marks_pictures=True) < 1e-5


def test_a_stored_run_still_knows_a_start_whose_t5_was_the_third_encoder(
    tune, tmp_path, monkeypatch, begun_in_format_8
):
    start = write(tmp_path / "a.safetensors", ["lora_unet_double_blocks_0_img_attn_proj", KOHYA])
    config = tune("flux-schnell", start_from=start, rank=None, steps=2)
    with monkeypatch.context() as patch:
        patch.setattr("tunebook.adapters.foreign._T5_PARTS", {"flux": "text_encoder_3"})
        with pytest.warns(UserWarning, match="text-encoder layers"):
            begun_in_format_8(config)
    assert tb.fit(config).status.step == 2
