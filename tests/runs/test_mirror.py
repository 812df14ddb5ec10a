"""A mirror on a drive. tests/cluster/test_remote.py has buckets and ssh hosts."""

import io
import json
import os
import random
import shutil
import signal
import subprocess
import warnings
from functools import partial

import psutil
import pytest

import tunebook as tb
from tests import mirrored
from tests.helpers import (
    FIXTURES,
    assert_same_bits,
    curve,
    logged_steps,
    members,
    save_config,
    snapshot,
    until,
)
from tests.mirrored import assert_same, head, lose, machine, mirrored_step, train
from tunebook import cli
from tunebook.runs.remote import mirror

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def quick_heartbeat(monkeypatch):
    monkeypatch.setenv("TUNEBOOK_HEARTBEAT_SECONDS", "0.1")


@pytest.fixture
def drive(tmp_path):
    return tmp_path / "drive/dog"


def fetched(run, folder):
    return sorted(path.name for path in (run.folder / folder).iterdir() if path.stat().st_size)


def test_a_new_machine_goes_on_from_the_mirror_to_the_same_bits(
    configure, straight, stopped_at, drive
):
    first = stopped_at(configure("first", mirror=drive), 3)
    assert first.status.mirror.checkpoint == 3
    shutil.rmtree(first.folder)
    assert_same_bits(second := tb.fit(configure("second", mirror=drive)), straight)
    assert_same_bits(remote := tb.Run(f"file://{drive}"), straight)
    assert remote.url == str(drive) == tb.Run(drive).url
    assert members(drive / "_checkpoints/0000006_checkpoint.zip") == members(
        second.checkpoints()[6]
    )
    assert (remote.batch(5).pixels == straight.batch(5).pixels).all()


def test_a_mirror_is_resumed_by_its_address(
    configure, straight, stopped_at, drive, tmp_path, monkeypatch
):
    shutil.rmtree(stopped_at(configure(mirror=drive), 3).folder)
    monkeypatch.chdir(tmp_path)
    assert cli.main(["resume", f"file://{drive}"]) == 0
    assert_same_bits(tb.Run("runs/dog"), straight)
    assert_same_bits(tb.Run(drive), straight)


def test_a_call_with_no_out_finds_its_mirror_and_an_edited_one_is_refused(
    drive, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    times = train(None, drive).metrics()["seconds"]
    shutil.rmtree("runs")
    before = snapshot(drive)
    assert (train(None, drive).metrics()["seconds"] == times).all(), "it was trained again"
    with pytest.raises(tb.TunebookError, match=r"(?s)drive/dog: holds a different run.*`mirror`"):
        train(None, drive, loss=lambda model, batch: 2 * mirrored.loss(model, batch))
    assert snapshot(drive) == before
    assert os.listdir("runs").count("Sequential-2") == 0


def test_another_run_is_never_overwritten(drive, tmp_path, configure):
    train(tmp_path / "first", drive)
    twin, before = train(tmp_path / "twin", steps=16), snapshot(drive)
    with pytest.raises(tb.TunebookError, match=r"learning_rate was 0\.001 and is now 0\.1"):
        train(tmp_path / "other", drive, learning_rate=0.1)
    with pytest.raises(tb.TunebookError, match=r"(?s)another model.*a new `mirror`"):
        train(tmp_path / "other", drive, width=9)
    with pytest.raises(tb.TunebookError, match="another `mirror`"):
        tb.fit(configure("other", mirror=drive))
    with pytest.raises(tb.TunebookError, match="to step 12 apart from"):
        train(twin.folder, drive, steps=20)
    assert snapshot(drive) == before
    assert not (tmp_path / "other").exists()


def test_a_later_state_is_taken_up_and_never_replaced(configure, straight, stopped_at, drive):
    old = stopped_at(configure("old", mirror=drive), 2)
    tb.fit(configure("new", mirror=drive))
    before = snapshot(drive)
    assert_same_bits(tb.fit(configure("old", mirror=drive)), straight)
    with pytest.raises(tb.TunebookError, match="up to step 6, and going on from step 2"):
        tb.resume(old.checkpoints()[2])
    assert snapshot(drive) == before
    assert list(old.checkpoints()) == [2, 4, 6]


@pytest.mark.parametrize("place", ["notes", "run", "run/copy", "."])
def test_a_folder_that_is_not_free_is_no_mirror(tmp_path, place):
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/mine.txt").write_text("mine")
    with pytest.raises(tb.TunebookError, match=r"not a run's mirror|cannot hold its run's folder"):
        train(tmp_path / "run", tmp_path / place)
    assert list(snapshot(tmp_path)) == [tmp_path / "notes/mine.txt"]


def test_a_drive_that_is_not_mounted_is_refused(tmp_path):
    with pytest.raises(tb.TunebookError, match="no drive is mounted"):
        train(tmp_path / "run", "/content/drive/MyDrive/not-there/dog")


def test_a_finished_run_gets_a_mirror_without_training(drive, tmp_path):
    run = train(tmp_path / "run")
    times = run.metrics()["seconds"]
    assert train(run.folder, drive).config.mirror == str(drive)
    assert_same(remote := tb.Run(drive), run)
    assert (remote.metrics()["seconds"] == times).all()


def test_only_pruning_takes_a_checkpoint_from_the_mirror(tmp_path):
    kept = train(tmp_path / "a", tmp_path / "a-mirror", steps=40, keep_checkpoints=2)
    names = [path.name for path in kept.checkpoints().values()]
    assert sorted(os.listdir(tmp_path / "a-mirror/_checkpoints")) == names
    assert tb.Run(tmp_path / "a-mirror").best_step() == kept.best_step()

    train(tmp_path / "b", tmp_path / "b-mirror").checkpoints()[4].unlink()
    train(tmp_path / "b", tmp_path / "b-mirror", steps=16)
    assert list(tb.Run(tmp_path / "b-mirror").checkpoints()) == [4, 8, 12, 16]


@pytest.mark.parametrize("damage", ["missing", "cut short"])
def test_a_drive_that_had_not_synced_its_last_checkpoint_gives_the_one_before(
    drive, tmp_path, damage
):
    first = train(tmp_path / "first", drive)
    last = drive / "_checkpoints/0000012_checkpoint.zip"
    last.unlink() if damage == "missing" else os.truncate(last, 100)
    with pytest.warns(tb.TunebookWarning):
        assert_same(train(tmp_path / "second", drive), first)
    assert_same(tb.Run(drive), first)


def test_a_checkpoint_that_is_cut_short_here_comes_back_from_the_mirror(drive, tmp_path):
    os.truncate(train(tmp_path / "run", drive).checkpoints()[12], 100)
    assert_same(train(tmp_path / "run", drive, steps=16), train(tmp_path / "straight", steps=16))


def test_a_second_machine_is_refused_until_the_first_is_gone(drive, tmp_path, monkeypatch):
    monkeypatch.setenv("TUNEBOOK_HEARTBEAT_SECONDS", "0.5")
    with machine(tmp_path / "first", drive, steps=100_000) as first:
        until(lambda: mirrored_step(tmp_path / "first/run"))
        with pytest.raises(tb.TunebookError, match="is still being trained on"):
            train(tmp_path / "second", drive, steps=100_000)
        assert not (tmp_path / "second").exists()
        lose(first, tmp_path / "first")
    steps = tb.Run(drive).status.step + 4
    assert_same(train(tmp_path / "second", drive, steps=steps), train(tmp_path / "s", steps=steps))


def test_a_machine_that_comes_back_leaves_its_successor_alone(drive, tmp_path):
    with machine(tmp_path / "first", drive, steps=100_000) as first:
        until(lambda: mirrored_step(tmp_path / "first/run"))
        family = [parent := psutil.Process(first.pid), *parent.children()]
        [process.suspend() for process in family]
        train(tmp_path / "second", drive, steps=tb.Run(drive).status.step + 4)
        before, old = head(drive), tb.Run(tmp_path / "first/run")
        [process.resume() for process in family]
        until(lambda: "has taken it over" in old.status.message)
        step = old.status.step
        until(lambda: old.status.step > step)
    assert head(drive) == before
    assert_same(tb.Run(drive), tb.Run(tmp_path / "second"))


def test_a_trainer_that_is_killed_shows_so_in_its_mirror_at_once(drive, tmp_path):
    with machine(tmp_path / "gpu", drive, steps=100_000) as trainer:
        until(lambda: mirrored_step(tmp_path / "gpu/run"))
        os.kill(trainer.pid, signal.SIGKILL)
        with pytest.raises(tb.TunebookError, match="ended without warning"):
            tb.Run(drive).wait(60, progress=False)


def test_a_notice_of_termination_is_saved_and_uploaded(drive, tmp_path):
    with machine(tmp_path / "gpu", drive, steps=100_000, checkpoint_every=0) as trainer:
        until(lambda: (head(drive) or {}).get("status", {}).get("state") == "running")
        until(lambda: logged_steps(tmp_path / "gpu/run"))  # step 0 has nothing to save
        for process in (parent := psutil.Process(trainer.pid), *parent.children()):
            process.terminate()
        trainer.join()
    now = tb.Run(drive).status
    assert (now.state, [now.step]) == ("stopped", list(tb.Run(drive).checkpoints()))
    assert curve(tb.Run(drive)) == curve(tmp_path / "gpu/run")


def test_an_uploader_that_crashes_is_replaced(drive, tmp_path):
    with machine(tmp_path / "gpu", drive, steps=100_000) as trainer:
        step = until(lambda: mirrored_step(tmp_path / "gpu/run"))
        (uploader,) = psutil.Process(trainer.pid).children()
        uploader.kill()
        until(lambda: mirrored_step(tmp_path / "gpu/run") > step + 40)


def test_deleting_a_live_run_does_not_empty_its_mirror(drive, tmp_path):
    with machine(tmp_path / "gpu", drive, steps=100_000, keep_checkpoints=1) as trainer:
        until(lambda: mirrored_step(tmp_path / "gpu/run"))
        (uploader,) = psutil.Process(trainer.pid).children()
        (tmp_path / "gpu/run").rename(tmp_path / "trash")
        until(lambda: not uploader.is_running() or uploader.status() == "zombie")
    mirrored.assert_part_of(
        tb.Run(drive), train(tmp_path / "s", steps=tb.Run(drive).status.step + 1)
    )
    assert tb.Run(drive).checkpoints()


def test_a_last_upload_that_fails_is_said_and_the_same_call_completes_it(drive, tmp_path, at_step):
    at_step(5, lambda: drive.parent.rename(tmp_path / "unmounted"))
    with pytest.warns(tb.TunebookWarning, match="12 steps behind.*last upload failed.*mounted"):
        run = train(tmp_path / "run", drive, checkpoint_every=0)
    assert run.status.state == "finished"
    assert "last upload failed" in run.status.message
    assert not drive.parent.exists(), "it was written to the disk beneath the drive"
    (tmp_path / "unmounted").rename(drive.parent)
    assert not train(tmp_path / "run", drive, checkpoint_every=0).status.message
    assert_same(tb.Run(drive), run)


def test_only_what_is_used_is_downloaded(drive, tmp_path):
    run = train(tmp_path / "run", drive, width=16, steps=80, targets=["0"], rank=2)
    remote = tb.Run(drive)
    assert not remote._dashboard().failure
    assert not fetched(remote, "_checkpoints")
    assert 0 < len(fetched(remote, "samples")) < len(os.listdir(run.folder / "samples")) / 2
    remote.export(tmp_path / "export", step="best")
    assert fetched(remote, "_checkpoints") == [run.checkpoints()[run.best_step()].name]
    assert tb.diff(tmp_path / "export", run.adapter("best")).total.distance == 0
    shutil.copy(remote.checkpoints()[4], tmp_path / "copy.zip")
    assert (tmp_path / "copy.zip").read_bytes() == run.checkpoints()[4].read_bytes()


def test_every_view_of_a_mirror_says_what_the_run_itself_says(configure, drive, tmp_path):
    run, url = tb.fit(configure("dog", mirror=drive)), f"file://{drive}"
    pages = [tb.Run(at).report(tmp_path / "page.html").read_text() for at in (url, run)]
    assert pages[0] == pages[1]
    assert "drive" not in pages[0].replace("driven", "")
    E = tb.explore
    for instrument in (E.dataset, E.batch, E.loss, E.ranking, E.checkpoints, E.adapters, E.runs):
        assert not instrument(url).failure
    for action in (lambda run: run.branch(2, tmp_path / "b"), lambda run: run.prune(1)):
        with pytest.raises(tb.TunebookError, match=r"run\.pull"):
            action(tb.Run(url))


def test_a_cleared_cache_costs_only_a_download(drive, tmp_path):
    run, remote = train(tmp_path / "run", drive), tb.Run(drive)
    assert cli.main(["cache", "--clear"]) == 0
    assert_same(remote, run)


def test_pull_copies_a_run_and_keeps_a_later_one(drive, tmp_path):
    run, copy = train(tmp_path / "run", drive), tmp_path / "copy"
    assert cli.main(["pull", str(drive), str(copy)]) == 0
    assert_same(tb.Run(copy), run)
    first = tb.Run(copy).checkpoints()[4].stat().st_ino
    train(run.folder, drive, steps=16)
    assert_same(tb.Run(drive).pull(copy), run)
    assert tb.Run(copy).checkpoints()[4].stat().st_ino == first, "it was fetched again"
    train(copy, steps=20)
    with pytest.raises(tb.TunebookError, match="is further on"):
        tb.Run(drive).pull(copy)
    with pytest.raises(tb.TunebookError, match="holds something else"):
        tb.Run(drive).pull(tmp_path)


def test_a_name_in_the_index_cannot_leave_the_folder(drive, tmp_path, cache):
    run = train(tmp_path / "run", drive)
    names = ["../outside", "inputs/../../outside", str(tmp_path / "outside"), ".lock", "inputs/.."]
    (tmp_path / "drive/outside").write_text("x")
    with (drive / "_index/0000000").open("a") as index:
        index.writelines(json.dumps([name, [1, 1]]) + "\n" for name in names)
    size = (drive / "_index/0000000").stat().st_size
    (drive / "mirror.json").write_text(json.dumps(head(drive) | {"index_bytes": size}))
    assert_same(tb.Run(drive).pull(tmp_path / "copies/dog"), run)
    assert [*tmp_path.rglob("outside"), *cache.rglob("outside")] == [tmp_path / "drive/outside"]


def test_a_branch_does_not_write_to_its_parents_mirror(configure, drive, tmp_path):
    parent = tb.fit(configure(mirror=drive))
    before = snapshot(drive)
    assert parent.branch(4, tmp_path / "plain", learning_rate=0.1).config.mirror is None
    with pytest.raises(tb.TunebookError, match="holds a different run"):
        parent.branch(4, tmp_path / "same", learning_rate=0.1, mirror=drive)
    assert snapshot(drive) == before
    branch = parent.branch(4, tmp_path / "own", learning_rate=0.1, mirror=tmp_path / "drive/own")
    assert_same_bits(tb.Run(tmp_path / "drive/own"), branch)


def experiment(out, learning_rate):
    return train(out, learning_rate=learning_rate)


@pytest.mark.parametrize("kind", ["config", "function"])
def test_a_sweep_has_a_folder_in_its_mirror_for_each_run(kind, configure, drive, tmp_path):
    given = experiment if kind == "function" else configure(steps=2, preview_every=0)
    sweep = partial(tb.sweep, given, mirror=drive, learning_rate=[0.01, 0.1])
    (first := sweep(out=tmp_path / "first")).wait(progress=False)
    assert sorted(os.listdir(drive)) == ["learning_rate=0.01", "learning_rate=0.1"]
    assert tb.compare(f"file://{drive}").verdict == tb.compare(first).verdict
    (second := sweep(out=tmp_path / "second")).wait(progress=False)
    for old, new in zip(first, second, strict=True):
        assert (old.metrics()["seconds"] == new.metrics()["seconds"]).all(), "it was trained again"


@pytest.mark.parametrize(
    "url",
    [
        "s3://KEY:hunter2/+x@bucket/run",
        "ssh://me:hunter2@host/run",
        "s3://bucket/run?secret=hunter2",
        "simplecache::s3://bucket/hunter2",
    ],
)
def test_an_address_with_a_password_is_refused_and_never_repeated(url, tmp_path, configure):
    config = tmp_path / "config.json"
    save_config(configure().model_copy(update={"mirror": url}), config)
    calls = [partial(train, tmp_path / "run", url), partial(tb.fit, config), partial(tb.Run, url)]
    for call in (*calls, partial(configure, mirror=url), partial(configure, out=url)):
        with pytest.raises((tb.TunebookError, ValueError)) as refusal:
            call()
        assert "hunter2" not in str(refusal.value)
    assert not (tmp_path / "run").exists()


def test_a_follower_ends_with_the_same_log_however_it_was_cut(monkeypatch):
    monkeypatch.setattr(mirror, "BLOCK", 256)
    chance, theirs, ours = random.Random(0), [], io.BytesIO()
    for _ in range(300):
        if chance.random() < 0.2:
            del theirs[chance.randint(0, len(theirs)) :]
        for _ in range(chance.randint(0, 30)):
            theirs.append(b"%.9f%s\n" % (chance.random(), b"x" * chance.choice([0, 9, 700])))
        log = b"".join(theirs) + b"half" * chance.randint(0, 1)
        mirror.follow(ours, lambda start, end, log=log: log[start:end], len(log))
        assert ours.getvalue() == log


def test_nothing_trains_in_the_view_of_a_remote_run(configure, drive):
    tb.fit(configure(mirror=drive))
    remote, before = tb.Run(drive), snapshot(drive)
    for call in (
        partial(tb.resume, remote.checkpoints()[6], steps=8),
        partial(tb.fit, configure(out=remote.folder, steps=8)),
        partial(remote.pull, remote.folder),
    ):
        with pytest.raises(tb.TunebookError, match=f"{drive}: is only a view"):
            call()
    assert snapshot(drive) == before


def test_a_damaged_checkpoint_never_replaces_a_whole_one(drive, tmp_path):
    run, straight = train(tmp_path / "run", drive), train(tmp_path / "straight", steps=16)
    copy = tb.Run(drive).pull(tmp_path / "copy")
    os.truncate(run.checkpoints()[4], 0)
    with run.checkpoints()[12].open("r+b") as file:  # at the same size
        file.seek(-1500, os.SEEK_END)
        file.write(b"\xff" * 8)
    train(run.folder, drive, steps=16)
    assert_same(tb.Run(drive), straight)
    os.truncate(drive / "_checkpoints/0000008_checkpoint.zip", 100)
    assert_same(tb.Run(drive).pull(copy.folder), straight)


def test_the_same_call_mends_a_mirror_and_brings_it_new_notes(drive, tmp_path):
    run = train(tmp_path / "run", drive, notes="try 1")
    assert tb.Run(train(run.folder, drive, notes="try 2").config.mirror).notes == "try 2"
    for name in ("_checkpoints/0000012_checkpoint.zip", "samples/0000004.json", "_log/0000000"):
        (drive / name).unlink()
        train(run.folder, drive)
        assert_same(tb.Run(drive).pull(tmp_path / name.replace("/", "-")), run)


@pytest.mark.parametrize("name", ["mirror.json", "_index/0000000", "_log/0000000"])
@pytest.mark.parametrize("fate", ["is old", "is empty"])
def test_a_file_that_a_drive_had_not_synced_costs_no_checkpoint(drive, tmp_path, name, fate):
    """The mirror's other files are 28 steps ahead, and its earlier checkpoints are pruned."""
    settings = {"keep_checkpoints": 1, "held_out": None}
    train(tmp_path / "first", drive, **settings)
    old = (drive / name).read_bytes()
    train(tmp_path / "first", drive, steps=40, **settings)
    (drive / name).write_bytes(old if fate == "is old" else b"")
    if (name, fate) == ("mirror.json", "is empty"):
        with pytest.raises(tb.TunebookError, match="damaged"):
            train(tmp_path / "second", drive, steps=44, **settings)
        assert (drive / "_checkpoints/0000040_checkpoint.zip").exists()
        return
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        second = train(tmp_path / "second", drive, steps=44, **settings)
    assert any("lost the curve" in str(each.message) for each in said) == ("log" in name)
    assert json.loads((second.folder / "status.json").read_text())["first_step"] == 40
    straight = train(tmp_path / "straight", steps=44, **settings)
    assert members(tb.Run(drive).checkpoints()[44]) == members(straight.checkpoints()[44])


def test_a_smaller_disk_gets_the_checkpoints_that_it_would_keep(drive, tmp_path, monkeypatch):
    first = train(tmp_path / "first", drive, width=200, steps=40)
    usage = shutil.disk_usage(tmp_path)._replace(free=5 * first.checkpoints()[4].stat().st_size)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(tb.TunebookError, match="Set keep_checkpoints"):
        train(tmp_path / "second", drive, width=200, steps=44)
    second = train(tmp_path / "second", drive, width=200, steps=44, keep_checkpoints=1)
    assert set(second.checkpoints()) == {second.best_step(), 44}


def test_more_steps_with_no_out_are_told_how_to_go_on(drive, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train(None, drive)
    for _ in ("here", "on a new machine"):
        with pytest.raises(tb.TunebookError, match=r'(?s)steps.*give out="runs/Sequential"'):
            train(None, drive, steps=16)
        shutil.rmtree("runs")
    assert train("runs/Sequential", drive, steps=16).status.step == 16


def test_a_chmod_of_a_live_run_does_not_end_its_mirror(drive, tmp_path, at_step):
    at_step(5, lambda: subprocess.run(["chmod", "-R", "g+w", tmp_path / "run"], check=True))
    assert_same(tb.Run(train(tmp_path / "run", drive).config.mirror), tb.Run(tmp_path / "run"))


def test_a_stop_that_nobody_answers_says_so(drive, tmp_path):
    with machine(tmp_path / "gpu", drive, steps=100_000) as trainer:
        until(lambda: mirrored_step(tmp_path / "gpu/run"))
        lose(trainer, tmp_path / "gpu")
    with pytest.raises(tb.TunebookError, match=r"drive/dog: .* does not answer"):
        tb.Run(drive).stop()
    steps = tb.Run(drive).status.step + 8
    assert train(tmp_path / "next", drive, steps=steps).status.state == "finished"


def test_a_mirror_of_version_1_opens_whole(tmp_path):
    run, remote = tb.Run(FIXTURES / "format_1/run"), tb.Run(FIXTURES / "mirror_1")
    assert (remote.status.state, curve(remote)) == (run.status.state, curve(run))
    copy = remote.pull(tmp_path / "copy")
    for step, path in run.checkpoints().items():
        assert copy.checkpoints()[step].read_bytes() == path.read_bytes()
