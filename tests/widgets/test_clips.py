"""The instruments on clips."""

import base64
import io
import re
import shutil

import av
import numpy as np
import pytest

import tunebook as tb
from tests.helpers import FRAMEWORKS, python, save_photo, until, words
from tests.video import gap, save_clip
from tests.views.conftest import contents
from tunebook.diffusion.sampling import fill_samples
from tunebook.diffusion.views.dataset import check_figure
from tunebook.diffusion.views.plan import plan_figure
from tunebook.runs.reader import as_run
from tunebook.views.batch import batch_view

V = tb.views


def played(html):
    """The frames and the seconds of each clip in some HTML."""
    found = []
    for text in re.findall(r"video/mp4;base64,([^\"]+)", html):
        with av.open(io.BytesIO(base64.b64decode(text))) as container:
            frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
            found.append((np.stack(frames), container.duration / 1e6))
    return found


def strip(axes):
    return np.stack([image.get_array() for image in axes.images])


def test_a_clips_figure_shows_the_very_frames_of_its_window(film, tmp_path):
    frames = save_clip(tmp_path / "one/$a^$.mkv", count=100, size=(96, 32), fps=48)
    plan = tb.plan(film("wan", data=tmp_path / "one", buckets=[9, 32, 32], windows=2, prompt="a"))
    figure = V.plot_clip(plan, "$a^$.mkv", 2)
    whole, timeline, window = figure.axes
    taken = range(82, 100, 2)  # the last nine moments at 24 fps
    assert np.array_equal(strip(whole)[[0, -1], :, 32:64], frames[[0, 99], :, 32:64])
    assert strip(whole)[:, :, :32].min() >= 170, "what is cropped away is faded"
    ticks = [line[0, 0] for line in timeline.collections[1].get_segments()]
    assert ticks == pytest.approx([number / 48 for number in taken], abs=1e-3)
    said = sorted({int(number) - 1 for number in re.findall(r": frame (\d+)", words(figure))})
    assert (said[0], said[-1], set(said) <= set(taken)) == (82, 98, True)
    assert np.array_equal(strip(window), frames[said, :, 32:64])
    assert "window 2 of 2, 1.71 to 2.08 s" in words(figure)
    for path, number, cause in (("$a^$.mkv", 3, "no window 3"), ("b.mkv", 1, "no clip called")):
        with pytest.raises(tb.TunebookError, match=cause):
            V.plot_clip(plan, path, number)


def test_the_dataset_browser_plays_a_plan_before_and_after(handle, film, footage):
    folder, frames = footage
    save_clip(folder / "blink.mkv", 7, count=3), save_photo(folder / "still.png", 0)
    plan = tb.plan(film("ltx-video", buckets=[9, 32, 32], prompt="a"))
    assert "32 × 32\n9 frames\n3 clips" in words(plan_figure(plan))
    panel = handle(tb.explore.dataset(plan))
    assert "2 windows of 9 frames" in words(V.plot_dataset(plan))
    panel["Window"] = "2: 0.46 to 0.83 s"
    assert panel.saves(V.plot_dataset(plan), V.plot_clip(plan, "long.mkv", 2))
    until(lambda: gap(played(panel.html())[0][0], frames["long.mkv"][11:]) < 9)
    (_, before), (after, seconds) = played(panel.html())
    assert gap(after, frames["long.mkv"][11:, :, 16:48]) < 9
    assert [before, seconds] == pytest.approx([9 / 24] * 2, abs=1e-3)
    panel["Clip"] = "blink.mkv"
    assert panel.saves(V.plot_dataset(plan), figure := V.plot_clip(plan, "blink.mkv"))
    assert "shorter than every bucket" in words(figure)
    panel["Show"] = "32 × 32, 1 frame"
    assert panel.saves(V.plot_dataset(plan, show=(1, 32, 32)))
    until(lambda: not played(panel.html()))


def test_a_folder_lists_broken_clips_and_exact_copies_only(handle, footage):
    folder = footage[0]
    shutil.copy(folder / "wide.mkv", folder / "wide again.mkv")
    save_clip(folder / "longer.mkv", 0, count=30)  # the same scene
    (folder / "cut.mkv").write_bytes((folder / "long.mkv").read_bytes()[:3000])
    panel = handle(tb.explore.dataset(folder))
    assert panel["Clip"] == "long.mkv"
    assert "6 clips, 3 with a caption, 2 with a problem, 1 dropped" in words(V.plot_dataset(folder))
    assert panel.says("is a duplicate of wide.mkv")
    assert "20 frames, 0.8 s" in words(check_figure(tb.check(folder).items, folder.name))
    panel["Clip"] = "cut.mkv"
    assert panel.says("cut.mkv: is cut short")


@pytest.mark.filterwarnings("ignore:these clips are left out")
def test_a_run_shows_its_batches_and_samples_without_its_clips(handle, film, footage):
    folder, frames = footage
    (folder / "tall.mkv").rename(folder / "<b>&.mkv"), (folder / "tall.txt").unlink()
    save_clip(folder / "blink.mkv", 7, count=3)
    run = tb.fit(film("wan", preview_every=2, prompt="a <i>clip</i>"))
    assert "Dropped: is shorter than" in words(V.plot_dataset(run, show="dropped"))
    away = folder.rename(folder.with_name("away"))
    assert gap(strip(V.plot_clip(run, "long.mkv", 2).axes[-1])[-1], frames["long.mkv"][-1]) < 9

    step = next(n for n in range(1, 5) if "<b>&.mkv" in run.batch(n).paths)
    panel, figure = handle(tb.explore.batch(run, step)), V.plot_batch(run, step)
    assert panel.saves(figure)
    assert "<b>&.mkv, 0.00 to 0.38 s" in words(figure)
    assert np.array_equal(
        contents(batch_view(as_run(run), step))[1][-2], run.batch(step).pixels[1, -1]
    )
    assert [gap(clip, frames["tall.mkv"][:9]) < 9 for clip, _ in played(panel.html())] == [True] * 2
    assert "<b>&.mkv, 0.00 to 0.38 s" in panel.text(".tb-card > b")

    page = run.report(run.folder.parent / "report.html").read_text()
    *_, (sample, _) = played(page)
    assert len(played(handle(run).html())) == 1 + 2  # the latest sample, and the batch
    assert (sample.shape, "<i>" in page) == (run.samples().shape[1:], False)
    with pytest.warns(tb.TunebookWarning, match="going back"):
        tb.resume(run.checkpoints()[2], data=away, preview_every=0)
    assert sorted(path.name for path in run.folder.glob("samples/*.mp4")) == [
        "0000000_1.mp4",
        "0000002_1.mp4",
    ]


@pytest.mark.slow
def test_every_instrument_opens_a_video_run_with_no_framework(handle, film, footage):
    save_photo(footage[0] / "still.png", 0)
    run = tb.fit(film("ltx-video", preview_every=4, evaluate_every=2, prompt="a"))
    code = f"""
import sys
sys.modules.update(dict.fromkeys({FRAMEWORKS}))
import tunebook as tb
from tunebook.runs.reader import as_run
run, E = tb.Run(sys.argv[1]), tb.explore
assert "image/png" in run._repr_mimebundle_()
for instrument in (E.dataset, E.batch, E.loss, E.ranking, E.checkpoints, E.adapters, E.runs):
    assert "image/png" in instrument(run)._repr_mimebundle_() and not instrument(run).failure
run.tensorboard(run.folder.parent / "board")
print(*sorted({{run.batch(step).pixels.shape[1] for step in range(1, 5)}}), len(run.ranking()))
"""
    assert python(code, run.folder) == "1 9 4\n"
    assert handle(tb.explore.blocks(run, resolution=32, frames=9)).pictures()
    fill_samples(as_run(run), [2])
    assert run.samples(2).shape == run.samples(4).shape == (1, 9, 32, 64, 3)


def test_a_bucket_is_shown_width_first(film):
    plan = tb.plan(film("ltx-video", buckets=[9, 32, 64], prompt="a"))
    assert list(plan.buckets) == [(9, 32, 64)]
    assert "64×32, 9 frames" in repr(plan)
    assert "64 × 32\n9 frames" in words(plan_figure(plan))
