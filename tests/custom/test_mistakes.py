"""What a user is told when their arguments or their functions are wrong."""

import collections

import numpy as np
import pytest
import torch

import tunebook as tb
from tests.custom.models import DATA, torch_loss, torch_model
from tunebook.backends.torch import framework
from tunebook.custom.data import stacked


def test_a_mistake_in_the_loss_shows_the_line_the_step_and_the_examples(train, tmp_path):
    indices = train(name="straight").batch(3).indices
    calls = iter(range(1, 9))

    def loss(model, batch):
        if next(calls) == 3:
            model(batch[0].T)
        return torch_loss(model, batch)

    with pytest.raises(tb.TunebookError) as raised:
        train(loss=loss, evaluate_every=0)
    message = tb.Run(tmp_path / "run").status.message
    assert message == str(raised.value)
    assert message.startswith(f"step 3: `loss` failed on examples {', '.join(map(str, indices))}:")
    assert "in loss\n    model(batch[0].T)" in message
    assert "RuntimeError: mat1 and mat2" in message
    assert "site-packages" not in message
    assert isinstance(raised.value.__cause__, RuntimeError)


class Faulty(list):
    def __getitem__(self, index):
        return DATA[index] if index != 7 else {}["picture"]


def giving(change):
    return {"loss": lambda model, batch: change(torch_loss(model, batch)[0])}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model": "gpt2"}, "model should be a torch.nn.Module or an mlx.nn.Module, not a str"),
        ({"model": torch_model().requires_grad_(False)}, "no trainable weights"),
        ({"model": torch.nn.LazyLinear(3)}, "has no values yet"),
        ({"data": []}, "`data` has no examples"),
        ({"data": torch.utils.data.DataLoader(DATA)}, "not a DataLoader; give its `dataset`"),
        ({"held_out": "photos"}, "`held_out` should be a list or a dataset"),
        (
            {"data": Faulty(DATA)},
            r"(?s)before step 1: `data` failed on example 7:.*KeyError: 'picture'",
        ),
        ({"data": [np.ones(n) for n in range(1, 9)]}, "(?s)`collate` failed.*give a `collate`"),
        ({"loss": None}, "`loss` should be a function"),
        (giving(lambda losses: losses.sum().item()), "it gave a float"),
        (giving(lambda losses: losses[:, None] * losses), r"the shape \(4, 4\) for 4 examples"),
        (giving(lambda losses: losses.detach()), "(?s)step 1: .*has no gradient"),
        (giving(lambda losses: (losses, {"step": 1})), "a metric cannot be called 'step'"),
        (giving(lambda losses: losses / 0), "step 0: the evaluation loss .* are example 0, "),
        ({"sample": lambda model: None}, "(?s)step 0: `sample` failed.*it gave a NoneType"),
        (
            {"show": lambda example: example[0]},
            r"(?s)step 1: `show` failed on example .*shape \(6,\)",
        ),
        ({"optimizer": torch.optim.SGD(torch_model().parameters())}, "should be a function"),
        ({"optimizer": lambda _: torch.optim.SGD(torch_model().parameters())}, "not in the model"),
        ({"rank": 4}, "rank and alpha are for LoRA"),
        ({"targets": "5"}, 'LoRA target "5" matches no layer'),
        ({"lr": 0.1}, 'unknown key "lr"; here it is "learning_rate"'),
        ({"epochs": 3}, "steps and epochs both"),
        ({"steps": 0}, "steps: Input should be greater"),
        ({"shard": True}, "shard does not apply"),
    ],
)
def test_a_mistake_is_named(train, changes, cause):
    with pytest.raises(tb.TunebookError, match=cause):
        train(**changes)


def two_rates(model):
    return torch.optim.SGD(
        [{"params": model[:4].parameters()}, {"params": model[4].parameters(), "lr": 0.2}], lr=0.1
    )


@pytest.mark.parametrize(
    ("changes", "said", "rate"),
    [
        (
            {"optimizer": lambda p: torch.optim.SGD(p, lr=0.1), "learning_rate": 0.3},
            "replaces",
            0.3,
        ),
        ({"optimizer": two_rates, "learning_rate": 0.3}, "learning_rate has no effect", 0.1),
        ({"optimizer": torch.optim.SGD, "weight_decay": 0.1}, "weight_decay has no effect", 1e-3),
        ({"optimizer": lambda p: torch.optim.SGD(p[1:])}, "stay as they are:\n  0.weight", 1e-3),
        ({"preview_every": 2}, "there is no `sample` function", 1e-3),
    ],
)
def test_a_setting_that_gives_way_to_another_is_warned_of(train, changes, said, rate):
    with pytest.warns(tb.TunebookWarning, match=said):
        run = train(steps=1, **changes)
    assert run.metrics()["learning_rate"].tolist() == [rate]


def test_examples_are_stacked_in_their_own_form():
    pair = collections.namedtuple("pair", "left right")
    example = {
        "ids": [1, 2, 3],
        "target": 0.5,
        "text": "a",
        "both": pair(np.ones(2, "f4"), [torch.ones(1), 7]),
    }
    batch = stacked([example, example], framework.stack)
    assert (batch["ids"].tolist(), batch["text"]) == ([[1, 2, 3]] * 2, ["a", "a"])
    assert (batch["ids"].dtype, batch["target"].dtype) == (torch.int64, torch.float32)
    assert [tuple(each.shape) for each in (batch["both"].left, *batch["both"].right)] == [
        (2, 2),
        (2, 1),
        (2,),
    ]
