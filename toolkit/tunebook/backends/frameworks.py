"""One interface to a user's model on torch or MLX, and the global generators that a user's code
draws on. Importing this loads no framework: whoever made a model has imported its own."""

import random
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from tunebook.errors import TunebookError
from tunebook.training.config import TrainingConfig
from tunebook.training.task import Shapes, State

# A module, a tensor and an optimizer of whichever framework a model is of.
Model = Any
Tensor = Any
Optimizer = Any


class AdapterLayer(Protocol):
    """A layer that `Framework.attach` has put around one of the model's."""

    dropout_rate: float  # of the adapter's input, which only torch's layers read

    @property
    def uses(self) -> set[str]:
        """Returns any of "called", "called without gradients" and, of its weight, "read"."""

    @property
    def up(self) -> Tensor:
        """Returns the factor, such as B, that is zero until the layer has learnt something."""


class Framework(Protocol):
    """What `backends.torch.framework` and `backends.mlx.framework` both provide. A weight goes by
    its name in a checkpoint, which is the one that it has with no adapter on the model."""

    # Weights

    def stored(self, model: Model) -> dict[str, Tensor]:
        """Returns the parameters and buffers that the model would save."""

    def trainable(self, model: Model) -> Mapping[str, Tensor]:
        """Returns the weights that get a gradient."""

    def statistics(self, model: Model) -> dict[str, Tensor]:
        """Returns the buffers that a pass may change, such as BatchNorm's."""

    def weight_names(self, model: Model) -> dict[str, str]:
        """Returns each weight's name in a checkpoint, by every name that it has in the model."""

    def can_train(self, weight: Tensor) -> bool:
        """Returns whether a weight can have a gradient, as a quantised one cannot."""

    def bit_sums(self, tensor: Tensor) -> list[Tensor]:
        """Returns the sums of a tensor's bits along each row and each column, which are the same
        on any device and in any dtype that holds its values."""

    def load(self, model: Model, values: Mapping[str, Any]) -> None:
        """Sets the weights, buffers and layer attributes that have these names."""

    def snapshot(self, model: Model, weights: Collection[str]) -> Callable[[], None]:
        """Returns a function that puts back these weights, every buffer, the attributes beside the
        buffers, and the model's device. `ModelSnapshot` is how to use it."""

    def device_of(self, model: Model) -> str:
        """Returns the accelerator that a model is on already, or else "auto"."""

    def place(self, model: Model, device: Any) -> None:
        """Readies the model for training on a device of its framework."""

    # Adapters

    LORA_LAYERS: str  # the classes of layer that can take LoRA, in words

    def layers(self, model: Model) -> Shapes:
        """Returns the shape (outputs, inputs, ...) of each layer that can take an adapter."""

    def attach(self, model: Model, state: State) -> None:
        """Adds the adapter's layers. Of the model's own weights, only those in the state stay
        trainable, and they get its values."""

    def detach(self, model: Model) -> State | None:
        """Undoes `attach`, and returns the adapter that the model had, if it had one. The weights
        that trained in full get their earlier values back."""

    def adapted(self, model: Model) -> Mapping[str, AdapterLayer]:
        """Returns the layers that `attach` has added."""

    def adapter_off(self, model: Model) -> AbstractContextManager[None]:
        """Within this, the model computes what its frozen base does, and nothing that trains gets
        a gradient. It is refused unless the adapter's weights are all that have trained. Buffers
        such as BatchNorm's statistics stay as training has left them. Do not copy or save the model
        meanwhile."""

    # Models of transformers and peft

    def new_weights(self, model: Model) -> tuple[list[str], list[str]]:
        """Returns the weights that should train beside LoRA, such as a new head's, and the others
        that an adapter must hold, such as embeddings with added tokens."""

    def changed_weights(self, model: Model, known: Collection[str]) -> tuple[list[str], bool]:
        """Returns the weights that differ from the published files, besides the `known` ones, and
        whether they are few enough for each checkpoint to hold."""

    def outside_all_linear(self, model: Model) -> list[str]:
        """Returns the layers that "all-linear" leaves out, such as the one that gives logits."""

    def on_fast_path(self, model: Model, layers: Iterable[str]) -> list[str]:
        """Returns those of the layers on which evaluation would skip peft's LoRA."""

    def refuse_peft_layers(self, model: Model, has_targets: bool) -> None:
        """Raises if layers that peft has put on the model would make a run's result wrong."""

    def peft_options(self, model: Model, state: State) -> dict[str, Any]:
        """Returns what an export for peft needs besides the weights, or {} if there can be none."""

    # Batches and losses

    def is_tensor(self, value: object) -> bool:
        """Returns whether a value is one of the framework's tensors."""

    def stack(self, values: Sequence[Any]) -> Tensor:
        """Returns numbers, lists, arrays or tensors as one tensor, with a row for each."""

    def call(
        self, loss: Callable[..., Any], model: Model, batch: Any, config: TrainingConfig
    ) -> Any:
        """Returns loss(model, batch), computed on the model's device in the run's precision."""

    def repeated(self, value: Any, count: int) -> Tensor:
        """Returns `count` floats from as many numbers, or from the mean of any other amount."""

    def without_dropout(self, model: Model) -> AbstractContextManager[None]:
        """Within this, the model computes as it does in training, but drops nothing at random."""

    def watching_outputs(self, model: Model) -> AbstractContextManager[list[Any]]:
        """Yields a list that collects what each transformers model within this one returns."""

    def is_disconnected(self, losses: Tensor) -> bool:
        """Returns whether losses that should have a gradient are known to have none."""

    def with_last_gradient(self, model: Model, loss: Callable[[], Tensor]) -> tuple[Tensor, Tensor]:
        """Returns the loss, and a few columns of its gradient for the last trainable matrix."""

    # Optimizers

    def parameters(self, model: Model) -> Any:
        """Returns the trainable weights in the form that an optimizer is made from."""

    def named_optimizer(self, model: Model, config: TrainingConfig) -> Optimizer:
        """Returns the optimizer that the config names."""

    def is_optimizer(self, value: object) -> bool:
        """Returns whether a value is one of the framework's optimizers."""

    def is_unbound_optimizer(self, value: object) -> bool:
        """Returns whether a value is an optimizer of which a copy can train any model."""

    def groups(self, optimizer: Optimizer) -> list[dict[str, Any]]:
        """Returns each parameter group's settings. `lr` is its rate, or None if it sets its own."""

    def set_rate(self, optimizer: Optimizer, rate: float) -> None:
        """Gives every parameter group this learning rate."""

    def left_out(self, optimizer: Optimizer, model: Model) -> list[str]:
        """Returns the trainable weights that the optimizer lacks. Raises if it has a weight that
        the model does not."""

    def frozen_groups(self, optimizer: Optimizer, model: Model) -> list[dict[str, Tensor]]:
        """Returns the weights, by name, of each parameter group that has nothing to train."""


class Pretrained(Protocol):
    """What `backends.torch.pretrained` does with a model of transformers, and
    `backends.mlx.pretrained` with one of mlx-lm."""

    LIBRARY: str
    EXTRA: str  # of Tunebook's, which installs that

    def answer_losses(
        self,
        model: Model,
        batch: Mapping[str, Tensor],
        rows: NDArray[Any],
        columns: NDArray[Any],
        counts: NDArray[Any],
    ) -> tuple[Tensor, Tensor]:
        """Returns each example's mean cross-entropy and accuracy over the tokens that follow these
        places, of which it has `counts`. No other place gets logits."""

    def generate(
        self, model: Model, prompts: Sequence[list[int]], stops: Sequence[int], most: int
    ) -> list[list[int]]:
        """Returns the most likely tokens after each prompt, at least up to one of the `stops`."""

    def config_files(self, model: Model) -> dict[str, bytes]:
        """Returns what `load_base` needs, or nothing if the class is not the library's own."""

    def load_base(self, name: str, configs: Path) -> tuple[Model, list[str]]:
        """Returns the model as a run began with it, from the folder that has its `config_files`,
        and the names of the weights that the run had quantised and this has not. A model
        that was not pretrained has an empty `name`."""

    def save_merged(self, model: Model, folder: Path, configs: Path) -> bool:
        """Saves a model from `load_base` with its adapter's update added, and leaves it unusable.
        Returns whether that took float32 in the place of its own 16 bits."""


def pretrained(framework: str) -> Pretrained:
    """Returns the functions for "torch" or "mlx"."""
    if framework == "torch":
        from tunebook.backends.torch import pretrained as on_torch

        return on_torch
    from tunebook.backends.mlx import pretrained as on_mlx

    return on_mlx


def name_of(model: object) -> Literal["torch", "mlx"]:
    """Returns the framework that a model is of, or raises if it is of neither."""
    if _is_instance(model, "torch.nn", "Module"):
        return "torch"
    if _is_instance(model, "mlx.nn", "Module"):
        return "mlx"
    raise TunebookError(
        f"model should be a torch.nn.Module or an mlx.nn.Module, not a {type(model).__name__}. "
        "For Keras, see tunebook.keras; for a diffusers pipeline, tb.fit"
    )


def of(model: object) -> Framework:
    """Returns the functions for a model's framework."""
    if name_of(model) == "torch":
        from tunebook.backends.torch import framework as on_torch

        return on_torch
    from tunebook.backends.mlx import framework as on_mlx

    return on_mlx


def as_array(value: Any) -> NDArray[Any]:
    """Returns a tensor of either framework, or anything that NumPy reads, as an array."""
    if _is_instance(value, "torch", "Tensor"):
        import tunebook.backends.torch.tensors as torch_tensors

        return torch_tensors.array(value)
    if _is_instance(value, "mlx.core", "array"):
        import tunebook.backends.mlx.tensors as mlx_tensors

        return mlx_tensors.array(value)
    return np.asarray(value)


def as_deferred(tensor: Tensor) -> NDArray[Any]:
    """Returns what stands for `as_array(tensor)` as long as the tensor does not change."""
    if _is_instance(tensor, "torch", "Tensor"):
        import tunebook.backends.torch.tensors as torch_tensors

        return torch_tensors.deferred(tensor)
    import tunebook.backends.mlx.tensors as mlx_tensors

    return mlx_tensors.deferred(tensor)


def _is_instance(value: object, module_name: str, class_name: str) -> bool:
    module = sys.modules.get(module_name)
    return module is not None and isinstance(value, getattr(module, class_name))


class ModelSnapshot:
    """A model with no adapter on it, as it is now. Copying weights takes memory, so only those
    named in `weights` are sure to come back; buffers always do."""

    def __init__(self, model: Model, weights: Collection[str] = ()) -> None:
        self._model, self._framework = model, of(model)
        self._modes = [(module, module.training) for _, module in model.named_modules()]
        self._restore_values = self._framework.snapshot(model, weights)

    def restore(self) -> None:
        """Takes off any adapter, and puts back the model's values, its device and its modes."""
        self._framework.detach(self._model)
        self._restore_values()
        self.restore_modes()

    def restore_modes(self) -> None:
        """Puts each layer back in training or evaluation mode, and leaves its values."""
        for module, mode in self._modes:  # a module comes before its children, which it sets too
            module.train(mode)


def seed_generators(seed: int) -> None:
    """Seeds the global generators of Python, NumPy and each framework that is in use."""
    random.seed(seed)
    np.random.seed(seed >> 32)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)
        for accelerator in _accelerators(torch):
            accelerator.manual_seed(seed)
    if mx := sys.modules.get("mlx.core"):
        mx.random.seed(seed)


def generator_states() -> dict[str, Any]:
    """Returns a value for each global generator that changes when it is drawn from."""
    numpy_state: Any = np.random.get_state()
    states: dict[str, Any] = {"Python": random.getstate()}
    states["NumPy"] = numpy_state[1].tobytes(), *numpy_state[2:]
    if torch := sys.modules.get("torch"):
        owners = (torch, *_accelerators(torch))
        states["torch"] = [owner.get_rng_state().numpy().tobytes() for owner in owners]
    if mx := sys.modules.get("mlx.core"):
        states["MLX"] = mx.random.state[0].tolist()
    return states


@contextmanager
def on_one_thread() -> Iterator[None]:
    """Has torch compute on one thread. The last bits of a large sum depend on their number."""
    torch = sys.modules.get("torch")
    if not torch or (threads := torch.get_num_threads()) == 1:
        yield
        return
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@contextmanager
def generators_kept() -> Iterator[None]:
    """Afterwards, the global generators of Python, NumPy and each framework have their state
    back."""
    with ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        if torch := sys.modules.get("torch"):
            for owner in (torch, *_accelerators(torch)):
                undo.callback(owner.set_rng_state, owner.get_rng_state())
        if mx := sys.modules.get("mlx.core"):
            high, low = mx.random.state[0].tolist()  # its state is the two halves of a seed
            undo.callback(mx.random.seed, high << 32 | low)
        yield


def _accelerators(torch: Any) -> Iterator[Any]:
    """Yields torch's module for each accelerator that has a generator."""
    if torch.cuda.is_initialized():
        yield torch.cuda
    if sys.platform == "darwin" and torch.backends.mps.is_available():
        yield torch.mps
