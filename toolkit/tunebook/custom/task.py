"""A user's model, data and functions as a Task."""

import itertools
import linecache
import os
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np

from tunebook.adapters.tensors import write_arrays
from tunebook.backends import frameworks
from tunebook.backends.frameworks import as_array
from tunebook.custom import held_out, items, lengths, prepared, pretrained, weights
from tunebook.custom.blame import blamed, cell_sources
from tunebook.custom.data import DIGEST, Examples, stacked, step_digest
from tunebook.custom.fingerprints import Source, digest, note_changing, remember_moves
from tunebook.custom.lengths import LENGTH
from tunebook.custom.listing import provenance_of
from tunebook.custom.objective import evaluated, measured, pad_token, token_counts
from tunebook.custom.optimizer import make_optimizer
from tunebook.custom.record import CustomRecord
from tunebook.custom.references import found_in, is_generator, source_of, values_of
from tunebook.custom.shown import ShownFiles
from tunebook.errors import TunebookError
from tunebook.runs import atomic, checkpoints
from tunebook.runs.job import OpenRun
from tunebook.runs.provenance import Provenance
from tunebook.runs.reader import IS_ONE_LOSS
from tunebook.runs.record import INPUTS
from tunebook.training.config import TrainingConfig, revise
from tunebook.training.kinds import in_full
from tunebook.training.streams import Draw, Purpose, seed_of
from tunebook.training.task import Arrays, CallbackError, Files, Learner, Outcome, State, Task

FIRST_BUFFERS = f"{INPUTS}/first_buffers.safetensors"
# The steps of a process after which it looks for values that the user's code itself has changed.
_WATCHED_STEPS = frozenset(4**power for power in range(12))
_BETWEEN_COMPARISONS = 64  # passes
_MANY_THREADS = (
    "This run began before `loaders`, whose examples may differ in their last bits from those that "
    "it has had, since each reads on one thread."
)
_NO_GRADIENT = (
    "the first step's gradient is zero. Does `loss` use the `model` that it is given, and the "
    "layers that are trained?"
)
_ONE_NUMBER = (
    "`loss` gives one number for a whole batch, so this run has no ranking of examples, and the "
    "batch viewer has no loss for each. For those, give a number for each example, as with "
    'reduction="none"'
)


@dataclass(frozen=True)
class UserCode:
    """All that `tb.train` was given but its settings. This is what goes to another process."""

    model: Any
    data: Any
    loss: Callable[[Any, Any], Any]
    held_out: Any = None
    collate: Callable[[list[Any]], Any] | None = None
    optimizer: Any = None
    sample: Callable[[Any], Any] | None = None
    show: Callable[[Any], Any] | None = None
    evaluate: Callable[[Any], Any] | None = None
    length: Callable[[Any], Any] | Literal[False] | None = None
    tokenizer: Any = None  # or image processor, which a merged export is to have
    # In a branch that has another optimizer, a list with its parent's.
    earlier_optimizer: list[Any] | None = None
    progress: bool = False  # whether a slow check shows a bar
    warnings: tuple[str, ...] = ()  # of settings that have no effect with these functions
    sources: dict[str, Any] = field(default_factory=cell_sources)  # for an error's lines
    # While it trains in this process, a function that notes which values its code has moved.
    watches: list[Callable[[], None]] = field(default_factory=list)

    def end_watch(self) -> None:
        """Notes the values as training has left them, before the user can edit one."""
        while self.watches:
            self.watches.pop()()

    @property
    def length_of(self) -> Callable[[Any], Any]:
        """`length`, or else that of a tokenised example as it will be collated."""
        return self.length or (lengths.input_length if self.collate else lengths.unpadded_length)

    def source(self, data_digest: Mapping[str, Any]) -> Source:
        return source_of(*self._code(data_digest))

    def provenance(self, data_digest: Mapping[str, Any]) -> Provenance:
        return provenance_of(self.model, found_in(*self._code(data_digest)))

    def values(self, data_digest: Mapping[str, Any], changing: Collection[str]) -> list[Any]:
        """Returns what the code reads, and so may change."""
        return values_of(*self._code(data_digest), changing)

    def _code(self, data_digest: Mapping[str, Any]) -> tuple[Any, dict[str, Any], list[Any]]:
        """Data that gives other examples at each reading has no fingerprint, so it is read here."""
        functions: dict[str, Any] = {
            "loss": self.loss,
            "collate": self.collate,
            "optimizer": self.optimizer,
        }
        functions |= {"sample": self.sample, "show": self.show, "evaluate": self.evaluate}
        functions |= {} if self.length is None else {"length": self.length}
        if data_digest["digest"] is None:
            return self.model, functions | {"data": self.data}, [self.held_out]
        return self.model, functions, [self.data, self.held_out]


def make_task(run: OpenRun[CustomRecord, UserCode]) -> tuple[CustomRecord, Task, State]:
    code, record, folder = run.inputs, run.record, run.record.config.out
    linecache.cache.update(code.sources)
    config, warnings = record.config, list[str]()
    if config.device == "auto":
        config = revise(config, {"device": frameworks.of(code.model).device_of(code.model)})
    if (config.precision, config.backend) == ("auto", "torch") and record.may_narrow_on_cpu:
        from tunebook.backends.torch.device import precision_for

        layers = partial(frameworks.of(code.model).layers, code.model)
        config = revise(config, {"precision": precision_for(config, layers)})
    shown = code.show and ShownFiles(folder, code.show, config.workers * max(config.loaders, 1))
    data = Examples(
        code.data,
        code.held_out,
        config,
        shown,
        record.evaluates_in_order,
        is_digested=bool(record.data["digest"]) and record.data["read"] < record.data["length"],
        reads_on_one_thread=record.reads_on_one_thread,
        length_of=code.length_of if record.pass_costs else None,
    )
    loss = _Loss(code, config, record, warnings)
    losses: Callable[[Any, Any], Any] = loss
    if run.checkpoint:
        state = run.checkpoint.state
    else:
        state = weights.first_state(code.model, config, record.selection)
        if record.selection.refuses_bypassed_layers:
            losses = weights.refusing_bypassed_layers(loss)
        if run.workers.is_first and not run.read_only:
            _keep_first_values(code.model, folder, state)
    if run.workers.is_first and not run.read_only:
        pretrained.keep(folder, record, code.model, code.tokenizer, code.data)
        warnings += prepared.moved(folder, record.data_version, code.data, code.held_out)
    if config.loaders and not run.read_only:
        losses = _refusing_stale_examples(losses, data)
    is_from_start, is_watched = not run.checkpoint, not run.read_only
    steps = itertools.count(1)

    def build(state: State, device: Any, dtype: Any) -> Any:
        model = _build(code.model, record, state, device)
        if is_watched:
            code.end_watch()
            code.watches.append(partial(_note_moves, code, record, code.source(record.data)))
        return model

    def log(batch: Arrays, outcome: Outcome) -> dict[str, Any]:
        if (count := next(steps)) == 1 and is_from_start and outcome.grad_norm == 0:
            warnings.append(_NO_GRADIENT)
        if count in _WATCHED_STEPS:
            for watch in code.watches:
                watch()
        line = {"shown": batch["shown"].tolist()} if shown else {}
        if shown:
            warnings.extend(set(shown.warnings(" ".join(line["shown"]))) - set(warnings))
        line |= {DIGEST: step_digest(batch)} if DIGEST in batch else {}
        return line | ({IS_ONE_LOSS: True} if loss.is_one_number else {})

    cut = record.pass_costs and partial(lengths.cut, record.pass_costs[kind_of_device(config)])
    task = Task(
        config,
        data,
        build=build,
        loss=losses,
        micro_batches=cut or None,
        optimizer=partial(_optimizer_at, code, record, sys.maxsize),
        optimizer_at=lambda step: partial(_optimizer_at, code, record, step),
        batch=partial(_batch, code, config, record),
        sample=code.sample and partial(_samples, code.sample, config),
        evaluate=code.evaluate and partial(user_evaluation, code.evaluate, config),
        keep_held_out=held_out.keeper(record, data, shown, warnings) if record.held_out else None,
        unsaved_state=partial(_unsaved_state, code, record),
        log=log,
        memory_advice=lambda _: "call tb.train again with a lower micro_batch_size",
        loaders=config.loaders,
        has_few_shapes=not (code.collate or record.pass_costs or record.adds_mask),
        warnings=warnings,
        inexact=[_MANY_THREADS] if config.loaders and not record.reads_on_one_thread else [],
        data_version=record.data_version,
        is_pure=False,
    )
    return record, task, state


def kind_of_device(config: TrainingConfig) -> str:
    """Returns "cpu", "mps" or "cuda". MLX's GPU counts as a Mac's."""
    if config.backend == "mlx":
        mx = sys.modules["mlx.core"]
        is_cpu = config.device == "cpu" or (
            config.device == "auto" and mx.default_device() == mx.cpu
        )
        return "cpu" if is_cpu else "mps"
    from tunebook.backends.torch.device import choose_device

    return choose_device(config.device).type


def _refusing_stale_examples(
    loss: Callable[[Any, Any], Any], data: Examples
) -> Callable[[Any, Any], Any]:
    """Returns a Task's loss that now and then reads an example again, to compare with a loader's.
    A loader has a copy of the dataset, and so sees no change that training makes to it."""
    config, calls = data.config, itertools.count(1)
    intervals = (config.checkpoint_every, config.evaluate_every, config.preview_every)

    def is_due(draw: Draw) -> bool:
        """It is before each save, and after each call of `evaluate` or `sample`."""
        count, step = next(calls), draw.position // config.batch_size + 1
        if count.bit_count() == 1 or count % _BETWEEN_COMPARISONS == 0:
            return True
        is_near = any(step % every <= 1 for every in intervals if every)
        return draw.purpose == Purpose.READING and (is_near or step == config.steps)

    def checked(model: Any, part: Any) -> Any:
        draw, example = part["read"][0]
        if is_due(draw) and digest(data.read(draw)) != digest(example):
            raise CallbackError(
                f"a loader read {data.name(draw)} otherwise than the training process does. Each "
                "has a copy of the dataset, so an example must not depend on what was read or "
                "trained before. Train without `loaders`"
            )
        return loss(model, part)

    return checked


def _optimizer_at(code: UserCode, record: CustomRecord, step: int, model: Any) -> Any:
    """Makes the optimizer of a step. A branch has its parent's until it leaves that."""
    then, factory = record.at(step), code.optimizer
    if any(phase.ends_optimizer and step <= phase.last_step for phase in record.phases):
        if not code.earlier_optimizer:
            raise TunebookError(
                f"{record.config.out}: has not yet left its parent, whose optimizer it needs until "
                "then; call `branch` again"
            )
        (factory,) = code.earlier_optimizer
    return make_optimizer(factory, model, then.config, then.user_config.learning_rate)[0]


def _note_moves(code: UserCode, record: CustomRecord, before: Source) -> None:
    names = remember_moves(before, code.source(record.data))
    with suppress(OSError, TunebookError):  # training has its own report of a full disk
        note_changing(record.user_config.out, names)


def _keep_first_values(model: Any, folder: Path, state: State) -> None:
    """With these, the trained model can be set back to the start."""
    if whole := {name: state.weights[name] for name in in_full(state.weights, state.alphas)}:
        with atomic.replacing(folder / checkpoints.FIRST_WEIGHTS) as file:
            write_arrays(file, whole)
    if buffers := frameworks.of(model).statistics(model):
        first = {name: as_array(each) for name, each in buffers.items()}
        first = {name: each for name, each in first.items() if each.dtype.kind != "c"}
        with atomic.replacing(folder / FIRST_BUFFERS) as file:
            write_arrays(file, first)


def _build(model: Any, record: CustomRecord, state: State, device: Any) -> Any:
    framework = frameworks.of(model)
    framework.place(model, device)
    modules = dict(model.named_modules())
    if state.kind:
        framework.attach(model, state)
    if rate := record.config.lora_dropout:
        for layer in framework.adapted(model).values():
            layer.dropout_rate = rate
    model.train()
    for name in record.frozen_norms:
        modules[name].eval()
    return model


@dataclass(eq=False)  # so that MLX can keep what it traces by it
class _Loss:
    """The user's loss function, as the loss of a Task."""

    code: UserCode
    config: TrainingConfig
    record: CustomRecord
    warnings: list[str]
    is_one_number: bool = False  # whether it has given one for a whole batch

    def __call__(self, model: Any, part: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
        config = self.config
        framework = frameworks.of(model)
        numbers, count = [draw.example for draw, _ in part["read"]], len(part["read"])
        batch = _collated(self.code, self.record, model, part)
        if part["read"][0][0].purpose == Purpose.READING:
            is_one_of_several = config.slice_size < config.batch_size or LENGTH in part
        else:
            is_one_of_several = not self.record.evaluates_in_order or LENGTH in part
        # Counted first, since a loss may take the labels out of its batch.
        tokens = token_counts(batch, count, self.record.token_count)
        with blamed("loss", numbers):
            result = framework.call(self.code.loss, model, batch, config)
            found = measured(result, count, framework, tokens if is_one_of_several else None)
            has_no_tokens = tokens is not None and not tokens.any()
            if has_no_tokens and np.isnan(as_array(found.losses)).all():  # a mean over nothing
                found = measured(result, count, framework, tokens)
        if found.is_one_loss and not self.is_one_number:
            self.is_one_number = True
            self.warnings.append(_ONE_NUMBER)
        return found.losses, found.metrics


def seed_pass(config: TrainingConfig, part: Mapping[str, Any]) -> None:
    first, _ = part["read"][0]
    frameworks.seed_generators(seed_of(config.seed, Purpose.FORWARD, first.position))


def _collated(code: UserCode, record: CustomRecord, model: Any, part: Mapping[str, Any]) -> Any:
    """It also seeds the generators for the pass."""
    draws = [draw for draw, _ in part["read"]]
    examples: Sequence[Any] = [example for _, example in part["read"]]
    seed_pass(record.config, part)
    with blamed("collate", [draw.example for draw in draws]):
        if code.collate:
            return code.collate(list(examples))
        if lengths.is_tokenised(examples[0]):
            examples = lengths.padded(examples, pad_token(model), record.adds_mask, LENGTH in part)
        # With loaders on the other cores, torch's threads would wait for each other at every copy.
        with frameworks.on_one_thread() if record.config.loaders else nullcontext():
            return stacked(examples, frameworks.of(model).stack)


def _batch(
    code: UserCode,
    config: TrainingConfig,
    record: CustomRecord,
    model: Any,
    part: Mapping[str, Any],
) -> Any:
    """Returns the batch as the loss gets it."""
    batch = _collated(code, record, model, part)
    return frameworks.of(model).call(lambda _, given: given, model, batch, config)


def _samples(sample: Callable[[Any], Any], config: TrainingConfig, learner: Learner) -> Files:
    frameworks.seed_generators(seed_of(config.seed, Purpose.SAMPLING, 0))
    with learner.evaluating() as model, blamed("sample"):
        return items.sample_files(sample(model))


def user_evaluation(
    evaluate: Callable[[Any], Any], config: TrainingConfig, learner: Learner
) -> dict[str, float]:
    frameworks.seed_generators(seed_of(config.seed, Purpose.SAMPLING, 1))
    with learner.evaluating() as model, blamed("evaluate"):
        return evaluated(evaluate(model))


def _unsaved_state(code: UserCode, record: CustomRecord) -> str:
    """A list or a dict that the code fills is taken for its history or its cache."""
    for watch in code.watches:
        watch()
    changing = record.source().of_training().changing
    if names := changing - code.source(record.data).results:
        return f"the value of `{min(names)}`"
    if record.data["digest"] is None or any(map(is_generator, code.values(record.data, ()))):
        return "the state of a random generator that the code has made itself"
    return ""


def refuse_unusable(code: UserCode) -> None:
    frameworks.name_of(code.model)
    for name in ("data", "held_out")[: 1 + (code.held_out is not None)]:
        data = getattr(code, name)
        is_named = isinstance(data, str | bytes | os.PathLike | Mapping) or hasattr(data, "iloc")
        if is_named or not all(hasattr(data, method) for method in ("__len__", "__getitem__")):
            hint = "; give its `dataset`" if hasattr(data, "dataset") else ""
            raise TunebookError(
                f"`{name}` should be a list or a dataset, whose example i is {name}[i], not a "
                f"{type(data).__name__}{hint}"
            )
        if not len(data):
            raise TunebookError(f"`{name}` has no examples")
    for name in ("loss", "collate", "sample", "show", "evaluate", "length"):
        function = None if name == "length" and code.length is False else getattr(code, name)
        if not callable(function) and (function is not None or name == "loss"):
            raise TunebookError(f"`{name}` should be a function, not a {type(function).__name__}")
    if code.tokenizer is not None and not hasattr(code.tokenizer, "save_pretrained"):
        raise TunebookError(
            "`tokenizer` should be a tokenizer or an image processor of transformers, not a "
            f"{type(code.tokenizer).__name__}"
        )
    if isinstance(code.data, prepared.Prepared):
        code.data.refuse_misfit(code.model, code.held_out)


def completed_by_data(code: UserCode, has_previews: bool) -> UserCode:
    """Returns the call with what a dataset of ours knows, wherever the user has not said."""
    if not isinstance(data := code.data, prepared.Prepared):
        return code
    is_alike = isinstance(code.held_out, prepared.Prepared)
    sampled = code.held_out if is_alike else data
    return replace(
        code,
        show=code.show or (prepared.show if is_alike or code.held_out is None else None),
        sample=code.sample or (sampled.sample() if has_previews else None),
        tokenizer=data.tokenizer if code.tokenizer is None else code.tokenizer,
    )
