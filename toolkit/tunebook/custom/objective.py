"""What a user's loss function gives, as a loss and a weight for each example."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from tunebook.backends.frameworks import Framework, as_array
from tunebook.errors import TunebookError, counted
from tunebook.training.streams import Floats
from tunebook.training.task import WEIGHT_OF

# How one loss over a batch with `labels` counts its tokens. A causal language model shifts its
# labels, and so never predicts the first.
TokenCount = Literal["labels", "shifted labels"]
IGNORED = -100  # the label of a token that has no loss, in torch and transformers
_PLAIN_HEADS = (
    *("ForCausalLM", "LMHeadModel", "ForConditionalGeneration", "ForMaskedLM"),
    *("ForSequenceClassification", "ForTokenClassification"),
)
_RESERVED = ("step", "loss", "grad_norm", "learning_rate", "seconds", "example_loss")


@dataclass(frozen=True)
class Weighted:
    values: Any
    weights: Any


def weighted(losses: Any, weights: Any) -> Weighted:
    """Makes a step's loss the weighted mean of its examples' losses, however micro-batches and
    workers cut the batch. Return it from the `loss` of `tb.train`. A metric can be weighted too.

    Example:
        def loss(model, batch):
            nats = cross_entropy(model(batch["ids"]).mT, batch["labels"], reduction="none")
            counts = (batch["labels"] != -100).sum(1)
            return tb.weighted(nats.sum(1) / counts.clamp(min=1), counts)

    Args:
        losses: Each example's loss, such as the mean over its tokens, or one for the whole batch.
        weights: How much each example counts, such as its number of tokens, or the total for the
            batch. They are zero or more, and no gradient flows through them.
    """
    return Weighted(losses, weights)


@dataclass(frozen=True)
class Measured:
    """A loss function's result for `count` examples. Each tensor is (count,)."""

    losses: Any
    metrics: dict[str, Any]  # with the weights of the loss and of any metric
    is_one_loss: bool  # whether each example was given the loss of the whole batch


def parts_of(result: Any) -> tuple[Any, Mapping[str, Any]]:
    """Returns the loss and the metrics in what a loss function gave."""
    is_pair = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)
    return result if is_pair else (result, {})


def measured(result: Any, count: int, framework: Framework, tokens: Floats | None) -> Measured:
    """Checks what a loss function gave. `tokens` weighs one loss that has no weights itself."""
    loss, metrics = parts_of(result)
    losses = loss.values if isinstance(loss, Weighted) else loss
    _refuse_unusable(losses, metrics, count, framework)
    is_one = math.prod(losses.shape) < count or not losses.shape
    if is_one and not isinstance(loss, Weighted) and tokens is not None:
        loss = Weighted(losses, tokens)
    found = {}
    for name, value in {"loss": loss, **metrics}.items():
        if isinstance(value, Weighted):
            found[WEIGHT_OF + name] = framework.repeated(_weights(value.weights, count), count)
            value = value.values
        found[name] = framework.repeated(value, count)
    return Measured(found.pop("loss"), found, is_one and count > 1)


def _weights(given: Any, count: int) -> Floats:
    weights = as_array(given).astype(np.float32)
    if weights.shape not in ((count,), (count, 1), (), (1,)):
        raise TunebookError(
            f"tb.weighted was given weights of the shape {weights.shape} for "
            f"{counted(count, 'example')}. Give one for each example, such as its count of tokens"
        )
    if not (np.isfinite(weights) & (weights >= 0)).all():
        raise TunebookError("tb.weighted was given a weight that is below zero, or not finite")
    if weights.size < count:
        return np.full(count, weights.item() / count, np.float32)
    return weights.reshape(count)


def _refuse_unusable(
    losses: Any, metrics: Mapping[str, Any], count: int, framework: Framework
) -> None:
    if not framework.is_tensor(losses):
        raise TunebookError(
            f"it gave a {type(losses).__name__}. Give a tensor with a number for each example, or "
            "that tensor and a dict of metrics"
        )
    if tuple(losses.shape) not in ((count,), (count, 1), (), (1,)):
        raise TunebookError(
            f"it gave the shape {tuple(losses.shape)} for {counted(count, 'example')}. Take the "
            "mean over the other axes, so that each example has one number"
        )
    if framework.is_disconnected(losses):
        raise TunebookError(
            "its result has no gradient. It must be computed from the `model` that it is given, "
            "with no detach(), item() or no_grad() on the way"
        )
    _refuse_reserved(metrics)


def evaluated(result: Any) -> dict[str, float]:
    """Checks what `evaluate` gave."""
    if not isinstance(result, Mapping):
        raise TunebookError(
            f'it gave a {type(result).__name__}. Give a dict of numbers, such as {{"f1": 0.9}}'
        )
    _refuse_reserved(result)
    numbers = {}
    for name, value in result.items():
        array = as_array(value)
        if array.size != 1 or array.dtype.kind not in "biuf":
            raise TunebookError(f"it gave {name} as {value!r:.60}. Give one number for each name")
        numbers[name] = float(array.item())
    return numbers


def _refuse_reserved(metrics: Mapping[str, Any]) -> None:
    for name in metrics:
        if (
            not isinstance(name, str)
            or name in _RESERVED
            or name.startswith(("fixed_", "held_out_", WEIGHT_OF))
        ):
            raise TunebookError(f"a metric cannot be called {name!r}; choose another name")


def usual_token_count(model: Any) -> TokenCount:
    """Returns how transformers' Trainer counts this model's tokens. It asks the model itself, seen
    through peft and torch.compile, and here also through a wrapper that adds no weights."""
    inner = next((layer for _, layer in model.named_modules() if _is_transformers(layer)), None)
    if inner is None or not _is_causal(inner):
        return "labels"
    is_thin = _stands_for(model, inner) or set(model.parameters()) <= set(inner.parameters())
    return "shifted labels" if is_thin else "labels"


def holds_causal_model(model: Any) -> bool:
    """Whether a user's own model holds a causal one, whose loss it may or may not give."""
    layers = [layer for _, layer in model.named_modules() if _is_transformers(layer)]
    if not any(map(_is_causal, layers)):
        return False
    is_published = type(layers[0]).__module__.startswith("transformers.")
    return not (is_published and _stands_for(model, layers[0]))


def has_published_loss(model: Any) -> bool:
    """Whether the model's own loss is transformers' code, and a plain mean over its labels. A
    subclass may weigh its classes, and a head for pretraining adds two means."""
    layers = [layer for _, layer in model.named_modules() if _is_transformers(layer)]
    return (
        bool(layers)
        and type(layers[0]).__name__.endswith(_PLAIN_HEADS)
        and all(type(layer).__module__.startswith("transformers.") for layer in layers)
        and not any("_loss_function" in vars(layer) for layer in layers)
    )


def pad_token(model: Any) -> int:
    """Returns that of the first transformers model within this one that has any, or else 0."""
    configs = (getattr(layer, "config", None) for _, layer in model.named_modules())
    tokens = (getattr(config, "pad_token_id", None) for config in configs)
    return next((token for token in tokens if isinstance(token, int) and token >= 0), 0)


def _stands_for(model: Any, inner: Any) -> bool:
    """peft and torch.compile pass on the attributes of what they wrap."""
    return getattr(model, "config", None) is inner.config and hasattr(model, "loss_type")


def _is_transformers(layer: Any) -> bool:
    return "loss_type" in vars(layer) and "config" in vars(layer)


def _is_causal(model: Any) -> bool:
    """GPT-2 and a user's subclass state no `loss_type`, so they are told by their classes."""
    names = " ".join([str(model.loss_type), *(each.__name__ for each in type(model).__mro__)])
    endings = ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel")
    is_encoder_decoder = getattr(model.config, "is_encoder_decoder", False)
    return any(ending in names for ending in endings) and not is_encoder_decoder


def token_counts(batch: Any, count: int, rule: TokenCount | None) -> Floats | None:
    """Returns how many tokens of each example have a loss, or None if the batch does not say."""
    if rule is None or not isinstance(batch, Mapping):
        return None
    key = "shift_labels" if "shift_labels" in batch else "labels"
    if not hasattr(batch.get(key), "__dlpack__"):
        return None
    labels = as_array(batch[key])
    # One label for each example is a class or a score, even from a causal model.
    is_by_token = labels.shape[-1:] != (1,) or labels.shape == getattr(
        batch.get("input_ids"), "shape", ()
    )
    if key == "labels" and rule == "shifted labels" and labels.ndim > 1 and is_by_token:
        labels = labels[..., 1:]
    has_loss = labels != IGNORED
    if has_loss.shape[:1] != (count,):  # as when `collate` packs the examples into one row
        return np.full(count, has_loss.sum() / count, np.float32)
    return np.asarray(has_loss.reshape(count, -1).sum(1), np.float32)
