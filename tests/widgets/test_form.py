"""The form, and the plan that it leads to."""

from pathlib import Path

import numpy as np
import pytest

import tunebook as tb
from tests.helpers import save_photos, until
from tests.views.conftest import contents
from tunebook.diffusion import parts
from tunebook.diffusion.views.plan import plan_figure
from tunebook.runs.reader import as_run
from tunebook.views import instrument
from tunebook.views.batch import batch_view
from tunebook.views.samples import samples_gallery


@pytest.fixture
def open_form(photos, handle, tmp_path, monkeypatch):
    """Runs a cell that makes a form, in a new kernel."""
    monkeypatch.chdir(tmp_path)

    def run_the_cell(**values):
        instrument.opened.clear()
        return handle(
            tb.form(**{"data": photos, "steps": 3, "rank": 2, "resolution": (32, 48)} | values)
        )

    return run_the_cell


def test_it_starts_on_a_labelled_stand_in_and_one_field_switches_to_a_real_model(
    open_form, tmp_path
):
    panel = open_form()
    assert "stand-in with random weights" in panel.text(".tb-note")
    assert panel["resolution"] == "32x48"
    config = panel.instrument.config
    assert config.model == str(tmp_path / "models/stand-in-flux-dev")
    assert tb.fit(config).samples().shape == (2, 48, 32, 3)

    panel["model"] = "black-forest-labs/FLUX.1-dev "
    assert not panel.find(".tb-note")
    changed = {
        key: value for key, value in panel.instrument.config if value != getattr(config, key)
    }
    assert changed == {
        "model": "black-forest-labs/FLUX.1-dev",
        "out": tmp_path / "runs/photos-FLUX.1-dev",
    }


def test_little_flux_is_called_a_teaching_model_and_brings_its_own_defaults(open_form):
    panel = open_form(model="little-flux", resolution=None)
    assert "teaching model" in panel.text(".tb-note")
    config = tb.fit(panel.instrument.config).config
    assert (config.resolution, config.batch_size, config.schedule) == (64, 4, "cosine")


def test_every_field_reaches_the_config_its_code_and_the_next_kernel(open_form):
    panel = open_form(targets=[{"layers": "to_q", "rank": 4}])
    texts = {"model": "a/b", "data": "~", "prompt": '<b>"犬"\\'}
    texts |= {"out": "elsewhere", "trigger": "sks", "class_data": "dogs"}
    numbers = {"steps": "1,000", "resolution": "512x768", "learning_rate": "3e-4"}
    for key, typed in (texts | numbers | {"quantize": "4 bits"}).items():
        panel[key] = typed
    assert panel.unused() == {"Train", "Reset"}
    expected = tb.Config(
        **texts, steps=1000, resolution=(512, 768), learning_rate=3e-4, quantize=4, rank=2
    )
    with_targets = tb.Config(**dict(expected) | {"targets": [{"layers": "to_q", "rank": 4}]})
    exec(panel.text(".tb-code"), pasted := {"tb": tb})
    assert panel.instrument.config == pasted["config"] == with_targets
    assert open_form().instrument.config == expected
    assert open_form(steps=7).instrument.config.steps == 7, "a change to the code counts"
    assert open_form(data="others").instrument.config.prompt is None

    panel = open_form()
    panel["steps"] = ""
    assert panel.instrument.config.steps is None
    panel.press("Reset")
    assert (panel["steps"], open_form()["prompt"]) == ("3", "")


@pytest.mark.parametrize(
    ("typed", "size"),
    [
        ("1,024", 1024),
        ("512 × 768", (512, 768)),
        ("512X1,024", (512, 1024)),
        ("(64, 32)", (64, 32)),
    ],
)
def test_ways_to_type_a_resolution(open_form, typed, size):
    panel = open_form(model="a/b")
    panel["resolution"] = typed
    assert panel.instrument.config.resolution == size


@pytest.mark.parametrize(
    ("key", "typed", "advice"),
    [
        *(("steps", each, "Type a whole number") for each in ("many", "1.000", "1,5", "0", "-3")),
        *(("resolution", each, "such as 512x768") for each in ("big", "512x", "1x2x3", "512,768")),
        *(("learning_rate", each, "such as 0.0001") for each in ("0,001", "0", "nan")),
        ("data", "<i>gone", "<i>gone: no such folder"),
        ("data", " ", "Name the folder"),
    ],
)
def test_a_bad_field_gets_a_plain_message_beside_it(open_form, key, typed, advice):
    panel = open_form(model="a/b")
    panel[key] = typed
    assert advice in panel.text(f".tb-field:has([name={key}][aria-invalid]) .tb-warning")
    assert (len(panel.find(".tb-warning")), panel.can_press("Train")) == (1, False)
    with pytest.raises(tb.TunebookError, match=r"cannot be used yet|no such folder"):
        panel.instrument.train()


def test_forms_keep_their_own_typing_and_show_what_a_restart_would(open_form, photos):
    open_form(out="a")["steps"], open_form(out="b")["learning_rate"] = "11", "0.002"
    again = open_form(out="a")
    assert (again["steps"], again["learning_rate"]) == ("11", "")

    first, second = (tb.form(data=photos, steps=steps) for steps in (5, 6))
    first.set_value("prompt", "first"), second.set_value("prompt", "second")
    second.set_value("data", f'"{photos}"')
    config = tb.form(data=photos, steps=5).config
    assert (config.prompt, config.data, config.steps) == ("second", photos, 5)


@pytest.mark.slow
def test_it_starts_no_other_run_while_one_trains_and_forgets_its_zoom(open_form):
    panel = open_form(model="stand-in-sd15", steps=100_000, preview_every=0, warmup_steps=0)
    run = panel.instrument.train()
    until(lambda: "running" in panel.text("b.tb-status"))
    assert panel.instrument.train().folder == run.folder
    panel["learning_rate"] = "0.002"
    panel.instrument.close()
    panel = open_form(model="stand-in-sd15", steps=100_000, preview_every=0, warmup_steps=0)
    assert "running" in panel.text("b.tb-status"), "a new kernel shows it"
    panel["Steps"] = [0, 1]
    panel.press("Train")
    assert "is still training; press Stop" in panel.text(".tb-error")
    panel.press("Stop")
    run.wait(progress=False)
    panel["learning_rate"] = ""
    assert panel.says("Press Train to go on")
    panel["learning_rate"] = "0.002"
    panel["steps"] = "2"
    tb.fit(panel.instrument.config)
    assert panel.says("finished, step 2 of 2")
    assert panel.charts(which="zoom") is None


def test_a_damaged_file_of_kept_values_is_named(open_form, tmp_path):
    (tmp_path / ".tunebook-form.json").write_text('{"a": ')
    with pytest.raises(tb.TunebookError, match=r"\.tunebook-form\.json: is damaged"):
        open_form()
    with pytest.raises(tb.TunebookError, match=r'no stand-in for "sd1.5"; .* sd15'):
        tb.sample_model("sd1.5")


def test_a_change_to_a_finished_run_never_stands_for_its_weights(open_form, tmp_path):
    panel = open_form(model="stand-in-sd15", preview_every=0)
    form, first = panel.instrument, tb.fit(panel.instrument.config)
    assert form.run.folder == first.folder
    assert panel.says("finished, step 3 of 3")
    for key, typed, folder in (
        ("learning_rate", "0.5", "photos-stand-in-sd15-2"),
        ("quantize", "8 bits", "photos-stand-in-sd15-2"),
        ("steps", "2", "photos-stand-in-sd15-2"),
        ("steps", "9", "photos-stand-in-sd15"),  # which extends it
    ):
        panel[key] = typed
        assert form.config.out == tmp_path / "runs" / folder
        with pytest.raises(tb.TunebookError, match="press Train"):
            _ = form.run
        panel.press("Reset")
    panel["steps"] = ""
    assert (form.config.out, form.config.steps) == (first.folder, 1000)  # the default for SD 1.5
    with pytest.raises(tb.TunebookError, match="press Train"):
        _ = form.run
    panel.press("Reset")
    panel["out"], panel["prompt"] = str(first.folder), "another"
    panel.press("Train")
    assert "holds a different run" in panel.text(".tb-error")
    assert "Clear Run folder" in panel.text(".tb-error")
    with pytest.raises(tb.TunebookError, match="prompt was None and is now 'another'"):
        _ = form.run


def test_changed_files_never_stand_for_a_runs_weights(open_form, model, photos, tmp_path):
    panel = open_form(model=model, resolution=None, steps=1, preview_every=0, evaluate_every=0)
    form, first = panel.instrument, tb.fit(panel.instrument.config).folder

    def is_refused_for(cause):
        with pytest.raises(tb.TunebookError, match=f"press Train(.|\n)*{cause}"):
            _ = form.run
        form.refresh()
        return form.config.out.name == f"{first.name}-2" and cause in panel.text(".tb-note")

    (photos / "2.txt").write_text("corrected")
    assert is_refused_for("2.png: the caption changed")
    (photos / "2.txt").write_text("caption 2")
    tb.exclude(photos, "1.png")
    assert is_refused_for("1.png: was excluded")
    (photos / "tunebook-marks.json").unlink()

    (tmp_path / "new").mkdir()
    panel["data"] = str(moved := photos.rename(tmp_path / "new/photos"))
    assert form.run.folder == first
    moved.rename(tmp_path / "aside"), save_photos(moved, range(10, 13))
    assert is_refused_for("010.png: was added")
    second = tb.fit(form.config)
    assert form.run.folder == second.folder != first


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
    assert [row.label for row in samples_gallery(as_run(run)).rows] == ["$a$, seed 0", "b, seed 0"]
    (row,) = samples_gallery(as_run(tb.resume(run, steps=8, preview_prompts="c"))).rows
    assert [heading.text for heading in row.headings] == ["step 6", "step 8"]
    gallery, batch = batch_view(as_run(run), 1), run.batch(1)
    assert "noised latent" in gallery.title
    pictures, latents = zip(*contents(gallery), strict=True)
    assert np.array_equal(pictures, batch.pixels)
    assert {latent.shape[:2] for latent in latents} == {batch.noised.shape[2:]}
