from .composer import Composer
from .datasets import (
    Dataset,
    FolderDataset,
    RawExample,
    Transposer,
    TrivialAugmenter,
    VelocityAugmenter,
)
from .embedder import Embedder
from .generator import DataGenerator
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
