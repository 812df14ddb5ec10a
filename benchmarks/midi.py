"""Text to MIDI on the sample songs: tokenising beside MidiTok, padding, memory at ten times the
corpus, and what a default run learns. Needs Linux, and MidiTok from the "bench" extra."""

import statistics
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
from racing import ROOT, afresh, main, resident, spread

import tunebook as tb
from tunebook.midi import Composer, DataGenerator, FolderDataset, Midi, Vocab
from tunebook.midi.songs import read_baseline
from tunebook.runs.reader import as_run

SONGS = ROOT / "data/freedoom"
FILES = sorted(SONGS.glob("*.mid"))
T5 = "google-t5/t5-small"
ROUNDS, SEEDS = 5, 50


def speed():
    import miditok

    vocab = Vocab()
    ways = {"Tunebook": lambda path: vocab.encode(Midi.read(path))}
    for kind in (miditok.REMI, miditok.Octuple):
        # Its defaults, with the programs and tempos that ours has too, and room for every bar.
        options = {"use_programs": True, "use_tempos": True, "max_bar_embedding": 1000}
        ways[kind.__name__] = kind(miditok.TokenizerConfig(**options)).encode
    seconds = {name: [] for name in ways}
    for _ in range(ROUNDS):
        for name, tokenise in ways.items():
            began = time.perf_counter()
            for path in FILES:
                tokenise(path)
            seconds[name].append(time.perf_counter() - began)
    for name, own in seconds.items():
        ratios = spread(np.divide(own, seconds["Tunebook"]), ".0f")
        print(f"{name}: {statistics.median(own):.2f} s, {ratios} times ours")


def padding():
    data = FolderDataset(SONGS)
    for continuous, pack in ((False, False), (False, True), (True, True)):
        batches = DataGenerator(data, continuous=continuous, pack=pack).generate()
        wasted = np.mean([batch.segments.numpy() < 0 for batch in batches])
        print(f"{continuous=}, {pack=}: {wasted:.1%} padding")


def epoch(folder):
    for _ in DataGenerator(FolderDataset(folder), pack=True).generate():
        pass


def short_run(folder):
    with tempfile.TemporaryDirectory() as out:
        tb.fit(tb.Config(model=T5, data=folder, out=out, steps=30), progress=False)


def peak(work, folder):
    """MiB, of a whole new process, and above its imports."""
    import torch  # noqa: F401

    warnings.simplefilter("ignore")
    before = resident("VmRSS")
    work(folder)
    return resident() / 2**20, (resident() - before) / 2**20


def memory():
    with tempfile.TemporaryDirectory() as larger:
        for number in range(10):  # each a little later, so that none is a copy of another
            for path in FILES:
                midi = Midi.read(path)
                midi.notes["start"] += 4 * number
                midi.save(Path(larger, f"{number}-{path.name}"))
        tb.precompute(tb.Config(model=T5, data=larger, out=larger), progress=False)
        for work in (epoch, short_run):
            one, ten = (afresh(peak, work, folder) for folder in (SONGS, larger))
            above = f"{one[1]:.0f} and {ten[1]:.0f} MiB above imports"
            print(f"{work.__name__}: peak at ten times ÷ peak {ten[0] / one[0]:.3f}; {above}")


def learning():
    with tempfile.TemporaryDirectory() as out:
        began = time.perf_counter()
        run = tb.fit(tb.Config(model=T5, data=SONGS, out=f"{out}/run"), progress=False)
        print(f"{run.status.step} steps in {time.perf_counter() - began:.0f} s")
        bigram, ours = (
            read_baseline(run.folder)["held_out_loss"],
            as_run(run).log.parts("held_out_loss")[1],
        )
        for name, *losses in zip(Vocab.columns, ours[:, -1], bigram, strict=True):
            print("{}: {:.2f}, bigram {:.2f}".format(name, *losses))
        print(
            f"held-out loss ÷ the bigram's {sum(bigram):.2f}: {ours[:, -1].sum() / sum(bigram):.2f}"
        )
        segments = [run.batch(step).segments for step in range(1, run.status.step, 10)]
        print(f"padding: {np.mean(np.concatenate([each.ravel() for each in segments]) < 0):.1%}")
        compose = Composer(run, run.status.step)
        for prompt in ("low", "high", "a deep bass line", "a high melody on a flute"):
            phrases = [compose(prompt, seed=seed).pitches for seed in range(SEEDS)]
            means = [pitches.mean() for pitches in phrases if len(pitches)]
            print(
                f"{prompt}: mean pitch {np.mean(means):.1f} ± {np.std(means):.1f} of {len(means)}"
            )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main(speed, padding, memory, learning)
