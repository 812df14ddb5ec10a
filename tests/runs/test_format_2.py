"""A run that format 2 stored. It must open and resume in every release: never regenerate it."""

import shutil

import numpy as np
import pytest
import torch
from diffusers import FluxPipeline

import tunebook as tb
from tests import stock
from tests.helpers import FIXTURES, distance


@pytest.fixture
def run(tmp_path):
    return tb.Run(shutil.copytree(FIXTURES / "format_2", tmp_path / "copy") / "run")


def test_it_opens_whole(run):
    assert (run.status.state, run.status.step, run.config.crops) == ("finished", 4, 2)
    assert list(run.fixed_loss()) == run.sample_steps() == [0, 2, 4]
    assert (run.adapter().trigger, sorted(set(run.adapter().alphas.values()))) == (
        "a shape",
        [2, 3],
    )
    batches = [run.batch(step) for step in range(1, 5)]
    assert {batch.pixels.shape for batch in batches} == {(4, 16, 32, 3), (4, 32, 16, 3)}
    assert {"a shape", "a thing", None} < {text for batch in batches for text in batch.captions}
    assert min(batch.masks.min() for batch in batches) < 20


def test_its_adapter_and_its_batch_still_give_the_loss_that_it_logged(run, tmp_path):
    pipeline = FluxPipeline.from_pretrained(run.config.model, variant="bf16", dtype=torch.float32)
    pipeline.load_lora_weights(run.export(tmp_path / "export", "diffusers", step=2))
    unmasked = run.batch(3).masks.min(axis=(1, 2)) == 255
    assert unmasked.sum() >= 2
    assert stock.losses(pipeline, run, 3)[unmasked] == pytest.approx(
        run.batch(3).losses[unmasked], rel=1e-5
    )


@pytest.mark.filterwarnings("ignore:Since the checkpoint")
def test_it_resumes_to_where_it_went_then(run, tmp_path):
    again = tb.resume(run.checkpoints()[2], out=tmp_path / "again")
    assert again.metrics()["example_loss"] == pytest.approx(run.metrics()["example_loss"], rel=1e-5)
    assert again.fixed_loss() == pytest.approx(run.fixed_loss(), rel=1e-5)
    assert distance(again.adapter().weights, run.adapter().weights) < 1e-4
    assert np.abs(again.samples() - run.samples().astype(int)).max() <= 1
