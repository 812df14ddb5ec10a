"""tb.train beside a plain loop over the same batches."""

import copy
import functools

import numpy as np
import peft
import pytest
import torch
import transformers

import tunebook as tb
from tests.custom.models import (
    DATA,
    INPUTS,
    LABELS,
    mlx_loss,
    mlx_model,
    mlx_values,
    torch_loss,
    torch_model,
    torch_values,
)
from tests.helpers import ON_MLX, distance

TOKENS = [{"input_ids": row.tolist()} for row in np.random.default_rng(0).integers(0, 50, (9, 7))]


def by_hand(run, model, optimizer, limit=None, autocast=False):
    losses, accuracies = [], []
    for step in run.metrics()["step"]:
        rows = run.batch(step).indices

        def closure(rows=rows):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.bfloat16, autocast):
                own, named = torch_loss(
                    model, (torch.tensor(INPUTS[rows]), torch.tensor(LABELS[rows]))
                )
            own.mean().backward()
            if limit:
                torch.nn.utils.clip_grad_norm_(model.parameters(), limit)
            return own.detach(), named["accuracy"].float().mean().item()

        own, accuracy = closure()
        is_searching = isinstance(optimizer, torch.optim.LBFGS)
        optimizer.step(*[lambda: closure()[0].mean()] * is_searching)
        losses.append(own.float().numpy())
        accuracies.append(accuracy)
    return np.array(losses), accuracies


def grouped(model):
    head = {"params": model[4].parameters(), "lr": 0.2, "weight_decay": 0.1}
    return torch.optim.SGD([{"params": model[:4].parameters()}, head], lr=0.05, momentum=0.9)


OPTIMIZERS = {
    "default": (None, lambda model: torch.optim.AdamW(model.parameters(), lr=1e-3)),
    "groups": (grouped, grouped),
    "class": (torch.optim.Adafactor, lambda model: torch.optim.Adafactor(model.parameters())),
    "closure": (
        functools.partial(torch.optim.LBFGS, lr=0.1, max_iter=2),
        lambda model: torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=2),
    ),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_torch_gives_the_losses_and_weights_of_a_plain_loop_through_a_resume(train, name):
    ours, theirs = OPTIMIZERS[name]
    train(steps=3, optimizer=ours, max_grad_norm=0.5)
    run = train(model := torch_model(), optimizer=ours, max_grad_norm=0.5)
    losses, accuracies = by_hand(run, plain := torch_model(), theirs(plain), limit=0.5)
    assert run.metrics()["example_loss"] == pytest.approx(losses, rel=1e-4)
    assert run.metrics()["accuracy"].tolist() == accuracies
    assert distance(torch_values(model), torch_values(plain)) < 1e-6
    assert distance(torch_values(run.load_into(torch_model())), torch_values(model)) == 0
    assert distance(torch_values(torch_model()), torch_values(model)) > 1e-2


def test_every_example_is_seen_once_in_an_epoch_and_held_out_ones_never(train):
    run = train(model := torch_model(), DATA[:16], held_out=DATA[16:], evaluate_every=8)
    for first in (1, 5):
        assert sorted(i for s in range(first, first + 4) for i in run.batch(s).indices) == [
            *range(16)
        ]
    losses, named = torch_loss(model.eval(), (torch.tensor(INPUTS[16:]), torch.tensor(LABELS[16:])))
    assert run.held_out_loss()[8] == pytest.approx(losses.mean().item(), rel=1e-6)
    assert run.dataframe()["held_out_accuracy"][8] == pytest.approx(
        named["accuracy"].float().mean()
    )


def test_bfloat16_is_autocast(train):
    run = train(model := torch_model(), precision="bfloat16", optimizer=grouped)
    losses, _ = by_hand(run, plain := torch_model(), grouped(plain), autocast=True)
    assert run.metrics()["example_loss"] == pytest.approx(losses, rel=1e-5)
    assert distance(torch_values(model), torch_values(plain)) < 1e-6
    assert run.fixed_loss()[0] != train(name="wide").fixed_loss()[0]


def test_accumulation_changes_nothing_and_a_single_number_trains_alike(train):
    def linear():
        torch.manual_seed(0)
        return torch.nn.Linear(6, 3)

    train(whole := linear(), name="whole")
    with pytest.warns(tb.TunebookWarning, match=r"one number for a whole batch.*no ranking"):
        run = train(cut := linear(), loss=lambda *a: torch_loss(*a)[0].mean(), micro_batch_size=3)
    assert distance(torch_values(cut), torch_values(whole)) < 1e-6
    assert "no ranking" in run.status.message
    with pytest.raises(tb.TunebookError, match="cannot be ranked"):
        run.ranking()


def test_a_schedule_scales_every_group(train):
    run = train(model := torch_model(), optimizer=grouped, schedule="cosine")
    optimizer = grouped(plain := torch_model())
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 8)
    optimizer.register_step_post_hook(lambda *_: schedule.step())
    by_hand(run, plain, optimizer)
    assert distance(torch_values(model), torch_values(plain)) < 1e-6


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=ON_MLX) for n in ("default", "groups", "schedule")]
)
def test_mlx_gives_the_losses_and_weights_of_a_plain_loop_through_a_resume(train, name):
    plain = mlx_model()
    import mlx.core as mx
    from mlx import nn, optimizers

    make = {
        "default": lambda: optimizers.AdamW(1e-3, bias_correction=True),
        "groups": lambda: optimizers.MultiOptimizer(
            [optimizers.SGD(0.1, 0.9), optimizers.Lion(0.01)], [lambda _, weight: weight.ndim > 1]
        ),
        "schedule": lambda: optimizers.Adam(optimizers.cosine_decay(0.1, 8)),
    }[name]
    options = {"loss": mlx_loss, "optimizer": None if name == "default" else make}
    train(mlx_model(), steps=3, **options)
    run, optimizer = train(model := mlx_model(), **options), make()
    for step, logged in enumerate(run.metrics()["example_loss"], 1):
        rows = run.batch(step).indices

        def mean(batch):
            losses = mlx_loss(plain, batch)[0]
            return losses.mean(), losses

        (_, losses), gradients = nn.value_and_grad(plain, mean)(
            (mx.array(INPUTS[rows]), mx.array(LABELS[rows]))
        )
        optimizer.update(plain, gradients)
        assert logged == pytest.approx(np.array(losses), rel=1e-5)
    assert run.metrics()["learning_rate"][-1] == pytest.approx(optimizer.learning_rate.item())
    assert distance(mlx_values(model), mlx_values(plain)) < 1e-6
    assert distance(mlx_values(run.load_into(mlx_model())), mlx_values(model)) == 0


@pytest.mark.parametrize(
    "precision", [pytest.param(n, marks=ON_MLX) for n in ("float32", "bfloat16")]
)
def test_lora_on_mlx_is_the_update_that_its_adapter_says(train, precision):
    options = {"targets": ["layers.4"], "rank": 2, "alpha": 6, "learning_rate": 0.05}
    run = train(model := mlx_model(), loss=mlx_loss, precision=precision, **options)
    import mlx.core as mx

    a, b = (run.adapter().weights[f"layers.4.lora_{end}.weight"] for end in "AB")
    merged, hidden = mlx_model().layers[4], mx.random.normal((5, 8))
    merged.weight += mx.array(3 * b @ a)
    for trained in (model, run.load_into(mlx_model())):
        assert np.allclose(trained.layers[4](hidden), merged(hidden), atol=1e-5)
    assert np.array_equal(model.layers[0].weight, mlx_model().layers[0].weight)
    assert run.fixed_loss()[8] < run.fixed_loss()[0]


def language_model(kind, dtype=torch.float32):
    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"bos_token_id": 0, "eos_token_id": 0}
    if kind == "gpt2":
        config = transformers.GPT2Config(**sizes, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    else:
        config = transformers.LlamaConfig(**sizes, intermediate_size=24)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def token_loss(model, batch):
    ids = batch["input_ids"]
    logits = model(ids).logits[:, :-1].float().transpose(1, 2)
    return torch.nn.functional.cross_entropy(logits, ids[:, 1:], reduction="none").mean(1)


def logits(model):
    return model.eval()(torch.tensor([TOKENS[0]["input_ids"]])).logits.detach().float().numpy()


@pytest.mark.parametrize(
    ("kind", "targets", "dtype"),
    [
        ("gpt2", ["c_attn", "mlp.c_proj"], torch.float32),
        ("llama", ["q_proj", "down_proj"], torch.float32),
        ("llama", ["q_proj", "down_proj"], torch.bfloat16),
    ],
)
def test_lora_trains_as_peft_does_and_its_export_gives_the_same_logits(
    train, tmp_path, kind, targets, dtype
):
    base, rounding = language_model(kind, dtype), 1e-5 if dtype == torch.float32 else 2e-3
    options = {
        "targets": targets,
        "rank": 4,
        "alpha": 8,
        "learning_rate": 0.02,
        "checkpoint_every": 1,
    }
    run = train(model := copy.deepcopy(base), TOKENS, token_loss, **options)
    loaded = peft.PeftModel.from_pretrained(copy.deepcopy(base), run.export(tmp_path / "last"))
    assert logits(loaded) == pytest.approx(logits(model), abs=rounding)
    model.save_pretrained(tmp_path / "merged")
    assert logits(type(base).from_pretrained(tmp_path / "merged")) == pytest.approx(
        logits(model), abs=rounding
    )
    assert np.abs(logits(base) - logits(model)).max() > 3 * rounding

    # After one step, both go on with plain gradient descent, which has no state to carry over.
    options |= {"optimizer": torch.optim.SGD, "learning_rate": 0.5}
    run = train(copy.deepcopy(base), TOKENS, token_loss, "sgd", **options)
    first = run.export(tmp_path / "first", step=1)
    theirs = peft.PeftModel.from_pretrained(copy.deepcopy(base), first, is_trainable=True)
    optimizer = torch.optim.SGD(theirs.parameters(), lr=0.5)
    for step in range(2, 9):
        ids = torch.tensor([TOKENS[index]["input_ids"] for index in run.batch(step).indices])
        (losses := token_loss(theirs, {"input_ids": ids})).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        assert run.batch(step).losses == pytest.approx(losses.detach().numpy(), rel=rounding)


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(r=2, target_modules=["q_proj"], use_dora=True, modules_to_save=["lm_head"]),
        peft.LoKrConfig(r=2, target_modules=["v_proj"]),
    ],
    ids=["DoRA", "LoKr"],
)
def test_a_model_that_peft_has_wrapped_trains_resumes_and_exports(train, tmp_path, config):
    def wrapped():
        return peft.get_peft_model(language_model("llama"), config)

    train(wrapped(), TOKENS, token_loss, learning_rate=0.02, steps=3)
    run = train(model := wrapped(), TOKENS, token_loss, learning_rate=0.02)
    assert run.adapter().weights.keys() == {
        k for k, v in model.named_parameters() if v.requires_grad
    }
    assert run.fixed_loss()[8] < run.fixed_loss()[0]
    loaded = peft.PeftModel.from_pretrained(language_model("llama"), run.export(tmp_path / "out"))
    assert logits(loaded) == pytest.approx(logits(model), abs=1e-6)


def test_lora_reaches_torchs_own_encoder_layer_in_evaluation_too(train):
    torch.manual_seed(0)
    model = torch.nn.TransformerEncoderLayer(6, 2, 8, dropout=0, batch_first=True)
    data = [INPUTS[at : at + 3] for at in range(8)]
    run = train(
        model,
        data,
        lambda m, x: (m(x) + x).square().mean((1, 2)),
        targets="linear1",
        learning_rate=0.05,
    )
    assert run.fixed_loss()[8] < 0.95 * run.fixed_loss()[0]
    with pytest.raises(tb.TunebookError, match=r'"out_proj" matches no layer.*LoRA goes on'):
        train(model, data, name="other", targets="out_proj")


@pytest.mark.parametrize("precision", [pytest.param("bfloat16", marks=ON_MLX)])
def test_lora_on_mlx_finds_a_layer_in_a_dict_and_keeps_its_attributes(train, precision):
    mlx_model()
    from mlx import nn, optimizers

    class Heads(nn.Module):
        def __init__(self):
            super().__init__()
            self.heads = {"0": nn.Linear(6, 3), "1": nn.Linear(6, 3)}

        def __call__(self, inputs):
            return self.heads["1"](inputs.astype(self.heads["1"].weight.dtype))

    def options(total):
        schedule = optimizers.cosine_decay(0.1, total)
        return {
            "targets": "heads.1",
            "precision": precision,
            "optimizer": optimizers.Adam(schedule),
        }

    run = train(model := Heads(), loss=mlx_loss, **options(8))
    assert run.fixed_loss()[8] < run.fixed_loss()[0]
    with pytest.raises(tb.TunebookError, match="schedule of learning_rate was"):
        train(model, loss=mlx_loss, **options(80))
    model = Heads()
    model.again = model.heads["1"]
    with pytest.raises(tb.TunebookError, match="under two names"):
        train(model, loss=mlx_loss, name="twice", **options(8))
