"""Whatever a user sets either takes effect or gets a message."""

import pytest

import tunebook as tb
from tests.helpers import snapshot


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"guidance": 3.5}, "guidance = 3.5 has no effect"),
        ({"preview_guidance": 5}, "this model draws without guidance"),
        ({"class_images": 9}, "class_images = 9 has no effect"),
        ({"prior_weight": 0.5}, "there is no class_prompt, class_data or class_word"),
        ({"shard": True}, "shard = True has no effect: there is one worker"),
        ({"ray_address": "auto"}, "ray_address = 'auto' has no effect"),
        ({"gradient_checkpointing": False, "checkpointed_blocks": 1}, "takes its place"),
        ({"learning_rate": 1.0}, "the optimizer's own rate, where 0.006 is usual.*prodigy"),
    ],
)
def test_the_plan_and_the_run_name_a_setting_that_does_not_do_what_it_seems_to(
    configure, given, said
):
    with pytest.raises(tb.TunebookWarning, match=said) as raised:
        tb.fit(configure(**given))
    assert tb.plan(configure(**given)).warnings == [str(raised.value)]


def test_settings_that_take_effect_are_not_named(tune):
    config = tune(
        "flux-dev", guidance=3.5, preview_guidance=5, class_prompt="a dog", prior_weight=2
    )
    assert tb.plan(config).notes == []


def test_the_plan_says_that_two_numbers_are_one_size(configure, tmp_path):
    assert "is one size, 16 wide and 32 high" in repr(tb.plan(configure(resolution=[16, 32])))
    with pytest.raises(ValueError, match="give several sides as `resolutions`"):
        configure(resolution=[512, 768, 1024])


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("lr", "learning_rate"),
        ("network_dim", "rank"),
        ("lora_alpha", "alpha"),
        ("max-train-steps", "steps"),
        ("trigger_word", "trigger"),
        ("reg_data_dir", "class_data"),
        ("mixed_precision", "precision"),
        ("max_train_epochs", "epochs"),
        ("optimizer_type", "optimizer"),
        ("text_encoder_lr", "text_encoder_learning_rate"),
    ],
)
def test_another_trainers_key_is_answered_with_ours(configure, theirs, ours):
    with pytest.raises(ValueError, match=f'unknown key "{theirs}"; here it is "{ours}"'):
        configure(**{theirs: 1})


def test_a_key_that_a_new_name_would_not_mend_is_explained(configure):
    with pytest.raises(ValueError, match='"batch_size" is the whole batch'):
        configure(gradient_accumulation_steps=1)


def test_prompts_that_are_never_trained_or_drawn_are_named(tune):
    said = repr(tb.plan(tune("sd15", prompt="sks", preview_prompts=["a"])))
    assert "has no effect: preview_every is 0" in said
    assert 'prompt "sks" is not trained' in said


def test_a_rank_beside_a_starting_adapter_is_named_and_the_true_one_is_the_default(configure):
    first = tb.fit(configure("first", rank=4, alpha=2, steps=1))
    with pytest.raises(tb.TunebookWarning, match=r"rank = 2 has no effect: .* own rank of 4"):
        tb.fit(configure(start_from=first))
    (warning,) = tb.plan(configure(start_from=first, rank=4, alpha=8, targets="to_q")).warnings
    assert warning.startswith("alpha = 8 applies only to the layers that targets adds")
    assert tb.plan(configure(start_from=first, targets="conv_in")).warnings == []
    table = [{"layers": ["to_q"], "rank": 3}]
    (warning,) = tb.plan(configure(start_from=first, rank=4, targets=table)).warnings
    assert warning.startswith("rank = 3 applies only")
    with pytest.warns(tb.TunebookWarning, match="rank = 2 has no effect"):
        tb.fit(configure(start_from=first, steps=1))
    config = tb.fit(configure(start_from=first, steps=2)).config
    assert (config.rank, config.alpha) == (4, 2)
    assert tb.fit(config.model_copy(update={"steps": 3})).status.step == 3


def test_a_change_to_a_finished_run_is_named_and_nothing_is_touched(tune, photos, tmp_path):
    run = tb.fit(tune("sd15", steps=2))
    before = snapshot(run)
    changes = {
        "preview_prompts = ('a cat',)": lambda: tb.resume(run, preview_prompts=["a cat"]),
        "steps = 1": lambda: tb.fit(tune("sd15", steps=1)),
        "quantize = 4": lambda: tb.start(tune("sd15", steps=2, quantize=4)),
        "keep_checkpoints = 1": lambda: tb.resume(run, keep_checkpoints=1),
        f"data = {tmp_path}/new": lambda: tb.resume(run, data=photos.rename(tmp_path / "new")),
    }
    for said, change in changes.items():
        with pytest.warns(tb.TunebookWarning, match="no steps left") as caught:
            change()
        assert str(caught[0].message).splitlines()[1:-1] == [f"  {said}"]
    assert snapshot(run) == before


def test_what_applies_only_to_another_device_or_back_end_gets_a_message(configure, tune):
    with pytest.warns(tb.TunebookWarning, match="deterministic = False has no effect"):
        tb.fit(configure(deterministic=False, device="cpu", steps=1))
    with pytest.raises(tb.TunebookError, match="MLX has no loss scaling for float16"):
        tb.plan(tune("flux-dev", backend="mlx", precision="float16"))


@pytest.mark.parametrize(
    "key", ["prompt", "trigger", "class_prompt", "preview_prompts", "examples"]
)
def test_a_text_in_the_config_has_a_captions_limit(configure, key):
    text = "dog " * 20_000
    config = configure(**{key: {"0.png": text} if key == "examples" else text})
    for call in (tb.plan, tb.fit):
        with pytest.raises(tb.TunebookError, match=f"{key}.*longer than the limit of 64 KiB"):
            call(config)
