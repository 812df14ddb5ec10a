"""Every control of every instrument. What it then shows is what the plain function draws."""

import re
import shutil

import numpy as np
import pytest

import tunebook as tb
from tests import stock
from tests.helpers import ON_MLX, random_adapter, save_photo, save_photos, until
from tunebook.launch import sampler
from tunebook.store import pictures
from tunebook.views.runs import runs_figure
from tunebook.widgets import blocks

V = tb.views


def test_the_dataset_browser(handle, tmp_path):
    folder = save_photos(tmp_path / "many", range(120))
    save_photo(folder / "tall.png", 7, (30, 60))
    (folder / "zero.png").touch()
    (folder / "020.txt").write_text("a needle")
    panel = handle(tb.explore.dataset(folder))
    assert panel.shows("dataset", V.plot_dataset(folder))
    panel["Page"] = 3
    panel["Next page"].click(), panel["Next page"].click(), panel["Previous page"].click()
    assert panel.shows("dataset", V.plot_dataset(folder, 4))
    panel["Search"] = "NEEDLE"
    assert panel.shows("dataset", V.plot_dataset(folder, search="needle"))
    panel["Search"] = ""
    panel["Read all"].click()
    until(lambda: len(panel["Show"].options) == 7)
    panel["Show"] = "352 × 736: 1"
    assert panel.shows("dataset", V.plot_dataset(folder, show=(352, 736)))
    panel["Show"], panel["Crop to"] = "near-duplicates", "512 × 512"
    assert panel.shows(
        "dataset", V.plot_dataset(folder, show="near-duplicates", resolution=(512, 512))
    )
    assert panel.says("looks like 007.png")
    assert panel.unused() == {"Clip", "Window"}  # which are hidden, with no clips

    unread = handle(tb.explore.dataset(folder))
    unread["Show"] = "dropped"
    assert unread.says("is empty; replace or remove it")


def test_the_batch_viewer(handle, configure):
    run = tb.fit(configure(batch_size=34, steps=3, evaluate_every=0, preview_every=0))
    panel = handle(tb.explore.batch(run, 2))
    assert panel.shows("batch", V.plot_batch(run, 2))
    assert panel.says(f"{run.batch(2).losses[0]:.3g}")
    panel["Next page"].click(), panel["Previous page"].click()
    panel["Page"], panel["follow"] = panel["Page"].value + 1, True
    assert panel.shows("batch", V.plot_batch(run, 3, page=2))
    panel["Batch of step"] = 2
    panel["Next step"].click(), panel["Previous step"].click(), panel["Previous step"].click()
    assert panel.shows("batch", V.plot_batch(run, 1, page=2))
    assert not panel.unused()
    with pytest.raises(tb.TunebookError, match="no batch at step 9; the nearest are 1, 2, 3"):
        tb.explore.batch(run, 9)


def test_the_loss_explorer_opens_a_spike_and_grows_with_the_run(handle, configure):
    run = tb.fit(configure())
    panel = handle(tb.explore.loss(run))
    assert tb.explore.loss(str(run.folder)) is panel.instrument
    spike = int(run.metrics()["loss"].argmax()) + 1
    panel[f"Step {spike}"].click()
    assert panel.shows("batch", V.plot_batch(run, spike))
    assert panel["Smoothing"].label == "automatic"
    panel["Steps"], panel["Smoothing"], panel["log scale"] = (2, 6), "5 steps", True
    assert panel.shows("training", V.plot_training(run, 2, smoothing=5, log=True))
    tb.resume(run, steps=9)
    assert panel.shows("training", V.plot_training(run, 2, smoothing=5, log=True))
    assert (panel["Steps"].value, panel["Batch of step"].value) == ((2, 9), spike)
    panel["Steps"] = 3, 4
    assert panel.shows("training", V.plot_training(run, 3, 4, smoothing=5, log=True))


def test_the_ranking(handle, configure, tmp_path, monkeypatch):
    run = tb.fit(configure(data=save_photos(tmp_path / "many", range(14)), batch_size=7))
    panel = handle(tb.explore.ranking(run))
    panel["Next page"].click(), panel["Previous page"].click()
    panel["Page"], panel["Steps"] = panel["Page"].value + 1, (1, 4)
    assert panel.shows("ranking", V.plot_ranking(run, 2, first_step=1, last_step=4))
    panel["Steps"], ranks = (0, 6), run.ranking()
    for order, chosen in {
        "easiest first": ranks[::-1],
        "flagged": [r for r in ranks if r.flags],
    }.items():
        panel["Show"] = order
        assert panel.shows("ranking", V.ranking.ranking_figure(run, ranks, chosen, 1))
    assert not panel.unused()


@pytest.mark.slow
def test_the_checkpoint_picker_draws_what_training_would_have(handle, configure, photos):
    run, full = (tb.fit(configure(f"{n}", preview_every=n, preview_count=5)) for n in (6, 2))
    pictures.samples_path(run.folder, 0).unlink()
    pictures.samples_path(run.folder, 2).write_bytes(b"cut short")
    shutil.rmtree(photos)
    panel = handle(tb.explore.checkpoints(run))
    panel["Sample more"].click()
    until(lambda: run.sample_steps() == [0, 2, 4, 6])
    assert all(np.array_equal(run.samples(step), full.samples(step)) for step in (0, 2, 4))
    assert panel.shows("checkpoints", V.plot_checkpoints(run))
    until(lambda: panel["Sample more"].disabled)
    panel["Next page"].click(), panel["Previous page"].click()
    panel["Page"], panel["Steps"], panel["nearest picture"] = panel["Page"].value + 1, (3, 5), False
    expected = V.plot_checkpoints(run, 2, first_step=3, last_step=5, nearest=False)
    assert panel.shows("checkpoints", expected)
    assert not panel.unused()


def test_the_adapter_diff(handle, configure, tmp_path):
    run = tb.fit(configure())
    panel, layer = handle(tb.explore.adapters(run)), "mid_block.attentions.0.to_k"
    assert panel.shows("diff", V.plot_diff(run.adapter(2), run))
    panel["A"], panel["Norm of"], panel["Layer"] = "run, step 4", "A", layer
    assert panel.shows("drift", V.plot_drift(run))
    panel["drift of this layer"] = True
    tb.resume(run, steps=8)
    assert panel.shows("diff", V.plot_diff(run.adapter(4), run.adapter(8), norm="a"))
    assert panel.shows("spectrum", V.plot_spectrum(run.adapter(4), run, layer=layer))
    assert panel.shows("drift", V.plot_drift(run, layer=layer))
    panel["B"] = "run, step 4"
    assert panel.shows("diff", V.plot_diff(run.adapter(4), norm="a"))
    assert not panel.unused()

    whole = run.checkpoints()[8].read_bytes()
    run.checkpoints()[8].write_bytes(whole[:-100])
    panel["B"] = "run, newest"
    assert panel.shows("diff", V.plot_diff(run.adapter(4), run.adapter(6), norm="a"))
    run.checkpoints()[8].write_bytes(whole)

    files = [run.export(tmp_path / name, name, step) for name, step in (("peft", 2), ("kohya", 8))]
    assert handle(tb.explore.adapters(*files)).shows("diff", V.plot_diff(*files))
    assert handle(tb.explore.adapters(run, files[0])).shows("diff", V.plot_diff(run, files[0]))


def test_the_comparison(handle, configure):
    runs = [tb.fit(configure(f"all/{rank}", rank=rank)) for rank in (2, 10, 1)]
    runs.sort(key=lambda run: run.config.rank)
    panel = handle(tb.explore.runs(runs[0].folder.parent))
    panel["Along"], panel["log scale"] = "minutes", True
    assert panel.shows("runs", V.plot_runs(runs, x="minutes", log=True))
    shutil.rmtree(runs[0].folder)
    assert panel.shows("runs", runs_figure(runs, [1, 2], "minutes", True))
    for number in (1, 3, 2):
        panel[f"run {number}"] = False
        left = {1: [1, 2], 3: [1], 2: []}[number]
        assert panel.shows("runs", runs_figure(runs, left, "minutes", True))
    assert not panel.unused()


@pytest.fixture
def drawn(monkeypatch):
    """The samples that the block sliders show now."""
    latest, figure = {}, blocks.blocks_figure
    monkeypatch.setattr(
        blocks, "blocks_figure", lambda groups: latest.update(groups) or figure(groups)
    )
    return latest


@pytest.mark.parametrize(
    "backend", [pytest.param("torch", marks=pytest.mark.slow), pytest.param("mlx", marks=ON_MLX)]
)
def test_block_sliders_draw_what_diffusers_draws_with_that_mix(
    handle, tune, drawn, tmp_path, backend
):
    run = tb.fit(tune("flux-schnell", preview_every=4, learning_rate=0.1))
    panel = handle(tb.explore.blocks(run, backend=backend))

    def near(ours, theirs):
        return np.abs(ours.astype(int) - theirs).max() <= 1

    assert near(drawn["base model"], run.samples(0))
    assert near(drawn["whole adapter"], run.samples(4))
    panel["All to 0"].click()
    until(lambda: np.array_equal(drawn["these sliders"], drawn["base model"]), 30)
    panel["All to 1"].click()
    panel["block.0"], panel["single.1"], panel["strength"] = 0, 2, 0.8
    panel["Seed"], panel["Prompt"] = 5, "a new prompt"
    mix = {"transformer_blocks.0": 0, "single_transformer_blocks.1": 2}
    assert tb.diff(panel.instrument.adapter, tb.scale(run, 0.8, mix)).total.distance == 0

    pipeline = stock.load(run.config.model)
    pipeline.load_lora_weights(tb.save_adapter(panel.instrument.adapter, tmp_path / "mix"))
    expected = stock.draw(pipeline, "a new prompt", 5, (32, 32), 2, run.config.preview_guidance)
    until(lambda: near(drawn["these sliders"][0], expected) or panel.instrument.message.value, 20)
    assert not panel.instrument.message.value
    assert not near(drawn["whole adapter"][0], expected)
    assert all(re.fullmatch(r"(block|single)\.\d", label) for label in panel.unused())


@pytest.mark.slow
def test_block_sliders_take_a_foreign_file_and_its_model(handle, configure, drawn, model, tmp_path):
    run = tb.fit(configure())
    file = run.export(tmp_path / "kohya", "kohya")
    keys = {"preview_count": 2, "preview_steps": 2, "blocks": ["up_blocks.0-1"]}
    panel = handle(tb.explore.blocks(file, model=model, **keys))
    assert np.abs(drawn["whole adapter"].astype(int) - run.samples()).max() <= 1
    assert panel["up_blocks.0-1"].value == 1
    sampler._helper._process.kill()  # the next move starts another
    sampler._helper._process.wait()
    panel["up_blocks.0-1"] = 0
    until(lambda: not np.array_equal(drawn["these sliders"], drawn["whole adapter"]))
    with pytest.raises(tb.TunebookError, match=r"this model has no layer up_blocks\.9"):
        tb.explore.blocks(random_adapter(0, {"up_blocks.9.to_q": (4, 4, 1, 1)}), model=model)
    with pytest.raises(tb.TunebookError, match=r"this adapter has up_blocks\.0-1"):
        tb.explore.blocks(run, blocks=["up_blocks.7"])


def test_names_and_captions_stay_text_and_a_still_picture_comes_along(handle, tune, photos):
    caption = r"=1+1 <img src=x> $\frac$"
    save_photo(photos / r"=<i>$\x$.png", 7, (40, 30))
    runs = [
        tb.fit(tune("sd15", rf"<u>$\y${n}", prompt=caption + n, batch_size=4, preview_every=4))
        for n in "12"
    ]
    step = next(s for s in range(1, 5) if any("=" in path for path in runs[0].batch(s).paths))
    E = tb.explore
    with_text = E.dataset(runs[0]), E.batch(runs[0], step), E.runs(runs)
    for instrument in (
        *with_text,
        *(each(runs[0]) for each in (E.ranking, E.checkpoints, E.adapters)),
    ):
        panel = handle(instrument)
        assert instrument.message.value == ""
        assert instrument._repr_mimebundle_()["image/png"].startswith(b"\x89PNG")
        assert not re.search("<(img|i|u)[ >]", panel.html())
        assert "$" not in re.sub("<pre.*?</pre>", "", panel.html(), flags=re.S)
        assert instrument not in with_text or panel.says(caption)
