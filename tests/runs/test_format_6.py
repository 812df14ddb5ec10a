"""A run with a memory budget, which format 6 stored. It must open and resume in every release:
never regenerate it."""

import shutil

import pytest

import tunebook as tb
from tests.helpers import FIXTURES, distance


@pytest.mark.filterwarnings("ignore:Since the checkpoint", "ignore:training needs about")
def test_it_resumes_with_what_its_budget_chose_to_where_it_went(tmp_path):
    run = tb.Run(shutil.copytree(FIXTURES / "format_6", tmp_path / "copy") / "run")
    again = tb.resume(run.checkpoints()[2], out=tmp_path / "again", device="cpu")
    for config in (run.config, again.config):
        assert (config.micro_batch_size, config.checkpointed_blocks) == (1, 3)
    assert again.metrics()["example_loss"] == pytest.approx(run.metrics()["example_loss"], rel=1e-4)
    assert distance(again.adapter().weights, run.adapter().weights) < 1e-3


@pytest.mark.filterwarnings("ignore:Since the checkpoint", "ignore:training goes on despite")
def test_a_run_on_kohyas_folders_keeps_the_meaning_that_it_began_with(tmp_path):
    """It saw no repeats, no class pictures and no .mpo, and read its table line by line."""
    run = tb.Run(shutil.copytree(FIXTURES / "format_6", tmp_path / "copy") / "kohya/run")
    (run.config.data / "empty.mpo").touch()
    again = tb.resume(run.checkpoints()[2], out=tmp_path / "again", device="cpu")
    assert again.metrics()["example_loss"] == pytest.approx(run.metrics()["example_loss"], rel=1e-4)
    tb.resume(again, steps=6)  # from a checkpoint in today's format
    batches = [again.batch(step) for step in (4, 5, 6)]
    assert sorted(path[-5] for batch in batches for path in batch.paths) == list("aabbcc")
    captions = {caption for batch in batches for caption in batch.captions}
    assert captions == {"[trigger] at a café", None, "Zoë’s dog"}
