"""Putting peft's LoRA layers into a frozen model."""

import re

import peft
import torch
from torch import nn

from tunebook.core.lora import A, B
from tunebook.core.protocols import Shapes, State


def layers(model: nn.Module) -> Shapes:
    """The weight shape of each layer that can have LoRA."""
    found = model.named_modules()
    return {
        name: tuple(m.weight.shape) for name, m in found if isinstance(m, nn.Linear | nn.Conv2d)
    }


def attach(model: nn.Module, state: State) -> dict[str, nn.Parameter]:
    """Freeze the model and add the adapter. Returns its float32 weights, in the model's order."""
    chosen = [name for name in layers(model) if name in state.alphas]
    ranks = {f"^{re.escape(name)}": len(state.weights[name + A]) for name in chosen}
    rank = next(iter(ranks.values()))
    config = peft.LoraConfig(
        r=rank,
        rank_pattern={name: own for name, own in ranks.items() if own != rank},
        # A pattern matches whole names; a list would let `proj_out` match in every block.
        target_modules="|".join(map(re.escape, chosen)),
    )
    peft.inject_adapter_in_model(config, model.requires_grad_(False))
    weights = {}
    for name in chosen:
        layer = model.get_submodule(name)
        assert isinstance(layer, peft.tuners.lora.LoraLayer)
        layer.scaling["default"] = state.alphas[name] / len(state.weights[name + A])
        for end, part in ((A, layer.lora_A["default"]), (B, layer.lora_B["default"])):
            values = torch.tensor(state.weights[name + end], device=part.weight.device)
            part.weight = weights[name + end] = nn.Parameter(values)
    return weights
