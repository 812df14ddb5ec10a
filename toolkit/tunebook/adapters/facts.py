"""Checks of what a checkpoint's safetensors file says of itself."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from pydantic import BaseModel, ConfigDict, FiniteFloat, ValidationError

from tunebook.training.lora import A, B
from tunebook.training.task import Arrays


class _Facts(BaseModel):
    model_config = ConfigDict(strict=True)

    base_model: str
    alphas: dict[str, FiniteFloat]
    family: str | None = None
    trigger: str = ""
    peft: dict[str, Any] = {}
    caveat: str = ""


def parse_facts(text: str, newest_format: int) -> dict[str, Any]:
    """Returns the facts in the metadata. Raises ValueError if one is missing or of another type.
    Of a newer format, only its number is checked."""
    try:
        facts = json.loads(text)
        if facts["format"] <= newest_format:
            _Facts.model_validate(facts)
    except ValidationError as error:
        raise ValueError(f"its metadata has a wrong {error.errors()[0]['loc'][0]}") from error
    except (RecursionError, KeyError, TypeError) as error:
        raise ValueError("its metadata is not Tunebook's") from error
    return dict(facts)


def check_pairs(weights: Arrays, alphas: Mapping[str, float]) -> None:
    """Raises ValueError unless each layer has two finite weights that multiply."""
    for layer in alphas:
        down, up = weights.get(layer + A), weights.get(layer + B)
        if down is None or up is None:
            raise ValueError(f"weights are missing or unknown, such as those of {layer}")
        if min(down.ndim, up.ndim) < 2 or not down.size or not up.size or up[0].size != len(down):
            raise ValueError(
                f"{layer} has weights of {down.shape} and {up.shape}, which do not fit"
            )
        if not all(each.dtype.kind == "f" and np.isfinite(each).all() for each in (down, up)):
            raise ValueError(f"the weights of {layer} are not finite floats")
