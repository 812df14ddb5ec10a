"""Keeping the prior with a class word in the trigger's place."""

from dataclasses import replace

import pytest
import torch

import tunebook as tb
from tests import shapes, stock
from tests.helpers import assert_same_bits
from tunebook.data.words import without_trigger

PRIOR = {"trigger": "sks", "class_word": "a small dog", "prior_weight": 40, "learning_rate": 0.05}


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("sd15", {"text_encoder_learning_rate": 0.02, "adapter": "dora"}),
        ("flux-dev", {"micro_batch_size": 1}),
        ("qwen-image", {"adapter": "lokr"}),
    ],
)
def test_losses_and_gradients_match_a_plain_loop(tune, family, settings):
    run = tb.fit(tune(family, steps=3, **PRIOR, **settings))
    base, drifts = stock.load(run.config.model), []

    def errors(pipeline, config, batch):
        plain = replace(batch, captions=[c.replace("sks", "a small dog") for c in batch.captions])
        with torch.no_grad():
            prior = stock.residuals(base, config, plain)
        drift = (stock.residuals(pipeline, config, plain) - prior) ** 2
        drifts.append(drift.mean().item())
        return stock.errors(pipeline, config, batch) + 40 * (drift - drift.detach())

    stock.assert_matches_a_plain_loop(run, errors=errors)
    assert run.metrics()["preservation_loss"] == pytest.approx(drifts, rel=1e-2, abs=1e-9)
    assert 40 * drifts[-1] > 1e-3 * run.metrics()["loss"][-1], "it counts"


def test_a_run_resumes_exactly_and_its_fixed_loss_compares_with_any_other(tune, stopped_at):
    settings = PRIOR | {"caption_dropout": 0.5, "evaluate_every": 4, "evaluation_draws": 2}
    straight = tb.fit(tune("sd15", "straight", **settings))
    stopped_at(tune("sd15", **settings), 1)
    assert_same_bits(tb.fit(tune("sd15", **settings)), straight)
    plain = {"trigger": "sks", "evaluate_every": 4, "evaluation_draws": 2, "rank": None}
    later = tb.fit(tune("sd15", "later", start_from=straight.folder, steps=1, **plain))
    assert later.fixed_loss()[0] == straight.fixed_loss()[straight.config.steps]


@pytest.mark.slow
@pytest.mark.usefixtures("drawing_here")
def test_on_little_flux_each_kind_learns_the_fox_and_a_class_word_keeps_the_square(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    given = {"model": tb.sample_model("little-flux"), "data": tb.sample_data("mascot")}
    given |= {"trigger": "sks fox", "steps": 200, "checkpoint_every": 0}
    given |= {"evaluate_every": 0, "preview_every": 0}
    unseen = ["a sks fox on a green background", "a sks fox on a black background"]
    squares = {}
    for name, settings in {
        "lora": {"class_word": "square"},
        "dora": {"adapter": "dora"},
        "lokr": {"adapter": "lokr", "lokr_factor": 4},
    }.items():
        run = tb.fit(tb.Config(out=f"runs/{name}", **given, **settings), progress=False)
        scores = run.scores(unseen, seeds=[0, 1], text_model="", progress=False)
        assert scores[200]["likeness"] > scores[0]["likeness"] + 0.1
        drawn = run.sample("a blue square on a white background", seeds=range(4), progress=False)
        squares[name] = [shapes.seen(each) for each in drawn.pixels].count(
            ("blue", "square", "white")
        )
    assert (squares["lora"], squares["dora"]) == (4, 0)
    assert tb.compare("runs", "likeness").dataframe()["likeness"].min() > scores[0]["likeness"]


def test_the_plan_counts_the_second_pass(tune):
    without, kept = (tb.plan(tune("sd15", **each)).needs["training"] for each in ({}, PRIOR))
    assert kept.working == pytest.approx(2 * without.working, rel=0.01)


@pytest.mark.parametrize(
    ("caption", "expected"),
    [
        ("sks, on grass", "dog, on grass"),
        ("a photo of sks dog", "a photo of dog"),
        ("sks asks sks doggo", "dog asks dog doggo"),
    ],
)
def test_the_class_word_takes_the_triggers_place(caption, expected):
    assert without_trigger(caption, "sks", "dog") == expected


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"trigger": None}, "takes the place of `trigger`"),
        ({"class_word": "sks"}, "is the trigger itself"),
        ({"class_prompt": "a dog"}, "both keep the prior"),
    ],
)
def test_settings_that_cannot_apply_are_refused(tune, settings, cause):
    with pytest.raises(tb.TunebookError, match=cause):
        tb.plan(tune("sd15", **PRIOR | settings))
