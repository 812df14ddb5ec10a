"""Small models of a user's own, with their data and losses, on both frameworks."""

import random

import numpy as np
import torch
from torch import nn

import tunebook as tb

INPUTS = np.random.default_rng(0).standard_normal((22, 6), np.float32)
LABELS = (INPUTS[:, :3] + INPUTS[:, 3:]).argmax(1)
DATA = list(zip(INPUTS, LABELS, strict=True))


class Augmented:
    """Draws on every global generator as it is read."""

    def __len__(self):
        return len(DATA)

    def __getitem__(self, index):
        noise = torch.randn(6).numpy() + np.random.normal(size=6) + random.random()
        return INPUTS[index] + 0.1 * noise.astype(np.float32), LABELS[index]


def torch_model(seed=0, dropout=0.0, activation=nn.Tanh):
    torch.manual_seed(seed)
    layers = nn.Linear(6, 8, bias=False), nn.BatchNorm1d(8), activation(), nn.Dropout(dropout)
    return nn.Sequential(*layers, nn.Linear(8, 3))


def torch_loss(model, batch):
    inputs, labels = batch
    logits = model(inputs)
    losses = nn.functional.cross_entropy(logits, labels, reduction="none")
    return losses, {"accuracy": logits.argmax(1) == labels}


def torch_values(model):
    return {
        name: value.detach().float().cpu().numpy().copy()
        for name, value in model.state_dict().items()
    }


def mlx_model(seed=0, dropout=0.0):
    import tunebook.backends.mlx  # noqa: F401  # first, for its BLAS

    import mlx.core as mx  # isort: skip
    from mlx import nn  # isort: skip

    mx.random.seed(seed)
    layers = nn.Linear(6, 8, bias=False), nn.BatchNorm(8), nn.Tanh(), nn.Dropout(dropout)
    return nn.Sequential(*layers, nn.Linear(8, 3))


def mlx_loss(model, batch):
    from mlx import nn

    inputs, labels = batch
    logits = model(inputs)
    return nn.losses.cross_entropy(logits, labels), {"accuracy": logits.argmax(1) == labels}


def mlx_values(model):
    from mlx.utils import tree_flatten

    return {name: np.array(value) for name, value in tree_flatten(model.parameters())}


FRAMEWORKS = {
    "torch": (torch_model, torch_loss, torch_values),
    "mlx": (mlx_model, mlx_loss, mlx_values),
}


def assert_equal(ours, theirs):
    assert ours.keys() == theirs.keys()
    assert all(np.array_equal(ours[name], theirs[name]) for name in theirs)


def _texts():
    """Each text has a loss on its last few tokens, and the first on none."""
    chance, texts = np.random.default_rng(0), []
    for count in (0, 1, 11, 2, 9, 1, 11, 5, 3, 10):
        ids = chance.integers(0, 50, 12)
        texts.append({"input_ids": ids, "labels": np.where(np.arange(12) < 12 - count, -100, ids)})
    return texts


TEXTS = _texts()


def bigram():
    torch.manual_seed(0)
    return nn.Embedding(50, 50)


def weighted_loss(model, batch):
    logits, labels = model(batch["input_ids"])[:, :-1].float(), batch["labels"][:, 1:]
    counts = (labels != -100).sum(1)
    nats = nn.functional.cross_entropy(logits.mT, labels, reduction="none").sum(1)
    is_right = logits.gather(2, labels.clamp(min=0)[..., None])[..., 0] > 0
    right = (is_right & (labels != -100)).sum(1)
    means = (each / counts.clamp(min=1) for each in (nats, right))
    return tb.weighted(next(means), counts), {"accuracy": tb.weighted(next(means), counts)}
