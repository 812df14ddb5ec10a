"""A piano roll as a small square picture, which stands for a phrase wherever samples are shown."""

import numpy as np

from tunebook.core.noise import Pixels
from tunebook.music.score import DRUMS, Score

_LOWEST, _PITCHES, _SIDE = 16, 96, 192
_PAPER, _LINE, _MIDDLE_C = (247, 247, 247), (228, 228, 228), (190, 190, 190)
_NOTE, _DRUM = (0, 114, 178), (213, 94, 0)


def thumbnail(score: Score, beats: float) -> Pixels:
    """(192, 192, 3), always of the same pitches, so that two can be compared."""
    picture, tall = np.full((_SIDE, _SIDE, 3), _PAPER, np.uint8), _SIDE // _PITCHES

    def row(pitch: int) -> int:
        return (_PITCHES - 1 - min(max(pitch - _LOWEST, 0), _PITCHES - 1)) * tall

    picture[:, (np.arange(0, beats, score.metres[0][1]) / beats * _SIDE).astype(int)] = _LINE
    picture[row(60)] = _MIDDLE_C
    for start, duration, pitch, _, instrument, _ in score.notes.tolist():
        left, top = int(start / beats * _SIDE), row(pitch)
        width = 2 if instrument == DRUMS else max(int(duration / beats * _SIDE) - 1, 2)
        picture[top : top + tall + 1, left : left + width] = _DRUM if instrument == DRUMS else _NOTE
    return picture
