"""Putting peft's LoRA layers into a frozen model."""

import peft
import torch
from torch import nn

from tunebook.adapters.adapter import A, B
from tunebook.core.config import Settings
from tunebook.core.lora import initial_a, match_targets


def attach(model: nn.Module, settings: Settings) -> dict[str, nn.Parameter]:
    """Freeze the model and add the adapter. Returns the adapter's weights by name."""
    candidates = [name for name, m in model.named_modules() if isinstance(m, nn.Linear | nn.Conv2d)]
    layers = match_targets(candidates, settings.targets)
    config = peft.LoraConfig(r=settings.rank, lora_alpha=settings.alpha, target_modules=layers)
    peft.inject_adapter_in_model(config, model.requires_grad_(False))
    weights = {}
    for layer in layers:
        a = weights[layer + A] = model.get_parameter(f"{layer}.lora_A.default.weight")
        weights[layer + B] = model.get_parameter(f"{layer}.lora_B.default.weight")
        with torch.no_grad():
            a.copy_(torch.from_numpy(initial_a(settings.seed, layer, tuple(a.shape))))
    return weights
