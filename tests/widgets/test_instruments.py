"""Every control of every instrument. What it then saves is what the plain function draws."""

import re
import shutil

import numpy as np
import pytest
import safetensors

import tunebook as tb
from tests import stock
from tests.helpers import ON_MLX, random_adapter, save_photo, save_photos, until, update, words
from tests.views.conftest import plant_spike
from tunebook.launch import sampling_process
from tunebook.runs import samples

V = tb.views


def names(panel):
    return panel.text(".tb-card > b").split("\n")


def test_the_dataset_browser(handle, tmp_path):
    folder = save_photos(tmp_path / "many", range(120))
    save_photo(folder / "tall.png", 7, (30, 60))
    (folder / "zero.png").touch()
    (folder / "020.txt").write_text("a needle")
    panel = handle(tb.explore.dataset(folder))
    panel["Page"] = 4
    assert names(panel) == [f"{n:03}.png" for n in range(45, 60)]
    assert panel.saves(V.plot_dataset(folder, 4))
    panel["Search"] = "NEEDLE"
    assert names(panel) == ["020.png"]
    panel["Search"] = ""
    assert panel["Page"] == "1"
    panel.press("Read all")
    until(lambda: "352 × 736" in panel.text("[name=Show]"))
    panel["Show"] = "352 × 736"
    assert names(panel) == ["tall.png"]
    panel["Show"], panel["Crop to"] = "near-duplicates", "512 × 512"
    assert panel.saves(V.plot_dataset(folder, show="near-duplicates", resolution=(512, 512)))
    assert panel.says("looks like 007.png")
    of_the_workshop = {"Tool", "Undo", "Redo", "Trigger", "Model to train"}
    assert {name for name in panel.unused() if not name.endswith(".png")} == of_the_workshop

    unread = handle(tb.explore.dataset(folder, resolution=768))
    unread["Show"] = "dropped"
    assert unread.says("is empty; replace or remove it")


def test_the_dataset_browser_notices_changed_files_and_what_blocks_training(handle, tmp_path):
    folder = save_photos(tmp_path / "few", range(3))
    panel = handle(tb.explore.dataset(folder))
    assert not panel.find(".tb-error, .tb-blocking")
    before = panel.pictures(".tb-cropped img")
    save_photo(folder / "001.png", 9), (folder / "002.txt").write_text("new words")
    shutil.copy(folder / "002.png", folder / "002 copy.png")  # which sorts before its original
    (folder / "z.png").write_text("not a picture")
    panel.instrument._handle_custom_msg({"seen": panel.instrument.version}, [])
    assert panel.says("new words")
    assert names(panel) == ["z.png", "000.png", "001.png", "002 copy.png", "002.png"]
    assert not np.array_equal(panel.pictures(".tb-cropped img")[1], before[1])
    assert "z.png: " in panel.text(".tb-error")
    assert panel.text(".tb-blocking .tb-badge, .tb-blocking > b") == "Blocks training\nz.png"
    assert "is a duplicate of 002.png" in panel.text(".tb-card:nth-child(4)")
    assert "002 copy.png: is a duplicate of 002.png" in repr(tb.check(folder))


def test_the_dataset_browser_of_a_run_counts_only_real_captions(handle, tune, tmp_path):
    folder = save_photos(tmp_path / "few", range(3))
    (folder / "000.txt").write_text("its own")
    config = tune("sd15", data=folder, prompt="the prompt", steps=1)
    planned, panel = (
        handle(tb.explore.dataset(each)) for each in (tb.plan(config), tb.fit(config))
    )
    assert "3 pictures, 1 with a caption" in panel.text("h4")
    panel["Show"] = "no caption"
    assert names(panel) == ["001.png", "002.png"]
    assert panel.text().count("no caption, so trained with\n“the prompt”") == 2
    save_photo(folder / "later.png", 8)
    panel["Show"] = planned["Show"] = "dropped"
    assert "was added after the run began" in panel.text()
    assert "Files have changed since this plan was made" in planned.text()


def test_the_batch_viewer(handle, trained):
    run = trained(batch_size=34, steps=3, evaluate_every=0, preview_every=0)
    panel = handle(tb.explore.batch(run, 2))
    assert np.array_equal(panel.pictures()[::2], run.batch(2).pixels[:32])
    assert f"loss {run.batch(2).losses[0]:.3g}" in panel.text(".tb-card:first-child")
    panel["Page"], panel["Batch of step"] = 2, ""
    assert panel.saves(V.plot_batch(run, 3, page=2))
    panel["Batch of step"] = -5
    assert np.array_equal(panel.pictures()[::2], run.batch(1).pixels[32:])
    assert not panel.unused()
    for step in (2, 3, 1, 2):  # wherever its slider was left
        assert f"Batch of step {step} " in handle(tb.explore.batch(run, step)).text("h4")
    with pytest.raises(tb.TunebookError, match="no batch at step 9; the nearest are 1, 2, 3"):
        tb.explore.batch(run, 9)


def test_the_loss_explorer_keeps_its_zoom_and_grows_with_the_run(handle, trained):
    run = plant_spike(trained(), spike := 4)
    panel = handle(tb.explore.loss(run))
    assert tb.explore.loss(str(run.folder)) is panel.instrument
    assert panel.charts()[0]["lines"][0]["spikes"][0][0] == spike
    panel["Batch of step"], panel["Steps"] = spike, [2, None]
    panel["Smoothing"], panel["log scale"] = "5 steps", True
    tb.resume(run, steps=9)
    assert panel.saves(V.plot_training(run, 2, smoothing=5, log=True), V.plot_batch(run, spike))
    each, mean = panel.charts(which="detail")[0]["lines"]
    assert each["y"] == pytest.approx(run.metrics()["loss"][1:])
    assert mean["y"][-1] == pytest.approx(run.metrics()["loss"][4:].mean())
    before = panel.instrument._repr_mimebundle_()["image/png"]
    panel.send(set="Hidden lines", value=["each step"])
    assert panel.instrument._repr_mimebundle_()["image/png"] != before
    assert panel.unused() == {"Branch from step"}  # test_branches.py presses it


def test_a_run_that_is_never_evaluated_has_no_empty_chart(handle, trained):
    run = trained(batch_size=34, steps=3, evaluate_every=0, preview_every=0)
    board, loss, runs = map(handle, (run, tb.explore.loss(run), tb.explore.runs([run])))
    for panel in (board, loss, runs):
        assert all(chart["lines"] for chart in panel.charts())
    assert all("evaluate_every is 0, so there is no" in each.text() for each in (board, loss))
    for plot in (V.plot_loss, V.plot_training):
        assert all(axes.lines for axes in plot(run).axes)


def test_the_ranking(handle, configure, tmp_path):
    run = tb.fit(configure(data=save_photos(tmp_path / "many", range(14)), batch_size=7))
    panel = handle(tb.explore.ranking(run))
    panel["Page"], panel["From step"], panel["To step"] = 2, 1, 4
    assert panel.saves(V.plot_ranking(run, 2, first_step=1, last_step=4))
    panel["From step"], panel["To step"], ranks = 0, 6, run.ranking()
    orders = {"easiest first": ranks[:1:-1], "flagged": [rank for rank in ranks if rank.flags]}
    for order, chosen in orders.items():
        panel["Show"] = order
        assert re.findall(r"\d+\.png", panel.text("td b")) == [rank.path for rank in chosen]
        assert panel.text(".tb-number").split() == [f"{rank.ratio:.2f}×" for rank in chosen]
    assert not panel.unused()


@pytest.mark.slow
def test_the_checkpoint_picker_draws_what_training_would_have(handle, configure, photos):
    run, full = (tb.fit(configure(f"{n}", preview_every=n, preview_count=5)) for n in (6, 2))
    samples.path_of(run.folder, 0, ".png").unlink()
    samples.path_of(run.folder, 2, ".png").write_bytes(b"cut short")
    shutil.rmtree(photos)
    panel = handle(tb.explore.checkpoints(run))

    panel.press("Sample more")
    until(lambda: run.sample_steps() == [0, 2, 4, 6])
    assert all(np.array_equal(run.samples(step), full.samples(step)) for step in (0, 2, 4))
    assert panel.saves(V.plot_checkpoints(run))
    until(lambda: panel.text('[data-name="Sample more"][disabled]') == "Sample more")
    panel["Page"], panel["From step"], panel["To step"], panel["nearest picture"] = 2, 3, 5, False
    assert panel.saves(V.plot_checkpoints(run, 2, first_step=3, last_step=5, nearest=False))
    assert np.array_equal(panel.pictures(), [run.samples(0)[4], run.samples(4)[4]])


def test_an_instrument_names_its_run(handle, trained):
    run = trained("slow-rate")
    for explore in (tb.explore.checkpoints, tb.explore.loss, tb.explore.ranking):
        assert "slow-rate" in handle(explore(run)).text("b, h4")


def recorded_step(file):
    with safetensors.safe_open(file, "numpy") as opened:
        return int(opened.metadata()["step"])


def test_the_chosen_checkpoint_is_exported_and_the_file_records_its_step(
    handle, trained, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    run = trained(evaluate_every=2)
    panel = handle(tb.explore.checkpoints(run))
    assert panel["Checkpoint"] == f"step {run.best_step()}"
    panel["Checkpoint"] = "step 2"
    panel.press("Export")
    assert "adapters/run-step-2: loads with peft" in panel.text(".tb-note")
    assert recorded_step("adapters/run-step-2/adapter_model.safetensors") == 2

    panel["Checkpoint"], panel["Format"] = "step 4", "diffusers"
    # The button acts on a field that the page has not been built with yet.
    panel.instrument.set_value("Export to", "mine.safetensors")
    panel.press("Export")
    assert recorded_step("mine.safetensors") == 4
    assert tb.diff("mine.safetensors", run.adapter(4)).total.cosine == pytest.approx(1)
    run.checkpoints()[4].unlink()
    panel.press("Export")
    assert "no checkpoint at step 4" in panel.text(".tb-error")


@pytest.mark.parametrize("format", ["peft", "diffusers", "kohya"])
def test_the_best_step_is_the_one_with_the_lowest_loss(trained, tmp_path, format):
    run = trained(evaluate_every=2)
    lines = (run.folder / "metrics.jsonl").read_text()
    (run.folder / "metrics.jsonl").write_text(lines.replace(repr(run.fixed_loss()[4]), "1e-9"))
    (file,) = (
        tb.Run(run.folder).export(tmp_path / "best", format, step="best").glob("*.safetensors")
    )
    assert recorded_step(file) == 4
    assert tb.diff(file, run.adapter(4)).total.distance < 1e-6 < tb.diff(file, run).total.distance


def test_a_best_step_needs_an_evaluation(trained, tmp_path):
    run = trained(evaluate_every=0, steps=1)
    for step, cause in (("best", "has no best checkpoint"), ("last", 'a number or "best"')):
        with pytest.raises(tb.TunebookError, match=cause):
            run.export(tmp_path / "out", step=step)


def test_the_adapter_diff(handle, trained, tmp_path):
    run = trained()
    panel, layer = handle(tb.explore.adapters(run)), "mid_block.attentions.0.to_k"
    assert "A is run, step 2; B is run, step 6" in panel.text("h4")
    panel["A"], panel["Norm of"], panel["Layer"] = "run, step 4", "A", layer
    panel["drift of this layer"] = True
    tb.resume(run, steps=8)
    a, b = run.adapter(4), run.adapter(8)
    assert panel.saves(
        V.plot_diff(a, b, norm="a"),
        V.plot_spectrum(a, b, layer=layer),
        V.plot_drift(run, layer=layer),
    )
    tips = [cell["data-tip"].split()[-1] for cell in panel.find(f'td[data-value="{layer}"]')]
    x, y = update(a, layer), update(b, layer)
    assert list(map(float, tips[:2])) == pytest.approx(
        np.linalg.norm([x, x - y], axis=(1, 2)), rel=1e-3
    )
    panel["B"] = "run, step 4"
    assert "run, step 4: norm" in panel.text("h4")
    assert not panel.unused()

    whole = run.checkpoints()[8].read_bytes()
    run.checkpoints()[8].write_bytes(whole[:-100])
    panel["B"] = "run, newest"
    assert "B is run, step 6" in panel.text("h4")
    run.checkpoints()[8].write_bytes(whole)

    files = [run.export(tmp_path / name, name, step) for name, step in (("peft", 2), ("kohya", 8))]
    assert "A is peft; B is kohya.safetensors" in handle(tb.explore.adapters(*files)).text("h4")
    assert "A is run, step 8; B is peft" in handle(tb.explore.adapters(run, files[0])).text("h4")


def test_the_comparison(handle, trained):
    runs = [trained(f"all/{rank}", rank=rank) for rank in (2, 10, 1)]
    runs.sort(key=lambda run: run.config.rank)
    panel = handle(tb.explore.runs(runs[0].folder.parent))
    panel["Along"], panel["log scale"] = "minutes", True
    assert panel.saves(V.plot_runs(runs, x="minutes", log=True))
    shutil.rmtree(runs[0].folder)
    until(lambda: set(panel.text("td b").splitlines()) == {"2. 2", "3. 10"})
    for order, names in (("rank", "2. 2\n3. 10"), ("-rank", "3. 10\n2. 2")):
        panel.send(set="Sort by", value=order)
        assert panel.text("td b") == names
    panel.send(set="Hidden lines", value=["3. 10"])
    assert panel.text("td b") == "2. 2"
    assert [line["name"] for line in panel.charts()[0]["lines"]] == ["2. 2", "3. 10"]
    panel.send(set="Hidden lines", value=["3. 10", "2. 2"])
    assert not panel.find("td b, .tb-error")
    assert panel.unused() == {"Sort by", "Metric", "Samples of step"}


def test_the_comparison_shows_samples_of_one_step_and_says_which(handle, trained, configure):
    long, usual = trained("long", steps=12), trained("usual")
    with pytest.raises(tb.TunebookError, match="not finite"):
        tb.fit(diverged := configure("diverged", learning_rate=1e20))
    panel = handle(tb.explore.runs(runs := [long, usual, diverged.out]))
    panel.send(set="Sort by", value="run")

    def captions():
        return panel.text("td .tb-hint, td .tb-warning").split("\n")

    assert captions() == ["samples of step 6", "samples of step 6", "no samples of step 6"]
    assert np.array_equal(panel.pictures(), [*long.samples(6), *usual.samples(6)])
    assert "no samples of step 6" in words(V.plot_runs(runs))
    panel["Samples of step"] = "12"
    assert captions()[:2] == ["samples of step 12", "samples of step 6, not 12"]
    assert np.array_equal(panel.pictures(), [*long.samples(12), *usual.samples(6)])


def drawn(panel):
    """The samples under the block sliders: the base model's, the adapter's and the mix's."""
    return [np.array(panel.pictures(f".tb-card:nth-child({at}) img")) for at in (1, 2, 3)]


@pytest.mark.parametrize(
    "backend", [pytest.param("torch", marks=pytest.mark.slow), pytest.param("mlx", marks=ON_MLX)]
)
def test_block_sliders_draw_what_diffusers_draws_with_that_mix(handle, tune, tmp_path, backend):
    run = tb.fit(tune("flux-schnell", preview_every=4, learning_rate=0.1))
    panel = handle(tb.explore.blocks(run, backend=backend))

    def near(ours, theirs):
        return np.abs(ours.astype(int) - theirs).max() <= 1

    assert near(drawn(panel)[0], run.samples(0))
    assert near(drawn(panel)[1], run.samples(4))
    panel.press("All to 0")
    until(lambda: np.array_equal(drawn(panel)[2], drawn(panel)[0]), 30)
    panel.press("All to 1")
    panel["strength"] = 0.8
    panel["Seed"], panel["Prompt"] = 5, "a new prompt"
    mix = {"transformer_blocks.0": 0, "single_transformer_blocks.1": 2}
    for block, factor in mix.items():
        panel[block] = factor
    assert tb.diff(panel.instrument.adapter, tb.scale(run, 0.8, mix)).total.distance == 0

    pipeline = stock.load(run.config.model)
    pipeline.load_lora_weights(tb.save_adapter(panel.instrument.adapter, tmp_path / "mix"))
    expected = stock.draw(pipeline, "a new prompt", 5, (32, 32), 2, run.config.preview_guidance)
    assert near(drawn(panel)[2][0], expected)
    assert not near(drawn(panel)[1][0], expected)
    assert all(re.fullmatch(r"\w+_blocks\.\d", label) for label in panel.unused())


@pytest.mark.slow
def test_block_sliders_take_a_foreign_file_and_its_model(handle, trained, model, tmp_path):
    run = trained()
    file = run.export(tmp_path / "kohya", "kohya")
    keys = {"preview_count": 2, "preview_steps": 2, "blocks": ["up_blocks.0-1"]}
    panel = handle(tb.explore.blocks(file, model=model, **keys))
    assert np.abs(drawn(panel)[1].astype(int) - run.samples()).max() <= 1
    assert panel["up_blocks.0-1"] == "1"
    sampling_process._process._process.kill()  # the next move starts another
    sampling_process._process._process.wait()
    panel["up_blocks.0-1"] = 0
    until(lambda: not np.array_equal(drawn(panel)[2], drawn(panel)[1]))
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
        assert instrument.failure == ""
        assert instrument._repr_mimebundle_()["image/png"].startswith(b"\x89PNG")
        assert not panel.find("img[src=x], u, i:not(:empty), .tb-error")
        assert instrument not in with_text or panel.says(caption)
