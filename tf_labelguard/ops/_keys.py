"""Keys for the noise stream: eight ChaCha key words and two nonce words."""

import ctypes
import hashlib
import os
import warnings
import weakref

import numpy as np
import tensorflow as tf

from tf_labelguard._base import _checks
from tf_labelguard._base._compat import replica_id_in_cluster
from tf_labelguard.ops._cell import Cell

_secret_keys: "weakref.WeakSet[KeyStream]" = weakref.WeakSet()


def _rekey_after_fork() -> None:
    for stream in _secret_keys:
        # Written in place: a TensorFlow call here could wait for a lock that no thread will free.
        if stream.buffer is not None:
            ctypes.memmove(stream.buffer.ctypes.data, os.urandom(32), 32)


os.register_at_fork(after_in_child=_rekey_after_fork)


def check_seed(seed: int | None) -> int | None:
    if seed is None:
        return None
    warnings.warn(
        "seed= makes the noise predictable, and predictable noise protects nothing. "
        "Use it only in tests and experiments.",
        stacklevel=3,
    )
    return _checks.count("seed", seed, least=0)


def seeded_words(seed: int) -> np.ndarray:
    parts = (seed, replica_id_in_cluster())
    return np.frombuffer(hashlib.sha256(repr(parts).encode()).digest(), "<u4")


class KeyStream:
    """One key, and a nonce that moves on at each draw."""

    def __init__(self, words: np.ndarray) -> None:
        self._key = Cell(words.copy())
        self.counter = Cell(np.zeros(3, np.int64))
        with tf.init_scope():
            stored = self._key.read()  # On a CPU this is the resource's own memory, not a copy.
            self.buffer = np.asarray(memoryview(stored)) if "CPU" in stored.backing_device else None

    def draw(self) -> tf.Tensor:
        # This op reads and advances under one lock, so concurrent steps never share a nonce.
        count = tf.raw_ops.RngReadAndSkip(
            resource=self.counter.handle,
            alg=tf.random.Algorithm.PHILOX.value,
            delta=tf.constant(1, tf.uint64),
        )[0]
        nonce = tf.cast(tf.stack([count % 2**32, count // 2**32]), tf.uint32)
        return tf.concat([self._key.read(), nonce], 0)


def secret_key(path: str) -> tf.Tensor:
    """A key that differs at each run and appears in no graph. The native op, given none, draws its own."""
    if path == "native":
        return tf.zeros([0], tf.uint32)
    if tf.executing_eagerly():
        return tf.constant(np.frombuffer(os.urandom(40), np.uint32))
    stream = KeyStream(np.frombuffer(os.urandom(32), np.uint32))
    _secret_keys.add(stream)
    # The captured handle lives as long as any graph that uses it, and now so does the stream.
    stream._key.handle._labelguard_stream = stream
    return stream.draw()
