"""Putting an existing adapter on a model, to train on from it or to draw with it."""

import hashlib

from tunebook.adapters.adapter import Adapter
from tunebook.adapters.names import TEXT_ENCODER
from tunebook.core.errors import TunebookError
from tunebook.core.lora import A, B, fitted
from tunebook.core.protocols import Shapes, State


def fingerprint(adapter: Adapter) -> str:
    return hashlib.sha256(Adapter(adapter.weights, adapter.alphas, "").to_bytes()).hexdigest()


def overlay(state: State, start: Adapter, shapes: Shapes, path: str, warnings: list[str]) -> State:
    """The adapter's layers keep their own rank and alpha."""
    alphas = {k: alpha for k, alpha in start.alphas.items() if not k.startswith(TEXT_ENCODER)}
    if not alphas:
        raise TunebookError(f"{path}: has only text-encoder layers, which are not trained")
    if left := len(start.alphas) - len(alphas):
        warnings.append(f"{path}: its {left} text-encoder layers are neither used nor kept")
    if start.biases:
        warnings.append(
            f"{path}: its changes to {len(start.biases)} biases are neither used nor kept"
        )
    weights = {layer + end: start.weights[layer + end] for layer in alphas for end in (A, B)}
    return State(state.weights | fitted(weights, shapes, path), {}, state.alphas | alphas)
