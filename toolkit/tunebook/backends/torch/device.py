"""Choosing a device and a precision, and making the device repeat itself."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from tunebook.core.errors import TunebookError


def choose_device(name: str) -> torch.device:
    present = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    present += ["mps"] * torch.backends.mps.is_available() + ["cpu"]
    chosen = present[0] if name == "auto" else name
    if name == "cuda" and torch.cuda.device_count():  # Ray sets each worker's own
        chosen = f"cuda:{torch.cuda.current_device()}"
    if chosen not in present:
        raise TunebookError(
            f'device "{name}" is not available; torch finds {", ".join(present)}. '
            'Train or resume with device "auto"'
        )
    return torch.device(chosen)


def choose_precision(name: str, device: torch.device) -> str:
    """ "auto" is bfloat16 on a GPU that has it in hardware. Most CPUs emulate it, slowly."""
    if device.type == "cuda":
        with torch.cuda.device(device):
            native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device.type == "mps" and torch.backends.mps.is_macos_or_newer(14, 0)
    if name == "auto":
        return "bfloat16" if native else "float32"
    if name == "bfloat16" and not native and device.type != "cpu":
        raise TunebookError(f'{device} has no bfloat16; set precision to "float32" or "auto"')
    return name


def describe(device: torch.device) -> str:
    """What decides the order of a sum on this device, and so its last bits."""
    if device.type == "cuda":
        return str(torch.cuda.get_device_name(device))
    if device.type == "cpu":
        kind = torch.backends.cpu.get_cpu_capability()
        return f"cpu ({kind}, {torch.get_num_threads()} threads)"
    return device.type


@contextmanager
def undisturbed() -> Iterator[None]:
    """Making layers draws from torch's global generator, which is the user's."""
    with torch.random.fork_rng(devices=[]):
        yield


@contextmanager
def seeded(device: torch.device) -> Iterator[None]:
    """The same random numbers on this device each time, and the user's own afterwards."""
    if device.type == "cpu":
        with undisturbed():
            torch.default_generator.manual_seed(0)
            yield
        return
    own = torch.get_device_module(device)
    before = own.get_rng_state(device)
    own.set_rng_state(torch.Generator(device).manual_seed(0).get_state(), device)
    try:
        yield
    finally:
        own.set_rng_state(before, device)


@contextmanager
def repeatable(device: torch.device) -> Iterator[None]:
    """Ask CUDA for deterministic kernels, then put the process's own choices back."""
    if device.type != "cuda":
        yield
        return
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    was_on = torch.are_deterministic_algorithms_enabled()
    warned_only = torch.is_deterministic_algorithms_warn_only_enabled()
    benchmarked = torch.backends.cudnn.benchmark
    # Not warn_only: that leaves attention's backward pass non-deterministic.
    torch.use_deterministic_algorithms(True)
    torch.backends.cudnn.benchmark = False
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_on, warn_only=warned_only)
        torch.backends.cudnn.benchmark = benchmarked
