"""A Keras run's metric and patience, and going on in it after unfreezing layers."""

import shutil

import numpy as np
import pytest

import tunebook as tb
from tests.cluster.test_keras_runs import X, Y, build, same
from tests.helpers import FIXTURES, snapshot, words
from tunebook.keras import ReportCheckpointCallback, load_weights

pytestmark = pytest.mark.filterwarnings("ignore:.*has (finished|done):tunebook.TunebookWarning")

PHASES = [(0, 0.05, 2), (1, 0.01, 4), (2, 0.002, 5)]  # blocks unfrozen, rate, total of epochs


def fit(model, epochs, *callbacks, **options):
    options = {"validation_data": (X[32:], Y[32:]), "shuffle": False, "verbose": 0} | options
    return model.fit(X[:32], Y[:32], 16, epochs, callbacks=list(callbacks), **options)


def line(keras, loss="mse", rate=0.05):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(rate), loss, metrics=["mae"], run_eagerly=True)
    return model


def scripted(keras, values, name="val_mae"):
    """Returns a callback that gives a metric these values, in the epochs that measure it."""

    def replace(epoch, logs):
        if name in logs:
            logs[name] = values[epoch]

    return keras.callbacks.LambdaCallback(on_epoch_end=replace)


def crash(keras, at):
    def interrupt(epoch, logs):
        if epoch == at:
            raise InterruptedError

    return keras.callbacks.LambdaCallback(on_epoch_end=interrupt)


def blocks(keras):
    class Block(keras.layers.Layer):
        """tf-keras lists its variables in another order when it is frozen."""

        def __init__(self):
            super().__init__()
            self.norm, self.dense = keras.layers.BatchNormalization(), keras.layers.Dense(3)

        def build(self, shape):
            self.norm.build(shape), self.dense.build(shape)

        def call(self, x, training=None):
            return self.dense(self.norm(x, training=training))

    keras.utils.set_random_seed(0)
    return keras.Sequential([keras.Input((3,)), Block(), Block(), keras.layers.Dense(1)])


def unfreeze(keras, model, count, rate, loss="mse"):
    for at, layer in enumerate(model.layers[:2]):
        layer.trainable = at >= 2 - count
    model.compile(keras.optimizers.Adam(rate), loss, run_eagerly=True)
    return model


def script(keras, out, *others, phases=PHASES, **settings):
    """Returns the model after all the phases, and the epochs that were trained."""
    model, trained = blocks(keras), []
    for count, rate, epochs in phases:
        ours = ReportCheckpointCallback(out=out, **settings)
        trained += fit(unfreeze(keras, model, count, rate), epochs, *others, ours).epoch
    return model, trained


@pytest.mark.filterwarnings("ignore:Early stopping conditioned on")
def test_patience_ends_where_early_stopping_does_even_after_a_crash(keras, tmp_path):
    scores = scripted(keras, [0, 5, 0, 7, 0, 6, 0, 7, 0, 9, 0, 1])
    early = keras.callbacks.EarlyStopping("val_mae", patience=2, mode="max")
    assert fit(plain := line(keras), 12, scores, early, validation_freq=2).epoch[-1] == 7

    def train(*others, **changes):
        settings = {"maximize": "val_mae", "patience": 2, "keep_checkpoints": 1} | changes
        ours = ReportCheckpointCallback(out=tmp_path, **settings)
        return (model := line(keras)), fit(
            model, 12, scores, *others, ours, validation_freq=2
        ).epoch

    with pytest.raises(InterruptedError):
        train(crash(keras, 6))
    model, trained = train()
    run = tb.Run(tmp_path)
    assert trained == [6, 7]
    assert same(model, plain)
    assert (run.status.state, run.best_step(), list(run.checkpoints())) == ("finished", 8, [8, 16])
    with pytest.warns(tb.TunebookWarning, match=r"Raise patience.* val_mae with .*run, 8\)"):
        assert train()[1] == []
    assert "val_mae had not improved in 2" in run.status.message
    load_weights(model, run, "best")
    fit(plain := line(keras), 4)
    assert same(model, plain)
    assert train(patience=3)[1] == [8, 9, 10, 11]


def test_loss_means_the_training_loss_and_patience_waits_for_a_validation(keras, tmp_path):
    losses = scripted(keras, [3.0, 1.0, 2.0, 2.0], "loss")
    fit(line(keras), 4, losses, ReportCheckpointCallback(out=tmp_path / "a", minimize="loss"))
    assert tb.Run(tmp_path / "a").best_step() == 4
    ours = ReportCheckpointCallback(out=tmp_path / "b", patience=1)
    assert len(fit(line(keras), 4, losses, ours, validation_freq=4).epoch) == 4


def test_no_setting_is_ignored_in_silence(keras, tmp_path):
    def train(epochs, options=(), **settings):
        ours = ReportCheckpointCallback(out=tmp_path, **({"params": {"seed": 1}} | settings))
        return fit(line(keras), epochs, ours, **dict(options))

    with pytest.raises(tb.TunebookError, match=r"maximize, patience: .*give `out`"):
        ReportCheckpointCallback(maximize="val_mae", patience=1)
    with pytest.raises(tb.TunebookError, match="give one"):
        train(1, maximize="mae", minimize="loss")
    with pytest.raises(tb.TunebookError, match="or give fit validation data"):
        train(9, {"validation_data": None}, minimize="val_mae", keep_checkpoints=1)
    with pytest.raises(tb.TunebookError, match=r'"val_mea".* loss, mae, val_loss, val_mae'):
        train(9, {"validation_freq": 3}, minimize="val_mea", keep_checkpoints=1)
    run = tb.Run(tmp_path)
    assert (run.status.state, list(run.checkpoints())) == ("failed", [2, 4, 6])
    train(3, minimize="mae", notes="first")
    with pytest.warns(tb.TunebookWarning, match=r"not applied:\s+maximize = val_mae"):
        train(3, maximize="val_mae", notes="second")
    with pytest.raises(tb.TunebookError, match='"acc", which no epoch has measured'):
        train(3, maximize="acc")
    with pytest.raises(tb.TunebookError, match="params was"):
        train(4, params={"seed": 2})
    train(4)
    assert (run.config.minimize, run.notes, run.params) == ("mae", "second", {"seed": 1})
    assert "tensorflow" in run.provenance.libraries


def test_runs_compete_in_a_loss_only_if_it_is_the_same_loss(keras, tmp_path):
    def train(name, seed, rate, delta):
        ours = ReportCheckpointCallback(out=tmp_path / name, params={"seed": seed})
        fit(line(keras, keras.losses.Huber(delta), rate), 1, ours)
        return tmp_path / name

    runs = [train(f"{s}-{rate}", s, rate, 1.0) for s in (0, 1) for rate in (0.001, 0.1)]
    found = tb.compare(runs)
    assert (found.metric, found.best) == ("held_out_loss", {"learning_rate": 0.1})
    train("other", 0, 0.3, 0.5)
    assert "differ in loss, so" in tb.compare(tmp_path, "val_loss").verdict
    assert tb.compare(tmp_path, "val_mae").best is not None


def test_phases_end_at_the_weights_of_plain_keras_whenever_they_crash(keras, tmp_path, capsys):
    plain, losses = blocks(keras), []
    for count, rate, epochs in PHASES:
        history = fit(unfreeze(keras, plain, count, rate), epochs, initial_epoch=len(losses))
        losses += history.history["val_loss"]
    for epoch in (1, 2, 3):  # in the first phase, before the second has saved, and after
        with pytest.raises(InterruptedError):
            script(keras, tmp_path, crash(keras, epoch), keep_checkpoints=1)
    model, trained = script(keras, tmp_path, keep_checkpoints=1)
    run = tb.Run(tmp_path)
    assert trained == [3, 4]
    assert same(model, plain)
    assert list(run.held_out_loss().values()) == losses
    assert run.metrics()["learning_rate"] == pytest.approx([0.05] * 4 + [0.01] * 4 + [0.002] * 2)
    assert "phase 3 goes on from the last weights" in capsys.readouterr().err
    assert "phase 2" in words(tb.views.plot_loss(run))

    before = snapshot(tmp_path)
    again, trained = script(keras, tmp_path, keep_checkpoints=1)
    assert (trained, same(again, plain), run.status.state) == ([], True, "finished")
    assert script(keras, tmp_path, phases=PHASES[2:], keep_checkpoints=1)[1] == []
    first, second, _ = PHASES
    for phases, cause in [
        ([first, (1, 0.02, 4)], "phase 2: learning_rate was 0.01 and is now 0.02"),
        ([first, second, (2, 0.02, 9)], "phase 3: learning_rate was 0.002"),
        ([(0, 0.05, 9)], "phase 1: epochs was 2 and is now 9"),
    ]:
        with pytest.raises(tb.TunebookError, match=cause):
            script(keras, tmp_path, phases=phases, keep_checkpoints=1)
    assert snapshot(tmp_path) == before
    load_weights(frozen := unfreeze(keras, blocks(keras), 0, 0.1), run)
    assert np.array_equal(frozen(X), plain(X))


def test_patience_starts_again_in_a_phase_and_the_best_may_be_in_an_earlier_one(keras, tmp_path):
    losses = scripted(keras, [1.0, 2.0, 2.0, 2.0, 2.0, 2.0, 2.0], "val_loss")
    phases = [(0, 0.05, 9), (1, 0.01, 9), (0, 0.001, 9)]  # the last freezes the block again
    assert script(keras, tmp_path, losses, phases=phases, patience=1)[1] == [0, 1, 2, 3]
    assert script(keras, tmp_path, losses, phases=phases, patience=1)[1] == []
    assert tb.Run(tmp_path).best_step() == 2
    with pytest.raises(tb.TunebookError, match="phase 2: trainable was"):
        script(keras, tmp_path, phases=[phases[0], (2, 0.01, 9)], patience=1)


def test_a_phase_that_early_stopping_ended_stays_ended(keras, tmp_path):
    def train(*others):
        early = keras.callbacks.EarlyStopping("loss", min_delta=1e9, patience=1)
        return script(keras, tmp_path, early, *others, phases=[(0, 0.05, 9), (1, 0.01, 3)])[1]

    with pytest.raises(InterruptedError):
        train(crash(keras, 2))
    assert train() == [2]
    assert tb.Run(tmp_path).metrics()["learning_rate"][-1] == pytest.approx(0.01)


def test_what_cannot_be_a_next_phase_is_refused(keras, tmp_path):
    model, ours = blocks(keras), ReportCheckpointCallback(out=tmp_path)
    with pytest.raises(InterruptedError):
        fit(unfreeze(keras, model, 0, 0.05), 2, crash(keras, 1), ours)
    with pytest.raises(tb.TunebookError, match="only 1 of its 2 epochs"):
        fit(unfreeze(keras, model, 1, 0.01), 4, ours)
    fit(unfreeze(keras, model, 0, 0.05), 1, ours)
    model.layers[1].trainable = True
    model.compile(model.optimizer, "mse")
    with pytest.raises(tb.TunebookError, match="compile the model again"):
        fit(model, 4, ours)
    for change, epochs, cause in [
        ((1, 0.01), 1, "For 1 more, give epochs=2"),
        ((1, 0.01, "mae"), 4, "loss was mse and is now mae"),
        ((0, 0.01), 4, "learning_rate was 0.05"),
    ]:
        with pytest.raises(tb.TunebookError, match=cause):
            fit(unfreeze(keras, model, *change), epochs, ours)
    model.set_weights([each / 2 for each in model.get_weights()])
    with pytest.raises(tb.TunebookError, match="weights have changed since its last epoch"):
        fit(unfreeze(keras, model, 1, 0.01), 2, ours, initial_epoch=1)
    load_weights(model, tmp_path)
    assert fit(unfreeze(keras, model, 1, 0.01), 2, ours, initial_epoch=1).epoch == [1]


def test_an_earlier_fit_of_a_script_does_not_end_a_later_one(keras, tmp_path):
    model, ours = line(keras), ReportCheckpointCallback(out=tmp_path)
    with pytest.raises(InterruptedError):
        fit(model, 4, crash(keras, 2), ours)
    assert [fit(model, epochs, ours).epoch for epochs in (1, 2, 4)] == [[], [], [2, 3]]


def test_a_stored_run_takes_a_next_phase(keras, tmp_path):
    out = shutil.copytree(FIXTURES / "format_5" / keras.__name__, tmp_path / "copy")
    model, ours = build(keras), ReportCheckpointCallback(out=out)
    model.fit(X[:32], Y[:32], 8, 2, callbacks=[ours], verbose=0)
    model.layers[0].trainable = False
    model.compile("sgd", "mse", run_eagerly=True)
    assert fit(model, 3, ours).epoch == [2]
