"""DoRA, LoKr, dropout and an optimizer's own arguments on a user's model."""

import copy

import numpy as np
import peft
import pytest
import torch
import transformers
from prodigyopt import Prodigy
from torch import nn

import tunebook as tb
from tests import stock
from tests.custom.models import DATA, mlx_loss, mlx_model, mlx_values, torch_loss, torch_model
from tests.helpers import distance
from tunebook.backends import frameworks
from tunebook.training.streams import Purpose, seed_of

KINDS = pytest.mark.parametrize("kind", ["dora", "lokr"])
PICTURES = list(torch.randn(8, 3, 6, 6, generator=torch.Generator().manual_seed(0)))
TEXTS = list(torch.randint(0, 50, (8, 5), generator=torch.Generator().manual_seed(0)))
EXACT = {"schedule": "constant", "warmup_steps": 0, "max_grad_norm": 0, "precision": "float32"}


def convolutional():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 24, 3, 2), nn.Tanh(), nn.Flatten(), nn.Linear(96, 40))


def gpt2():
    torch.manual_seed(0)
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "vocab_size": 50, "n_positions": 8}
    dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0)
    return transformers.GPT2Model(transformers.GPT2Config(**sizes, **dropouts))


def outputs(model, batch):
    output = model(batch)
    return getattr(output, "last_hidden_state", output)


def loss(model, batch):
    return (outputs(model, batch) - 0.5).flatten(1)[:, ::3].square().mean(1)


def plain_loop(run, model, data, loss, optimizer):
    for step in range(1, run.config.steps + 1):
        batch = torch.utils.data.default_collate([data[at] for at in run.batch(step).indices])
        frameworks.seed_generators(seed_of(0, Purpose.FORWARD, (step - 1) * 4))
        losses = loss(model.train(), batch)
        losses = losses[0] if isinstance(losses, tuple) else losses
        assert run.batch(step).losses == pytest.approx(losses.tolist(), rel=1e-4)
        losses.mean().backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(
    ("make", "data", "settings"),
    [
        (convolutional, PICTURES, {"adapter": "dora"}),
        (convolutional, PICTURES, {"adapter": "lokr"}),
        (convolutional, PICTURES, {"adapter": "lokr", "lokr_factor": 2}),
        (convolutional, PICTURES, {"adapter": "lora", "lora_dropout": 0.4}),
        (convolutional, PICTURES, {"adapter": "dora", "lora_dropout": 0.4}),
        (gpt2, TEXTS, {"adapter": "dora", "lora_dropout": 0.4, "targets": ["c_attn", "c_fc"]}),
    ],
)
def test_training_is_pefts_and_the_model_saves_merged(train, tmp_path, make, data, settings):
    settings = {"targets": ["0", "3"], "rank": 2, "alpha": 5, "learning_rate": 0.02} | settings
    run = train(model := make(), data, loss, steps=4, **settings, **EXACT)
    weights = stock.add_adapter(theirs := make(), run.config, settings["targets"])
    plain_loop(run, theirs, data, loss, torch.optim.AdamW(weights.values(), 0.02))
    assert distance(run.adapter().weights, stock.as_stored(weights)) < 1e-3

    batch = torch.stack(data)
    expected = outputs(theirs.eval(), batch)
    (merged := make()).load_state_dict(model.state_dict())
    run.load_into(loaded := make())
    exported = run.export(tmp_path / "export")
    for each in (model, merged, loaded, peft.PeftModel.from_pretrained(make(), exported)):
        assert torch.allclose(outputs(each.eval(), batch), expected, atol=1e-3)


@KINDS
def test_a_run_goes_on_and_branches_exactly(train, tmp_path, kind):
    settings = {"adapter": kind, "lora_dropout": 0.2, "targets": ["0", "3"], **EXACT}
    straight = train(model := convolutional(), PICTURES, loss, "straight", **settings)
    train(convolutional(), PICTURES, loss, steps=3, **settings)
    resumed = train(convolutional(), PICTURES, loss, **settings)
    branch = straight.branch(5, tmp_path / "branch", model=model, progress=False)
    for run in (resumed, branch):
        assert distance(run.adapter().weights, straight.adapter().weights) == 0
    assert straight.at(5).layer_norms.keys() == {"0", "3"}


@KINDS
def test_a_model_in_evaluation_mode_drops_nothing_and_takes_other_weights(train, kind):
    model, batch = convolutional().eval(), torch.stack(PICTURES)
    other = copy.deepcopy(model)
    train(model, PICTURES, loss, adapter=kind, lora_dropout=0.5, targets=["0", "3"])
    assert torch.equal(model(batch), model(batch))
    assert model[0](batch).is_contiguous()
    assert torch.allclose(model[0](batch[0]), model[0](batch)[0], atol=1e-6)
    nn.init.normal_(other[3].weight)
    model.load_state_dict(other.state_dict())
    assert torch.allclose(model(batch), other(batch), atol=1e-5)


def test_a_dora_is_compared_on_the_model_that_it_trained(train):
    run = train(model := convolutional(), PICTURES, loss, adapter="dora", targets=["0", "3"])
    adapters = run.adapter(4), run.adapter(8)
    assert tb.diff(*adapters, base=model).total == tb.diff(*adapters, base=convolutional()).total


def test_lokr_on_conv1d_layers_loads_in_peft_which_has_no_such_layer(train, tmp_path):
    run = train(model := gpt2(), TEXTS, loss, adapter="lokr", targets=["c_attn"], learning_rate=0.1)
    theirs, batch = peft.PeftModel.from_pretrained(gpt2(), run.export(tmp_path / "out")), TEXTS[0]
    assert torch.allclose(outputs(theirs, batch), outputs(model.eval(), batch), atol=1e-5)
    assert not torch.allclose(outputs(gpt2(), batch), outputs(model, batch), atol=1e-2)


def test_dora_trains_a_layer_that_starts_at_zero(train):
    model = convolutional()
    nn.init.zeros_(model[3].weight)
    run = train(model, PICTURES, loss, adapter="dora", targets=["3"], learning_rate=0.01, **EXACT)
    assert run.metrics()["loss"][-1] < 0.9 * run.metrics()["loss"][0]


@KINDS
@pytest.mark.parametrize("bits", [4, 16])
def test_narrow_weights_learn_as_whole_ones_do(train, kind, bits):
    from bitsandbytes.nn import Linear4bit

    torch.manual_seed(0)
    whole, data = nn.Sequential(nn.Linear(64, 64)), list(torch.randn(8, 64))
    narrow = copy.deepcopy(whole).bfloat16()
    if bits == 4:
        narrow[0] = Linear4bit(64, 64, compute_dtype=torch.float32, quant_type="nf4")
        narrow.load_state_dict(whole.state_dict())
        narrow.to("cpu")

    def widened(model, batch):
        return loss(lambda x: model(x.to(model[0].bias.dtype)).float(), batch)

    settings = {"adapter": kind, "targets": ["0"], "learning_rate": 0.02, **EXACT}
    curves = [
        train(model, data, widened, name, **settings).metrics()["loss"]
        for name, model in (("whole", whole), ("narrow", narrow))
    ]
    assert curves[1] == pytest.approx(curves[0], rel=0.15)
    assert curves[1][-1] < 0.9 * curves[1][0]


ADVISED = {"use_bias_correction": True, "safeguard_warmup": True}


@pytest.mark.parametrize(
    ("name", "rate", "arguments", "make"),
    [
        ("adamw", 0.01, {"eps": 0.1}, torch.optim.AdamW),
        ("prodigy", 1, {"d_coef": 30, "d0": 1e-3} | ADVISED, Prodigy),
        ("adafactor", 0.05, {"scale_parameter": True, "relative_step": False}, None),
        ("adafactor", None, {"relative_step": True, "scale_parameter": False}, None),
    ],
)
def test_an_optimizer_gets_its_own_arguments(train, name, rate, arguments, make):
    settings = {"optimizer": name, "optimizer_args": arguments, "learning_rate": rate, **EXACT}
    train(steps=3, **settings)
    run, model = train(**settings), torch_model()
    make = make or transformers.Adafactor
    optimizer = make(model.parameters(), lr=rate, weight_decay=0.01, **arguments)
    plain_loop(run, model, DATA, torch_loss, optimizer)


def test_a_branch_changes_an_argument_and_keeps_the_optimizers_state(train, tmp_path):
    arguments = {"d_coef": 2, "d0": 1e-3} | ADVISED
    run = train(model := torch_model(), optimizer="prodigy", optimizer_args=arguments, **EXACT)
    branch = run.branch(3, tmp_path / "bold", optimizer_args=arguments | {"d_coef": 50})
    theirs = Prodigy((other := torch_model()).parameters(), weight_decay=0.01, **arguments)

    def change(optimizer, *_):
        if optimizer.param_groups[0]["k"] == 3:
            optimizer.param_groups[0]["d_coef"] = 50

    theirs.register_step_pre_hook(change)
    plain_loop(branch, other, DATA, torch_loss, theirs)
    assert not np.allclose(branch.metrics()["loss"], run.metrics()["loss"])
    plain = run.branch(3, tmp_path / "adamw", optimizer="adamw", learning_rate=0.01, model=model)
    assert plain.config.optimizer_args is None


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"adapter": "dora"}, "adapter needs `targets`"),
        ({"optimizer_args": {"d_coef": 2}}, 'adamw has no "d_coef"; it takes eps'),
        ({"optimizer_args": {"weight_decay": 0}}, "is a setting of its own"),
        ({"optimizer_args": {"eps": "tiny"}}, "optimizer_args: eps: Input should be"),
        ({"optimizer_args": {"eps": 1}, "optimizer": torch.optim.SGD}, "is for a named optimizer"),
    ],
)
def test_settings_that_cannot_apply_are_refused(train, settings, cause):
    with pytest.raises(tb.TunebookError, match=cause):
        train(**settings)


@pytest.mark.slow
@pytest.mark.xdist_group("mlx")
def test_adamw_takes_eps_on_mlx_too(train):
    """With an eps far above the gradient, a first step is the gradient times the rate over eps."""
    settings = {"optimizer_args": {"eps": 1e3}, "learning_rate": 100, "weight_decay": 0, **EXACT}
    before = mlx_values(model := mlx_model())
    run = train(model, loss=mlx_loss, steps=1, **settings)
    after = mlx_values(model)
    moved = sum(
        np.square(value - before[k]).sum() for k, value in after.items() if "running" not in k
    )
    assert moved**0.5 == pytest.approx(0.1 * run.metrics()["grad_norm"][0], rel=0.01)


def test_an_mlx_model_is_refused_another_kind(train):
    with pytest.raises(tb.TunebookError, match='adapter = "lokr" needs a torch model'):
        train(mlx_model(), loss=mlx_loss, adapter="lokr", targets=["layers.0"])
