"""Machines that the tests do not run on, as far as one can stand in for them, and bad luck."""

import io
import json
import os
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import tunebook as tb
from tests.helpers import assert_same_bits, python, until
from tunebook.backends.torch import device, learner
from tunebook.diffusion import memory
from tunebook.launch import interpreter, processes
from tunebook.launch.progress import progress_bar
from tunebook.runs import atomic, lock


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA out of memory"),
        RuntimeError("MPS backend out of memory (MPS allocated: 18 GB)"),
        RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 9 bytes"),
    ],
    ids=["cuda", "mps", "cpu"],
)
def test_running_out_of_memory_names_the_next_thing_until_none_is_left(tune, monkeypatch, error):
    def fail(*_):
        raise error

    monkeypatch.setattr(learner.TorchLearner, "_gradients", fail)
    changes = {"gradient_checkpointing": False}
    for key, value in [
        ("micro_batch_size", 1),
        ("gradient_checkpointing", True),
        ("precision", "bfloat16"),
        ("quantize", 8),
        ("quantize", 4),
    ]:
        advice = f"ran out of memory in training; resume with {key} = {json.dumps(value)}$"
        with pytest.raises(tb.TunebookError, match=advice):
            tb.fit(tune("flux-schnell", **changes))
        changes[key] = value
    with pytest.raises(tb.TunebookError, match="use a device with more memory"):
        tb.fit(tune("flux-schnell", **changes))


def test_a_model_that_does_not_load_is_not_told_to_cut_its_batch(tune, monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr("tunebook.backends.torch.frozen.load", fail)
    with pytest.raises(tb.TunebookError, match="as the model loaded; resume with quantize = 8"):
        tb.fit(tune("flux-schnell", precision="bfloat16"))


def test_a_card_with_no_bfloat16_is_not_sent_back_to_float16(tune, monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr("tunebook.backends.torch.frozen.load", fail)
    monkeypatch.setattr("tunebook.diffusion.budget.half_precision", lambda _: "float16")
    with pytest.raises(tb.TunebookError, match="resume with quantize = 8"):
        tb.fit(tune("flux-schnell", precision="float32"))


@pytest.mark.parametrize("call", ["from_pretrained", "forward"])
def test_a_text_encoder_with_no_room_is_named(tune, monkeypatch, call):
    def fail(*_, **__):
        raise RuntimeError("DefaultCPUAllocator: can't allocate memory")

    config = tune("sd15")
    monkeypatch.setattr(f"transformers.CLIPTextModel.{call}", fail)
    with pytest.raises(tb.TunebookError, match='in the text encoder; resume with precision = "bf'):
        tb.fit(config)


def test_the_settings_that_a_plan_names_do_fit(tune, monkeypatch):
    config = tune("flux-schnell", batch_size=64, resolution=512, gradient_checkpointing=True)
    size = tb.plan(config).memory["training"] - 1
    monkeypatch.setattr(memory, "available", lambda _: ("a small card", size))
    advice = tb.plan(config).notes[-1]
    assert advice == "It would fit with micro_batch_size = 1"
    assert tb.plan(config.model_copy(update={"micro_batch_size": 1})).notes == []


def test_a_macs_plan_counts_attentions_matrix_and_only_its_gpus_memory(film, monkeypatch):
    config = film(
        "wan", buckets=[(9, 512, 512)], batch_size=1, device="auto", gradient_checkpointing=True
    )
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    fused = tb.plan(config).memory["training"]
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.backends.mps, "is_macos_or_newer", lambda *_: True)
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 12 * 10**9)
    plan = tb.plan(config)
    heads = json.loads(Path(config.model, "transformer/config.json").read_text())
    matrix = heads["num_attention_heads"] * (3 * 32 * 32) ** 2 * 4
    assert 2 * matrix < plan.memory["training"] - fused < 4 * matrix
    assert plan.available == 12 * 10**9


def test_auto_keeps_a_runs_precision_on_the_same_device(configure, stopped_at, monkeypatch):
    """As when a release took float32 on a card that the next one trains in float16."""
    options = {"precision": "auto", "device": "cpu"}
    straight = tb.fit(configure("straight", **options))
    run = stopped_at(configure(**options), 3)
    monkeypatch.setattr(learner, "choose_precision", lambda n, _: n.replace("auto", "float16"))
    assert_same_bits(tb.resume(run), straight)
    assert run.config.precision == "auto"


def test_a_gpu_with_no_bfloat16_gets_float16(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device", lambda _: torch.no_grad())
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: False)
    assert device.choose_precision("auto", torch.device("cuda:0")) == "float16"
    with pytest.raises(tb.TunebookError, match='set precision to "float16" or "auto"'):
        device.choose_precision("bfloat16", torch.device("cuda:0"))


def test_a_colab_secret_reaches_another_process(monkeypatch):
    """Colab's module answers only in the kernel."""
    monkeypatch.delenv("HF_TOKEN", raising=False)
    monkeypatch.setattr("huggingface_hub.get_token", lambda: "hf_made_up")
    assert "HF_TOKEN" not in interpreter.python("")[1]
    monkeypatch.setitem(sys.modules, "google.colab", SimpleNamespace())
    assert interpreter.python("")[1]["HF_TOKEN"] == "hf_made_up"


def test_the_background_process_is_a_new_program_and_nobodys_child(tmp_path, monkeypatch):
    """Linux flags a process that was forked and has not started a program, which Metal refuses."""
    code = "import sys, pathlib; stat = pathlib.Path('/proc/self/stat').read_text()\n"
    code += "pathlib.Path(sys.argv[1], 'stat').write_text(stat + '.')"
    monkeypatch.setattr(processes, "python", lambda _: ([sys.executable, "-c", code], os.environ))
    processes.spawn(lock.acquire(tmp_path), 1)
    until(lambda: (tmp_path / "stat").exists() and (tmp_path / "stat").read_text().endswith("."))
    _, parent, _, _, _, _, flags, *_ = (tmp_path / "stat").read_text().rpartition(")")[2].split()
    assert (int(parent) == os.getpid(), int(flags) & 0x40) == (False, 0)


def test_a_log_file_gets_few_redraws(monkeypatch):
    monkeypatch.setattr(sys, "stderr", log := io.StringIO())
    with progress_bar(0, 5, "run", shown=True) as show:
        for step in range(1, 6):
            time.sleep(0.11)
            show(step, "")
    assert log.getvalue().count("\r") == 2
    assert "5/5" in log.getvalue()


def test_what_a_killed_process_left_in_the_cache_goes_and_a_live_ones_stays(configure, cache):
    code = """
import os, pathlib, sys
from tunebook.runs import atomic
with atomic.replacing(pathlib.Path(sys.argv[1])) as file:
    file.write(b"half"), file.flush(), os._exit(0)
"""
    python(code, cache / "texts/killed")
    assert len(list(cache.rglob("*.partial"))) == 1
    with atomic.replacing(cache / "texts/live") as file:
        file.write(b"whole")
        file.flush()
        tb.fit(configure(steps=1))
    assert [path.name for path in (cache / "texts").iterdir()] == ["live"]


def test_a_disk_with_no_room_for_a_new_file_is_still_named(configure, at_step, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    at_step(3, lambda: monkeypatch.setattr(os, "fsync", full))
    with pytest.raises(tb.TunebookError, match="No space left"):
        tb.fit(config := configure())
    now = tb.Run(config.out).status
    assert (now.state, "No space left on device" in now.message) == ("failed", True)
