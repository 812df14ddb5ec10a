from .composer import Composer
from .generator import (
    DataGenerator,
    Dataset,
    Embedder,
    FolderDataset,
    RawExample,
    Transposer,
    TrivialAugmenter,
    VelocityAugmenter,
)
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
