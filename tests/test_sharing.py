"""The report, the DataFrame and the TensorBoard mirror."""

import io
import itertools
import shutil
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import torch
from matplotlib.text import Text
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import tunebook as tb
from tests.helpers import save_photo, step_line, until
from tests.music import save_song
from tunebook.cli import main
from tunebook.runs import checkpoints, metrics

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
    assert out.read_text().count('data-step="') == len(run.sample_steps()) == 3
    assert {source.partition(",")[0] for source in page.sources} == {"data:image/png;base64"}
    assert all(text in page.text for text in (AWKWARD, r"=<i>$\x$.png", r"<u>$\y$", "step 4 of 4"))
    assert str(tmp_path.parent) not in page.text

    shutil.rmtree(run.folder / "inputs")
    page = Page(run.report(out))
    assert "missing or damaged" in page.text
    assert out.read_text().count('data-step="') == 3
    assert str(tmp_path.parent) not in page.text
    for other, cause in ((photos / "0.txt", "is not a report"), (photos, "is a folder")):
        with pytest.raises(tb.TunebookError, match=cause):
            run.report(other)
    assert (photos / "0.txt").read_text() == "caption 0"


@pytest.fixture
def lettering(monkeypatch):
    """Every text that is drawn into a figure, where a search of the page would miss it."""
    drawn, draw = [], Text.draw
    monkeypatch.setattr(
        Text, "draw", lambda self, on: drawn.append(self.get_text()) or draw(self, on)
    )
    return drawn


def test_a_report_holds_only_what_the_run_trains_on(configure, photos, tmp_path, lettering):
    for seed, name in enumerate(("excluded", "dropped", "without"), 10):
        save_photo(photos / f"PRIVATE-{name}.png", seed)
        (photos / f"PRIVATE-{name}.txt").write_text(f"PRIVATE {name}")
    tb.exclude(photos, ["PRIVATE-excluded.png"])
    save_photo(tmp_path / "held/PRIVATE-held.png", 19)
    run = tb.fit(configure(steps=3, batch_size=7, held_out=tmp_path / "held"))
    tb.exclude(photos, ["PRIVATE-dropped.png"])
    run = tb.resume(run, steps=6, accept_changed_data=True)
    run = run.branch(3, tmp_path / "branch", without=["PRIVATE-without.png"])
    before = run.report(tmp_path / "report.html").read_text()
    assert "PRIVATE" not in "".join([before, *lettering])
    assert all(f"caption {n}" in before and f"{n}.png" in "".join(lettering) for n in range(5))

    save_photo(photos / "passport.png", 20), save_photo(photos / "0.png", 21)
    (photos / "1.txt").write_text("PRIVATE later")
    assert run.report(tmp_path / "report.html").read_text() == before


def test_a_report_of_songs_leaves_out_those_that_are_held_out(rehearse, tmp_path, lettering):
    save_song(tmp_path / "held/PRIVATE.mid", 9)
    run = tb.fit(
        rehearse(steps=1, preview_every=0, preview_prompts=None, held_out=tmp_path / "held")
    )
    page = run.report(tmp_path / "report.html").read_text()
    assert "PRIVATE" not in "".join([page, *lettering])
    assert "0.mid" in "".join(lettering)


def test_nothing_shared_of_a_failed_run_has_its_error_its_source_or_a_path(tmp_path, lettering):
    calls = itertools.count()

    def loss(model, batch):
        if next(calls) == 4:
            raise ConnectionError(f"PRIVATE token, in {tmp_path}")
        return model(batch).square().mean(1)

    model = torch.nn.Sequential(torch.nn.Linear(4, 4))
    model.name_or_path = str(tmp_path / "base")
    options = {"targets": ["0"], "steps": 9, "checkpoint_every": 1, "evaluate_every": 0}
    with pytest.raises(tb.TunebookError, match="PRIVATE"):
        tb.train(model, list(torch.ones(4, 4)), loss, out=tmp_path / "run", **options)
    run, shared = tb.Run(tmp_path / "run"), tmp_path / "shared"
    assert "failed" in run.report(shared / "report.html").read_text()
    run.tensorboard(shared), run.export(shared / "peft")
    files = [path.read_bytes() for path in shared.rglob("*") if path.is_file()]
    everything = b"".join([*files, "".join(lettering).encode()])
    for private in ("PRIVATE", str(tmp_path.parent), "square()", Path(__file__).name):
        assert private.encode() not in everything


@pytest.mark.usefixtures("drawing_here")
def test_no_export_or_sample_is_written_among_the_training_data(configure, photos, tmp_path):
    run, before = tb.fit(configure(steps=1, preview_every=1)), sorted(photos.rglob("*"))
    (tmp_path / "link").symlink_to(photos)
    for out in (photos, photos / "new/adapter.safetensors", tmp_path / "link/adapter"):
        with pytest.raises(tb.TunebookError, match="among the training data"):
            run.export(out, "diffusers")
    with pytest.raises(tb.TunebookError, match="among the training data"):
        run.sample(seeds=[0]).save(photos / "grid.png")
    assert sorted(photos.rglob("*")) == before
    assert (run.export(photos / "../beside") / "samples.png").exists()

    assert run.export(shutil.copytree(photos, tmp_path / "copy") / "adapter").exists()
    renamed = photos.rename(tmp_path / "dog")
    (renamed / "0.png").unlink(), photos.mkdir()
    with pytest.raises(tb.TunebookError, match=f"among the training data in {renamed}"):
        run.export(renamed / "adapter")
    assert run.export(tmp_path / "elsewhere").exists()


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


def test_tensorboard_reads_every_point_of_a_long_curve(configure, tmp_path, monkeypatch):
    monkeypatch.setattr("tunebook.runs.tensorboard._POINTS_AT_A_TIME", 50)
    run = tb.fit(configure(steps=1))
    (run.folder / metrics.NAME).unlink()
    # An event is a byte longer from step 128 on, and again from 16,384.
    losses = {step: (step % 5 - 2) / 4 for step in (*range(1, 200), *range(16_380, 16_390))}
    for step, loss in losses.items():
        metrics.append(run.folder, step_line(step, loss=loss))
    board = EventAccumulator(str(run.tensorboard(tmp_path / "logs")))
    assert mirrored(board, "loss") == losses
    assert [event.wall_time for event in board.Scalars("loss")] == list(losses)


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
