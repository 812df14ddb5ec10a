import importlib.util
import shutil
import threading
import time

import pytest

import tunebook as tb
from tests.helpers import assert_same_bits, save_photo, save_pipeline, snapshot, step_line, until
from tunebook.diffusion import models
from tunebook.runs import lock, metrics


@pytest.mark.parametrize(
    "change",
    [{"seed": 1}, {"learning_rate": 0.1}, {"batch_size": 2}, {"rank": 4}, {"resolution": 8}],
    ids=str,
)
@pytest.mark.parametrize("launch", [tb.fit, tb.start])
def test_a_different_run_is_never_overwritten(configure, launch, change):
    run = tb.fit(configure(steps=1))
    before = snapshot(run)
    with pytest.raises(tb.TunebookError, match=f"(?s)different run.*{next(iter(change))} was"):
        launch(configure(steps=1, **change))
    assert snapshot(run) == before


def test_a_finished_run_is_not_passed_off_as_one_on_other_photos(configure, tmp_path):
    tb.fit(configure(steps=1))
    save_photo(tmp_path / "cats/a.png", 9)
    with pytest.raises(tb.TunebookError, match="trained on other data"):
        tb.fit(configure(steps=1, data=tmp_path / "cats"))


def test_writing_out_a_default_is_the_same_run(configure):
    config = tb.fit(configure(steps=1)).config
    spelt = {"learning_rate": config.learning_rate, "targets": config.targets[::-1], "alpha": 2}
    assert tb.fit(configure(steps=2, **spelt)).status.step == 2


@pytest.mark.parametrize("what", ["seed", "pictures", "model"])
def test_a_checkpoint_of_another_run_is_refused(configure, tmp_path, what):
    change = {
        "seed": {"seed": 1},
        "pictures": {"data": save_photo(tmp_path / "cats/a.png", 9).parent},
        "model": {"model": save_pipeline(tmp_path / "base", seed=1)},
    }[what]
    ours, other = tb.fit(configure(steps=1)), tb.fit(configure("other", steps=2, **change))
    shutil.copy(other.checkpoints()[2], ours.folder / "_checkpoints")
    with pytest.raises(tb.TunebookError, match=rf"\.zip: belongs to another run: .*{what}"):
        tb.resume(ours, steps=3)


@pytest.mark.parametrize("name", ["notes.txt", "run.json"])
def test_a_folder_with_other_files_is_not_taken_over(configure, tmp_path, name):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / name).write_text("{}")
    with pytest.raises(tb.TunebookError, match="holds files that are not a run"):
        tb.fit(configure())
    assert snapshot(tmp_path / "run") == {tmp_path / "run" / name: b"{}"}


def test_all_problems_are_listed_before_a_model_loads(configure, photos, monkeypatch):
    monkeypatch.setattr(models, "locate", lambda *_: pytest.fail("a model was looked for"))
    (photos / "0.png").write_bytes((photos / "0.png").read_bytes()[:200])
    (photos / "1.png").write_bytes(b"")
    (photos / "orphan.txt").write_text("nobody")
    shutil.copy(photos / "2.png", photos / "copy.png")
    with pytest.raises(tb.TunebookError, match=r"(?s)0\.png.*1\.png.*copy\.png.*orphan\.txt"):
        tb.fit(config := configure())
    assert not config.out.exists()


def test_problems_that_lose_nothing_only_warn(configure, photos):
    (photos / "orphan.txt").write_text("nobody")
    with pytest.warns(tb.TunebookWarning, match=r"orphan\.txt"):
        assert tb.fit(configure(steps=1)).status.state == "finished"


def test_a_held_out_copy_of_a_trained_picture_is_refused(configure, photos, tmp_path):
    (tmp_path / "held").mkdir()
    shutil.copy(photos / "2.png", tmp_path / "held/leak.png")
    with pytest.raises(tb.TunebookError, match=r"leak\.png: is held out, but 2"):
        tb.fit(configure(held_out=tmp_path / "held"))


def test_a_run_inside_its_data_does_not_train_on_its_own_pictures(configure, photos):
    run = tb.resume(tb.fit(configure("photos/run", steps=1)), steps=2)
    assert run.sample_steps() == [0, 1, 2]
    assert len(tb.check(photos).items) == 5


def test_the_prompt_captions_files_that_have_none(configure, photos):
    (photos / "1.txt").unlink()
    batch = tb.fit(configure(steps=1, batch_size=5, prompt="a dog")).batch(1)
    captions = dict(zip(batch.paths, batch.captions, strict=True))
    assert (captions["0.png"], captions["1.png"]) == ("caption 0", "a dog")


def test_a_missing_framework_names_the_extra(configure, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda n: None if n == "torch" else find(n))
    with pytest.raises(tb.TunebookError, match=r'needs torch; .*"torch" extra'):
        tb.start(configure())


def test_a_resume_waits_for_the_worker_of_a_driver_that_died(configure, stopped_at, straight):
    run = stopped_at(configure(), 2)
    (post := run.folder / lock.JOB_FOLDERS / "job").mkdir(parents=True)
    held = lock.acquire_as_worker(run.folder)

    def orphan():
        with held:
            until(lambda: not post.exists())
            time.sleep(0.5)
            metrics.append(run.folder, step_line(3))

    threading.Thread(target=orphan).start()
    assert_same_bits(tb.resume(run), straight)
