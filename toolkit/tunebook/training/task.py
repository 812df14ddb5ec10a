"""`Task`, which says what the loop trains, the values that pass through the loop, and the
interfaces of its data, its learner and its writer."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from tunebook.errors import TunebookError
from tunebook.training.config import TrainingConfig
from tunebook.training.streams import Draw, Floats, fixed_draws, training_draws

Arrays = dict[str, NDArray[Any]]  # in a batch, each has one row an example
Pixels = NDArray[np.uint8]
Shapes = Mapping[str, tuple[int, ...]]
Files = Mapping[str, bytes]  # by the end of their names, such as "_1.png"
# Shows the progress of slow work under a label, and may end it.
Track = Callable[[Sequence[Any], str], Iterable[Any]]
AHEAD = "tunebook-next-batch"  # the name of the thread that calls `Data.load` during a step
# Among a slice's metrics, these names hold how much each example counts in the mean of the metric
# that follows, or of the loss. Without one, every example counts alike.
WEIGHT_OF = "weight of "
LOSS_WEIGHT = WEIGHT_OF + "loss"


def untracked(items: Sequence[Any], label: str) -> Iterable[Any]:
    return items


class Data(Protocol):
    def plan(self, step: int) -> list[Draw]:
        """Returns the examples of a step and all their randomness."""

    def evaluation_batches(self) -> Mapping[str, list[list[Draw]]]:
        """Returns batches that never change, for "fixed_loss" and for any "held_out_loss"."""

    def load(self, draws: Sequence[Draw], rows: Sequence[int] | None = None) -> Arrays:
        """Returns the batch, or only these rows of it. It has each row's `example`, and the
        `weight` of its loss. Numbers reach the loss as tensors, and objects as they are."""

    def name(self, draw: Draw) -> str:
        """Returns what a message calls the example."""


# Yields each of these batches in turn, with its draws. It may load several ahead.
Read = Callable[[Iterable[list[Draw]]], Iterator[tuple[list[Draw], Arrays]]]


@dataclass(frozen=True)
class ArrayData:
    """The simplest Data: arrays in memory, which have a row for each example."""

    config: TrainingConfig
    arrays: Arrays

    def __len__(self) -> int:
        return len(next(iter(self.arrays.values())))

    def plan(self, step: int) -> list[Draw]:
        return training_draws(self.config.seed, step, self.config.batch_size, [range(len(self))])

    def evaluation_batches(self) -> Mapping[str, list[list[Draw]]]:
        draws, size = fixed_draws(len(self), len(self)), self.config.batch_size
        return {"fixed_loss": [draws[start : start + size] for start in range(0, len(draws), size)]}

    def load(self, draws: Sequence[Draw], rows: Sequence[int] | None = None) -> Arrays:
        chosen = draws if rows is None else [draws[row] for row in rows]
        examples = np.array([draw.example for draw in chosen], int)
        batch = {name: values[examples] for name, values in self.arrays.items()}
        return batch | {"example": examples, "weight": np.ones(len(examples), np.float32)}

    def name(self, draw: Draw) -> str:
        return f"example {draw.example}"


@dataclass(frozen=True)
class MicroBatch:
    """The examples of a batch that go through the model in one pass."""

    rows: Sequence[int]  # their places in the batch, in the order of the losses that they get
    # What `Task.loss` gets, in any shape: trimmed of padding, say, or packed into one row. The
    # learner adds each row's `weight`.
    arrays: Arrays


@dataclass(frozen=True)
class Task:
    """What the loop trains. Models and tensors are those of `config.backend`."""

    config: TrainingConfig  # with no default left to fill
    data: Data
    # (state, device, dtype) -> the model, with any LoRA layers. What is trainable in it is trained.
    build: Callable[["State", Any, Any], Any]
    # (model, a slice of a batch) -> losses as (n,) or (n, parts), and named metrics, each (n,)
    loss: Callable[[Any, Mapping[str, Any]], tuple[Any, Mapping[str, Any]]]
    # (a worker's share of a batch, the most examples that the config allows in a pass) -> passes
    # that have each row once, for a step, an evaluation or a probe. For an exact resume, they must
    # follow from those arguments alone. None cuts the batch into equal slices, in order.
    micro_batches: Callable[[Arrays, int], Iterable[MicroBatch]] | None = None
    # (model) -> any optimizer. None is the one that the config names.
    optimizer: Callable[[Any], Any] | None = None
    # (config, a weight's name) -> its rate in the named optimizer, if that is not the config's
    learning_rate_of: Callable[[Any, str], float | None] = lambda config, name: None
    # (step) -> that function for the steps that a branch shares with its parent, if it is another
    optimizer_at: Callable[[int], Callable[[Any], Any]] | None = None
    # (model, a slice of a batch) -> what `run.at` gives as the batch
    batch: Callable[[Any, Mapping[str, Any]], Any] = lambda model, part: part
    sample: Callable[["Learner"], Files] | None = None
    # Returns further numbers for each evaluation, such as F1.
    evaluate: Callable[["Learner"], Mapping[str, float]] | None = None
    # Keeps what a view needs to show held-out examples. With it, each checkpoint is evaluated.
    keep_held_out: Callable[["HeldOut"], None] | None = None
    # Returns what training has changed that no checkpoint holds, so that a sweep must not pause it.
    unsaved_state: Callable[[], str] = lambda: ""
    # Does the slow work that comes before the model loads, and returns any warnings.
    prepare: Callable[[Track], list[str]] = lambda track: []
    # Returns what the log needs, besides `example`, to show a step's batch again.
    log: Callable[[Arrays, "Outcome"], dict[str, Any]] = lambda batch, outcome: {}
    # (whether the model was still loading) -> what to try after running out of memory
    memory_advice: Callable[[bool], str] = lambda loading: "try a lower micro_batch_size"
    # Yields changes to the model that take ever less memory, and alter no bit. After each, a step
    # that ran out of memory is taken again.
    savings: Callable[[], Iterator[Callable[[Any], None]]] = lambda: iter(())
    # Layers of the adapter that the model does not hold. Each checkpoint has them as they are.
    fixed_layers: "State | None" = None
    loaders: int = 0  # the processes that load batches ahead
    has_few_shapes: bool = False  # of its passes, so that each can be compiled by itself
    warnings: list[str] = field(default_factory=list)  # a job may add to these as it trains
    # Why the run does not repeat to the bit. The learner adds to these.
    inexact: list[str] = field(default_factory=list)
    environment: Mapping[str, str] = field(default_factory=dict)  # see `Learner.environment`
    data_version: int = 0  # losses compare only between steps that have the same one
    evaluation_scale: int = 1  # how many times a step's examples fit when no gradient is needed
    memory_limit: int | None = None  # in bytes, where it is less than the device has
    # Whether `loss` and `data` only compute. Then MLX may compile the loss, the next batch is built
    # during a step, and frozen weights need no watching.
    is_pure: bool = True

    def __post_init__(self) -> None:
        if self.micro_batches and self.config.shard and self.config.workers > 1:
            raise TunebookError(
                "shard needs every worker to make the same number of passes, and this job cuts "
                "its batches by their content. Train without shard"
            )


@dataclass(frozen=True)
class State:
    """All that training has changed."""

    weights: Arrays  # those that are trained; LoRA's are `<layer>.lora_A.weight` and so on
    optimizer: Arrays = field(default_factory=dict)  # named as only the back end understands
    alphas: dict[str, float] = field(default_factory=dict)  # of each of the adapter's layers
    buffers: Arrays = field(default_factory=dict)  # such as BatchNorm's statistics
    # With `ema_decay`, `weights` is a moving average, and these are what the optimizer moves.
    unaveraged: Arrays = field(default_factory=dict)
    attributes: Arrays = field(default_factory=dict)  # beside those buffers, as JSON for each layer
    # The adapter's kind, as a key of `kinds.TITLES`, or None where the model's own weights train.
    kind: str | None = None

    def __post_init__(self) -> None:
        if self.alphas and self.kind is None:
            raise ValueError("a State with an adapter's layers must name the adapter's kind")


@dataclass(frozen=True)
class Outcome:
    """What a step or an evaluation measured. The arrays have a row for each example."""

    losses: Floats
    metrics: Arrays = field(default_factory=dict)
    grad_norm: float = 0  # before clipping
    learning_rate: float = 0  # of the first parameter group
    # The same number for the rows that went through the model together. None is one pass.
    passes: NDArray[Any] | None = None

    @classmethod
    def of(cls, losses: Floats, metrics: Arrays) -> "Outcome":
        """Returns a slice's outcome. A mean over no tokens is not a number, and counts as 0."""
        if LOSS_WEIGHT in metrics:
            losses = np.where((metrics[LOSS_WEIGHT] == 0) & np.isnan(losses), 0, losses)
        return cls(losses, metrics)

    @property
    def has_weight(self) -> bool:
        """Whether any example counts. If none does, there is no mean to measure."""
        return LOSS_WEIGHT not in self.metrics or bool(self.metrics[LOSS_WEIGHT].any())

    def mean_loss(self) -> NDArray[np.float64]:
        """Returns the mean over the examples, with an entry for each part of a loss in parts.
        Without any weight it is 0, as that step's gradient is."""
        return np.asarray(_mean(self.losses, self.metrics.get(LOSS_WEIGHT), otherwise=0))


# An outcome, or while the device is still computing it, a function that waits for it.
Pending = Outcome | Callable[[], Outcome]


def awaited(pending: Pending) -> Outcome:
    return pending if isinstance(pending, Outcome) else pending()


@dataclass(frozen=True)
class Deferred:
    """Stands for an array in a `State`, and is fetched only while it is used."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    fetch: Callable[[], NDArray[Any]]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self.fetch(), dtype, copy=copy)


@dataclass(frozen=True, eq=False)
class HeldOut:
    """What an evaluation measured of the held-out set. Each array has a row for each draw."""

    examples: NDArray[Any]
    passes: NDArray[Any]  # the same number for the rows that went through the model together
    measured: Arrays  # "loss" and each metric, with their weights


@dataclass(frozen=True)
class Evaluation:
    numbers: dict[str, Any]  # for the log
    names: frozenset[str]  # of its curves, even those that have a gap here
    held_out: HeldOut | None


class Stepper(Protocol):
    """The part of a Learner that the loop uses."""

    def begin_step(self, batch: Arrays, rate: float) -> Pending:
        """Takes one optimizer step on the mean of the batch's losses, each times its `weight`. It
        need not wait for the device."""

    def evaluate(self, batch: Arrays) -> Outcome:
        """Measures each example's loss, in its parts if it has any, and changes nothing."""

    def state(self, deferred: bool = False) -> State:
        """Returns a copy. A `deferred` one takes no memory, but is good only until the next
        step."""


class Probe(Protocol):
    """One batch on a learner's model. It takes no step."""

    model: Any
    mean_loss: float  # as the log has it, once `gradient` has been called

    def batch(self) -> Any: ...

    def copy_model(self) -> None:
        """Goes on with a copy, so that the original may change."""

    def forward(self) -> Any:
        """Returns the losses as a tensor."""

    def gradient(self) -> tuple[Floats, dict[str, float]]:
        """Returns the losses, and the norm of the step's gradient for each weight."""

    def example_norms(self) -> Floats: ...

    def first_fault(self, is_backward: bool) -> tuple[str | None, str, list[int]]:
        """Returns the layer, the stage and the rows at which a number first is not finite."""


class Learner(Stepper, Protocol):
    """A back end's model and optimizer, made from a Task and the State after some step."""

    def step(self, batch: Arrays, rate: float) -> Outcome:
        """Takes a step, and waits for its outcome."""

    def evaluating(self) -> AbstractContextManager[Any]:
        """Yields the model in evaluation mode. Its modes, its buffers and the attributes beside
        them are put back afterwards."""

    def apply(self, function: Callable[[Any, Mapping[str, Any]], Any], batch: Any) -> Any:
        """Returns function(model, batch), computed a slice at a time, and changes nothing. On
        torch it takes and gives tensors on the device, and on MLX NumPy's arrays."""

    def assign(self, weights: Arrays) -> None:
        """Takes other values for the same weights, without loading the model again."""

    def reconfigure(self, task: Task, optimizer: Arrays, step: int) -> None:
        """Takes another task's settings and optimizer, with this state after this step."""

    def probe(self, batch: Arrays) -> Probe: ...

    def environment(self) -> dict[str, str]:
        """Returns what the last bits of a step depend on, besides the run itself."""


class Writer(Protocol):
    """The writing side of a run folder."""

    def log_step(self, step: int, batch: Arrays, outcome: Outcome, seconds: float) -> None: ...

    def log_evaluation(self, step: int, evaluation: Evaluation) -> None: ...

    def has_samples(self, step: int) -> bool: ...

    def save_samples(self, step: int, files: Files) -> None: ...

    def save_checkpoint(self, step: int, state: State) -> None: ...


class CallbackError(TunebookError):
    """A user's own function has failed. The loop adds the step to the message."""


class DivergedError(TunebookError):
    """A number of a step is not finite."""


def mean_metrics(outcome: Outcome, prefix: str = "") -> dict[str, float]:
    """Returns each metric's mean. One that is not finite leaves a gap in its curve."""
    means = {
        name: float(_mean(each, outcome.metrics.get(WEIGHT_OF + name), otherwise=math.nan))
        for name, each in outcome.metrics.items()
        if not name.startswith(WEIGHT_OF)
    }
    return {prefix + name: mean for name, mean in means.items() if math.isfinite(mean)}


def _mean(values: NDArray[Any], weights: NDArray[Any] | None, otherwise: float) -> Any:
    if weights is None:
        return values.mean(axis=0, dtype=np.float64)
    if not (counts := weights > 0).any():
        return np.float64(otherwise)
    return np.average(values[counts].astype(np.float64), weights=weights[counts])


def joined(outcomes: Sequence[Outcome]) -> Outcome:
    """Returns the losses and metrics of several slices as those of one batch. A metric has the
    rows of the slices that gave it, and a row that was given no weight has a weight of 1."""
    metrics = {}
    for name in dict.fromkeys(name for each in outcomes for name in each.metrics):
        measure = name.removeprefix(WEIGHT_OF)
        given = [each for each in outcomes if measure in ("loss", *each.metrics)]
        rows = [each.metrics.get(name, np.ones(len(each.losses), np.float32)) for each in given]
        metrics[name] = np.concatenate(rows)
    passes, first = [], 0
    for each in outcomes:
        numbers = np.zeros(len(each.losses), int) if each.passes is None else each.passes
        passes.append(first + numbers)
        first += len(numbers) + 1
    losses = np.concatenate([each.losses for each in outcomes])
    return Outcome(losses, metrics, passes=np.concatenate(passes))


def in_batch_order(outcome: Outcome, rows: Sequence[int]) -> Outcome:
    """Sorts an outcome that was measured on these rows of a batch, in this order. A metric that
    only some slices gave stays as it is, since only its mean is used."""
    order = np.argsort(rows)
    metrics = {k: v[order] if len(v) == len(order) else v for k, v in outcome.metrics.items()}
    passes = None if outcome.passes is None else outcome.passes[order]
    return replace(outcome, losses=outcome.losses[order], metrics=metrics, passes=passes)
