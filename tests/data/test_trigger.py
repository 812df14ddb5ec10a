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


def test_a_placeholder_with_no_trigger_is_refused(tune, photos):
    run = tb.fit(tune("sd15", "plain", steps=1, preview_every=0, evaluate_every=0))
    with pytest.raises(tb.TunebookError, match="has no `trigger`"):
        run.sample(["a [trigger] dog"])
    with pytest.raises(tb.TunebookError, match=r"set `trigger`:\n  preview_prompts"):
        tb.plan(tune("sd15", preview_prompts=["[trigger] in snow"]))
    (photos / "2.txt").write_text("a [trigger] asleep")
    with pytest.raises(tb.TunebookError, match=r"set `trigger`:\n  2\.png"):
        tb.fit(tune("sd15"))
    assert not tb.plan(tune("sd15", trigger="sks")).warnings


@pytest.mark.filterwarnings("ignore:training goes on despite")
@pytest.mark.parametrize("name", ["captions.csv", "metadata.csv", "texts/2.txt"])
def test_a_folder_whose_only_captions_are_not_read_is_refused(tune, configure, photos, name):
    for sidecar in photos.glob("*.txt"):
        sidecar.unlink()
    (photos / "notes.txt").write_text("taken in May")
    assert tb.plan(tune("sd15", trigger="sks")).buckets
    (photos / name).parent.mkdir(exist_ok=True)
    (photos / name).write_text("file_name,words\n2.png,a dog asleep\n")
    with pytest.raises(tb.TunebookError, match=rf"(?s)no file has a caption.*{name}"):
        tb.plan(tune("sd15", trigger="sks"))
    assert tb.plan(tune("sd15", prompt="a dog")).buckets
    assert tb.plan(configure()).buckets  # whose model reads no text


def test_another_trigger_is_another_run(configure):
    tb.fit(configure(trigger="sks", steps=1))
    with pytest.raises(tb.TunebookError, match="trigger was 'sks' and is now 'ohwx'"):
        tb.fit(configure(trigger="ohwx"))


def test_an_export_names_a_prompt_only_if_it_was_trained(configure, photos, tmp_path):
    assert named(tb.fit(configure("unused", prompt="sks", steps=1)), tmp_path) == "caption 0"
    assert named(tb.fit(configure("within", prompt="caption", steps=1)), tmp_path) == "caption"
    (photos / "0.txt").unlink()
    assert named(tb.fit(configure("used", prompt="sks", steps=1)), tmp_path) == "sks"
