"""The real models' denoisers, built from their published configs with no weights."""

import json
import math
import shutil

import pytest
import torch

import tunebook as tb
from tests.helpers import edit_json
from tests.video import BUNNY
from tunebook.adapters import names
from tunebook.adapters.foreign import recognise
from tunebook.backends.torch.lora import layers
from tunebook.diffusion import memory, models, parts
from tunebook.diffusion.families import flux2_mlx, flux_mlx
from tunebook.training.lora import match_targets

FLUX = {
    **{"in_channels": 64, "num_layers": 19, "num_single_layers": 38, "attention_head_dim": 128},
    **{"num_attention_heads": 24, "joint_attention_dim": 4096, "pooled_projection_dim": 768},
}
KLEIN = {
    **{"in_channels": 128, "num_layers": 5, "num_single_layers": 20, "attention_head_dim": 128},
    **{"num_attention_heads": 24, "joint_attention_dim": 7680, "guidance_embeds": False},
}
KLEIN_9B = {
    **KLEIN,
    **{"num_layers": 8, "num_single_layers": 24},
    **{"num_attention_heads": 32, "joint_attention_dim": 12288},
}
SDXL = {
    "block_out_channels": [320, 640, 1280],
    "down_block_types": ["DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"],
    "up_block_types": ["CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"],
    **{"attention_head_dim": [5, 10, 20], "transformer_layers_per_block": [1, 2, 10]},
    **{"cross_attention_dim": 2048, "use_linear_projection": True, "sample_size": 128},
    **{"addition_embed_type": "text_time", "addition_time_embed_dim": 256},
    "projection_class_embeddings_input_dim": 2816,
}
# Stand-in, denoiser config, latent channels; then weights, and layers with a default target.
# FLUX.1's counts are half the bytes that its published bfloat16 shards hold.
PUBLISHED = {
    "dev": ("flux-dev", FLUX | {"guidance_embeds": True}, 16, 23_802_816_640 // 2, 19 * 8 + 38 * 3),
    "schnell": ("flux-schnell", FLUX, 16, 23_782_357_120 // 2, 19 * 8 + 38 * 3),
    "klein-4B": ("flux2-klein", KLEIN, 32, pytest.approx(3.88e9, rel=2e-3), 5 * 8 + 20 * 2),
    "klein-9B": ("flux2-klein", KLEIN_9B, 32, pytest.approx(9.08e9, rel=2e-3), 8 * 8 + 24 * 2),
    "z-image": ("z-image", {}, 16, pytest.approx(6.155e9, rel=2e-3), 34 * 4),
    "qwen-image": ("qwen-image", {}, 16, pytest.approx(20.43e9, rel=2e-3), 60 * 8),
    "sd15": ("sd15", {"cross_attention_dim": 768, "sample_size": 64}, 4, 859_520_964, 16 * 8),
    "sdxl": ("sdxl", SDXL, 4, 2_567_463_684, 70 * 8),
}


@pytest.fixture
def no_advice(monkeypatch):
    """Looking for settings that would fit this machine takes several times as long as the plan."""
    monkeypatch.setattr("tunebook.diffusion.budget.Adviser.what_would_fit", lambda *_: "")


@pytest.fixture
def published(stand_in, tmp_path):
    def make(name):
        small, config, channels, *_ = PUBLISHED[name]
        skip = shutil.ignore_patterns("*.safetensors")
        folder = shutil.copytree(stand_in(small), tmp_path / name, ignore=skip)
        part = "unet" if "sd" in small else "transformer"
        (folder / part / "config.json").write_text(json.dumps(config))
        vae = {"block_out_channels": [128, 256, 512, 512], "layers_per_block": 2}
        vae |= {"down_block_types": ["DownEncoderBlock2D"] * 4, "latent_channels": channels}
        vae |= {"up_block_types": ["UpDecoderBlock2D"] * 4, "sample_size": 1024}
        (folder / "vae/config.json").write_text(json.dumps({} if "qwen" in small else vae))
        edit_json(folder / "model_index.json", _tunebook={})
        return folder

    return make


@pytest.mark.parametrize("name", PUBLISHED)
def test_every_default_target_exists_and_every_layer_keeps_its_name_through_kohya(published, name):
    *_, weights, targeted = PUBLISHED[name]
    family = models.load_family(models.locate(str(published(name)), None, weights=False))
    skeleton = family.skeleton()
    assert all(weight.is_meta for weight in skeleton.parameters())
    assert sum(weight.numel() for weight in skeleton.parameters()) == weights
    assert family.defaults["resolution"] == (512 if name == "sd15" else 1024)
    shapes = layers(skeleton)
    assert len(match_targets(shapes, family.defaults["targets"])) == targeted

    kind = names.FAMILIES[family.name].naming
    groups = dict(names.original(layer, kind) for layer in shapes if layer != "conv_in")
    stems = {f"lora_unet_{theirs.replace('.', '_')}": held for theirs, held in groups.items()}
    sizes = {k: (sum(shapes[x][0] for x in held), shapes[held[0]][1]) for k, held in stems.items()}
    reading = recognise(sizes, "")
    assert (reading.layers, reading.family) == (stems, None if kind == "unet" else kind)


@pytest.mark.parametrize("name", ["dev", "schnell", "klein-4B", "klein-9B"])
def test_mlx_reads_every_weight_of_flux_at_its_shape(published, name):
    theirs = parts.skeleton(published(name), "transformer")
    ours = (flux2_mlx if "klein" in name else flux_mlx).shapes(theirs.config)
    assert ours == {key: tuple(weight.shape) for key, weight in theirs.state_dict().items()}
    assert sum(map(math.prod, ours.values())) == PUBLISHED[name][3]


@pytest.mark.slow
@pytest.mark.parametrize("allowed", [False, True])
@pytest.mark.parametrize(("name", "card"), [("dev", 12 * 10**9), ("qwen-image", 24 * 10**9)])
def test_by_calculation_flux_fits_12_gb_and_qwen_image_24(
    published, photos, tmp_path, monkeypatch, name, card, allowed
):
    """It prints the figures that benchmarks/README.md has."""
    monkeypatch.setattr(memory, "choose_device", lambda _: torch.device("cuda"))
    monkeypatch.setattr(memory, "precision", lambda _: "bfloat16")
    monkeypatch.setattr(memory, "available", lambda _: ("the card", card))
    monkeypatch.setattr(memory, "main_memory", lambda: 64 * 10**9)
    for module in ("memory", "budget"):
        monkeypatch.setattr(f"tunebook.diffusion.{module}.has_own_memory", lambda _: True)
    values = {"model": published(name), "data": photos, "out": tmp_path / "run", "device": "cpu"}
    plan = tb.plan(tb.Config(**values, memory_budget=card, allow_quantize=allowed))
    print(plan.chosen, plan.needs)
    assert (plan.warnings, "quantize" in plan.chosen) == ([], allowed)
    assert 0.5 * card < max(plan.memory.values()) < 0.9 * card


WAN_SMALL = {"num_attention_heads": 12, "ffn_dim": 8960, "num_layers": 30}


@pytest.mark.parametrize(
    ("name", "config", "weights", "blocks", "latent"),
    [
        ("ltx-video", {}, 1.92e9, 28, (128, 7, 12, 21)),
        ("wan", WAN_SMALL, 1.42e9, 30, (16, 13, 60, 104)),
        ("wan", {}, 14.29e9, 40, (16, 13, 60, 104)),
        ("wan22", {}, 2 * 14.29e9, 40, (16, 13, 60, 104)),
    ],
)
@pytest.mark.usefixtures("no_advice")
def test_the_real_video_models_fit_the_code(
    stand_in, tmp_path, name, config, weights, blocks, latent
):
    """diffusers' defaults are the published LTX-Video and Wan 14B."""
    skip = shutil.ignore_patterns("*.safetensors")
    folder = shutil.copytree(stand_in(name), tmp_path / name, ignore=skip)
    for part in (experts := list(folder.glob("transformer*"))):
        (part / "config.json").write_text(json.dumps(config))
    (folder / "vae/config.json").write_text("{}")
    family = models.load_family(models.locate(str(folder), None, weights=False))
    skeleton = family.skeleton()
    assert sum(weight.numel() for weight in skeleton.parameters()) == pytest.approx(
        weights, rel=3e-3
    )
    assert len(match_targets(layers(skeleton), family.defaults["targets"])) == 8 * blocks * len(
        experts
    )
    data = {"data": BUNNY.parent, "examples": {BUNNY.name: "a rabbit"}, "out": tmp_path / "run"}
    plan = tb.plan(
        tb.Config(
            model=folder, **data, device="cpu", precision="float32", gradient_checkpointing=True
        )
    )
    (view, *_) = plan.planned[BUNNY.name].views
    assert family.latents.shape(view.size, view.window) == latent
    need = plan.needs["training"]
    tokens = math.prod(latent[1:]) // family.patch**2
    block_inputs = blocks * tokens * skeleton.proj_out.in_features * 4
    assert need.weights == pytest.approx(4 * weights, rel=0.05)
    assert block_inputs < need.working < 5 * block_inputs


@pytest.mark.slow
@pytest.mark.usefixtures("no_advice")
def test_a_plan_counts_the_real_flux_with_no_weights_on_disk(published, photos, tmp_path):
    model, bytes_in_bf16 = published("dev"), 23_802_816_640

    def training(**changes):
        values = {"model": model, "data": photos, "out": tmp_path / "run", "device": "cpu"}
        return tb.plan(tb.Config(**values, precision="bfloat16", **changes))

    whole, four = training().needs["training"], training(quantize=4).needs["training"]
    assert whole.weights == pytest.approx(bytes_in_bf16, rel=0.02)
    assert four.weights == pytest.approx(bytes_in_bf16 * 4.5 / 16, rel=0.08)
    block_inputs = 57 * (512 + 72 * 56) * 3072 * 2
    assert block_inputs < whole.working / 1.5 < 2 * block_inputs  # less a CPU allocator's gaps
    plan = training(gradient_checkpointing=False, batch_size=512)
    assert plan.needs["training"].working > 512 * 10 * block_inputs
    assert "training needs about" in plan.warnings[0]
    sharded = training(workers=8, shard=True).needs["training"]
    assert bytes_in_bf16 / 8 < sharded.weights < bytes_in_bf16 / 4
