from .composer import Composer
from .datasets import (
    Dataset,
    FolderDataset,
    RawExample,
    Transposer,
    TrivialAugmenter,
    VelocityAugmenter,
)
from .generator import DataGenerator, Embedder
from .music import Midi, Vocab, wavtool2midi

__all__ = [
    "Composer",
    "DataGenerator",
    "Dataset",
    "Embedder",
    "FolderDataset",
    "Midi",
    "RawExample",
    "Transposer",
    "TrivialAugmenter",
    "VelocityAugmenter",
    "Vocab",
    "wavtool2midi",
]
