"""Runs that format 5 stored: one of two sharded workers, and one of each Keras. They must open and
resume in every release: never regenerate them."""

import shutil

import pytest

import tunebook as tb
from tests.helpers import FIXTURES, distance, words
from tunebook.cli import main

pytestmark = pytest.mark.filterwarnings("ignore:Since the checkpoint")


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(FIXTURES / "format_5", tmp_path / "copy")


def test_one_process_resumes_two_workers_to_where_they_went(stored, tmp_path):
    run = tb.Run(stored / "run")
    assert (run.config.workers, run.config.shard, run.status.state) == (2, True, "finished")
    options = ["--out", str(tmp_path / "again"), "--workers", "1", "--no-shard"]
    assert main(["resume", str(run.checkpoints()[2]), *options, "--ray-address", "none"]) == 0
    again = tb.Run(tmp_path / "again")
    assert again.metrics()["example_loss"] == pytest.approx(run.metrics()["example_loss"], rel=1e-4)
    assert distance(again.adapter().weights, run.adapter().weights) < 1e-3


def test_a_resume_says_that_its_layers_were_pefts(stored):
    with pytest.warns(tb.TunebookWarning, match="the LoRA code was peft's and is Tunebook's"):
        tb.resume(stored / "run", steps=5, workers=1, shard=False)


def test_a_keras_run_shows_its_curves(stored, tmp_path):
    run = tb.Run(stored / "keras")
    assert (run.status.state, list(run.checkpoints())) == ("finished", [4, 8])
    assert list(run.metrics()) == ["step", "loss", "learning_rate", "seconds"]
    assert run.dataframe()["val_mae"].dropna().index.tolist() == [4, 8]
    assert "val_mae" in words(tb.views.plot_training(run))
    for shown in (run, tb.explore.loss(run), tb.explore.runs(stored)):
        assert "image/png" in shown._repr_mimebundle_()
    assert not tb.explore.loss(run).failure
    assert "Adam" in run.report(tmp_path / "page.html").read_text()
    assert any(run.tensorboard(tmp_path / "logs").iterdir())


E, V = tb.explore, tb.views


@pytest.mark.parametrize(
    "use",
    [
        *(E.dataset, E.batch, E.ranking, E.checkpoints, E.adapters, E.blocks, tb.load_adapter),
        *(V.plot_dataset, V.plot_samples, V.plot_checkpoints, V.plot_ranking, V.plot_drift),
        *(tb.resume, tb.Run.samples, lambda run: run.batch(1), lambda run: run.export(run)),
    ],
    ids=lambda use: use.__name__,
)
def test_what_a_keras_run_lacks_is_refused_by_name(stored, use):
    with pytest.raises(tb.TunebookError, match=r"is a (whole )?Keras"):
        use(tb.Run(stored / "keras"))
