"""Text to MIDI: scores, tokens and batches for your own loop, and a trained run to play.

docs/midi.md describes every name.
"""

from tunebook.midi.augmenters import Transposer, TrivialAugmenter, VelocityAugmenter
from tunebook.midi.composer import Composer
from tunebook.midi.datasets import Dataset, FolderDataset, RawExample
from tunebook.midi.embedder import Embedder
from tunebook.midi.generator import DataGenerator
from tunebook.midi.scores import Midi, Vocab, wavtool2midi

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
