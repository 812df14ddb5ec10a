"""What the loop asks of data, a learner and a run folder, and what they ask of a model family."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from numpy.typing import NDArray

from tunebook.core.noise import Pixels
from tunebook.core.settings import Settings, Size
from tunebook.core.streams import Draw, Floats
from tunebook.core.window import Window

# Named arrays. In a batch, each has one row an example.
Arrays = dict[str, NDArray[Any]]
Medium = Literal["pictures", "video", "midi"]  # a video model takes pictures too
Shapes = Mapping[str, tuple[int, ...]]
Predict = Callable[[Arrays], Floats]
# Shows the progress of slow work under a label, and may end it.
Track = Callable[[Sequence[Any], str], Iterable[Any]]


@dataclass(frozen=True)
class State:
    """All that training has changed. Keys are `<layer>.lora_A.weight` and `.lora_B.weight`, or
    where there are no `alphas`, those of a whole model."""

    weights: Arrays
    optimizer: Arrays  # AdamW's moments, as `<weight>.exp_avg` and `<weight>.exp_avg_sq`
    alphas: dict[str, float]  # by layer


@dataclass(frozen=True)
class Outcome:
    """What one optimizer step measured."""

    losses: Floats  # one for each example
    grad_norm: float  # before clipping


@dataclass(frozen=True)
class Request:
    """One picture or clip to draw."""

    seed: int
    size: Size
    steps: int
    guidance: float | None = None
    window: Window | None = None
    text: Arrays = field(default_factory=dict)  # the encoded prompt
    blank: Arrays = field(default_factory=dict)  # and the encoding of no prompt


@dataclass(frozen=True)
class Samples:
    pixels: Pixels  # (n, height, width, 3), or (n, frames, height, width, 3)
    labels: list[tuple[int, str]]  # each one's seed and prompt
    fps: float | None = None
    midi: Sequence[bytes] = ()  # the files that the pixels are piano rolls of

    @property
    def stills(self) -> Pixels:
        """(n, height, width, 3): of clips, their middle frames."""
        return self.pixels[:, self.pixels.shape[1] // 2] if self.fps else self.pixels


@dataclass(frozen=True)
class Encoder:
    """`encode` loads the weights, yields a result for each input, and frees them."""

    identity: str  # of its weights and precision; part of a cache key
    encode: Callable[[Iterable[Any]], Iterator[Arrays]]


@dataclass(frozen=True)
class Encoders:
    text: Encoder  # a caption -> what the denoiser is conditioned on
    picture: Encoder  # a picture's or a clip's bytes -> `mean` and `log_variance` of its latent
    lost_words: Callable[[Iterable[str]], dict[str, str]]  # the ends that the text encoder cuts off


class Data(Protocol):
    def plan(self, step: int) -> list[Draw]:
        """The examples of a step and all their randomness."""

    def probes(self) -> Mapping[str, list[list[Draw]]]:
        """Batches that never change, by the name of the curve that they make."""

    def load(self, draws: Sequence[Draw], rows: Sequence[int] | None = None) -> Arrays:
        """The batch, or only these rows of it."""

    def name(self, draw: Draw) -> str:
        """The file behind a draw, for a message."""


class Objective(Protocol):
    """How an input is noised, and what the model should answer."""

    def noise_levels(self, levels: Sequence[float], shape: tuple[int, ...]) -> Arrays:
        """`timestep`, `signal` and `sigma` for each uniform level in [0, 1)."""

    def target(self, clean: Floats, noise: Floats, levels: Arrays) -> Floats: ...


@dataclass(frozen=True)
class Network:
    """The trained part of a model on one back end, in that framework's modules and tensors."""

    build: Callable[[Settings, Any, Any], Any]  # (settings, device, dtype) -> the frozen model
    predict: Callable[[Any, Mapping[str, Any]], Any]  # (model, batch) -> float32, as `noised`
    loss: Callable[[Any, Mapping[str, Any]], Any]  # (prediction, batch) -> (n,) or (n, parts)


class Family(Protocol):
    """One kind of model. Nothing but `build`, `encode` and `sample` reads its weights."""

    @property
    def name(self) -> str: ...

    @property
    def defaults(self) -> Mapping[str, Any]:
        """Config values that suit this model."""

    @property
    def multiple(self) -> int:
        """What a picture's sides must divide by."""

    @property
    def frame_step(self) -> int:
        """A clip has one frame more than a multiple of this. 0 for a model of pictures."""

    @property
    def objective(self) -> Objective: ...

    @property
    def networks(self) -> Mapping[str, Callable[[], Network]]:
        """By back end."""

    def skeleton(self) -> Any:
        """The denoiser as a torch module with shapes and no weights."""

    def encoders(self, settings: Settings) -> Encoders | None:
        """None for a model that works on pixels and reads no text."""

    def sample(
        self, predict: Predict, requests: Iterable[Request], settings: Settings
    ) -> Iterator[Floats]:
        """For each request, (3, height, width) or (3, frames, height, width) in [-1, 1]."""


class Stepper(Protocol):
    """The part of a Learner that the loop uses."""

    def step(self, batch: Arrays, rate: float) -> Outcome:
        """One optimizer step on the losses of the whole batch, each times its `weight`."""

    def evaluate(self, batch: Arrays) -> Floats:
        """Each example's loss, in its parts if it has any. Changes nothing."""

    def state(self) -> State: ...


class Learner(Stepper, Protocol):
    """It is made from a Network, Settings, and the State after some step."""

    def predict(self, batch: Arrays) -> Floats:
        """The model's output. Changes nothing."""

    def assign(self, weights: Arrays) -> None:
        """Take other values for the same weights, without loading the model again."""

    def environment(self) -> dict[str, str]:
        """What the last bits of a step depend on, besides the run itself."""


class Journal(Protocol):
    """The writing side of a run folder."""

    def log_step(
        self, step: int, batch: Arrays, outcome: Outcome, rate: float, seconds: float
    ) -> None: ...

    def log_losses(self, step: int, losses: Mapping[str, float | list[float]]) -> None: ...

    def has_samples(self, step: int) -> bool: ...

    def save_samples(self, step: int, samples: Samples) -> None: ...

    def save_checkpoint(self, step: int, state: State) -> None: ...
