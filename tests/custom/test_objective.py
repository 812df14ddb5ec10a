"""Micro-batches leave the objective as it is, or are refused."""

import numpy as np
import pytest
import torch
import transformers
from torch.nn.functional import cross_entropy
from torch.utils.data import default_collate

import tunebook as tb
from tests.custom.models import TEXTS, bigram, mlx_model, torch_values, weighted_loss
from tests.helpers import ON_MLX, distance
from tunebook.runs.reader import as_run

pytestmark = pytest.mark.filterwarnings("ignore:.*one number for a whole batch")
KEYS = {"steps": 4, "batch_size": 5, "optimizer": torch.optim.SGD, "learning_rate": 0.5}


def token_mean(model, batch):
    return cross_entropy(model(batch["input_ids"])[:, :-1].mT, batch["labels"][:, 1:])


def by_hand(run, model, loss, data=TEXTS):
    """Returns each step's loss and gradient norm in a plain loop over the whole batch."""
    optimizer, found = torch.optim.SGD(model.parameters(), 0.5), []
    for step in run.metrics()["step"]:
        optimizer.zero_grad()
        (
            value := loss(model, default_collate([data[i] for i in run.batch(step).indices]))
        ).backward()
        gradients = [each.grad for each in model.parameters() if each.grad is not None]
        found.append((value.item(), torch.nn.utils.get_total_norm(gradients).item()))
        optimizer.step()
    return np.array(found)


def logged(run):
    return np.stack([run.metrics()[key] for key in ("loss", "grad_norm")], 1)


def one_weighted_loss(model, batch):
    return tb.weighted(token_mean(model, batch), (batch["labels"][:, 1:] != -100).sum())


@pytest.mark.parametrize("loss", [weighted_loss, one_weighted_loss, token_mean])
@pytest.mark.parametrize("size", [None, 1, 3])
def test_a_mean_over_tokens_is_that_of_the_whole_batch(train, loss, size):
    run = train(model := bigram(), TEXTS, loss, micro_batch_size=size, held_out=TEXTS, **KEYS)
    plain = bigram()
    assert logged(run) == pytest.approx(by_hand(run, plain, token_mean), rel=1e-5)
    assert distance(torch_values(model), torch_values(plain)) < 1e-6
    whole = token_mean(plain, default_collate(TEXTS)).item()
    assert run.held_out_loss()[4] == pytest.approx(whole, rel=1e-5)
    assert run.at(3).grad_norm == pytest.approx(logged(run)[2, 1], rel=1e-5)
    if loss is weighted_loss:
        texts = default_collate(TEXTS)
        has_loss = texts["labels"][:, 1:] != -100
        logits = plain(texts["input_ids"])[:, :-1][has_loss]
        right = logits[range(len(logits)), texts["labels"][:, 1:][has_loss]] > 0
        assert run.dataframe()["held_out_accuracy"][4] == pytest.approx(right.float().mean())


@pytest.mark.parametrize("size", [pytest.param(n, marks=ON_MLX) for n in (1, 3)])
def test_mlx_weighs_tokens_as_torch_does(train, size):
    mlx_model()
    import mlx.core as mx
    from mlx import nn, optimizers

    def loss(model, batch):
        labels = batch["labels"][:, 1:]
        nats = nn.losses.cross_entropy(model(batch["input_ids"])[:, :-1], mx.maximum(labels, 0))
        return (nats * (labels != -100)).sum() / (labels != -100).sum()

    model = nn.Embedding(50, 50)
    model.weight = mx.array(bigram().weight.detach().numpy())
    keys = KEYS | {"optimizer": optimizers.SGD(0.5), "micro_batch_size": size}
    run = train(model, TEXTS, loss, **keys)
    assert logged(run) == pytest.approx(by_hand(run, bigram(), token_mean), rel=1e-5)
    assert run.at(3).grad_norm == pytest.approx(logged(run)[2, 1], rel=1e-5)


def pretrained(kind):
    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"bos_token_id": 0, "eos_token_id": 0}
    if kind == "t5":
        own = {"d_kv": 8, "d_ff": 16, "dropout_rate": 0, "decoder_start_token_id": 0}
        config = transformers.T5Config(vocab_size=50, d_model=16, num_layers=1, num_heads=2, **own)
        return transformers.T5ForConditionalGeneration(config)
    if kind == "bert to gpt2":
        still = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
        encoder = transformers.BertConfig(**sizes, **still, intermediate_size=24)
        config = transformers.EncoderDecoderConfig.from_encoder_decoder_configs(
            encoder, pretrained("gpt2").config, decoder_start_token_id=0, pad_token_id=0
        )
        return transformers.EncoderDecoderModel(config)
    if kind == "gpt2":
        config = transformers.GPT2Config(**sizes, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
        return transformers.GPT2LMHeadModel(config)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, intermediate_size=24))


@pytest.mark.parametrize("kind", ["llama", "gpt2", "t5"])
def test_a_transformers_models_own_loss_counts_its_tokens(train, kind):
    def loss(model, batch):
        return model(**batch).loss

    # Some have a label on their first token, which a causal model never predicts.
    data = [*TEXTS[1:], *({**each, "labels": each["input_ids"]} for each in TEXTS[:4])]
    run = train(pretrained(kind), data, loss, micro_batch_size=2, **KEYS)
    assert logged(run) == pytest.approx(by_hand(run, pretrained(kind), loss, data), rel=1e-4)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_an_encoder_decoder_with_a_causal_decoder_counts_every_label(train):
    def loss(model, batch):
        return model(**batch).loss

    data = [*TEXTS[1:5], *({**each, "labels": each["input_ids"]} for each in TEXTS[:3])]
    keys = KEYS | {"steps": 1, "batch_size": 2, "held_out": data}
    run = train(model := pretrained("bert to gpt2"), data, loss, **keys)
    whole = loss(model.cpu(), default_collate(data)).item()
    assert run.held_out_loss()[1] == pytest.approx(whole, rel=1e-5)


class AroundLlama(torch.nn.Module):
    def __init__(self, has_head):
        super().__init__()
        self.lm = pretrained("llama")
        self.head = torch.nn.Linear(50, 50) if has_head else torch.nn.Identity()


def inner_loss(model, batch):
    return model.lm(**batch).loss


def tagging_loss(model, batch):
    return cross_entropy(model.head(model.lm(batch["input_ids"]).logits).mT, batch["labels"])


def regression_loss(model, batch):
    scores = model.head(model.lm(batch["input_ids"]).logits)[:, -1, :1]
    return (scores - batch["labels"]).square().mean()


@pytest.mark.parametrize("has_head", [False, True])
@pytest.mark.parametrize("loss", [inner_loss, tagging_loss, regression_loss])
def test_a_model_around_a_causal_one_counts_the_labels_that_its_loss_does(train, loss, has_head):
    data = [*TEXTS[1:5], *({**each, "labels": each["input_ids"]} for each in TEXTS[:3])]
    if loss is regression_loss:
        data = [{**each, "labels": torch.tensor([float(at)])} for at, each in enumerate(data)]
    keys = KEYS | {"steps": 1, "batch_size": 2, "held_out": data}
    run = train(model := AroundLlama(has_head), data, loss, **keys)
    whole = loss(model.cpu(), default_collate(data)).item()
    assert run.held_out_loss()[1] == pytest.approx(whole, rel=1e-5)


def test_an_evaluation_in_which_nothing_counts_is_no_loss_and_never_the_best(train):
    def loss(model, batch):
        """In an evaluation, nothing counts once the weight has risen to 2."""
        losses = (10 - model.weight[0]).expand(len(batch))
        return tb.weighted(losses, int(model.training or model.weight < 1.9))

    torch.nn.init.zeros_((model := torch.nn.Linear(1, 1, bias=False)).weight)
    run = train(model, [0.0] * 5, loss, held_out=[1.0], checkpoint_every=1, **KEYS)
    assert run.held_out_loss() == pytest.approx({0: 10, 1: 9.5, 2: 9, 3: 8.5})
    assert as_run(run).checkpoint("best").step == 3


def test_a_whole_batch_without_a_label_has_no_gradient(train):
    keys = KEYS | {"batch_size": 1, "steps": 2, "checkpoint_every": 0}
    run = train(model := bigram(), TEXTS[:2], token_mean, **keys)
    train(alone := bigram(), TEXTS[1:2], token_mean, name="alone", **keys | {"steps": 1})
    assert run.status.step == 2
    assert distance(torch_values(model), torch_values(alone)) < 1e-6


def test_a_mean_over_examples_is_not_weighed_by_their_labels(train):
    def loss(model, batch):
        return weighted_loss(model, batch)[0].values.mean()

    run = train(bigram(), TEXTS, loss, micro_batch_size=2, **KEYS)
    assert logged(run) == pytest.approx(by_hand(run, bigram(), loss), rel=1e-5)


def contrastive(model, batch):
    first, last = model(batch[0][:, 0]), model(batch[0][:, -1])
    return cross_entropy(first @ last.T / 50, torch.arange(len(first)), reduction="none")


def noisy(model, batch):
    return (model(batch[0]) + torch.randn(*batch[0].shape, 50)).square()


PAIRS = [(each["input_ids"], each["labels"]) for each in TEXTS[1:]]


@pytest.mark.parametrize(
    "loss",
    [
        lambda model, batch: cross_entropy(model(batch[0]).mT, batch[1]),
        lambda model, batch: model(batch[0]).square().sum(),
        lambda *given: noisy(*given).sum(),
        contrastive,
    ],
    ids=["token mean", "sum", "noisy sum", "contrastive"],
)
@pytest.mark.parametrize("size", [1, 4])
def test_a_loss_that_does_not_split_is_refused_however_the_batch_came_to_be_cut(
    train, tmp_path, loss, size
):
    with pytest.raises(tb.TunebookError, match="micro_batch_size would change what is trained"):
        train(bigram(), PAIRS, loss, micro_batch_size=size, **KEYS)
    run = train(model := bigram(), PAIRS, loss, **KEYS)
    with pytest.raises(tb.TunebookError, match="would change what is trained"):
        train(model, PAIRS, loss, micro_batch_size=size, **KEYS | {"steps": 6})
    with pytest.raises(tb.TunebookError, match="would change what is trained"):
        run.branch(2, tmp_path / "branch", micro_batch_size=size)


@pytest.mark.parametrize("framework", ["torch", pytest.param("mlx", marks=ON_MLX)])
def test_class_weights_are_seen_not_to_split_under_a_new_head_whose_losses_are_alike(
    train, framework
):
    inputs = np.random.default_rng(0).normal(size=(12, 4)).astype(np.float32)
    data = [(each, int(at % 3 == 0)) for at, each in enumerate(inputs)]
    if framework == "torch":
        model, weights = torch.nn.Linear(4, 2, bias=False).bfloat16(), torch.tensor([1.0, 3.0])
        torch.nn.init.zeros_(model.weight)

        def losses(model, batch):
            return cross_entropy(model(batch[0].bfloat16()), batch[1], reduction="none")
    else:
        mlx_model()
        import mlx.core as mx
        from mlx import nn

        model, weights = nn.Linear(4, 2, bias=False), mx.array([1.0, 3.0])
        model.weight = mx.zeros((2, 4))

        def losses(model, batch):
            return nn.losses.cross_entropy(model(batch[0]), batch[1])

    def balanced(model, batch):
        return (losses(model, batch) * weights[batch[1]]).sum() / weights[batch[1]].sum()

    with pytest.raises(tb.TunebookError, match=r"would change what is trained.*class weights"):
        train(model, data, balanced, micro_batch_size=1)
    run = train(model, data, lambda *given: losses(*given).mean(), micro_batch_size=1, steps=1)
    assert run.metrics()["loss"][0] == pytest.approx(np.log(2), rel=0.01)


def test_a_mean_with_noise_of_its_own_is_not_refused(train):
    for size in (1, 2):
        keys = KEYS | {"name": str(size), "micro_batch_size": size}
        assert train(bigram(), PAIRS, lambda *given: noisy(*given).mean(), **keys).status.step == 4


@pytest.mark.parametrize(("weights", "cause"), [([1, 2], "shape"), (-1, "below zero")])
def test_wrong_weights_are_named(train, weights, cause):
    with pytest.raises(tb.TunebookError, match=f"tb.weighted was given.*{cause}"):
        train(bigram(), PAIRS, lambda *given: tb.weighted(contrastive(*given), weights), **KEYS)
