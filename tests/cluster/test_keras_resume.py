"""A Keras run resumes with every optimizer, and is never taken for an edited model's."""

import numpy as np
import pytest

import tunebook as tb
from tests.cluster.test_keras_runs import fit, same


def test_a_model_with_several_optimizers_goes_on_to_the_same_bits(keras, tmp_path):
    import tensorflow as tf

    class Own(keras.Sequential):
        def train_step(self, data):
            for layer, optimizer in zip(self.layers, [self.critic, *self.others], strict=True):
                with tf.GradientTape() as tape:
                    loss = tf.reduce_mean((self(data[0]) - data[1]) ** 2)
                weights = layer.trainable_weights
                optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
            return {"loss": loss}

    def make():
        keras.utils.set_random_seed(0)
        model = Own([keras.Input((3,)), keras.layers.Dense(2), keras.layers.Dense(1)])
        model.compile(run_eagerly=True)
        older = keras.optimizers.legacy if keras.__name__ == "tf_keras" else keras.optimizers
        model.critic, model.others = keras.optimizers.Adam(0.1), [older.Adam(0.05)]
        return model

    fit(straight := make(), tmp_path / "straight", 2, validation_freq=9)
    fit(make(), tmp_path / "run", 1, validation_freq=9)
    fit(resumed := make(), tmp_path / "run", 2, validation_freq=9)
    assert same(resumed, straight)
    assert not np.array_equal(resumed.get_weights()[0], make().get_weights()[0])


def test_another_dropout_rate_regulariser_or_loss_setting_is_another_run(keras, tmp_path):
    def make(rate=0.2, factor=0.01, delta=1.0):
        dense = keras.layers.Dense(1, kernel_regularizer=keras.regularizers.L2(factor))
        model = keras.Sequential([keras.Input((3,)), keras.layers.Dropout(rate), dense])
        model.compile("sgd", keras.losses.Huber(delta), run_eagerly=True)
        return model

    fit(make(), tmp_path, 1)
    for change, cause in [
        ({"rate": 0.5}, "layer_settings was"),
        ({"factor": 0.1}, "layer_settings was"),
        ({"delta": 2.0}, "loss.delta was 1.0 and is now 2.0"),
    ]:
        with pytest.raises(tb.TunebookError, match=cause):
            fit(make(**change), tmp_path, 1)
    assert fit(make(), tmp_path, 2).epoch == [1]
