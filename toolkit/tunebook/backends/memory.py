"""Giving memory back, between the stages of a run and after it."""

import ctypes
import gc
import sys


def release() -> None:
    """Free the models that nothing refers to any more."""
    gc.collect()
    empty_caches()


def empty_caches() -> None:
    """Free each framework's spare buffers: on a Mac, torch and MLX share one memory."""
    trim()
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()
        if torch.backends.mps.is_available():
            torch.mps.empty_cache()
    if mlx := sys.modules.get("mlx.core"):
        mlx.clear_cache()


def trim() -> None:
    """glibc keeps freed blocks that lie between live ones: without this, a model that was
    quantised on the CPU would still hold the room of its full weights."""
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
