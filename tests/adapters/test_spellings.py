"""Stock diffusers is the judge: an adapter on every layer, in each spelling that it reads, must
change a model the same way before and after each of our exports."""

import json
import re
import warnings

import diffusers
import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import tunebook as tb
from tests import stock
from tunebook.cli import main

AB, DOWN_UP = ("lora_A.weight", "lora_B.weight"), ("lora_down.weight", "lora_up.weight")
W = 64  # the stand-ins' width


def tensors_of(shapes, prefix="", ends=AB, flat=False, alpha=None, dtype=torch.float32):
    """Rank 4 on each name, whose shape is that of the layer's weight."""
    generator, found = torch.Generator().manual_seed(0), {}
    for name, (rows, *columns) in shapes.items():
        stem = prefix + (name.replace(".", "_") if flat else name)
        for end, shape in zip(
            ends, [(4, *columns), (rows, 4, *[1] * len(columns[1:]))], strict=True
        ):
            found[f"{stem}.{end}"] = (torch.randn(shape, generator=generator) / 4).to(dtype)
        found |= {f"{stem}.alpha": torch.tensor(alpha)} if alpha else {}
    return found


def layers_of(model, pattern=""):
    kinds = torch.nn.Linear | torch.nn.Conv2d
    found = {n: m.weight.shape for n, m in model.named_modules() if isinstance(m, kinds)}
    return {name: shape for name, shape in found.items() if re.search(pattern, name)}


def in_blocks(stack, layers):
    return {
        f"{stack}.{number}.{name}": shape for number in (0, 1) for name, shape in layers.items()
    }


def streams(layers):
    both = {f"{side}_{name}": shape for side in ("img", "txt") for name, shape in layers.items()}
    return in_blocks("double_blocks", both)


ATTENTION = {"attn.qkv": (3 * W, W), "attn.proj": (W, W)}
# diffusers splits a single block's linear1 only at the real width, which another test has.
FLUX = streams(ATTENTION | {"mlp.0": (4 * W, W), "mlp.2": (W, 4 * W), "mod.lin": (6 * W, W)})
FLUX |= in_blocks("single_blocks", {"linear2": (W, 5 * W), "modulation.lin": (3 * W, W)})
KLEIN = streams(ATTENTION | {"mlp.0": (6 * W, W), "mlp.2": (W, 3 * W)})
KLEIN |= in_blocks("single_blocks", {"linear1": (9 * W, W), "linear2": (W, 4 * W)})
KLEIN |= {"img_in": (W, 16), "txt_in": (W, 24), "final_layer.linear": (16, W)}
KLEIN |= {"time_in.in_layer": (W, 256), "time_in.out_layer": (W, W)}
MODULATION = {f"double_stream_modulation_{side}.lin": (6 * W, W) for side in ("img", "txt")}
MODULATION |= {"single_stream_modulation.lin": (3 * W, W)}
LAST_NORM = {"final_layer.adaLN_modulation.1": (2 * W, W)}
WAN = {f"{kind}_attn.{end}": (W, W) for kind in ("self", "cross") for end in "qkvo"}
WAN = in_blocks("blocks", WAN | {"ffn.0": (W, W), "ffn.2": (W, W)})
WAN_OUTER = {"text_embedding.0": (W, 32), "text_embedding.2": (W, W), "head.head": (W, W)}
WAN_OUTER |= {"time_embedding.0": (W, 256), "time_embedding.2": (W, W)}
WAN_OUTER |= {"time_projection.1": (6 * W, W)}
KOHYA = {"prefix": "lora_unet_", "ends": DOWN_UP, "flat": True, "alpha": 2.0}
COMFY = {"prefix": "diffusion_model."}


def own(pipeline, pattern="", **how):
    prefix = "unet." if "unet" in pipeline.components else "transformer."
    return tensors_of(layers_of(stock.denoiser(pipeline), pattern), **{"prefix": prefix} | how)


def clip(pipeline, prefix, **how):
    layers = layers_of(pipeline.text_encoder, "encoder.layers").items()
    named = {f"text_model.{name.removeprefix('text_model.')}": shape for name, shape in layers}
    return tensors_of(named, **KOHYA | {"prefix": prefix} | how)


def some_of_clip(pipeline, ends):
    layers = clip(pipeline, "text_encoder.", ends=AB, flat=False, alpha=0)
    return own(pipeline) | {key: each for key, each in layers.items() if re.search(ends, key)}


def counted_through(pipeline):
    """The stand-in's UNet as the original code numbers it: one block and a sampler to a level."""
    pattern = re.compile("|".join(map(re.escape, stock.UNET)))
    layers = layers_of(pipeline.unet).items()
    return tensors_of({pattern.sub(lambda m: stock.UNET[m[0]], k): v for k, v in layers}, **KOHYA)


def early_diffusers(pipeline):
    tensors = own(pipeline, r"attn\d\.to_", ends=("lora.down.weight", "lora.up.weight"))
    return {re.sub(r"(to_\w+)(\.0)?\.lora", r"processor.\1_lora", k): v for k, v in tensors.items()}


def xlabs(_):
    double = {f"qkv_lora{n}": (3 * W, W) for n in (1, 2)} | {
        f"proj_lora{n}": (W, W) for n in (1, 2)
    }
    single = {"qkv_lora": (3 * W, W), "proj_lora": (W, 5 * W)}
    shapes = {}
    for stack, layers in (("double_blocks", double), ("single_blocks", single)):
        shapes |= in_blocks(stack, {f"processor.{name}": shape for name, shape in layers.items()})
    return tensors_of(shapes, ends=("down.weight", "up.weight"))


def extracted(shapes, norm):
    """As ComfyUI extracts an adapter from a tuned model: with changes to biases and to norms."""
    tensors = tensors_of(shapes, **COMFY, ends=DOWN_UP)
    biases = {f"diffusion_model.{k}.diff_b": torch.linspace(-1, 1, v[0]) for k, v in shapes.items()}
    return tensors | biases | {f"diffusion_model.{norm}.diff": torch.ones(W)}


def whole_head(_):
    tensors = extracted(WAN, "blocks.0.norm3")
    head = {"diff": torch.randn(W, W), "diff_b": torch.randn(W)}
    tensors["diffusion_model.blocks.0.diff_m"] = torch.ones(1, 6, W)
    return tensors | {f"diffusion_model.head.head.{end}": each for end, each in head.items()}


SPELLINGS = {
    "sd15 diffusers": own,
    "sd15 early diffusers": early_diffusers,
    "sd15 kohya": lambda p: own(p, **KOHYA) | clip(p, "lora_te_"),
    "sd15 with CLIP's q and v": lambda p: some_of_clip(p, "[qv]_proj"),
    "sd15 with all of CLIP but out_proj": lambda p: some_of_clip(p, "[qkv]_proj|fc"),
    "sd15 FP8": lambda p: own(p, dtype=torch.float8_e4m3fn),
    "sdxl diffusers": own,
    "sdxl original": counted_through,
    "sdxl with the text projection": lambda p: (
        own(p, "attn", **KOHYA)
        | tensors_of(layers_of(p.text_encoder_2), **KOHYA | {"prefix": "lora_te2_"})
    ),
    "flux-dev diffusers": own,
    "flux-dev diffusers, double blocks": lambda p: own(p, r"^transformer_blocks"),
    "flux-dev with CLIP": lambda p: own(p) | clip(p, "text_encoder.", ends=AB, flat=False, alpha=0),
    "flux-dev kohya": lambda p: tensors_of(FLUX, **KOHYA) | clip(p, "lora_te1_"),
    "flux-dev kohya, attention": lambda _: tensors_of(streams(ATTENTION), **KOHYA),
    "flux-dev OneTrainer": lambda p: own(
        p, r"attn\.|embed|^(proj|norm)_out", **KOHYA | {"prefix": "lora_transformer_"}
    ),
    "flux-dev XLabs": xlabs,
    "flux-dev extracted": lambda _: extracted(FLUX, "double_blocks.0.img_attn.norm.key_norm"),
    "flux-dev FP8": lambda p: own(p, dtype=torch.float8_e5m2),
    "flux2-klein diffusers": own,
    "flux2-klein diffusers, attention": lambda p: own(p, r"^transformer_blocks.*attn"),
    "flux2-klein kohya": lambda _: tensors_of(KLEIN, **KOHYA),
    "flux2-klein kohya, attention": lambda _: tensors_of(streams(ATTENTION), **KOHYA),
    "flux2-klein ai-toolkit": lambda _: tensors_of(KLEIN | MODULATION, **COMFY),
    "flux2-klein fal": lambda _: tensors_of(KLEIN | MODULATION | LAST_NORM, "base_model.model."),
    "ltx-video diffusers": own,
    "ltx-video ComfyUI": lambda p: own(p, **COMFY),
    "wan diffusers": own,
    "wan diffusion-pipe": lambda _: tensors_of(WAN | WAN_OUTER, **COMFY),
    "wan with alphas": lambda _: tensors_of(WAN, **COMFY, ends=DOWN_UP, alpha=1.0),
    "wan musubi-tuner": lambda _: tensors_of(WAN, **KOHYA),
    "wan extracted": lambda _: extracted(WAN | WAN_OUTER, "blocks.0.self_attn.norm_q"),
    "wan extracted, whole head": whole_head,
    "qwen-image diffusers": own,
    "qwen-image ai-toolkit": lambda p: own(p, "blocks", **COMFY),
    "qwen-image musubi-tuner": lambda p: own(p, "blocks", **KOHYA),
    "z-image diffusers": own,
    "z-image ai-toolkit": lambda p: own(p, "^layers", **COMFY),
    "z-image musubi-tuner": lambda p: own(p, r"^(layers|\w+_refiner).*(attention|feed)", **KOHYA),
}


def changes(pipeline, load):
    """What loading adds to each weight and bias of the denoiser and the text encoders."""
    models = {"denoiser": stock.denoiser(pipeline), "text": pipeline.text_encoder}
    models |= {"text 2": second} if (second := pipeline.components.get("text_encoder_2")) else {}
    load()
    found = {}
    for part, model in models.items():
        for name, layer in model.named_modules():
            if isinstance(layer, peft.tuners.lora.LoraLayer):
                (adapter,) = layer.lora_B
                found[part, name, "weight"] = layer.get_delta_weight(adapter).detach().float()
                if (bias := layer.lora_B[adapter].bias) is not None:
                    found[part, name, "bias"] = bias.detach() * layer.scaling[adapter]
    return {key: change for key, change in found.items() if change.any()}


def loaded(model, file):
    pipeline = stock.load(model)
    return changes(pipeline, lambda: pipeline.load_lora_weights(file))


def assert_same(ours, theirs, factor=1):
    assert ours.keys() == theirs.keys()
    for key, change in theirs.items():
        assert torch.allclose(ours[key], factor * change, atol=1e-5), key


@pytest.mark.parametrize("case", SPELLINGS)
def test_diffusers_makes_the_same_change_from_the_source_and_from_each_export(
    stand_in, tmp_path, case
):
    model = stand_in(case.partition(" ")[0])
    tensors = SPELLINGS[case](stock.load(model))
    save_file(tensors, source := tmp_path / "source.safetensors")
    wide = {k: v.float() for k, v in tensors.items()}
    expected = loaded(model, wide if "FP8" in case else source)
    assert len(expected) >= sum("lora_A" in key or "down." in key for key in tensors) > 0

    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        half = tb.scale(source, 0.5)
    assert ["besides its LoRA" in str(each.message) for each in said] == [True] * (
        "extracted" in case
    )
    for format in ("diffusers", "comfyui"):
        out = tb.save_adapter(half, tmp_path / f"{format}.safetensors", format)
        assert_same(loaded(model, out), expected, 0.5)
        assert tb.diff(half, out).total.distance < 1e-4
    if not any(part != "denoiser" for part, *_ in expected):
        pipeline, out = stock.load(model), tb.save_adapter(half, tmp_path / "peft", "peft")
        wrap = lambda: peft.PeftModel.from_pretrained(stock.denoiser(pipeline), out)  # noqa: E731
        assert_same(changes(pipeline, wrap), expected, 0.5)


def test_fals_flux_adapter_at_the_real_size_is_read_as_diffusers_reads_it(tmp_path):
    width, shapes = 3072, {"final_layer.linear": (64, 3072)}
    for name, shape in (FLUX | {"single_blocks.0.linear1": (7 * W, W)}).items():
        stack, number, layer = name.split(".", 2)
        for block in range(19 if stack == "double_blocks" else 38) if number == "0" else ():
            shapes[f"{stack}.{block}.{layer}"] = tuple(side // W * width for side in shape)
    save_file(tensors_of(shapes, "base_model.model."), file := tmp_path / "fal.safetensors")
    theirs, ours = diffusers.FluxPipeline.lora_state_dict(file), tb.load_adapter(file)
    assert (ours.family, {ours.scale(layer) for layer in ours.alphas}) == ("flux", {1})
    assert {f"transformer.{key}" for key in ours.weights} == theirs.keys()
    assert all(
        np.array_equal(weight, theirs[f"transformer.{k}"]) for k, weight in ours.weights.items()
    )


@pytest.mark.parametrize("prefix", ["", "pipe.dit.", "transformer.", "model.diffusion_model."])
def test_wans_original_names_after_other_prefixes_are_the_same_layers(tmp_path, prefix):
    ends = tuple(f"lora_{letter}.default.weight" for letter in "AB")
    save_file(tensors_of(WAN, prefix, ends), a := tmp_path / "a.safetensors")
    save_file(tensors_of(WAN, **COMFY), b := tmp_path / "b.safetensors")
    assert (tb.load_adapter(a).family, tb.diff(a, b).total.cosine) == ("wan", pytest.approx(1))


HUNYUAN = in_blocks("double_blocks", {"img_attn_qkv": (48, 16), "img_mlp.fc1": (64, 16)})
QWEN = {f"transformer_blocks.{n}.attn.to_q": (16, 16) for n in (0, 59)}


@pytest.mark.parametrize("format", ["diffusers", "kohya"])
@pytest.mark.parametrize(
    ("tensors", "notes"),
    [
        (tensors_of(HUNYUAN, **COMFY), {}),
        (tensors_of(HUNYUAN, **KOHYA), {}),
        (tensors_of(streams(ATTENTION), **KOHYA), {"ss_base_model_version": "hunyuan_video"}),
        (tensors_of(streams(ATTENTION) | LAST_NORM, **COMFY), {}),
        (tensors_of({"blocks.0.self_attn.q_proj": (8, 8)} | WAN, **COMFY), {}),
    ],
    ids=["Hunyuan", "flat Hunyuan", "stated Hunyuan", "either FLUX", "nearly Wan"],
)
def test_another_models_adapter_keeps_every_key_and_gets_no_family(
    tmp_path, tensors, notes, format
):
    save_file(tensors, source := tmp_path / "a.safetensors", notes)
    with pytest.warns(tb.TunebookWarning, match="not a layer of a model that Tunebook knows"):
        out = tb.save_adapter(tb.scale(source, 2), tmp_path / "b.safetensors", format)
    written = load_file(out)
    assert written.keys() == tensors.keys()
    assert "modelspec.architecture" not in safe_open(out, "pt").metadata()
    scale = 1 if any(key.endswith("alpha") for key in tensors) else 2  # alpha was half the rank
    ups = [key for key in tensors if "lora_up" in key or "lora_B" in key]
    assert all(torch.allclose(written[key], scale * tensors[key]) for key in ups)


def test_names_that_many_models_share_are_given_no_family(tmp_path):
    save_file(tensors_of(QWEN, **KOHYA), source := tmp_path / "a.safetensors")
    save_file(
        tensors_of({"transformer_blocks.0.ff.net.2": (8, 32)}, "transformer."),
        tmp_path / "b.safetensors",
    )
    hunyuan_dit = tensors_of({"blocks.0.attn1.to_q": (1408, 1408)}, "transformer.")
    save_file(hunyuan_dit, tmp_path / "c.safetensors")
    assert {tb.load_adapter(tmp_path / f"{name}.safetensors").family for name in "abc"} == {None}
    save_file(tensors_of(QWEN, **KOHYA), source, {"ss_base_model_version": "qwen_image"})
    assert tb.load_adapter(source).family == "qwen-image"
    save_file(tensors_of(HUNYUAN, **KOHYA), source)
    with pytest.raises(tb.TunebookError, match="cannot be put back"):
        tb.save_adapter(source, tmp_path / "peft", "peft")


def test_ltx_is_known_by_its_width_and_a_file_that_stays_as_it_was_says_so(tmp_path, capsys):
    for width, prefix in ((2048, "diffusion_model."), (1152, "transformer.")):
        layer = {"transformer_blocks.0.attn1.to_q": (width, width)}
        save_file(tensors_of(layer, "transformer."), source := tmp_path / f"{width}.safetensors")
        out = tb.save_adapter(tb.load_adapter(source), tmp_path / str(width), "comfyui")
        assert all(key.startswith(prefix) for key in load_file(out / f"{width}.safetensors"))
        assert ("ComfyUI is sure to read" in capsys.readouterr().err) == (width == 1152)


def test_a_merge_of_two_spellings_is_written_in_one(stand_in, tmp_path):
    pipeline = stock.load(model := stand_in("flux-dev"))
    flat = KOHYA | {"prefix": "lora_transformer_"}
    files = [tmp_path / "a.safetensors", tmp_path / "b.safetensors"]
    save_file(own(pipeline, r"^transformer_blocks.0.attn"), files[0])
    save_file(own(pipeline, r"^transformer_blocks.1.attn", **flat), files[1])
    out = tb.save_adapter(tb.merge(files), tmp_path / "both.safetensors", "comfyui")
    assert_same(loaded(model, out), loaded(model, files[0]) | loaded(model, files[1]))
    save_file(tensors_of(HUNYUAN, **KOHYA), files[1])
    with pytest.warns(tb.TunebookWarning, match="b.safetensors: is not for the same model"):
        tb.merge(files)


@pytest.mark.parametrize("notes", [{}, {"ss_base_model_version": "sd_v1"}])
def test_a_checkpoints_name_does_not_hide_its_family(tmp_path, notes):
    tensors = tensors_of({(layer := "mid_block.attentions.0.proj_in"): (8, 8)}, **KOHYA)
    save_file(tensors, file := tmp_path / "a.safetensors", notes | {"base_model": "mochiMix"})
    assert list(tb.load_adapter(file).alphas) == [layer]


def test_pefts_keys_need_their_config_and_may_begin_with_text_encoder(tmp_path):
    save_file(tensors_of(WAN, "base_model.model."), file := tmp_path / "adapter_model.safetensors")
    with pytest.raises(tb.TunebookError, match="its scale is unknown"):
        tb.load_adapter(file)
    tensors = tensors_of({"text_encoder.layer.0.query": (8, 8)}, "base_model.model.")
    save_file(tensors, file), (tmp_path / "adapter_config.json").write_text('{"lora_alpha": 4}')
    out = tb.save_adapter(tb.scale(file, 2), tmp_path / "out")
    assert load_file(out / file.name).keys() == tensors.keys()


def gpt2():
    torch.manual_seed(0)
    sizes = {"n_layer": 1, "n_embd": 16, "n_head": 2, "vocab_size": 20, "n_positions": 8}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).eval()


def test_a_language_models_adapter_still_works_once_it_is_scaled(tmp_path):
    options = {"r": 2, "task_type": "CAUSAL_LM", "fan_in_fan_out": True, "init_lora_weights": False}
    tuned = peft.get_peft_model(gpt2(), peft.LoraConfig(lora_alpha=4, **options))
    tuned.save_pretrained(tmp_path / "a")
    assert main(["scale", str(tmp_path / "a"), str(tmp_path / "b"), "--by", "0.5"]) == 0
    tuned.base_model.model.transformer.h[0].attn.c_attn.set_scale("default", 0.5)
    ours, words = peft.PeftModel.from_pretrained(gpt2(), tmp_path / "b"), torch.arange(5)[None]
    assert isinstance(ours, peft.PeftModelForCausalLM)
    assert torch.allclose(ours(words).logits, tuned.eval()(words).logits, atol=1e-6)
    assert not torch.allclose(ours(words).logits, gpt2()(words).logits, atol=1e-4)


@pytest.mark.parametrize("start", ["pissa", "pissa_niter_4", "olora"])
def test_an_adapter_that_changed_its_base_is_refused_until_it_is_converted(tmp_path, start):
    def base():
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Linear(16, 16))

    model = peft.get_peft_model(
        base(), peft.LoraConfig(r=2, target_modules=["0"], init_lora_weights=start)
    )
    model.peft_config["default"].init_lora_weights = True
    model.save_pretrained(tmp_path / "before")
    model.peft_config["default"].init_lora_weights = start
    model.base_model.model[0].lora_B["default"].weight.data += 0.1
    model.save_pretrained(tmp_path / "after")
    with pytest.raises(tb.TunebookError, match=f'"{start}".*path_initial_model_for_weight_conv'):
        tb.load_adapter(tmp_path / "after")
    before = str(tmp_path / "before")
    model.save_pretrained(tmp_path / "plain", path_initial_model_for_weight_conversion=before)
    true = (model.merge_and_unload()[0].weight - base()[0].weight).norm().item()
    assert tb.diff(tmp_path / "plain", tmp_path / "plain").total.norm_a == pytest.approx(
        true, rel=1e-4
    )


@pytest.mark.parametrize(
    ("prefix", "notes"),
    [
        ("transformer.", {"lora_config": {"r": 4, "lora_alpha": 2}}),
        ("", {"lora_adapter_metadata": {"r": 4, "lora_alpha": 2}}),
        ("transformer.", {"lora_adapter_metadata": {"transformer.lora_alpha": 2}}),
        ("base_model.model.", {"lora_config": {"lora_alpha": 8, "alpha_pattern": {"to_q": 2}}}),
    ],
)
def test_an_alpha_in_the_header_gives_the_scale(tmp_path, prefix, notes):
    tensors = tensors_of({(layer := "transformer_blocks.0.attn1.to_q"): (8, 8)}, prefix)
    save_file(
        tensors, file := tmp_path / "a.safetensors", {k: json.dumps(v) for k, v in notes.items()}
    )
    assert tb.load_adapter(file).scale(layer) == 0.5


def test_a_trainers_note_of_its_alpha_is_not_applied_in_silence(tmp_path):
    save_file(
        tensors_of(WAN, **COMFY), file := tmp_path / "a.safetensors", {"ss_network_alpha": "1"}
    )
    with pytest.warns(tb.TunebookWarning, match="ss_network_alpha = 1.*scale of 1"):
        assert tb.load_adapter(file).scale("blocks.0.attn1.to_q") == 1


def test_biases_are_merged_and_compared(tmp_path):
    tensors = tensors_of(WAN, **COMFY) | {"diffusion_model.blocks.0.ffn.0.diff_b": torch.ones(W)}
    save_file(tensors, a := tmp_path / "a.safetensors")
    save_file(tensors_of(WAN, **COMFY), b := tmp_path / "b.safetensors")
    assert tb.diff(a, b).total.distance == pytest.approx(W**0.5)
    assert tb.merge([a, b, a], [1, 5, 2]).biases["blocks.0.ffn.net.0.proj"].tolist() == [3] * W


def test_a_diff_of_files_with_no_layer_in_common_warns(tmp_path):
    for name in "qk":
        save_file(
            tensors_of({f"blocks.0.self_attn.{name}": (8, 8)}), tmp_path / f"{name}.safetensors"
        )
    with pytest.warns(tb.TunebookWarning, match="q.safetensors and k.safetensors share no layer"):
        tb.diff(tmp_path / "q.safetensors", tmp_path / "k.safetensors")


@pytest.mark.parametrize(
    ("format", "said"),
    [
        (
            "diffusers",
            'loads with diffusers\' load_lora_weights. For ComfyUI, use format "comfyui"',
        ),
        ("comfyui", "loads with ComfyUI and diffusers' load_lora_weights"),
        ("peft", "loads with peft's PeftModel.from_pretrained"),
    ],
)
def test_an_export_says_what_loads_it(tmp_path, capsys, format, said):
    save_file(tensors_of(WAN, **COMFY), source := tmp_path / "a.safetensors")
    assert main(["scale", str(source), str(tmp_path / "out"), "--format", format]) == 0
    printed = capsys.readouterr()
    assert printed.out.splitlines()[-1] == str(tmp_path / "out")
    assert said in printed.out + printed.err
