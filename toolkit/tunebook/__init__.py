"""Tunebook: fine-tune from a notebook. docs/api.md describes every public name."""

import os

import lazy_loader

from tunebook import errors, jobs  # noqa: F401 (it registers them)

# cuBLAS repeats its results only with this, and reads it once: before a notebook first uses CUDA.
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")

if errors.in_a_notebook():
    errors.show_warnings_as_notes()

__version__ = "0.1.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
