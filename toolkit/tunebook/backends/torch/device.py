"""Choosing a device, a precision and deterministic kernels, so that a run repeats itself."""

import math
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
import torch.utils.deterministic
from torch import nn

from tunebook.backends.torch import tensors
from tunebook.errors import TunebookError
from tunebook.training.config import TrainingConfig
from tunebook.training.task import Shapes


def choose_device(name: str) -> torch.device:
    present = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if torch.backends.mps.is_available():
        present.append("mps")
    present.append("cpu")
    chosen = present[0] if name == "auto" else name
    if name == "cuda" and torch.cuda.device_count():  # Ray sets each worker's own
        chosen = f"cuda:{torch.cuda.current_device()}"
    if chosen not in present:
        raise TunebookError(
            f'device "{name}" is not available; torch finds {", ".join(present)}. '
            'Train or resume with device "auto"'
        )
    return torch.device(chosen)


def choose_precision(name: str, device: torch.device) -> str:
    """Resolves "auto" to 16 bits on a GPU, and to float32 on a CPU. For that, a job that knows
    its model asks `precision_for` first."""
    half = half_precision(device)
    if name == "auto":
        is_fast = device.type == "cuda" or (device.type == "mps" and half == "bfloat16")
        return half if is_fast else "float32"
    if name == "bfloat16" and half != "bfloat16":
        raise TunebookError(f'{device} has no bfloat16; set precision to "float16" or "auto"')
    return name


# With AVX512-BF16, a transformer's step in bfloat16 is 0.7 times as fast as in float32 at 0.2
# million weights, 1.1 times at 0.8 million, and 2.8 times at 13 million.
_FEWEST_FOR_BFLOAT16 = 10_000_000


def precision_for(config: TrainingConfig, layers: Callable[[], Shapes]) -> str:
    """Returns "bfloat16" for "auto" on a CPU where a model with these linear and convolutional
    layers gains by it. Otherwise it returns the config's precision."""
    if (config.precision, config.backend) != ("auto", "torch") or not bfloat16_instructions():
        return config.precision
    if choose_device(config.device).type != "cpu":
        return "auto"
    is_large = sum(map(math.prod, layers().values())) >= _FEWEST_FOR_BFLOAT16
    return "bfloat16" if is_large else "auto"


def bfloat16_instructions() -> str:
    """Returns the name of those that the CPU has. Without any, bfloat16 is slower than float32."""
    if not (torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()):
        return ""
    return "AMX" if torch.cpu._is_amx_tile_supported() else "AVX512-BF16"


def suits_checkpoint(device: torch.device, environment: Mapping[str, str]) -> bool:
    """Returns whether the precision that "auto" meant for a checkpoint suits this device too."""
    if device.type != "cpu" or not environment.get("device", "").startswith("cpu"):
        return environment.get("device") == describe(device)
    return environment["precision"] == "float32" or bool(bfloat16_instructions())


def runs_ahead(device: torch.device) -> bool:
    """Returns whether a result can be waited for while later work is queued behind it."""
    return device.type == "cuda"


def half_precision(device: torch.device) -> str:
    """Returns "bfloat16", or "float16" for a GPU that lacks it, such as a T4 or a V100."""
    if device.type == "cuda":
        with torch.cuda.device(device):
            has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        has_bfloat16 = device.type == "cpu" or torch.backends.mps.is_macos_or_newer(14, 0)
    return "bfloat16" if has_bfloat16 else "float16"


def describe(device: torch.device) -> str:
    """Returns what decides the order of a sum on this device, and so its last bits."""
    if device.type == "cuda":
        return str(torch.cuda.get_device_name(device))
    if device.type == "cpu":
        capability = torch.backends.cpu.get_cpu_capability()
        return f"cpu ({capability}, {torch.get_num_threads()} threads)"
    return device.type


@contextmanager
def undisturbed() -> Iterator[None]:
    """Making layers draws from torch's global generator, which is the user's."""
    with torch.random.fork_rng(devices=[]):
        yield


def seeded(device: torch.device, seed: int = 0) -> AbstractContextManager[None]:
    """Gives the same random numbers on this device each time, and the user's own afterwards."""
    return _drawing_from(torch.Generator(device).manual_seed(seed).get_state(), device)


def with_same_draws(function: Callable[..., Any], device: torch.device) -> Callable[..., Any]:
    """Returns a function whose later calls draw the random numbers that its first one does."""
    first: list[torch.Tensor] = []

    def call(*arguments: Any) -> Any:
        if not first:
            first.append(_generator_of(device)[0]())
            return function(*arguments)
        with _drawing_from(first[0], device):
            return function(*arguments)

    return call


@contextmanager
def _drawing_from(state: torch.Tensor, device: torch.device) -> Iterator[None]:
    get, put = _generator_of(device)
    before = get()
    put(state)
    try:
        yield
    finally:
        put(before)


def _generator_of(device: torch.device) -> tuple[Callable[[], Any], Callable[[Any], None]]:
    """Returns the functions that get and set the state of a device's global generator."""
    if device.type == "cpu":
        return torch.get_rng_state, torch.set_rng_state
    module = torch.get_device_module(device)
    return partial(module.get_rng_state, device), lambda state: module.set_rng_state(state, device)


@contextmanager
def repeatable(device: torch.device, deterministic: bool = True) -> Iterator[None]:
    """Asks CUDA for deterministic kernels, or for its usual ones, then puts the process's own
    choices back."""
    if device.type != "cuda":
        yield
        return
    was_on = torch.are_deterministic_algorithms_enabled()
    warned_only = torch.is_deterministic_algorithms_warn_only_enabled()
    benchmarked = torch.backends.cudnn.benchmark
    mode: Any = torch.utils.deterministic
    filled = mode.fill_uninitialized_memory
    # Not warn_only: that leaves attention's backward pass non-deterministic.
    torch.use_deterministic_algorithms(deterministic)
    torch.backends.cudnn.benchmark = benchmarked and not deterministic
    mode.fill_uninitialized_memory = False  # a kernel for each new tensor, which nothing reads
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_on, warn_only=warned_only)
        torch.backends.cudnn.benchmark = benchmarked
        mode.fill_uninitialized_memory = filled


def has_own_memory(config: TrainingConfig) -> bool:
    """Returns whether the run's device has memory apart from the machine's."""
    return config.backend == "torch" and choose_device(config.device).type == "cuda"


_Result = TypeVar("_Result")
# torch has no class for this error or its warning, only these words after the operation's name.
_NO_KERNEL = re.compile(
    r"(?:^|: )([^:\n]+) (?:does not have a deterministic implementation"
    r"|defaults to a non-deterministic algorithm)",
    re.MULTILINE,
)
_IN_TRAINING = (
    "A resume of this run is not exact to the bit, because {} ran without a deterministic kernel. "
    "It has the same data and noise, but different rounding."
)
_IN_EVALUATION = (
    "This run's evaluations and samples may not repeat to the bit, because {} ran without a "
    "deterministic kernel in them."
)


class Kernels:
    """A learner's choice of kernels. Each operation that ran without a deterministic one adds a
    sentence to `notes`.

    torch can either raise at such an operation, or warn. When it only warns, fused attention also
    takes its non-deterministic backward pass. So gradients are computed with torch raising, until
    it does. All else has no such backward pass, and is computed with torch warning.
    """

    def __init__(self, device: torch.device, deterministic: bool, notes: list[str]) -> None:
        self._device, self._deterministic, self._notes = device, deterministic, notes
        self._has_raised = False

    @contextmanager
    def chosen(self) -> Iterator[None]:
        """Chooses the kernels with which gradients are computed."""
        with repeatable(self._device, self._deterministic):
            if self._has_raised:
                with self._noting(_IN_TRAINING):
                    yield
            else:
                yield

    def retried(self, compute: Callable[[], _Result], model: nn.Module | None = None) -> _Result:
        """Returns compute(), which is called a second time if an operation in it has no
        deterministic kernel. The buffers of `model` are first put back as they were."""
        with self.chosen():
            if self._has_raised or not torch.are_deterministic_algorithms_enabled():
                return compute()
            before = tensors.Snapshot(model) if model is not None else None
            try:
                return compute()
            except Exception as error:
                if not (found := _NO_KERNEL.search(str(error))):
                    raise
        self._note(_IN_TRAINING.format(found[1]))
        self._has_raised = True
        if before:
            before.restore()
        with self.chosen():
            return compute()

    @contextmanager
    def updating(self) -> Iterator[None]:
        """Chooses the kernels of an optimizer's update, which cannot be taken a second time."""
        with repeatable(self._device, self._deterministic), self._noting(_IN_TRAINING):
            yield

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Chooses the kernels of an evaluation or a sample, on which no weight depends."""
        with repeatable(self._device, self._deterministic), self._noting(_IN_EVALUATION):
            yield

    @contextmanager
    def _noting(self, sentence: str) -> Iterator[None]:
        """Has torch warn of an operation with no deterministic kernel, and makes that a note."""
        if not torch.are_deterministic_algorithms_enabled():
            yield
            return
        warned_only = torch.is_deterministic_algorithms_warn_only_enabled()
        show = warnings.showwarning

        def divert(message: Warning | str, *place: Any, **more: Any) -> None:
            if found := _NO_KERNEL.match(str(message)):
                self._note(sentence.format(found[1]))
            else:
                show(message, *place, **more)

        # `catch_warnings` would have Python forget the warnings that it has shown, so each of the
        # model's own would be shown again at every step.
        filters: Any = warnings.filters
        filters.insert(0, always := ("always", _NO_KERNEL, UserWarning, None, 0))
        warnings.showwarning = divert
        torch.use_deterministic_algorithms(True, warn_only=True)
        # torch passes over cuDNN's attention, as not deterministic, only while it would raise.
        had_cudnn = torch.backends.cuda.cudnn_sdp_enabled()
        torch.backends.cuda.enable_cudnn_sdp(False)
        try:
            yield
        finally:
            torch.backends.cuda.enable_cudnn_sdp(had_cudnn)
            torch.use_deterministic_algorithms(True, warn_only=warned_only)
            warnings.showwarning = show
            if always in filters:  # the user's code may have reset them
                filters.remove(always)

    def _note(self, note: str) -> None:
        if note not in self._notes:
            self._notes.append(note)
