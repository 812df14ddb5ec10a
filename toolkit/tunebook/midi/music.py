"""Music as a user hands it over and gets it back: notes, files and tensors."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
import symusic
from pydantic import BaseModel, Field, TypeAdapter, ValidationError, model_validator

from tunebook.errors import TunebookError, warn
from tunebook.midi import files, songs
from tunebook.midi.score import DRUMS, MAX_BEATS, Score, notes_of
from tunebook.midi.sound import SAMPLE_RATE, synthesise
from tunebook.midi.vocab import ACCOMPANIMENT, BEGIN, NOTE, TYPE, Vocabulary, in_words
from tunebook.runs import atomic
from tunebook.training.streams import Floats
from tunebook.values import Amount, Count, explain


class Midi(Score):
    """A piece of music. Displaying it shows its piano roll, a player and a link to its file."""

    @classmethod
    def read(cls, source: Any) -> Self:
        """Reads music from a file's path or a symusic Score."""
        if isinstance(source, Score):
            return cls(**vars(source))
        is_path = isinstance(source, str | os.PathLike)
        if not is_path and not isinstance(source, symusic.Score):
            kind = type(source).__name__
            raise TunebookError(f"give a Midi, a file's path or a symusic Score, not a {kind}")
        try:
            if is_path:
                return cls.read(files.parse(songs.read_bytes(Path(source).expanduser())[0]))
            return cls.read(files.from_symusic(source))
        except ValueError as error:
            raise TunebookError(f"{source if is_path else 'the score'}: {error}") from error

    def save(self, path: str | os.PathLike[str]) -> Path:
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
    """Returns a piano part from a list of notes, or from `{"notes": [...]}`. Each has a `pitch`, a
    `start` and an `end` in beats, and a `velocity` from 0 to 1."""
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
    """Music as rows of numbers, and back. `midi` is whatever `Midi.read` takes."""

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
