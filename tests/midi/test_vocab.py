import mido
import numpy as np
import pytest
import torch

import tunebook as tb
from tests.midi.scores import random_midi
from tests.music import heard, listed, midi_bytes
from tunebook.midi import Vocab, wavtool2midi

NARROW = Vocab(24, 96, 24, 48, 20, 127, 2, 1, 96, 4, 384, 4, 24)


def notes(*rows):
    return wavtool2midi(
        [dict(zip(("pitch", "start", "end", "velocity"), r, strict=True)) for r in rows]
    )


def test_a_token_is_a_row_and_the_accompaniment_comes_first():
    melody, bass = notes((64, 1, 1.5, 1), (60, 1, 3, 40 / 127)), notes((36, 0.5, 4, 20 / 127))
    begin, backing, tempo, note, end = (
        getattr(NARROW, name).index for name in ("begin", "accompaniment", "tempo", "note", "end")
    )
    assert NARROW.midi_to_tensor(melody, accompany=bass, strict=True).tolist() == [
        [begin, 0, 0, 0, 0, 0, 0],
        [backing, 12, 36, 84, 0, 0, 0],
        [tempo, 0, 0, 0, 0, 0, 120],
        [note, 24, 60, 48, 10, 0, 0],
        [note, 0, 64, 12, 53, 0, 0],
        [end, 0, 0, 0, 0, 0, 0],
    ]


@pytest.mark.parametrize("seed", range(40))
def test_any_quantised_score_comes_back_from_its_tokens_and_from_their_file(seed, tmp_path):
    chance = np.random.default_rng(seed)
    low, ticks = int(chance.integers(100)), int(chance.choice([1, 4, 12, 24, 96]))
    step, bar = int(chance.integers(1, 20)), int(chance.integers(1, 8))
    vocab = Vocab(
        low, low + 27, low, low + 27, 5, 120, step, 1, 9 * ticks, bar, 16 * ticks, 16, ticks
    )
    own, other = (random_midi(chance, int(chance.integers(0, 60)), vocab) for _ in range(2))
    tokens = vocab.midi_to_tensor(own, other, strict=True)
    padded = torch.cat([tokens, torch.zeros_like(tokens)])
    back = vocab.tensor_to_midi(padded), vocab.tensor_to_midi(padded, accompaniment=True)
    fields = ["start", "duration", "pitch", "velocity", "instrument"]
    for ours, given in zip(back, (own, other), strict=True):
        assert sorted(ours.notes[fields].tolist()) == sorted(given.notes[fields].tolist())
    path = back[0].save(tmp_path / "a.mid")
    assert heard(path) == listed(own)
    assert torch.equal(vocab.midi_to_tensor(path, back[1], strict=True), tokens)


@pytest.mark.parametrize(
    ("own", "other", "loss", "kept"),
    [
        ([(99, 0, 1, 1)], [], "pitches folded by octaves", (0, 1, 87, 126)),
        ([(0, 0, 1, 1)], [], "pitches folded by octaves", (0, 1, 24, 126)),
        ([(60, 0, 1, 1)], [(60, 0, 1, 1)], "pitches folded by octaves", (0, 1, 60, 126)),
        ([(60, 0, 5, 1)], [], "durations clipped", (0, 4, 60, 126)),
        ([(60, 0, 1, 0)], [], "velocities clipped", (0, 1, 60, 20)),
        ([(60, 17, 18, 1)], [], "rests shortened", (16, 1, 60, 126)),
        (
            [(60, 0, 1, 1)],
            [(30, 16, 17, 1)],
            "accompaniment notes past its last bar",
            (0, 1, 60, 126),
        ),
    ],
)
def test_a_loss_is_an_error_when_strict_and_otherwise_counted_and_shown(own, other, loss, kept):
    both = notes(*own), notes(*other)
    with pytest.raises(tb.TunebookError, match=f"would lose these: {loss}: 1$"):
        NARROW.midi_to_tensor(*both, strict=True)
    with pytest.warns(tb.TunebookWarning, match=f"{loss}: 1$"):
        tokens = NARROW.midi_to_tensor(*both)
    assert NARROW.losses(*both) == {loss: 1}
    assert listed(NARROW.tensor_to_midi(tokens)) == [(*kept, False)]


def test_what_a_file_has_besides_notes_is_counted(tmp_path):
    events = [mido.Message("control_change", control=64, value=127), mido.Message("pitchwheel")]
    events += [
        mido.MetaMessage("set_tempo", tempo=9**6),
        mido.MetaMessage("time_signature", numerator=3),
    ]
    parts = {(0, 0): [(0, 1, 60, 64)], (1, 0): []}  # so they are in a track with no notes
    raw = midi_bytes(parts, first=[(1, event) for event in events])
    (tmp_path / "a.mid").write_bytes(raw)
    kinds = ["controller changes", "pitch bends", "tempo changes", "time signatures"]
    assert Vocab().losses(tmp_path / "a.mid") == dict.fromkeys(kinds, 1)
    with pytest.raises(tb.TunebookError, match=r"a\.mid: the tokens would lose"):
        Vocab().midi_to_tensor(tmp_path / "a.mid", strict=True)


def test_rounding_to_the_grid_is_no_loss():
    tokens = NARROW.midi_to_tensor(notes((60, 0.51, 0.511, 41.2 / 127)), strict=True)
    assert listed(NARROW.tensor_to_midi(tokens)) == [(0.5, round(1 / 24, 4), 60, 42, False)]


def test_a_drum_is_never_folded_and_shares_no_value_with_a_pitch(tmp_path):
    (tmp_path / "a.mid").write_bytes(midi_bytes({(9, 0): [(0, 1, 5, 64), (1, 1, 60, 64)]}))
    tokens = NARROW.midi_to_tensor(tmp_path / "a.mid", strict=True)
    assert tokens[2:4, 2].tolist() == [133, 188]
    assert heard(NARROW.tensor_to_midi(tokens).save(tmp_path / "b.mid")) == heard(
        tmp_path / "a.mid"
    )


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Vocab(60, 65), "highest_pitch must be at least 71"),
        (lambda: Vocab(velocity_step=0), "velocity_step is a whole number from 1"),
        (lambda: Vocab(ticks_per_beat=1.5), "ticks_per_beat is a whole number"),
        (lambda: notes((60, 0, 1, 1), (60, 0, 1, 100)), "1.velocity: .* less than or equal to 1"),
        (lambda: notes((60, 2, 1, 1)), "ends before it starts"),
        (lambda: notes((128, 0, float("nan"), 1)), "0.pitch"),
        (lambda: wavtool2midi({"tracks": []}), "valid list"),
        (lambda: Vocab().midi_to_tensor([60]), "not a list"),
        (lambda: Vocab().tensor_to_midi(torch.zeros(2, 5, 7).long()), r"as \(tokens, 7\)"),
        (lambda: Vocab().tensor_to_midi(torch.tensor([[4, 0, 256, 1, 0, 0, 0]])), "its pitch"),
        (lambda: Vocab().tensor_to_midi(torch.ones(2, 7).long()), "2 sequences"),
    ],
)
def test_bad_values_are_named(make, cause):
    with pytest.raises(tb.TunebookError, match=cause):
        make()
