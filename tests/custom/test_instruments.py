"""Looking at a run of tb.train."""

import json
import wave

import numpy as np
import pytest
import torch
from PIL import Image

import tunebook as tb
from tests.custom.models import DATA, LABELS, Augmented, torch_model, torch_values
from tests.helpers import FRAMEWORKS, python, words
from tunebook.custom import shown as shown_files
from tunebook.runs.reader import as_run
from tunebook.views.ranking import HARD
from tunebook.views.settings import differences

TEXT = "<b>$x$</b> & more"
PICTURE = np.random.default_rng(0).integers(0, 256, (5, 7, 3), np.uint8)
TONE = np.sin(np.arange(800) / 5).astype(np.float32)


def sample(model):
    forms = [
        Image.fromarray(PICTURE),
        torch.tensor(PICTURE).permute(2, 0, 1) / 255,
        PICTURE / 127.5 - 1,
    ]
    return {
        "said": f"{TEXT} {model[4].bias[0]:.4f}",
        "drawn": forms,
        "heard": (torch.tensor(TONE), 8000),
    }


def test_samples_come_back_as_text_pictures_and_sound(train):
    run = train(model := torch_model(), sample=sample)
    text, *pictures, (waveform, rate) = run.samples()
    assert run.sample_steps() == [0, 2, 4, 6, 8]
    assert run.samples(0)[0] != text == f"{TEXT} {model[4].bias[0]:.4f}"
    assert [np.array_equal(each, PICTURE) for each in pictures] == [True] * 3
    assert (rate, waveform[:, 0]) == (8000, pytest.approx(TONE, abs=1e-4))
    with wave.open(str(run.folder / "samples/0000008_5.wav")) as file:
        assert (file.getframerate(), file.getnframes()) == (8000, 800)


def test_a_batch_shows_the_augmented_examples_that_the_model_got(train):
    got = []

    def loss(model, batch):
        got.append([[f"{row[0]:.6f}"] for row in batch[0]])
        return model(batch[0]).square().mean(1)

    run = train(None, Augmented(), loss, show=lambda each: f"{each[0][0]:.6f}", evaluate_every=0)
    assert [run.batch(step).shown for step in range(1, 9)] == got
    assert got[4][0][0] in words(tb.views.plot_batch(run, 5))


def test_what_is_shown_is_kept_once_and_within_a_limit(train, monkeypatch):
    run = train(show=lambda example: f"label {example[1]}")
    assert len(list(run.folder.glob("inputs/shown_*"))) == 3
    monkeypatch.setattr(shown_files, "MAX_SHOWN_BYTES", 100)
    with pytest.warns(tb.TunebookWarning, match="reached its limit"):
        run = train(None, Augmented(), name="full", show=lambda example: f"{example[0][0]:.6f}")
    assert (all(run.batch(1).shown), any(run.batch(8).shown)) == (True, False)


def test_the_ranking_finds_a_wrong_label(train):
    inputs = np.random.default_rng(1).normal(size=(22, 6)).astype(np.float32) * 0.1
    inputs[np.arange(22), LABELS] += 2
    labels = LABELS.copy()
    labels[13] = (labels[13] + 1) % 3
    torch.manual_seed(0)
    options = {"steps": 60, "learning_rate": 0.05, "checkpoint_every": 60}
    run = train(torch.nn.Linear(6, 3), list(zip(inputs, labels, strict=True)), **options)
    hardest, *others = run.ranking()
    assert (hardest.index, hardest.path, hardest.flags) == (13, "example 13", (HARD,))
    assert not any(HARD in rank.flags for rank in others)


def test_losses_at_and_below_zero_are_ranked_too(train):
    data = [np.full(6, at - 3, np.float32) for at in range(8)]
    with pytest.warns(tb.TunebookWarning, match="first step's gradient is zero"):
        run = train(None, data, lambda model, x: x[:, 0] + 0 * model(x).sum())
    assert [rank.index for rank in run.ranking()] == [7, 6, 5, 4, 3, 2, 1, 0]


def test_the_diff_of_a_full_fine_tune_is_how_far_each_layer_moved(train, tmp_path):
    run, first = train(), torch_values(torch_model())
    early, late = (torch_values(run.load_into(torch_model(), step)) for step in (2, 8))

    def apart(a, b, layer):
        names = [name for name in (f"{layer}.weight", f"{layer}.bias") if name in a]
        return np.linalg.norm(np.concatenate([(a[name] - b[name]).ravel() for name in names]))

    changes = tb.diff(run.checkpoints()[2], run).layers
    assert [change.name for change in changes] == ["0", "1", "4"]
    for each in changes:
        expected = [
            apart(*pair, each.name) for pair in ((early, first), (late, first), (late, early))
        ]
        assert [each.norm_a, each.norm_b, each.distance] == pytest.approx(expected, rel=1e-5)
    values = tb.views.plot_spectrum(run, layer="4").axes[0].lines[0].get_ydata()
    assert values == pytest.approx(np.linalg.svd(late["4.weight"] - first["4.weight"])[1], rel=1e-4)
    for refused in (lambda: run.export(tmp_path / "out"), lambda: tb.merge([run, run])):
        with pytest.raises(tb.TunebookError, match=r"not a LoRA adapter.*run.load_into"):
            refused()


def test_runs_are_compared_by_what_differs(train):
    runs = [train(name="a"), train(name="b", optimizer=torch.optim.SGD, learning_rate=0.1)]
    assert differences([*map(as_run, runs)]) == {
        "learning_rate": ["0.001", "0.1"],
        "optimizer": ["the default AdamW", "SGD"],
    }
    assert "differ only in learning_rate, optimizer" in words(tb.views.plot_runs(runs))


LOOK = """
import json, sys
sys.modules.update(dict.fromkeys(json.loads(sys.argv[2])))
import tunebook as tb
from tunebook.views.instrument import opened

run = tb.Run(sys.argv[1])
assert run._repr_mimebundle_()["image/png"]
names = ("batch", "loss", "ranking", "checkpoints", "adapters", "runs")
widgets = [*opened.values(), *(getattr(tb.explore, name)(run) for name in names)]
assert [widget.failure for widget in widgets] == [""] * 7, [w.failure for w in widgets]
run.report(run.folder.with_name("report.html"))
pages = [widget._page.parts for widget in widgets]
print(json.dumps(list(map("".join, pages))))
"""


@pytest.mark.slow
def test_every_instrument_shows_it_with_no_framework_and_text_stays_text(train, tmp_path):
    run = train(sample=sample, show=lambda _: [TEXT, PICTURE, (8000, TONE)], held_out=DATA[:5])
    dashboard, batch, *others = json.loads(python(LOOK, run.folder, json.dumps(FRAMEWORKS)))
    report = (tmp_path / "report.html").read_text()
    for page in (dashboard, batch, report):
        assert "&lt;b&gt;$x$&lt;/b&gt; &amp; more" in page
        assert "<audio" in page
    assert not any(
        "<b>$x$" in page or "Traceback" in page for page in (dashboard, batch, report, *others)
    )
    assert report.count('tb-figure" alt') == 5
    assert "held_out_accuracy" in words(tb.views.plot_training(run))


def test_tensorboard_gets_the_metrics_and_the_text(train, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = train(sample=sample)
    events = EventAccumulator(str(run.tensorboard(tmp_path / "logs"))).Reload()
    assert [each.value for each in events.Scalars("accuracy")] == run.metrics()["accuracy"].tolist()
    assert TEXT.encode() in events.Tensors("samples_1")[-1].tensor_proto.string_val[0]
    assert len(events.Images("samples_2")) > 1
