"""A split model under LabelDP, with own features, BatchNorm and Dropout in its head."""

import keras
import numpy as np
import tensorflow as tf
from split import ROWS, WIDTH, Wire, bce, click_data, fit, received

from tf_labelguard.ops._keys import seeded_words
from tf_labelguard.privacy._randomizer import Key, Mechanism
from tf_labelguard.privacy._tasks import LabelTask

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
    guard.name = "guard"
    x, own, names = keras.Input([8]), keras.Input([2]), keras.Input([], dtype="int64")
    cut = Wire()(keras.layers.Dense(WIDTH, activation="tanh", kernel_regularizer="l2")(x))
    inputs = [x, own, names] if ids else [x, own]
    model = keras.Model(inputs, guard([cut, own], ids=names if ids else None))
    model.compile(**{"optimizer": "adam", "loss": bce(), **compile_options})
    return model


def sent_over_epochs(model, labels, *, callbacks=(), epochs=3, **options):
    sent = []
    record = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: sent.append(received(model)))
    fit(model, [X, OWN, IDS], labels, epochs=epochs, callbacks=[record, *callbacks], **options)
    return np.array(sent)


def responses(labels, ids=IDS, *, epsilon=1.0, name="label", revision=0):
    """The randomised labels of a guard with seed=0."""
    labels = np.asarray(labels, np.int64)
    mechanism = Mechanism(epsilon, (LabelTask(labels.size // len(ids), 2, False),), name, revision)
    key = Key(seeded_words(0).tobytes(), mechanism).words.read()
    (drawn,) = mechanism.randomize([tf.constant(labels.ravel())], key, tf.constant(ids, tf.int64), "native")
    return drawn.numpy().reshape(labels.shape)


def twin_labels(labels):
    """Other true labels with the same randomised ones. About 40% of the rows differ."""
    twins = np.where(responses(labels) == responses(1 - labels), 1 - labels, labels)
    assert np.mean(twins != labels) > 0.3
    return twins
