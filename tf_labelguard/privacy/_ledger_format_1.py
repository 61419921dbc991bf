"""Reads the ledger that models of format 1 hold in their weights, so that their first labels stand.

It is a table of buckets. An entry is 36 bits of the ID's pseudonym, 20 bits of its labels masked by further
pseudonym bits, and 7 bits that are not needed here. A bucket was filled from its start.
"""

import tensorflow as tf

_SLOTS = 32
_IDS_PER_BUCKET = 10
_UNUSED = 2**7
_CODES = 2**20


def shape_for(ids: int) -> list[int]:
    return [-(-ids // _IDS_PER_BUCKET) + 1, _SLOTS]


def first_codes(table: tf.Variable, pseudonyms: tf.Tensor, codes: tf.Tensor) -> tf.Tensor:
    """`codes`, each replaced by the first that the table holds for its ID."""
    buckets = pseudonyms[:, 0] % (table.shape[0] - 1)
    held = tf.raw_ops.ResourceGather(resource=table.handle, indices=buckets, dtype=tf.int64)
    held.set_shape([None, _SLOTS])
    name_bits = -_CODES * _UNUSED
    same = (held != 0) & ((held & name_bits) == (pseudonyms[:, 1:] & name_bits))
    first = tf.gather(held, tf.argmax(tf.cast(same, tf.float32), 1), batch_dims=1)
    return tf.where(tf.reduce_any(same, 1), (first // _UNUSED - pseudonyms[:, 1] % _CODES) % _CODES, codes)
