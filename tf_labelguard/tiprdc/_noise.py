"""Noise that follows from a record's seed, its content and the extractor together.

Equal noise on two different vectors can be subtracted, and different noise on equal vectors can be averaged.
So digests of the content and of the weights go into the key of ChaCha20. They are made by integer arithmetic,
which gives the same bits on every device and in every batch.
"""

import struct
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_labelguard.ops._chacha import normals_by_row
from tf_labelguard.ops._inputs import nan_unless
from tf_labelguard.serving._protocol import SEED_INPUT, UNSET_SEED, is_unset, parse_seeds


def _signed(word: int) -> int:
    return word - 2**64 if word >= 2**63 else word


# The constants of SplitMix64 (Steele, Lea and Flood 2014), with the finaliser of David Stafford.
_STEP = _signed(0x9E3779B97F4A7C15)
_ROUNDS = ((30, _signed(0xBF58476D1CE4E5B9)), (27, _signed(0x94D049BB133111EB)))
_LAST_SHIFT = 31


def seeds_in(inputs: Any) -> tf.Tensor:
    """The int64 (rows, 2) seeds in a dict of inputs, where they may be text."""
    if not isinstance(inputs, Mapping) or SEED_INPUT not in inputs:
        raise ValueError(f"Pass a dict of the inputs and {SEED_INPUT!r}, from tiprdc.new_seeds(rows).")
    seeds = inputs[SEED_INPUT]
    if seeds.dtype == tf.string and seeds.shape.rank == 1:
        seeds = parse_seeds(seeds)
    if seeds.dtype != tf.int64 or seeds.shape[1:] != [2]:
        raise ValueError(
            f"{SEED_INPUT} must be int64 of shape (rows, 2), or text of shape (rows,). Use "
            "tiprdc.new_seeds(rows)."
        )
    return seeds


def _unless_unset(seeds: tf.Tensor, normals: tf.Tensor) -> tf.Tensor:
    """Raises for an unset seed, by an op that has a GPU kernel. XLA cannot raise, and gives that row NaN."""
    unset = is_unset(seeds)
    if tf.executing_eagerly() and tf.reduce_any(unset):
        raise ValueError(UNSET_SEED)
    return tf.debugging.check_numerics(nan_unless(~unset[:, None], normals), UNSET_SEED)


def seed_normals(seeds: tf.Tensor, width: int) -> tf.Tensor:
    """`width` draws for each row, from its seed alone."""
    return _unless_unset(seeds, normals_by_row(seeds, width))


def bound_normals(
    seeds: tf.Tensor, content: Sequence[tf.Tensor], version: tf.Tensor, width: int
) -> tf.Tensor:
    """As `seed_normals`, but independent draws for any other content or `version`, a `weights_digest`."""
    first, second = seeds[:, :1], seeds[:, 1:]
    key = tf.concat([first ^ _content_digest(content, second), second ^ version], 1)
    return _unless_unset(seeds, normals_by_row(key, width))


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
    shape = tf.shape(tensor, tf.int64)
    rows = tf.reshape(
        tensor, [tf.shape(key, tf.int64)[0], tf.reduce_prod(shape[1:])]
    )  # One seed for each row.
    if rows.dtype == tf.string:
        return tf.strings.to_hash_bucket_fast(tf.strings.as_string(key) + ":" + rows, 2**63 - 1)
    if not rows.dtype.is_floating:
        return tf.cast(rows, tf.int64)
    wide = tf.cast(rows, tf.float64)
    bits = tf.where(wide == 0, tf.constant(0, tf.int64), tf.bitcast(wide, tf.int64))
    return tf.where(tf.math.is_nan(wide), tf.constant(-1, tf.int64), bits)


def weights_digest(model: keras.Model, setting: float) -> tf.Tensor:
    """Read at each call, so that it is right after any further training, but only once for an export."""
    if model.weights_may_change:
        return _digest(model.weights, setting)
    with tf.init_scope():
        digest = _digest(model.weights, setting).numpy()
    return tf.constant(digest)


def _digest(weights: Iterable[keras.Variable], setting: float) -> tf.Tensor:
    """It has no key, since nobody crafts weights to collide."""
    flat = [tf.reshape(tf.cast(weight.value, tf.float32), [-1]) for weight in weights]
    bits = tf.cast(tf.bitcast(tf.concat([tf.zeros([1]), *flat], 0), tf.int32), tf.int64)
    factors = _mixed(tf.range(bits.shape[0], dtype=tf.int64) * _STEP) | 1
    (setting_bits,) = struct.unpack("<q", struct.pack("<d", setting))
    return _mixed(tf.reduce_sum(bits * factors) ^ setting_bits)
