import shutil
import threading

import pytest

import tunebook as tb
from tests.helpers import until
from tunebook.run import _dashboards
from tunebook.views.style import png
from tunebook.widgets.panels import StepPicker

WIDGET = "application/vnd.jupyter.widget-view+json"


@pytest.fixture
def display():
    """Displays a run as a notebook does, and returns its dashboard."""

    def show(run):
        bundle = run._repr_mimebundle_()
        assert bundle["image/png"].startswith(b"\x89PNG")
        assert bundle[WIDGET]["model_id"] == _dashboards[run.folder].model_id
        return _dashboards[run.folder]

    yield show
    while _dashboards:
        _dashboards.popitem()[1].close()


def shows(plot, figure):
    expected = png(figure)
    return until(lambda: bytes(plot.image.value) == expected, 20)


def test_a_finished_run(configure, display):
    run = tb.fit(configure())
    dashboard = display(run)
    assert "run: finished, step 6 of 6" in dashboard.headline.value
    assert (dashboard.progress.value, dashboard.message.value) == (1, "")
    assert (dashboard.stop_button.disabled, dashboard.resume_button.disabled) == (True, True)
    assert shows(dashboard.loss, tb.views.plot_loss(run))
    assert repr(dashboard) == "<Dashboard of run>"
    assert display(tb.Run(run)) is dashboard


def test_sliders_follow_the_run_until_the_user_picks_a_step(configure, display):
    run = tb.fit(configure())
    dashboard = display(run)
    dashboard.batch_picker.slider.value = 2
    assert shows(dashboard.batch, tb.views.plot_batch(run, 2))

    tb.resume(run, steps=9)
    assert shows(dashboard.samples, tb.views.plot_samples(run))
    until(lambda: dashboard.batch_picker.slider.max == 9)
    assert shows(dashboard.batch, tb.views.plot_batch(run, 2))

    dashboard.samples_picker.slider.value = 4
    assert shows(dashboard.samples, tb.views.plot_samples(run, 3))
    dashboard.batch_picker.follow.value = True
    assert shows(dashboard.batch, tb.views.plot_batch(run, 9))
    assert dashboard.batch_picker.follow.value


def test_following_the_run_does_not_ask_for_a_redraw_at_every_step():
    picks = []
    picker = StepPicker("step", lambda: picks.append(picker.slider.value))
    assert [picker.choose(range(1, end)) for end in (2, 3, 9)] == [1, 2, 8]
    assert (picks, picker.follow.value) == ([], True)
    picker.slider.value = 3
    assert (picks[-1], picker.follow.value) == (3, False)


def test_it_shows_a_new_run_in_the_same_folder(configure, display):
    dashboard = display(tb.fit(configure()))
    shutil.rmtree(configure().out)
    until(lambda: "not a run folder" in dashboard.message.value)
    run = tb.fit(configure(seed=1))
    assert shows(dashboard.batch, tb.views.plot_batch(run, 6))
    assert shows(dashboard.samples, tb.views.plot_samples(run))


def test_a_failure_and_a_refused_resume_are_shown_as_text(configure, display, photos):
    config = configure(learning_rate=1e30, warmup_steps=0)
    with pytest.raises(tb.TunebookError):
        tb.fit(config)
    dashboard = display(tb.Run(config.out))
    assert "step 2: the loss is not finite" in dashboard.message.value
    (photos / "0.txt").write_text("<img src=x>")
    dashboard.resume_button.click()
    assert "0.png: the caption changed" in dashboard.message.value
    assert "&lt;img src=x&gt;" in dashboard.message.value
    assert not dashboard.resume_button.disabled


def test_a_missing_picture_costs_only_its_own_panel(configure, display):
    run = tb.fit(configure())
    shutil.rmtree(run.folder / "inputs")
    dashboard = display(run)
    assert "missing or damaged" in dashboard.batch.note.value
    assert shows(dashboard.samples, tb.views.plot_samples(run))


@pytest.mark.slow
def test_stop_and_resume_buttons(configure, display):
    run = tb.start(configure(steps=100_000))
    dashboard = display(run)
    assert "Loading the model" in dashboard.message.value
    for _ in range(2):
        until(lambda: " left" in dashboard.headline.value)
        dashboard.stop_button.click()
        until(lambda: not dashboard.resume_button.disabled)
        assert (run.status.state, max(run.checkpoints())) == ("stopped", run.status.step)
        dashboard.resume_button.click()
        assert run.status.alive
    run.stop()


def test_a_sliders_range_and_value_reach_the_browser_together(monkeypatch):
    picker, sent = StepPicker("step", lambda: None), []
    monkeypatch.setattr(picker.slider, "_send", lambda message, **_: sent.append(message["state"]))
    picker.choose([1, 2, 3])
    assert sent == [{"min": 1, "max": 3, "value": 3}]


def test_idle_dashboards_keep_no_thread_and_old_ones_no_widgets(configure, display, monkeypatch):
    monkeypatch.setattr("tunebook.run._MOST_DASHBOARDS", 2)
    run = tb.fit(configure(steps=1, preview_every=0))
    copies = [tb.Run(shutil.copytree(run.folder, f"{run.folder}{n}")) for n in range(3)]
    first, *_, last = map(display, copies)
    until(lambda: "tunebook-feed" not in {thread.name for thread in threading.enumerate()}, 20)
    assert (first.comm, first.loss.image.comm, len(_dashboards)) == (None, None, 2)
    tb.resume(copies[-1], steps=2)
    assert until(lambda: "step 2 of 2" in last.headline.value, 20)
