"""Counts how many different labels each ID has had. It is a hash table of stock ops, so XLA compiles it.

An entry is 36 bits of the ID's pseudonym, 20 bits of its labels masked by further pseudonym bits, and 7
bits of generation. Without the key an entry tells nothing. Entries of other generations count as empty.
A collision can only raise a count.
"""

import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tf_labelguard.layers._label_dp._tasks import Task

SLOTS = 32
GENERATIONS = 2**7
_CODES = 2**20
_MEAN_LOAD = 10  # A bucket then overflows with a chance under 1e-8.


def buckets_for(ids: int) -> int:
    return -(-ids // _MEAN_LOAD)


def entries(pseudonyms: tf.Tensor, tasks: Sequence[Task], labels: Sequence[tf.Tensor]) -> tf.Tensor:
    """Shaped (n, 2): what picks the bucket, and the entry without its generation."""
    if math.prod(task.classes**task.columns for task in tasks) > _CODES:
        raise ValueError("The ledger cannot hold this many tasks. Pass ledger_ids=0 if labels never change.")
    code, place = pseudonyms[:, 1] % _CODES, 1
    for task, y in zip(tasks, labels, strict=True):
        places = place * task.classes ** np.arange(task.columns, dtype=np.int64)
        code += tf.reduce_sum(tf.reshape(y, [-1, task.columns]) * places, 1)
        place *= task.classes**task.columns
    name = pseudonyms[:, 1] // (_CODES * GENERATIONS)
    return tf.stack([pseudonyms[:, 0], (name * _CODES + code % _CODES) * GENERATIONS], 1)


def record(table: tf.Tensor, buckets: int, rows: tf.Tensor, generation: tf.Tensor) -> tf.Tensor:
    """Adds `rows` to the variable with handle `table`, and returns the highest count among their IDs.

    A row that finds its bucket full counts as very many.
    """
    bucket, entry = rows[:, 0] % buckets, rows[:, 1] + generation

    def look() -> list[tf.Tensor]:
        held = tf.raw_ops.ResourceGather(resource=table, indices=bucket, dtype=tf.int64)
        held.set_shape([None, SLOTS])
        current = (held & (GENERATIONS - 1)) == generation
        return [held, current, ~tf.reduce_any(held == entry[:, None], 1)]

    def waiting(held: tf.Tensor, current: tf.Tensor, missing: tf.Tensor) -> tf.Tensor:
        return missing & ~tf.reduce_all(current, 1)

    def insert(*state: tf.Tensor) -> list[tf.Tensor]:
        # Rows that want one slot race, and the losers try again. The others write to a spare last bucket.
        free = tf.argmin(tf.cast(state[1], tf.int32), 1)
        places = tf.stack([tf.where(waiting(*state), bucket, buckets), free], 1)
        tf.raw_ops.ResourceScatterNdUpdate(ref=table, indices=places, updates=entry)
        return look()

    held, current, missing = tf.while_loop(lambda *state: tf.reduce_any(waiting(*state)), insert, look())
    same = current & ((held ^ entry[:, None]) < _CODES * GENERATIONS)
    counts = tf.where(missing, tf.constant(_CODES, tf.int64), tf.reduce_sum(tf.cast(same, tf.int64), 1))
    return tf.maximum(tf.reduce_max(counts), 0)
