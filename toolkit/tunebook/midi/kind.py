"""How a text-to-MIDI run is read."""

from tunebook.config import Config
from tunebook.data import samples
from tunebook.data.record import FolderRecord, ranked_names
from tunebook.midi.songs import rebuild
from tunebook.runs.record import RunKind

KIND = RunKind(
    title="text-to-MIDI run",
    config=Config,
    record=FolderRecord,
    batch=rebuild,
    samples=samples.sample_pixels,
    stills=samples.sample_stills,
    names=ranked_names,
    fixed_loss="fixed-phrase loss",
    has_adapter=False,
    whole_model="is a whole text-to-MIDI model, not a LoRA adapter; share its checkpoint file, and "
    "play it with tunebook.midi.Composer",
)
