import json

import pytest

import tunebook as tb
from tests.helpers import step_line
from tunebook.runs import lock, status


def test_asking_for_a_step_that_is_not_there_lists_the_nearest(configure):
    run = tb.fit(configure())
    with pytest.raises(tb.TunebookError, match="no batch at step 9; the nearest are 4, 5, 6"):
        run.batch(9)
    with pytest.raises(tb.TunebookError, match="no samples at step 1; the nearest are 0, 3, 6"):
        run.samples(1)
    with pytest.raises(tb.TunebookError, match="no checkpoint at step 3; the nearest are 2, 4, 6"):
        run.adapter(3)


def test_a_folder_that_is_not_a_run(tmp_path):
    with pytest.raises(tb.TunebookError, match="not a run folder"):
        tb.Run(tmp_path)


def test_time_left_goes_by_the_clock_and_leaves_out_a_pause(configure):
    run = tb.fit(configure(steps=10))
    clock = {1: 0, 2: 1, 3: 5000, 4: 5002, 5: 5006}
    lines = (json.dumps(step_line(step, time=time)) for step, time in clock.items())
    (run.folder / "metrics.jsonl").write_text("\n".join(lines) + "\n")
    with lock.acquire(run.folder):
        status.write(run.folder, "running", first_step=2)
        assert run.status.seconds_left == 5 * 3


def test_a_stop_request_does_not_outlive_the_run(configure):
    run = tb.fit(configure(steps=1))
    run.stop()
    (run.folder / status.STOP).touch()  # as if the trainer had been killed before it saw this
    assert tb.resume(run, steps=3).status.state == "finished"
