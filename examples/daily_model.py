"""A DeepFM (Guo et al. 2017) in plain Keras, for daily_training.py. The platform sends `deep` and `wide`."""

import keras
from keras import layers, ops


def build() -> keras.Model:
    site = keras.Input([], dtype="string", name="site")
    campaign = keras.Input([], dtype="int64", name="campaign")
    history = keras.Input([5], dtype="int64", name="history")  # A list column, padded with 0.
    price = keras.Input([1], name="price")  # The advertiser's own.

    fields = [layers.Hashing(256)(site), campaign]
    vectors = [layers.Embedding(256, 8)(field) for field in fields]
    vectors.append(ops.mean(layers.Embedding(256, 8)(history), axis=1))
    stacked = ops.stack(vectors, axis=1)
    pairs = ops.sum(ops.square(ops.sum(stacked, axis=1)) - ops.sum(ops.square(stacked), axis=1), 1, True) / 2
    linear = [10 * layers.Embedding(256, 1, "zeros")(field) for field in fields]
    wide = layers.Add(name="wide")([pairs, *linear])
    deep = layers.Dense(16, "relu", name="deep")(layers.Flatten()(stacked))

    hidden = layers.Dense(16, "relu")(layers.Concatenate()([deep, price]))
    logit = layers.Add()([layers.Dense(1)(hidden), wide])
    return keras.Model({"site": site, "campaign": campaign, "history": history, "price": price}, logit)
