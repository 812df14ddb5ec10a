"""The form, and the plan that it leads to."""

from pathlib import Path

import numpy as np
import pytest

import tunebook as tb
from tunebook.models import parts
from tunebook.views.plan import plan_figure


@pytest.fixture
def form(photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tb.form(data=photos, steps=3, rank=2, resolution=(32, 48))


def test_it_starts_on_a_labelled_stand_in_and_one_field_switches_to_a_real_model(form, tmp_path):
    assert "stand-in with random weights" in form._note.value
    assert form._fields["quantize"].label == "as they are"
    config = form.config
    assert config.model == str(tmp_path / "models/stand-in-flux-dev")
    assert tb.fit(config).samples().shape == (2, 48, 32, 3)

    form._fields["model"].value = "black-forest-labs/FLUX.1-dev "
    assert form._note.value == ""
    changed = {key: value for key, value in form.config if value != getattr(config, key)}
    assert changed == {
        "model": "black-forest-labs/FLUX.1-dev",
        "out": tmp_path / "runs/photos-FLUX.1-dev",
    }


def test_every_field_reaches_the_config(form, tmp_path):
    typed = {"model": "a/b", "data": "~", "prompt": "<b>", "class_prompt": "a dog", "steps": "70"}
    typed |= {"resolution": "512", "quantize": 4, "out": "elsewhere", "trigger": "sks"}
    for key, field in form._fields.items():
        field.value = typed[key]
    assert form.config == tb.Config(**typed, rank=2)
    form._fields["steps"].value = ""
    assert form.config.steps is None


def test_a_bad_field_is_named_as_text_at_once(form):
    form._fields["data"].value = "<i>gone"
    assert "&lt;i&gt;gone: no such folder" in form._note.value
    form._fields["steps"].value = "many"
    assert "steps: Input should be a valid integer" in form._note.value
    with pytest.raises(tb.TunebookError, match="steps: "):
        _ = form.config
    with pytest.raises(tb.TunebookError, match=r'no stand-in for "sd1.5"; .* sd15'):
        tb.sample_model("sd1.5")


def test_a_plan_gives_the_buckets_that_training_uses_and_touches_nothing(
    tune, cache, photos, monkeypatch
):
    (photos / "0.txt").write_text("<$x$> " * 40)
    config = tune("sdxl", steps=5, preview_every=5)
    with monkeypatch.context() as patch:
        patch.setattr(parts, "load", None)
        plan = tb.plan(config)
    assert not config.out.exists()
    assert not any(cache.iterdir())
    assert list(plan.memory) == ["encoding captions", "encoding pictures", "training", "previews"]
    on_disk = sum(file.stat().st_size for file in Path(config.model).glob("text*/*.safetensors"))
    assert plan.memory["encoding captions"] == pytest.approx(on_disk, rel=0.05)
    assert "&lt;$x$&gt;" in plan._repr_html_()
    assert len(plan_figure(plan).subfigs[0].axes[0].images) == 5

    with pytest.warns(tb.TunebookWarning):
        run = tb.fit(config)
    for batch in map(run.batch, range(1, 6)):
        assert set(batch.paths) <= set(plan.buckets[batch.pixels.shape[2:0:-1]])


def test_samples_are_labelled_by_prompt_and_a_row_never_mixes_two(tune):
    run = tb.fit(tune("sd15", preview_every=2, preview_prompts=["$a$", "b"]))
    (axes,) = tb.views.plot_samples(run).axes
    assert [label.get_text() for label in axes.get_yticklabels()] == ["$a$\n0", "b\n0"]
    assert not any(label.get_parse_math() for label in axes.get_yticklabels())
    (axes,) = tb.views.plot_samples(tb.resume(run, steps=8, preview_prompts="c")).axes
    assert [label.get_text() for label in axes.get_xticklabels()] == ["step 6", "step 8"]
    figure = tb.views.plot_batch(run, 1)
    assert "noised latent" in figure.get_suptitle()
    drawn, batch = (
        [image.get_array() for axes in figure.axes for image in axes.images],
        run.batch(1),
    )
    assert all(any(np.array_equal(each, pixels) for each in drawn) for pixels in batch.pixels)
    assert sum(each.shape[:2] == batch.noised.shape[2:] for each in drawn) == len(batch.paths)
