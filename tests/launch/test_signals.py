import io
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from jupyter_client.manager import start_new_kernel
from tqdm import tqdm

import tunebook as tb
from tests.helpers import TUNEBOOK, assert_same_bits, logged_steps, save_config, until

ENDLESS = {"steps": 100_000, "checkpoint_every": 0, "preview_every": 0, "evaluate_every": 0}


@pytest.mark.parametrize(
    ("number", "ending"),
    [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)],
)
def test_a_signal_saves_the_step_then_ends_the_program(
    configure, straight, at_step, number, ending
):
    handler = signal.getsignal(number)
    at_step(3, lambda: os.kill(os.getpid(), number))
    with pytest.raises(ending):
        tb.fit(config := configure())
    run = tb.Run(config.out)
    assert (run.status.state, max(run.checkpoints())) == ("stopped", 3)
    assert signal.getsignal(number) is handler
    assert_same_bits(tb.resume(run), straight)


def test_a_second_ctrl_c_stops_at_once_and_harms_nothing(configure, straight, at_step):
    at_step(3, lambda: [signal.raise_signal(signal.SIGINT) for _ in range(2)])
    with pytest.raises(KeyboardInterrupt):
        tb.fit(config := configure())
    run = tb.Run(config.out)
    assert (run.status.state, max(run.checkpoints())) == ("stopped", 2)
    assert_same_bits(tb.resume(run), straight)


def test_ctrl_c_saves_even_if_it_also_ended_the_reader_of_our_output(
    configure, at_step, monkeypatch
):
    reader, writer = os.pipe()
    with io.TextIOWrapper(io.FileIO(writer, "w"), write_through=True) as pipe:
        monkeypatch.setattr(sys, "stderr", pipe)
        # The pause makes the progress bar due for a redraw.
        at_step(3, lambda: (os.close(reader), signal.raise_signal(signal.SIGINT), time.sleep(0.2)))
        with pytest.raises(KeyboardInterrupt):
            tb.fit(config := configure())
    assert max(tb.Run(config.out).checkpoints()) == 3
    with ThreadPoolExecutor() as pool:  # later bars, in any thread, must not find the lock held
        lock = tqdm.get_lock().th_lock
        assert pool.submit(lambda: lock.acquire(timeout=5) and not lock.release()).result()


def test_fit_works_off_the_main_thread(configure):
    with ThreadPoolExecutor() as pool:
        assert pool.submit(tb.fit, configure(steps=1)).result().status.state == "finished"


@pytest.mark.slow
def test_ctrl_c_at_the_command_line(configure, tmp_path):
    config = configure(**ENDLESS)
    command = [*TUNEBOOK, "train", save_config(config, tmp_path / "c.json")]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            until(lambda: logged_steps(config.out) > 10)
            process.send_signal(signal.SIGINT)
            printed = process.communicate(timeout=60)[1]
        finally:
            process.kill()
    step = max(tb.Run(config.out).checkpoints())
    assert (process.returncode, step) == (130, logged_steps(config.out))
    assert f"saved and stopped at step {step}" in printed
    assert "Traceback" not in printed
    assert "/100000 [00:0" in printed  # the progress bar


@pytest.fixture
def kernel(monkeypatch):
    monkeypatch.setenv("PATH", f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}")
    manager, client = start_new_kernel()
    yield manager, client
    client.stop_channels()
    if manager.is_alive():
        manager.shutdown_kernel(now=True)


@pytest.mark.slow
def test_jupyters_interrupt_saves_then_stops(configure, kernel, tmp_path):
    manager, client = kernel
    file = save_config(config := configure(**ENDLESS), tmp_path / "c.json")
    asked = client.execute(f"import tunebook as tb; tb.fit({str(file)!r})")
    until(lambda: logged_steps(config.out) > 2)
    manager.interrupt_kernel()
    # A kernel that was slow to start was asked more than once whether it is ready.
    while (reply := client.get_shell_msg(timeout=60))["parent_header"]["msg_id"] != asked:
        assert reply["msg_type"] == "kernel_info_reply"
    assert reply["content"]["ename"] == "KeyboardInterrupt"
    run = tb.Run(config.out)
    assert (run.status.state, list(run.checkpoints())) == ("stopped", [run.status.step])


@pytest.mark.slow
def test_a_started_run_outlives_its_kernel(configure, kernel, tmp_path):
    manager, client = kernel
    file = save_config(config := configure(**ENDLESS), tmp_path / "c.json")
    client.execute(f"import tunebook as tb; tb.start({str(file)!r}).wait()")
    until(lambda: logged_steps(config.out) > 2)
    manager.shutdown_kernel()
    run = tb.Run(config.out)
    reached = run.status.step
    until(lambda: run.status.step > reached + 5)
    assert run.status.state == "running"
