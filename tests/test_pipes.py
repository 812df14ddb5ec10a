"""A pipe in the place of a small file is refused or passed over, where opening it would hang."""

import os

import pytest
import torch

import tunebook as tb


def pipe(path):
    path.unlink(missing_ok=True)
    os.mkfifo(path)


def test_in_a_run_folder(tmp_path):
    run = tb.train(
        torch.nn.Linear(1, 1),
        [torch.ones(1)],
        lambda model, batch: model(batch),
        sample=lambda _: "words",
        out=tmp_path,
        steps=1,
    )
    (tmp_path / "status.json").write_text('{"state": "running"}')
    pipe(tmp_path / "train.log"), pipe(tmp_path / ".lock")
    assert run.status.state == "killed"
    for file in [*tmp_path.glob("samples/0000001*.txt"), tmp_path / "samples/0000001.json"]:
        pipe(file)
        with pytest.raises(tb.TunebookError, match=f"{file.name}: .* a pipe"):
            run.samples(1)
