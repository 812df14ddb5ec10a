"""DoRA and LoKr in a diffusion run, against diffusers and peft."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from peft.tuners.lokr.layer import factorization

import tunebook as tb
from tests import stock
from tests.helpers import assert_same_bits, curve, distance
from tunebook.adapters.adapter import Adapter
from tunebook.training import kinds

KINDS = pytest.mark.parametrize("kind", ["dora", "lokr"])
WITH_CONVOLUTIONS = ("to_q", "to_out.0", "conv1", "proj_in", "conv")


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("sd15", {"adapter": "dora", "targets": WITH_CONVOLUTIONS}),
        ("sd15", {"adapter": "lokr", "targets": WITH_CONVOLUTIONS}),
        ("sdxl", {"adapter": "lokr", "targets": WITH_CONVOLUTIONS, "lokr_full_rank": True}),
        ("flux-dev", {"adapter": "dora"}),
        ("flux-dev", {"adapter": "lokr", "lokr_factor": 4}),
        ("flux2-klein", {"adapter": "dora", "targets": ("to_qkv_mlp_proj", "add_q_proj")}),
        ("z-image", {"adapter": "lokr", "lokr_factor": 5}),
        ("qwen-image", {"adapter": "dora"}),
    ],
)
def test_losses_and_gradients_match_a_plain_loop(tune, family, settings):
    stock.assert_matches_a_plain_loop(tb.fit(tune(family, alpha=3, steps=3, **settings)))


def test_sides_are_factorized_as_in_peft():
    for side in (*range(1, 70), 320, 1280, 3072, 15360):
        for factor in (None, 1, 2, 3, 4, 6, 8, 16, 100):
            assert kinds.factorize(side, factor) == factorization(side, factor or -1)


@KINDS
def test_a_run_with_dropout_resumes_and_branches_exactly(configure, stopped_at, tmp_path, kind):
    settings = {"adapter": kind, "lora_dropout": 0.3, "ema_decay": 0.5, "preview_every": 0}
    straight = tb.fit(configure("straight", **settings))
    assert straight.adapter().kind == kind
    stopped_at(configure(**settings), 3)
    assert_same_bits(tb.fit(configure(**settings)), straight)
    branch = straight.branch(3, tmp_path / "branch", progress=False)
    assert distance(branch.adapter().weights, straight.adapter().weights) == 0


@KINDS
def test_a_video_model_learns(film, kind):
    run = tb.fit(film("wan22", adapter=kind, steps=2))
    assert any(layer.startswith("transformer_2") for layer in run.adapter().alphas)
    assert min(run.metrics()["grad_norm"]) > 0


@KINDS
def test_ways_to_save_memory_change_no_bit(tune, kind):
    settings = {"adapter": kind, "lora_dropout": 0.2, "steps": 2, "checkpointed_blocks": 0}
    plain = tb.fit(tune("flux-dev", "plain", **settings))
    saving = settings | {"checkpointed_blocks": 4, "offloaded_blocks": 3}
    with pytest.warns(tb.TunebookWarning, match="saves no memory here"):
        frugal = tb.fit(tune("flux-dev", "frugal", **saving))
    assert distance(frugal.adapter().weights, plain.adapter().weights) == 0


@KINDS
@pytest.mark.parametrize("settings", [{"quantize": 8}, {"precision": "bfloat16"}])
def test_narrow_weights_train_as_whole_ones_do(tune, kind, settings):
    whole, narrow = (
        tb.fit(tune("flux-dev", name, adapter=kind, steps=3, **more))
        for name, more in (("whole", {}), ("narrow", settings))
    )
    for name in ("loss", "grad_norm"):
        assert narrow.metrics()[name] == pytest.approx(whole.metrics()[name], rel=0.1)


@KINDS
@pytest.mark.usefixtures("drawing_here")
def test_a_strength_scales_the_whole_update(tune, kind):
    settings = {"adapter": kind, "targets": WITH_CONVOLUTIONS, "learning_rate": 0.1}
    run = tb.fit(tune("sd15", preview_every=4, **settings))
    grid = run.sample("caption 0", strengths=[0, 0.5, 1], progress=False).pixels.squeeze()
    assert np.abs(grid[0].astype(int) - run.samples(0)[0]).max() <= 1
    assert np.abs(grid[2].astype(int) - run.samples(4)[0]).max() <= 1
    assert np.abs(grid[2].astype(int) - grid[1]).max() > 4

    pipeline, trained = stock.load(run.config.model), run.adapter().weights
    before = {name: weight.clone() for name, weight in pipeline.unet.state_dict().items()}
    for name, weight in stock.add_adapter(pipeline.unet, run.config, WITH_CONVOLUTIONS).items():
        weight.data = torch.tensor(trained[name]).view(weight.shape)
    for layer in run.adapter().alphas:
        (adapted := pipeline.unet.get_submodule(layer)).merge()
        adapted.base_layer.weight.data.lerp_(before[f"{layer}.weight"], 0.5)
    assert np.abs(grid[1] - stock.draw(pipeline, "caption 0", 0, (32, 32), 2, 7.5)).max() < 0.6


@KINDS
def test_start_from_goes_on_in_the_adapters_kind(tune, kind):
    first = tb.fit(tune("sd15", "first", adapter=kind, steps=2, evaluate_every=2))
    later = tb.fit(tune("sd15", start_from=first.folder, rank=None, steps=1, evaluate_every=2))
    assert later.config.adapter == later.adapter().kind == kind
    assert later.fixed_loss()[0] == first.fixed_loss()[first.config.steps]
    with pytest.raises(tb.TunebookError, match="and goes on as one"):
        tb.fit(tune("sd15", "other", start_from=first.folder, adapter="lora"))


def test_a_new_run_is_not_said_to_have_a_kind_that_its_start_overrules(
    configure, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    first = tb.fit(configure(out=None, adapter="dora", steps=1))
    tb.fit(configure(out=None, start_from=first.export(tmp_path / "export"), steps=1))
    told = "".join(capsys.readouterr())
    assert "start_from" in told
    assert "is now 'lora'" not in told


def test_a_dora_on_a_quantised_base_does_not_export_the_rounding_as_its_own(tune):
    run = tb.fit(tune("flux-dev", adapter="dora", quantize=4, steps=1, learning_rate=1e-12))
    assert tb.diff(run, run).total.norm_a < 1e-4


def test_a_dora_goes_by_the_commit_that_it_trained_on(tune, stand_in, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    trained = tb.fit(tune("sd15", adapter="dora", steps=1)).adapter()
    repository = tmp_path / "hub/models--me--sd"
    shutil.copytree(stand_in("sd15"), repository / "snapshots/old")
    shutil.copytree(stand_in("sdxl"), repository / "snapshots/new")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("new")
    stored = replace(trained, base_model="me/sd", pipeline="me/sd@old").to_bytes()
    assert tb.diff(Adapter.from_bytes(stored, "stored"), trained).total.distance == 0


def test_the_plan_counts_what_dropout_keeps(tune):
    plain, dropping = (tb.plan(tune("sd15", lora_dropout=p)).needs["training"] for p in (0, 0.1))
    assert dropping.working > 1.05 * plain.working


def test_class_pictures_are_the_base_models_whatever_the_kind(tune, cache):
    settings = {"class_prompt": "a dog", "class_images": 1, "steps": 1}
    lora = tb.fit(tune("sd15", "lora", **settings)).batch(1).pixels[-1]
    for picture in (cache / "pictures").glob("*"):
        picture.unlink()
    dora = tb.fit(tune("sd15", "dora", adapter="dora", **settings)).batch(1).pixels[-1]
    assert np.array_equal(lora, dora)


def test_dropout_acts_only_in_training_and_leaves_the_users_generator(configure):
    before = torch.get_rng_state()
    plain, dropping = (tb.fit(configure(f"p{p}", lora_dropout=p, steps=3)) for p in (0, 0.5))
    assert torch.equal(torch.get_rng_state(), before)
    assert plain.metrics()["loss"][2] != dropping.metrics()["loss"][2]
    again = tb.fit(configure("again", start_from=dropping.folder, rank=None, steps=1))
    assert again.fixed_loss()[0] == dropping.fixed_loss()[dropping.config.steps]


def test_naming_the_default_kind_is_the_same_run(configure):
    before = curve(tb.fit(configure(steps=1)).folder)
    assert curve(tb.fit(configure(steps=1, adapter="lora", lora_dropout=0)).folder) == before
    with pytest.raises(tb.TunebookError, match="adapter was 'lora' and is now 'dora'"):
        tb.fit(configure(steps=1, adapter="dora"))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"lokr_factor": 4}, 'need adapter = "lokr"'),
        ({"adapter": "dora", "lokr_full_rank": True}, 'need adapter = "lokr"'),
        ({"adapter": "loha"}, "should be 'lora', 'dora' or 'lokr'"),
        ({"adapter": "dora", "backend": "mlx"}, 'adapter = "dora" needs backend = "torch"'),
        ({"lora_dropout": 0.1, "backend": "mlx"}, 'lora_dropout needs backend = "torch"'),
    ],
)
def test_settings_that_cannot_apply_are_refused(tune, settings, cause):
    with pytest.raises((tb.TunebookError, ValueError), match=cause):
        tb.plan(tune("flux-dev", **settings))
