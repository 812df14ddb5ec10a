"""The report, the DataFrame and the TensorBoard mirror."""

import io
import itertools
import shutil
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import tunebook as tb
from tests.helpers import save_photo, until
from tunebook.cli import main
from tunebook.runs import checkpoints

AWKWARD = r'=1+1 <script>alert("$\frac$")</script>'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_a_report_is_one_page_in_which_text_stays_text(tune, photos, tmp_path):
    save_photo(photos / r"=<i>$\x$.png", 7)
    run = tb.fit(tune("sd15", r"<u>$\y$", prompt=AWKWARD, preview_every=2, evaluate_every=2))
    out = tmp_path / "share/run.html"
    assert main(["report", str(run.folder), str(out)]) == 0
    page = Page(out)
    assert not page.tags & {"i", "u", "link"}
    assert out.read_text().count("<script") == 1, "only the one that enlarges a sample"
    assert out.read_text().count('class="tb-sample"') == len(run.sample_steps()) == 3
    assert {source.partition(",")[0] for source in page.sources} == {"data:image/png;base64"}
    assert all(text in page.text for text in (AWKWARD, r"=<i>$\x$.png", r"<u>$\y$", "step 4 of 4"))
    assert str(tmp_path.parent) not in page.text

    shutil.rmtree(run.folder / "inputs")
    page = Page(run.report(out))
    assert "missing or damaged" in page.text
    assert out.read_text().count('class="tb-sample"') == 3
    assert str(tmp_path.parent) not in page.text
    for other, cause in ((photos / "0.txt", "is not a report"), (photos, "is a folder")):
        with pytest.raises(tb.TunebookError, match=cause):
            run.report(other)
    assert (photos / "0.txt").read_text() == "caption 0"


def test_the_dataframe_has_every_curve_by_step(configure):
    run = tb.fit(configure())
    frame = run.dataframe()
    assert (frame.index.name, frame.index.tolist()) == ("step", list(range(7)))
    for key in ("loss", "grad_norm", "learning_rate", "seconds"):
        assert frame[key].dropna().tolist() == run.metrics()[key].tolist()
    assert frame["fixed_loss"].dropna().to_dict() == run.fixed_loss()
    assert frame["held_out_loss"].isna().all()


def mirrored(board, name):
    board.Reload()
    return {e.step: e.value for e in board.Scalars(name)} if name in board.Tags()["scalars"] else {}


def test_tensorboard_reads_the_mirror_and_follows_a_run_that_went_back(configure, tmp_path):
    run = tb.fit(configure())
    for _ in range(2):
        assert main(["tensorboard", str(run.folder), str(tmp_path / "logs")]) == 0
    board = EventAccumulator(str(tmp_path / "logs/run"))
    assert mirrored(board, "fixed_loss") == pytest.approx(run.fixed_loss())
    assert [event.value for event in board.Scalars("loss")] == pytest.approx(run.metrics()["loss"])
    strip = Image.open(io.BytesIO(board.Images("samples")[-1].encoded_image_string))
    assert np.array_equal(strip, np.hstack(run.samples(6)))

    with pytest.warns(tb.TunebookWarning, match="going back"):
        tb.resume(run.checkpoints()[2], steps=4)
    assert list(mirrored(EventAccumulator(str(run.tensorboard(tmp_path / "logs"))), "loss")) == [
        1,
        2,
        3,
        4,
    ]
    namesake = tb.Run(shutil.copytree(run.folder, tmp_path / "other/run"))
    folders = [each.tensorboard(tmp_path / "logs").name for each in (namesake, run, namesake)]
    assert folders == ["run (2)", "run", "run (2)"]
    with pytest.raises(tb.TunebookError, match="holds the run itself"):
        run.tensorboard(tmp_path)


def test_the_mirror_keeps_up_with_a_live_run(configure, at_step, tmp_path):
    at_step(2, lambda: tb.Run(configure().out).tensorboard(tmp_path / "logs"))
    tb.fit(configure())
    board = EventAccumulator(str(tmp_path / "logs/run"))
    until(lambda: 6 in mirrored(board, "loss"), 30)
    assert [event.step for event in board.Scalars("loss")] == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("listings", [1, 2, 3, 5])
def test_a_report_goes_on_while_a_live_run_prunes(configure, tmp_path, monkeypatch, listings):
    """After every so many looks at the folder, a newer checkpoint takes the place of the last."""
    run = tb.fit(configure(steps=1, preview_every=0))
    listing, looks = checkpoints.listing, itertools.count(1)

    def pruning(folder):
        found = listing(folder)
        if next(looks) % (listings + 1) == 0:
            ((step, path),) = found.items()
            path.rename(checkpoints.path_of(folder, step + 1))
        return found

    monkeypatch.setattr(checkpoints, "listing", pruning)
    assert "<h2>Settings</h2>" in run.report(tmp_path / "report.html").read_text()
    assert all(run.adapter().alphas for _ in range(listings + 1))
