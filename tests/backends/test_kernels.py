"""Models with an operation that has no deterministic kernel train, and their runs say so."""

import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional

import tunebook as tb

pytestmark = pytest.mark.filterwarnings("ignore::tunebook.TunebookWarning")
DATA = list(torch.randn(6, 2, 7, 7, generator=torch.Generator().manual_seed(0)))
STEPS = 4


@pytest.fixture(autouse=True)
def device(pytestconfig):
    """Tunebook asks only CUDA for deterministic kernels. On a CPU the test asks, as a user may."""
    device = pytestconfig.getoption("device")
    torch.use_deterministic_algorithms(device == "cpu")
    yield device
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def train(tmp_path, device):
    def run(model, loss, name="run", data=DATA, **changes):
        values = {"steps": STEPS, "batch_size": len(data), "checkpoint_every": 2, "device": device}
        values |= {"precision": "float32", "learning_rate": 0.1, "max_grad_norm": 0}
        values |= {"schedule": "constant", "warmup_steps": 0, "progress": False}
        values["optimizer"] = lambda weights: torch.optim.SGD(weights, lr=0.1)
        return tb.train(model, data, loss, out=tmp_path / name, **values | changes)

    return run


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.BatchNorm2d(2), nn.Conv2d(2, 3, 1))


def plain(x):
    return x


def unpool(x):
    pooled, indices = functional.max_pool2d(x, 2, return_indices=True)
    return functional.max_unpool2d(pooled, indices, 2, output_size=x.shape)


def put(x):
    return x.clone().put_(torch.tensor([0], device=x.device), x.new_ones(1))


class PutInBackward(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        first = torch.tensor([0], device=gradient.device)
        return gradient.clone().put_(first, gradient.flatten()[:1])


def ctc(x):
    frames = x.flatten(2).permute(2, 0, 1).log_softmax(2)
    labels = torch.tensor([[1, 2, 1]] * len(x), device=x.device)
    losses = functional.ctc_loss(frames, labels, [49] * len(x), [3] * len(x), reduction="none")
    return losses[:, None] / 40


def warp(x):
    return functional.grid_sample(x, x[:, :2].permute(0, 2, 3, 1).tanh(), align_corners=False)


def loss_of(operation):
    return lambda model, batch: operation(model(batch)).square().flatten(1).mean(1)


@pytest.mark.parametrize(
    ("operation", "named", "devices"),
    [
        (unpool, "max_unpool", "cpu cuda"),
        (PutInBackward.apply, "put_", "cpu cuda"),
        (ctc, "ctc_loss", "cuda"),
        (warp, "grid_sampler", "cuda"),
        (nn.AdaptiveAvgPool2d(3), "adaptive_avg_pool", "cuda"),
        (nn.AdaptiveMaxPool2d(3), "adaptive_max_pool", "cuda"),
    ],
    ids=["unpool", "backward", "ctc", "grid_sample", "average_pool", "max_pool"],
)
def test_it_trains_as_a_plain_loop_does_and_names_the_operation(
    train, device, operation, named, devices
):
    run = train(model := network(), loss_of(operation))
    step = run.at(3)

    torch.use_deterministic_algorithms(False)
    expected = network()
    optimizer = torch.optim.SGD(expected.parameters(), lr=0.1)
    losses = []
    for _ in range(STEPS):
        optimizer.zero_grad()
        (loss := loss_of(operation)(expected, torch.stack(DATA)).mean()).backward()
        optimizer.step()
        losses.append(loss.item())
    # BatchNorm's statistics are among these, so the pass that failed has left no trace.
    torch.testing.assert_close(model.cpu().state_dict(), expected.state_dict(), atol=1e-4, rtol=0)
    assert step.losses.mean() == pytest.approx(losses[2], rel=1e-3)
    said = [line for line in run.status.message.splitlines() if "not exact to the bit" in line]
    assert [named in line for line in said] == [True] * devices.count(device[:4])


def test_a_resume_that_never_meets_the_operation_still_says_so(train, at_step, tmp_path):
    def loss(model, batch):
        is_early = model.training and model[0].num_batches_tracked == 1
        return loss_of(put if is_early else plain)(model, batch)

    for step in (3, 5):
        at_step(step, lambda: tb.Run(tmp_path / "run").stop(wait=False))
    for reached in (3, 5, 6):
        with pytest.warns(tb.TunebookWarning, match="not exact to the bit, because put_"):
            run = train(network(), loss, steps=6)
        assert run.status.step == reached
    assert "because put_" in tb.Run(run.folder).status.message


def test_an_optimizer_with_such_an_operation_updates_once_a_step(train):
    class Descent(torch.optim.SGD):
        def step(self):
            super().step()
            put(self.param_groups[0]["params"][0].detach())

    run = train(model := network(), loss_of(plain), optimizer=lambda each: Descent(each, lr=0.1))
    train(expected := network(), loss_of(plain), "plain")
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), atol=0, rtol=0)
    assert "not exact to the bit, because put_" in run.status.message


def test_one_in_evaluation_or_sampling_leaves_training_deterministic(train):
    warned_only, had_cudnn = set(), set()

    def loss(model, batch):
        if model.training:
            warned_only.add(torch.is_deterministic_algorithms_warn_only_enabled())
        else:
            had_cudnn.add(torch.backends.cuda.cudnn_sdp_enabled())
        return loss_of(plain if model.training else unpool)(model, batch)

    run = train(network(), loss, sample=lambda model: str(put(model[1].bias)), evaluate_every=1)
    assert warned_only == had_cudnn == {False}
    assert torch.backends.cuda.cudnn_sdp_enabled()
    assert "because max_unpool" in run.status.message
    assert "because put_" in run.status.message
    assert "not exact" not in run.status.message


def test_the_models_own_warning_is_shown_and_not_at_every_step(train):
    def loss(model, batch):
        warnings.warn("my own", stacklevel=1)
        return loss_of(put)(model, batch)

    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("default")
        train(network(), loss, steps=12, checkpoint_every=12, evaluate_every=0)
    messages = [str(each.message) for each in shown]
    assert 1 <= messages.count("my own") < 6
    assert not [each for each in messages if "warn_only" in each]


def test_fused_attention_still_resumes_to_the_bit(train, device, at_step, tmp_path):
    """On CUDA, its usual backward pass sums a long sequence in an order that varies."""
    length, precision = (8, "float32") if device == "cpu" else (2048, "bfloat16")
    data = list(torch.randn(2, length, 128, generator=torch.Generator().manual_seed(0)))

    def attention():
        torch.manual_seed(0)
        return nn.TransformerEncoderLayer(128, 2, 32, batch_first=True)

    values = {"data": data, "precision": precision, "evaluate_every": 1}
    train(straight := attention(), loss_of(torch.sin), "straight", **values)
    at_step(2, lambda: tb.Run(tmp_path / "run").stop(wait=False))
    assert train(attention(), loss_of(torch.sin), **values).status.step == 2
    run = train(resumed := attention(), loss_of(torch.sin), **values)
    torch.testing.assert_close(resumed.state_dict(), straight.state_dict(), atol=0, rtol=0)
    assert "deterministic" not in run.status.message


def test_the_second_pass_finds_a_grown_cache_and_its_length_in_step(train):
    class Cached(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers, self.width = network(), 1
            self.layers.register_buffer("table", torch.ones(1), persistent=False)

        def forward(self, x):
            if x.shape[-1] > self.width:
                self.width = x.shape[-1]
                self.layers.table = torch.arange(self.width, device=x.device)
            return self.layers(x) * self.layers.table

    run = train(Cached(), loss := loss_of(unpool), steps=1, evaluate_every=0)
    torch.use_deterministic_algorithms(False)
    expected = loss(Cached(), torch.stack(DATA)).mean().item()
    assert run.metrics()["loss"][0] == pytest.approx(expected, rel=1e-3)
