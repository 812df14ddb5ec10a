import shutil

import mido
import numpy as np
import pytest

import tunebook as tb
from tests.helpers import ROOT
from tests.music import heard, listed, midi_bytes, save_song
from tunebook.midi import (
    DataGenerator,
    FolderDataset,
    Midi,
    Transposer,
    VelocityAugmenter,
    Vocab,
    score,
)


def only(folder, parts, **more):
    folder.mkdir(exist_ok=True)
    (folder / "a.mid").write_bytes(midi_bytes(parts, **more))
    return list(FolderDataset(folder).stream_examples(order="id"))


def test_a_phrase_is_one_part_for_whole_bars_and_the_others_accompany_it(tmp_path):
    waltz = [(0, mido.MetaMessage("time_signature", numerator=3))]
    bass, lead = [(0, 1, 36, 64), (14.99, 1, 38, 64), (60, 9, 40, 64)], [(16, 1, 80, 64)]
    found = only(tmp_path, {(0, 33): bass, (1, 73): lead}, first=waltz)
    # Five bars of three fit in sixteen beats. The bass is a hair early for the sixth.
    assert [listed(each.example)[0][:3] for each in found] == [
        (0, 1, 36),
        (0, 1, 38),
        (0, 9, 40),
        (1, 1, 80),
    ]
    assert [[int(a.pitches[0]) for a in each.accomps] for each in found] == [[], [80], [], [38]]


@pytest.mark.parametrize("name", ["1-e1m1", "1-e2m9", "2-messag"])
@pytest.mark.parametrize("most", [5, 253])
def test_every_note_of_a_real_song_is_in_one_phrase(name, most):
    song = Midi.read(path := ROOT / f"data/freedoom/{name}.mid")
    taken = [score.take_phrase(song, phrase) for phrase in score.cut_phrases(song, 16, most)]
    assert sorted(note[1:] for each in taken for note in listed(each)) == sorted(
        n[1:] for n in heard(path)
    )
    assert max(len(each.notes) for each in taken) <= most
    assert max(each.notes["start"].max() for each in taken) < 16


@pytest.mark.parametrize("order", ["id", "random"])
def test_ranks_share_out_every_example_once_in_each_epoch(tmp_path, order):
    for seed in range(20):  # more than are in memory at a time
        save_song(tmp_path / f"{seed}.mid", seed, bars=4)
    data, epochs = FolderDataset(tmp_path), []
    for _ in range(2):
        shares = [[e.id for e in data.stream_examples(0, (rank, 5), order)] for rank in range(5)]
        everything = [example.id for example in data.stream_examples(order="id")]
        assert sorted(each for share in shares for each in share) == everything
        assert (len(everything), sorted(map(len, shares))) == (54, [10, 11, 11, 11, 11])
        epochs.append(shares)
        data.shuffle()
    assert (epochs[0] == epochs[1]) == (order == "id")
    assert data.num_examples() == {0: 54, 1: 6}


def test_the_split_is_by_song_and_a_copy_goes_with_its_original(songs, rehearse):
    (spared,) = FolderDataset(songs, seed=3).songs(1)
    Midi.read(songs / spared).save(songs / "another name.mid")
    assert sorted(FolderDataset(songs).songs(1)) == [spared, "another name.mid"]
    run = tb.fit(rehearse(steps=4, preview_every=0, preview_prompts=None))
    trained = {path for step in range(1, 5) for path in run.batch(step).paths}
    assert trained == set(FolderDataset(songs).songs(0))


def test_a_caption_is_the_users_or_else_written_from_facts(tmp_path):
    bass = [(beat / 4, 0.25, 40, 64) for beat in range(16)]
    parts = {(0, 33): bass, (1, 73): [(0, 8, 84, 64)], (9, 0): [(b, 1, 81, 64) for b in range(4)]}
    assert [each.descs[0] for each in only(tmp_path, parts, tempo=160)] == [
        "low bass, busy, fast",
        "high flute, sparse, fast",
        "drums, steady, fast",
    ]
    (tmp_path / "a.txt").write_text("a chase\n\nin a cellar\n")
    assert only(tmp_path, parts)[0].descs == ["a chase", "in a cellar"]


def test_augmenters_keep_written_captions_true_and_drums_as_they_are(tmp_path):
    parts = {(0, 0): [(0, 1, 47, 64)], (1, 0): [(0, 1, 125, 125)], (9, 0): [(0, 1, 36, 64)]}
    example, seen = only(tmp_path, parts)[0], set()
    example.descs.append("low")
    for seed in range(60):
        random = np.random.RandomState(seed)
        varied = VelocityAugmenter(9)(Transposer(4)(example, random), random)
        own, high, drums = (each.notes[0] for each in (varied.example, *varied.accomps))
        register = "low" if own["pitch"] < 48 else "mid-range"
        assert (varied.descs[1], varied.descs[-1]) == (f"{register} piano", "low")
        assert (high["pitch"] - own["pitch"], drums["pitch"]) == (78, 36)
        assert high["velocity"] == min(own["velocity"] + 61, 127)
        seen.add((own["pitch"], own["velocity"]))
    assert {pitch for pitch, _ in seen} == set(range(43, 50))
    assert {velocity for _, velocity in seen} <= set(range(55, 74))
    assert len({velocity for _, velocity in seen}) > 10


@pytest.mark.filterwarnings("ignore:.*folded", "ignore:no song is held out")
def test_a_caption_is_true_of_folded_pitches_and_of_a_lone_note(tmp_path, rehearse):
    (example,) = only(folder := tmp_path / "one", {(0, 0): [(3, 0.1, 90, 64)]})
    assert example.descs[0] == "high piano, sparse, moderate"
    config = rehearse(data=folder, steps=1, batch_size=30, transpose=0, vocab={"highest_pitch": 47})
    captions = tb.fit(config).batch(1).captions
    for seed in range(9):
        (batch,) = DataGenerator(FolderDataset(folder), Vocab(0, 47), seed=seed).generate()
        captions.append(batch.texts[0])
    assert ("low" in captions, "high" in str(captions)) == (True, False)


def test_bad_and_changed_files_are_named(songs):
    data = FolderDataset(songs, held_out_share=0)
    shutil.copy(songs / "0.mid", songs / "1.mid")
    with pytest.raises(tb.TunebookError, match=r"1\.mid: has changed"):
        list(data.stream_examples())
    (songs / "1.mid").write_text("words")
    with pytest.raises(tb.TunebookError, match=r"1\.mid: is not a MIDI file"):
        FolderDataset(songs)
    with pytest.raises(tb.TunebookError, match="holds no MIDI files"):
        FolderDataset(ROOT / "data/corgi")
