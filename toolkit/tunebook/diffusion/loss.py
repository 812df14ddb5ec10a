"""A diffusion run's loss: the denoiser's error, and with `class_word` its drift from the base."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

from tunebook.diffusion.config import DiffusionConfig
from tunebook.diffusion.noise import squared_error

# In a training batch: before each name in the encoding of the caption that has the class word, and
# the name of the seed for dropout.
OF_CLASS, DROPOUT_SEED = "with class word: ", "dropout_seed"
_Batch = Mapping[str, Any]


def loss(
    config: DiffusionConfig, predict: Callable[[Any, _Batch], Any], model: Any, batch: _Batch
) -> tuple[Any, dict[str, Any]]:
    """Returns each example's loss. The drift adds only to its gradient, and is a metric of its own,
    so that losses still rank examples and compare with those of any other run."""
    of_class = {k.removeprefix(OF_CLASS): batch[k] for k in batch if k.startswith(OF_CLASS)}
    if not of_class and DROPOUT_SEED not in batch:
        return squared_error(predict(model, batch), batch), {}

    from tunebook.backends.torch import device, lora

    seeds = batch.get(DROPOUT_SEED)
    with nullcontext() if seeds is None else device.seeded(batch["noised"].device, seeds[0]):
        if not of_class:
            return squared_error(predict(model, batch), batch), {}
        plain = {**batch, **of_class}
        with lora.switched_off(model):
            prior = predict(model, plain)
        errors = squared_error(predict(model, batch), batch)
        drift = squared_error(predict(model, plain), {"target": prior})
    return errors + config.prior_weight * (drift - drift.detach()), {"preservation_loss": drift}
