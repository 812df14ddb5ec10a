"""Each figure shows the run's own numbers."""

import re
import shutil
import warnings

import numpy as np
import pytest
from PIL import Image

import tunebook as tb
from tests.helpers import FIXTURES, random_adapter, save_photo, update, words
from tests.views.conftest import pictures_in, plant_spike
from tunebook.data.samples import encode_strip, strip_labels
from tunebook.runs import samples
from tunebook.runs.reader import as_run
from tunebook.views.adapters import drift, drift_charts, heat_maps, spectrum_chart
from tunebook.views.loss import training_charts
from tunebook.views.runs import runs_charts
from tunebook.views.settings import differences

V = tb.views
OF_A_RUN = (
    V.plot_dataset,
    V.plot_training,
    V.plot_ranking,
    V.plot_checkpoints,
    V.plot_drift,
    V.plot_runs,
)


def points(line):
    return dict(zip(line.x.tolist(), line.y.tolist(), strict=True))


def test_the_training_curves_zoom(trained):
    run = plant_spike(trained(steps=12), 7)
    training, fixed, timestep, gradient, rate = training_charts(as_run(run), 5, 10, 3, log=False)
    numbers = run.metrics()
    for chart, key in ((training, "loss"), (gradient, "grad_norm"), (rate, "learning_rate")):
        assert points(chart.lines[0]) == dict(enumerate(numbers[key][4:10], 5))
    assert training.lines[1].y[0] == pytest.approx(numbers["loss"][2:5].mean())
    assert fixed.lines[0].x.tolist() == [3, 6, 9, 12]
    early = [np.median(numbers[key][4:6]) for key in ("timestep", "example_loss")]
    assert list(points(timestep.lines[0]).items()) == [tuple(early)]

    figure = V.plot_training(run, 5, 10, smoothing=3)
    drawn = {axes.get_title("left"): axes for axes in figure.axes}
    for chart in (training, gradient, rate):
        assert dict(drawn[chart.title].lines[0].get_xydata()) == points(chart.lines[0])
        assert drawn[chart.title].get_xlim() == pytest.approx((4.9, 10.1))
    assert drawn[training.title].texts[0].get_text() == "7"
    losses = run.fixed_loss()  # of which the legend has only those in view
    assert f"training pictures: {losses[9]:.3g} ({losses[9] / losses[6] - 1:+z.0%})" in words(
        figure
    )
    low, high = drawn[gradient.title].get_ylim()
    assert 0 < numbers["grad_norm"][4:10].min() - low < np.ptp(numbers["grad_norm"][4:10]) < high


def test_checkpoints_stand_beside_the_base_model_and_a_copy_is_marked(tune, tmp_path):
    held = save_photo(tmp_path / "held/a.png", 9).parent
    keys = {"held_out": held, "prompt": "x", "preview_prompts": ["a cat", "a dog"], "steps": 14}
    run = tb.fit(tune("sd15", **keys, preview_every=2, evaluate_every=1, checkpoint_every=1))
    path, batch = samples.path_of(run.folder, 14, ".png"), run.batch(1)
    copy = np.asarray(Image.fromarray(batch.pixels[0]).resize((32, 32)))
    path.write_bytes(
        encode_strip(np.stack([run.samples(14)[0], copy[:, ::-1]]), strip_labels(path))
    )
    figure = V.plot_checkpoints(run)
    said, losses = words(figure), run.held_out_loss()
    best = min(run.checkpoints(), key=losses.get)
    assert f"★ best\nstep {best}\nheld-out {losses[best]:.4g}" in said
    assert f"base model\nheld-out {losses[0]:.4g}" in said
    assert re.findall(".*, seed .*", said) == ["a cat, seed 0", "a dog, seed 0"]
    assert said.count("a copy") == 1
    assert f"{batch.paths[0]}\n100%: a copy" in said
    assert np.array_equal(pictures_in(figure)[0], run.samples(0)[0])

    tb.resume(run, steps=16, preview_prompts=["a dog", "a fish"])
    figure = V.plot_checkpoints(run, nearest=False, first_step=14)
    assert np.array_equal(pictures_in(figure)[0], run.samples(0)[1])
    assert words(figure).count("not sampled") >= 2


def test_the_heat_map_the_spectrum_and_the_drift(trained):
    run = trained()
    a, middle, b = map(run.adapter, (2, 4, 6))
    block, kind = "mid_block.attentions.0", "to_out.0"
    x, between, y = (update(each, f"{block}.{kind}") for each in (a, middle, b))
    norm = np.linalg.norm
    heat = heat_maps(tb.diff(a, run))
    cells = [
        one.values[heat.blocks.index(block), heat.layer_types.index(kind)] for one in heat.maps
    ]
    cosine = (x * y).sum() / norm(x) / norm(y)
    assert cells == pytest.approx([norm(y), norm(x - y), cosine], rel=1e-5)
    assert np.isfinite(heat.maps[0].values).sum() == len(a.alphas)
    figure = V.plot_diff(a, run)
    for image, one in zip(pictures_in(figure), heat.maps, strict=True):
        assert np.array_equal(image.filled(np.nan), one.values, equal_nan=True)
    (labelled,) = (axes for axes in figure.axes if axes.get_ylabel() == "block")
    assert [label.get_text() for label in labelled.get_yticklabels()] == heat.blocks
    assert [label.get_text() for label in labelled.get_xticklabels()] == heat.layer_types

    lines = spectrum_chart([a, b], f"{block}.{kind}").lines
    for line, matrix, rank in zip(lines, (x, y, y - x), (2, 2, 4), strict=True):
        assert line.y == pytest.approx(np.linalg.svd(matrix)[1][:rank], abs=1e-6)

    size, speed, direction = drift_charts(drift(as_run(run)), f"{block}.{kind}")
    assert points(size.lines[0]) == pytest.approx(
        {2: norm(x), 4: norm(between), 6: norm(y)}, rel=1e-5
    )
    assert speed.lines[0].y[0] == pytest.approx(norm(between - x) / 2, rel=1e-5)
    assert direction.lines[0].y[[0, 2]] == pytest.approx([cosine, 1], rel=1e-5)
    run.checkpoints()[4].write_bytes(b"")
    assert "cannot read step 4" in words(V.plot_drift(run))


def test_runs_are_overlaid_with_only_what_differs(configure, trained, photos, tmp_path):
    moved = shutil.copytree(photos, tmp_path / "elsewhere")
    runs = [
        trained("all/a"),
        tb.fit(configure("all/b", rank=4, data=moved, weight_decay=0.01)),
    ]
    assert differences([*map(as_run, runs)]) == {"rank": ["2", "4"]}
    figure = V.plot_runs(tmp_path / "all")
    drawn = [dict(line.get_xydata()) for axes in figure.axes for line in axes.lines]
    assert all(run.fixed_loss() in drawn for run in runs)
    best = min(run.fixed_loss()[6] for run in runs)
    assert f"rank=4 leads, with fixed_loss {best:.4g}" in words(figure)
    minutes = runs_charts({1: as_run(runs[0])}, "minutes", False, None, None)[0].lines[0].x
    assert minutes == pytest.approx(
        [runs[0].metrics()["seconds"][:n].sum() / 60 for n in (0, 3, 6)]
    )

    assert "leads" not in words(V.plot_runs([runs[0], trained("other noise", seed=1)]))
    (photos / "0.txt").write_text("another caption")
    runs[1] = tb.fit(configure("c"))
    assert differences([*map(as_run, runs)]) == {
        "data": ["photos (version 1)", "photos (version 2)"]
    }
    assert "differ in data, so their fixed_loss measures different things" in words(
        V.plot_runs(runs)
    )
    assert "leads" not in words(V.plot_runs(runs))


STORED = sorted(FIXTURES.glob("format_*/**/run.json"))


@pytest.mark.parametrize("stored", STORED, ids=lambda p: p.parts[-3])
def test_a_stored_run_shows_in_every_view_without_its_data(stored, tmp_path):
    run = tb.Run(shutil.copytree(stored.parent, tmp_path / "far/away/run"))
    plots = [*OF_A_RUN, V.plot_diff, V.plot_spectrum]
    if as_run(run).record.job == "midi":  # a MIDI run has no LoRA to draw
        of_lora = V.plot_drift, V.plot_diff, V.plot_spectrum
        plots = [V.plot_columns, *(plot for plot in plots if plot not in of_lora)]
    if as_run(run).record.job == "keras":
        plots = [V.plot_loss, V.plot_training, V.plot_runs]
    if as_run(run).record.job == "custom":
        plots.remove(V.plot_dataset)
    if stored.parent.name in ("settings", "compiled-classifier"):  # trained with no previews
        plots.remove(V.plot_checkpoints)
        assert "No samples yet" in words(V.plot_checkpoints(run))
    for plot in plots:
        figure = plot(str(run.folder))
        assert any(axes.images or axes.lines or axes.collections for axes in figure.axes), plot
        assert not re.search("No .* yet|Nothing matches|cannot read", words(figure))
    drawn = [list(line.get_ydata()) for axes in V.plot_loss(run).axes for line in axes.lines]
    assert run.metrics()["loss"].tolist() in drawn
    assert list(run.fixed_loss().values()) in drawn
    if (adapter := run.adapter()).alphas:
        norm = np.linalg.norm([np.linalg.norm(update(adapter, layer)) for layer in adapter.alphas])
        assert f"norm {norm:.3g} over {len(adapter.alphas)} layers" in words(V.plot_diff(run))


def test_a_run_with_no_steps_shows_in_every_view(configure):
    with pytest.raises(tb.TunebookError):
        tb.fit(configure(targets=["nothing"]))
    run = tb.Run(configure().out)
    said = {
        V.plot_dataset: "4.png",
        V.plot_ranking: "No steps yet",
        V.plot_checkpoints: "No samples yet",
        V.plot_drift: "No checkpoints yet",
        V.plot_runs: "failed",
    }
    assert [plot for plot, text in said.items() if text not in words(plot(run))] == []
    for figure in (V.plot_training(run), V.plot_training(run, log=True)):
        assert "step" in words(figure)
        drawn = [line for axes in figure.axes for line in axes.lines if len(line.get_ydata())]
        assert [line.get_label() for line in drawn] == ["clipped to 1"]
    assert (len(run.dataframe()), run.ranking()) == (0, [])


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda run: V.plot_training(run, 5, 2), "comes after"),
        (lambda run: V.plot_training(run, smoothing=0), "from 1 up"),
        (lambda run: V.plot_dataset(run, show="doubles"), "valid names are .*near-duplicates"),
        (lambda run: V.plot_dataset(run.config), "give a folder of pictures"),
        (lambda run: V.plot_dataset(run.folder / "nowhere"), "nowhere: no such folder"),
        (lambda run: V.plot_spectrum(run, layer="to_q"), 'no layer "to_q"'),
        (lambda run: V.plot_drift(run, layer="to_q"), 'no layer "to_q"'),
        (lambda run: V.plot_runs([run.folder / "inputs"]), "not a run folder"),
        (lambda run: V.plot_runs(run, x="time"), 'x is "step" or "minutes"'),
    ],
)
def test_a_wrong_argument_is_named(call, cause):
    with pytest.raises(tb.TunebookError, match=cause):
        call(tb.Run(next(FIXTURES.glob("format_1/**/run.json")).parent))


def test_layer_and_file_names_stay_text():
    a, b = (random_adapter(n, {r"$\x$.0.$\y$": (4, 4, 2, 2)}, name=r"$\z$") for n in (0, 1))
    for figure in (V.plot_diff(a), V.plot_diff(a, b), V.plot_spectrum(a, b)):
        assert all(name in words(figure) for name in (r"$\x$", r"$\y$", r"$\z$"))


def test_chinese_and_japanese_are_drawn_in_an_installed_font(tmp_path):
    folder = save_photo(tmp_path / "写真/柴犬.png", 0).parent
    (folder / "柴犬.txt").write_text("一只狗のしゃしん")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Glyph")
        assert "一只狗のしゃしん" in words(V.plot_dataset(folder))
