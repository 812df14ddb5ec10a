"""A DataGenerator's position, in a user's own loop and in tb.train."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch

import tunebook as tb
from tests.midi.scores import Listed, random_midi
from tests.music import save_song
from tests.resuming import (
    LOADERS,
    assert_a_loader_resumes,
    assert_training_resumes,
    joined,
    through_json,
)
from tunebook.midi import DataGenerator, Embedder, FolderDataset, Transposer, Vocab, files

MODES = [{"continuous": c, "pack": p} for c in (False, True) for p in (False, True)]
pytestmark = pytest.mark.filterwarnings("ignore:this epoch left out or changed")


class Shuffled(Listed):
    def shuffle(self):
        random.shuffle(self.examples)


def dataset(count, seed=0):
    chance = np.random.default_rng(seed)
    scores = [random_midi(chance, notes, Vocab()) for notes in chance.integers(0, 30, count)]
    return Shuffled(scores, ["a", "b", "c"])


def generator(data, **options):
    usual = {"batch_size": 3, "seq_len": 24, "min_seq_len": 6, "augmenter": Transposer()}
    return DataGenerator(data, **usual | options)


def plain(batch):
    return batch.ids, batch.texts, batch.tokens.tolist(), batch.positions.tolist()


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize("mode", MODES, ids=str)
def test_it_resumes_after_any_batch(mode, workers):
    def make():  # with more examples than packing looks ahead
        return generator(dataset(150), batch_size=16, workers=workers, **mode)

    straight, state = make(), None
    straight.shuffle()
    expected = list(map(plain, straight.generate()))
    for given in range(len(expected) + 1):  # each from the state of the resume before
        resumed = make()
        resumed.load_state_dict(state) if state else resumed.shuffle()
        batches = resumed.generate()
        found = [next(batches)] if given < len(expected) else []
        state = through_json(resumed.state_dict())
        assert list(map(plain, [*found, *batches])) == expected[given:]
        assert resumed.losses == straight.losses
    straight.shuffle(), resumed.shuffle()
    assert plain(next(resumed.generate())) == plain(next(straight.generate()))


@pytest.mark.parametrize("mode", MODES, ids=str)
def test_a_resume_encodes_only_what_is_still_to_come(mode):
    def noting(example, _):
        encoded.append(example.id)
        return example

    encoded = []
    straight, resumed = (generator(dataset(300), augmenter=noting, **mode) for _ in range(2))
    straight.min_seq_len = resumed.min_seq_len = 1
    batches = straight.generate()
    for _ in range(50):
        next(batches)
    resumed.load_state_dict(straight.state_dict())
    encoded.clear()
    to_come = {name for batch in resumed.generate() for name in batch.ids} - {None}
    assert sorted(encoded) == sorted(to_come)
    assert 0 < len(to_come) < 200


def test_a_folder_resumes_without_reading_the_songs_before(tmp_path, monkeypatch):
    for seed in range(40):
        save_song(tmp_path / f"{seed}.mid", seed, bars=4)
    straight, resumed = (
        DataGenerator(FolderDataset(tmp_path, held_out_share=0), batch_size=4) for _ in range(2)
    )
    straight.shuffle(), straight.dataset.shuffle()
    batches = straight.generate()
    for _ in range(26):
        next(batches)
    resumed.load_state_dict(through_json(straight.state_dict()))
    expected, parsed, parse = list(map(plain, batches)), [], files.parse
    monkeypatch.setattr(files, "parse", lambda raw: parsed.append(raw) or parse(raw))
    assert list(map(plain, resumed.generate())) == expected != []
    assert len(parsed) <= 40 - 2 * 16
    (tmp_path / "0.txt").write_text("a caption")
    with pytest.raises(tb.TunebookError, match="the data is not the same"):
        replace(resumed, dataset=FolderDataset(tmp_path, held_out_share=0)).load_state_dict(
            straight.state_dict()
        )


@pytest.mark.parametrize("sets_epoch", [False, True])
@pytest.mark.parametrize("options", LOADERS)
def test_a_stateful_loader_resumes_anywhere(options, sets_epoch):
    def make():
        return generator(dataset(30), ranksize=(1, 2), pack=True, continuous=sets_epoch)

    assert_a_loader_resumes(make, options, sets_epoch, plain)


@pytest.mark.parametrize("mode", MODES, ids=str)
def test_iterating_gives_ranks_equally_many_batches_and_each_example_once(mode):
    ranks = [generator(dataset(9), ranksize=(rank, 4), batch_size=1, **mode) for rank in range(4)]
    expected = [example.id for example in dataset(9).examples if len(example.example.notes) >= 3]
    for _ in range(2):
        shares = list(map(list, ranks))
        assert {len(share) for share in shares} == {max(rank.num_batches() for rank in ranks)}
        batches = joined(shares)
        assert not all(batch.tokens.any() for batch in batches)
        firsts = [(b, b.segments[b.tokens[..., 0] == Vocab().begin.index]) for b in batches]
        assert sorted(b.ids[at] for b, segments in firsts for at in segments) == expected


def test_a_resume_within_the_padding_keeps_the_count():
    data = [dataset(4) for _ in range(2)]
    for each in data:  # the last is left out, after a whole batch
        each.examples[3] = replace(
            each.examples[3], example=random_midi(np.random.default_rng(0), 0, Vocab())
        )
    straight, resumed = (generator(each, seq_len=64) for each in data)
    batches = straight.generate(5)
    next(batches), next(batches)
    resumed.load_state_dict(straight.state_dict())
    assert [bool(batch.tokens.any()) for batch in resumed.generate(5)] == [False] * 3


@pytest.mark.parametrize(
    ("count", "seed", "options", "order", "cause"),
    [
        (20, 0, {"seq_len": 25}, "random", "seq_len was 24, and is 25"),
        (20, 0, {"augmenter": Transposer(2)}, "random", "augmenter was"),
        (20, 0, {"ranksize": (1, 2)}, "random", "ranksize was"),
        (20, 0, {}, "id", 'of the order "random"'),
        (21, 0, {}, "random", "the data is not the same"),
        (20, 1, {}, "random", "of other data"),
    ],
)
def test_a_state_of_other_data_or_settings_is_refused(count, seed, options, order, cause):
    straight, other = generator(dataset(20)), generator(dataset(count, seed), **options)
    next(straight.generate())

    def resume():
        other.load_state_dict(straight.state_dict())
        next(other.generate(order=order))

    with pytest.raises(tb.TunebookError, match=cause):
        resume()


def test_a_dataset_that_cannot_go_back_says_so():
    batches = generator(dataset(9))
    state = batches.state_dict()
    batches.shuffle()
    with pytest.raises(tb.TunebookError, match="cannot go back"):
        batches.load_state_dict(state)


def test_an_example_by_index_is_a_row_of_its_tokens():
    data, tokenize = dataset(9), Embedder(load_pretrained_weights=False).tokenize
    rows = DataGenerator(data, seq_len=40, tokenize=tokenize, max_text_tokens=5)
    assert len(rows) == 9
    for index, example in enumerate(data.examples):
        row, tokens = rows[index], Vocab().midi_to_tensor(example.example).tolist()
        assert (row["tokens"].shape, row["tokens"][row["segments"] == 0].tolist()) == (
            (40, 7),
            tokens,
        )
        assert row["encoder_attention_mask"].tolist() == [1, 1, 0, 0, 0]
    with pytest.warns(tb.TunebookWarning, match="random stretch"):
        row = DataGenerator(data, seq_len=4)[0]
    whole = Vocab().midi_to_tensor(data.examples[0].example)
    assert whole[row["positions"]].tolist() == row["tokens"].tolist()
    with pytest.warns(tb.TunebookWarning, match="no effect: batch_size, pack"):
        DataGenerator(data, batch_size=2, pack=True)[0]


@pytest.mark.parametrize("options", [{}, pytest.param({"loaders": 1}, marks=pytest.mark.slow)])
def test_it_trains_and_resumes(songs, tmp_path, options):
    def make(split=0):
        tokenize = Embedder(load_pretrained_weights=False).tokenize
        data = FolderDataset(songs)
        return DataGenerator(data, split=split, augmenter=Transposer(), tokenize=tokenize)

    def loss(model, batch):
        pitches = batch["tokens"][..., 2]
        logits = model(pitches[:, :-1]).mT
        return torch.nn.functional.cross_entropy(logits, pitches[:, 1:], reduction="none").mean(1)

    def model():
        return torch.nn.Embedding(256, 256)

    assert_training_resumes(model, make, loss, tmp_path, held_out=make(1), batch_size=2, **options)
