"""Tunebook's reading, buckets and precomputation for another training loop, under finetrainers'
names. docs/preprocessing.md describes them."""

import os
from pathlib import Path

from tunebook.errors import require

require("torch", "tunebook.preprocessing", "torch")

from tunebook.preprocessing.bucketing import wrap_iterable_dataset_for_preprocessing  # noqa: E402
from tunebook.preprocessing.preprocessors import (  # noqa: E402
    PRECOMPUTED_DATA_DIR,
    InMemoryDistributedDataPreprocessor,
    PrecomputedDistributedDataPreprocessor,
    initialize_preprocessor,
)
from tunebook.preprocessing.streams import (  # noqa: E402
    ImageCaptionFilePairDataset,
    VideoCaptionFilePairDataset,
)

__all__ = [
    "PRECOMPUTED_DATA_DIR",
    "ImageCaptionFilePairDataset",
    "InMemoryDistributedDataPreprocessor",
    "PrecomputedDistributedDataPreprocessor",
    "VideoCaptionFilePairDataset",
    "find_files",
    "initialize_preprocessor",
    "wrap_iterable_dataset_for_preprocessing",
]


def find_files(root: str | os.PathLike[str], pattern: str, depth: int = 0) -> list[str]:
    """Returns the sorted files that match a shell pattern, down to `depth` folders below `root`.

    Example: `find_files("clips", "*.mp4", depth=1)`
    """
    found = (path for level in range(depth + 1) for path in Path(root).glob("*/" * level + pattern))
    return sorted(str(path) for path in found if path.is_file())
