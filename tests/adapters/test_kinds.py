"""DoRA, LoKr and LoHa: read, compared, edited and exported. Expected values come from peft's own
layers, from stock diffusers, and from dense matrices."""

import copy
import json
import logging
import re
from dataclasses import replace

import numpy as np
import peft
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

import tunebook as tb
from tests import stock
from tunebook import cli
from tunebook.adapters import lazy
from tunebook.adapters.adapter import Adapter
from tunebook.adapters.diff import singular_values
from tunebook.adapters.peft_format import MERGED
from tunebook.adapters.updates import to_lora
from tunebook.runs.adapter_files import read_any
from tunebook.training import kinds
from tunebook.views.adapters import plot_diff, plot_spectrum


def draw(seed, *shape):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32) / 4


def flat(weight):
    weight = weight.detach().numpy() if isinstance(weight, torch.Tensor) else weight
    return weight.reshape(len(weight), -1).astype(float)


def norms(matrix, axis=1):
    return np.linalg.norm(matrix, axis=axis, keepdims=True)


def make(kind, frozen, seed=0, rank=2, factor=4, **facts):
    """Returns an adapter for these frozen weights, and each layer's dense update."""
    weights, alphas, dense = {}, {}, {}
    for at, (name, weight) in enumerate(frozen.items()):
        shape = tuple(weight.shape)
        if kind == "lokr":  # every other w2 is whole
            shapes = kinds.lokr_shapes(shape, rank if at % 2 else None, factor)
        else:
            shapes = kinds.lora_shapes(shape, rank + at % 2)
        own = {k: draw(1000 * seed + 4 * at + n, *v) for n, (k, v) in enumerate(shapes.items())}
        alphas[name] = 1.5
        first, *others = map(flat, own.values())
        scale = 1.5 / kinds.rank_of(shapes)
        if kind == "lokr":
            dense[name] = scale * np.kron(first, others[0] @ others[1] if others[1:] else others[0])
        else:
            dense[name] = scale * others[0] @ first
        if kind == "dora":
            lengths = norms(flat(weight)) * (1 + draw(seed + at, len(weight), 1) / 2)
            own[kinds.MAGNITUDE] = lengths.ravel().astype(np.float32)
            total = flat(weight) + dense[name]
            dense[name] = lengths * total / norms(total) - flat(weight)
        weights |= {name + suffix: value for suffix, value in own.items()}
    return Adapter(weights, alphas, kind=kind, **{"base_model": "", "name": kind} | facts), dense


def assert_updates(adapter, expected):
    assert adapter.alphas.keys() == expected.keys()
    for layer, wanted in expected.items():
        np.testing.assert_allclose(adapter.update(layer), wanted, atol=1e-5, err_msg=layer)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.wide, self.square = nn.Linear(48, 32), nn.Linear(32, 32)
        self.tall, self.conv = nn.Linear(24, 64), nn.Conv2d(32, 32, 3)


NET = Net()
FROZEN = {name: layer.weight for name, layer in NET.named_children()}


def merged_changes(wrapped, before=FROZEN):
    model = wrapped.merge_and_unload()
    return {k: flat(model.get_submodule(k).weight) - flat(v) for k, v in before.items()}


def randomised(wrapped):
    for name, weight in wrapped.named_parameters():
        if weight.requires_grad:
            weight.data = torch.randn_like(weight) / 4 + ("magnitude" in name)
    return wrapped


LAYERS = {"target_modules": list(FROZEN), "rank_pattern": {"tall": 3}, "alpha_pattern": {"wide": 7}}
PEFT = {
    "DoRA": ("dora", peft.LoraConfig(r=2, lora_alpha=3, use_dora=True, **LAYERS)),
    "LoKr": ("lokr", peft.LoKrConfig(r=2, alpha=3, **LAYERS)),
    "whole": ("lokr", peft.LoKrConfig(r=50, alpha=30, decompose_factor=4, **LAYERS)),
    "both": ("lokr", peft.LoKrConfig(r=1, alpha=3, decompose_both=True, **LAYERS)),
    "LoKr-Tucker": ("lokr", peft.LoKrConfig(r=2, alpha=3, use_effective_conv2d=True, **LAYERS)),
    "LoHa": ("lora", peft.LoHaConfig(r=2, alpha=3, **LAYERS)),
    "LoHa-full": ("lora", peft.LoHaConfig(r=7, alpha=3, **LAYERS)),
    "LoHa-Tucker": ("lora", peft.LoHaConfig(r=2, alpha=3, use_effective_conv2d=True, **LAYERS)),
}


@pytest.mark.parametrize(("kind", "config"), PEFT.values(), ids=PEFT)
def test_pefts_folder_is_read_and_goes_back_to_peft(tmp_path, kind, config):
    theirs = randomised(peft.get_peft_model(Net(), copy.deepcopy(config)))
    theirs.save_pretrained(tmp_path / "theirs")
    expected = merged_changes(theirs)
    adapter = tb.load_adapter(tmp_path / "theirs", base=NET)
    assert adapter.kind == kind
    assert_updates(adapter, expected)
    if kind == "dora":
        with pytest.raises(tb.TunebookError, match=r"already has theirs merged .* new copy"):
            tb.diff(adapter, adapter, base=theirs.get_base_model())
    out = tb.save_adapter(adapter, tmp_path / "ours")
    for layer, change in merged_changes(peft.PeftModel.from_pretrained(Net(), out)).items():
        np.testing.assert_allclose(change, expected[layer], atol=1e-5)
    assert f"- Kind: {kinds.TITLES[kind]}" in (out / "README.md").read_text()
    (tmp_path / "theirs/adapter_config.json").unlink()
    with pytest.raises(tb.TunebookError, match="scale is unknown"):
        tb.load_adapter(tmp_path / "theirs")


@pytest.mark.parametrize("kind", ["dora", "lokr"])
def test_a_merged_layer_reaches_peft_in_its_weight(tmp_path, kind):
    adapter, expected = make(kind, FROZEN)
    buffers = {"square.weight": NET.square.weight.detach().numpy()}
    adapter = replace(adapter, buffers=buffers, peft_options={MERGED: ["square"]})
    out = tb.save_adapter(adapter, tmp_path, "peft")
    assert json.loads((out / "adapter_config.json").read_text())["peft_type"] == (
        "LOKR" if kind == "lokr" else "LORA"
    )
    loaded = peft.PeftModel.from_pretrained(Net(), out)
    alone = flat(loaded.square.base_layer.weight) - flat(NET.square.weight)
    np.testing.assert_allclose(alone, expected["square"], atol=1e-5)
    for layer, change in merged_changes(loaded).items():
        np.testing.assert_allclose(change, expected[layer], atol=1e-5)


@pytest.mark.parametrize("kind", ["dora", "lokr"])
def test_transformers_conv1d_is_transposed(tmp_path, kind):
    model = nn.ModuleDict({"square": Conv1D(16, 16), "wide": Conv1D(16, 32)})
    frozen = {name: layer.weight.T.clone() for name, layer in model.items()}
    adapter, expected = make(kind, frozen)
    assert_updates(tb.load_adapter(adapter, base=model), expected)
    safetensors.torch.save_file(model.state_dict(), file := tmp_path / "model.safetensors")
    adapter = replace(adapter, peft_options={"fan_in_fan_out": True})
    assert_updates(tb.load_adapter(adapter, base=file), expected)
    out = tb.save_adapter(adapter, tmp_path / "out", "peft")
    peft.PeftModel.from_pretrained(model, out).merge_and_unload()
    for name, before in frozen.items():
        change = flat(model[name].weight.T) - flat(before)
        np.testing.assert_allclose(change, expected[name], atol=1e-5)


PAIRS = [("lokr", "lokr"), ("lokr", "lora"), ("dora", "dora"), ("dora", "lokr"), ("lora", "dora")]


@pytest.mark.parametrize(("first", "second"), PAIRS)
@pytest.mark.parametrize("factor", [4, 2])
def test_diff_and_merge_agree_with_dense_matrices(first, second, factor):
    a, of_a = make(first, FROZEN)
    b, of_b = make(second, dict(list(FROZEN.items())[1:]), 1, factor=factor)
    base = NET if "dora" in (first, second) else None
    of_b["wide"] = np.zeros_like(of_a["wide"])
    for change in tb.diff(a, b, base=base).layers:
        x, y = of_a[change.name], of_b[change.name]
        wanted = [np.linalg.norm(each) for each in (x, y, x - y)]
        assert [change.norm_a, change.norm_b, change.distance] == pytest.approx(wanted, rel=1e-5)
    assert tb.diff(a, a, base=base).total.distance == 0
    pair = [tb.load_adapter(each, base=base) for each in (a, b)]
    for adapters, signs, dense in (
        (pair, [1, -1], of_a["tall"] - of_b["tall"]),
        (pair[:1], [1], of_a["tall"]),
    ):
        values, wanted = singular_values(adapters, signs, "tall"), np.linalg.svd(dense)[1]
        np.testing.assert_allclose(np.pad(values, (0, 24 - len(values))), wanted, atol=1e-5)
    merged = tb.merge([a, b], [0.7, -1.2], base=base)
    assert merged.kind == ("dora" if base else "lora")
    assert_updates(merged, {k: 0.7 * of_a[k] - 1.2 * of_b[k] for k in of_a})


@pytest.mark.parametrize("kind", ["dora", "lokr"])
def test_scale_keeps_the_kind(kind):
    adapter, dense = make(kind, FROZEN)
    scaled = tb.scale(adapter, 0.5, {"wide": 0, "conv": -3, "tall": 2}, base=NET)
    assert (scaled.kind, scaled.alphas) == (kind, adapter.alphas)
    factors = {"wide": 0, "square": 0.5, "tall": 1, "conv": -1.5}
    assert_updates(scaled, {k: factors[k] * dense[k] for k in dense})
    assert {c.name for c in tb.diff(scaled, scaled).layers if not c.norm_a} == {"wide"}


def test_a_lokr_is_cut_to_the_nearest_lora_and_a_dora_stays_one():
    (a, of_a), (b, of_b) = make("lokr", FROZEN), make("lokr", FROZEN, 1)
    assert_updates(to_lora(a), of_a)
    small, error = tb.resize(a, 3)
    summed = tb.merge([a, b], rank=3)
    for cut, dense in ((small, of_a), (summed, {k: of_a[k] + of_b[k] for k in of_a})):
        assert cut.kind == "lora"
        for layer, whole in dense.items():
            assert cut.rank(layer) == 3
            least = np.linalg.norm(np.linalg.svd(whole)[1][3:])
            assert np.linalg.norm(whole - cut.update(layer)) == pytest.approx(least, rel=1e-5)
    assert error == pytest.approx(tb.diff(a, small).total.distance / tb.diff(a, a).total.norm_a)

    dora, dense = make("dora", FROZEN, rank=6)
    small, error = tb.resize(dora, 4, base=NET)
    assert (small.kind, small.rank("conv")) == ("dora", 4)
    lost = sum(((small.update(k) - dense[k]) ** 2).sum() for k in dense)
    assert error**2 == pytest.approx(lost / sum((v**2).sum() for v in dense.values()), rel=1e-4)
    assert 0 < error < 0.6
    assert plot_diff(small, dora).axes
    assert plot_spectrum(small, a).axes


def test_a_lora_past_the_limit_is_refused_with_what_works(monkeypatch, tmp_path):
    adapter, _ = make("lokr", FROZEN, family="sana")
    monkeypatch.setattr(lazy, "MAX_LORA_BYTES", 1000)
    with pytest.raises(tb.TunebookError, match=r"limit .* give the merge a rank"):
        tb.merge([adapter, adapter])
    assert tb.merge([adapter, adapter], rank=2).rank("wide") == 2
    with pytest.raises(tb.TunebookError, match=r'limit .* use format "peft"'):
        tb.save_adapter(adapter, tmp_path, "diffusers")
    assert tb.load_adapter(tb.save_adapter(adapter, tmp_path)).kind == "lokr"


def test_dora_asks_for_its_base_model_and_finds_one_in_the_cache(tmp_path, monkeypatch, capsys):
    adapter, dense = make("dora", FROZEN, base_model="someone/net", family="sana")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    for ask in (tb.diff, lambda a, _: tb.scale(a, 2), lambda *pair: tb.merge(pair)):
        with pytest.raises(tb.TunebookError, match=r"someone/net is not on this machine.* base="):
            ask(adapter, adapter)
    with pytest.raises(tb.TunebookError, match=r"other/net: .* never downloaded"):
        tb.diff(adapter, adapter, base="other/net")
    with pytest.raises(tb.TunebookError, match="has no layer"):
        tb.diff(adapter, adapter, base=nn.Linear(2, 2))
    with pytest.raises(
        tb.TunebookError, match=r"wide is \(2, 2\), and the adapter is for \(32, 48"
    ):
        tb.load_adapter(adapter, base=nn.ModuleDict({"wide": nn.Linear(2, 2)})).update("wide")
    file = str(tb.save_adapter(adapter, tmp_path / "a.safetensors"))
    safetensors.torch.save_file(NET.state_dict(), base := tmp_path / "net.safetensors")
    assert cli.main(["scale", file, str(tmp_path / "half"), "--by", "0.5"]) == 1
    assert "--base" in capsys.readouterr().err
    assert cli.main(["scale", file, str(tmp_path / "half"), "--by=0.5", f"--base={base}"]) == 0
    (snapshot := tmp_path / "models--someone--net/snapshots/abc").mkdir(parents=True)
    base.rename(snapshot / "model.safetensors")
    assert_updates(tb.load_adapter(tmp_path / "half"), {k: v / 2 for k, v in dense.items()})


# LyCORIS's keys, for FLUX's fused layer and its last norm.
QKV, NORM = "lora_unet_double_blocks_0_img_attn_qkv", "lora_unet_final_layer_adaLN_modulation_1"
OUT = "lora_unet_double_blocks_0_img_mod_lin"
ORIGINAL = {
    QKV: ("double_blocks.0.img_attn.qkv.weight", draw(1, 72, 24)),
    NORM: ("final_layer.adaLN_modulation.1.weight", draw(2, 48, 24)),
    OUT: ("double_blocks.0.img_mod.lin.weight", draw(3, 144, 24)),
}


def stored(form, rows):
    """Returns a layer's tensors in one of LyCORIS's forms, and its update."""
    if form == "lora":
        down, up = draw(4, 2, 24), draw(5, rows, 2)
        return {"lora_down.weight": down, "lora_up.weight": up, "alpha": 3}, 1.5 * up @ down
    if form == "loha":
        own = {f"hada_w{n}_a": draw(n, rows, 2) for n in (1, 2)}
        own |= {f"hada_w{n}_b": draw(n, 2, 24) for n in (1, 2)}
        halves = [own[f"hada_w{n}_a"] @ own[f"hada_w{n}_b"] for n in (1, 2)]
        return own | {"alpha": 3}, 1.5 * halves[0] * halves[1]
    blocks = int(form[-1])
    w1, w2 = draw(6, blocks, blocks), draw(7, rows // blocks, 24 // blocks)
    if form.startswith("whole"):  # ai-toolkit's alpha then overflows float16
        return {"lokr_w1": w1, "lokr_w2": w2, "alpha": np.inf}, np.kron(w1, w2)
    a, b = draw(8, len(w2), 2), draw(9, 2, w2.shape[1])
    return {"lokr_w1": w1, "lokr_w2_a": a, "lokr_w2_b": b, "alpha": 3}, 1.5 * np.kron(w1, a @ b)


@pytest.mark.parametrize(
    ("forms", "axes", "kind", "needs_base"),
    [
        (["whole6", "lokr6", "whole4"], "---", "lokr", False),
        (["whole4", "lokr3", "lokr4"], "---", "lora", False),
        (["lokr4", "loha", "lora"], "---", "lora", False),
        (["loha", "lora", "whole4"], "---", "lora", False),
        (["lora", "lora", "lora"], "111", "dora", False),
        (["lokr4", "loha", "lora"], "111", "dora", False),
        (["lora", "lora", "lokr4"], "-1-", "dora", True),
        (["lora", "lokr3", "lora"], "001", "lora", True),
    ],
)
def test_lycoris_files_are_read_as_they_were_trained(tmp_path, forms, axes, kind, needs_base):
    tensors, changes = {}, {}
    for (stem, (_, weight)), form, axis in zip(ORIGINAL.items(), forms, axes, strict=True):
        own, changes[stem] = stored(form, len(weight))
        if axis != "-":
            total = weight + changes[stem]
            own["dora_scale"] = 1 + draw(10, *norms(total, int(axis)).shape)
            changes[stem] = own["dora_scale"] * total / norms(total, int(axis)) - weight
        tensors |= {f"{stem}.{end}": np.array(value, np.float32) for end, value in own.items()}
    safetensors.numpy.save_file(tensors, file := tmp_path / "theirs.safetensors")
    safetensors.numpy.save_file(dict(ORIGINAL.values()), base := tmp_path / "flux.safetensors")
    if needs_base:
        with pytest.raises(tb.TunebookError, match=r"theirs\.safetensors: has DoRA's .* base="):
            tb.load_adapter(file)
    else:
        assert tb.load_adapter(file).kind == kind
    thirds = zip("qkv", np.split(changes[QKV], 3), strict=True)
    expected = {f"transformer_blocks.0.attn.to_{n}": third for n, third in thirds}
    expected["norm_out.linear"] = np.vstack(np.split(changes[NORM], 2)[::-1])
    expected["transformer_blocks.0.norm1.linear"] = changes[OUT]
    adapter = tb.load_adapter(file, base=base)
    assert (adapter.kind, adapter.family) == (kind, "flux")
    assert_updates(adapter, expected)
    for change in tb.diff(file, adapter, base=base).layers:
        assert change.norm_a == pytest.approx(np.linalg.norm(expected[change.name]), rel=1e-5)
        assert change.distance < 1e-5


@pytest.mark.parametrize(("alpha", "scale"), [(8, 2), (4, 1)])
def test_lycoris_rs_lora_scales_whole_factors_by_the_root_of_the_rank(tmp_path, alpha, scale):
    own, change = stored("whole4", 144)
    tensors = {f"{OUT}.{k}": np.array(v, np.float32) for k, v in (own | {"alpha": alpha}).items()}
    notes = {"ss_network_dim": "4", "ss_network_args": json.dumps({"rs_lora": "True"})}
    safetensors.numpy.save_file(tensors, file := tmp_path / "theirs.safetensors", notes)
    assert_updates(tb.load_adapter(file), {"transformer_blocks.0.norm1.linear": scale * change})


@pytest.mark.parametrize("end", ["magnitude", "dora_scale", "lora_magnitude_vector.weight"])
def test_a_flat_magnitude_goes_by_output_under_any_tools_name(tmp_path, end):
    adapter, expected = make("dora", {"square": NET.square.weight})
    tensors = {f"transformer.{k}": v for k, v in adapter.weights.items() if "magnitude" not in k}
    tensors[f"transformer.square.{end}"] = adapter.weights["square" + kinds.MAGNITUDE]
    tensors["transformer.square.alpha"] = np.array(1.5, np.float32)
    safetensors.numpy.save_file(tensors, file := tmp_path / "theirs.safetensors")
    assert_updates(tb.load_adapter(file, base=NET), expected)


def test_a_single_file_model_gives_its_open_clip_layers(tmp_path):
    start, fused = "text_encoder_2.text_model.encoder.layers.3.", draw(0, 24, 8)
    key = "conditioner.embedders.1.model.transformer.resblocks.3.attn.in_proj_weight"
    safetensors.numpy.save_file({key: fused}, base := tmp_path / "sdxl.safetensors")
    adapter, expected = make("dora", {f"{start}self_attn.k_proj": fused[8:16]})
    assert_updates(tb.load_adapter(adapter, base=base), expected)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"lokr_w2_b": None}, "lacks one of its weights"),
        ({"lokr_w2_b": draw(0, 3, 6)}, "do not fit"),
        ({"hada_w1_a": draw(0, 24, 2)}, "lacks one|another method"),
        ({"lora_up.weight": draw(0, 24, 2)}, "another method"),
        ({"dora_scale": draw(0, 5, 1)}, r"dora_scale is \(5, 1\)"),
        ({"lokr_t1": draw(0, 2, 2)}, "lokr_t1 is not a"),
    ],
)
def test_a_layer_that_cannot_be_read_rightly_is_refused(tmp_path, changes, cause):
    own = stored("lokr4", 24)[0] | changes
    tensors = {f"{OUT}.{k}": np.array(v, np.float32) for k, v in own.items() if v is not None}
    safetensors.numpy.save_file(tensors, file := tmp_path / "theirs.safetensors")
    with pytest.raises(tb.TunebookError, match=rf"theirs\.safetensors: .*({cause})"):
        tb.load_adapter(file)


CLIP = r"|^text_encoder.*layers\.0\.(self_attn\.[qv]_proj|mlp\.fc1)$"
MODELS = {
    "sdxl": ("sdxl", r"mid_block.*(to_q|to_out\.0|conv1|proj_in)$|add_embedding.linear_1" + CLIP),
    "sd15": ("sd", r"(mid_block.*(to_k|proj_in|proj_out|conv2)|conv_shortcut)$" + CLIP),
    "flux-schnell": (
        "flux",
        r"blocks\.0\.(attn\.(to_q|to_v|add_k_proj)|proj_mlp|ff\.net\.2)$|^(norm_out|proj_out)"
        + CLIP,
    ),
    "flux2-klein": ("flux2", r"^\w*blocks\.0\.attn\.(to_k|to_qkv_mlp_proj)$|^norm_out"),
}


def weights_in(pipeline):
    """Each layer's weight, by its name in an adapter, with any loaded adapter merged into it."""
    found = {}
    for part in ("unet", "transformer", "text_encoder", "text_encoder_2"):
        model = pipeline.components.get(part)
        start = f"{part}.text_model." if "text" in part else ""
        for name, layer in model.named_modules() if model else ():
            if isinstance(layer, peft.tuners.tuners_utils.BaseTunerLayer):
                layer.merge()
            elif not isinstance(layer, nn.Linear | nn.Conv2d) or re.search("lora_|base_l", name):
                continue
            found[start + name.removeprefix("text_model.")] = layer.weight.detach().clone()
    return found


def for_model(kind, stand_in, model):
    family, pattern = MODELS[model]
    pipeline = stock.load(stand_in(model))
    frozen = {k: v for k, v in weights_in(pipeline).items() if re.search(pattern, k)}
    return pipeline, frozen, *make(kind, frozen, family=family, base_model=str(stand_in(model)))


@pytest.mark.parametrize("kind", ["lora", "dora", "lokr"])
@pytest.mark.parametrize("model", MODELS)
def test_stock_diffusers_gives_our_weights(stand_in, tmp_path, caplog, monkeypatch, model, kind):
    pipeline, frozen, adapter, expected = for_model(kind, stand_in, model)
    out = tb.save_adapter(adapter, tmp_path / "a.safetensors")
    for library in ("diffusers", "transformers"):
        monkeypatch.setattr(logging.getLogger(library), "propagate", True)
    caplog.clear()
    pipeline.load_lora_weights(out)
    assert [r.message for r in caplog.records if "prefix='text_encoder" not in r.message] == []
    loaded = weights_in(pipeline)
    for layer, wanted in expected.items():
        change = flat(loaded[layer]) - flat(frozen[layer])
        np.testing.assert_allclose(change, wanted, atol=1e-5, err_msg=layer)
    back = tb.load_adapter(out, base=stand_in(model))
    assert back.kind == ("lora" if kind == "lokr" and model != "flux2-klein" else kind)
    assert_updates(back, expected)


def in_comfyui(tensors, stem, weight):
    """What ComfyUI makes of a weight. It ignores the alpha of a LoKr with whole factors, and
    divides a DoRA's magnitudes by the lengths of the rows before the update."""
    own = {k[len(stem) + 1 :]: tensors.pop(k) for k in list(tensors) if k.startswith(f"{stem}.")}
    alpha = own.pop("alpha")
    own = {key: flat(value) for key, value in own.items()}
    if "lokr_w2" in own:
        return weight + np.kron(own["lokr_w1"], own["lokr_w2"])
    if "lokr_w1" in own:
        w2 = own["lokr_w2_a"] @ own["lokr_w2_b"] * alpha / len(own["lokr_w2_b"])
        return weight + np.kron(own["lokr_w1"], w2)
    down, up = own["lora_down.weight"], own["lora_up.weight"]
    return (weight + alpha / len(down) * up @ down) * own["dora_scale"] / norms(weight)


# The names that ComfyUI has for a whole layer of FLUX. For a slice of one, it has only diffusers'.
FLUX = {
    "transformer_blocks.0.ff.net.2": "double_blocks_0_img_mlp_2",
    "single_transformer_blocks.0.attn.to_qkv_mlp_proj": "single_blocks_0_linear1",
    "proj_out": "final_layer_linear",
}


@pytest.mark.parametrize("kind", ["dora", "lokr"])
@pytest.mark.parametrize("model", MODELS)
def test_comfyuis_arithmetic_gives_our_weights(stand_in, tmp_path, model, kind):
    _, frozen, adapter, expected = for_model(kind, stand_in, model)
    out = tb.save_adapter(adapter, tmp_path / "a.safetensors", "comfyui")
    tensors = safetensors.numpy.load_file(out)
    for layer, wanted in expected.items():
        weight, (part, _, inner) = flat(frozen[layer]), layer.partition(".")
        if part.startswith("text_encoder"):
            stem = f"lora_te{'' if model == 'sd15' else '2' if '2' in part else '1'}_{inner}"
        elif layer == "norm_out.linear" and kind == "dora":
            stem, (weight, wanted) = (
                NORM,
                (np.vstack(np.split(x, 2)[::-1]) for x in (weight, wanted)),
            )
        elif "flux" in model and layer not in FLUX:
            stem = f"lora_transformer_{layer}"
        else:
            stem = f"lora_unet_{FLUX.get(layer, layer)}"
        change = in_comfyui(tensors, stem.replace(".", "_"), weight) - weight
        np.testing.assert_allclose(change, wanted, atol=1e-5, err_msg=layer)
    assert tensors == {}
    for file in (out, tb.save_adapter(adapter, tmp_path / "b.safetensors", "kohya")):
        back = tb.load_adapter(file)  # with no base model
        assert back.kind == kind
        assert_updates(tb.load_adapter(back, base=stand_in(model)), expected)


def test_only_comfyuis_dora_needs_the_base_model(tmp_path, capsys):
    adapter, _ = make("dora", {"mid_block.attentions.0.proj_in": draw(0, 8, 8)}, family="sdxl")
    with pytest.raises(tb.TunebookError, match="base="):
        tb.save_adapter(adapter, tmp_path / "a.safetensors", "comfyui")
    tensors = safetensors.numpy.load_file(
        tb.save_adapter(adapter, tmp_path / "a.safetensors", "kohya")
    )
    assert 'For ComfyUI, use format "comfyui"' in "".join(capsys.readouterr())
    magnitudes = adapter.weights["mid_block.attentions.0.proj_in" + kinds.MAGNITUDE]
    assert np.array_equal(
        tensors["lora_unet_mid_block_attentions_0_proj_in.dora_scale"], magnitudes[:, None]
    )


def test_each_of_wans_experts_is_measured_against_its_own_weights(tmp_path):
    layer, frozen = "blocks.0.attn1.to_q", {}
    for seed, part in enumerate(("transformer", "transformer_2")):
        (folder := tmp_path / "wan" / part).mkdir(parents=True)
        weight = frozen[f"{part}.{layer}".removeprefix("transformer.")] = draw(seed, 8, 8)
        safetensors.numpy.save_file({f"{layer}.weight": weight}, folder / "model.safetensors")
    adapter, expected = make("dora", frozen, family="wan", base_model=str(tmp_path / "wan"))
    out = tb.save_adapter(adapter, tmp_path / "out", "comfyui")
    assert_updates(tb.load_adapter(out, base=tmp_path / "wan"), expected)
    low, wanted = out / "out_low_noise.safetensors", expected[f"transformer_2.{layer}"]
    assert_updates(tb.load_adapter(low, base=tmp_path / "wan"), {layer: wanted})
    stem = "diffusion_model.blocks.0.self_attn.q"
    change = in_comfyui(safetensors.numpy.load_file(low), stem, weight) - weight
    np.testing.assert_allclose(change, wanted, atol=1e-5)


@pytest.mark.parametrize("format", ["diffusers", "peft", "comfyui"])
@pytest.mark.parametrize(
    ("layers", "prefix"),
    [
        (
            ["single_transformer_blocks.0.attn.to_q", "transformer_blocks.0.attn.to_k"],
            "transformer.",
        ),
        (["time_embedding.linear_1", "blocks.0.odd"], "transformer."),
        (["mid_block.attentions.0.proj_in"], "unet."),
    ],
)
def test_a_family_from_outside_keeps_its_name_and_its_layers(
    tmp_path, capsys, layers, prefix, format
):
    frozen = dict.fromkeys(layers, draw(0, 8, 8))
    adapter, expected = make("lora", frozen, family="chroma", base_model="someone/flux-like")
    out = tb.save_adapter(adapter, tmp_path / "out", format)
    told = "".join(capsys.readouterr())
    assert ("ComfyUI" in told) == ("No form of it is known" in told) == (format == "comfyui")
    keys = safetensors.numpy.load_file(next(out.glob("*.safetensors")))
    start = "base_model.model." if format == "peft" else prefix
    assert keys.keys() == {start + key for key in adapter.weights}
    for back in (tb.load_adapter(out), read_any(out, "flux")):
        assert back.family == "chroma"
        assert_updates(back, expected)


@pytest.mark.parametrize("kind", ["dora", "lokr"])
def test_a_runs_default_export_gives_its_losses_with_its_text_encoder(tune, tmp_path, kind):
    run = tb.fit(tune("sd15", adapter=kind, text_encoder_learning_rate=1e-2, steps=3, batch_size=1))
    pipeline, expected = stock.load(run.config.model), run.batch(3).losses
    assert stock.losses(pipeline, run, 3) != pytest.approx(expected, rel=1e-4)
    pipeline.load_lora_weights(run.export(tmp_path / "default", step=2))
    assert stock.losses(pipeline, run, 3) == pytest.approx(expected, rel=1e-5)
    back = run.export(tmp_path / "comfyui", "comfyui", step=2)
    total = tb.diff(run.adapter(2), back).total  # the export borrows the run's base model
    assert total.distance < 1e-4 * total.norm_a
