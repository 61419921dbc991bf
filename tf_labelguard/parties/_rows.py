"""One party's table, in the order that both parties share."""

import hashlib
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_labelguard._errors import InputError
from tf_labelguard.reference import Side, head_features
from tf_labelguard.serving.internal import TableInputs
from tf_labelguard.tabular import Encoder, Table, raw_columns


class Rows:
    def __init__(self, table: Table, id_column: str, features: Sequence[str]) -> None:
        column, self._table, self.features = table.columns[id_column], table, list(features)
        if column.missing.any() or column.distinct != table.rows:
            raise InputError(
                f"--id: the column {id_column!r} has missing or repeated values. Give each row its own."
            )
        texts = [column.levels[code].encode() for code in column.values.tolist()]
        self.order = np.array(sorted(range(len(texts)), key=texts.__getitem__))
        texts = [texts[index] for index in self.order]
        self.digest = hashlib.sha256(b"".join(len(t).to_bytes(4, "little") + t for t in texts)).digest()
        self.id_numbers = np.frombuffer(
            b"".join(hashlib.blake2b(t, digest_size=8).digest() for t in texts), "<i8"
        )

    def fingerprint(self, *more: Any) -> str:
        """Names this data, so that state is never resumed on other data."""
        digest = hashlib.sha256(self.digest + repr((self.features, more)).encode())
        for column in (self._table.columns[name] for name in self.features):
            digest.update(column.values.tobytes() + repr(column.levels).encode())
        return digest.hexdigest()[:16]

    def encode(self, train: np.ndarray) -> Side:
        self._encoder = Encoder.fit(self._table, self.features, self.order[train])
        self._encoded = self._encoder.view(self._table)
        return Side(self._encoded, self._encoder.vocabulary_size, len(train))

    def inputs(self, rows: np.ndarray) -> list[np.ndarray]:
        return [self._encoded.ids[self.order[rows]], self._encoded.numeric[self.order[rows]]]

    def used(self, rows: np.ndarray) -> list[np.ndarray] | None:
        return head_features(self.inputs(rows))

    def servable(self, model: keras.Model, width: int | None = None) -> tuple[keras.Model, dict[str, Any]]:
        """`model` on raw columns, and example inputs. A head also takes an embedding of `width`."""
        examples: dict[str, Any] = raw_columns(self._table, self.features, self.order[:8])
        if width:
            examples[_EMBEDDING] = np.ones((len(self.order[:8]), width), np.float32)
        return _Half(model, TableInputs(self._encoder) if self.features else None, bool(width)), examples


_EMBEDDING = "partner_embedding"


class _Half(keras.Model):
    def __init__(self, model: keras.Model, preprocessing: TableInputs | None, is_head: bool) -> None:
        super().__init__(name="half", autocast=False)
        self.model, self.preprocessing, self._is_head = model, preprocessing, is_head
        self.built = True

    def call(self, inputs: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        encoded = self.preprocessing(inputs) if self.preprocessing else []
        if not self._is_head:
            return {_EMBEDDING: self.model(encoded)}
        own = head_features(encoded)
        return {
            "probability": tf.sigmoid(self.model([inputs[_EMBEDDING], *own] if own else inputs[_EMBEDDING]))
        }
