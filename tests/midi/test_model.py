import math
from collections import Counter

import numpy as np
import pytest
import torch

from tests.midi.scores import random_midi
from tunebook.midi import Vocab, batches
from tunebook.midi.batches import Bigram
from tunebook.midi.model import (
    ORDER,
    KeyValueCache,
    _draw,
    compose,
    load_decoder,
    phrase_losses,
    weight_shapes,
)
from tunebook.midi.songs import Recipe

VOCAB = Vocab(60, 71, 0, 127, 20, 60, 20, 2, 9, 4, 16, 4, 4)
RECIPE = Recipe(VOCAB, 2, 24, 0, 0, 0, 0, 64, 2)


def model(seed, spread=0.2):
    """With no weight at zero, so that every path counts."""
    chance = np.random.default_rng(seed)
    shapes = weight_shapes(RECIPE, 8).items()
    return load_decoder(
        RECIPE, {k: spread * chance.standard_normal(s, np.float32) for k, s in shapes}
    )


def examples(seed, count=7):
    chance = np.random.default_rng(seed)

    def music():
        return random_midi(chance, int(chance.integers(1, 25)), VOCAB, beats=4)

    sequences = [VOCAB.encode(music(), music() if at % 3 == 0 else None)[0] for at in range(count)]
    return sequences, [
        chance.standard_normal((chance.integers(1, 6), 8), np.float32) for _ in sequences
    ]


def packed(sequences, texts):
    row, offset = np.array(batches.arrange_rows(list(map(len, sequences)))).T
    arrays = {"tokens": batches.padded(sequences), "text": batches.padded(texts)}
    arrays |= {"length": list(map(len, sequences)), "text_length": list(map(len, texts))}
    return {k: torch.tensor(v) for k, v in (arrays | {"row": row, "offset": offset}).items()}


@pytest.mark.parametrize("seed", range(6))
def test_a_packed_batch_has_the_losses_and_gradient_of_its_examples_run_singly(seed):
    decoder, (sequences, texts) = model(seed).requires_grad_(), examples(seed)
    batch = packed(sequences, texts)
    assert batch["offset"].any()
    together = phrase_losses(decoder, batch)
    singly = torch.cat(
        [phrase_losses(decoder, packed([s], [t])) for s, t in zip(sequences, texts, strict=True)]
    )
    torch.testing.assert_close(together, singly, rtol=1e-4, atol=1e-5)
    gradients = [
        torch.autograd.grad(each.sum(), list(decoder.parameters())) for each in (together, singly)
    ]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("what", ["tokens", "text"])
def test_changing_one_example_changes_no_other_loss(what):
    decoder, batch = model(0), packed(*examples(0))
    before = phrase_losses(decoder, batch)
    for number in range(len(before)):
        changed = batch[what].clone()
        changed[number, :, 2] += 1 if what == "text" else -(changed[number, :, 2] > 0).long()
        after = phrase_losses(decoder, batch | {what: changed})
        assert (after != before).any(1).nonzero().tolist() == [[number]]


def test_the_cache_gives_token_by_token_the_loss_that_training_measures():
    """A model that saw ahead in training could not match this."""
    decoder, (sequences, texts) = model(1), examples(1, 4)
    for tokens, text, expected in zip(
        sequences, texts, phrase_losses(decoder, packed(sequences, texts)), strict=True
    ):
        memory, nats = KeyValueCache(decoder, text), torch.zeros(7)
        first = int(np.flatnonzero(tokens[:, 0] == VOCAB.tempo.index)[0])
        for at in range(first, len(tokens)):
            state, token = memory.after(tokens[:at]), torch.tensor(tokens[at])
            asked = {VOCAB.tempo.index: [6], VOCAB.note.index: range(6), VOCAB.end.index: [0]}
            for column in ORDER:
                if column in asked[int(token[0])]:
                    nats[column] -= memory.logits(column, state).log_softmax(0)[token[column]]
                state = decoder.conditioned(column, state, token[column, None])
        torch.testing.assert_close(nats / (len(tokens) - first), expected, rtol=1e-4, atol=1e-5)


def test_even_a_random_model_gives_only_valid_tokens():
    lengths, drums = [], 0
    for seed in range(30):
        decoder = model(seed, spread=[0.02, 0.3][seed % 2])
        decoder.heads[0].scores.bias[VOCAB.note.index] += 4 * (seed % 3)  # or it would soon end
        decoder.heads[1].scores.bias[0] += 6 * (seed % 5 > 1)  # chords, up to the highest pitch
        decoder.heads[5].scores.bias[128] += 99 * (seed % 4 == 0)
        tokens = compose(decoder, RECIPE, np.ones((1, 8), np.float32), seed, seed % 3)
        score = VOCAB.tensor_to_midi(tokens)
        assert VOCAB.midi_to_tensor(score, strict=True).tolist() == tokens.tolist()
        assert score.notes["start"].max() < 8
        assert len(set(score.notes[["start", "pitch"]].tolist())) == len(score.notes)
        assert len(set(score.notes["instrument"])) == 1
        lengths, drums = [*lengths, len(tokens)], drums + (not len(score.pitches))
    assert (min(lengths), max(lengths), drums >= 8) == (4, 24, True)


def test_draws_follow_the_models_odds():
    logits, chances = np.log([0.2, 0.5, 0.01, 0.29]), np.arange(1000) / 1000
    drawn = Counter(_draw(logits, 1, chance) for chance in chances)
    assert drawn == pytest.approx({0: 202, 1: 505, 3: 293}, abs=1)
    assert {_draw(logits, 0, chance) for chance in chances} == {1}


def test_the_bigram_is_a_distribution_and_learns_what_follows_what():
    def sequence(*pitches):
        rows = [
            [1] + [0] * 6,
            [3, *[0] * 5, 120],
            *([4, 1, p, 2, 0, 0, 0] for p in pitches),
            [5] + [0] * 6,
        ]
        return np.array(rows)

    bigram = Bigram(VOCAB, [sequence(60, 62, 60, 64)] * 500)

    def nats(*pitches):
        return bigram.losses([sequence(*pitches)])[2] * (len(pitches) + 2)

    assert nats(60, 62, 60, 64) == pytest.approx(2 * math.log(2), abs=0.01)
    for before in (60, 99):
        assert sum(math.exp(nats(before) - nats(before, p)) for p in range(256)) == pytest.approx(1)
