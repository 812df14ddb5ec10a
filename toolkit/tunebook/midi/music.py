"""Music as a user hands it over and gets it back: notes, files, tensors and sound."""

import io
import os
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
import symusic
from numpy.typing import NDArray
from pydantic import BaseModel, Field, TypeAdapter, ValidationError, model_validator

from tunebook.errors import TunebookError, warn
from tunebook.midi import files, songs
from tunebook.midi.score import DRUMS, MAX_BEATS, Score, notes_of
from tunebook.midi.vocab import ACCOMPANIMENT, BEGIN, NOTE, TYPE, Vocabulary, in_words
from tunebook.runs import atomic
from tunebook.training.streams import Floats
from tunebook.values import Amount, Count, explain


class Midi(Score):
    """A piece of music. Displaying it shows its piano roll, a player and a link to its file.

    Example: `Midi.read("song.mid").notes["pitch"]`
    """

    @classmethod
    def read(cls, source: Any) -> Self:
        """Reads music from a file's path or a symusic Score."""
        if isinstance(source, Score):
            return cls(**vars(source))
        is_path = isinstance(source, str | os.PathLike)
        if not is_path and not isinstance(source, symusic.Score):
            type_name = type(source).__name__
            raise TunebookError(f"give a Midi, a file's path or a symusic Score, not a {type_name}")
        try:
            if is_path:
                return cls.read(files.parse(songs.read_bytes(Path(source).expanduser())[0]))
            return cls.read(files.from_symusic(source))
        except ValueError as error:
            raise TunebookError(f"{source if is_path else 'the score'}: {error}") from error

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Writes the notes, tempos and bar lengths as a MIDI file, and returns its path."""
        atomic.write(file := Path(path).expanduser(), files.dump(self))
        if self.unread:
            warn(f"{file}: has the notes of its source, but not these: {in_words(self.unread)}")
        if len(set(self.notes["instrument"].tolist()) - {DRUMS}) > files.CHANNELS:
            warn(f"{file}: has more instruments than MIDI has channels, so a player will mix some")
        return file

    def audio(self, seconds: float = 600) -> tuple[Floats, int]:
        """Returns up to that many seconds of mono samples, and their sample rate."""
        return synthesise(self, seconds), SAMPLE_RATE

    def _repr_html_(self) -> str:
        from tunebook.midi.views import rolls
        from tunebook.views import markup

        return markup.image(rolls.plot_roll(self), "A piano roll") + rolls.players([("", self)])


class _Note(BaseModel):
    pitch: Annotated[Count, Field(le=127)]
    start: Amount
    end: Annotated[Amount, Field(le=MAX_BEATS)]
    velocity: Annotated[Amount, Field(le=1)]

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        if self.end < self.start:
            raise ValueError("ends before it starts")
        return self


_NOTES = TypeAdapter(list[_Note])


def wavtool2midi(notes: Sequence[Mapping[str, Any]] | Mapping[str, Any]) -> Midi:
    """Returns a piano part from a list of notes, or from `{"notes": [...]}`.

    Each note has a `pitch`, a `start` and an `end` in beats, and a `velocity` from 0 to 1.

    Example: `wavtool2midi([{"pitch": 60, "start": 0, "end": 1, "velocity": 0.8}])`
    """
    try:
        valid = _NOTES.validate_python(notes.get("notes") if isinstance(notes, Mapping) else notes)
    except ValidationError as error:
        raise TunebookError(f"notes: {explain(error)}") from None
    valid.sort(key=lambda note: note.start)
    columns = {
        "start": [note.start for note in valid],
        "duration": [note.end - note.start for note in valid],
        "pitch": [note.pitch for note in valid],
        "velocity": [max(round(127 * note.velocity), 1) for note in valid],  # 0 would be a note-off
    }
    return Midi(notes_of(len(valid), **columns))


class Vocab(Vocabulary):
    """Converts music to tokens, a row for each note, and back.

    The arguments limit the pitches, velocities, durations and gaps, the last two in ticks;
    docs/midi.md lists them. A method's `midi` is a Midi, a path or a symusic Score.

    Example: `tokens = Vocab(velocity_step=8).midi_to_tensor("song.mid")`
    """

    def midi_to_tensor(self, midi: Any, accompany: Any = None, strict: bool = False) -> Any:
        """Returns (tokens, columns). Anything lost is an error if `strict`, or else a warning."""
        import torch

        tokens, lost = self.encode(Midi.read(midi), accompany and Midi.read(accompany))
        if lost:
            name = f"{midi}: " if isinstance(midi, str | os.PathLike) else ""
            if strict:
                raise TunebookError(f"{name}the tokens would lose these: {in_words(lost)}")
            warn(f"{name}the tokens leave out or change these: {in_words(lost)}")
        return torch.from_numpy(tokens)

    def losses(self, midi: Any, accompany: Any = None) -> dict[str, int]:
        """Returns what `midi_to_tensor` would lose, by kind."""
        return dict(self.encode(Midi.read(midi), accompany and Midi.read(accompany))[1])

    def tensor_to_midi(self, tensor: Any, accompaniment: bool = False) -> Midi:
        """Returns one sequence's notes, or its accompaniment. Padding is skipped."""
        tokens = np.asarray(tensor.cpu() if hasattr(tensor, "cpu") else tensor)
        if tokens.shape[1:] != (len(self.columns),) or tokens.dtype.kind not in "iu":
            shape = f"(tokens, {len(self.columns)})"
            raise TunebookError(f"give whole numbers as {shape}, not {tokens.dtype} {tokens.shape}")
        for row, column in np.argwhere((tokens < 0) | (tokens >= self.sizes)):
            raise TunebookError(f"token {row}: its {self.columns[column]} is not in this vocab")
        if (count := int((tokens[:, TYPE] == BEGIN).sum())) > 1:
            raise TunebookError(f"these are {count} sequences; pick one by the batch's `segments`")
        return Midi.read(self.decode(tokens, ACCOMPANIMENT if accompaniment else NOTE))


SAMPLE_RATE = 22_050
# The synthesiser is a sketch of each instrument, so that a score can be heard anywhere.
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
    """Returns up to that many seconds of mono samples, at SAMPLE_RATE, within [-1, 1]."""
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
    import av

    buffer = io.BytesIO()
    with av.open(buffer, "w", format="mp3") as file:
        stream = file.add_stream("mp3", rate=SAMPLE_RATE, layout="mono", bit_rate=56_000)
        assert isinstance(stream, av.AudioStream)
        frame = av.AudioFrame.from_ndarray(samples[None], format="fltp", layout="mono")
        frame.sample_rate = SAMPLE_RATE
        file.mux([*stream.encode(frame), *stream.encode(None)])
    return buffer.getvalue()
