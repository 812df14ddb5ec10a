import errno
import os
import shutil

import pytest

import tunebook as tb
from tests.helpers import assert_same_bits, curve, members, save_photo, save_pipeline, snapshot
from tunebook.diffusion.families.ddpm import Ddpm
from tunebook.runs import checkpoints


@pytest.mark.parametrize(
    "changes",
    [{}, {"batch_size": 7, "micro_batch_size": 3, "schedule": "cosine"}],
    ids=["epochs end mid-batch", "short last slice"],
)
def test_resuming_again_and_again_through_later_epochs(configure, stopped_at, changes):
    config = configure(steps=8, **changes)
    for step in (1, 3, 4, 7):
        run = stopped_at(config, step)
        assert max(run.checkpoints()) == step
    assert_same_bits(tb.resume(run), tb.fit(configure("straight", steps=8, **changes)))


def test_an_extended_run_equals_one_that_was_long_from_the_start(configure, straight):
    assert_same_bits(tb.resume(tb.fit(configure("by_resume", steps=3)), steps=6), straight)
    tb.fit(configure("by_config", steps=3))
    assert_same_bits(tb.fit(configure("by_config")), straight)


def test_a_run_that_has_its_steps_is_left_as_it_is(configure):
    before = snapshot(straight := tb.fit(configure("straight")))
    tb.fit(configure("straight"))
    with pytest.warns(tb.TunebookWarning, match="steps = 4"):
        tb.start(configure("straight", steps=4))
    tb.resume(straight)
    with pytest.raises(tb.TunebookError, match="already at step 6; `steps` is the new total"):
        tb.resume(straight, steps=4)
    assert snapshot(straight) == before


@pytest.mark.parametrize("damage", ["empty", "cut short", "one bit"])
def test_a_damaged_newest_checkpoint_warns_and_the_one_before_is_used(
    configure, stopped_at, straight, damage
):
    run = stopped_at(configure(), 4)
    raw = bytearray(run.checkpoints()[4].read_bytes())
    raw[len(raw) // 2] ^= 1
    run.checkpoints()[4].write_bytes({"empty": b"", "cut short": raw[:-30], "one bit": raw}[damage])
    with pytest.raises(tb.TunebookError, match=r"0000004_checkpoint\.zip: cut short, damaged"):
        tb.resume(run.checkpoints()[4])
    with pytest.warns(tb.TunebookWarning) as warned:
        tb.resume(run)
    assert "0000004_checkpoint.zip: cut short" in str(warned[0].message)
    assert "back to step 2" in str(warned[1].message)
    assert_same_bits(run, straight)


def test_with_no_whole_checkpoint_the_run_starts_again(configure, stopped_at, straight):
    run = stopped_at(configure(), 2)
    run.checkpoints()[2].write_bytes(b"")
    with pytest.warns(tb.TunebookWarning):
        assert_same_bits(tb.resume(run), straight)


def test_going_back_moves_later_checkpoints_aside_as_a_run_of_their_own(configure, straight):
    run = tb.fit(configure())
    assert len(run.metrics()["step"]) == 6  # this reader now holds the old curve
    with pytest.warns(tb.TunebookWarning, match="back to step 2; .* kept in .*_set_aside/1"):
        tb.resume(run.checkpoints()[2], steps=3)
    assert run.metrics()["step"].tolist() == [1, 2, 3]
    assert list(run.checkpoints()) == [2, 3]
    assert list(run.fixed_loss()) == run.sample_steps() == [0, 3]

    aside = tb.Run(run.folder / "_set_aside/1")
    assert list(aside.checkpoints()) == [4, 6]
    assert members(aside.checkpoints()[6]) == members(straight.checkpoints()[6])
    assert (curve(aside), aside.batch(6).paths) == (curve(straight), straight.batch(6).paths)
    assert_same_bits(tb.resume(run, steps=6), straight)


def test_deleted_checkpoints_are_made_again(configure, straight):
    run = tb.fit(configure())
    run.checkpoints()[6].unlink()
    assert run.status.state == "stopped"
    with pytest.warns(tb.TunebookWarning, match="back to step 4"):
        assert_same_bits(tb.resume(run.checkpoints()[4]), straight)


def test_a_run_whose_checkpoints_were_all_deleted_keeps_its_curve_and_samples(configure, straight):
    run = tb.fit(configure())
    shutil.rmtree(run.folder / "_checkpoints")
    with pytest.warns(tb.TunebookWarning, match="back to step 0"), pytest.raises(tb.TunebookError):
        tb.fit(configure(device="cuda:99"))
    aside = tb.Run(run.folder / "_set_aside/1")
    assert (curve(aside), aside.sample_steps()) == (curve(straight), [0, 3, 6])


def test_a_stopped_run_whose_only_checkpoint_was_deleted_keeps_its_curve(configure, stopped_at):
    run = stopped_at(configure(checkpoint_every=0), 4)
    before = curve(run)
    shutil.rmtree(run.folder / "_checkpoints")
    with pytest.warns(tb.TunebookWarning, match="back to step 0"):
        tb.resume(run)
    assert curve(tb.Run(run.folder / "_set_aside/1")) == before


def test_a_checkpoint_from_before_a_change_of_data(configure, straight, photos, tmp_path):
    run = tb.fit(configure(steps=4))
    added = save_photo(photos / "new.png", 9)
    tb.resume(run, steps=6, accept_changed_data=True)
    with pytest.warns(tb.TunebookWarning, match=r"(?s)data accepted later.*new\.png: was added"):
        tb.resume(run.checkpoints()[2], out=tmp_path / "on_new_data")
    added.unlink()
    assert_same_bits(tb.resume(run.checkpoints()[2], out=tmp_path / "on_old_data"), straight)


def test_a_run_moved_next_to_other_photos_still_finds_its_own(
    configure, stopped_at, straight, tmp_path
):
    save_photo(tmp_path / "other/photos/0.png", 9)
    moved = shutil.move(stopped_at(configure(), 3).folder, tmp_path / "other/run")
    assert_same_bits(tb.resume(moved), straight)


def test_a_missing_last_preview_is_made_without_training(configure, straight, monkeypatch):
    run = tb.fit(configure())
    (run.folder / "samples/0000006.png").unlink()
    (run.folder / "status.json").write_text('{"state": "running"}')
    monkeypatch.setattr("tunebook.diffusion.loss.squared_error", None)
    assert_same_bits(tb.resume(run), straight)


def test_one_checkpoint_file_is_enough(straight, tmp_path):
    lone = shutil.copy(straight.checkpoints()[2], tmp_path / "saved.zip")
    before = snapshot(straight)
    run = tb.resume(lone)
    assert run.folder == tmp_path / "saved_run"
    assert members(run.checkpoints()[6]) == members(straight.checkpoints()[6])
    assert run.metrics()["step"].tolist() == [3, 4, 5, 6]
    with pytest.raises(tb.TunebookError, match="straight: already holds a run"):
        tb.resume(lone, out=straight.folder)
    assert snapshot(straight) == before


@pytest.mark.parametrize("lost", ["run.json", "status.json", "inputs"])
def test_what_a_checkpoint_can_restore_may_be_lost(configure, stopped_at, straight, lost):
    run = stopped_at(configure(), 3)
    for file in [run.folder / lost, *(run.folder / lost).glob("*")]:
        if file.is_file():
            file.write_bytes(file.read_bytes()[:-40])
    assert_same_bits(tb.resume(run.folder), straight)


@pytest.mark.parametrize("how", [shutil.move, shutil.copytree])
def test_a_run_moved_or_copied_with_its_data_opens_and_resumes(
    configure, stopped_at, straight, model, photos, tmp_path, how
):
    old = tmp_path / "old"
    data, base = shutil.copytree(photos, old / "photos"), shutil.copytree(model, old / "model")
    stopped_at(configure("old/runs/a", data=data, model=base), 3)
    how(old, tmp_path / "new")
    before = snapshot(old)
    run = tb.Run(tmp_path / "new/runs/a")
    assert (run.config.data, run.status.step) == (tmp_path / "new/photos", 3)
    tb.resume(run)
    assert curve(run) == curve(straight)
    assert snapshot(old) == before


def test_a_run_or_its_data_moved_alone(configure, stopped_at, straight, photos, tmp_path):
    moved = shutil.move(stopped_at(configure(), 3).folder, tmp_path / "deep/er/run")
    assert tb.Run(moved).config.data == photos
    photos.rename(tmp_path / "renamed")
    with pytest.raises(tb.TunebookError, match="photos: no such folder"):
        tb.resume(moved)
    assert_same_bits(tb.resume(moved, data=tmp_path / "renamed"), straight)


def test_changed_files_are_all_named_and_can_be_accepted(configure, stopped_at, photos):
    run = stopped_at(configure(batch_size=5), 3)
    first = run.batch(1)
    save_photo(photos / "1.png", 77)
    (photos / "2.txt").write_text("reworded")
    (photos / "3.png").rename(photos / "new.png")
    (photos / "3.txt").unlink()
    before = snapshot(run)
    with pytest.raises(tb.TunebookError, match="accept_changed_data=True") as raised:
        tb.resume(run)
    assert str(raised.value).splitlines()[1:5] == [
        "  1.png: the picture changed",
        "  2.png: the caption changed from 'caption 2' to 'reworded'",
        "  3.png: is gone",
        "  new.png: was added",
    ]
    assert snapshot(run) == before

    inputs = {path: path.stat().st_ino for path in (run.folder / "inputs").iterdir()}
    tb.resume(run, accept_changed_data=True)
    assert {"new.png"} < set(run.batch(4).paths)
    assert "reworded" in run.batch(4).captions
    assert (run.batch(1).captions, run.batch(1).pixels.tobytes()) == (
        first.captions,
        first.pixels.tobytes(),
    )
    # Only the picture whose pixels changed was decoded again.
    assert {path: path.stat().st_ino for path in inputs} == inputs
    assert len(list((run.folder / "inputs").iterdir())) == len(inputs) + 1
    assert tb.resume(run, steps=7).status.step == 7


def test_a_caption_saved_again_in_another_encoding_is_no_change(
    configure, stopped_at, straight, photos
):
    run = stopped_at(configure(), 3)
    (photos / "2.txt").write_text("caption 2\r\n", "utf-16")
    assert_same_bits(tb.resume(run), straight)


def test_changed_model_weights_are_refused(configure, stopped_at, tmp_path):
    run = stopped_at(configure(model=save_pipeline(tmp_path / "base")), 3)
    save_pipeline(tmp_path / "base", seed=1)
    with pytest.raises(tb.TunebookError, match="base has other weights"):
        tb.resume(run)


def test_new_defaults_in_a_later_release_do_not_touch_a_run(
    configure, stopped_at, straight, monkeypatch
):
    stopped_at(configure(), 3)
    old = Ddpm.defaults.fget
    monkeypatch.setattr(Ddpm, "defaults", property(lambda self: old(self) | {"learning_rate": 0.5}))
    assert_same_bits(tb.fit(configure()), straight)


def test_a_change_that_alters_rounding_is_announced(configure, stopped_at, straight):
    run = stopped_at(configure(), 3)
    with pytest.warns(tb.TunebookWarning, match="micro_batch_size was 3 and is 1"):
        tb.resume(run, micro_batch_size=1)
    assert run.metrics()["loss"] == pytest.approx(straight.metrics()["loss"], rel=1e-4)


def test_a_full_disk_is_a_clear_error_and_earlier_checkpoints_stay(
    configure, at_step, straight, monkeypatch
):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    config = configure(keep_checkpoints=1)
    with monkeypatch.context() as patch:
        at_step(4, lambda: patch.setattr("zipfile._ZipWriteFile.write", full))
        with pytest.raises(tb.TunebookError, match=r"0000004_checkpoint\.zip: .*No space left"):
            tb.fit(config)
    run = tb.Run(config.out)
    assert os.listdir(run.folder / "_checkpoints") == ["0000002_checkpoint.zip"]
    assert "No space left" in run.status.message
    assert members(tb.resume(run).checkpoints()[6]) == members(straight.checkpoints()[6])


def test_half_a_line_in_the_log_is_ignored_and_mended(configure, stopped_at, straight):
    run = stopped_at(configure(), 3)
    with (run.folder / "metrics.jsonl").open("a") as log:
        log.write('{"step":4,"loss":0.')
    assert tb.Run(run).metrics()["step"].tolist() == [1, 2, 3]
    assert_same_bits(tb.resume(run), straight)


def test_a_resume_reads_its_checkpoint_once(configure, monkeypatch):
    run, read, paths = tb.fit(configure(steps=2)), checkpoints.read, []
    monkeypatch.setattr(checkpoints, "read", lambda path: paths.append(path.name) or read(path))
    tb.resume(run, steps=3)
    assert paths == ["0000002_checkpoint.zip"]


def test_a_resume_leaves_the_users_own_files_among_the_samples(configure):
    run = tb.fit(configure(steps=2))
    (own := run.folder / "samples/20261229_favourite.png").write_bytes(b"mine")
    tb.resume(run, steps=3)
    assert own.read_bytes() == b"mine"
