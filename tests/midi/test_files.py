import json
import struct

import mido
import numpy as np
import pytest
import symusic

import tunebook as tb
from tests.helpers import ROOT
from tests.music import heard, listed, midi_bytes
from tunebook.cli import main
from tunebook.midi import Midi, Vocab, files

PARTS = {
    (0, 33): [(0, 1, 40, 90), (1, 0.5, 43, 70), (1.5, 2, 43, 70)],
    (9, 0): [(0, 0.5, 36, 100), (2, 0.5, 38, 60)],
    (1, 80): [(0.5, 2, 72, 50), (1, 2, 72, 80)],  # one pitch, overlapping
}
NOTES = sorted((*note, channel == 9) for (channel, _), own in PARTS.items() for note in own)
PLAIN = midi_bytes(PARTS, tempo=100)


def named(raw):
    return midi_bytes(PARTS, tempo=100, first=[(0, mido.MetaMessage("track_name", name=raw))])


def with_division(raw, division):
    return raw[:12] + division + raw[14:]


def with_events(first=b"", last=b""):
    """Around those of the last track."""
    at = PLAIN.rindex(b"MTrk")
    body = first + PLAIN[at + 8 :] + last
    return PLAIN[: at + 4] + len(body).to_bytes(4) + body


RIFF = b"RMIDdata" + struct.pack("<I", len(PLAIN)) + PLAIN + b"LIST\4\0\0\0INFO"
SAME = {
    "type 1, tempo in the last track.mid": PLAIN,
    "type 0.mid": midi_bytes(PARTS, kind=0, tempo=100),
    "velocity 0.mid": midi_bytes(PARTS, zero_off=True, tempo=100),
    "2 ticks.MID": midi_bytes(PARTS, ticks=2, tempo=100),
    "32766 ticks.midi": midi_bytes(PARTS, ticks=32766, tempo=100),
    "karaoke.kar": midi_bytes(PARTS, tempo=100, first=[(1, mido.MetaMessage("lyrics", text="la"))]),
    "riff.rmi": b"RIFF" + struct.pack("<I", len(RIFF)) + RIFF,
    "macbinary.mid": b"\0\4song".ljust(128, b"\0") + PLAIN + b"\0" * 50,
    "latin-1.mid": named("Flûte à bec"),
    "shift-jis.mid": named("ピアノ".encode("shift-jis").decode("latin-1")),
    "a maker's own chunk.mid": PLAIN[:14] + b"XFIH\0\0\0\3abc" + PLAIN[14:],
    "too few tracks in its header.mid": PLAIN[:10] + b"\0\1" + PLAIN[12:],
    "sysex in two packets.mid": with_events(bytes.fromhex("00f003431200 00f704431200f7 00f701fa")),
    "an early end marker.mid": with_events(b"\0\xff\x2f\0"),
    "padding after the end.mid": with_events(last=b"\x1a\x1a\xf7"),
    # 25 frames of 40 ticks a second are 600 ticks a beat at this tempo.
    "smpte.mid": with_division(midi_bytes(PARTS, ticks=600, tempo=100), bytes([256 - 25, 40])),
}


@pytest.mark.parametrize("name", SAME)
def test_however_a_file_was_saved_it_has_the_same_notes_and_tokens(name, tmp_path):
    (tmp_path / name).write_bytes(SAME[name])
    report, midi = tb.check(tmp_path), Midi.read(tmp_path / name)
    assert ([(item.path, item.notes) for item in report.items], report.problems) == (
        [(name, 7)],
        [],
    )
    assert (listed(midi), midi.tempo, midi.seconds) == (NOTES, 100, pytest.approx(2.1))
    assert sorted(midi.pitches) == [40, 43, 43, 72, 72]
    assert np.array_equal(Vocab().encode(midi)[0], Vocab().encode(files.parse(PLAIN))[0])


@pytest.mark.parametrize("name", ["1-e1m1", "1-intro", "2-messag", "2-ultima"])
def test_real_songs_read_as_mido_reads_them(name):
    path = ROOT / f"data/freedoom/{name}.mid"
    assert listed(Midi.read(path)) == listed(Midi.read(symusic.Score(path))) == heard(path)
    assert Midi.read(path).seconds == pytest.approx(symusic.Score(path).to("second").end(), abs=9)


def test_time_follows_the_tempo_and_bars_the_signature_through_a_saved_file(tmp_path):
    changes = [(2, mido.MetaMessage("set_tempo", tempo=1_000_000))]
    changes += [(4, mido.MetaMessage("time_signature", numerator=6, denominator=8))]
    (tmp_path / "a.mid").write_bytes(midi_bytes({(0, 0): [(9, 1, 60, 64)]}, first=changes))
    midi = Midi.read(Midi.read(tmp_path / "a.mid").save(tmp_path / "b.mid"))
    assert midi.seconds == 9 == round(mido.MidiFile(tmp_path / "b.mid").length, 2)
    assert midi.bar_lines()[:4].tolist() == [0, 4, 7, 10]


def test_a_note_that_never_ends_is_read_and_listed_and_spoils_no_other(tmp_path):
    piano = [(0, None, 60, 64), (2, 1, 60, 64), (4, 1, 60, 64), (1, None, 64, 64), (7, 1, 50, 64)]
    drums = [(beat / 100, None, 42, 64) for beat in range(300)]
    (tmp_path / "a.mid").write_bytes(midi_bytes({(0, 0): piano, (9, 0): drums}, ticks=100))
    notes = listed(Midi.read(tmp_path / "a.mid"))
    expected = [(0, 2, 60), (1, 7, 64), (2, 1, 60), (4, 1, 60), (7, 1, 50)]
    assert ([note[:3] for note in notes if not note[4]], len(notes)) == (expected, 305)
    (problem,) = tb.check(tmp_path).problems
    assert ("302 notes with no end" in problem.message, problem.blocks_training) == (True, False)


def test_a_saved_file_gives_each_channel_one_instrument_and_says_what_it_lacks(tmp_path):
    song = Midi.read(ROOT / "data/freedoom/2-adrian.mid")
    with pytest.warns(tb.TunebookWarning, match="but not these: .*pitch bends"):
        Midi.read(ROOT / "data/freedoom/1-e1m1.mid").save(tmp_path / "a.mid")
    path = song.save(tmp_path / "a.mid")
    programs = {(m.channel, m.program) for m in mido.MidiFile(path) if m.type == "program_change"}
    assert len(programs) == len(dict(programs)) > 5
    assert [note[2:] for note in heard(path)] == [note[2:] for note in listed(song)]


BAD = {
    "silent.mid": (midi_bytes({(0, 0): []}), "has no notes"),
    "within a track.mid": (PLAIN[:-9], "is cut short: it has 2 whole tracks of 3"),
    "between tracks.mid": (PLAIN[: PLAIN.rindex(b"MTrk")], "is cut short: it has 2 whole"),
    "header.mid": (PLAIN[:10], "is cut short"),
    "page.mid": (b"<html>MThd is what it should start with</html>", "is not a MIDI file"),
    "empty.mid": (b"", "is empty"),
    "patterns.mid": (midi_bytes(PARTS, kind=2), "is type 2"),
    "no ticks.mid": (with_division(PLAIN, b"\0\0"), "gives no length for a tick"),
    "endless.mid": (midi_bytes({(0, 0): [(2e5, 1, 60, 64)]}), "limit of 100,000 beats"),
    "huge.mid": (PLAIN + bytes(16 << 20), "limit of 16 MiB"),
}


def test_every_bad_file_is_listed_with_its_cause(tmp_path, capsys):
    for name, (raw, _) in BAD.items():
        (tmp_path / name).write_bytes(raw)
    (tmp_path / "good.mid").write_bytes(PLAIN)
    (tmp_path / "good.txt").write_text("a tune")
    assert main(["check", str(tmp_path), "--json"]) == 1
    found = json.loads(capsys.readouterr().out)
    seconds = pytest.approx(2.1)
    assert found["items"] == [
        {"path": "good.mid", "caption": "a tune", "notes": 7, "seconds": seconds}
    ]
    causes = {problem["path"]: problem["message"] for problem in found["problems"]}
    assert {name: BAD[name][1] in cause for name, cause in causes.items()} == dict.fromkeys(
        BAD, True
    )
    with pytest.raises(tb.TunebookError, match=r"page\.mid: is not a MIDI file"):
        Midi.read(tmp_path / "page.mid")


def test_a_file_that_is_cut_anywhere_is_refused():
    for size in range(len(PLAIN)):
        with pytest.raises(ValueError, match=r"cut short|empty|not a MIDI"):
            files.parse(PLAIN[:size])


def test_a_damaged_file_is_refused_or_gives_valid_tokens():
    chance, read = np.random.default_rng(0), 0
    for _ in range(1500):
        raw = np.frombuffer(PLAIN, np.uint8).copy()
        raw[chance.integers(len(raw), size=2)] = chance.integers(256, size=2)
        try:
            score = files.parse(raw.tobytes())
        except ValueError:
            continue
        tokens, read = Vocab().encode(score)[0], read + 1
        assert ((tokens >= 0) & (tokens < Vocab().sizes)).all()
        assert len(files.parse(files.dump(score)).notes) == len(score.notes)
    assert 100 < read < 1400


def test_a_note_sounds_at_its_pitch_and_time():
    raw = midi_bytes({(0, 16): [(2, 2, 69, 100)], (9, 0): [(6, 1, 42, 100)]})
    samples, rate = Midi.read(files.parse(raw)).audio()
    seconds = samples[: 4 * rate].reshape(4, rate)
    assert np.abs(np.fft.rfft(seconds[1])).argmax() == 440
    assert (seconds[0].any(), seconds[2, rate // 5 :].any(), seconds[3].any()) == (
        False,
        False,
        True,
    )
    assert 0.1 < np.abs(samples).max() <= 1


@pytest.mark.parametrize("event", [b"\xb1\x07\xc8", b"\xe1\xff\x90", b"\xd1\xf0", b"\xa1\x40\x80"])
def test_a_data_byte_over_127_in_an_event_that_is_not_used_is_read(event):
    assert listed(files.parse(with_events(b"\0" + event))) == listed(files.parse(PLAIN))
