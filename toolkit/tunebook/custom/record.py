"""What a run of `tb.train` stores, and reading it back."""

import json
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
from pydantic import AfterValidator, Field

from tunebook.adapters.adapter import Adapter
from tunebook.custom import items
from tunebook.custom.blame import example_names
from tunebook.custom.fingerprints import Source, is_hint, stored_source
from tunebook.custom.objective import TokenCount
from tunebook.errors import DamagedError, TunebookError, counted
from tunebook.runs import samples
from tunebook.runs.checkpoints import Checkpoint
from tunebook.runs.identity import Difference, Part
from tunebook.runs.metrics import Line
from tunebook.runs.reader import IS_ONE_LOSS, RunReader
from tunebook.runs.record import INPUTS, Record
from tunebook.runs.samples import Still
from tunebook.text import ordinary
from tunebook.training.config import LoraConfig, Role, Shaping
from tunebook.training.streams import Floats
from tunebook.training.task import State
from tunebook.values import AboveZero, Count, Texts

_CHANGED = " with changed weights (give that model to PeftModel.from_pretrained)"
# Buffers that a model does not save because it computes them again, as rotary embeddings do.
_RECOMPUTED = re.compile("inv_freq|cache")
_Names = Annotated[Texts, AfterValidator(lambda names: tuple(sorted(set(names))))]


class CustomConfig(LoraConfig):
    """The settings of `tb.train`."""

    also_train: Shaping[_Names | None] = None
    epochs: Annotated[AboveZero, Field(le=1_000_000)] | None = None  # from which `steps` follows
    loaders: Annotated[Count, Field(le=256), Role.SPEED] = 0


@dataclass(frozen=True)
class Selection:
    """What a run does with the model's weights, besides LoRA. A run keeps its first selection."""

    in_full: tuple[str, ...] = ()  # these train in full, beside LoRA
    held: tuple[str, ...] = ()  # frozen, but an export needs them, since the base's files lack them
    changed_in_base: tuple[str, ...] = ()  # unlike the base's files, and too many to be held
    checksums: dict[str, str] = field(default_factory=dict)  # of each weight that is not trained
    seeds_by_compiled_name: bool = False  # LoRA's first values, by the name from `torch.compile`
    holds_merged_weights: bool = True  # of the layers whose updates an export merges
    refuses_bypassed_layers: bool = True


@dataclass(frozen=True, kw_only=True)
class CustomRecord(Record[CustomConfig]):
    weights: dict[str, str]  # a digest of each, as the run began. It starts with the shape
    layers: str  # a digest of their classes
    trained: str  # a digest of the names of the weights that are trained
    frozen_norms: tuple[str, ...]  # the BatchNorm layers that stay in evaluation mode
    selection: Selection
    peft_options: dict[str, Any]
    data: dict[str, Any]  # see `fingerprints.of_data`
    held_out: dict[str, Any] | None
    code: dict[str, Any]  # a stored `Source`
    token_count: TokenCount | None
    evaluates_in_order: bool = False
    reads_on_one_thread: bool = True  # as a loader must, so that their number changes no bit
    # See `lengths.PASS_COSTS`. Without any, batches are not cut by length.
    pass_costs: dict[str, int] = field(default_factory=dict)
    adds_mask: bool = False  # to tokenised examples, even in a pass that has no padding

    def source(self) -> Source:
        return stored_source(self.code, self.user_config.out)

    def job_differences(self, now: Self) -> Iterator[Difference]:
        if self.model_fingerprint != now.model_fingerprint:
            yield Difference(Part.MODEL, "model", "this is another model")
        if self.trained != now.trained and not (self.config.targets or now.config.targets):
            yield Difference(Part.MODEL, "trainable", "other weights of the model are trainable")
        yield from _data_differences("data", self.data, now.data)
        yield from _data_differences("held_out", self.held_out, now.held_out)
        old, new = self.source(), now.source()
        for root in ("model", "collate", "loss", "data", "evaluate", "length"):
            before, after = old.part(root), new.part(root)
            if before.digests != after.digests and before != after:
                name = "model code" if root == "model" else root
                yield Difference(Part.SOURCE, name, f"`{root}` is not what it was")

    def evident_changes(self, fresh: Self, inputs: Any) -> Iterator[Difference]:
        """An edit that only a replay can judge is left to `describe`."""
        from tunebook.custom.ancestry import trained_step

        found = self.job_differences(fresh)
        yield from (c for c in found if c.part == Part.DATA or c.name == "trainable")
        old, new = self.source(), fresh.source()
        if old.method == new.method:
            edits = [name for name in old.edits(new) if not is_hint(name)]
            # An edit of a function hides one of the values that it reads.
            within = [name for edit in edits for name in old.within(edit) if name != edit]
            for name in (*edits, *within):
                if (text := _value_change(name, self, fresh)) or name in edits:
                    yield Difference(Part.SOURCE, name, text or f"`{name}` is not what it was")
        if self.layers != fresh.layers or self.weights.keys() != fresh.weights.keys():
            yield Difference(Part.MODEL, "model", "the model has other layers")
        elif self.weights != fresh.weights and not trained_step(inputs.model, self, fresh.weights):
            name = next(name for name, was in self.weights.items() if fresh.weights[name] != was)
            shapes = (record.weights[name].rpartition(" ")[0] for record in (self, fresh))
            if len(set(shapes)) > 1:
                yield Difference(Part.MODEL, "model", f"the model's {name} has another shape")
            elif self.config.seed == fresh.config.seed:  # another seed says it all
                advice = "if they are random, seed them before you make the model"
                text = f"the model's {name} starts from other values ({advice})"
                yield Difference(Part.MODEL, "model", text)

    @property
    def held_out_ratio(self) -> float:
        return float(self.held_out["length"] / self.data["length"]) if self.held_out else 0

    @property
    def steady_values(self) -> dict[str, Any]:
        """Only those that training reads count, and not those of `sample` and `show`."""
        names = (name.split(".") for name, _ in self.source().of_training().signature())
        endings = {".".join(parts[at:]) for parts in names for at in range(len(parts))}
        return {name: value for name, value in self.provenance.values.items() if name in endings}

    @property
    def data_version(self) -> int:
        return zlib.crc32(repr([self.data, self.held_out]).encode())

    @property
    def ranking_cuts(self) -> tuple[int, ...]:
        """An example goes by its position, which other data gives another label or content."""
        return (*self.code_changes, self.data_since)

    def example_called(self, name: Any) -> int | str:
        index, length = int(super().example_called(name)), self.data["length"]
        if index >= length:
            raise TunebookError(f"there is no example {index} in data of {length:,}")
        return index

    def adapter(self, state: State) -> Adapter:
        """LoRA layers belong to no family that we know of, and go by their names alone."""
        family, options = None if state.kind else self.job, self.peft_options
        if options and (lost := self._beyond_peft(state)):
            refusal = (
                f"training changed the buffer {min(lost)}, which peft cannot load because the "
                "model does not save it, or first had it in another shape"
            )
            options = options | {"refusal": refusal}
        base = self.user_config.model
        if self.selection.changed_in_base:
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
        saved = self.weights
        return [
            name
            for name, value in state.buffers.items()
            if not saved.get(name, "").startswith(f"{value.shape} ")
            and (name in saved or not _RECOMPUTED.search(name))
        ]


def _value_change(name: str, then: Record, now: Record) -> str:
    """Returns how a plain value with this name in the source has changed, if it is one."""
    old, new = then.provenance.values, now.provenance.values
    for key in (key for key in old if f".{name}".endswith(f".{key}")):
        if new.get(key, old[key]) != old[key]:
            return f"{key} was {old[key]!r:.60} and is now {new[key]!r:.60}"
    return ""


def record_at(checkpoint: Checkpoint) -> CustomRecord:
    """Returns the record in a checkpoint that is known to belong to a run of `tb.train`."""
    assert isinstance(checkpoint.record, CustomRecord)
    return checkpoint.record


def _data_differences(
    name: str, old: dict[str, Any] | None, new: dict[str, Any] | None
) -> Iterator[Difference]:
    """A call's data is read as far as its run's was. Two runs may have read more or less."""
    old, new = (found or {"length": 0, "read": 0} for found in (old, new))
    if old["read"] == new["read"] or not (old["read"] and new["read"]):
        is_other = (old["read"], old.get("digest")) != (new["read"], new.get("digest"))
    else:
        is_other = any(map(str.__ne__, old.get("prefixes", ()), new.get("prefixes", ())))
    if old["length"] != new["length"]:
        text = f"`{name}` had {counted(old['length'], 'example')}, and has {new['length']:,}"
        yield Difference(Part.DATA, name, text)
    elif is_other:
        text = f"`{name}` has as many examples as before, but some of them differ"
        yield Difference(Part.DATA, name, text)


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


def read_batch(run: RunReader, line: Line) -> CustomBatch:
    indices, losses = line["example"], np.array(line["example_loss"], np.float32)
    named = (names.split() for names in line.get("shown", [""] * len(indices)))
    paths = ([run.folder / INPUTS / Path(name).name for name in names] for names in named)
    files = [list(filter(Path.exists, own)) for own in paths]
    return CustomBatch(line["step"], indices, losses, IS_ONE_LOSS in line, files)


def sample_paths(run: RunReader, step: int) -> list[tuple[str, Path]]:
    """Returns the label and the file of each sample of a step."""
    listing = samples.path_of(run.folder, step, ".json")
    try:
        listed = json.loads(ordinary(listing).read_bytes())
        pairs = [(str(each["label"]), Path(each["file"]).name) for each in listed]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise DamagedError(f"{listing}: missing or damaged ({error})") from error
    return [(label, samples.path_of(run.folder, step, ending)) for label, ending in pairs]


def read_stills(run: RunReader, step: int) -> list[Still]:
    found = sample_paths(run, step)
    return [Still(None, label, items.still(items.read(path))) for label, path in found]


def read_samples(run: RunReader, step: int) -> list[items.Item]:
    return [items.read(path) for _, path in sample_paths(run, step)]
