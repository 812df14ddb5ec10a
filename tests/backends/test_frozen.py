"""The frozen model: how it loads, quantised or not, and that a resume on it is exact."""

import shutil

import numpy as np
import pytest
import torch
from bitsandbytes import functional
from safetensors.torch import load_file, save_file

import tunebook as tb
from tests import stock
from tests.helpers import ON_MLX, assert_same_bits, edit_json
from tunebook.backends.torch import frozen
from tunebook.diffusion import parts

WEIGHTS = "diffusion_pytorch_model.safetensors"
BACKENDS = ["torch", pytest.param("mlx", marks=ON_MLX)]


@pytest.mark.parametrize("bits", [None, 4, 8])
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_resume_is_exact(tune, stopped_at, backend, bits):
    options = {"backend": backend, "quantize": bits, "steps": 7, "preview_every": 7}
    options |= {"flip": True, "crops": 2, "caption_dropout": 0.3, "evaluate_every": 7}
    straight = tb.fit(tune("flux-schnell", "straight", **options))
    stopped_at(tune("flux-schnell", **options), 1)
    assert_same_bits(tb.resume(stopped_at(tune("flux-schnell", **options), 5)), straight)


@pytest.mark.parametrize("family", ["sd15", "sdxl", "flux2-klein"])
def test_other_families_resume_exactly_when_quantised(tune, stopped_at, family):
    straight = tb.fit(tune(family, "straight", quantize=4, precision="bfloat16", steps=3))
    stopped = stopped_at(tune(family, quantize=4, precision="bfloat16", steps=3), 1)
    assert_same_bits(tb.resume(stopped), straight)


@pytest.mark.parametrize("backend", BACKENDS)
def test_fewer_bits_stray_further_from_the_full_model(tune, backend):
    runs = (
        tune("flux-schnell", str(b), backend=backend, quantize=b, steps=2) for b in (None, 8, 4)
    )
    full, eight, four = (tb.fit(config).metrics() for config in runs)
    for column in ("example_loss", "grad_norm"):
        near, far = (np.abs(run[column] / full[column] - 1).max() for run in (eight, four))
        assert 0 < near < far / 3
        assert far < 0.1


@pytest.mark.parametrize("bits", [4, 8])
def test_a_quantised_layer_is_its_unpacked_weight_and_keeps_only_the_packed_one(bits):
    torch.manual_seed(0)
    plain, x = torch.nn.Linear(128, 96).requires_grad_(False), torch.randn(5, 128).requires_grad_()
    layer = frozen.FrozenLinear(plain.weight.data, plain.bias, bits)
    assert layer.stored().nbytes + layer.weight.nbytes == 128 * 96 * bits / 8
    if bits == 4:
        rounded = functional.dequantize_nf4(*functional.quantize_nf4(plain.weight, blocksize=64))
    else:
        rounded = functional.dequantize_blockwise(
            *functional.quantize_blockwise(plain.weight, blocksize=64)
        )
    plain.weight.data = rounded
    with torch.autograd.graph.saved_tensors_hooks(lambda _: pytest.fail("kept"), lambda _: None):
        ours = layer(x)
    assert torch.equal(ours, plain(x))
    slopes = (torch.autograd.grad(y.square().sum(), x)[0] for y in (ours, plain(x)))
    assert torch.allclose(*slopes, atol=1e-6)


@pytest.mark.parametrize("shape", [(96, 96), (33, 32), (40, 128)])
def test_four_bits_round_a_layer_of_any_width_alike(shape):
    chance = torch.Generator().manual_seed(0)
    weight = torch.randn(shape, generator=chance) * torch.rand(shape[0], 1, generator=chance)
    assert (frozen.FrozenLinear(weight, None, 4).unpack() - weight).norm() < 0.12 * weight.norm()


def test_each_weight_is_quantised_before_the_next_is_read(stand_in, monkeypatch):
    skeleton, full_size = parts.skeleton(stand_in("flux-dev"), "transformer"), []
    quantize = functional.quantize_4bit

    def spy(*arguments, **options):
        weights = (w for name, w in skeleton.named_parameters() if "blocks" in name and w.ndim == 2)
        full_size.append(sum(not w.is_meta and w.is_floating_point() for w in weights))
        return quantize(*arguments, **options)

    monkeypatch.setattr(functional, "quantize_4bit", spy)
    files = [stand_in("flux-dev") / "transformer" / WEIGHTS]
    frozen.load(skeleton, files, torch.device("cpu"), torch.float32, 4)
    assert full_size == [0] * (2 * 14 + 2 * 6)


@pytest.mark.parametrize("backend", BACKENDS)
def test_shards_and_half_precision_variants_load_as_diffusers_loads_them(
    tune, stand_in, tmp_path, backend
):
    pipeline = stock.load(stand_in("flux-schnell")).to(torch.bfloat16)
    pipeline.save_pretrained(tmp_path / "sharded", variant="bf16", max_shard_size="200KB")
    assert len(list(tmp_path.glob("sharded/transformer/*.bf16-*-of-*.safetensors"))) > 2
    run = tb.fit(tune("flux-schnell", model=tmp_path / "sharded", backend=backend, steps=1))
    assert run.batch(1).losses == pytest.approx(
        stock.losses(pipeline.to(torch.float32), run, 1), rel=1e-4
    )


def cut(path):
    path.write_bytes(path.read_bytes()[:-9])


def drop_one(path):
    save_file(dict(sorted(load_file(path).items())[1:]), path, {"format": "pt"})


@pytest.mark.parametrize(
    ("file", "damage", "cause"),
    [
        (f"unet/{WEIGHTS}", cut, f"unet/{WEIGHTS}: .* is cut short"),
        (f"unet/{WEIGHTS}", drop_one, "unet: .* conv_in.bias is missing"),
        (f"unet/{WEIGHTS}", lambda p: p.rename(p.with_suffix(".bin")), "unet: .*never opened"),
        (f"vae/{WEIGHTS}", drop_one, "vae: its weights are not whole"),
        ("text_encoder/model.safetensors", cut, "text_encoder: its weights are not whole"),
        ("text_encoder/model.safetensors", drop_one, "text_encoder: .* is missing"),
        ("tokenizer/tokenizer.json", cut, "tokenizer: cannot be read"),
        ("tokenizer/tokenizer.json", lambda p: p.unlink(), "tokenizer: .*no vocabulary"),
        ("unet/config.json", cut, "unet/config.json: is missing or cannot be read"),
        ("unet/config.json", lambda p: edit_json(p, in_channels=9), "inpainting"),
        ("unet/config.json", lambda p: edit_json(p, quantization_config={"a": 1}), "already quant"),
    ],
)
def test_a_model_that_is_not_whole_is_named(tune, stand_in, tmp_path, file, damage, cause):
    model = shutil.copytree(stand_in("sd15"), tmp_path / "broken")
    damage(model / file)
    with pytest.raises(tb.TunebookError, match=cause):
        tb.fit(tune("sd15", model=model))


def test_a_run_keeps_its_variant_and_ignores_a_macs_litter(tune, stand_in, stopped_at, tmp_path):
    model = shutil.copytree(stand_in("sd15"), tmp_path / "model")
    half = {name: weight.half() for name, weight in load_file(model / "unet" / WEIGHTS).items()}
    save_file(half, fp16 := model / "unet/diffusion_pytorch_model.fp16.safetensors")
    (model / "unet" / WEIGHTS).unlink()
    straight = tb.fit(tune("sd15", "straight", model=model))
    run = stopped_at(tune("sd15", model=model), 2)
    shutil.copy(stand_in("sd15") / "unet" / WEIGHTS, model / "unet")
    for litter in ("tokenizer/.DS_Store", f"unet/._{fp16.name}", "vae/._config.json"):
        (model / litter).write_bytes(b"litter")
    (model / "tokenizer/special_tokens_map.json").write_text("{}")  # as a fuller download has
    assert_same_bits(tb.resume(run), straight)
    fp16.unlink()
    with pytest.raises(tb.TunebookError, match="needs the fp16 weights that the run began with"):
        tb.resume(run, steps=5)
