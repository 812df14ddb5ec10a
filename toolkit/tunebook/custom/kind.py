"""How a run of `tb.train` is read."""

import json
import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import AfterValidator

from tunebook.adapters.adapter import Adapter
from tunebook.custom import items
from tunebook.custom.blame import example_names
from tunebook.errors import DamagedError, TunebookError
from tunebook.runs import samples
from tunebook.runs.metrics import Line
from tunebook.runs.reader import RunReader
from tunebook.runs.record import INPUTS, Record, RunKind
from tunebook.runs.samples import Still
from tunebook.text import ordinary
from tunebook.training.config import TrainingConfig
from tunebook.training.streams import Floats
from tunebook.training.task import State
from tunebook.values import Texts

# A key of a run's facts: the weights that differ from the base's files, if too many to be held.
CHANGED_BASE = "changed_in_base"
_CHANGED = " with changed weights (give that model to PeftModel.from_pretrained)"
# Buffers that a model does not save because it computes them again, as rotary embeddings do.
_RECOMPUTED = re.compile("inv_freq|cache")
_Names = Annotated[Texts, AfterValidator(lambda names: tuple(sorted(set(names))))]


class CustomConfig(TrainingConfig):
    """The settings of `tb.train`."""

    DEFINING = (*TrainingConfig.DEFINING, "also_train")
    SHAPING = (*TrainingConfig.SHAPING, "also_train")

    also_train: _Names | None = None


@dataclass(frozen=True)
class CustomRecord(Record):
    @property
    def data_version(self) -> int:
        return zlib.crc32(repr([self.facts[key] for key in ("data", "held_out")]).encode())

    @property
    def ranking_cuts(self) -> tuple[int, ...]:
        """An example goes by its position, which other data gives another label or content."""
        return (*self.code_changes, self.data_since)

    def example_called(self, name: Any) -> int | str:
        index, length = int(super().example_called(name)), self.facts["data"]["length"]
        if index >= length:
            raise TunebookError(f"there is no example {index} in data of {length:,}")
        return index

    def adapter(self, state: State) -> Adapter:
        """LoRA layers belong to no family that we know of, and go by their names alone."""
        family, options = None if state.kind else self.kind, self.facts["peft"]
        if options and (lost := self._beyond_peft(state)):
            refusal = (
                f"training changed the buffer {min(lost)}, which peft cannot load because the "
                "model does not save it, or first had it in another shape"
            )
            options = options | {"refusal": refusal}
        base = self.user_config.model
        if self.facts.get(CHANGED_BASE):
            # No model has this name, so AutoPeftModel fails, and its error repeats the name.
            base = base.rstrip("/\\") + _CHANGED
            if "config" in options:
                config = options["config"] | {"base_model_name_or_path": base}
                options = options | {"config": config}
        return Adapter(
            state.weights, state.alphas, base, family, peft_options=options, kind=state.kind
        )

    def _beyond_peft(self, state: State) -> list[str]:
        """Returns the changed buffers that a new model's `load_state_dict` would not take."""
        saved = self.facts["weights"]  # each digest begins with the shape
        return [
            name
            for name, value in state.buffers.items()
            if not saved.get(name, "").startswith(f"{value.shape} ")
            and (name in saved or not _RECOMPUTED.search(name))
        ]


@dataclass(frozen=True, eq=False, repr=False)
class CustomBatch:
    """One step's examples."""

    step: int
    indices: list[int]  # their positions in `data`
    losses: Floats
    is_one_loss: bool  # whether the loss gave one number, which each example then has
    files: list[list[Path]]  # what `show` gave for each, as far as the run has kept it

    @property
    def shown(self) -> list[list[items.Item]]:
        """For each example, the texts, pictures and sounds that `show` gave."""
        return [list(map(items.read, own)) for own in self.files]

    def __repr__(self) -> str:
        return f"<Batch of step {self.step}: {example_names(self.indices)}>"


def _batch(run: RunReader, line: Line) -> CustomBatch:
    indices, losses = line["example"], np.array(line["example_loss"], np.float32)
    named = (names.split() for names in line.get("shown", [""] * len(indices)))
    paths = ([run.folder / INPUTS / Path(name).name for name in names] for names in named)
    files = [list(filter(Path.exists, own)) for own in paths]
    return CustomBatch(line["step"], indices, losses, "is_one_loss" in line, files)


def sample_paths(run: RunReader, step: int) -> list[tuple[str, Path]]:
    """Returns the label and the file of each sample of a step."""
    listing = samples.path_of(run.folder, step, ".json")
    try:
        listed = json.loads(ordinary(listing).read_bytes())
        pairs = [(str(each["label"]), Path(each["file"]).name) for each in listed]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise DamagedError(f"{listing}: missing or damaged ({error})") from error
    return [(label, samples.path_of(run.folder, step, ending)) for label, ending in pairs]


def _stills(run: RunReader, step: int) -> list[Still]:
    found = sample_paths(run, step)
    return [Still(None, label, items.still(items.read(path))) for label, path in found]


def _names(run: RunReader, indices: Sequence[int]) -> dict[int, str]:
    if "is_one_loss" in (run.log.line(run.log.last_step()) or {}):
        raise TunebookError(
            f"{run.folder}: its loss gives one number for a whole batch, so its examples cannot be "
            "ranked; give a number for each example"
        )
    return {index: example_names([index]) for index in indices}


KIND = RunKind(
    title="run of tb.train",
    config=CustomConfig,
    record=CustomRecord,
    batch=_batch,
    samples=lambda run, step: [items.read(path) for _, path in sample_paths(run, step)],
    stills=_stills,
    names=_names,
    reopened_by="past",
    whole_model="holds a model's trained weights, not a LoRA adapter; put them into the model with "
    "`run.load_into(model)`, and save that. Comparing them needs their run's folder",
    how_to_resume="call tb.train again with the same `out` to go on",
)
