"""Giving memory back, between the stages of a run and after it."""

import ctypes
import gc
import sys

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # glibc's names for them


def release() -> None:
    """Free the models that nothing refers to any more."""
    gc.collect()
    empty_caches()


def empty_caches() -> None:
    """Free each framework's spare buffers: on a Mac, torch and MLX share one memory."""
    keep_freed(64 << 20)  # where glibc's own setting ends up
    trim()
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()
        if torch.backends.mps.is_available():
            torch.mps.empty_cache()
    if mlx := sys.modules.get("mlx.core"):
        mlx.clear_cache()


def keep_freed(size: int = 1 << 30) -> None:
    """Have glibc keep this many freed bytes. It would return a step's memory to the system, and
    the next step would fault it all in again, which is a twentieth of a small UNet's time."""
    mallopt = getattr(ctypes.CDLL(None), "mallopt", max)
    mallopt(_TRIM_THRESHOLD, size)
    mallopt(_MMAP_THRESHOLD, 32 << 20)  # setting either one stops both from rising by themselves


def trim() -> None:
    """glibc keeps freed blocks that lie between live ones: without this, a model that was
    quantised on the CPU would still hold the room of its full weights."""
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
