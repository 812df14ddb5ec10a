"""The callback with `out`, in Keras 3 and in tf-keras."""

import os
import shutil
from contextlib import suppress

import numpy as np
import pytest

import tunebook as tb
from tests.helpers import FIXTURES, python, snapshot, words
from tunebook.keras import ReportCheckpointCallback, load_weights

X = np.random.default_rng(0).standard_normal((40, 3)).astype(np.float32)
Y = X @ np.float32([[1], [-2], [0.5]])


def build(keras, width=4, rate=0.05, loss="mse", **options):
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(width), keras.layers.BatchNormalization(), keras.layers.Dense(1)]
    if keras.__name__ == "keras":  # tf-keras keeps no state for dropout
        layers.insert(2, keras.layers.Dropout(0.2))
    model = keras.Sequential([keras.Input((3,)), *layers])
    model.compile(keras.optimizers.Adam(rate), loss, metrics=["mae"], **options)
    return model


def fit(model, out, epochs, *others, keep=None, **options):
    callbacks = [*others, ReportCheckpointCallback(out=out, keep_checkpoints=keep)]
    options = {"batch_size": 8, "shuffle": False, "verbose": 0, "callbacks": callbacks} | options
    return model.fit(X[:32], Y[:32], epochs=epochs, validation_data=(X[32:], Y[32:]), **options)


def same(first, second):
    return all(map(np.array_equal, first.get_weights(), second.get_weights()))


def test_the_run_holds_keras_own_numbers(keras, tmp_path):
    rate = keras.optimizers.schedules.PolynomialDecay(0.08, 8, 0)
    history = fit(model := build(keras, rate=rate), tmp_path, 2).history
    run, plain = tb.Run(tmp_path), build(keras, rate=rate)
    assert (run.status.state, run.status.steps, list(run.checkpoints())) == ("finished", 8, [4, 8])
    assert run.fixed_loss() == dict(zip((4, 8), history["loss"], strict=True))
    assert run.held_out_loss() == dict(zip((4, 8), history["val_loss"], strict=True))
    assert run.dataframe()["val_mae"].dropna().tolist() == history["val_mae"]
    assert run.metrics()["learning_rate"] == pytest.approx(np.arange(8, 0, -1) / 100)
    losses = []
    for at in [0, 8, 16, 24] * 2:
        plain.reset_metrics()
        losses.append(plain.train_on_batch(X[at : at + 8], Y[at : at + 8])[0])
    assert run.metrics()["loss"] == pytest.approx(losses, rel=1e-4)
    load_weights(fresh := build(keras), run)
    assert same(fresh, model)
    with pytest.raises(tb.TunebookError, match=r"another model: .*kernel.* \(3, 4\) there and"):
        load_weights(build(keras, width=5), run, 4)


def test_an_interrupted_fit_goes_on_to_the_same_bits(keras, tmp_path):
    def halving():
        return keras.callbacks.LearningRateScheduler(lambda _, rate: float(rate) / 2)

    def interrupt(batch, logs):
        if tb.Run(tmp_path / "run").status.step == 10:
            raise KeyboardInterrupt

    fit(straight := build(keras), tmp_path / "straight", 4, halving())
    trap = keras.callbacks.LambdaCallback(on_batch_end=interrupt)
    with pytest.raises(KeyboardInterrupt):
        fit(build(keras), tmp_path / "run", 4, halving(), trap)
    run = tb.Run(tmp_path / "run")
    run.wait(progress=False)
    assert run.status.state == "stopped"
    assert fit(model := build(keras), run, 4, halving()).epoch == [2, 3]
    assert same(model, straight)
    assert (
        run.metrics()["loss"].tolist() == tb.Run(tmp_path / "straight").metrics()["loss"].tolist()
    )

    with pytest.warns(tb.TunebookWarning, match="has finished"):
        assert fit(again := build(keras), run, 4).epoch == []
    assert same(again, straight)
    assert run.status.state == "finished"
    assert fit(model, run, 5).epoch == [4]
    assert model.fit(X, Y, verbose=0).epoch == [0]


def test_stop_finishes_the_epoch_and_an_early_stop_ends_the_run(keras, tmp_path):
    press = keras.callbacks.LambdaCallback(
        on_batch_end=lambda batch, logs: tb.Run(tmp_path).stop(wait=False)
    )
    fit(build(keras), tmp_path, 9, press)
    run = tb.Run(tmp_path)
    assert (run.status.state, run.status.step, run.status.steps) == ("stopped", 4, 36)
    early = keras.callbacks.EarlyStopping("loss", min_delta=1e9, patience=2)
    fit(model := build(keras), tmp_path, 9, early, keep=1, validation_freq=2)
    assert (run.status.state, run.status.steps) == ("finished", 16)
    assert run.best_step() == min(run.held_out_loss(), key=run.held_out_loss().get)
    assert set(run.checkpoints()) == {16, run.best_step()}
    with pytest.warns(tb.TunebookWarning, match="has finished"):
        assert fit(model, tmp_path, 9).epoch == []


def test_another_run_is_never_overwritten(keras, tmp_path, configure):
    fit(build(keras), out := tmp_path / "keras", 1)
    before = snapshot(out)
    for changes, cause in [
        ({"width": 5}, "is of another model"),
        ({"rate": 0.1}, "learning_rate was 0.05 and is now 0.1"),
        ({"rate": keras.optimizers.schedules.CosineDecay(0.1, 9)}, r"is now CosineDecay\(0.1, 9"),
        ({"loss": "mae"}, "loss was mse and is now mae"),
    ]:
        with pytest.raises(tb.TunebookError, match=cause):
            fit(build(keras, **changes), out, 2)
    with pytest.raises(tb.TunebookError, match="batches was 4 and is now 2"):
        fit(build(keras), out, 2, batch_size=16)
    with pytest.raises(tb.TunebookError, match="holds a Keras run"):
        tb.fit(configure(out=out))
    assert snapshot(out) == before
    with pytest.raises(tb.TunebookError, match="holds files that are not a run"):
        fit(build(keras), tmp_path, 1)


def test_a_loss_that_is_not_finite_fails_the_run_and_is_never_saved(keras, tmp_path):
    model = build(keras)

    def spoil(epoch, _):
        model.set_weights([each * (np.nan if epoch else 1) for each in model.get_weights()])

    with pytest.raises(tb.TunebookError, match="step 5: the loss is not finite"):
        fit(model, tmp_path, 3, keras.callbacks.LambdaCallback(on_epoch_begin=spoil))
    assert (tb.Run(tmp_path).status.state, list(tb.Run(tmp_path).checkpoints())) == ("failed", [4])


def test_a_dataset_of_unknown_length_in_several_steps_at_a_time(keras, tmp_path):
    import tensorflow as tf

    batches = tf.data.Dataset.from_tensor_slices((X, Y)).batch(8)
    callbacks = [ReportCheckpointCallback(out=tmp_path / "unknown")]
    build(keras).fit(batches.filter(lambda *_: True), epochs=2, callbacks=callbacks, verbose=0)
    assert repr(tb.Run(tmp_path / "unknown")) == "<Run unknown: finished at step 10>"
    fit(build(keras, steps_per_execution=3), tmp_path / "several", 2)
    assert tb.Run(tmp_path / "several").metrics()["step"].tolist() == [3, 4, 7, 8]


def test_runs_are_compared_by_their_settings_and_a_negative_loss_shows(keras, tmp_path):
    for rate in (0.01, 0.1):
        fit(build(keras, rate=rate, loss=lambda a, b: (a - b) ** 2 - 99), tmp_path / str(rate), 2)
    assert "These runs differ only in learning_rate" in words(tb.views.plot_runs(tmp_path))
    lowest = tb.Run(tmp_path / "0.1").metrics()["loss"].min()
    assert tb.views.plot_loss(tmp_path / "0.1").axes[1].get_ylim()[0] <= lowest < 0


def test_what_adapt_has_learnt_is_restored_or_checked(keras, tmp_path):
    import tensorflow as tf

    def make(texts, values):
        words, scale = keras.layers.TextVectorization(), keras.layers.Normalization()
        words.adapt(texts), scale.adapt(values)
        inputs = [keras.Input((), dtype="string"), keras.Input((3,))]
        meaning = keras.layers.Embedding(9, 3)(words(inputs[0]))[:, 0]
        model = keras.Model(inputs, keras.layers.Dense(1)(meaning + scale(inputs[1])))
        model.compile("sgd", "mse")
        return model

    inputs, callbacks = [tf.constant(["a", "b"] * 20), X], [ReportCheckpointCallback(out=tmp_path)]
    (model := make(["a b"], 5 * X + 1)).fit(inputs, Y, callbacks=callbacks, verbose=0)
    (fresh := make(["a b"], X)).predict(inputs, verbose=0)
    load_weights(fresh, tmp_path)
    assert np.array_equal(fresh.predict(inputs, verbose=0), model.predict(inputs, verbose=0))
    with pytest.raises(tb.TunebookError, match="another vocabulary"):
        load_weights(make(["a c"], X), tmp_path)
    with pytest.raises(tb.TunebookError, match="vocabulary was"):
        make(["a c"], X).fit(inputs, Y, epochs=2, callbacks=callbacks, verbose=0)


def test_a_model_with_its_own_step_and_optimizer(keras, tmp_path):
    import tensorflow as tf

    class Own(keras.Sequential):
        def train_step(self, data):
            return {"loss": tf.reduce_mean(data[1])}

    def make():
        model = Own([keras.Input((3,)), keras.layers.Dense(1)])
        model.compile()
        model.critic = keras.optimizers.Adam()
        return model

    fit(make(), tmp_path, 1, validation_freq=9)
    fit(make(), tmp_path, 2, validation_freq=9)
    means = Y[:32].reshape(4, 8).mean(1).tolist()
    assert tb.Run(tmp_path).metrics()["loss"] == pytest.approx(means * 2, abs=1e-6)


def test_a_rate_set_between_calls_is_kept_and_a_child_keeps_no_lock(keras, tmp_path):
    def share_the_lock(logs):
        descriptors = [int(name) for name in os.listdir("/dev/fd")]
        inode = (tmp_path / ".lock").stat().st_ino
        for descriptor in descriptors:
            with suppress(OSError):
                copies.extend([os.dup(descriptor)] if os.fstat(descriptor).st_ino == inode else [])

    copies = []
    fit(
        model := build(keras),
        tmp_path,
        1,
        keras.callbacks.LambdaCallback(on_train_end=share_the_lock),
    )
    model.optimizer.learning_rate.assign(0.25)
    (tmp_path / "run.json").write_text("damaged")
    fit(model, tmp_path, 2)
    assert tb.Run(tmp_path).metrics()["learning_rate"][-1] == 0.25
    os.close(copies[0])


def test_a_stored_run_goes_on_to_where_it_went_then(keras, tmp_path):
    stored = tb.Run(FIXTURES / "format_5" / keras.__name__)
    copy = tb.Run(shutil.copytree(stored, tmp_path / "copy"))
    copy.checkpoints()[8].unlink()
    with pytest.warns(tb.TunebookWarning, match="going back to step 4"):
        assert fit(build(keras), copy, 2).epoch == [1]
    assert copy.held_out_loss() == pytest.approx(stored.held_out_loss(), rel=1e-3)


def test_it_needs_neither_ray_nor_torch(tmp_path):
    code = """
import sys
sys.modules.update(dict.fromkeys(["ray", "torch", "diffusers"]))
from tunebook.keras import ReportCheckpointCallback
assert "tensorflow" not in sys.modules
import keras, numpy as np, tunebook as tb
model = keras.Sequential([keras.layers.Dense(1)])
model.compile("sgd", "mse")
callbacks = [ReportCheckpointCallback(out=sys.argv[1])]
model.fit(np.ones((2, 1)), np.ones(2), callbacks=callbacks, verbose=0)
print(tb.Run(sys.argv[1]).status.state)
"""
    assert python(code, tmp_path) == "finished\n"


def test_what_a_later_callback_changes_is_in_the_checkpoint(keras, tmp_path):
    def train(out, *more):
        cut = keras.callbacks.ReduceLROnPlateau("loss", factor=0.1, patience=1, min_delta=1e6)
        decay = keras.callbacks.LearningRateScheduler(lambda _, rate: float(rate) * 0.9)
        callbacks = [decay, ReportCheckpointCallback(out=out), cut, *more]
        fit(build(keras), out, 3, callbacks=callbacks)
        return tb.Run(out).metrics()["learning_rate"]

    def crash(epoch, logs):
        if epoch == 2:
            raise InterruptedError

    with pytest.raises(InterruptedError):
        train(tmp_path / "run", keras.callbacks.LambdaCallback(on_epoch_begin=crash))
    assert train(tmp_path / "run")[::4] == pytest.approx([0.045, 0.0405, 0.003645])


CELLS = """
import sys, threading, keras, numpy as np, tunebook as tb
from IPython.core.interactiveshell import InteractiveShell
from tunebook.keras import ReportCheckpointCallback

def fit(name):
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    fault = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: 1 / 0)
    callbacks = [ReportCheckpointCallback(out=f"{sys.argv[1]}/{name}"), fault]
    model.fit(np.ones((2, 2)), np.ones(2), epochs=2, verbose=0, callbacks=callbacks)

InteractiveShell.instance(user_ns={"fit": fit}).run_cell("fit('cell')")
assert tb.Run(f"{sys.argv[1]}/cell").status.state == "stopped"
(thread := threading.Thread(target=fit, args=["thread"])).start()
thread.join()
tb.Run(f"{sys.argv[1]}/thread").wait(60, progress=False)
try:
    fit("script")
except ZeroDivisionError:
    pass
"""


def test_a_fit_that_raised_frees_its_run_when_its_cell_its_thread_or_python_ends(tmp_path):
    python(CELLS, tmp_path, env=os.environ | {"IPYTHONDIR": str(tmp_path / "ipython")})
    assert "An error or an interrupt ended fit" in tb.Run(tmp_path / "script").status.message


def test_weights_that_a_later_callback_changes_are_saved_but_not_restored_ones(keras, tmp_path):
    def train(name, epochs):
        model = build(keras)

        def halve(*_):
            model.set_weights([each / 2 for each in model.get_weights()])

        ours = ReportCheckpointCallback(out=tmp_path / name, metrics="val_loss")
        callbacks = [ours, keras.callbacks.LambdaCallback(on_epoch_end=halve)]
        fit(model, tmp_path / name, epochs, callbacks=callbacks, validation_freq=2)
        return model

    train("cut", 2)
    assert same(train("cut", 3), train("straight", 3))
    early = keras.callbacks.EarlyStopping(
        "loss", min_delta=1e9, patience=1, restore_best_weights=True
    )
    fit(restored := build(keras), tmp_path / "early", 3, early)
    load_weights(last := build(keras), tmp_path / "early")
    assert not same(last, restored)
