"""A model for label DP, with own features, BatchNorm and Dropout in its head."""

import keras
import numpy as np
import tensorflow as tf
from split import ROWS, WIDTH, Wire, bce, click_data

import tf_labelguard as lg
from tf_labelguard.privacy._opening import throwaway_key

X, Y = click_data()
OWN, IDS = click_data(seed=5)[0][:, :2], np.arange(ROWS) + 2**40


def make_head(bias=0.0):
    cut, own = keras.Input([WIDTH]), keras.Input([2])
    x = keras.layers.Dense(8, activation="tanh")(keras.layers.Concatenate()([cut, own]))
    x = keras.layers.Dropout(0.1)(keras.layers.BatchNormalization()(x))
    return keras.Model(
        [cut, own], keras.layers.Dense(1, bias_initializer=keras.initializers.Constant(bias))(x)
    )


def dp_model(guard, *, ids=True, **compile_options):
    """With the guard as a layer, as stored models have it. It predicts, and does not train."""
    guard.name = "guard"
    x, own, names = keras.Input([8]), keras.Input([2]), keras.Input([], dtype="int64")
    cut = Wire()(keras.layers.Dense(WIDTH, activation="tanh", kernel_regularizer="l2")(x))
    inputs = [x, own, names] if ids else [x, own]
    model = keras.Model(inputs, guard([cut, own], ids=names if ids else None))
    model.compile(**{"optimizer": "adam", "loss": bce(), **compile_options})
    return model


def responses(labels, ids=IDS, **options):
    """The reports of these labels under the key of the `key` fixture."""
    with throwaway_key(0) as key:
        randomize = lg.randomize_labels(**{"epsilon": 1, "ids": 0, "key_file": key, **options})
        return randomize([ids], tf.constant(np.asarray(labels, np.int64)))[1].numpy()


def twin_labels(labels):
    """Other true labels with the same reports. About 40% of the rows differ."""
    twins = np.where(responses(labels) == responses(1 - labels), 1 - labels, labels)
    assert np.mean(twins != labels) > 0.3
    return twins
