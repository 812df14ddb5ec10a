import base64
import io
import re
import shutil

import av
import numpy as np
import pytest

import tunebook as tb
from tests.helpers import until, words
from tests.music import heard, listed
from tunebook.midi import Composer, DataGenerator, FolderDataset
from tunebook.midi.views import rolls
from tunebook.runs.reader import as_run

HOSTILE = '<b>$x^$ & "q"'


def attached(html, kind):
    return [base64.b64decode(raw) for raw in re.findall(rf'data:audio/{kind};base64,([^"]+)', html)]


def test_the_prompt_box_shows_plays_and_offers_what_the_composer_gives(rehearse, handle, tmp_path):
    run = tb.fit(rehearse())
    panel = handle(tb.explore.prompt(run, 6))
    assert panel["Prompt"] == "low bass"
    panel["Prompt"], panel["Seed"], panel["Temperature"] = HOSTILE, 4, 0.5
    panel.press("Another")
    expected = Composer(run, 6)(HOSTILE, seed=5, temperature=0.5)
    panel.saves(rolls.roll_figure(expected, title=f"“{HOSTILE}”"))
    panel.says(f"{HOSTILE}, seed 5")
    assert "<b>" not in panel.html()
    (tmp_path / "got.mid").write_bytes(*attached(panel.html(), "midi"))
    assert heard(tmp_path / "got.mid") == listed(expected)
    with av.open(io.BytesIO(*attached(panel.html(), "mpeg"))) as file:
        played = np.hstack([frame.to_ndarray()[0] for frame in file.decode(audio=0)])
    samples = expected.audio(60)[0]
    assert np.corrcoef(played[: len(samples)], samples)[0, 1] > 0.9
    assert not panel.unused()

    assert not panel.find(".tb-note")
    panel["Prompt"] = "低 " + "a" * 124 + "<b>"  # a token a letter, one a word, and one to end
    unknown, cut = panel.text(".tb-note").split("\n")
    assert unknown.endswith("does not know, and reads as all alike: “低”")
    assert cut == "Note: the prompt is cut after 128 tokens, and loses “<b>”"
    panel["Prompt"] = "a" * 126
    assert not panel.find(".tb-note")


def test_the_song_browser_shows_each_phrase_and_what_is_wrong(songs, handle):
    (songs / "1.txt").write_text(HOSTILE)
    (songs / "9.mid").write_text("words")
    panel = handle(tb.explore.dataset(songs))
    panel.says("low bass, sparse, slow")
    panel["Phrase"] = 3
    panel.says("high synth lead, steady, slow")
    panel["Song"] = "1.mid"
    panel.says(HOSTILE)
    assert (panel["Phrase"], "<b>" in panel.html()) == ("1", False)
    panel["Song"] = "9.mid"
    panel.says("9.mid: is not a MIDI file")
    assert not attached(panel.html(), "mpeg")
    shutil.copy(songs / "1.mid", songs / "9.mid")
    panel["Song"] = "9.mid"
    assert attached(panel.html(), "mpeg"), "a file that has changed is read again"
    (songs / "9.mid").write_text("words")
    assert "9.mid: is not" in words(tb.views.plot_dataset(songs, show="problems"))
    assert "5 MIDI files, 1 with a caption, 1 problem" in tb.check(songs)._repr_html_()


def test_the_batch_viewer_and_dashboard_show_and_play_a_midi_run(rehearse, handle):
    run = tb.fit(rehearse(batch_size=10, prompt=HOSTILE))
    panel = handle(tb.explore.batch(run, 2))
    panel.saves(tb.views.plot_batch(run, 2))
    assert len(attached(panel.html(), "mpeg")) == 8
    panel["Page"] = 2
    panel.saves(tb.views.plot_batch(run, 2, page=2))
    assert (len(attached(panel.html(), "mpeg")), "<b>" in panel.html()) == (2, False)
    padding = (run.batch(2).tokens[..., 0] == 0).mean()
    assert f"{padding:.1%} padding" in words(tb.views.plot_batch(run, 2))

    dashboard = handle(run)
    assert not dashboard.find(".tb-error")
    assert len(attached(dashboard.html(), "midi")) == 1 + 8  # the sample, and a page of the batch
    for plot in ("loss", "training", "columns", "samples", "ranking", "checkpoints", "runs"):
        said = words(getattr(tb.views, f"plot_{plot}")(run))
        assert not re.search("noise|timestep|picture|squared|photo|adapter", said), said
    steps, parts = as_run(run).log.parts("held_out_loss")
    assert dict(zip(steps, parts.sum(0).round(9), strict=True)) == {
        step: round(loss, 9) for step, loss in run.held_out_loss().items()
    }


@pytest.mark.slow
def test_the_checkpoint_picker_draws_missing_samples_as_training_would(rehearse, handle):
    run = tb.fit(rehearse(checkpoint_every=6))
    expected = run.samples(6)
    (run.folder / "samples/0000006.png").unlink()
    handle(tb.explore.checkpoints(run)).press("Sample more")
    until(lambda: 6 in run.sample_steps())
    assert np.array_equal(run.samples(6), expected)


def test_a_generators_batch_shows_itself(songs):
    batch = next(DataGenerator(FolderDataset(songs), pack=True, token_field="tgt").generate())
    assert batch._repr_png_().startswith(b"\x89PNG")
