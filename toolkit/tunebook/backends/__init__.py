"""Training on torch and on MLX. Each has a learner, which takes the loop's steps, and a
`frameworks.Framework`, which handles a user's own model. This module chooses between the two and
has the arithmetic that they share. Importing it loads neither."""

import importlib.util
import math
import platform
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

from tunebook.errors import TunebookError, require
from tunebook.training.task import LOSS_WEIGHT, Arrays, Learner, State, Task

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


def slices(batch: Arrays, size: int, tensor: Callable[[Any], Any]) -> Iterator[dict[str, Any]]:
    """Yields the batch `size` examples at a time, with its numbers as tensors. Text is only for
    the log. The names are sorted, or MLX would compile each order."""
    names = [name for name in sorted(batch) if batch[name].dtype.kind != "U"]
    for start in range(0, len(batch[names[0]]), size):
        rows = {name: batch[name][start : start + size] for name in names}
        yield {name: each if each.dtype == object else tensor(each) for name, each in rows.items()}
