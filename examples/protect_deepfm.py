"""Protects a DeepFM on MovieLens in one call, and prints what to hand to a reviewer.

    python examples/protect_deepfm.py ratings.csv

The file is ratings.csv of MovieLens (GroupLens; Harper and Konstan 2015). The partner holds the user and
the movie. We hold the hour, and the label: whether the rating was 4.5 or more.
"""

import sys

import keras
import numpy as np
from keras import layers

import tf_labelguard as lg

users, movies, ratings, times = np.loadtxt(sys.argv[1], delimiter=",", skiprows=1, unpack=True)
columns = {
    "user": np.unique(users, return_inverse=True)[1],
    "movie": np.unique(movies, return_inverse=True)[1],
    "hour": (times // 3600 % 24).astype("int64"),
    "example_id": np.arange(len(ratings)),
}
liked = (ratings >= 4.5).astype("float32")[:, None]
train, test = np.split(np.random.default_rng(0).permutation(len(liked)), [int(0.8 * len(liked))])

# An ordinary DeepFM, which knows nothing of the guard.
inputs = {name: keras.Input([], dtype="int64", name=name) for name in ("user", "movie", "hour")}


def embed(name: str, size: int, penalty: float) -> keras.KerasTensor:
    table = layers.Embedding(
        int(columns[name].max()) + 1, size, embeddings_regularizer=keras.regularizers.L2(penalty)
    )
    return table(inputs[name])


vectors = layers.Concatenate(name="vectors")([embed("user", 8, 1e-3), embed("movie", 8, 1e-3)])
wide = layers.Add(name="wide")([embed("user", 1, 1e-5), embed("movie", 1, 1e-5)])
pairs = layers.Dot(1)([vectors[:, :8], vectors[:, 8:]])
deep = layers.Dense(1)(layers.Dense(32, "relu")(layers.Concatenate()([vectors, embed("hour", 4, 0)])))
model = keras.Model(inputs, layers.Add()([wide, pairs, deep]))

model = lg.protect(
    model, cut=["vectors", "wide"], guard="label-dp:1", ids="example_id", key_file="labels.key"
)

auc = keras.metrics.AUC(from_logits=True, name="auc")
model.compile(keras.optimizers.Adam(0.01), keras.losses.BinaryCrossentropy(from_logits=True), metrics=[auc])
model.fit(
    {name: column[train] for name, column in columns.items()},
    liked[train],
    batch_size=1024,
    epochs=20,
    validation_split=0.1,
    callbacks=[keras.callbacks.EarlyStopping("val_private_loss", patience=2), lg.LeakageMonitor()],
    verbose=0,
)

held_out = {name: column[test] for name, column in columns.items()}
for name, scorer in (("Served model", model), ("Shareable model", model.shareable())):
    auc.reset_state()
    print(f"{name}: test AUC {auc(liked[test], scorer.predict(held_out, batch_size=4096, verbose=0)):.3f}")
print(model.privacy_statement())
