"""A call of `tb.train`, and whether it is the run in its `out`."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from typing import Any

import numpy as np

from tunebook.backends import frameworks
from tunebook.backends.frameworks import as_array
from tunebook.custom import fingerprints, replay, weights
from tunebook.custom.blame import example_names
from tunebook.custom.data import DIGEST, Examples, fixed_draw, step_digest
from tunebook.custom.job import CustomJob
from tunebook.custom.kind import CustomConfig, CustomRecord
from tunebook.custom.objective import usual_token_count
from tunebook.custom.optimizer import (
    DEFAULT_RATE,
    describe_optimizer,
    make_optimizer,
    refuse_frozen_groups,
)
from tunebook.custom.references import kept
from tunebook.custom.source import (
    FOR_LOOKING,
    Source,
    described,
    remember_moves,
    stored_source,
    unmoved,
)
from tunebook.custom.splitting import token_count_that_splits
from tunebook.errors import DamagedError, TunebookError, counted, listed
from tunebook.launch import identity
from tunebook.launch.claim import refuse_unusable, trained_record
from tunebook.launch.progress import tracked
from tunebook.runs import checkpoints
from tunebook.runs import record as records
from tunebook.runs.checkpoints import Checkpoint
from tunebook.runs.metrics import Log
from tunebook.runs.record import Record
from tunebook.training.config import revise, with_defaults
from tunebook.training.task import Arrays, CallbackError, State

DEFAULT_OPTIMIZER = "the default AdamW"
_STEPS = 1000
_DATASETS = ("data", "held_out")
_NEW_OUT = (
    "Choose another `out`, or undo the edit. tb.Run(out).load_into(model) gives the old weights"
)
_UNREPEATABLE = (
    "`{}` gives another example each time that one is read, from randomness of its own, so a "
    "resume will not be exact. Draw from the global generators of torch, MLX, NumPy or Python, "
    "which are seeded for each example"
)


class CustomRequest:
    """Making one checks the model and the optimizer. The model must have no LoRA layers of ours."""

    kind, needs = "custom", ()

    def __init__(
        self,
        job: CustomJob,
        config: CustomConfig,
        accept_changed_data: bool,
        warnings: list[str],
        progress: bool = False,
    ) -> None:
        refuse_unusable(config)
        self.config, self._job, self._accepts_data = config, job, accept_changed_data
        model, framework = job.model, frameworks.of(job.model)
        every = config.checkpoint_every or max((config.steps or _STEPS) // 10, 1)
        self._defaults: dict[str, Any] = {
            **{"steps": _STEPS, "batch_size": 8, "learning_rate": DEFAULT_RATE, "max_grad_norm": 0},
            **{"schedule": "constant", "warmup_steps": 0, "rank": 8 if config.targets else None},
            **{"checkpoint_every": every, "evaluate_every": every},
            "preview_every": every if job.sample else 0,
        }
        self._progress = progress
        self._finding: replay.Finding | None = None
        self._facts: dict[str, Any] = {
            "weights": fingerprints.of_weights(model),
            "layers": fingerprints.of_layers(model),
            # A BatchNorm that was put in evaluation mode by itself is meant to stay frozen.
            "frozen_norms": [
                name
                for name, each in model.named_modules()
                if hasattr(each, "running_mean") and model.training and not each.training
            ],
            "token_count": usual_token_count(model),
            "evaluates_in_order": False,
        }
        filled = with_defaults(config, self._defaults)
        earlier = self._earlier_on_this_model()
        if earlier:  # whose choice stands, though a copy of the model no longer shows what is new
            chosen = {
                k: earlier.facts[k] for k in (weights.IN_FULL, weights.HELD) if k in earlier.facts
            }
        else:
            chosen = weights.choose(model, config)
        state = weights.first_state(model, filled, chosen) if config.targets else State({})
        self._facts |= chosen | {"peft": framework.peft_options(model, state)}
        named = DEFAULT_OPTIMIZER if filled.optimizer == "adamw" else filled.optimizer
        try:
            if state.kind:
                framework.attach(model, state)
            if not (trained := sorted(framework.trainable(model))):
                raise TunebookError(
                    "the model has no trainable weights; unfreeze some, or give `targets`"
                )
            optimizer, said = make_optimizer(job.optimizer, model, filled, config.learning_rate)
            groups = describe_optimizer(optimizer, model)
            self._facts["optimizer"] = groups if job.optimizer else [{"class": named}]
            if (
                config.targets
                and job.optimizer
                and (not earlier or self.has_other_optimizer(earlier))
            ):
                refuse_frozen_groups(optimizer, model)
        finally:
            framework.detach(model)
        self._defaults["learning_rate"] = groups[0].get("lr") or DEFAULT_RATE
        self._facts |= {"trained": fingerprints.digest(trained), "warnings": warnings + said}
        self._facts |= {name: self._fingerprint(name) for name in _DATASETS}
        self._source = job.source(self._facts)
        self._unmoved = unmoved(self._source)
        self._facts["code"] = self._unmoved.stored()

    def new_record(self) -> Record:
        """Returns the record of a new run, without calling the loss."""
        fingerprint = fingerprints.digest([self._facts["weights"], self._facts["layers"]])
        return CustomRecord(
            self.config,
            self.kind,
            defaults=self._defaults,
            model_fingerprint=fingerprint,
            facts=self._facts,
        )

    def first_record(self) -> Record:
        record = self.checked_to_split(self.new_record(), None)
        return replace(record, facts=record.facts | {"code": self._code()})

    def next_record(self, earlier: Record, checkpoint: Checkpoint | None) -> Record:
        old, new, out = earlier.facts, self._facts, self.config.out
        others = [
            *self._other_model(earlier),
            *_other_optimizer(old["optimizer"], new["optimizer"]),
        ]
        identity.refuse_other_run(earlier, self.config, others)
        if checkpoint:
            identity.refuse_stray(checkpoint, earlier)
        step = checkpoint.step if checkpoint else 0
        trains_on = step < (self.config.steps or earlier.config.steps)
        # Run All repeats a short trial that a later cell has extended.
        totals = {None, *(total for _, total in earlier.schedule_segments)}
        if self.config.steps not in totals and step > (self.config.steps or 0):
            raise TunebookError(
                f"{out}: has already trained {step:,} steps, which is more than "
                f"{self.config.steps:,}. Choose another `out`, or take an earlier checkpoint with "
                "tb.Run(out).load_into(model, step)"
            )
        other_data = self._other_data(earlier)
        if not other_data and not trains_on:
            other_data = self._other_examples(earlier, step)
        if other_data and not (self._accepts_data and trains_on):
            cure = "go on with" if trains_on else f"train past step {step:,} with"
            raise TunebookError(
                listed(f"{out}: was trained on other data", other_data)
                + f"\nPut it back, choose another `out`, or {cure} accept_changed_data=True"
            )
        facts = old | {key: new[key] for key in (*_DATASETS, "code", "warnings")}
        # A short trial may be extended a hundredfold, so the default intervals follow each call.
        intervals = {key: value for key, value in self._defaults.items() if key.endswith("_every")}
        record = replace(earlier, facts=facts, defaults=earlier.defaults | intervals)
        if not checkpoint:  # it begins again, or it is live and only attached to
            return replace(record, code_changes=())
        # The weights are those of the checkpoint's code, whatever a later call began and left.
        record = replace(record, code_changes=checkpoint.record.code_changes)
        facts["token_count"] = checkpoint.record.facts["token_count"]
        here = replace(record, user_config=revise(self.config, {"steps": earlier.config.steps}))
        changes = [] if other_data else self.other_code(here, checkpoint, trains_on)
        if not trains_on and self.config.precision != earlier.user_config.precision:
            raise TunebookError(
                f"{out}: has all its {step:,} steps, with precision "
                f'"{earlier.user_config.precision}". {_NEW_OUT}'
            )
        if changes and not trains_on:
            heading = f"{out}: has all its {step:,} steps, and other code trained them"
            raise TunebookError(f"{listed(heading, changes)}\n{_NEW_OUT}")
        if trains_on:
            rule = self.checked_to_split(here, checkpoint).facts["token_count"]
            if rule != facts["token_count"]:
                changes.append("the tokens of a micro-batch are counted in another way")
                facts["token_count"] = rule
        facts["code"] = self._code(checkpoint.record.facts["code"]["changing"])
        if not changes:
            return record
        heading = (
            f"{out}: goes on from step {step:,} with other code. The charts mark that step, and "
            "earlier losses no longer count for the best checkpoint, the ranking or a comparison"
        )
        facts["warnings"] = [*new["warnings"], listed(heading, changes)]
        return replace(record, code_changes=(*record.code_changes, step))

    def unapplied(self, earlier: Record) -> list[str]:
        others = described(self.edits(earlier) or ()) + self._other_data(earlier)
        if others and not self._finding:  # it is live, and a replay would compete for its memory
            heading = f"{self.config.out}: is training with something else"
            raise TunebookError(f"{listed(heading, others)}\nStop it, or choose another `out`")
        changes = []
        if self._finding and self._finding.has_other_metrics:
            changes.append("the new metrics of `loss`")
        before = self._comparable_source(earlier)
        for name in (name for name in FOR_LOOKING if getattr(self._job, name)):
            is_added = name == "sample" and not earlier.defaults["preview_every"]
            if is_added or (before and before.part(name).edits(self._unmoved.part(name))):
                changes.append(f"`{name}`")
        return changes

    def refuse_other_inputs(self, earlier: Record, known: Collection[str]) -> None:
        """Raises unless the model and the data are the run's. The weights that are `known` have
        just come from its checkpoint."""
        if others := self._other_model(earlier, known) + self._other_data(earlier):
            raise TunebookError(
                listed(f"{earlier.user_config.out}: was trained with something else", others)
                + "\nPass the model as it was first made, and the same data"
            )

    def edits(self, earlier: Record) -> list[str] | None:
        """Returns the names in the source that differ from the run's, or None if none can tell."""
        if not (before := self._comparable_source(earlier)):
            return None
        before, now = before.of_training(), self._unmoved.of_training()
        # Any call of the model may replace a result. A value that began as nothing is one too.
        starts = [name for name in before.other_starts(now) if name not in now.results]
        return before.edits(now) + [name for name in starts if before.within(name)]

    def _comparable_source(self, earlier: Record) -> Source | None:
        before = stored_source(earlier.facts, earlier.user_config.out)
        return before if before.method == self._source.method else None

    def other_code(self, record: Record, newest: Checkpoint, trains_on: bool) -> list[str]:
        """Returns how the code differs from that which trained the run, if a result does."""
        edits = self.edits(newest.record)
        with self._values_kept(record):
            self._finding = replay.examine(self._job, record, newest, edits, self._source)
        if self._finding.changing:  # not all can be put back, such as an iterator
            remember_moves(self._source, self._job.source(self._facts))
        return self._finding.lines() if self._finding.is_change(trains_on) else []

    def checked_to_split(self, record: Record, point: Checkpoint | None) -> Record:
        """Returns the record with a way to count tokens. Raises if the loss does not split."""
        with self._values_kept(record):
            rule = token_count_that_splits(self._job, record, point)
        return replace(record, facts=record.facts | {"token_count": rule})

    def _values_kept(self, record: Record) -> AbstractContextManager[None]:
        changing = stored_source(record.facts, record.user_config.out).changing
        return kept(self._job.values(self._facts, changing))

    def _code(self, changing: Collection[str] = ()) -> dict[str, Any]:
        """Returns the source to record, with what the checks' own calls of the loss changed."""
        changed = remember_moves(self._source, self._job.source(self._facts))
        return replace(self._unmoved, changing=frozenset([*changing, *changed])).stored()

    def has_other_optimizer(self, earlier: Record) -> bool:
        return bool(_other_optimizer(earlier.facts["optimizer"], self._facts["optimizer"]))

    def _earlier_on_this_model(self) -> Record | None:
        """Returns any run in `out` that has trained the same layers of a model with these names."""
        earlier = None
        with suppress(DamagedError):
            earlier = trained_record(self.config.out, None)
        if not earlier or earlier.kind != self.kind:
            return None
        asked: Any = earlier.user_config
        is_same = earlier.facts["weights"].keys() == self._facts["weights"].keys()
        is_same &= bool(asked.targets) == bool(self.config.targets)
        return earlier if is_same and asked.also_train == self.config.also_train else None

    def _fingerprint(self, name: str) -> dict[str, Any] | None:
        """Reads as much of a dataset as any run in `out` did, so that the two can be compared."""
        if (data := getattr(self._job, name)) is None:
            return None
        # With one seed for all, runs on the same augmented data are seen to have the same data.
        examples = Examples(self._job.data, self._job.held_out, revise(self.config, {"seed": 0}))
        earlier = None
        with suppress(DamagedError):
            earlier = records.read(self.config.out).facts.get(name)

        def read(index: int) -> Any:
            return examples.read(fixed_draw(index if name == "data" else ~index))

        try:
            found = fingerprints.of_data(read, len(data), earlier)
        except CallbackError as error:
            raise TunebookError(f"before step 1: {error}") from error.__cause__
        self._facts["warnings"] += [_UNREPEATABLE.format(name)] * (found["digest"] is None)
        return found

    def _other_data(self, earlier: Record) -> list[str]:
        changes = []
        for name in _DATASETS:
            old, new = (facts[name] or {"length": 0} for facts in (earlier.facts, self._facts))
            if old["length"] != new["length"]:
                changes.append(
                    f"`{name}` had {counted(old['length'], 'example')}, and has {new['length']:,}"
                )
            elif old != new:
                changes.append(f"`{name}` has as many examples as before, but some of them differ")
        return changes

    def _other_examples(self, earlier: Record, last: int) -> list[str]:
        """Reads each example that the run trained on, where its fingerprint has only some."""
        if not (known := earlier.facts["data"])["digest"] or known["read"] == known["length"]:
            return []
        examples = Examples(self._job.data, None, earlier.config, is_digested=True)
        log, unseen = Log(earlier.user_config.out), set(range(known["length"]))
        for step in tracked(
            range(earlier.data_since + 1, last + 1), "Comparing the data", self._progress
        ):
            line = log.line(step) or {}
            if DIGEST in line and not unseen.isdisjoint(line["example"]):
                unseen.difference_update(line["example"])
                if step_digest(examples.load(examples.plan(step))) != line[DIGEST]:
                    return [f"in `data`, one of the {example_names(line['example'])} differs"]
            if not unseen:
                break
        return []

    def _other_model(self, earlier: Record, known: Collection[str] | None = None) -> list[str]:
        """The model may be as the run found it, or as any of its checkpoints has it."""
        old, new = earlier.facts["weights"], self._facts["weights"]
        changed = [name for name in old | new if old.get(name) != new.get(name)]
        for name in changed:
            shapes = [each.get(name, "absent ").rpartition(" ")[0] for each in (old, new)]
            if shapes[0] != shapes[1]:
                return [f"this is another model: its {name} was {shapes[0]} and is now {shapes[1]}"]
        if earlier.facts["layers"] != self._facts["layers"]:
            return ["this is another model: it has other kinds of layers"]
        if earlier.facts["trained"] != self._facts["trained"] and not self.config.targets:
            return ["other weights of the model are trainable"]
        if (
            self._job.model.training
            and earlier.facts["frozen_norms"] != self._facts["frozen_norms"]
        ):
            return ["other BatchNorm layers of the model are in evaluation mode"]
        if edited := self._edited_rows(earlier, {*changed, *(known or ())}):
            return [f"this is another model: its {edited} has other values"]
        if known is not None:
            unknown = [name for name in changed if name not in known]
            return [f"this is another model: its {name} has other values" for name in unknown[:1]]
        if changed and not self._is_a_checkpoint({k: new[k] for k in changed}):
            return [
                f"this is another model: its {changed[0]} has other values. If only its random "
                "start differs, seed that, or first call tb.Run(out).load_into(model)"
            ]
        return []

    def _edited_rows(self, earlier: Record, skipped: Collection[str]) -> str:
        """Returns a frozen weight that differs only in values which its digest does not read, and
        that the run did not change so itself, as an embedding's `max_norm` does."""
        model = self._job.model
        stored = frameworks.of(model).stored(model)
        for name, was in earlier.facts.get(weights.CHECKSUMS, {}).items():
            if name not in skipped and weights.checksum(model, stored[name]) != was:
                now = as_array(stored[name])
                if not any(np.array_equal(each.get(name, ()), now) for each in self._saved()):
                    return str(name)
        return ""

    def _saved(self) -> Iterator[Arrays]:
        """Yields the model's values in each of the run's checkpoints, from the newest back."""
        for path in reversed(checkpoints.listing(self.config.out).values()):
            try:
                state = checkpoints.read(path).state
            except TunebookError:  # pruned meanwhile, or damaged
                continue
            yield state.weights | state.buffers

    def _is_a_checkpoint(self, digests: Mapping[str, str]) -> bool:
        """Whether one of the run's checkpoints has just these values, in the model's dtypes."""
        stored = frameworks.of(self._job.model).stored(self._job.model)
        for saved in self._saved():
            if not digests.keys() <= saved.keys():
                return False
            found = (fingerprints.of_tensor(saved[name], stored[name].dtype) for name in digests)
            if all(map(str.__eq__, found, digests.values())):
                return True
        return False


def _other_optimizer(old: list[dict[str, Any]], new: list[dict[str, Any]]) -> list[str]:
    """A setting that only one side has is left out, since a library's update may add one."""
    if len(old) != len(new):
        return [f"the optimizer had {counted(len(old), 'parameter group')}, and has {len(new)}"]
    return [
        f"the optimizer's {key} was {was[key]!r} and is now {now[key]!r}"
        for was, now in zip(old, new, strict=True)
        for key in was
        if now.get(key, was[key]) != was[key]
    ]
