"""Which of a Keras job's workers this is, and how they agree."""

import sys
from contextlib import suppress
from typing import Any


def ray_context() -> Any:
    """Returns Ray Train's context, or None outside a Ray Train worker."""
    with suppress(KeyError, RuntimeError):
        return sys.modules["ray.train"].get_context()
    return None


def leads(model: Any) -> bool:
    if context := ray_context():
        return bool(context.get_world_rank() == 0)
    strategy = getattr(model, "distribute_strategy", None)
    return strategy is None or bool(strategy.extended.should_checkpoint)


def can_agree(model: Any) -> bool:
    """Returns whether `agree` works, which it does not for several workers outside Ray."""
    extended = getattr(getattr(model, "distribute_strategy", None), "extended", None)
    return bool(ray_context()) or getattr(extended, "_num_workers", 1) == 1


def agree(value: Any) -> Any:
    """Returns the first worker's value. On Ray, every worker must call this."""
    if (context := ray_context()) and context.get_world_size() > 1:
        from ray.train.collective import broadcast_from_rank_zero

        return broadcast_from_rank_zero(value)
    return value
