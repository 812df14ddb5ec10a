"""The two files that peft's `PeftModel.from_pretrained` reads."""

import json
import re
from collections import Counter

import safetensors.numpy

from tunebook.adapters.adapter import A, Adapter

WEIGHTS = "adapter_model.safetensors"
CONFIG = "adapter_config.json"
# peft warns of config keys that it does not know, so the mark goes in the weights' metadata.
MARK = {"exported_by": "tunebook"}


def peft_files(adapter: Adapter) -> dict[str, bytes]:
    """File names and contents."""
    ranks = {layer: adapter.weights[layer + A].shape[0] for layer in adapter.alphas}
    rank = Counter(ranks.values()).most_common(1)[0][0]
    alpha = Counter(adapter.alphas.values()).most_common(1)[0][0]
    config = {
        "peft_type": "LORA",
        "base_model_name_or_path": adapter.base_model,
        "inference_mode": True,
        "target_modules": sorted(ranks),
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": {f"^{re.escape(k)}": v for k, v in ranks.items() if v != rank},
        "alpha_pattern": {f"^{re.escape(k)}": v for k, v in adapter.alphas.items() if v != alpha},
    }
    weights = {f"base_model.model.{key}": value for key, value in adapter.weights.items()}
    return {
        WEIGHTS: safetensors.numpy.save(weights, MARK),
        CONFIG: json.dumps(config, indent=2).encode() + b"\n",
    }
