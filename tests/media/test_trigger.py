"""The trigger word: in every caption that is trained, and in an export only if it was."""

import pytest
from safetensors import safe_open

import tunebook as tb

CAPTIONS = {
    "a [trigger] asleep": "a sks asleep",
    "[TRIGGER] and [trigger]": "sks and sks",
    "my sks, wet": "my sks, wet",
    "he asks for sksë": "sks, he asks for sksë",
    "": "sks",
}


def named(run, tmp_path):
    file = run.export(tmp_path / f"{run.folder.name}.safetensors", "kohya")
    return safe_open(file, "numpy").metadata()["modelspec.trigger_phrase"]


def test_it_fills_its_place_or_starts_the_caption(tune, photos, tmp_path):
    for number, text in enumerate(CAPTIONS):
        (photos / f"{number}.txt").write_text(text)
    options = {"steps": 5, "batch_size": 1, "preview_every": 5}
    run = tb.fit(tune("sd15", trigger="sks", preview_prompts=["[trigger] in snow"], **options))
    assert {run.batch(step).captions[0] for step in range(1, 6)} == set(CAPTIONS.values())
    assert named(run, tmp_path) == "sks"

    for number, text in enumerate(CAPTIONS.values()):
        (photos / f"{number}.txt").write_text(text)
    typed = tb.fit(tune("sd15", "typed", preview_prompts=["sks in snow"], **options))
    assert (typed.metrics()["loss"] == run.metrics()["loss"]).all()
    assert (typed.samples() == run.samples()).all()


def test_a_placeholder_with_no_trigger_is_warned_of(tune, photos):
    (photos / "2.txt").write_text("a [trigger] asleep")
    (warning,) = tb.plan(tune("sd15")).warnings
    assert warning.endswith("set `trigger`:\n  2.png")


def test_another_trigger_is_another_run(configure):
    tb.fit(configure(trigger="sks", steps=1))
    with pytest.raises(tb.TunebookError, match="trigger was 'sks' and is now 'ohwx'"):
        tb.fit(configure(trigger="ohwx"))


def test_an_export_names_a_prompt_only_if_it_was_trained(configure, photos, tmp_path):
    assert named(tb.fit(configure("unused", prompt="sks", steps=1)), tmp_path) == "caption 0"
    assert named(tb.fit(configure("within", prompt="caption", steps=1)), tmp_path) == "caption"
    (photos / "0.txt").unlink()
    assert named(tb.fit(configure("used", prompt="sks", steps=1)), tmp_path) == "sks"
