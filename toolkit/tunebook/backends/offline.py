"""Keeping a library's import from contacting the hub."""

import importlib
import importlib.util
import logging
import sys
from contextlib import suppress


def import_bitsandbytes() -> None:
    """Call this before diffusers is imported, which imports bitsandbytes if it is installed. On a
    CPU with AVX512-BF16, that asks the hub for a kernel that Tunebook does not use."""
    if "bitsandbytes" in sys.modules or not importlib.util.find_spec("bitsandbytes"):
        return
    complaints = logging.getLogger("bitsandbytes.backends.cpu.ops")
    kernels, was_disabled = sys.modules.get("kernels"), complaints.disabled
    sys.modules["kernels"] = None  # type: ignore[assignment]  # makes its import fail
    complaints.disabled = True
    try:
        with suppress(Exception):  # a broken install is for `quantize` to report
            importlib.import_module("bitsandbytes")
    finally:
        complaints.disabled = was_disabled
        del sys.modules["kernels"]
        if kernels:
            sys.modules["kernels"] = kernels
