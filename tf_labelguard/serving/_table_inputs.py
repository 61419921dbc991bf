"""A fitted `tabular.Encoder` in stock ops, so that an export takes raw columns."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_labelguard.serving._categories import CategoryLookup
from tf_labelguard.tabular import Encoder
from tf_labelguard.tabular._encoder import BOUND, LARGEST


class TableInputs(keras.layers.Layer):
    """Maps columns by name to `[ids, numeric]`, as `Encoder.transform` does, or to one dense matrix."""

    def __init__(self, encoder: Encoder, *, dense: bool = False) -> None:
        super().__init__(dtype="float32", autocast=False)
        self._encoder, self._dense = encoder, dense
        self._lookup = CategoryLookup([vocabulary.rows for vocabulary in encoder.vocabularies.values()])
        self.built = True

    @tf.autograph.experimental.do_not_convert
    def call(self, columns: Mapping[str, tf.Tensor]) -> Any:
        rows = tf.shape(next(iter(columns.values())))[0]
        ids = self._ids(columns) if self._encoder.vocabularies else tf.zeros([rows, 0], tf.int32)
        numeric = self._numeric(columns) if self._encoder.scalers else tf.zeros([rows, 0])
        if not self._dense:
            return [ids, numeric]
        parts = self._encoder.vocabularies.values()
        one_hots = [tf.one_hot(ids[:, index] - part.offset, part.size) for index, part in enumerate(parts)]
        return tf.concat([numeric, *one_hots], 1)

    def _ids(self, columns: Mapping[str, tf.Tensor]) -> tf.Tensor:
        parts = self._encoder.vocabularies
        found = self._lookup([columns[name] for name in parts])
        unknown = tf.constant([part.offset for part in parts.values()], tf.int64)
        return tf.cast(tf.where(found < 0, unknown, found), tf.int32)

    def _numeric(self, columns: Mapping[str, tf.Tensor]) -> tf.Tensor:
        scalers = list(self._encoder.scalers.values())
        centre, spread, mean, deviation = np.array(
            [[s.centre, s.spread, s.mean, s.deviation] for s in scalers]
        ).T
        values = tf.stack([tf.cast(columns[name], tf.float64) for name in self._encoder.scalers], 1)
        known = tf.math.is_finite(values)
        values = tf.clip_by_value(values, -LARGEST, LARGEST)
        scaled = (tf.asinh((values - centre) / spread) - mean) / deviation
        scaled = tf.cast(tf.where(known, tf.clip_by_value(scaled, -BOUND, BOUND), 0), tf.float32)
        order = [i + k * len(scalers) for i, s in enumerate(scalers) for k in range(1 + s.flags_missing)]
        return tf.gather(tf.concat([scaled, tf.cast(~known, tf.float32)], 1), order, axis=1)
