"""Keras checkpoints and reports, as Ray Train gets them."""

import os
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from ray import cloudpickle, train

import tunebook as tb
from tests.cluster.test_keras_runs import X, Y, build, same
from tunebook.keras import ReportCheckpointCallback, TensorflowCheckpoint, load_weights
from tunebook.keras.callback import EVENTS

cloudpickle.register_pickle_by_value(sys.modules[__name__])


@pytest.fixture
def reports(monkeypatch):
    found = []
    monkeypatch.setattr(
        train, "report", lambda metrics, checkpoint: found.append((metrics, checkpoint))
    )
    return found


def test_every_event_reports_as_often_as_keras_has_it(keras, reports):
    model, counted = build(keras), {}
    heard = {
        f"on_{e}": lambda *_, e=e, **__: counted.update({e: counted.get(e, 0) + 1}) for e in EVENTS
    }
    counter = type("Counter", (keras.callbacks.Callback,), heard)()
    callbacks = [ReportCheckpointCallback([], event, {event: "loss"}) for event in EVENTS]
    model.fit(X, Y, 20, 2, 0, [counter, *callbacks], validation_data=(X, Y))
    model.predict(X, verbose=0, callbacks=[counter, *callbacks])
    assert (len(counted), len(reports)) == (14, sum(counted.values()))
    for event in ("train_batch_end", "test_batch_end", "epoch_end", "test_end", "train_end"):
        assert sum(event in metrics for metrics, _ in reports) == counted[event]


@pytest.mark.parametrize(
    ("chosen", "expected"),
    [
        (None, {"loss": 1, "mae": 2}),
        ("mae", {"mae": 2}),
        (("loss",), {"loss": 1}),
        ({"error": "mae"}, {"error": 2}),
    ],
)
def test_a_checkpoint_comes_with_the_chosen_metrics(keras, reports, chosen, expected):
    callback = ReportCheckpointCallback("epoch_end", "train_batch_end", chosen)
    callback.model = build(keras)
    callback.on_train_batch_end(0, {"loss": 1, "mae": 2})
    callback.on_epoch_end(0, {"loss": 1, "mae": 2})
    assert [metrics for metrics, _ in reports] == [expected, expected]
    assert reports[0][1] is None
    assert not os.path.exists(reports[1][1].path)


def test_what_is_unknown_is_named(keras):
    with pytest.raises(tb.TunebookError, match=r"checkpoint_on: .* 'epoch_ned'; .* are epoch_end"):
        ReportCheckpointCallback("epoch_ned")
    with pytest.raises(tb.TunebookError, match=r"report_metrics_on: .* 'step'"):
        ReportCheckpointCallback(report_metrics_on=["epoch_end", "step"])
    with pytest.raises(tb.TunebookError, match="no metric 'acc' at epoch_end; it has loss, mae"):
        build(keras).fit(X, Y, verbose=0, callbacks=[ReportCheckpointCallback(metrics="acc")])
    with pytest.raises(tb.TunebookError, match="outside a Ray Train worker; give it `out`"):
        build(keras).fit(X, Y, verbose=0, callbacks=[ReportCheckpointCallback()])


def test_validation_may_skip_epochs_and_a_finished_run_still_reports(
    keras, reports, tmp_path, monkeypatch
):
    context = SimpleNamespace(get_world_rank=lambda: 0, get_world_size=lambda: 1)
    monkeypatch.setattr(train, "get_context", lambda: context)
    callbacks = [ReportCheckpointCallback(metrics="val_loss", out=tmp_path)]
    options = {
        "validation_data": (X, Y),
        "validation_freq": 2,
        "callbacks": callbacks,
        "verbose": 0,
    }
    (loss,) = build(keras).fit(X, Y, epochs=2, **options).history["val_loss"]
    with pytest.warns(tb.TunebookWarning, match="has finished"):
        build(keras).fit(X, Y, epochs=2, **options)
    assert [metrics for metrics, _ in reports] == [{}, {"val_loss": loss}, {"val_loss": loss}]
    assert reports[-1][1] is not None


def checkpoints_of(model, folder, **options):
    """One in each format that this Keras loads."""
    model.save(folder / "saved.h5")
    yield TensorflowCheckpoint.from_h5(folder / "saved.h5", path=folder / "h5", **options)
    yield TensorflowCheckpoint.from_model(model, path=folder / "keras", **options)
    if type(model).__module__.startswith("tf_keras"):
        model.save(folder / "saved")
        yield TensorflowCheckpoint.from_saved_model(folder / "saved", path=folder / "pb", **options)


class Tripwire:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_each_format_loads_with_custom_objects_and_unpickles_nothing(keras, tmp_path):
    class Doubling(keras.layers.Layer):
        def call(self, x):
            return 2 * x

    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2), Doubling()])
    tripped = tmp_path / "tripped"
    for checkpoint in checkpoints_of(model, tmp_path, preprocessor=Tripwire(str(tripped))):
        moved = train.Checkpoint.from_directory(shutil.move(checkpoint.path, f"{checkpoint.path}2"))
        moved.set_metadata({"the user's": "own"})
        back = TensorflowCheckpoint.from_checkpoint(moved)
        loaded = back.get_model({"Doubling": Doubling})
        assert np.array_equal(loaded(X), model(X))
        assert isinstance(loaded.layers[-1], Doubling)
        if not back.path.endswith("pb2"):
            with pytest.raises(tb.TunebookError, match=r"(?s)custom_objects.*Doubling"):
                back.get_model()
        assert not tripped.exists()
        back.get_preprocessor()
        tripped.rmdir()


def test_stored_code_runs_only_when_asked(keras, tmp_path):
    model = keras.Sequential([keras.Input((3,)), keras.layers.Lambda(lambda x: -x, (3,))])
    for checkpoint in checkpoints_of(model, tmp_path):
        with pytest.raises(tb.TunebookError, match="is Python code; if you trust it"):
            checkpoint.get_model()
        assert np.array_equal(checkpoint.get_model(safe_mode=False)(X), -X)
        assert checkpoint.get_preprocessor() is None


def test_a_bad_file_is_named(keras, tmp_path):
    (model := build(keras)).save_weights(weights := str(tmp_path / "a.weights.h5"))
    whole = TensorflowCheckpoint.from_model(model, path=tmp_path / "cut")
    (file := Path(whole.path, "model.keras")).write_bytes(file.read_bytes()[:999])
    for action, cause in [
        (lambda: TensorflowCheckpoint.from_h5(weights), "a.weights.h5: holds weights alone"),
        (
            lambda: TensorflowCheckpoint.from_h5(file),
            "model.keras: missing, damaged or not an HDF5",
        ),
        (lambda: TensorflowCheckpoint.from_saved_model(tmp_path), "is not a SavedModel"),
        (lambda: TensorflowCheckpoint.from_model(model, path=tmp_path), "a new or empty folder"),
        (whole.get_model, "model.keras: cut short"),
        (TensorflowCheckpoint.from_directory(tmp_path).get_model, "holds no model.keras"),
    ]:
        with pytest.raises(tb.TunebookError, match=cause):
            action()


def test_a_keras_3_export_loads_as_its_graph(tmp_path):
    import keras as modern

    (model := build(modern)).export(str(tmp_path / "graph"), verbose=False)
    checkpoint = TensorflowCheckpoint.from_saved_model(tmp_path / "graph", path=tmp_path / "copy")
    assert np.allclose(checkpoint.get_model().serve(X), model(X), atol=1e-6)


def mirrored(given):
    """The second worker dies in the third epoch, once."""
    import tensorflow as tf
    import tf_keras

    with tf.distribute.MultiWorkerMirroredStrategy().scope():
        layers = tf_keras.layers
        model = tf_keras.Sequential(
            [layers.Input((3,)), layers.BatchNormalization(), layers.Dense(1)]
        )
        model.compile("adam", "mse")

    def die(epoch, _):
        if epoch == 2 and train.get_context().get_world_rank() and not given["died"].exists():
            given["died"].touch()
            os._exit(1)

    callbacks = [tf_keras.callbacks.LambdaCallback(on_epoch_begin=die)]
    model.fit(X, Y, 8, 4, 0, [*callbacks, ReportCheckpointCallback(out=given["out"])])


def test_two_workers_write_one_run_and_go_on_after_a_death(cluster, tmp_path):
    from ray.train.tensorflow import TensorflowTrainer

    result = TensorflowTrainer(
        mirrored,
        train_loop_config={"out": tmp_path / "run", "died": tmp_path / "died"},
        scaling_config=train.ScalingConfig(num_workers=2),
        run_config=train.RunConfig("job", str(tmp_path), failure_config=train.FailureConfig(1)),
    ).fit()
    run = tb.Run(tmp_path / "run")
    assert (tmp_path / "died").exists()
    assert (run.status.state, run.metrics()["step"].tolist()) == ("finished", list(range(1, 21)))
    assert result.metrics == {"loss": run.fixed_loss()[20]}
    assert type(result.checkpoint) is train.Checkpoint
    from_ray, from_run = (
        TensorflowCheckpoint.from_checkpoint(result.checkpoint).get_model() for _ in range(2)
    )
    assert int(from_ray.optimizer.iterations) == 20
    load_weights(from_run, run, 15)
    assert not same(from_ray, from_run)
    load_weights(from_run, run)
    assert same(from_ray, from_run)
