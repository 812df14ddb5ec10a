"""Batches that are cut by length, and those that must stay whole."""

import copy
import itertools
import random
import re

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

import tunebook as tb
from tests.custom.models import assert_equal, torch_values
from tests.helpers import curve, distance
from tunebook.custom import lengths
from tunebook.runs import held_out

SIZES = (3, 5, 4, 9, 120, 7, 6, 60, 8, 11, 130, 2)
SGD = {"optimizer": lambda weights: torch.optim.SGD(weights, 0.1), "batch_size": 6, "steps": 4}


def texts(sizes=SIZES):
    chance = np.random.default_rng(0)
    rows = (chance.integers(1, 50, size).tolist() for size in sizes)
    return [{"input_ids": row, "labels": [-100, *row[1:]]} for row in rows]


def sentences():
    return [{"input_ids": each["input_ids"], "labels": at % 3} for at, each in enumerate(texts())]


def llama(**changes):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(vocab_size=50, num_attention_heads=2, **sizes, **changes)
    return transformers.LlamaForCausalLM(config)


def own_loss(model, batch):
    return model(**batch).loss


class Pooler(nn.Module):
    def __init__(self, norm=nn.LayerNorm, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.norm, self.head = nn.Embedding(50, 8), norm(8), nn.Linear(8, 3)
        self.dropout = nn.Dropout(dropout)

    def forward(self, batch):
        words, mask = self.words(batch["input_ids"]), batch["attention_mask"][..., None]
        return self.head(self.dropout(self.norm((words * mask).sum(1) / mask.sum(1)))).float()


def by_example(model, batch):
    logits = model(batch)
    accuracy = (logits.argmax(1) == batch["labels"]).float().mean()
    return cross_entropy(logits, batch["labels"], reduction="none"), {"accuracy": accuracy}


def watched(loss):
    """Returns the loss, and the shapes that it is given in training and in evaluation."""
    shapes = {True: [], False: []}

    def watching(model, batch):
        shapes[model.training].append(tuple(batch["input_ids"].shape))
        return loss(model, batch)

    return watching, shapes


def padded_by_torch(examples):
    def stack(key, fill):
        return pad_sequence([torch.tensor(each[key]) for each in examples], True, fill)

    ids = stack("input_ids", 0)
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": stack("labels", -100)}


@pytest.mark.parametrize("changes", [{}, {"micro_batch_size": 2}, {"collate": padded_by_torch}])
def test_a_cut_batch_trains_as_a_padded_one_does_in_a_plain_loop(train, changes):
    data, model, (loss, shapes) = texts(), llama(), watched(own_loss)
    plain = copy.deepcopy(model)
    with pytest.warns(tb.TunebookWarning, match="one number for a whole batch"):
        run = train(model, data, loss, held_out=data[:6], **SGD, **changes)
    optimizer, padded = torch.optim.SGD(plain.parameters(), 0.1), 0
    for step in range(1, 5):
        batch = padded_by_torch([data[index] for index in run.batch(step).indices])
        optimizer.zero_grad()
        (mean := own_loss(plain, batch)).backward()
        optimizer.step()
        padded += batch["input_ids"].numel()
        assert run.metrics()["loss"][step - 1] == pytest.approx(mean.item(), rel=1e-5)
    assert distance(torch_values(model), torch_values(plain)) < 1e-6
    assert sum(rows * width for rows, width in shapes[True]) < padded / 2
    expected = own_loss(plain, padded_by_torch(data[:6])).item()
    assert run.held_out_loss()[4] == pytest.approx(expected, rel=1e-5)
    assert (1, 120) in shapes[False]
    assert f"mean loss {run.metrics()['loss'][2]:.4g}," in repr(run.at(3))
    assert held_out.terms(run.folder, 4, "held_out_loss").is_by_pass


def test_each_example_keeps_its_own_loss_and_metrics_keep_their_means(train):
    cut = train(Pooler(), sentences(), by_example, "cut", held_out=sentences(), **SGD)
    loss, shapes = watched(by_example)
    whole = train(Pooler(), sentences(), loss, held_out=sentences(), length=False, **SGD)
    assert {rows for rows, _ in shapes[True]} == {6}
    for name in ("example_loss", "grad_norm", "accuracy"):
        assert cut.metrics()[name] == pytest.approx(whole.metrics()[name], rel=1e-4)
    ours, theirs = (held_out.terms(run.folder, 4, "held_out_loss") for run in (cut, whole))
    assert ours.examples.tolist() == theirs.examples.tolist()
    assert ours.values == pytest.approx(theirs.values, rel=1e-4)


def test_padding_that_the_examples_came_with_is_not_computed(train):
    batch = padded_by_torch(texts((3, 4, 5, 6, 7, 8, 200)))
    data = [{key: rows[at] for key, rows in batch.items()} for at in range(6)]
    loss, shapes = watched(lambda model, batch: tb.weighted(*_by_token(model, batch)))
    cut, whole = llama(), llama()
    train(cut, data, loss, "cut", **SGD)
    assert set(shapes[True]) == {(6, 8)}
    train(whole, data, loss, length=False, **SGD)
    assert distance(torch_values(cut), torch_values(whole)) < 1e-6


def _by_token(model, batch):
    logits, labels = model(batch["input_ids"]).logits[:, :-1], batch["labels"][:, 1:]
    counts = (labels != -100).sum(1)
    return cross_entropy(logits.mT, labels, reduction="none").sum(1) / counts, counts


def test_dropout_does_not_keep_a_batch_whole_and_a_resume_is_exact(train):
    loss, shapes = watched(lambda model, batch: tb.weighted(*_by_token(model, batch)))
    straight, stopped = (llama(attention_dropout=0.3) for _ in range(2))
    first = train(straight, texts(), loss, "straight", **SGD)
    assert len(shapes[True]) > 4
    train(stopped, texts(), loss, **SGD | {"steps": 2})
    second = train(stopped := llama(attention_dropout=0.3), texts(), loss, **SGD)
    assert_equal(torch_values(stopped), torch_values(straight))
    assert curve(second) == curve(first)


def contrastive(model, batch):
    vectors = model(batch)
    return cross_entropy(vectors @ vectors.T, torch.arange(len(vectors)), reduction="none")


def slightly_contrastive(model, batch):
    return by_example(model, batch)[0] + 0.01 * contrastive(model, batch)


def mixed_in_training(model, batch):
    logits = model(batch)
    logits = (logits + logits.roll(1, 0)) / 2 if model.training else logits
    return cross_entropy(logits, batch["labels"], reduction="none")


def over_the_padding(model, batch):
    return by_example(model, batch | {"attention_mask": torch.ones_like(batch["input_ids"])})[0]


def zero_at_first(model, batch):
    losses = contrastive(model, batch)
    return losses - losses.detach()


def ranked_within_a_class(model, batch):
    scores, labels = model(batch)[:, 0], batch["labels"]
    pairs = (scores[:, None] - scores).abs() * (labels[:, None] == labels)
    return by_example(model, batch)[0] + pairs.sum(1)


def balanced_by_class(model, batch):
    labels = batch["labels"]
    return by_example(model, batch)[0] / labels.bincount()[labels]


def mixed_now_and_then(model, batch):
    return (contrastive if random.random() < 0.01 else lambda *x: by_example(*x)[0])(model, batch)


def with_a_maximum(model, batch):
    losses = by_example(model, batch)[0]
    return losses, {"worst": losses.max()}


def annealed():
    calls = 0

    def loss(model, batch):
        nonlocal calls
        calls += 1
        return by_example(model, batch)[0] * (2 if calls > 1000 else 1)

    return loss


@pytest.mark.parametrize(
    ("model", "loss", "cause"),
    [
        (lambda: Pooler(nn.BatchNorm1d), by_example, "norm is a BatchNorm"),
        (Pooler, contrastive, "depends on the others"),
        (lambda: Pooler(dropout=0.5), slightly_contrastive, "depends on the others"),
        (lambda: Pooler().bfloat16(), slightly_contrastive, "depends on the others"),
        (Pooler, mixed_in_training, "depends on the others"),
        (Pooler, ranked_within_a_class, "depends on the others"),
        (Pooler, balanced_by_class, "depends on the others"),
        (Pooler, mixed_now_and_then, "draws random numbers besides"),
        (Pooler, over_the_padding, "on its padding"),
        (Pooler, zero_at_first, "loss or gradient depends"),
        (Pooler, with_a_maximum, "the metric 'worst' would change"),
        (Pooler, annealed(), "each call of the code changes `loss.*calls`"),
    ],
)
def test_a_batch_whose_examples_interact_stays_whole(train, capsys, model, loss, cause):
    loss, shapes = watched(loss)
    train(model(), sentences(), loss, **SGD)
    assert {rows for rows, _ in shapes[True]} == {6}
    printed = "".join(capsys.readouterr())
    assert re.search(f"computed together, with their padding, since .*{cause}", printed)


@pytest.mark.filterwarnings("ignore:`loss` gives one number")
def test_a_plain_mean_is_cut_only_when_asked_and_then_only_if_it_splits(train, capsys):
    def mean(model, batch):
        return cross_entropy(model(batch), batch["labels"])

    def with_class_weights(model, batch):
        return cross_entropy(model(batch), batch["labels"], torch.tensor([1.0, 5, 20]))

    def size(example):
        return len(example["input_ids"])

    loss, shapes = watched(mean)
    whole = train(Pooler(), sentences(), loss, "whole", **SGD)
    assert len(shapes[True]) == 4
    assert "one number for them all" in "".join(capsys.readouterr())
    cut = train(Pooler(), sentences(), loss, "cut", length=size, **SGD)
    assert len(shapes[True]) > 8
    assert cut.metrics()["grad_norm"] == pytest.approx(whole.metrics()["grad_norm"], rel=1e-4)
    with pytest.warns(tb.TunebookWarning, match="`length` has no effect"):
        train(Pooler(), sentences(), with_class_weights, length=size, **SGD)


def test_an_edit_that_makes_the_examples_interact_ends_the_cutting(train):
    train(Pooler(), sentences(), by_example, **SGD)
    loss, shapes = watched(contrastive)
    with pytest.warns(tb.TunebookWarning, match="no longer cut by length"):
        train(Pooler(), sentences(), loss, **SGD | {"steps": 6})
    assert [rows for rows, _ in shapes[True]] == [6, 6]


def test_an_edit_that_mends_the_loss_begins_the_cutting(train):
    train(Pooler(), sentences(), contrastive, **SGD)
    with pytest.warns(tb.TunebookWarning, match="now cut by length"):
        train(Pooler(), sentences(), by_example, **SGD | {"steps": 6})


def test_turning_it_off_is_refused_where_it_would_change_nothing(train, tmp_path):
    run = train(model := Pooler(), sentences(), by_example, **SGD)
    with pytest.raises(tb.TunebookError, match="pass `length` as the run had it"):
        run.branch(2, out=tmp_path / "branch", length=False)
    with pytest.raises(tb.TunebookError, match="no longer cut by length"):
        train(model, sentences(), by_example, length=False, **SGD)
    with pytest.raises(tb.TunebookError, match="`length` should be a function"):
        train(model, sentences(), by_example, length=0)


def test_a_collate_that_pads_to_one_length_is_not_cut(train):
    def to_the_longest(examples):
        return {k: v[:-1] for k, v in padded_by_torch([*examples, texts([130])[0]]).items()}

    loss, shapes = watched(lambda model, batch: _by_token(model, batch)[0])
    train(llama(), texts(), loss, collate=to_the_longest, **SGD)
    assert shapes[True] == [(6, 130)] * 4


def test_length_serves_any_data_and_a_branch_needs_it(train, tmp_path):
    data = [torch.rand(size, 1) + 1 for size in SIZES]

    def collate(clips):
        return {"input_ids": pad_sequence(clips, True)}

    def summed(model, batch):
        return model(batch["input_ids"]).square().sum((1, 2)) / 100

    loss, shapes = watched(summed)
    model = nn.Linear(1, 1, bias=False)
    run = train(model, data, loss, collate=collate, length=len, **SGD)
    assert len(shapes[True]) > 4
    assert curve(run.branch(2, out=tmp_path / "branch", progress=False)) == curve(run)
    with pytest.raises(tb.TunebookError, match="pass `length`"):
        run.branch(2, out=tmp_path / "other", length=None)
    with pytest.raises(tb.TunebookError, match=r"`length` failed on example \d+:\s+it gave 'long'"):
        train(model, data, loss, "bad", collate=collate, length=lambda _: "long")


def test_an_answer_of_its_own_length_is_padded_by_itself():
    examples = [
        {"input_ids": np.array([5, 6, 7]), "labels": [1], "text": "a"},
        {"input_ids": np.array([8]), "labels": [2, 3], "text": "b"},
    ]
    first, second = lengths.padded(examples, pad_token=9, adds_mask=False, trims=True)
    assert (first["labels"], first["attention_mask"], first["text"]) == ([1, -100], [1, 1, 1], "a")
    assert (second["input_ids"].tolist(), second["attention_mask"]) == ([8, 9, 9], [1, 0, 0])


def test_a_label_within_the_padding_is_never_trimmed():
    example = {"input_ids": [5, 0, 0, 0], "attention_mask": [1, 0, 0, 0], "labels": [1, 2, 3, -100]}
    assert lengths.padded([example], 0, adds_mask=False, trims=True)[0]["labels"] == [1, 2, 3]


def test_no_other_cut_of_a_sorted_batch_is_cheaper():
    chance = np.random.default_rng(0)
    for _ in range(50):
        sizes = chance.integers(1, 200, 7)
        found = lengths.passes(sizes, most=7, pass_cost=48)
        assert sorted(itertools.chain(*found)) == list(range(7))
        cuts = (cut for count in range(7) for cut in itertools.combinations(range(1, 7), count))
        costs = [sum(48 + len(p) * p.max() for p in np.split(np.sort(sizes), cut)) for cut in cuts]
        assert sum(48 + len(rows) * sizes[rows].max() for rows in found) == min(costs)
        assert max(map(len, lengths.passes(sizes, most=2, pass_cost=48))) <= 2


@pytest.mark.slow
@pytest.mark.xdist_group("mlx")
def test_mlx_cuts_too(train):
    import tunebook.backends.mlx  # noqa: F401  # first, for its BLAS

    import mlx.core as mx  # isort: skip
    import mlx.nn  # isort: skip

    def make():
        mx.random.seed(0)
        return mlx.nn.Embedding(50, 3)

    def summed(model, batch):
        logits = (model(batch["input_ids"]) * batch["attention_mask"][..., None]).sum(1)
        return mlx.nn.losses.cross_entropy(logits, batch["labels"])

    loss, shapes = watched(summed)
    cut = train(make(), sentences(), loss, "cut", batch_size=6, steps=4)
    assert len(shapes[True]) > 4
    whole = train(make(), sentences(), loss, batch_size=6, steps=4, length=False)
    assert cut.metrics()["example_loss"] == pytest.approx(whole.metrics()["example_loss"], rel=1e-4)


@pytest.mark.filterwarnings("ignore:`loss` gives one number")
def test_a_text_of_one_token_has_no_loss_even_in_a_pass_of_its_own(train):
    data = texts((1, 120, 130, 110, 125, 100))
    cut, whole = (train(llama(), data, own_loss, f"{n}", length=n, **SGD) for n in (None, False))
    assert cut.metrics()["example_loss"][0].min() == 0
    assert cut.metrics()["loss"] == pytest.approx(whole.metrics()["loss"], rel=1e-5)


@pytest.mark.filterwarnings("ignore:`loss` gives one number")
def test_the_loss_of_a_subclass_is_not_taken_on_trust(train):
    class Own(transformers.LlamaForCausalLM):
        """It might weigh a class that the trial's examples lack."""

    loss, shapes = watched(own_loss)
    train(Own(llama().config), texts(), loss, **SGD)
    assert len(shapes[True]) == 4


def test_a_term_that_is_zero_under_a_new_adapter_is_seen(train):
    def with_a_leash(model, batch):
        states = model.model(batch["input_ids"])[0]
        layer = model.model.layers[0].mlp.down_proj
        drift = layer(states) - states @ layer.weight.T  # over the padding too
        return _by_token(model, batch)[0] + 1000 * drift.square().mean((1, 2))

    loss, shapes = watched(with_a_leash)
    train(llama(), texts(), loss, targets=["down_proj"], **SGD)
    assert len(shapes[True]) == 4


def test_padding_takes_the_token_of_a_model_within_and_never_guesses_a_target(train):
    ends = set()

    def loss(model, batch):
        ends.update(batch["input_ids"][batch["attention_mask"] == 0].tolist())
        return _by_token(model[0], batch)[0]

    train(nn.ModuleList([llama(pad_token_id=7)]), texts(), loss, **SGD)
    assert ends == {7}
    tagged = [each | {"tags": each["labels"]} for each in texts()]
    with pytest.raises(tb.TunebookError, match="'tags' has a number for each token"):
        train(nn.ModuleList([llama()]), tagged, loss, "tagged", **SGD)


def test_a_short_run_that_is_cut_evaluates_seldom_also_when_it_is_extended(tmp_path):
    def evaluated(name, steps, **changes):
        how = {"out": tmp_path / name, "steps": steps, "batch_size": 8} | changes
        return list(tb.train(Pooler(), sentences(), by_example, **how).fixed_loss())

    assert evaluated("run", 20) == [0, 20]
    assert evaluated("run", 40) == [0, 20, 32, 40]
    assert evaluated("whole", 20, length=False) == list(range(0, 21, 2))
