"""Each record's secret seed, and the noise that follows from it, the record and the extractor together.

Equal noise on two different vectors can be subtracted, and different noise on equal vectors can be averaged.
So digests of the content and of the weights go into the key of ChaCha20. They are made by integer arithmetic,
which gives the same bits on every device and in every batch.
"""

import hmac
import numbers
import os
import struct
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from tf_labelguard.ops._chacha import normals_by_row
from tf_labelguard.ops._inputs import nan_unless
from tf_labelguard.serving._protocol import SEED_INPUT, UNSET_SEED, is_unset, parse_seeds

_LEAST_KEY_BYTES = 16
_PURPOSE = b"tf_labelguard noise seed 1\0"
# The constants of SplitMix64 (Steele, Lea and Flood 2014), with the finaliser of David Stafford, as int64.
_STEP = 0x9E3779B97F4A7C15 - 2**64
_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64))
_LAST_SHIFT = 31


def new_seeds(rows: int) -> np.ndarray:
    """A secret 128-bit seed for each record, as int64 (rows, 2). Store it with the record, and reuse it."""
    return np.frombuffer(os.urandom(16 * rows), np.int64).reshape(rows, 2).copy()


def derive_seeds(key: bytes | str, record_ids: Iterable[Any]) -> np.ndarray:
    """Seeds as `new_seeds` gives them, with only one key to store: HMAC-SHA256 of each ID.

    Args:
        key: A secret of at least 16 bytes, such as `secrets.token_bytes(32)`. Keep it for good.
        record_ids: Whole numbers, text or bytes. 7, 7.0, "7" and b"7" are the same ID.

    Example:
        import secrets

        key = secrets.token_bytes(32)
        seeds = lg.tiprdc.derive_seeds(key, ["ann", "bob"])
        assert (lg.tiprdc.derive_seeds(key, ["bob"]) == seeds[1]).all()
    """
    secret = key.encode() if isinstance(key, str) else key
    if not isinstance(secret, bytes | bytearray) or len(secret) < _LEAST_KEY_BYTES or len(set(secret)) == 1:
        raise ValueError(
            f"key must be a random secret of at least {_LEAST_KEY_BYTES} bytes, not one byte repeated. Use "
            "secrets.token_bytes(32)."
        )
    if isinstance(record_ids, str | bytes) or not isinstance(record_ids, Iterable):
        raise ValueError("record_ids must hold one ID for each record. Put a single ID in a list.")
    ids = np.asarray(record_ids) if hasattr(record_ids, "shape") else record_ids
    if isinstance(ids, np.ndarray) and ids.shape[1:] == (1,):
        ids = ids[:, 0]
    digests = [hmac.digest(secret, _PURPOSE + _id_bytes(each), "sha256")[:16] for each in ids]
    return np.frombuffer(b"".join(digests), ">i8").astype(np.int64).reshape(-1, 2)


def seeds_as_text(seeds: ArrayLike) -> np.ndarray:
    """Each int64 seed as 32 hexadecimal digits, which give the same noise and survive any JSON parser."""
    words = np.asarray(seeds)
    if words.dtype != np.int64 or words.shape[1:] != (2,):
        raise ValueError("seeds must be int64 of shape (rows, 2), as new_seeds and derive_seeds give them.")
    return np.array([row.tobytes().hex() for row in words.astype(">i8")], object)


def _id_bytes(record_id: object) -> bytes:
    if isinstance(record_id, float | np.floating) and float(record_id).is_integer():
        if np.spacing(np.abs(record_id)) > 1:
            raise ValueError("A record ID is a float too large to be exact. Give IDs as integers or text.")
        record_id = int(record_id)
    if isinstance(record_id, numbers.Integral):
        record_id = str(int(record_id))
    if isinstance(record_id, str):
        record_id = unicodedata.normalize("NFC", record_id).encode()
    if not isinstance(record_id, bytes) or not record_id:
        raise ValueError("A record ID is missing, or is not a whole number or text. Give each record one.")
    return record_id


def seeds_in(inputs: Mapping[str, tf.Tensor]) -> tf.Tensor:
    """The int64 (rows, 2) seeds in a dict of inputs, where they may be text."""
    if not isinstance(inputs, Mapping) or SEED_INPUT not in inputs:
        raise ValueError(f"Pass a dict of the inputs and {SEED_INPUT!r}, from tiprdc.new_seeds(rows).")
    seeds = inputs[SEED_INPUT]
    if seeds.dtype == tf.string and seeds.shape.rank == 1:
        return parse_seeds(seeds)
    if seeds.dtype != tf.int64 or seeds.shape[1:] != [2]:
        raise ValueError(
            f"Each {SEED_INPUT} must be two int64 numbers or a text. Use tiprdc.new_seeds(rows)."
        )
    return seeds


def noise_keys(
    seeds: tf.Tensor, content: Sequence[tf.Tensor], model: keras.Model, setting: float
) -> tf.Tensor:
    """The cipher's key for each row. Any other content, weights or `setting` give an independent one."""
    if model.weights_may_change:  # Read at each call, so that it is right after any further training.
        version = _weights_digest(model, setting)
    else:
        with tf.init_scope():
            version = _weights_digest(model, setting).numpy()
    first, second = seeds[:, :1], seeds[:, 1:]
    return tf.concat([first ^ _content_digest(content, second), second ^ version], 1)


def normals(seeds: tf.Tensor, keys: tf.Tensor, width: int) -> tf.Tensor:
    """`width` draws from each key.

    It raises for an unset seed, by an op that has a GPU kernel. XLA cannot raise, and gives that row NaN.
    """
    unset = is_unset(seeds)
    if tf.executing_eagerly() and tf.reduce_any(unset):
        raise ValueError(UNSET_SEED)
    return tf.debugging.check_numerics(nan_unless(~unset[:, None], normals_by_row(keys, width)), UNSET_SEED)


def _xor_shift(words: tf.Tensor, bits: int) -> tf.Tensor:
    return words ^ (tf.bitwise.right_shift(words, bits) & (2 ** (64 - bits) - 1))


def _mixed(words: tf.Tensor) -> tf.Tensor:
    """A permutation of int64 in which each bit moves all the others."""
    for bits, factor in _ROUNDS:
        words = _xor_shift(words, bits) * factor
    return _xor_shift(words, _LAST_SHIFT)


def _content_digest(content: Sequence[tf.Tensor], key: tf.Tensor) -> tf.Tensor:
    """One word for each row. It is keyed, so whoever lacks the seed cannot craft two records that collide."""
    digest = key
    for tensor in content:
        words = _words(tensor, digest)
        positions = tf.range(1, tf.shape(words, tf.int64)[1] + 1)
        digest = _mixed(digest + tf.reduce_sum(_mixed(words ^ _mixed(digest + positions * _STEP)), 1, True))
    return digest


def _words(tensor: tf.Tensor, key: tf.Tensor) -> tf.Tensor:
    """Equal values give equal words: -0.0 is 0.0, and there is one NaN."""
    width = tf.reduce_prod(tf.shape(tensor, tf.int64)[1:])
    rows = tf.reshape(tensor, [tf.shape(key, tf.int64)[0], width])  # Fails unless each row has a seed.
    if rows.dtype == tf.string:
        return tf.strings.to_hash_bucket_fast(tf.strings.as_string(key) + ":" + rows, 2**63 - 1)
    if not rows.dtype.is_floating:
        return tf.cast(rows, tf.int64)
    wide = tf.cast(rows, tf.float64)
    bits = tf.where(wide == 0, tf.constant(0, tf.int64), tf.bitcast(wide, tf.int64))
    return tf.where(tf.math.is_nan(wide), tf.constant(-1, tf.int64), bits)


def _weights_digest(model: keras.Model, setting: float) -> tf.Tensor:
    """It has no key, since nobody crafts weights to collide."""
    flat = [tf.reshape(tf.cast(weight.value, tf.float32), [-1]) for weight in model.weights]
    bits = tf.cast(tf.bitcast(tf.concat([tf.zeros([1]), *flat], 0), tf.int32), tf.int64)
    factors = _mixed(tf.range(bits.shape[0], dtype=tf.int64) * _STEP) | 1
    (setting_bits,) = struct.unpack("<q", struct.pack("<d", setting))
    return _mixed(tf.reduce_sum(bits * factors) ^ setting_bits)
