"""The only code that knows how a framework trains. Importing this loads none."""

import importlib.util
import platform
from collections.abc import Callable, Collection, Iterator

from tunebook.core.errors import TunebookError, require
from tunebook.core.protocols import Arrays, Learner, Network, State
from tunebook.core.settings import Settings


def default(choices: Collection[str]) -> str:
    """MLX on Apple silicon, if it is installed and the model has it."""
    is_apple = (platform.system(), platform.machine()) == ("Darwin", "arm64")
    return "mlx" if is_apple and "mlx" in choices and importlib.util.find_spec("mlx") else "torch"


def choose(name: str) -> tuple[Callable[[Network, Settings, State, int], Learner], list[str]]:
    """A back end's learner, and what its user should know."""
    if name == "torch":
        from tunebook.backends.torch.learner import TorchLearner

        return TorchLearner, []
    require("mlx", 'backend "mlx"', "mlx")
    try:
        from tunebook.backends.mlx.learner import MlxLearner, advice
    except ImportError as error:  # on Linux, plain `mlx` comes without its library
        raise TunebookError(f'MLX cannot start ({error}); install the "mlx" extra') from error
    return MlxLearner, advice()


def slices(batch: Arrays, size: int) -> Iterator[Arrays]:
    """The batch's numbers, `size` examples at a time. Sorted, or MLX would compile each order."""
    numbers = {name: batch[name] for name in sorted(batch) if batch[name].dtype.kind != "U"}
    for start in range(0, len(next(iter(numbers.values()))), size):
        yield {name: array[start : start + size] for name, array in numbers.items()}
