import shutil
import threading
import time

import numpy as np
import pytest
from bs4 import BeautifulSoup

import tunebook as tb
from tests.helpers import until
from tests.widgets.conftest import pixels_of
from tunebook.data.samples import encode_strip, strip_labels
from tunebook.runs import lock, samples
from tunebook.runs.reader import as_run
from tunebook.views import instrument
from tunebook.views.dashboard import summary_figure


def samples_at(panel, step):
    return panel.pictures(f'[data-step="{step}"] img')


def shows_batch(panel, run, step):
    return until(
        lambda: np.array_equal(panel.pictures(".tb-card img")[::2], run.batch(step).pixels), 20
    )


def test_a_finished_run(trained, handle):
    run = trained()
    panel = handle(run)
    assert panel.text(".tb-status") == "run: finished, step 6 of 6"
    assert not panel.can_press("Stop")
    assert not panel.can_press("Resume")
    fixed, training = (chart["lines"][0] for chart in panel.charts())
    assert dict(zip(fixed["x"], fixed["y"], strict=True)) == pytest.approx(run.fixed_loss())
    assert training["y"] == pytest.approx(run.metrics()["loss"])
    assert all(np.array_equal(samples_at(panel, s), run.samples(s)) for s in (0, 3, 6))
    assert panel.saves(summary_figure(as_run(run)))
    assert handle(tb.Run(run)).instrument is panel.instrument


def test_sliders_follow_the_run_until_the_user_picks_a_step(trained, handle):
    run = trained()
    panel = handle(run)
    panel["Batch of step"] = 2
    assert shows_batch(panel, run, 2)
    tb.resume(run, steps=9)
    until(lambda: np.array_equal(samples_at(panel, 9), run.samples(9)))
    assert shows_batch(panel, run, 2)
    panel["Samples up to step"] = 4
    assert panel.text(".tb-heading") == "step 0\nstep 3"
    panel["Batch of step"] = ""
    assert shows_batch(panel, run, 9)


def test_a_large_sample_is_thinned_for_the_grid_and_enlarged_exactly(trained, handle, monkeypatch):
    run = trained()
    large = np.random.default_rng(0).integers(0, 256, (2, 768, 512, 3), np.uint8)
    path = samples.path_of(run.folder, 6, ".png")
    path.write_bytes(encode_strip(large, strip_labels(path)))
    panel, sent = handle(run), []
    assert [each.shape for each in samples_at(panel, 6)] == [(384, 256, 3)] * 2
    monkeypatch.setattr(panel.instrument, "send", sent.append)
    panel.instrument._handle_custom_msg({"enlarge": [1, 6]}, [])
    assert np.array_equal(pixels_of(BeautifulSoup(sent[0]["html"], "html.parser").img), large[1])


def test_it_shows_a_new_run_in_the_same_folder(configure, trained, handle):
    panel = handle(trained())
    shutil.rmtree(configure().out)
    assert panel.says("not a run folder")
    run = trained(seed=1)
    assert shows_batch(panel, run, 6)
    until(lambda: np.array_equal(samples_at(panel, 6), run.samples(6)))


def test_a_failure_and_a_refused_resume_are_shown_as_text(configure, handle, photos):
    config = configure(learning_rate=1e30, warmup_steps=0)
    with pytest.raises(tb.TunebookError):
        tb.fit(config)
    panel = handle(tb.Run(config.out))
    assert "step 2: the loss is not finite" in panel.text(".tb-error")
    (photos / "0.txt").write_text("<img src=x>")
    panel.press("Resume")
    assert "0.png: the caption changed" in panel.text(".tb-error")
    assert "<img src=x>" in panel.text(".tb-error")
    assert panel.can_press("Resume")


def test_a_missing_picture_costs_only_its_own_panel(trained, handle):
    run = trained()
    shutil.rmtree(run.folder / "inputs")
    panel = handle(run)
    assert "missing or damaged" in panel.text(".tb-error")
    assert np.array_equal(samples_at(panel, 6), run.samples(6))


@pytest.mark.slow
def test_stop_and_resume_buttons(configure, handle):
    run = tb.start(configure(steps=100_000))
    panel = handle(run)
    assert "Loading the model" in panel.text()
    for _ in range(2):
        panel.says(" left")
        panel.press("Stop")
        until(lambda: panel.can_press("Resume"))
        assert (run.status.state, max(run.checkpoints())) == ("stopped", run.status.step)
        panel.press("Resume")
        assert "starting" in panel.text(".tb-status")
    run.stop()


def test_a_run_that_is_being_claimed_is_starting_and_not_stopping(trained):
    run = trained(steps=1)
    time.sleep(0.02)  # a file's time is no finer
    with lock.acquire(run.folder):
        assert run.status.state == "starting"


def test_a_page_that_asks_gets_what_it_has_missed_from_the_thread_that_answers(
    trained, handle, monkeypatch
):
    panel = handle(trained())
    widget, sent = panel.instrument, []
    seen = widget.version
    panel["Batch of step"] = 2
    monkeypatch.setattr(widget, "_send", lambda message, buffers=None: sent.append(message))
    widget._handle_custom_msg({"seen": seen}, [])
    state = sent[0]["state"]
    parts = "".join(html for name, html in state.items() if name.startswith("part"))
    assert ("Batch of step 2" in parts, "tb-charts" in parts) == (True, False)
    sent.clear()
    widget._handle_custom_msg({"seen": state["version"]}, [])
    assert [message["method"] for message in sent] == ["custom"]


def test_idle_dashboards_keep_no_thread_and_old_ones_are_closed(trained, handle, monkeypatch):
    monkeypatch.setattr("tunebook.views.instrument.MOST_OPEN", 2)
    run = trained(steps=1, preview_every=0)
    copies = [tb.Run(shutil.copytree(run.folder, f"{run.folder}{n}")) for n in range(3)]
    first, *_, last = map(handle, copies)
    until(lambda: "tunebook-feed" not in {thread.name for thread in threading.enumerate()}, 20)
    assert (first.instrument.comm, len(instrument.opened)) == (None, 2)
    tb.resume(copies[-1], steps=2)
    assert last.says("step 2 of 2")
