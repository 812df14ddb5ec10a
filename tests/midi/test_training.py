import shutil

import numpy as np
import pytest
import torch

import tunebook as tb
from tests.helpers import ROOT, assert_same_bits, distance, python
from tests.music import heard, listed, midi_bytes, save_song
from tunebook import midi
from tunebook.cli import main
from tunebook.midi import Composer, Embedder, FolderDataset, Midi, Vocab, files, model
from tunebook.midi.songs import Recipe, read_baseline


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"micro_batch_size": 3, "schedule": "cosine", "caption_dropout": 0.3},
        {"precision": "bfloat16"},
    ],
    ids=str,
)
def test_resume_is_exact_through_later_epochs_and_an_emptied_cache(
    rehearse, stopped_at, cache, changes
):
    for step in (1, 5):
        run = stopped_at(rehearse(**changes), step)
    shutil.rmtree(cache)
    assert_same_bits(tb.resume(run), tb.fit(rehearse("straight", **changes)))


def test_a_resume_parses_only_the_songs_that_it_trains_on(rehearse, monkeypatch):
    quiet = {"batch_size": 1, "evaluate_every": 0, "preview_every": 0, "preview_prompts": None}
    run, parsed, parse = tb.fit(rehearse(steps=1, **quiet)), [], files.parse
    before = read_baseline(run.folder)
    monkeypatch.setattr(files, "parse", lambda raw: parsed.append(raw) or parse(raw))
    tb.resume(run, steps=2)
    assert len(parsed) == 1
    assert read_baseline(run.folder) == before != {}

    other = tb.fit(rehearse("other", steps=1, bars=1, **quiet))
    assert read_baseline(other.folder) != before


def test_muon_is_the_default_and_a_branch_that_names_it_keeps_its_momentum(rehearse, tmp_path):
    run = tb.fit(rehearse())
    assert run.config.optimizer == "muon"
    branch = run.branch(3, tmp_path / "branch", optimizer="muon")
    assert distance(branch.adapter().weights, run.adapter().weights) == 0


def test_a_plain_loop_over_the_shown_batches_reaches_the_same_weights(rehearse, t5):
    """One phrase at a time, with nothing packed, and every token weighing the same."""
    config = rehearse(
        steps=3, micro_batch_size=4, max_grad_norm=0, learning_rate=1e-3, optimizer="adamw"
    )
    run, embedder = tb.fit(config), Embedder(t5)
    recipe = Recipe.of(run.config)
    first = model.initial_weights(0, model.weight_shapes(recipe, 32))
    decoder = model.load_decoder(recipe, first).requires_grad_()
    optimizer = torch.optim.AdamW(decoder.parameters(), 1e-3, weight_decay=0.01)
    for step in (1, 2, 3):
        batch, losses, counts = run.batch(step), [], []
        for number, caption in enumerate(batch.captions):
            tokens = torch.tensor(batch.tokens[batch.segments == number])
            text = embedder(**embedder.tokenize(caption))
            sizes = {"length": len(tokens), "text_length": text.shape[1], "row": 0, "offset": 0}
            one = {"tokens": tokens[None], "text": text} | {
                k: torch.tensor([v]) for k, v in sizes.items()
            }
            losses.append(model.phrase_losses(decoder, one).sum())
            counts.append(int(np.isin(tokens[:, 0], (1, 2), invert=True).sum()))
        np.testing.assert_allclose(batch.losses, torch.stack(losses).detach(), rtol=1e-4)
        loss = sum(each * count for each, count in zip(losses, counts, strict=True)) / sum(counts)
        assert run.metrics()["loss"][step - 1] == pytest.approx(loss.item(), rel=1e-4)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    theirs = {name: w.detach().numpy() - first[name] for name, w in decoder.named_parameters()}
    assert distance({k: w - first[k] for k, w in run.adapter().weights.items()}, theirs) < 1e-2


def test_a_batch_is_the_songs_own_notes_varied_and_truly_described(rehearse, songs):
    run, vocab = (
        tb.fit(rehearse(transpose=12, vary_velocity=0, vocab={"velocity_step": 1})),
        Vocab(velocity_step=1),
    )
    notes, shifts, backed = {path.name: heard(path) for path in songs.iterdir()}, set(), 0
    shutil.rmtree(songs)  # the run has its own copies
    every_word = set()
    for batch in map(run.batch, range(1, 7)):
        for number, (path, choice) in enumerate(zip(batch.paths, batch.choices, strict=True)):
            own, other = (
                vocab.tensor_to_midi(batch.tokens[batch.segments == number], b) for b in (0, 1)
            )
            for start, duration, pitch, velocity, is_drum in listed(own) + listed(other):
                start, pitch = (
                    start + batch.starts[number],
                    pitch - choice.semitones * (not is_drum),
                )
                assert (start, duration, pitch, velocity, is_drum) in notes[path]
            said = set(batch.captions[number].replace(",", "").split())
            assert "low" not in said or own.pitches.mean() < 48
            assert "high" not in said or own.pitches.mean() >= 67
            assert ("drums" in said) == (not len(own.pitches))
            every_word |= said
            shifts, backed = shifts | {choice.semitones}, backed + bool(len(other.notes))
    assert {"low", "high", "drums"} <= every_word
    assert (len(shifts) > 10, 10 < backed < 32) == (True, True)


def test_long_phrases_are_cut_and_losses_and_long_captions_are_shown(rehearse, tmp_path):
    (folder := tmp_path / "one").mkdir()
    run_up = [(at / 8, 0.125, 30 + at % 90, 64) for at in range(100)]
    (folder / "a.mid").write_bytes(midi_bytes({(0, 0): run_up}))
    (folder / "a.txt").write_text("word " * 40 + "\n低いベース", "utf-8")
    config = rehearse(data=folder, batch_size=2, steps=1, transpose=0, vocab={"lowest_pitch": 32})
    with pytest.warns(tb.TunebookWarning) as warned:
        run = tb.fit(config)
    for message in (
        "no song is held out",
        "pitches folded by octaves: 4",
        "a.mid: is cut after 128 tokens, and loses “ord word word",
        "a.mid: has letters that this T5 does not know, and reads as all alike: “低いベース”",
    ):
        assert message in run.status.message
    assert len(warned) == 3
    assert (run.batch(1).tokens[..., 0] == Vocab.note.index).sum() == 100


def test_a_checkpoint_alone_composes_and_its_previews_are_what_it_gives(
    rehearse, songs, t5, tmp_path
):
    run = tb.fit(rehearse())
    bass = Midi.read(save_song(tmp_path / "other.mid", 7, bars=2))
    lone = shutil.copy(run.checkpoints()[6], tmp_path / "mine.zip")
    shutil.rmtree(songs)
    compose = Composer(lone, model=shutil.copytree(t5, tmp_path / "moved"))
    assert listed(compose("low bass")) == heard(run.folder / "samples/0000006_1.mid")
    assert listed(compose("low bass")) != listed(compose("low bass", seed=1))
    with pytest.warns(tb.TunebookWarning, match="the prompt has letters"):
        compose("ピアノ")
    both = compose("high flute", accompany=bass)
    assert (set(listed(both)) > set(listed(bass)), both.tempo) == (True, 160)
    assert (Composer(run).step, Composer(run, 2).step) == (run.best_step(), 2)
    (crowded := tmp_path / "crowded.mid").write_bytes(
        midi_bytes({(0, 0): [(0, 1, p, 9) for p in range(61)]})
    )
    with pytest.raises(tb.TunebookError, match="give one part of it"):
        compose("", accompany=crowded)
    with pytest.raises(tb.TunebookError, match="no checkpoint at step 3; the nearest are 2, 4, 6"):
        Composer(run, 3)


def test_a_run_starts_from_another_and_is_no_lora(rehearse, configure, tmp_path, capsys):
    first = tb.fit(rehearse("first"))
    second = tb.fit(rehearse("second", start_from=first.folder, steps=1))
    assert second.held_out_loss()[0] == first.held_out_loss()[6]
    with pytest.raises(tb.TunebookError, match="is not a text-to-MIDI decoder with this"):
        tb.fit(rehearse("wider", start_from=first.folder, decoder_width=64))
    for use in (
        lambda: first.export(tmp_path / "out"),
        lambda: tb.diff(first, second.adapter()),
        lambda: tb.explore.adapters(first),
        lambda: tb.explore.blocks(first),
        lambda: tb.views.plot_drift(first),
        lambda: tb.fit(configure(start_from=first.folder)),
    ):
        with pytest.raises(tb.TunebookError, match="is a whole text-to-MIDI model"):
            use()
    assert main(["resume", str(first.folder), "--steps", "7"]) == 0
    assert "finished at step 7; fixed-phrase loss" in capsys.readouterr().out


def test_changed_songs_and_settings_are_refused_until_accepted(rehearse, stopped_at, songs):
    run = stopped_at(rehearse(held_out_share=0), 2)
    before = run.batch(2).tokens
    with pytest.raises(tb.TunebookError, match="transpose was 5 and is now 0"):
        tb.fit(rehearse(held_out_share=0, transpose=0))
    save_song(songs / "0.mid", 9)
    with pytest.raises(tb.TunebookError, match=r"0\.mid: the song changed"):
        tb.resume(run)
    assert tb.resume(run, accept_changed_data=True).status.state == "finished"
    assert np.array_equal(run.batch(2).tokens, before)


def test_a_song_that_was_trained_on_is_never_held_out_later(rehearse, stopped_at, songs):
    save_song(songs / "5.mid", 5)
    run = stopped_at(rehearse(), 3)
    (songs / FolderDataset(songs).songs(1)[0]).unlink()
    with pytest.warns(tb.TunebookWarning, match="no song is held out"):
        tb.resume(run, accept_changed_data=True)
    assert (list(run.held_out_loss()), list(run.fixed_loss())) == ([0, 3], [0, 3, 6])


def test_a_held_out_folder_takes_the_place_of_the_share(rehearse, songs, tmp_path):
    save_song(tmp_path / "spare/new.mid", 8)
    Midi.read(songs / "1.mid").save(tmp_path / "spare/again.mid")
    with pytest.warns(
        tb.TunebookWarning, match=r"again\.mid: is held out, but 1\.mid is the same song"
    ):
        run = tb.fit(rehearse(held_out=tmp_path / "spare", steps=5))
    assert len({path for step in range(1, 6) for path in run.batch(step).paths}) == 5
    assert list(run.held_out_loss()) == [0, 3, 5]


def test_precompute_leaves_a_run_nothing_to_encode(rehearse, monkeypatch):
    assert tb.precompute(rehearse()).counts["texts"] > 10
    monkeypatch.delattr("tunebook.midi.t5.load")
    assert tb.fit(rehearse()).status.state == "finished"


def test_what_does_not_suit_the_model_is_named(rehearse, configure, songs, photos):
    for config, cause in [
        (rehearse("a", rank=4), "trains on MIDI, so rank does not apply"),
        (rehearse("b", backend="mlx"), "does not train MIDI"),
        (rehearse("c", data=photos), "holds no MIDI files"),
        (rehearse("d", vocab={"lowest": 1}), 'unknown key "lowest"; .*lowest_pitch'),
        (configure("e", bars=2), "so bars does not apply"),
        (configure("f", data=songs), "its MIDI files need a T5 model"),
    ]:
        with pytest.raises(tb.TunebookError, match=cause):
            tb.fit(config)
    with pytest.raises(tb.TunebookError, match="no buckets to plan"):
        tb.plan(rehearse())
    with pytest.raises(tb.TunebookError, match="is not a text-to-MIDI run"):
        Composer(tb.fit(configure("g", steps=1, preview_every=0)))


@pytest.mark.slow
def test_a_run_shows_and_plays_with_no_framework(rehearse, tmp_path):
    code = """
import sys
sys.modules.update(dict.fromkeys(["torch", "transformers"]))
import tunebook as tb
from tunebook.midi import Midi
run, E = tb.Run(sys.argv[1]), tb.explore
run._repr_mimebundle_(), tb.check(run.config.data)._repr_html_(), run.report(sys.argv[2])
for instrument in (E.dataset, E.batch, E.loss, E.ranking, E.checkpoints, E.runs):
    assert "image/png" in (made := instrument(run))._repr_mimebundle_() and not made.failure
print("<audio" in Midi.read(run.config.data / "0.mid")._repr_html_(), len(run.dataframe()))
"""
    assert python(code, tb.fit(rehearse()).folder, tmp_path / "page.html") == "True 7\n"


def test_float16_resumes_exactly(rehearse, stopped_at):
    straight = tb.fit(rehearse("straight", precision="float16"))
    assert_same_bits(tb.resume(stopped_at(rehearse(precision="float16"), 3)), straight)


def test_midi_refuses_a_budget(rehearse):
    with pytest.raises(tb.TunebookError, match="memory_budget does not apply"):
        tb.fit(rehearse(memory_budget=4))


def test_the_docs_have_every_public_name():
    page = (ROOT / "docs/midi.md").read_text()
    assert [name for name in midi.__all__ if f"`{name}" not in page] == []
