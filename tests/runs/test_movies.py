import ctypes

import numpy as np

from tunebook.data import samples

M_PERTURB = -6  # has glibc fill the memory that it hands out


def test_a_clip_is_the_same_bytes_whatever_was_in_memory_before(tmp_path):
    mallopt = getattr(ctypes.CDLL(None), "mallopt", max)
    try:
        for seed in range(12):
            chance, found = np.random.default_rng(seed), set()
            still = chance.integers(0, 255, (32, 32, 3))
            clip = still + chance.normal(0, 3 + 10 * (seed % 5), (9, 32, 32, 3))
            for filling in [*range(0, 255, 17), *[0] * 10]:
                sizes = chance.integers(100, 30_000, 30)
                litter = [chance.integers(0, 255, size, np.uint8).tobytes() for size in sizes]
                del litter
                mallopt(M_PERTURB, filling)
                (tmp_path / "a.mp4").write_bytes(
                    raw := samples.encode_mp4(clip.clip(0, 255).astype(np.uint8), 8)
                )
                found.add((raw, samples.read_mp4(tmp_path / "a.mp4").tobytes()))
            assert len(found) == 1
    finally:
        mallopt(M_PERTURB, 0)
