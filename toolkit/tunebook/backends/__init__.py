"""Training on torch and on MLX. Each has a learner, which takes the loop's steps, and a
`frameworks.Framework`, which handles a user's own model. This module chooses between the two and
has the arithmetic that they share. Importing it loads neither."""

import importlib
import importlib.util
import logging
import math
import platform
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from tunebook.errors import TunebookError, require
from tunebook.training.config import TrainingConfig
from tunebook.training.task import (
    LOSS_WEIGHT,
    Arrays,
    Learner,
    MicroBatch,
    Outcome,
    State,
    Task,
    in_batch_order,
    joined,
)

ON_BOTH = ("adamw", "muon")  # the optimizers whose state goes from one back end to the other
# The names of AdamW's moments after a weight's own, on both back ends. Muon has only the first.
MOMENTS = (".exp_avg", ".exp_avg_sq")
COUNT = ".step"  # and of its count of updates, where that is not the run's step


def muon_scale(shape: Sequence[int]) -> float:
    """Returns the factor that gives an orthogonal matrix entries of about 0.2, as an update of
    AdamW has. One learning rate then suits weights of every shape."""
    return 0.2 * math.sqrt(max(shape))


def default(choices: Collection[str]) -> str:
    """Returns "mlx" on Apple silicon, if it is installed and the model has it."""
    is_apple = (platform.system(), platform.machine()) == ("Darwin", "arm64")
    return "mlx" if is_apple and "mlx" in choices and importlib.util.find_spec("mlx") else "torch"


def load(name: str) -> Callable[[Task, State, int], Learner]:
    """Imports a back end, and returns the class of its learner."""
    if name == "torch":
        from tunebook.backends.torch.learner import TorchLearner

        return TorchLearner
    require("mlx", 'backend "mlx"', "mlx")
    try:
        from tunebook.backends.mlx.learner import MlxLearner
    except ImportError as error:  # on Linux, plain `mlx` comes without its library
        raise TunebookError(f'MLX cannot start ({error}); install the "mlx" extra') from error
    return MlxLearner


def import_bitsandbytes() -> None:
    """Call this before diffusers is imported, which imports bitsandbytes if it is installed. On a
    CPU with AVX512-BF16, that asks the hub for a kernel that Tunebook does not use."""
    if "bitsandbytes" in sys.modules or not importlib.util.find_spec("bitsandbytes"):
        return
    complaints = logging.getLogger("bitsandbytes.backends.cpu.ops")
    kernels, was_disabled = sys.modules.get("kernels"), complaints.disabled
    sys.modules["kernels"] = None  # type: ignore[assignment]  # makes its import fail
    complaints.disabled = True
    try:
        with suppress(Exception):  # a broken install is for `quantize` to report
            importlib.import_module("bitsandbytes")
    finally:
        complaints.disabled = was_disabled
        del sys.modules["kernels"]
        if kernels:
            sys.modules["kernels"] = kernels


def make_learner(task: Task, state: State, step: int) -> Learner:
    return load(task.config.backend)(task, state, step)


def row_weights(part: Mapping[str, Any], metrics: Mapping[str, Any]) -> Any:
    """Returns how much each example of a slice counts in the step's loss."""
    return part["weight"] * metrics[LOSS_WEIGHT] if LOSS_WEIGHT in metrics else part["weight"]


def mean_weight(batch: Arrays, metrics: Arrays, batch_size: int) -> float:
    """Returns what a gradient that is a mean over examples is divided by, to be the weighted mean.
    That is known only once every slice has been computed."""
    if LOSS_WEIGHT not in metrics:
        return 1
    return float(row_weights(batch, metrics).sum(dtype="float64")) / batch_size


def averaging_over(count: int, batch: Arrays, config: TrainingConfig) -> Arrays:
    """Returns a batch, or a worker's share of it, for a step that has `count` examples in all.

    A learner divides the sum of the losses by `batch_size`, even where prior preservation adds as
    many class pictures. A step of another size makes up for that in its weights, which leaves the
    bits of a usual step alone, and gives MLX no other constant to compile."""
    if count == config.examples_per_step:
        return batch
    return batch | {"weight": batch["weight"] * (config.examples_per_step / count)}


class MicroBatches:
    """A batch as the passes that compute it. Iterating gives each pass's input, with its numbers
    as tensors. Text is left out, since it is only for the log."""

    def __init__(
        self,
        batch: Arrays,
        size: int,
        to_tensor: Callable[[Any], Any],
        cut: Callable[[Arrays, int], Iterable[MicroBatch]] | None = None,
    ) -> None:
        """`cut` is a task's `micro_batches`. Without one, they are slices of `size` examples."""
        self.batch, self._to_tensor = batch, to_tensor
        self._parts = _checked(batch, cut(batch, size)) if cut else _equal_slices(batch, size)
        self._is_in_order = cut is None

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for part in self._parts:
            yield {
                name: array if array.dtype == object else self._to_tensor(array)
                for name, array in sorted(part.arrays.items())  # or MLX would compile each order
                if array.dtype.kind != "U"
            }

    @property
    def rows(self) -> list[int]:
        """Returns the batch's rows in the order in which the passes compute them."""
        return [int(row) for part in self._parts for row in part.rows]

    def joined(self, outcomes: Sequence[Outcome]) -> Outcome:
        """Returns the outcomes of the passes as one, in the order of the batch."""
        whole = outcomes[0] if len(outcomes) == 1 else joined(outcomes)
        return whole if self._is_in_order else in_batch_order(whole, self.rows)


def _equal_slices(batch: Arrays, size: int) -> list[MicroBatch]:
    numbers = {name: array for name, array in batch.items() if array.dtype.kind != "U"}
    rows = range(len(numbers[min(numbers)]))
    return [
        MicroBatch(rows[at : at + size], {k: v[at : at + size] for k, v in numbers.items()})
        for at in rows[::size]
    ]


def _checked(batch: Arrays, parts: Iterable[MicroBatch]) -> list[MicroBatch]:
    """Returns a job's micro-batches with their weights. Raises unless they have each row once."""
    parts = [part for part in parts if len(part.rows)]
    rows, weights = sorted(row for part in parts for row in part.rows), batch["weight"]
    if rows != list(range(len(weights))):
        raise TunebookError(
            f"the job's micro_batches must have each of the batch's {len(weights)} rows once"
        )
    return [MicroBatch(p.rows, p.arrays | {"weight": weights[list(p.rows)]}) for p in parts]
