import os
import signal
import subprocess

import pytest

import tunebook as tb
from tests.helpers import TUNEBOOK, assert_same_bits, python, save_config, until

pytestmark = pytest.mark.slow


def test_start_attach_stop_and_resume(configure, tmp_path):
    config = configure(steps=100_000, checkpoint_every=0, evaluate_every=0, preview_every=0)
    run = tb.start(config)
    assert run.status.state == "starting"
    assert tb.start(config).folder == run.folder  # even before the model has loaded
    until(lambda: run.status.step > 3)
    pid = run.status.pid
    assert pid not in (None, os.getpid())
    assert tb.start(config).status.pid == pid
    assert run.status.seconds_left > 60

    with pytest.raises(tb.TunebookError, match="different run"):
        tb.start(config.model_copy(update={"seed": 1}))
    for second in (lambda: tb.fit(config), lambda: tb.resume(run), lambda: run.prune(1)):
        with pytest.raises(tb.TunebookError, match="another process is already training"):
            second()
    command = [*TUNEBOOK, "train", save_config(config, tmp_path / "c.json")]
    refused = subprocess.run(command, capture_output=True, text=True)
    assert (refused.returncode, "already training" in refused.stderr) == (1, True)
    with pytest.raises(TimeoutError):
        run.wait(timeout=0.1)

    run.stop()
    step = run.status.step
    assert (run.status.state, list(run.checkpoints())) == ("stopped", [step])
    tb.resume(run, steps=step + 3, background=True).wait()
    assert_same_bits(run, tb.fit(run.config.model_copy(update={"out": tmp_path / "straight"})))


def test_a_failure_says_why_and_the_mended_config_can_use_the_folder(configure):
    run = tb.start(configure(targets=["to_qq"]))
    with pytest.raises(tb.TunebookError, match='"to_qq" matches no layer'):
        run.wait()
    assert run.status.state == "failed"
    assert "to_qq" in repr(run)
    assert tb.fit(configure()).status.state == "finished"


def test_a_crash_is_noticed_and_shows_what_the_process_printed(configure):
    run = tb.start(configure(steps=100_000))
    until(run.checkpoints)
    os.kill(run.status.pid, signal.SIGABRT)
    with pytest.raises(tb.TunebookError, match=r"(?s)ended without warning.*Fatal Python error"):
        run.wait()
    assert run.status.state == "killed"


def test_starting_loads_no_framework_and_ignores_the_users_modules(configure, tmp_path):
    (tmp_path / "diffusers.py").write_text("raise SystemExit('the wrong diffusers')")
    code = "import sys, tunebook as tb; tb.start(sys.argv[1]).wait()"
    code += "; print(sys.modules.keys() & {'torch', 'ml_dtypes'})"  # a second each
    file = save_config(configure(), tmp_path / "c.json")
    assert python(code, file, cwd=tmp_path) == "set()\n"
    assert tb.Run(tmp_path / "run").status.state == "finished"
