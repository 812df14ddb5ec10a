"""The two files that peft's `PeftModel.from_pretrained` reads."""

import json
import math
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

import safetensors.numpy

from tunebook.adapters.adapter import Adapter
from tunebook.adapters.layout import TEXT_ENCODER
from tunebook.core.errors import TunebookError

WEIGHTS = "adapter_model.safetensors"
CONFIG = "adapter_config.json"
# peft warns of config keys that it does not know, so the mark goes in the weights' metadata.
MARK = {"exported_by": "tunebook"}


def peft_files(adapter: Adapter) -> dict[str, bytes]:
    """File names and contents."""
    if count := sum(layer.startswith(TEXT_ENCODER) for layer in adapter.alphas):
        raise TunebookError(
            f"{adapter.name or 'the adapter'}: has {count} text-encoder layers, and a peft folder "
            'is for one model; use format "diffusers" or "kohya"'
        )
    config = {
        "peft_type": "LORA",
        "base_model_name_or_path": adapter.base_model,
        "inference_mode": True,
        **lora_config({layer: adapter.rank(layer) for layer in adapter.alphas}, adapter.alphas),
    }
    weights = {f"base_model.model.{key}": value for key, value in adapter.weights.items()}
    return {
        WEIGHTS: safetensors.numpy.save(weights, MARK),
        CONFIG: json.dumps(config, indent=2).encode() + b"\n",
    }


def lora_config(
    ranks: Mapping[str, int], alphas: Mapping[str, float], whole: bool = True
) -> dict[str, Any]:
    """Unless they are `whole`, its patterns match the ends of names."""
    start = "^" if whole else ""
    rank = Counter(ranks.values()).most_common(1)[0][0]
    alpha = Counter(alphas.values()).most_common(1)[0][0]
    # In a list, a name also matches the end of longer ones: `proj_out` would be in every block.
    is_safe = all("." in layer for layer in ranks)
    return {
        "target_modules": sorted(ranks) if is_safe else "|".join(map(re.escape, sorted(ranks))),
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": {start + re.escape(k): v for k, v in ranks.items() if v != rank},
        "alpha_pattern": {start + re.escape(k): v for k, v in alphas.items() if v != alpha},
    }


def alpha_of(config: Mapping[str, Any], layer: str, rank: int) -> float:
    """The alpha that gives a layer the scale that peft gives it."""
    patterns = config.get("alpha_pattern") or {}
    own = (v for key, v in patterns.items() if re.match(rf"(.*\.)?({key})$", layer))
    alpha = float(next(own, config.get("lora_alpha", 8)))
    return alpha * math.sqrt(rank) if config.get("use_rslora") else alpha
