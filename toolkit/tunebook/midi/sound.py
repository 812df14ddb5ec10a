"""A small synthesiser, so that a score can be heard anywhere. It is a sketch of each instrument."""

import io
from functools import cache
from typing import Any

import av
import numpy as np
from numpy.typing import NDArray

from tunebook.midi.score import DRUMS, Score
from tunebook.training.streams import Floats

SAMPLE_RATE = 22_050
_RELEASE = 0.08  # seconds
_TABLE = 2048
# By General MIDI's families of eight: how fast harmonics fall off, the share of even ones, the
# attack in seconds, and the decay a second.
_PLUCKED, _STRUCK, _BOWED = (1.3, 1, 0.004, 2.5), (2.5, 0.4, 0.002, 4), (1.2, 1, 0.06, 0)
_VOICES = (
    *((1.7, 1, 0.004, 1.8), _STRUCK, (1.3, 1, 0.01, 0), _PLUCKED, (1.3, 1, 0.006, 1.5), _BOWED),
    *(_BOWED, (1, 1, 0.03, 0.2), (1.1, 0.2, 0.03, 0), (3, 1, 0.04, 0), (1, 0.5, 0.005, 0)),
    *((2, 1, 0.15, 0), (2, 0.5, 0.08, 0.4), _PLUCKED, _STRUCK, _STRUCK),
)
_DISTORTED = (0.8, 0.6, 0.004, 0.6)
_TOMS = {35: 48, 36: 55, 41: 80, 43: 95, 45: 110, 47: 130, 48: 150, 50: 175}  # key: hertz
_CYMBALS = {42: 45, 44: 40, 46: 9, 49: 4, 51: 8, 52: 5, 53: 8, 55: 7, 57: 4, 59: 8}  # key: decay


def synthesise(score: Score, seconds: float) -> Floats:
    """Returns up to that many seconds of mono samples, at RATE, within [-1, 1]."""
    notes = score.notes
    starts, ends = score.clock(notes["start"]), score.clock(notes["start"] + notes["duration"])
    mix = np.zeros(round(min(score.seconds + 0.5, seconds) * SAMPLE_RATE), np.float32)
    for at in np.flatnonzero(starts * SAMPLE_RATE < len(mix)):
        room = mix[int(starts[at] * SAMPLE_RATE) :]
        pitch, instrument = int(notes["pitch"][at]), int(notes["instrument"][at])
        held = min(ends[at] - starts[at], len(room) / SAMPLE_RATE)
        wave = _drum(pitch) if instrument == DRUMS else _tone(pitch, instrument, held)
        room[: len(wave)] += wave[: len(room)] * (notes["velocity"][at] / 127) ** 1.5
    return mix * np.float32(0.8 / max(float(np.abs(mix).max(initial=0)), 0.5))


def _tone(pitch: int, program: int, held: float) -> NDArray[Any]:
    fall, even, attack, decay = _DISTORTED if program in (29, 30) else _VOICES[program // 8]
    hertz = 440 * 2 ** ((pitch - 69) / 12)
    time = np.arange(int((held + _RELEASE) * SAMPLE_RATE)) / SAMPLE_RATE
    # Harmonics above half the rate would fold back as other pitches.
    table = _cycle(fall, even, min(int(SAMPLE_RATE / 2 / hertz), 24))
    level = np.minimum(time / attack, 1) * np.minimum((held + _RELEASE - time) / _RELEASE, 1)
    wave = table[(time * (hertz * _TABLE)).astype(np.int64) % _TABLE]
    return np.asarray(0.5 * wave * level * np.exp(-decay * time))


@cache
def _cycle(fall: float, even: float, count: int) -> NDArray[Any]:
    harmonics = np.arange(1, count + 1)
    strengths = np.where(harmonics % 2, 1, even) / harmonics**fall
    return np.asarray(
        np.sin(np.outer(np.arange(_TABLE), harmonics) * 2 * np.pi / _TABLE) @ strengths
    )


@cache
def _drum(key: int) -> NDArray[Any]:
    time = np.arange(SAMPLE_RATE) / SAMPLE_RATE
    noise = np.random.RandomState(key).uniform(-1, 1, SAMPLE_RATE + 1)
    if key in _CYMBALS:
        return np.asarray(0.2 * np.diff(noise) * np.exp(-_CYMBALS[key] * time))
    hertz = _TOMS.get(key, 190 if key < 41 else 6 * key)
    skin = np.sin(2 * np.pi * hertz * (time + (1 - np.exp(-40 * time)) / 30))  # it starts sharp
    if key in _TOMS:
        return np.asarray(skin * np.exp(-12 * time))
    return np.asarray((0.4 * skin + 0.5 * noise[1:]) * np.exp(-22 * time))


def mp3(samples: Floats) -> bytes:
    """Encodes samples as MP3, which every browser plays, at a sixth of a WAV file's size."""
    buffer = io.BytesIO()
    with av.open(buffer, "w", format="mp3") as file:
        stream = file.add_stream("mp3", rate=SAMPLE_RATE, layout="mono", bit_rate=56_000)
        assert isinstance(stream, av.AudioStream)
        frame = av.AudioFrame.from_ndarray(samples[None], format="fltp", layout="mono")
        frame.sample_rate = SAMPLE_RATE
        file.mux([*stream.encode(frame), *stream.encode(None)])
    return buffer.getvalue()
