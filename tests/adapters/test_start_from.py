"""Going on from an adapter that we or another tool wrote."""

import numpy as np
import pytest
import torch
from diffusers import FluxPipeline, StableDiffusionXLPipeline
from diffusers.utils import convert_unet_state_dict_to_peft as rename
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from safetensors.torch import save_file

import tunebook as tb
from tests import stock
from tests.helpers import assert_same_bits, update
from tunebook.runs.adapter_files import read_any

MIXED = {"r": 2, "lora_alpha": 6, "rank_pattern": {"to_v": 4}, "alpha_pattern": {"to_q": 1}}


def lora(stem, rows, columns, rank=2, alpha=3.0, dtype=torch.float32, kernel=()):
    generator = torch.Generator().manual_seed(len(stem))
    down = torch.randn(rank, columns, *kernel, generator=generator) / 4
    up = torch.randn(rows, rank, *[1] * len(kernel), generator=generator) / 4
    tensors = {"lora_down.weight": down, "lora_up.weight": up, "alpha": torch.tensor(alpha)}
    return {f"{stem}.{name}": tensor.to(dtype) for name, tensor in tensors.items()}


def assert_begins_as(run, pipeline):
    expected = stock.losses(pipeline, run, 1)
    assert run.batch(1).losses == pytest.approx(expected, rel=1e-5)
    assert stock.losses(stock.load(run.config.model), run, 1) != pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("options", [MIXED, {"r": 4, "lora_alpha": 3, "use_rslora": True}], ids=str)
def test_what_peft_and_diffusers_saved_begins_at_their_scale(tune, stand_in, tmp_path, options):
    pipeline = stock.load(stand_in("flux-schnell"))
    config = LoraConfig(
        target_modules=["to_q", "to_v", "proj_mlp"], init_lora_weights=False, **options
    )
    model = get_peft_model(pipeline.transformer, config)
    model.save_pretrained(tmp_path / "peft")
    weights = get_peft_model_state_dict(pipeline.transformer)
    pipeline.save_lora_weights(
        tmp_path / "diffusers", weights, transformer_lora_adapter_metadata=config.to_dict()
    )
    for name in ("peft", "diffusers"):
        run = tb.fit(
            tune("flux-schnell", f"from {name}", start_from=tmp_path / name, steps=1, rank=None)
        )
        assert_begins_as(run, pipeline)
        assert run.adapter().weights.keys() == weights.keys()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_fused_kohya_file_in_half_precision_begins_as_diffusers_reads_it(tune, tmp_path, dtype):
    tensors = lora("lora_unet_double_blocks_1_img_attn_qkv", 192, 64, alpha=4, dtype=dtype)
    tensors |= lora("lora_unet_double_blocks_0_txt_mlp_0", 256, 64, rank=4, alpha=1, dtype=dtype)
    save_file(tensors, file := tmp_path / "kohya.safetensors")
    run = tb.fit(tune("flux-schnell", start_from=file, steps=1, rank=None))
    pipeline = stock.load(run.config.model)
    pipeline.load_lora_weights(file)
    assert_begins_as(run, pipeline)


def test_fluxs_outer_layers_are_read_as_diffusers_reads_them(tmp_path):
    names = ["img_in", "txt_in", "final_layer_linear", "final_layer_adaLN_modulation_1"]
    names += [
        f"{what}_in_{end}_layer" for what in ("time", "vector", "guidance") for end in ("in", "out")
    ]
    tensors = {k: v for n in names for k, v in lora(f"lora_unet_{n}", 8, 4, alpha=2.0).items()}
    save_file(tensors, file := tmp_path / "kohya.safetensors")
    theirs, ours = FluxPipeline.lora_state_dict(file), read_any(file).weights
    assert ours.keys() == theirs.keys()
    assert all(np.array_equal(weight, theirs[key]) for key, weight in ours.items())


def test_sdxl_names_from_the_original_unet_are_read_as_diffusers_reads_them(tmp_path):
    names = ["input_blocks_4_1_transformer_blocks_1_attn2_to_out_0", "middle_block_1_proj_in"]
    names += ["output_blocks_5_1_transformer_blocks_0_ff_net_0_proj", "input_blocks_3_0_op"]
    names += [
        "output_blocks_2_2_conv",
        "middle_block_2_out_layers_3",
        "input_blocks_7_0_in_layers_2",
    ]
    names += ["output_blocks_0_0_skip_connection", "input_blocks_1_0_emb_layers_1"]
    tensors = {k: v for name in names for k, v in lora(f"lora_unet_{name}", 4, 4).items()}
    save_file(tensors, file := tmp_path / "kohya.safetensors")
    unet = type("Config", (), {"layers_per_block": 2})
    theirs, _ = StableDiffusionXLPipeline.lora_state_dict(file, unet_config=unet)
    theirs, ours = rename(theirs), read_any(file).weights
    assert {f"unet.{key}" for key in ours} == theirs.keys()
    assert all(np.array_equal(weight, theirs[f"unet.{key}"]) for key, weight in ours.items())


@pytest.mark.filterwarnings("ignore:rank = 2 applies only to the layers that targets adds")
def test_targets_add_layers_and_the_file_is_not_needed_for_a_resume(tune, stopped_at, tmp_path):
    first = tb.fit(tune("sd15", "first", targets=["to_q"], rank=3, alpha=7, steps=2))
    file = first.export(tmp_path / "first.safetensors", "kohya")
    options = {"start_from": file, "targets": ["to_q", "to_k"], "learning_rate": 1e-6}
    straight = tb.fit(tune("sd15", "straight", **options))
    before, after = first.adapter(), straight.adapter()
    for layer in after.alphas:
        assert (after.rank(layer), after.alphas[layer]) == ((3, 7) if "to_q" in layer else (2, 2))
        start = update(before, layer) if "to_q" in layer else 0
        assert np.allclose(update(after, layer), start, atol=1e-5)

    run = stopped_at(tune("sd15", **options), 2)
    with pytest.raises(tb.TunebookError, match="is not the adapter that the run began with"):
        tb.fit(tune("sd15", **options | {"start_from": straight.folder}))
    for other in (tmp_path / "typo.safetensors", straight.export(file, "kohya")):
        with pytest.raises(tb.TunebookError, match="is not the adapter that the run began with"):
            tb.fit(tune("sd15", **options | {"start_from": other}))
    assert_same_bits(tb.resume(run, out=tmp_path / "replaced"), straight)
    file.unlink()
    assert_same_bits(tb.fit(tune("sd15", **options)), straight)


def test_text_encoder_layers_that_the_model_lacks_are_left_out_with_a_warning(tune, tmp_path):
    tensors = lora("lora_unet_mid_block_attentions_0_proj_in", 32, 32)  # here, a 1×1 convolution
    tensors |= lora("lora_te_text_model_encoder_layers_9_self_attn_q_proj", 32, 32)
    save_file(tensors, file := tmp_path / "both.safetensors")
    with pytest.warns(tb.TunebookWarning, match="1 of its text-encoder layers.*neither used nor"):
        run = tb.fit(tune("sd15", start_from=file, steps=1))
    assert list(run.adapter().alphas) == ["mid_block.attentions.0.proj_in"]


STEM = "lora_unet_mid_block_attentions_0_proj_in"


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        (lora(STEM, 32, 32) | {f"{STEM}.dora_scale": torch.ones(1)}, r"dora_scale is \(1,\)"),
        ({f"{STEM}.lokr_w1": torch.ones(1)}, "do not fit"),
        ({f"{STEM}.hada_w1_a": torch.ones(1)}, "lacks one of its weights"),
        (lora(STEM, 32, 32) | {f"{STEM}.diff_b": torch.ones(1)}, "diff_b is not a LoRA weight"),
        ({f"{STEM}.lora_up.weight": torch.ones(32, 2)}, "lacks one of its two weights"),
        (lora(STEM, 32, 32, alpha=float("nan")), "is not finite"),
        (lora(STEM, 32, 64), r"is for another model; .* is \(2, 64\)"),
        (
            lora("lora_unet_double_blocks_0_img_attn_proj", 32, 32),
            "has no layer transformer_blocks",
        ),
        (dict(list(lora("base_model.model.conv_in", 32, 4).items())[:2]), "scale is unknown"),
        ({}, "holds no weights"),
    ],
)
def test_an_adapter_that_cannot_be_used_is_refused_by_name(tune, cache, tmp_path, tensors, cause):
    save_file(tensors, file := tmp_path / "theirs.safetensors")
    with pytest.raises(tb.TunebookError, match=rf"theirs\.safetensors: .*{cause}"):
        tb.fit(tune("sd15", start_from=file))
    assert not any(cache.iterdir()), "it was refused before anything was encoded"


@pytest.mark.parametrize(
    ("name", "cause"),
    [("a.bin", "is pickled"), ("a.safetensors", "not a whole safetensors"), ("", "holds 0 safet")],
)
def test_a_file_that_is_not_an_adapter_is_named(tmp_path, name, cause):
    if name:
        (tmp_path / name).write_bytes(b"not an adapter")
    with pytest.raises(tb.TunebookError, match=cause):
        read_any(tmp_path / name)


def test_a_new_rank_is_refused_though_the_start_would_overrule_it(configure, straight):
    keys = {"start_from": straight.folder, "rank": None, "steps": 1}
    tb.fit(configure(**keys))
    assert tb.fit(configure(**keys | {"rank": 2})).status.step == 1
    with pytest.raises(tb.TunebookError, match="rank was 2 and is now 16"):
        tb.fit(configure(**keys | {"rank": 16}))
