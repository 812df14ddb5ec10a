"""LoRA layers and frozen weights on MLX."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import mlx.core as mx
from mlx import nn
from mlx.utils import tree_map, tree_unflatten

from tunebook.backends import weights
from tunebook.backends.mlx import tensors
from tunebook.errors import TunebookError
from tunebook.training.kinds import A, B
from tunebook.training.task import Shapes, State


class Adapted(nn.Module):  # type: ignore[misc]
    """base(x) + scale × B·A·x. Its factors have peft's names and shapes."""

    def __init__(self, base: nn.Module, a: mx.array, b: mx.array, scale: float) -> None:
        super().__init__()
        self.base, self.scale = base, scale
        self.lora_A, self.lora_B = {"weight": a}, {"weight": b}

    def __getattr__(self, name: str) -> Any:
        """Models look at a layer's `weight` for their precision, and at its sizes."""
        if name in self or name.startswith("_") or "base" not in self:
            return super().__getattr__(name)
        return getattr(self["base"], name)

    def __call__(self, x: mx.array) -> mx.array:
        y: mx.array = self.base(x)
        update = (x @ self.lora_A["weight"].T * self.scale) @ self.lora_B["weight"].T
        return y + update.astype(y.dtype)


def lora_layers(model: nn.Module) -> Shapes:
    """Returns the shape (outputs, inputs) of each linear layer, quantised or not."""
    shapes: dict[str, tuple[int, ...]] = {}
    for name, layer in sorted(model.named_modules(), key=lambda pair: pair[0]):
        if name and isinstance(layer, nn.Linear | nn.QuantizedLinear):
            outputs, inputs = layer.weight.shape
            is_packed = isinstance(layer, nn.QuantizedLinear)
            shapes[name] = outputs, inputs * 32 // layer.bits if is_packed else inputs
    return shapes


def attach_lora(model: nn.Module, state: State, layer_class: type[Adapted] = Adapted) -> None:
    """Freezes the model, and adds the adapter's layers in float32."""
    modules = dict(model.named_modules())
    uses = Counter(map(id, modules.values()))
    if shared := [name for name in state.alphas if uses[id(modules[name])] > 1]:
        raise TunebookError(
            f"the model holds {shared[0]} under two names, which MLX takes for two layers; keep one"
        )
    model.freeze()
    for name, alpha in state.alphas.items():
        a, b = (mx.array(state.weights[name + end]) for end in (A, B))
        _replace(model, name, layer_class(modules[name], a, b, alpha / len(a)))


def detach_lora(model: nn.Module) -> None:
    """Takes every LoRA layer away. The model stays frozen."""
    for name, layer in model.named_modules():
        if isinstance(layer, Adapted):
            _replace(model, name, layer.base)


@contextmanager
def switched_off(model: nn.Module, trained_in_full: Collection[str] = ()) -> Iterator[None]:
    """Gives a model with LoRA layers, or a `Trainable`, factors of zero for a while. A function
    that MLX has compiled would not see a flag change, but it does take the weights as inputs."""
    trained = model.trainable_parameters()
    names = tensors.flat(trained)
    adapted = [name.removesuffix(A) for name in names if name.endswith(A)]
    weights.refuse_weights_beside_adapter([*trained_in_full, *names], adapted)
    model.update(tree_map(lambda factor: mx.zeros(factor.shape, factor.dtype), trained))
    try:
        yield
    finally:
        model.update(trained)


def _replace(parent: Any, name: str, layer: nn.Module) -> None:
    """`tree_unflatten` would take a dict whose keys are digits for a list."""
    first, _, rest = name.partition(".")
    key = int(first) if isinstance(parent, list) else first
    if rest:
        _replace(parent[key], rest, layer)
    else:
        parent[key] = layer


Tensors = dict[str, mx.array]
Product = Callable[[mx.array], mx.array]


@dataclass(frozen=True)
class Model:
    """Weights under their diffusers names. The adapter is an argument, so that it has gradients."""

    frozen: Tensors
    quantized: Mapping[str, Product]
    dtype: mx.Dtype
    checkpointed: Collection[str]  # blocks
    adapter: Tensors
    scales: Mapping[str, float]  # alpha / rank, by layer

    def having(self, adapter: Tensors) -> Self:
        return replace(self, adapter=adapter)

    def linear(self, name: str, x: mx.array) -> mx.array:
        x, weight = x.astype(self.dtype), f"{name}.weight"
        y = self.quantized[weight](x) if weight in self.quantized else x @ self.frozen[weight].T
        if f"{name}.bias" in self.frozen:
            y = y + self.frozen[f"{name}.bias"]
        if name not in self.scales:
            return y
        a, b = (self.adapter[name + end].astype(self.dtype) for end in (A, B))
        return y + (x @ a.T * self.scales[name]) @ b.T

    def block(self, function: Callable[..., Any], name: str, *inputs: mx.array) -> Any:
        """Returns function(model, name, *inputs). The backward pass runs a checkpointed one
        again."""
        factors = {key: value for key, value in self.adapter.items() if key.startswith(f"{name}.")}

        def run(adapter: Tensors, *arrays: mx.array) -> Any:
            return function(self.having(adapter), name, *arrays)

        return (mx.checkpoint(run) if name in self.checkpointed else run)(factors, *inputs)


class Trainable(nn.Module):  # type: ignore[misc]
    """A Model's adapter as the parameters of a module, which is what the learner trains."""

    def __init__(self, model: Model, state: State) -> None:
        super().__init__()
        scales = {name: a / len(state.weights[name + A]) for name, a in state.alphas.items()}
        self._model = replace(model, scales=scales)
        # Sorted, since the order of a sum decides its last bits.
        adapter = [(name, mx.array(weight)) for name, weight in sorted(state.weights.items())]
        for name, branch in tree_unflatten(adapter).items():
            setattr(self, name, branch)

    def current(self) -> Model:
        return self._model.having(tensors.flat(self.parameters()))


def load_frozen(
    files: Sequence[Path],
    shapes: Shapes,
    dtype: mx.Dtype,
    bits: int | None,
    checkpointed: Collection[str],
) -> Model:
    weights.places(files, shapes)
    frozen, quantized = {}, {}
    for file in files:
        # Lazy: a weight is read when it is evaluated. The cache's links have no suffix to go by.
        unread = mx.load(str(file), format="safetensors")
        assert isinstance(unread, dict)
        while unread:
            name, weight = unread.popitem()
            weight = weight.astype(dtype)
            if bits and weights.is_quantized(name, shapes[name]):
                quantized[name] = _quantize(weight, bits)
            else:
                mx.eval(weight)
                frozen[name] = weight
    del weight
    mx.clear_cache()
    return Model(frozen, quantized, dtype, checkpointed, {}, {})


def _quantize(weight: mx.array, bits: int) -> Product:
    form: dict[str, Any] = {"group_size": 32 if weight.shape[1] % 64 else 64, "bits": bits}
    packed: list[Any] = list(mx.quantize(weight, **form))
    mx.eval(packed)
    if has_fast_packed_product():
        return lambda x: mx.quantized_matmul(x, *packed, **form)

    def unpack(needed_for: mx.array) -> mx.array:
        # Without the dependence, MLX would unpack each weight once and keep it for both passes.
        return mx.dequantize(*mx.depends(packed, [mx.stop_gradient(needed_for)]), **form)

    product: Any = mx.custom_function(lambda x: x @ unpack(x).T)
    product.vjp(lambda x, gradient, output: gradient @ unpack(gradient))
    return lambda x: product(x)


def has_fast_packed_product() -> bool:
    """On a CPU, MLX's packed product is some 70 times slower than unpacking and calling BLAS."""
    return bool(mx.default_device() == mx.gpu)
