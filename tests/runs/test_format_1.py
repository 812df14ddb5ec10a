"""A run that format 1 stored. It must open and resume in every release: never regenerate it."""

import shutil

import numpy as np
import pytest
import torch
from diffusers import DDPMPipeline
from peft import PeftModel

import tunebook as tb
from tests.backends.test_torch import stock_loss
from tests.helpers import FIXTURES


@pytest.fixture
def run(tmp_path):
    return tb.Run(shutil.copytree(FIXTURES / "format_1", tmp_path / "copy") / "run")


def test_it_opens_whole(run):
    assert (run.status.state, run.status.step, run.config.schedule) == ("finished", 4, "cosine")
    assert list(run.checkpoints()) == [2, 4]
    assert list(run.fixed_loss()) == list(run.held_out_loss()) == run.sample_steps() == [0, 2, 4]
    assert run.samples().shape == (2, 16, 16, 3)
    assert set(run.batch(1).captions) == {"first", "a shape"}


def test_its_adapter_and_its_batch_still_give_the_loss_that_it_logged(run, tmp_path):
    pipeline = DDPMPipeline.from_pretrained(run.config.model)
    unet = PeftModel.from_pretrained(pipeline.unet, run.export(tmp_path / "export", step=2))
    with torch.no_grad():
        losses = stock_loss(pipeline, unet, run.batch(3))
    assert losses.tolist() == pytest.approx(run.batch(3).losses, rel=1e-5)


@pytest.mark.filterwarnings("ignore:Since the checkpoint")
def test_it_resumes_to_where_it_went_then(run, tmp_path):
    again = tb.resume(run.checkpoints()[2], out=tmp_path / "again", device="cpu")
    assert again.metrics()["example_loss"] == pytest.approx(run.metrics()["example_loss"], rel=1e-5)
    assert again.held_out_loss() == pytest.approx(run.held_out_loss(), rel=1e-5)
    for name, weight in run.adapter().weights.items():
        assert np.allclose(again.adapter().weights[name], weight, atol=1e-5)
