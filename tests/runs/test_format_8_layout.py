"""A run that format 8 trained on a folder of 0 repeats and on a pair, as a new run would not."""

import shutil

import pytest

import tunebook as tb
from tests.helpers import FIXTURES, distance


def test_it_resumes_on_the_same_files(tmp_path):
    for name in ("format_1", "format_8/layout"):  # the first has its model
        copy = shutil.copytree(FIXTURES / name, tmp_path / name)
    stored = tb.Run(FIXTURES / "format_8/layout/run")
    (copy / "run/_checkpoints/0000002_checkpoint.zip").unlink()
    with pytest.warns(tb.TunebookWarning):
        again = tb.resume(copy / "run")
    assert set(again.batch(2).paths) == {"0_old/a.png", "2_dog/1_in.png", "2_dog/1_out.png"}
    assert distance(again.adapter().weights, stored.adapter().weights) < 1e-4
