"""What leaves the data's owner: the extractor's features, with secret noise."""

import math
from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from tf_labelguard.serving._protocol import SEED_INPUT
from tf_labelguard.serving._table_inputs import TableInputs
from tf_labelguard.tiprdc._noise import noise_keys, normals, seeds_in


def _are_strings(values: object) -> bool:
    return isinstance(values, list) and all(isinstance(value, str | bytes) for value in values)


def _as_read_by(layer: keras.layers.Layer, x: Any) -> list[tf.Tensor]:
    """The tensors of `x` in the layer's types, so that 1, 1.0 and a float64 1.0 are the same content."""
    tensors, declared = keras.tree.flatten(x), getattr(layer, "inputs", None) or []
    if len(tensors) == len(declared) == 1 and tensors[0].dtype != tf.string:
        return [tf.cast(tensors[0], declared[0].dtype)]
    float_type = tf.float64 if layer.compute_dtype == "float64" or not layer.autocast else tf.float32
    return [tf.cast(part, float_type) if part.dtype.is_floating else part for part in tensors]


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
        self.built = self.weights_may_change = True

    def __call__(self, inputs: Mapping[str, Any], **options: Any) -> dict[str, tf.Tensor]:
        """Keras would take a list of texts or images for several inputs."""
        if not isinstance(inputs, Mapping):
            raise ValueError(f"Pass a dict of the inputs and {SEED_INPUT!r}, from tiprdc.new_seeds(rows).")
        inputs = {name: tf.constant(x) if _are_strings(x) else x for name, x in inputs.items()}
        return super().__call__(inputs, **options)

    def declared_inputs(self) -> dict[str, keras.KerasTensor]:
        """For `serving.export`."""
        declared = getattr(self.extractor, "inputs", None) or []
        return {"x": declared[0]} if len(declared) == 1 and self.preprocessing is None else {}

    @tf.autograph.experimental.do_not_convert
    def call(self, inputs: Mapping[str, Any]) -> dict[str, tf.Tensor]:
        named = {name: x for name, x in inputs.items() if name != SEED_INPUT}
        is_one = named.keys() == {"x"} and not isinstance(self.preprocessing, TableInputs)
        raw = named["x"] if is_one else named
        x = raw if self.preprocessing is None else self.preprocessing(raw)
        z = tf.cast(self.extractor(x, training=False), tf.float32)
        if not self.noise:
            return {"features": z}
        if not z.shape[1:].is_fully_defined():
            raise ValueError("With noise, the features need a fixed size. Pool the extractor's open axes.")
        seeds = seeds_in(inputs)
        noise = normals(seeds, self._keys(seeds, raw, x), math.prod(z.shape[1:]))
        # This fails unless each row has its own seed.
        return {"features": tf.tanh(z) + self.noise * tf.reshape(noise, tf.shape(z))}

    def _keys(self, seeds: tf.Tensor, raw: Any, x: Any) -> tf.Tensor:
        content = _as_read_by(self.extractor, x)
        exact = [part for part in keras.tree.flatten(x) if not part.dtype.is_floating]
        if len(exact) < len(content) and not isinstance(self.preprocessing, TableInputs | None):
            # Another layer's floats may differ in their last bit between devices, so its inputs stand in.
            content = [*_as_read_by(self.preprocessing, raw), *exact]
        return noise_keys(seeds, content, self, self.noise)
