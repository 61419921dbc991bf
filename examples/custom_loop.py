"""The active party's step in a real split: an embedding comes in, and a guarded gradient goes out."""

import keras
import numpy as np
import tensorflow as tf

import tf_labelguard as lg

rng = np.random.default_rng(0)
guard = lg.SumKLNoise(sum_kl=0.16)
head = keras.Sequential([keras.Input([32]), keras.layers.Dense(32, activation="relu"), keras.layers.Dense(1)])
loss = keras.losses.BinaryCrossentropy(from_logits=True)
optimizer = keras.optimizers.Adam(0.003)


@tf.function
def active_step(embedding: tf.Tensor, labels: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    with tf.GradientTape() as tape:
        tape.watch(embedding)
        cut = guard(embedding, labels=labels)
        value = loss(labels, head(cut))
    # The gradient at `embedding` has passed through the guard. The one at `cut` has not: never send it.
    to_send, clean, for_head = tape.gradient(value, (embedding, cut, head.trainable_variables))
    optimizer.apply(for_head, head.trainable_variables)
    return to_send, clean


for _ in range(100):
    embedding = rng.normal(size=(2048, 32)).astype("float32")  # Stands in for the partner's message.
    labels = (rng.logistic(size=2048) < embedding[:, 0] - 2).astype("float32")
    to_send, clean = active_step(embedding, labels)

print(f"norm leak before the guard: {lg.ops.norm_leak_auc(clean, labels):.3f}")
print(f"norm leak after the guard: {lg.ops.norm_leak_auc(to_send, labels):.3f}")
