"""MIDI files written and read by mido, which shares no code with symusic, and a small T5."""

import io
from collections import defaultdict

import mido
import numpy as np


def midi_bytes(parts, ticks=480, kind=1, tempo=120, zero_off=False, first=()):
    """`parts` is {(channel, program): [(start, duration, pitch, velocity)]}, in beats. A duration
    of None never ends. `first` is more (beat, message) for the last track."""
    tracks = []
    for (channel, program), notes in parts.items():
        events = [(-1, mido.Message("program_change", channel=channel, program=program))]
        for start, duration, pitch, velocity in notes:
            key = {"channel": channel, "note": pitch}
            events.append((start + 1e-9, mido.Message("note_on", velocity=velocity, **key)))
            if duration is not None:
                off = mido.Message("note_on" if zero_off else "note_off", velocity=0, **key)
                events.append((start + duration, off))
        tracks.append(events)
    tracks[-1] += [(0, mido.MetaMessage("set_tempo", tempo=mido.bpm2tempo(tempo))), *first]
    file = mido.MidiFile(type=kind, ticks_per_beat=ticks)
    for events in [[e for track in tracks for e in track]] if kind == 0 else tracks:
        now, track = 0, file.add_track()
        for beat, message in sorted(events, key=lambda event: event[0]):
            tick = max(round(beat * ticks), 0)
            track.append(message.copy(time=tick - now))
            now = tick
    file.save(file=(buffer := io.BytesIO()))
    return buffer.getvalue()


def heard(path):
    """Sorted (start, duration, pitch, velocity, is a drum), as mido reads a file."""
    file, notes = mido.MidiFile(path), []
    for track in file.tracks:
        now, sounding = 0, defaultdict(list)
        for message in track:
            now += message.time
            if message.type == "note_on" and message.velocity:
                sounding[message.channel, message.note].append((now, message.velocity))
            elif message.type[:5] == "note_" and sounding[message.channel, message.note]:
                start, velocity = sounding[message.channel, message.note].pop(0)
                beats = (round(t / file.ticks_per_beat, 4) for t in (start, now - start))
                notes.append((*beats, message.note, velocity, message.channel == 9))
    return sorted(notes)


def listed(midi):
    """The same of ours."""
    rows = midi.notes.tolist()
    return sorted((round(s, 4), round(d, 4), p, v, i == 128) for s, d, p, v, i, _ in rows)


def save_song(path, seed, bars=8):
    """A bass, a lead and drums, in 4/4."""
    chance = np.random.default_rng(seed)

    def line(low, step):
        starts = [beat for beat in np.arange(0, 4 * bars, step) if chance.random() < 0.8]
        return [
            (s, step, low + int(chance.integers(8)), int(chance.integers(40, 99))) for s in starts
        ]

    parts = {(0, 33): line(36, 1), (1, 80): line(72, 0.5), (9, 0): line(36, 2)}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(midi_bytes(parts, tempo=90 + 10 * seed))
    return path


def save_t5(folder):
    import torch

    from tunebook.diffusion.families import stand_ins

    torch.manual_seed(0)
    for part in stand_ins._t5():
        part.save_pretrained(folder)
    return folder
