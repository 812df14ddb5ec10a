"""Training on MLX.

MLX's Linux wheel bundles a reference BLAS that is tens of times slower than OpenBLAS. It takes
whichever is in the process when it is first imported, so OpenBLAS is loaded here.
"""

import ctypes
import sys
from contextlib import suppress


def _prefer_openblas() -> str:
    if sys.platform != "linux":
        return "Accelerate"
    if hasattr(ctypes.CDLL(None), "openblas_get_config"):
        return "OpenBLAS"
    if "mlx.core" not in sys.modules:
        with suppress(ImportError):
            import torch  # noqa: F401  # first, so that it keeps its own BLAS, and its bits

        for library in ("libopenblas.so.0", f"{sys.prefix}/lib/libopenblas.so.0"):
            with suppress(OSError):
                ctypes.CDLL(library, ctypes.RTLD_GLOBAL)
                return "OpenBLAS"
    return "reference"


CAME_LATE = "mlx.core" in sys.modules
BLAS = _prefer_openblas()
