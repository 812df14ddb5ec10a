"""What the loop asks of data, a learner and a run folder, and a learner of a model family."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from numpy.typing import NDArray

from tunebook.core.config import Settings
from tunebook.core.streams import Draw, Floats

# Named arrays. In a batch, each has one row an example.
Arrays = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class State:
    """All that training has changed. Keys are `<layer>.lora_A.weight` and `.lora_B.weight`."""

    weights: Arrays
    optimizer: Arrays  # AdamW's moments, as `<weight>.exp_avg` and `<weight>.exp_avg_sq`


@dataclass(frozen=True)
class Outcome:
    """What one optimizer step measured."""

    losses: Floats  # one for each example
    grad_norm: float  # before clipping


class Data(Protocol):
    def plan(self, step: int) -> list[Draw]:
        """The examples of a step and all their randomness."""

    def probes(self) -> Mapping[str, list[Draw]]:
        """The draws that never change, by the name of the curve that they make."""

    def load(self, draws: Sequence[Draw]) -> Arrays: ...

    def name(self, draw: Draw) -> str:
        """The file behind a draw, for a message."""


class Family(Protocol):
    """One kind of model. Modules and tensors are those of the learner's framework."""

    def defaults(self) -> Mapping[str, Any]:
        """Config values that suit this model."""

    def build(self, settings: Settings) -> Any:
        """The pretrained module that gets the adapter."""

    def noise_levels(self, levels: Sequence[float]) -> Arrays:
        """`timestep`, `signal` and `sigma` for each uniform level in [0, 1)."""

    def loss(self, model: Any, batch: Mapping[str, Any]) -> Any:
        """One loss for each example, (n,)."""

    def sample(self, model: Any, seeds: Sequence[int], settings: Settings) -> Any:
        """A picture for each seed, (n, 3, height, width) in [-1, 1]."""


class Learner(Protocol):
    def step(self, batch: Arrays, rate: float) -> Outcome:
        """One optimizer step on the mean loss of the whole batch."""

    def evaluate(self, batch: Arrays) -> Floats:
        """Each example's loss. Changes nothing."""

    def sample(self, seeds: Sequence[int]) -> Floats:
        """A picture for each seed. Changes nothing."""

    def state(self) -> State: ...

    def restore(self, state: State, step: int) -> None: ...


class Journal(Protocol):
    """The writing side of a run folder."""

    def log_step(
        self, step: int, batch: Arrays, outcome: Outcome, rate: float, seconds: float
    ) -> None: ...

    def log_losses(self, step: int, losses: Mapping[str, float]) -> None: ...

    def has_samples(self, step: int) -> bool: ...

    def save_samples(self, step: int, samples: Floats) -> None: ...

    def save_checkpoint(self, step: int, state: State) -> None: ...
