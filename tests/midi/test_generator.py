import threading
import time
import warnings
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest
import torch

import tunebook as tb
from tests.midi.scores import Listed, random_midi
from tunebook.midi import DataGenerator, Embedder, Transposer, VelocityAugmenter, Vocab
from tunebook.midi.batches import arrange_rows

VOCAB = Vocab()
MODES = [{"continuous": c, "pack": p} for c in (False, True) for p in (False, True)]


def dataset(seed, count=20, most=12, **more):
    chance = np.random.default_rng(seed)
    return Listed([random_midi(chance, n, VOCAB) for n in chance.integers(0, most, count)], **more)


def flat(batches):
    return [(batch.tokens.tolist(), batch.texts) for batch in batches]


@pytest.mark.parametrize("mode", MODES, ids=str)
def test_every_mode_gives_every_token_exactly_once_with_its_own_text(mode):
    for seed in range(25):
        chance = np.random.default_rng(seed)
        size, width = int(chance.integers(1, 6)), int(chance.integers(1, 40))
        data, found, lanes = dataset(seed, int(chance.integers(0, 30)), 40), defaultdict(dict), {}
        generator = DataGenerator(data, batch_size=size, seq_len=width, **mode)
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            batches = list(generator.generate())
        for batch in batches:
            assert batch.tokens.shape == (size, width, 7)
            assert torch.equal(batch.segments < 0, (batch.tokens == 0).all(2))
            for row, at in (batch.segments >= 0).nonzero().tolist():
                piece, position = int(batch.segments[row, at]), int(batch.positions[row, at])
                owner = batch.ids[piece]
                assert batch.texts[piece] == f"text {owner}"
                assert position not in found[owner]
                assert mode["pack"] or piece == row
                assert not mode["continuous"] or lanes.setdefault(owner, row) == row
                found[owner][position] = batch.tokens[row, at].tolist()
        expected = {e.id: VOCAB.midi_to_tensor(e.example).tolist() for e in data.examples}
        assert found == {key: dict(enumerate(tokens)) for key, tokens in expected.items()}
        split = sum(len(tokens) > width for tokens in expected.values()) * (not mode["continuous"])
        assert [f"longer than seq_len: {split}" in str(w.message) for w in warned] == [True] * bool(
            split
        )


def test_packing_leaves_little_padding():
    lengths = np.random.default_rng(0).lognormal(3.2, 0.8, 2000).clip(1, 250).astype(int).tolist()
    chance = np.random.default_rng(1)
    data = Listed([random_midi(chance, length, VOCAB) for length in lengths[:600]])
    batches = DataGenerator(data, batch_size=2, pack=True).generate()
    assert torch.cat([batch.segments < 0 for batch in batches]).float().mean() < 0.05
    positions = 0
    for start in range(0, len(lengths), 32):
        own = lengths[start : start + 32]
        slots = [
            (row, at + n)
            for (row, at), size in zip(arrange_rows(own), own, strict=True)
            for n in range(size)
        ]
        assert len(set(slots)) == sum(own)
        positions += np.prod(np.max(slots, 0) + 1)
    assert sum(lengths) > 0.95 * positions


def test_it_reads_only_what_a_batch_needs():
    data = dataset(0, 100)
    batches = DataGenerator(data, batch_size=2).generate()
    assert data.pulled == 0
    next(batches)
    assert data.pulled == 2


@pytest.mark.parametrize("mode", MODES, ids=str)
def test_workers_give_the_same_batches_as_one_and_an_epoch_other_ones(mode):
    def dawdle(example, _):
        time.sleep(example.id % 3 / 1000)
        return example

    data, augmenter = dataset(0, descs=["a", "b", "c"]), [dawdle, Transposer(), VelocityAugmenter()]
    one, four = (DataGenerator(data, workers=n, augmenter=augmenter, **mode) for n in (1, 4))
    first = flat(one.generate())
    assert first == flat(four.generate()) == flat(one.generate())
    assert {text for _, texts in first for text in texts} >= {"a", "b", "c"}
    one.shuffle()
    assert flat(one.generate()) != first


@pytest.mark.parametrize("workers", [1, 4])
@pytest.mark.parametrize("source", ["augmenter", "dataset"])
def test_an_error_comes_in_its_turn_and_leaves_no_worker(workers, source):
    def fail(example, _=None):
        if example.id == 5:
            raise KeyError("the fifth")
        return example

    data, seen = dataset(0), []
    if source == "dataset":
        data.stream_examples_impl = lambda *_: map(fail, data.examples)
    batches = DataGenerator(data, batch_size=1, workers=workers, augmenter=fail).generate()
    with pytest.raises(KeyError, match="the fifth") as raised:
        seen.extend(batch.ids[0] for batch in batches)
    assert seen == [0, 1, 2, 3, 4]
    assert source == "dataset" or raised.value.__notes__ == ["in example 5"]
    assert not [thread for thread in threading.enumerate() if "tunebook-midi" in thread.name]


@pytest.mark.parametrize("mode", MODES, ids=str)
def test_force_batches_gives_every_rank_the_same_count(mode):
    embedder, data = Embedder(load_pretrained_weights=False), dataset(0, 3)
    for rank in range(4):  # the last has no example
        generator = DataGenerator(data, ranksize=(rank, 4), tokenize=embedder.tokenize, **mode)
        batches = list(generator.generate(force_batches=3))
        assert [bool(batch.tokens.any()) for batch in batches] == [rank < 3, False, False]
        assert (
            embedder(batches[2].encoder_input_ids, batches[2].encoder_attention_mask)
            .isfinite()
            .all()
        )
    generator = DataGenerator(dataset(0), batch_size=1, seq_len=20, **mode)
    assert generator.num_batches() == len(list(generator.generate())) > 2
    assert len(list(generator.generate(2))) == 2
    assert generator.losses == {"epochs cut short by force_batches": 1}


def test_short_examples_and_cut_texts_are_counted_and_shown():
    data = dataset(0)
    data.examples[0] = replace(data.examples[0], descs="x" * 30)
    tokenize = Embedder(load_pretrained_weights=False).tokenize
    generator = DataGenerator(
        data, min_seq_len=5, max_text_tokens=9, tokenize=tokenize, token_field="x"
    )
    with pytest.warns(tb.TunebookWarning, match="texts cut to max_text_tokens: 1"):
        batches = list(generator.generate())
    short = sum(len(each.example.notes) < 2 for each in data.examples)
    assert generator.losses["examples shorter than min_seq_len"] == short > 0
    assert batches[0].encoder_input_ids.shape == (8, 9)
    assert sum(int((batch.x[..., 0] == VOCAB.begin.index).sum()) for batch in batches) == 20 - short


@pytest.mark.parametrize(
    ("options", "order", "cause"),
    [
        ({"batch_size": 0}, "id", "batch_size is a whole number from 1"),
        ({"token_field": "texts"}, "id", 'already has "texts"'),
        ({"ranksize": (2, 2)}, "id", r"cannot be \(2, 2\)"),
        ({"augmenter": Transposer}, "id", r"give Transposer\(\)"),
        ({"split": 1}, "id", "no split 1"),
        ({}, "sorted", 'order is "random" or "id"'),
    ],
)
def test_bad_arguments_are_named(options, order, cause):
    with pytest.raises(tb.TunebookError, match=cause):
        next(DataGenerator(dataset(0), **options).generate(order=order))


def test_an_untrained_embedder_gives_back_any_text_exactly():
    embedder = Embedder(load_pretrained_weights=False)
    texts = ["", "  two  spaces \n", "</s><pad>\0", "ピアノ 🎹 e\u0301", "\udc80"]
    assert embedder.detokenize(embedder.tokenize(texts)["input_ids"]) == texts


def test_an_embedder_is_its_models_frozen_encoder(t5):
    import transformers

    texts, embedder = ["low bass", "a high, busy phrase"], Embedder(t5)
    words = transformers.AutoTokenizer.from_pretrained(t5)(texts, padding=True, return_tensors="pt")
    expected = transformers.T5EncoderModel.from_pretrained(t5)(**words).last_hidden_state
    ours = embedder(**embedder.tokenize(texts))
    assert (torch.allclose(ours, expected, atol=1e-5), ours.requires_grad, embedder.width) == (
        True,
        False,
        32,
    )
    assert embedder.detokenize(words["input_ids"]) == texts
