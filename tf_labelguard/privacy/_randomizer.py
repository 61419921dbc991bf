"""Turns true labels into randomised ones: once per ID, or afresh at each call."""

import hashlib
import hmac
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from tf_labelguard.ops._cell import Cell
from tf_labelguard.ops._response import keyed_draws, respond
from tf_labelguard.privacy._tasks import LabelTask

_LEDGER_TAG = -1


def digest(*parts: object) -> int:
    """A positive int64."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:7], "little") + 1


@dataclass(frozen=True)
class Mechanism:
    """Everything that a draw depends on, apart from the key, the ID and the label."""

    epsilon: float  # For all tasks together.
    tasks: tuple[LabelTask, ...]
    name: str
    revision: int

    @property
    def task_epsilon(self) -> float:
        return self.epsilon / sum(task.columns for task in self.tasks)

    def identity(self) -> str:
        shapes = ",".join(f"{task.columns}x{task.classes}" for task in self.tasks)
        return f"{self.epsilon.hex()}/{shapes}/{self.revision}/{self.name}"

    @property
    def setting(self) -> int:
        """Names its keyed draws in the account. Those of another setting are independent."""
        return digest(self.identity(), True)

    @property
    def report_bits(self) -> int:
        return (math.prod(task.classes**task.columns for task in self.tasks) - 1).bit_length()

    def pack(self, labels: Sequence[tf.Tensor]) -> tf.Tensor:
        """All tasks' class numbers as one number for each row."""
        parts = zip(self.tasks, labels, self._place_values(), strict=True)
        return tf.add_n([tf.reduce_sum(tf.reshape(y, [-1, t.columns]) * places, 1) for t, y, places in parts])

    def unpack(self, codes: tf.Tensor) -> list[tf.Tensor]:
        parts = zip(self.tasks, self._place_values(), strict=True)
        return [tf.reshape(codes[:, None] // places % task.classes, [-1]) for task, places in parts]

    def _place_values(self) -> list[np.ndarray]:
        values, first = [], 1
        for task in self.tasks:
            values.append(first * task.classes ** np.arange(task.columns, dtype=np.int64))
            first *= task.classes**task.columns
        return values

    def randomize(
        self,
        labels: Sequence[tf.Tensor],
        key: tf.Tensor,
        ids: tf.Tensor,
        path: str,
        looks: tf.Tensor | None = None,
    ) -> list[tf.Tensor]:
        """`labels` are each task's class numbers. A draw's tag is its label, its column and its look."""
        responses, first = [], 0
        for task, y in zip(self.tasks, labels, strict=True):
            columns = np.arange(first, first + task.columns, dtype=np.int64) << 32
            tags = tf.reshape(y, [-1, task.columns]) + columns
            tags = tf.reshape(tags if looks is None else tags + looks[:, None] * 2**54, [-1])
            each = ids if task.columns == 1 else tf.reshape(tf.tile(ids[:, None], [1, task.columns]), [-1])
            draws = keyed_draws(key, each, tags, path)
            responses.append(respond(y, draws, self.task_epsilon, task.classes))
            first += task.columns
        return responses

    def randomize_afresh(self, labels: Sequence[tf.Tensor], key: tf.Tensor, path: str) -> list[tf.Tensor]:
        """`key` is from `ops._keys`: empty, or with a nonce that counts calls."""
        ids = tf.range(tf.size(labels[0], tf.int64) // self.tasks[0].columns)
        if key.shape[0]:
            nonce = tf.fill([2], tf.bitcast(key[8:], tf.int64))
            words = keyed_draws(key[:8], nonce, tf.range(2, dtype=tf.int64), path)
            key = tf.reshape(tf.bitcast(words, tf.uint32), [8])
        return self.randomize(labels, key, ids, path)


class Key:
    """A mechanism's own key, derived from the secret, and held where no graph or checkpoint shows it."""

    def __init__(self, secret: bytes, mechanism: Mechanism) -> None:
        derived = hmac.digest(secret, f"draws/{mechanism.identity()}".encode(), "sha256")
        self.words = Cell(np.frombuffer(derived, "<u4").copy())

    def pseudonyms(self, ids: tf.Tensor, path: str) -> tf.Tensor:
        """128 bits for each ID, unrelated to its draws."""
        return keyed_draws(self.words.read(), ids, tf.zeros_like(ids) + _LEDGER_TAG, path)


def fingerprint(secret: bytes) -> int:
    return digest(hmac.digest(secret, b"fingerprint", "sha256"))
