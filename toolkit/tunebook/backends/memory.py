"""Giving memory back, between the stages of a run and after it, and telling when it runs out."""

import ctypes
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from tunebook.errors import TunebookError

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # glibc's names for them
# Only CUDA has an error of its own. These are the words of CUDA and MPS, torch's CPU, and MLX.
_EXHAUSTED = ("out of memory", "can't allocate memory", "malloc]", "Insufficient Memory")


class OutOfMemoryError(TunebookError):
    """A device has no room for a model or for a step."""


@contextmanager
def naming_exhaustion(device: object) -> Iterator[None]:
    """Turns each framework's way of running out of memory into an `OutOfMemoryError`."""
    try:
        yield
    except RuntimeError as error:
        is_cudas = type(error).__name__ == "OutOfMemoryError"
        if is_cudas or any(words in str(error) for words in _EXHAUSTED):
            raise OutOfMemoryError(f"{device} ran out of memory") from error
        raise


@contextmanager
def advising(device: object, part: str, cure: str) -> Iterator[None]:
    """Names the part of a pipeline that runs out of memory, and its own cure. The error is a plain
    one, so that it gets no advice about the denoiser as well."""
    try:
        with naming_exhaustion(device):
            yield
    except OutOfMemoryError as error:
        raise TunebookError(f"{error} in the {part}; {cure}") from error


def release() -> None:
    """Frees the models that nothing refers to any more."""
    gc.collect()
    empty_caches()


def empty_caches() -> None:
    """Frees each framework's spare buffers: on a Mac, torch and MLX share one memory."""
    trim()
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()
        if torch.cuda.is_initialized() and hasattr(torch.accelerator, "empty_host_cache"):
            torch.accelerator.empty_host_cache()  # the pinned memory of offloaded weights
        if torch.backends.mps.is_available():
            torch.mps.empty_cache()
    if mlx := sys.modules.get("mlx.core"):
        mlx.clear_cache()


def keep_freed() -> None:
    """Has glibc keep a gigabyte of freed memory. It would return a step's memory to the system, and
    the next step would fault it all in again, which is a twentieth of a small UNet's time.

    This cannot be undone, so it is only for processes that are Tunebook's own.
    """
    mallopt = getattr(ctypes.CDLL(None), "mallopt", max)
    mallopt(_TRIM_THRESHOLD, 1 << 30)
    mallopt(_MMAP_THRESHOLD, 32 << 20)  # setting either one stops both from rising by themselves


def trim() -> None:
    """glibc keeps freed blocks that lie between live ones: without this, a model that was
    quantised on the CPU would still hold the room of its full weights."""
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
