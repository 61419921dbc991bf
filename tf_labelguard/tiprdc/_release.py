"""What leaves the data's owner: the extractor, with noise that follows from each record's secret seed."""

import math
import os
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_labelguard.ops.internal import normals_by_row

SEED_INPUT = "noise_seed"


def new_seeds(rows: int) -> np.ndarray:
    """A secret 128-bit seed for each record, as int64 (rows, 2). Store it with the record, and reuse it."""
    return np.frombuffer(os.urandom(16 * rows), np.int64).reshape(rows, 2).copy()


class Release(keras.Model):
    """Maps a dict of inputs to `{"features": ...}`. `TIPRDC.release` makes it.

    The dict holds `x`, or whatever `preprocessing` takes by name. With noise it also holds `noise_seed`:
    one record must always come with one seed, or a receiver could average its releases.
    """

    def __init__(
        self, extractor: keras.Model, noise: float, preprocessing: keras.layers.Layer | None
    ) -> None:
        super().__init__(dtype="float32", autocast=False)
        self.extractor, self.noise, self.preprocessing = extractor, noise, preprocessing
        self.built = True

    @tf.autograph.experimental.do_not_convert
    def call(self, inputs: Mapping[str, Any]) -> dict[str, tf.Tensor]:
        if not isinstance(inputs, Mapping) or (self.noise and SEED_INPUT not in inputs):
            raise ValueError(f"Pass a dict of the inputs and {SEED_INPUT!r}, from tiprdc.new_seeds(rows).")
        raw = {name: x for name, x in inputs.items() if name != SEED_INPUT}
        x = raw["x"] if raw.keys() == {"x"} else raw
        z = tf.cast(
            self.extractor(self.preprocessing(x) if self.preprocessing else x, training=False), tf.float32
        )
        if not self.noise:
            return {"features": z}
        seeds = inputs[SEED_INPUT]
        if seeds.dtype != tf.int64 or seeds.shape[1:] != [2]:
            raise ValueError(f"{SEED_INPUT} must be int64 of shape (rows, 2). Use tiprdc.new_seeds(rows).")
        # This fails unless each row has its own seed.
        normals = tf.reshape(normals_by_row(seeds, math.prod(z.shape[1:])), tf.shape(z))
        return {"features": tf.tanh(z) + self.noise * normals}
