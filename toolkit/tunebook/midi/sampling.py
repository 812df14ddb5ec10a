"""Drawing a text-to-MIDI run's previews outside training."""

from collections.abc import Sequence
from dataclasses import replace

from tunebook.adapters.adapter import Adapter
from tunebook.errors import require
from tunebook.launch import sampling_process
from tunebook.midi.songs import MidiRecord, record_of
from tunebook.runs.reader import RunReader
from tunebook.training.config import revise
from tunebook.training.task import Files


def fill_samples(run: RunReader, steps: Sequence[int]) -> None:
    """Stores the previews that training would have drawn at these checkpoints."""
    require("torch", "Drawing samples", "torch", "diffusers")
    stored = record_of(run)
    no_data = {"examples": None, "held_out": None, "prompt": stored.usual_prompt}
    config = revise(stored.user_config, no_data | {"device": "auto", "optimizer": "adamw"})
    record = replace(stored, user_config=config, examples=(), active=())
    sampling_process.fill_samples(
        run, steps, lambda adapter: sampling_process.ask(Sampler, record, Sampler.draw, adapter)
    )


class Sampler:
    """Draws with any weights, in the process that `launch` keeps for that."""

    def __init__(self, record: MidiRecord) -> None:
        from tunebook.midi.training import make_midi_job

        self._job = make_midi_job(None, record)

    def draw(self, adapter: Adapter) -> Files:
        return self._job.draw(adapter.weights).files()
