"""A guard of your own, in one file.

Run it, or compare it with the others:

    labelguard evaluate --guard-file examples/own_guard.py --guard unit-length:4 --guard sum-kl
"""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

import tf_labelguard as lg


@lg.guards.register("unit-length", strength=4.0, takes=["seed"])
@keras.saving.register_keras_serializable("example")
class UnitLength(lg.NoiseGuard):
    """Gives every row the mean length, and adds noise of `noise` times that length along the main line."""

    def __init__(self, noise: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.noise = noise

    def perturb(self, gradients: tf.Tensor, labels: tf.Tensor | None) -> tf.Tensor:
        length = tf.reduce_mean(tf.norm(gradients, axis=1))
        rows = tf.math.l2_normalize(gradients, axis=1, epsilon=1e-30)
        return length * rows * (1 + self.noise * self.normal_like(rows[:, :1]))

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "noise": self.noise}


if __name__ == "__main__":
    x = np.random.default_rng(0).normal(size=(20_000, 16)).astype("float32")
    model = keras.Sequential(
        [keras.Input([16]), keras.layers.Dense(32, name="partner"), keras.layers.Dense(1)]
    )
    model = lg.protect(model, cut="partner", guard="unit-length:4")
    model.compile("adam", keras.losses.BinaryCrossentropy(from_logits=True))
    model.fit(x, x[:, 0] > 1, batch_size=1024, callbacks=[lg.LeakageMonitor()], verbose=2)
