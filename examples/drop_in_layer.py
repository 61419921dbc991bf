"""Guards a Keras model with one layer and a wrapped loss."""

import keras
import numpy as np

import tf_labelguard as lg

rng = np.random.default_rng(0)
x = rng.normal(size=(40_000, 16)).astype("float32")
y = rng.logistic(size=len(x)) < 2 * x[:, 0] - 3

features = keras.Input([16])
partner_embedding = keras.layers.Dense(32, activation="relu")(features)
cut = lg.SumKLNoise(sum_kl=0.16)(partner_embedding)
head = keras.Sequential([keras.layers.Dense(32, activation="relu"), keras.layers.Dense(1)])

model = keras.Model(features, head(cut))
model.compile(
    keras.optimizers.Adam(0.003),
    loss=lg.with_labels(keras.losses.BinaryCrossentropy(from_logits=True)),
    metrics=[keras.metrics.AUC(from_logits=True, name="auc")],
)
history = model.fit(x, y, batch_size=1024, epochs=5, validation_split=0.2, verbose=0).history
print(f"validation AUC: {history['val_auc'][-1]:.3f}")
