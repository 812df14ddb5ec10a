import shutil

import numpy as np
import pytest
from matplotlib.text import Text

import tunebook as tb
from tests.helpers import FIXTURES, python, save_photo, words
from tests.views.conftest import contents, pictures_in
from tunebook.diffusion.views.dataset import check_figure
from tunebook.runs.reader import as_run
from tunebook.views.batch import batch_view
from tunebook.views.chart import decimate, peaks, smoothed
from tunebook.views.dashboard import duration, summary_figure
from tunebook.views.samples import samples_gallery

AWKWARD = r"<b>$\frac$ =1+1"  # markup, mathematics that does not parse, and a formula


def test_the_curves_are_the_runs_numbers(configure, tmp_path):
    run = tb.fit(configure(held_out=save_photo(tmp_path / "held/a.png", 9).parent))
    fixed, training = tb.views.plot_loss(run).axes
    drawn = [dict(line.get_xydata()) for line in fixed.lines]
    assert drawn == [run.fixed_loss(), run.held_out_loss()]
    assert np.array_equal(training.lines[0].get_ydata(), run.metrics()["loss"])
    assert all(axes.get_xlabel() and axes.get_ylabel() for axes in (fixed, training))


def test_smoothing_is_the_mean_of_what_came_before():
    values = np.random.default_rng(0).random(50)
    expected = [values[max(0, end - 7) : end].mean() for end in range(1, 51)]
    for rows in (slice(0, 50), slice(3, 20), slice(30, 31)):
        steps, means = smoothed(np.arange(50), values, 7, rows)
        assert (steps.tolist(), means) == (list(range(50))[rows], pytest.approx(expected[rows]))


@pytest.mark.parametrize("count", [2001, 99_999])
def test_a_long_curve_is_thinned_but_keeps_its_spikes_and_its_ends(count):
    values = np.random.default_rng(0).random(count)
    values[[5, 1234]] = 9, -9
    steps, kept = decimate(np.arange(count), values)
    assert len(steps) <= 2002
    assert {0, 5, 1234, count - 1} <= set(steps)
    assert np.array_equal(kept, values[steps])


def test_a_ring_marks_a_spike_and_not_the_start_of_a_falling_curve():
    steps = np.arange(1, 51)
    values = 10 - steps / 10 + 2 * (steps == 30) + (steps == 50)
    assert peaks(steps, values, 2) == [(30, 9), (50, 6)]
    assert peaks(steps, 5.0 * (steps == 30) + (steps == 10) / 100, 2) == [(30, 5)]
    assert peaks(steps, np.ones(50), 2) == peaks(steps[:1], values[:1], 2) == []


def test_only_a_point_that_a_curve_jumps_to_is_a_spike():
    steps = np.arange(1, 201)
    falling = 0.1 + 3 * np.exp(-steps / 4)
    noisy = falling * np.random.default_rng(0).lognormal(0, 0.1, 200)
    for values in (falling, noisy, falling[:12], steps / 10):
        assert peaks(steps[: len(values)], values, 6) == []
    for step in (3, 5, 20, 200):
        for values in (falling, noisy):
            assert [at for at, _ in peaks(steps, values + 2 * (steps == step), 6)] == [step]
    long = np.random.default_rng(0).random(100_000)  # which is drawn thinned
    long[54_321] = 3
    assert peaks(np.arange(100_000), long, 6) == [(54_321, 3)]


def test_samples_span_the_run_in_eight_columns(trained):
    run = trained(steps=14, preview_every=1)
    gallery, steps = samples_gallery(as_run(run)), range(0, 15, 2)
    assert [heading.text for heading in gallery.rows[0].headings] == [f"step {n}" for n in steps]
    assert np.array_equal(contents(gallery), [[run.samples(n)[r]] for r in (0, 1) for n in steps])
    assert len(pictures_in(tb.views.plot_samples(run, last_step=2))) == 3 * 2


def test_the_batch_shows_each_picture_beside_its_noised_input(trained):
    run = trained()
    batch, cards = run.batch(1), batch_view(as_run(run), 1).cards
    assert [card.name for card in cards] == list(batch.paths)
    for index, card in enumerate(cards):
        picture, noised = (media.content for media in card.media)
        assert np.array_equal(picture, batch.pixels[index])
        seen = batch.noised[index].transpose(1, 2, 0)
        assert np.corrcoef(noised.ravel(), seen.ravel())[0, 1] > 0.999
        assert f"timestep {batch.timesteps[index]}," in card.facts


def test_figures_and_the_report_load_no_widget_library(tmp_path):
    code = """
import sys
import tunebook as tb
run = tb.Run(sys.argv[1])
run.ranking(), run.report(sys.argv[2]), tb.views.plot_dataset(run), tb.views.plot_clip
print(sorted({"anywidget", "ipywidgets", "IPython"} & sys.modules.keys()))
"""
    run = shutil.copytree(FIXTURES / "format_7/run", tmp_path / "run")
    assert python(code, run, tmp_path / "report.html") == "[]\n"


def test_names_and_captions_stay_text(configure, tmp_path):
    folder = save_photo(tmp_path / "$^$" / "<i>$^$.png", 0).parent
    (folder / "<i>$^$.txt").write_text(AWKWARD)
    run = tb.fit(configure("$^$ run", data=folder, steps=1))
    (folder / "<script>.txt").write_text("orphan")
    report = tb.check(folder)
    for figure in (
        tb.views.plot_batch(run, 1),
        check_figure(report.items, repr(report).split("\n")[0]),
    ):
        captions = [text for text in figure.findobj(Text) if AWKWARD in text.get_text()]
        assert {caption.get_parse_math() for caption in captions} == {False}
        assert "<i>$^$.png" in words(figure)  # which draws it, and would fail on the mathematics
    assert "$^$ run: finished, step 1 of 1" in words(summary_figure(as_run(run)))
    assert "&lt;script&gt;.txt" in report._repr_html_()


@pytest.mark.parametrize(
    ("seconds", "said"), [(9.6, "10 s"), (119.7, "2 min 0 s"), (7380, "2 h 3 min")]
)
def test_durations(seconds, said):
    assert duration(seconds) == said
