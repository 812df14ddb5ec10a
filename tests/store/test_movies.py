import ctypes
import sys

import numpy as np
import pytest

from tunebook.store import movies

M_PERTURB = -6


@pytest.mark.skipif(sys.platform != "linux", reason="needs glibc's mallopt")
def test_a_clip_is_the_same_bytes_whatever_was_in_memory_before():
    mallopt = ctypes.CDLL(None).mallopt
    try:
        for seed in range(12):
            chance, found = np.random.default_rng(seed), set()
            noisy = chance.integers(0, 255, (32, 32, 3)) + chance.normal(0, 20, (9, 32, 32, 3))
            for filling in range(0, 255, 17):
                mallopt(M_PERTURB, filling)
                found.add(movies.encode(noisy.clip(0, 255).astype(np.uint8), 8))
            assert len(found) == 1
    finally:
        mallopt(M_PERTURB, 0)
