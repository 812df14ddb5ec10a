"""Choosing a device and a precision, and making the device repeat itself."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.utils.deterministic

from tunebook.errors import TunebookError
from tunebook.training.config import TrainingConfig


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
    """Resolves "auto" to 16 bits on a GPU, and to float32 on a CPU, which is slow in fewer."""
    half = half_precision(device)
    if name == "auto":
        is_fast = device.type == "cuda" or (device.type == "mps" and half == "bfloat16")
        return half if is_fast else "float32"
    if name == "bfloat16" and half != "bfloat16":
        raise TunebookError(f'{device} has no bfloat16; set precision to "float16" or "auto"')
    return name


def half_precision(device: torch.device) -> str:
    """Returns "bfloat16", or "float16" for a GPU that lacks it, such as a T4 or a V100."""
    if device.type == "cuda":
        with torch.cuda.device(device):
            has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        has_bfloat16 = device.type == "cpu" or torch.backends.mps.is_macos_or_newer(14, 0)
    return "bfloat16" if has_bfloat16 else "float16"


def describe(device: torch.device) -> str:
    """Returns what decides the order of a sum on this device, and so its last bits."""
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
    """Gives the same random numbers on this device each time, and the user's own afterwards."""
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
def repeatable(device: torch.device, deterministic: bool = True) -> Iterator[None]:
    """Asks CUDA for deterministic kernels, or for its usual ones, then puts the process's own
    choices back."""
    if device.type != "cuda":
        yield
        return
    was_on = torch.are_deterministic_algorithms_enabled()
    warned_only = torch.is_deterministic_algorithms_warn_only_enabled()
    benchmarked = torch.backends.cudnn.benchmark
    mode: Any = torch.utils.deterministic
    filled = mode.fill_uninitialized_memory
    # Not warn_only: that leaves attention's backward pass non-deterministic.
    torch.use_deterministic_algorithms(deterministic)
    torch.backends.cudnn.benchmark = benchmarked and not deterministic
    mode.fill_uninitialized_memory = False  # a kernel for each new tensor, which nothing reads
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_on, warn_only=warned_only)
        torch.backends.cudnn.benchmark = benchmarked
        mode.fill_uninitialized_memory = filled


def has_own_memory(config: TrainingConfig) -> bool:
    """Returns whether the run's device has memory apart from the machine's."""
    return config.backend == "torch" and choose_device(config.device).type == "cuda"
