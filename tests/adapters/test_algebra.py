"""Diff, merge, resize and scale, against the same work on full matrices."""

import json
from dataclasses import replace

import numpy as np
import pytest

import tunebook as tb
from tests.helpers import random_adapter, snapshot
from tunebook.adapters import names
from tunebook.adapters.diff import effective_rank, singular_values
from tunebook.cli import main

Q, CONV, WIDE = (
    "mid_block.attentions.0.to_q",
    "up_blocks.2.resnets.0.conv1",
    "up_blocks.10.attentions.0.proj_in",
)
ONLY_A, ONLY_B = "down_blocks.0.resnets.0.conv_shortcut", "down_blocks.1.attentions.0.to_k"
FIRST = {
    Q: (24, 16, 4, 2),
    CONV: (12, 8, 6, 6, 3, 3),
    WIDE: (3, 40, 8, 1),
    ONLY_A: (9, 5, 2, 7, 1, 1),
}
SECOND = {
    Q: (24, 16, 7, 20),
    CONV: (12, 8, 1, 0.5, 3, 3),
    WIDE: (3, 40, 2, 2),
    ONLY_B: (6, 6, 3, 3),
}


def dense(adapter, layer):
    if layer not in adapter.alphas:
        return np.zeros((1, 1))
    a, b = (adapter.weights[f"{layer}.lora_{end}.weight"].astype(float) for end in "AB")
    return adapter.alphas[layer] / len(a) * b.reshape(len(b), -1) @ a.reshape(len(a), -1)


def pair(seed):
    return random_adapter(seed, FIRST), random_adapter(seed + 100, SECOND)


@pytest.mark.parametrize("seed", range(5))
def test_a_diff_equals_the_dense_one(seed):
    a, b = pair(seed)
    found = tb.diff(a, b)
    assert [layer.name for layer in found.layers] == [ONLY_A, ONLY_B, Q, CONV, WIDE]
    sums = np.zeros(4)
    for layer in found.layers:
        x, y = dense(a, layer.name), dense(b, layer.name)
        sums += (own := [(x * x).sum(), (y * y).sum(), np.square(x - y).sum(), (x * y).sum()])
        cosine = own[3] / (np.sqrt(own[0] * own[1]) or 1)
        numbers = layer.norm_a, layer.norm_b, layer.distance, layer.cosine
        assert numbers == pytest.approx([*np.sqrt(own[:3]), cosine], rel=1e-10)
    total, expected = found.total, [*np.sqrt(sums[:3]), sums[3] / np.sqrt(sums[0] * sums[1])]
    assert (total.norm_a, total.norm_b, total.distance, total.cosine) == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(20))
def test_two_factorisations_of_one_update_are_at_distance_zero(seed):
    a = random_adapter(seed, {Q: (24, 16, 4, 2)})
    down, up = a.matrices(Q)
    mixing = np.random.default_rng(seed).standard_normal((6, 4))  # of a larger rank, too
    factors = {"A": 100 * mixing @ down, "B": up @ np.linalg.pinv(mixing) / 100 / 4}
    weights = {f"{Q}.lora_{end}.weight": x.astype(np.float32) for end, x in factors.items()}
    (layer,) = tb.diff(a, replace(a, weights=weights, alphas={Q: 12.0})).layers
    assert (layer.distance, layer.cosine) == (0, 1)


def test_a_tiny_change_is_still_measured():
    a = pair(0)[0]
    total = tb.diff(a, tb.scale(a, 1 + 2**-14)).total
    assert total.distance / total.norm_a == pytest.approx(2**-14, rel=1e-3)


@pytest.mark.parametrize("weights", [None, [0.3, -2], [0, 1]])
def test_a_merge_is_the_weighted_sum(weights):
    a, b = pair(1)
    merged, (x, y) = tb.merge([a, b], weights), weights or (1, 1)
    assert merged.alphas.keys() == FIRST.keys() | SECOND.keys()
    for layer in merged.alphas:
        assert np.allclose(
            dense(merged, layer), x * dense(a, layer) + y * dense(b, layer), atol=1e-5
        )
    assert merged.weights[f"{CONV}.lora_A.weight"].shape == (7, 8, 3, 3)
    assert tb.diff(tb.merge([a, a], [1, -1]), a).total.norm_a == 0


@pytest.mark.parametrize("rank", [1, 3, 5, 99])
def test_a_resize_is_the_truncated_svd_and_reports_its_error(rank):
    a = pair(2)[0]
    small, error = tb.resize(a, rank)
    lost = whole = 0
    for layer in FIRST:
        u, values, vt = np.linalg.svd(dense(a, layer), full_matrices=False)
        assert np.allclose(dense(small, layer), u[:, :rank] * values[:rank] @ vt[:rank], atol=1e-5)
        assert small.rank(layer) <= min(rank, a.rank(layer))
        lost, whole = lost + np.square(values[rank:]).sum(), whole + np.square(values).sum()
    assert error == pytest.approx(np.sqrt(lost / whole), abs=1e-6)


def test_singular_values_and_effective_rank():
    a, b = pair(3)
    expected = np.linalg.svd(dense(b, CONV) - dense(a, CONV), compute_uv=False)[:7]
    assert singular_values([a, b], [-1, 1], CONV) == pytest.approx(expected)
    assert not singular_values([a, a], [-1, 1], CONV).any()
    assert [effective_rank(np.array(v)) for v in ([3.0, 3, 3, 0], [0.0])] == pytest.approx([3, 0])
    assert effective_rank(np.array([2.0, 1, 1])) == pytest.approx(2**1.5)


def test_blocks_are_scaled_and_muted_and_the_original_is_left_alone():
    a = pair(4)[0]
    scaled = tb.scale(a, 2, {"up_blocks": 0.5, "up_blocks.10": 0, "mid_block": -1})
    for layer, factor in {Q: -2, CONV: 1, WIDE: 0, ONLY_A: 2}.items():
        assert np.allclose(dense(scaled, layer), factor * dense(pair(4)[0], layer))
    assert tb.diff(a, pair(4)[0]).total.distance == 0


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda a: tb.diff(a, random_adapter(0, {Q: (8, 8, 1, 1)})), r"to_q is \(24, 16\) in one"),
        (lambda a: tb.merge([replace(a, family="sd"), replace(a, family="sdxl")]), "is for sdxl"),
        (lambda a: tb.merge([a, random_adapter(0, {"x_embedder": (8, 8, 1, 1)})]), "for a UNet"),
        (lambda a: tb.merge([a, a], 0.5), "give a list"),
        (lambda a: tb.scale(a, blocks=["mid_block"]), "give a factor for each"),
        (lambda a: tb.scale(tb.resize(a, 1)), "resize gives an adapter and its error"),
        (lambda a: tb.merge([a, a], [1]), "2 adapters need as many weights"),
        (lambda a: tb.merge([a], [float("nan")]), "not nan"),
        (lambda a: tb.merge(a, a), "give a list"),
        (lambda a: tb.merge([]), "no adapters"),
        (lambda a: tb.resize(a, 0), "from 1 up"),
        (lambda a: tb.resize(a, 2.5), "whole number"),
        (lambda a: tb.scale(a, 1e40), "within"),
        (lambda a: tb.scale(a, blocks={"mid_blok": 0}), "nearest valid names are mid_block"),
    ],
)
def test_what_cannot_be_done_says_why(call, cause):
    with pytest.raises(tb.TunebookError, match=cause):
        call(pair(0)[0])


@pytest.mark.parametrize(
    ("stage", "block", "kind"),
    [
        ("transformer_blocks.3", "transformer_blocks.3", "attn.to_out.0"),
        ("transformer_blocks.12", "transformer_blocks.12", "ff.net.0.proj"),
        ("mid_block", "mid_block.attentions.0.transformer_blocks.9", "ff.net.2"),
        ("up_blocks.1", "up_blocks.1.upsamplers.0", "conv"),
        ("text_encoder_2", "text_encoder_2.text_model.encoder.layers.0", "mlp.fc1"),
    ],
)
def test_a_name_splits_into_its_block_and_its_layer(stage, block, kind):
    assert (names.stage(f"{block}.{kind}"), names.split_parts(f"{block}.{kind}")) == (
        stage,
        (block, kind),
    )


def test_the_commands(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    a, b = pair(5)
    tb.save_adapter(a, "a.safetensors", "kohya"), tb.save_adapter(b, "b", "peft")
    assert capsys.readouterr().out == ""

    def command(line, status=0):
        assert main(line.split()) == status
        return "".join(capsys.readouterr())

    layers = json.loads(command("diff a.safetensors b --json"))["layers"]
    assert [list(layer) for layer in layers] == [
        ["name", "norm_a", "norm_b", "distance", "cosine"]
    ] * 5
    distances = [np.linalg.norm(dense(a, x["name"]) - dense(b, x["name"])) for x in layers]
    assert [layer["distance"] for layer in layers] == pytest.approx(distances)
    assert f"{np.linalg.norm(distances):.4g}" in command("diff a.safetensors b").splitlines()[-1]

    command("merge a.safetensors b --weights 0.5 -1 --out m.safetensors")
    assert np.allclose(
        dense(tb.load_adapter("m.safetensors"), Q), dense(a, Q) / 2 - dense(b, Q), atol=1e-5
    )
    assert f"The error is {tb.resize(b, 2)[1]:.1%}" in command("resize b r --rank 2 --format peft")
    assert tb.diff("r", tb.resize(b, 2)[0]).total.distance == 0
    command("scale b s --by 2 --block up_blocks=0.25 --mute up_blocks.2")
    norms = {layer.name: layer.norm_b / layer.norm_a for layer in tb.diff(b, "s").layers}
    assert norms == pytest.approx({ONLY_B: 2, Q: 2, CONV: 0, WIDE: 0.5})

    before = snapshot(tmp_path)
    for line in ("resize s s --rank 1", "merge b m.safetensors --out ./m.safetensors"):
        assert "is where this adapter came from" in command(line, 1)
    with pytest.raises(tb.TunebookError, match="is where this adapter came from"):
        tb.save_adapter(tb.scale("m.safetensors", 0), "m.safetensors")
    assert snapshot(tmp_path) == before
