"""Four CTR models as users write them, each with a tap of the tests' own on every partner tensor."""

import itertools
import tempfile
from pathlib import Path

import keras
import keras_rs
import numpy as np
import tensorflow as tf
from keras import layers

from tf_labelguard.privacy._opening import create_throwaway_key

BATCH, ITEMS, HISTORY = 500, 40, 5
_KEYS, _KEY_NUMBERS = tempfile.TemporaryDirectory(), itertools.count()


def fresh_key():
    """Each has an empty account of its own, and all give the same noise."""
    return create_throwaway_key(Path(_KEYS.name, f"{next(_KEY_NUMBERS)}.key"), 0)


def seeded(guard):
    """The option that makes this guard's noise the same in every run."""
    return {"key_file": fresh_key()} if guard.startswith(("label-dp", "pooled")) else {"seed": 0}


@keras.saving.register_keras_serializable("tests")
class Tap(layers.Layer):
    """The partner's last layer. It keeps the latest gradient that came back, also under XLA."""

    def __init__(self, **kwargs):
        super().__init__(**{**kwargs, "autocast": False})
        self.supports_masking = True

    def build(self, shape):
        options = {"trainable": False, "dtype": "float32", "aggregation": "only_first_replica"}
        self.latest = self.add_weight(shape=(BATCH, *shape[1:]), initializer="zeros", **options)

    def compute_output_shape(self, shape):
        return shape

    def call(self, x):
        def backward(gradient):
            rows = tf.cast(gradient, tf.float32)
            self.latest.assign(tf.concat([rows, tf.zeros_like(self.latest)], 0)[:BATCH])
            return gradient

        return tf.custom_gradient(lambda x: (tf.identity(x), backward))(x)


class Received(keras.callbacks.Callback):
    """All that came back to each tap, in order, as rows."""

    def __init__(self):
        super().__init__()
        self.batches = {}

    def on_train_batch_end(self, batch, logs=None):
        for tap in self.model.partner.layers:
            if isinstance(tap, Tap):
                self.batches.setdefault(tap.name, []).append(tap.latest.numpy().reshape(BATCH, -1))

    def rows(self):
        return {name: np.concatenate(batches) for name, batches in self.batches.items()}


def click_log(rows, seed=0):
    """Features, and clicks and purchases that mostly the partner's item predicts."""
    rng, effect = np.random.default_rng(seed), np.random.default_rng(99).normal(size=ITEMS) * 1.5
    item, length = rng.integers(1, ITEMS, rows), rng.integers(1, HISTORY + 1, (rows, 1))
    features = {
        "item": item,
        "site": rng.integers(8, size=rows),
        "history": rng.integers(1, ITEMS, (rows, HISTORY)) * (np.arange(HISTORY) < length),
        "price": rng.normal(size=(rows, 1)).astype("float32"),
        "example_id": np.arange(rows) + seed * 10**9,
    }
    bought = rng.logistic(size=rows) < effect[item] + 0.3 * features["price"][:, 0] - 1
    return features, bought.astype("float32")[:, None], (rng.random((rows, 1)) < 0.6).astype("float32")


def _inputs(*names):
    shapes = {"item": ([], "int32"), "site": ([], "int32"), "history": ([HISTORY], "int32")}
    shapes["price"] = ([1], "float32")
    return {name: keras.Input(shapes[name][0], dtype=shapes[name][1], name=name) for name in names}


def _fields(inputs, size):
    return [layers.Embedding(ITEMS, size, name=f"{n}_{size}")(inputs[n]) for n in ("item", "site")]


def dcn():
    inputs = _inputs("item", "site", "price")
    first = Tap(name="fields")(layers.Concatenate()(_fields(inputs, 8)))
    joined = layers.Concatenate()([first, inputs["price"]])
    crossed = keras_rs.layers.FeatureCross()(joined, keras_rs.layers.FeatureCross()(joined, joined))
    return keras.Model(inputs, layers.Dense(1)(layers.Dense(16, "relu")(crossed))), {"cut": "fields"}


def deepfm():
    inputs = _inputs("item", "site", "price")
    vectors = Tap(name="vectors")(keras.ops.stack(_fields(inputs, 8), axis=1))
    wide = Tap(name="wide")(layers.Add()(_fields(inputs, 1)))
    pairs = keras.ops.square(keras.ops.sum(vectors, 1)) - keras.ops.sum(keras.ops.square(vectors), 1)
    deep = layers.Dense(16, "relu")(layers.Concatenate()([layers.Flatten()(vectors), inputs["price"]]))
    logit = layers.Add()([wide, 0.5 * keras.ops.sum(pairs, 1, keepdims=True), layers.Dense(1)(deep)])
    return keras.Model(inputs, logit), {"cut": ["vectors", "wide"]}


def esmm():
    inputs = _inputs("item", "site", "price")
    shared = layers.Concatenate()(
        [Tap(name="shared")(layers.Concatenate()(_fields(inputs, 8))), inputs["price"]]
    )
    click, convert = (layers.Dense(1, "sigmoid")(layers.Dense(16, "relu")(shared)) for _ in range(2))
    outputs = {"click": click, "bought": layers.Multiply()([click, convert])}
    return keras.Model(inputs, outputs), {"cut": "shared", "public": "click"}


def din():
    inputs = _inputs("item", "history", "price")
    table = layers.Embedding(ITEMS, 8, mask_zero=True)
    history = Tap(name="clicked_before")(table(inputs["history"]))
    candidate = Tap(name="candidate")(table(layers.Reshape([1])(inputs["item"])))
    interest = layers.GlobalAveragePooling1D()(layers.Attention()([candidate, history]))
    pooled = [layers.GlobalAveragePooling1D()(x) for x in (candidate, history)]
    hidden = layers.Dense(16, "relu")(layers.Concatenate()([interest, *pooled, inputs["price"]]))
    return keras.Model(inputs, layers.Dense(1)(hidden)), {"cut": ["clicked_before", "candidate"]}


MODELS = {"dcn": dcn, "deepfm": deepfm, "esmm": esmm, "din": din}


def loss_for(name):
    return keras.losses.BinaryCrossentropy(from_logits=name != "esmm")


def labels_for(name, bought, clicked):
    return {"bought": bought, "click": clicked} if name == "esmm" else bought


def fit(model, features, labels, **options):
    return model.fit(features, labels, **{"batch_size": BATCH, "shuffle": False, "verbose": 0, **options})
