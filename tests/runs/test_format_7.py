"""A float16 run on kohya's folders with a trigger, which format 7 stored. It must open and resume
in every release: never regenerate it."""

import shutil

import pytest

import tunebook as tb
from tests.helpers import FIXTURES, distance


@pytest.mark.filterwarnings("ignore:Since the checkpoint")
def test_it_resumes_with_its_repeats_class_pictures_and_trigger_to_where_it_went(tmp_path):
    run = tb.Run(shutil.copytree(FIXTURES / "format_7", tmp_path / "copy") / "run")
    again = tb.resume(run.checkpoints()[2], out=tmp_path / "again", device="cpu")
    assert again.batch(4).paths == run.batch(4).paths
    assert again.batch(4).captions == ["sks dog", "sks dog", "dog", "dog"]
    assert again.metrics()["example_loss"] == pytest.approx(run.metrics()["example_loss"], rel=1e-2)
    assert distance(again.adapter().weights, run.adapter().weights) < 1e-2
