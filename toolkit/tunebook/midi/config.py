"""The settings of a text-to-MIDI run. docs/config.md describes each."""

from typing import Annotated

from pydantic import Field

from tunebook.data.config import FolderConfig
from tunebook.training.config import Defining, Shaping
from tunebook.values import Amount, Count, Positive


class MidiConfig(FolderConfig):
    """None takes the job's default."""

    bars: Defining[Annotated[Positive, Field(le=64)] | None] = None
    sequence_length: Defining[Annotated[Positive, Field(ge=4, le=4096)] | None] = None
    accompaniment: Defining[Annotated[Amount, Field(le=1)] | None] = None
    transpose: Defining[Annotated[Count, Field(le=12)] | None] = None
    vary_velocity: Defining[Annotated[Count, Field(le=64)] | None] = None
    vocab: Shaping[dict[str, Count] | None] = None
    decoder_width: Shaping[Annotated[Positive, Field(le=2048, multiple_of=32)] | None] = None
    decoder_layers: Shaping[Annotated[Positive, Field(le=48)] | None] = None
