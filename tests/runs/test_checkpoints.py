import io
import json
import tracemalloc
import zipfile

import numpy as np
import pytest
import safetensors.numpy
import torch

import tunebook as tb
from tests.helpers import save_photo
from tunebook.adapters.tensors import write_arrays
from tunebook.backends.torch.learner import TorchLearner
from tunebook.training.task import Outcome


def test_a_checkpoint_is_a_plain_zip_with_the_same_keys_after_a_resume(configure, stopped_at):
    run = tb.resume(stopped_at(configure(steps=5), 2))
    keys = {}
    for step in (2, 5):
        with zipfile.ZipFile(run.folder / f"_checkpoints/000000{step}_checkpoint.zip") as archive:
            assert {entry.compress_type for entry in archive.infolist()} == {zipfile.ZIP_STORED}
            assert json.loads(archive.read("checkpoint.json"))["format"] == 1
            assert json.loads(archive.read("run.json"))["config"]["batch_size"] == 3
            raw = archive.read(f"000000{step}_adapter.safetensors")
        keys[step] = set(safetensors.numpy.load(raw))
    assert keys[2] == keys[5]
    assert {f"mid_block.attentions.0.to_q.lora_{half}.weight" for half in "AB"} < keys[5]


@pytest.fixture
def overfitting(monkeypatch, tmp_path):
    """Config keys for a run whose held-out loss is lowest at step 2, while the other falls on."""
    save_photo(tmp_path / "held/a.png", 9)
    scores = iter([x for step in range(7) for x in (10 - step, 1 + abs(step - 2))])
    monkeypatch.setattr(
        TorchLearner, "evaluate", lambda _, b: Outcome(b["sigma"] * 0 + next(scores))
    )
    return {"held_out": tmp_path / "held", "checkpoint_every": 1, "evaluate_every": 1}


def test_pruning_during_a_run_keeps_the_newest_and_the_best(configure, overfitting):
    run = tb.fit(configure(**overfitting, keep_checkpoints=2))
    assert (list(run.checkpoints()), run.best_step()) == ([2, 5, 6], 2)


def test_pruning_afterwards(configure, overfitting):
    run = tb.fit(configure(**overfitting))
    assert [path.name[:7] for path in run.prune(3)] == ["0000001", "0000003"]
    with pytest.raises(tb.TunebookError, match="at least 1"):
        run.prune(0)
    run.checkpoints()[6].write_bytes(b"")
    with pytest.raises(tb.TunebookError, match=r"0000006_checkpoint\.zip: cut short"):
        run.prune(1)
    assert list(run.checkpoints()) == [2, 4, 5, 6]


def test_scores_on_other_pictures_do_not_compete(configure, overfitting, tmp_path):
    run = tb.fit(configure(**overfitting, steps=3))
    save_photo(tmp_path / "held/a.png", 10)
    assert tb.resume(run, steps=6, accept_changed_data=True).best_step() == 4


def test_checkpoints_get_a_score_when_pruning_needs_one(configure):
    run = tb.fit(configure(keep_checkpoints=1, evaluate_every=0))
    assert list(run.fixed_loss()) == [2, 4, 6]


def test_a_newer_format_is_refused_and_not_taken_for_damage(configure):
    run = tb.fit(configure(steps=4))
    with zipfile.ZipFile(run.checkpoints()[4], "w") as archive:
        archive.writestr("checkpoint.json", '{"format": 2}')
    with pytest.raises(tb.TunebookError, match="newer Tunebook"):
        tb.resume(run, steps=5)
    assert list(run.checkpoints()) == [2, 4]


def test_arrays_are_written_as_the_library_writes_them():
    chance, file = np.random.default_rng(0), io.BytesIO()
    dtypes = ("?", "u1", "i1", "i2", "u2", "f2", "i4", "u4", "f4", "c8", "f8", "i8", "u8")
    arrays = {f"é{name}": (chance.random((2, 3)) * 9).astype(name) for name in dtypes}
    arrays |= {"none": np.zeros((0, 2), "f4"), "one": np.array(1.5), "turned": arrays["éf4"].T}
    write_arrays(file, arrays, notes := {"note": "naïve"})
    in_order = {name: np.array(array, order="C") for name, array in arrays.items()}
    assert file.getvalue() == safetensors.numpy.save(in_order, notes)


def test_a_full_fine_tune_is_saved_with_no_copy_of_the_model(tmp_path):
    model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(16)))

    def loss(model, batch):
        tracemalloc.reset_peak()  # NumPy's arrays and Python's bytes count, and tensors do not
        return model(batch).square().mean(1)

    tb.train(torch.nn.Linear(256, 1), [torch.ones(256)], loss, out=tmp_path / "imports", steps=1)
    tracemalloc.start()
    try:
        tb.train(model, [torch.ones(256)], loss, out=tmp_path / "run", steps=1, evaluate_every=0)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < sum(weight.nbytes for weight in model.parameters()) / 2
