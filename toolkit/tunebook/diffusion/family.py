"""The interface of a family of diffusion models: it takes a `Pretrained`, and gives a `Family`."""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count, takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeVar

from tunebook import hub
from tunebook.data.data_file import Size, Window
from tunebook.data.record import Rules
from tunebook.diffusion.config import DiffusionConfig
from tunebook.runs import cache
from tunebook.runs.cache import Encoder
from tunebook.training.streams import Floats
from tunebook.training.task import Arrays, State

if TYPE_CHECKING:
    import torch

INDEX = "model_index.json"
ControlUse = Literal["never", "optional", "always"]
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Registration:
    """A family, and what is known of its models before any framework loads."""

    load: Callable[["Pretrained"], "Family"]
    # Those of the pipeline that have weights. None is its text encoders, its VAE and its denoiser.
    parts: tuple[str, ...] | None = None
    is_video: bool = False
    overflows_float16: bool = False  # whether its activations pass that limit of 65,504
    code: str | None = None  # a digest, for a family from outside the package


@dataclass(frozen=True)
class Pretrained:
    """A model whose files are on this machine."""

    folder: Path
    revision: str | None  # the commit, for a model from the hub
    fingerprint: str
    registration: Registration = field(repr=False)
    variants: dict[str, str]  # of each part's weights: "", "bf16" or "fp16"
    published: str = ""  # see `Adapter.pipeline`
    remarks: tuple[str, ...] = ()  # how a single file was understood
    rules: Rules = field(default_factory=Rules)  # by which its run reads it
    # The cache's folders for a single file, each with the function that fills it.
    cached_folders: Mapping[Path, Callable[[Path], None]] = field(default_factory=dict, repr=False)

    @property
    def index(self) -> dict[str, Any]:
        return hub.read_config(self.folder / INDEX)

    @property
    def is_video(self) -> bool:
        return self.registration.is_video

    def weights(self, part: str) -> list[Path]:
        return hub.weight_files(self.folder / part, self.variants.get(part, ""))

    def read(self, load: Callable[..., _Result], *arguments: Any) -> _Result:
        """Calls a function that reads the model's files. If the cache was cleared of them, before
        or meanwhile, they are made again."""
        cache.fill_folders(self.cached_folders)
        try:
            return load(*arguments)
        except Exception:  # each library has its own for a missing file
            if all(map(Path.exists, self.cached_folders)):
                raise
        cache.fill_folders(self.cached_folders)
        return load(*arguments)


@dataclass(frozen=True)
class SampleRequest:
    """One picture or clip to draw."""

    seed: int
    size: Size
    steps: int
    guidance: float | None = None
    window: Window | None = None
    text: Arrays = field(default_factory=dict)  # the encoded prompt, with any control
    blank: Arrays = field(default_factory=dict)  # the encoded negative prompt, by default empty


@dataclass(frozen=True)
class Predict:
    """A denoiser for sampling. It takes a batch of torch's tensors on `device`, with any
    `noise.host_values`, and gives one there."""

    call: Callable[[Mapping[str, Any]], "torch.Tensor"]
    device: "torch.device"
    at_once: int  # the most samples that should be drawn together

    def __call__(self, batch: Mapping[str, Any]) -> "torch.Tensor":
        return self.call(batch)


@dataclass(frozen=True)
class Encoders:
    text: Encoder  # a caption -> what the denoiser is conditioned on
    picture: Encoder  # a picture's or a clip's bytes -> `mean` and `log_variance` of its latent
    lost_words: Callable[[Iterable[str]], dict[str, str]]  # the ends that the text encoder cuts off
    # (a control's bytes, the frames of its clip) -> `control`, and whatever else the model is told
    control: Encoder | None = None
    text_sees_control: bool = False  # then `text` takes a caption and each control's bytes
    tokenize: Callable[[str], Arrays] = lambda text: {}  # for encoders that are in the model


class Objective(Protocol):
    """How an input is noised, and what the model should answer."""

    def noise_levels(self, levels: Sequence[float], shape: tuple[int, ...]) -> Arrays:
        """Returns `timestep`, `signal` and `sigma` for each uniform level in [0, 1)."""

    def target(self, clean: Floats, noise: Floats, levels: Arrays) -> Floats: ...

    def min_snr_weights(self, levels: Arrays, gamma: float) -> Floats | None:
        """Returns each loss's weight, or None where the objective has no such weighting."""


@dataclass(frozen=True)
class Denoiser:
    """The trained part of a model on one back end, in that framework's modules and tensors."""

    # (config, adapter, device, dtype) -> the model, with its LoRA layers
    build: Callable[[DiffusionConfig, State, Any, Any], Any]
    predict: Callable[[Any, Mapping[str, Any]], Any]  # (model, batch) -> float32, as `noised`


class Family(Protocol):
    """One kind of model. Nothing but `build`, `encode` and `sample` reads its weights."""

    @property
    def name(self) -> str: ...

    @property
    def defaults(self) -> Mapping[str, Any]:
        """Config values that suit this model."""

    @property
    def multiple(self) -> int:
        """The number that a picture's sides must be multiples of."""

    @property
    def frame_step(self) -> int:
        """The step between valid clip lengths (1 + n × step frames); 0 for a picture model."""

    @property
    def control(self) -> ControlUse:
        """Whether it is given a picture: an edit's input, or a clip's first frame."""

    @property
    def takes_several_controls(self) -> bool:
        """Whether `controls` may be several folders."""

    @property
    def is_guided(self) -> bool:
        """Whether a guidance changes what it draws."""

    @property
    def takes_negative(self) -> bool:
        """Whether it guides by a second pass, which reads the negative prompt."""

    @property
    def clip_parts(self) -> tuple[str, ...]:
        """The text encoders that can train."""

    @property
    def trims_text(self) -> bool:
        """Whether a pass is only as long as its longest text."""

    @property
    def objective(self) -> Objective: ...

    @property
    def denoisers(self) -> Mapping[str, Callable[[], Denoiser]]:
        """The denoiser for each back end that can train this family."""

    def skeleton(self) -> Any:
        """Returns the denoiser as a torch module with shapes and no weights."""

    def encoders(self, config: DiffusionConfig) -> Encoders | None:
        """Returns the encoders, or None for a model that works on pixels and reads no text."""

    def sample(
        self, predict: Predict, requests: Iterable[SampleRequest], config: DiffusionConfig
    ) -> Iterator[Floats]:
        """Yields (3, height, width) or (3, frames, height, width) in [-1, 1] for each request."""


def has_part(index: Mapping[str, Any], part: str) -> bool:
    """Returns whether a pipeline's index names a class for a part."""
    return isinstance(index.get(part), list) and any(index[part])


def has_controls(family: Family, config: DiffusionConfig) -> bool:
    return family.control == "always" or bool(config.controls or config.image_to_video)


def control_key(name: str, slot: int) -> str:
    """Returns the key of a control in a batch or a log: `control`, `control_2`, and so on."""
    return f"{name}_{slot + 1}" if slot else name


def control_keys(name: str, among: Container[str]) -> list[str]:
    """Returns the key of each control that a batch or a log's line has, in order."""
    return list(takewhile(among.__contains__, (control_key(name, slot) for slot in count())))


def latents_in(batch: Mapping[str, _Result]) -> list[_Result]:
    """Returns a batch's noised latents and then each control's, all (n, channels, height, width).
    A control after the first has a height and a width of its own."""
    return [batch[key] for key in ("noised", *control_keys("control", batch))]


def checkpointed(config: DiffusionConfig, blocks: int) -> int:
    """Returns how many of a model's blocks are run again for the gradient. They are its first ones:
    the backward pass reaches those last, when it has freed what the others kept."""
    if config.checkpointed_blocks is None:
        return blocks if config.gradient_checkpointing else 0
    return min(config.checkpointed_blocks, blocks)
