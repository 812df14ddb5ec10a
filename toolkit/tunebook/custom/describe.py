"""What a call of `tb.train` would train: fingerprints of its model, data, optimizer and code."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from tunebook.backends import frameworks
from tunebook.backends.frameworks import as_array
from tunebook.custom import ancestry, fingerprints, replay, weights
from tunebook.custom.blame import example_names
from tunebook.custom.cutting import with_cutting
from tunebook.custom.data import DIGEST, FIXED, Examples, fixed_draw, step_digest
from tunebook.custom.fingerprints import FOR_LOOKING, Source, described, remember_moves, unmoved
from tunebook.custom.objective import usual_token_count
from tunebook.custom.optimizer import (
    DEFAULT_RATE,
    describe_optimizer,
    make_optimizer,
    refuse_frozen_groups,
)
from tunebook.custom.record import CustomConfig, CustomRecord, Selection, record_at
from tunebook.custom.references import kept
from tunebook.custom.splitting import token_count_that_splits
from tunebook.custom.task import UserCode
from tunebook.errors import TunebookError
from tunebook.launch.progress import tracked
from tunebook.runs import checkpoints, judging, trial
from tunebook.runs.checkpoints import Checkpoint
from tunebook.runs.identity import (
    DEFINING,
    Difference,
    Part,
    differences,
    optimizer_differences,
    texts,
)
from tunebook.runs.metrics import Log
from tunebook.runs.record import Record
from tunebook.training.config import revise, with_defaults
from tunebook.training.task import Arrays, CallbackError, State

DEFAULT_OPTIMIZER = "the default AdamW"
_STEPS, BATCH_SIZE = 1000, 8
_TRAINED_FOR_EACH_FIXED = 4  # examples, between evaluations, which then add about a tenth
_CUT = (
    "Each batch is computed in passes of like length, which gave the same gradient in a trial. If "
    "an example's loss can depend on the others, pass length=False."
)
_UNREPEATABLE = (
    "`{}` gives another example each time that one is read, from randomness of its own, so a "
    "resume will not be exact. Draw from the global generators of torch, MLX, NumPy or Python, "
    "which are seeded for each example"
)


@dataclass(frozen=True)
class Call:
    """A call of `tb.train`, as it is before any check has run its functions."""

    code: UserCode
    record: CustomRecord  # as a new run would have it
    source: Source
    unmoved: Source  # without what earlier training in this process did to its values
    idle_settings: Mapping[str, str]  # a warning, by key, for each that the optimizer overrules


def describe(
    config: CustomConfig,
    code: UserCode,
    earlier: CustomRecord | None,
    checkpoint: Checkpoint | None,
) -> CustomRecord:
    """The model must have no LoRA layers of ours."""
    call = read_call(config, code, earlier, record_at(checkpoint) if checkpoint else None)
    if earlier is None:
        record = _with_cutting(call, with_token_count(call, call.record, None), None)
        notes = (*record.notes, *_in_full_note(record.selection))
        record = replace(record, code=_code_after_checks(call), notes=notes)
        record = _with_fewer_evaluations(code, record)
        return with_ancestor(code.model, record, ())

    record = as_continuation(call, earlier)
    found = differences(earlier, record)
    if texts(found, *DEFINING):
        return record
    step = checkpoint.step if checkpoint else 0
    _refuse_fewer_steps(earlier, config, step)
    if not checkpoint:  # it begins again, or it is live and a replay would compete for its memory
        edits = described(source_edits(call, earlier) or ())
        if edits or texts(found, Part.DATA):
            record = _with_cutting(call, record, None)
        findings = [*_findings(Part.CODE, edits), *_new_for_looking(call, earlier)]
        return replace(record, code_changes=(), findings=tuple(findings))

    # The weights are those of the checkpoint's code, whatever a later call began and left.
    saved = record_at(checkpoint)
    record = replace(
        record,
        code_changes=saved.code_changes,
        token_count=saved.token_count,
        pass_costs=saved.pass_costs,
    )
    is_same_data = not texts(differences(saved, record), Part.DATA)
    if (found_trial := trial.of_run(config.out)) and found_trial.is_checked and is_same_data:
        return replace(record, code=saved.code)  # which spares a race the replay at each resume
    if step < (judging.last_step(_with_known_total(earlier, record), Log(config.out), step) or 0):
        record = _checked_to_train_on(call, record, earlier, checkpoint, is_same_data)
    elif is_same_data:
        record = replace(record, findings=_finished_findings(call, record, earlier, checkpoint))
    return replace(record, code=_code_after_checks(call, saved.code["changing"]))


def with_ancestor(model: Any, new: CustomRecord, others: Sequence[Record]) -> CustomRecord:
    """Returns a new run's record, which says so if an earlier run trained the model's weights."""
    if new.provenance.starts_from or not (start := ancestry.starts_from(model, new, others)):
        return new
    note = (
        f"This run begins from weights that an earlier one trained: {start}. To begin afresh, make "
        "the model again."
    )
    made_by = replace(new.provenance, starts_from=start)
    return replace(new, provenance=made_by, notes=(*new.notes, note))


def read_call(
    config: CustomConfig,
    code: UserCode,
    earlier: CustomRecord | None,
    saved: CustomRecord | None = None,
) -> Call:
    """Checks the model and the optimizer, and takes the fingerprints. It does not call the loss.

    `earlier` is the record of any run that it must compare with, and `saved` its checkpoint's.
    """
    model, framework = code.model, frameworks.of(code.model)
    every = config.checkpoint_every or max((config.steps or _STEPS) // 10, 1)
    evaluated = config.evaluate_every if code.held_out is not None else 0
    if evaluated and not config.checkpoint_every and evaluated <= 2 * every:
        every = max(round(every / evaluated), 1) * evaluated  # to spare each an evaluation
    defaults: dict[str, Any] = {
        **{"steps": _STEPS, "batch_size": BATCH_SIZE, "learning_rate": DEFAULT_RATE},
        **{"schedule": "constant", "warmup_steps": 0, "rank": 8 if config.targets else None},
        **{"checkpoint_every": every, "evaluate_every": every, "max_grad_norm": 0},
        "preview_every": every if code.sample else 0,
    }
    filled = with_defaults(config, defaults)
    digests, layers = fingerprints.of_weights(model), fingerprints.of_layers(model)
    # A run's choice stands, though a copy of its model no longer shows which weights were new.
    known = earlier if earlier and _trains_same_layers(earlier, config, digests) else None
    selection = known.selection if known else weights.choose(model, config)
    state = weights.first_state(model, filled, selection) if config.targets else State({})
    peft_options = framework.peft_options(model, state)
    try:
        if state.kind:
            framework.attach(model, state)
        if not (trained := sorted(framework.trainable(model))):
            raise TunebookError(
                "the model has no trainable weights; unfreeze some, or give `targets`"
            )
        optimizer, optimizer_warnings = make_optimizer(
            code.optimizer, model, filled, config.learning_rate
        )
        groups = describe_optimizer(optimizer, model)
        if config.targets and code.optimizer and not (known and _has_optimizer(known, groups)):
            refuse_frozen_groups(optimizer, model)
    finally:
        framework.detach(model)
    defaults["learning_rate"] = groups[0].get("lr") or DEFAULT_RATE
    if not code.optimizer:
        groups = [{"class": DEFAULT_OPTIMIZER if filled.optimizer == "adamw" else filled.optimizer}]

    stored = [record for record in (saved, earlier) if record]
    reader = Examples(
        code.data,
        code.held_out,
        # With one seed for all, runs on the same augmented data are seen to have the same data.
        revise(config, {"seed": 0}),
        reads_on_one_thread=not earlier or earlier.reads_on_one_thread,
    )
    data = _fingerprint(reader, "data", [record.data for record in stored])
    held_out = None
    if code.held_out is not None:
        held_out = _fingerprint(reader, "held_out", [record.held_out for record in stored])
    unrepeatable = [
        _UNREPEATABLE.format(name)
        for name, found in (("data", data), ("held_out", held_out))
        if found and found["digest"] is None
    ]
    if unrepeatable and config.loaders:
        raise TunebookError(
            "`loaders` would each have a copy of the dataset's own random generator, and so repeat "
            "each other's numbers. Draw from the global generators, or leave `loaders` out"
        )
    source = code.source(data)
    at_rest = unmoved(source)
    record = CustomRecord(
        config,
        "custom",
        defaults=defaults,
        optimizer_groups=groups,
        model_fingerprint=fingerprints.digest([digests, layers]),
        warnings=(*code.warnings, *optimizer_warnings.values(), *unrepeatable),
        weights=digests,
        layers=layers,
        trained=fingerprints.digest(trained),
        frozen_norms=_frozen_norms(model),
        selection=selection,
        peft_options=peft_options,
        data=data,
        held_out=held_out,
        code=at_rest.stored(),
        token_count=usual_token_count(model),
        provenance=code.provenance(data),
    )
    return Call(code, record, source, at_rest, optimizer_warnings)


def as_continuation(
    call: Call, earlier: CustomRecord, restored: Collection[str] | None = None
) -> CustomRecord:
    """Returns a run's record with the call's settings, data, optimizer and code. Its findings say
    if the model is another. The `restored` weights have just come from the run's checkpoint."""
    new = call.record
    # A short trial may be extended a hundredfold, so the default intervals follow each call.
    intervals = {key: value for key, value in new.defaults.items() if key.endswith("_every")}
    other_model = _other_model(call, earlier, restored)
    record = replace(
        earlier,
        user_config=new.user_config,
        defaults=earlier.defaults | intervals,
        # The run's branches know it by the groups that it began with.
        optimizer_groups=(
            earlier if _has_optimizer(earlier, new.optimizer_groups) else new
        ).optimizer_groups,
        warnings=new.warnings,
        trained=earlier.trained if other_model else new.trained,
        data=new.data,
        held_out=new.held_out,
        code=new.code,
        provenance=replace(
            earlier.provenance, source=new.provenance.source, values=new.provenance.values
        ),
        findings=_findings(Part.MODEL, [other_model] if other_model else []),
    )
    return _with_fewer_evaluations(call.code, record)


def _with_fewer_evaluations(code: UserCode, record: CustomRecord) -> CustomRecord:
    """Where the fixed loss only draws a curve, a short run would spend longer on it than on its
    steps. Evaluating moves any state that the code keeps, so this is only for code in which the
    trial before cutting found none. A race needs its evaluations to pause at."""
    config = record.user_config
    is_judged = code.held_out is not None or code.evaluate or config.metric or config.patience
    is_needed = config.checkpoint_every or config.keep_checkpoints or trial.of_run(config.out)
    if not record.pass_costs or code.length or is_judged or is_needed:
        return record
    every, steps = record.defaults["checkpoint_every"], record.config.steps
    fewest = _TRAINED_FOR_EACH_FIXED * FIXED / record.config.batch_size
    interval = every * math.ceil(fewest / every)
    evaluate_every = steps if steps < 1.5 * interval else interval
    return replace(record, defaults=record.defaults | {"evaluate_every": evaluate_every})


def with_token_count(call: Call, record: CustomRecord, point: Checkpoint | None) -> CustomRecord:
    """Returns the record with a way to count tokens. Raises if the loss does not split."""
    with _values_kept(call.code, record):
        return replace(record, token_count=token_count_that_splits(call.code, record, point))


def _with_cutting(call: Call, record: CustomRecord, point: Checkpoint | None) -> CustomRecord:
    """Returns the record with whether its batches are cut by length, and with a word if not."""
    with _values_kept(call.code, record):
        record, cause = with_cutting(call.code, record, point, call.source)
    if cause and call.code.length:
        warning = f"`length` has no effect, and the examples of a batch stay together: {cause}"
        return replace(record, warnings=(*record.warnings, warning))
    note = f"The examples of a batch are computed together, with their padding, since {cause}."
    is_ours = str(getattr(call.code.loss, "__module__", "")).startswith("tunebook.")
    if record.pass_costs and not call.code.length and not is_ours:
        return replace(record, notes=(*record.notes, _CUT))
    return replace(record, notes=(*record.notes, note)) if cause else record


def _has_other_length(call: Call, point: Checkpoint) -> bool:
    return record_at(point).source().within("length") != call.source.within("length")


def _cutting_again(
    call: Call, record: CustomRecord, point: Checkpoint
) -> tuple[CustomRecord, list[str]]:
    """Decides anew for a run that has trained, and also returns a line if the answer is another."""
    decided = _with_cutting(call, replace(record, notes=()), point)
    if bool(decided.pass_costs) == bool(record.pass_costs):
        return decided, []
    line = f"batches are {'now' if decided.pass_costs else 'no longer'} cut by length"
    return decided, [line if decided.pass_costs else ". ".join([line, *decided.notes])]


def source_edits(call: Call, earlier: CustomRecord) -> list[str] | None:
    """Returns the names in the source that differ from the run's, or None if none can tell."""
    if (stored := earlier.source()).method != call.source.method:
        return None
    before, now = stored.of_training(), call.unmoved.of_training()
    # Any call of the model may replace a result. A value that began as nothing is one too.
    starts = [name for name in before.other_starts(now) if name not in now.results]
    return before.edits(now) + [name for name in starts if before.within(name)]


def replayed(call: Call, record: CustomRecord, newest: Checkpoint) -> replay.Finding:
    """Takes some of the run's steps again, to see whether the call's code gives their results."""
    edits = source_edits(call, record_at(newest))
    with _values_kept(call.code, record):
        finding = replay.examine(call.code, record, newest, edits, call.source)
    if finding.changing:  # not all can be put back, such as an iterator
        remember_moves(call.source, call.code.source(record.data))
    return finding


def _checked_to_train_on(
    call: Call, record: CustomRecord, earlier: CustomRecord, point: Checkpoint, is_same_data: bool
) -> CustomRecord:
    """Returns the record with any change of code among its findings."""
    as_trained, changes = _with_total_of(earlier, record), []
    if is_same_data and (finding := replayed(call, as_trained, point)).is_change(trains_on=True):
        changes = finding.lines()
    token_count = with_token_count(call, as_trained, point).token_count
    if token_count != record.token_count:
        changes.append("the tokens of a micro-batch are counted in another way")
    before = record_at(point).source()
    may_interact = not is_same_data or source_edits(call, record_at(point))
    if changes or (record.pass_costs and may_interact) or _has_other_length(call, point):
        record, lines = _cutting_again(call, record, point)
        changes += lines
    if before.within("evaluate") and before.method == call.source.method:
        # Its curves go on under the same names, and may decide which checkpoint is best.
        edits = before.part("evaluate").edits(call.unmoved.part("evaluate"))
        changes += described(edits) if call.code.evaluate else []
    return replace(record, token_count=token_count, findings=_findings(Part.CODE, changes))


def _finished_findings(
    call: Call, record: CustomRecord, earlier: CustomRecord, point: Checkpoint
) -> tuple[Difference, ...]:
    """The old weights would be the call's whole result, so this looks harder."""
    if other_examples := _other_examples(call.code, earlier, point.step):
        return (Difference(Part.DATA, "data", other_examples),)
    if (precision := earlier.config.precision) != record.config.precision:
        raise TunebookError(
            f'{record.config.out}: has all its {point.step:,} steps, with precision "{precision}". '
            "Choose another `out`, or put that back"
        )
    finding = replayed(call, _with_total_of(earlier, record), point)
    if finding.is_change(trains_on=False):
        return _findings(Part.CODE, finding.lines())
    if _has_other_length(call, point) and (lines := _cutting_again(call, record, point)[1]):
        return _findings(Part.CODE, lines)
    metrics = ["the new metrics of `loss`"] if finding.has_other_metrics else []
    found = *_findings(Part.OPTION, metrics), *_new_for_looking(call, earlier)
    if found or not call.code.evaluate:
        return found
    own_state = earlier.source().changing - call.source.results
    if any(name.startswith("evaluate") for name in own_state):  # which its numbers may depend on
        return ()
    with _values_kept(call.code, record):
        other = replay.other_evaluation(call.code, _with_total_of(earlier, record), point)
    return _findings(Part.OPTION, [other] if other else [])


def _with_known_total(earlier: CustomRecord, record: CustomRecord) -> CustomRecord:
    """A call that gives no `steps` leaves the run's."""
    return record if record.user_config.steps else _with_total_of(earlier, record)


def _with_total_of(earlier: CustomRecord, record: CustomRecord) -> CustomRecord:
    return replace(record, user_config=revise(record.user_config, {"steps": earlier.config.steps}))


def _findings(part: Part, lines: list[str]) -> tuple[Difference, ...]:
    return tuple(Difference(part, part.name.lower(), line) for line in lines)


def _new_for_looking(call: Call, earlier: CustomRecord) -> Iterator[Difference]:
    """Yields `sample`, `show` and `evaluate`, if the run did not have them as they are."""
    before = earlier.source()
    for name in (name for name in FOR_LOOKING if getattr(call.code, name)):
        is_added = name == "sample" and not earlier.defaults["preview_every"]
        is_comparable = before.method == call.source.method
        if is_added or (is_comparable and before.part(name).edits(call.unmoved.part(name))):
            yield Difference(Part.OPTION, name, f"`{name}`")


def _refuse_fewer_steps(earlier: CustomRecord, config: CustomConfig, step: int) -> None:
    """An earlier total is allowed: Run All repeats a short trial that a later cell extends."""
    totals = {total for _, total in earlier.schedule_segments}
    if config.steps and config.steps not in totals and step > config.steps:
        raise TunebookError(
            f"{config.out}: has already trained {step:,} steps, which is more than "
            f"{config.steps:,}. Choose another `out`, or take an earlier checkpoint with "
            "tb.Run(out).load_into(model, step)"
        )


def _in_full_note(selection: Selection) -> tuple[str, ...]:
    if not (layers := weights.layers_of(selection.in_full)):
        return ()
    more = f" and {len(layers) - 4:,} more" if len(layers) > 4 else ""
    return (f"Trained in full, beside LoRA: {', '.join(layers[:4])}{more}.",)


def _values_kept(code: UserCode, record: CustomRecord) -> AbstractContextManager[None]:
    return kept(code.values(record.data, record.source().changing))


def _code_after_checks(call: Call, changing: Collection[str] = ()) -> dict[str, Any]:
    """Returns the source to record, with what the checks' own calls of the loss changed."""
    changed = remember_moves(call.source, call.code.source(call.record.data))
    return replace(call.unmoved, changing=frozenset([*changing, *changed])).stored()


def _frozen_norms(model: Any) -> tuple[str, ...]:
    """A BatchNorm that was put in evaluation mode by itself is meant to stay frozen."""
    return tuple(
        name
        for name, layer in model.named_modules()
        if hasattr(layer, "running_mean") and model.training and not layer.training
    )


def _has_optimizer(record: CustomRecord, groups: list[dict[str, Any]] | None) -> bool:
    return not any(optimizer_differences(record.optimizer_groups or [], groups or []))


def _trains_same_layers(
    earlier: CustomRecord, config: CustomConfig, digests: Mapping[str, str]
) -> bool:
    old = earlier.user_config
    is_same_choice = (bool(old.targets), old.also_train) == (
        bool(config.targets),
        config.also_train,
    )
    return is_same_choice and earlier.weights.keys() == digests.keys()


def _fingerprint(
    examples: Examples, name: str, stored: Sequence[Mapping[str, Any] | None]
) -> dict[str, Any]:
    """Reads as much of a dataset as the first `stored` fingerprint of its length, to compare."""
    length = len(getattr(examples, name))
    earlier = next((found for found in stored if found and found["length"] == length), None)

    def read(index: int) -> Any:
        return examples.read(fixed_draw(index if name == "data" else ~index))

    try:
        return fingerprints.of_data(read, length, earlier)
    except CallbackError as error:
        raise TunebookError(f"before step 1: {error}") from error.__cause__


def _other_examples(code: UserCode, earlier: CustomRecord, last: int) -> str:
    """Reads each example that the run trained on, where its fingerprint has only some. Returns
    which differ, if any do."""
    if not (known := earlier.data)["digest"] or known["read"] == known["length"]:
        return ""
    examples = Examples(
        code.data,
        None,
        earlier.config,
        is_digested=True,
        reads_on_one_thread=earlier.reads_on_one_thread,
    )
    log, unseen = Log(earlier.config.out), set(range(known["length"]))
    steps = range(earlier.data_since + 1, last + 1)
    for step in tracked(steps, "Comparing the data", code.progress):
        line = log.line(step) or {}
        if DIGEST in line and not unseen.isdisjoint(line["example"]):
            unseen.difference_update(line["example"])
            if step_digest(examples.load(examples.plan(step))) != line[DIGEST]:
                return f"in `data`, one of the {example_names(line['example'])} differs"
        if not unseen:
            break
    return ""


def _other_model(call: Call, earlier: CustomRecord, restored: Collection[str] | None) -> str:
    """Returns why the model is not the run's, if it is not. It may be as the run found it, or as
    any of its checkpoints has it."""
    model, old, new = call.code.model, earlier.weights, call.record.weights
    changed = [name for name in old | new if old.get(name) != new.get(name)]
    for name in changed:
        shapes = [digests.get(name, "absent ").rpartition(" ")[0] for digests in (old, new)]
        if shapes[0] != shapes[1]:
            return f"this is another model: its {name} was {shapes[0]} and is now {shapes[1]}"
    if earlier.layers != call.record.layers:
        return "this is another model: it has other kinds of layers"
    if earlier.trained != call.record.trained and not call.record.config.targets:
        return "other weights of the model are trainable"
    if model.training and earlier.frozen_norms != call.record.frozen_norms:
        return "other BatchNorm layers of the model are in evaluation mode"
    if edited := _edited_rows(model, earlier, {*changed, *(restored or ())}):
        return f"this is another model: its {edited} has other values"
    if restored is not None:
        unknown = [name for name in changed if name not in restored]
        return f"this is another model: its {unknown[0]} has other values" if unknown else ""
    if changed and not ancestry.trained_step(model, earlier, new):
        return (
            f"this is another model: its {changed[0]} has other values. If only its random "
            "start differs, seed that, or first call tb.Run(out).load_into(model)"
        )
    return ""


def _edited_rows(model: Any, earlier: CustomRecord, skipped: Collection[str]) -> str:
    """Returns a frozen weight that differs only in values which its digest does not read, and
    that the run did not change so itself, as an embedding's `max_norm` does."""
    stored = frameworks.of(model).stored(model)
    for name, was in earlier.selection.checksums.items():
        if name not in skipped and weights.checksum(model, stored[name]) != was:
            now = as_array(stored[name])
            if not any(
                np.array_equal(saved.get(name, ()), now) for saved in _saved(earlier.config.out)
            ):
                return name
    return ""


def _saved(folder: Path) -> Iterator[Arrays]:
    """Yields the model's values in each of the run's checkpoints, from the newest back."""
    for path in reversed(checkpoints.listing(folder).values()):
        try:
            yield ancestry.saved_arrays(path)
        except TunebookError:  # pruned meanwhile, or damaged
            continue
