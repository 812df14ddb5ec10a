import numpy as np

from tunebook.training.config import TrainingConfig
from tunebook.training.workers import Workers


def test_every_row_goes_to_one_worker_within_its_memory():
    for batch, workers, micro in (
        np.random.default_rng(0).integers(1, (70, 12, 9), (300, 3)).tolist()
    ):
        keys = {"batch_size": batch, "workers": workers, "micro_batch_size": micro}
        size = TrainingConfig(model="-", out="-", **keys).slice_size
        rows = [Workers(rank, workers).rows(batch, size) for rank in range(workers)]
        assert sorted(row for own in rows for row in own) == list(range(batch))
        assert size <= micro
        # No worker makes more passes than the fairest split would need.
        assert max(-(-len(own) // size) for own in rows) <= -(-batch // (workers * micro))
