"""Statistics of the global batch under a synchronous `tf.distribute` strategy."""

import tensorflow as tf

from tf_labelguard.ops._cell import replica_id


def replica_count() -> int:
    context = tf.distribute.get_replica_context()
    return int(context.num_replicas_in_sync) if context else 1


def summed(values: tf.Tensor) -> tf.Tensor:
    return values if replica_count() == 1 else tf.distribute.get_replica_context().all_reduce("SUM", values)


def stacked(vector: tf.Tensor) -> tf.Tensor:
    """A row for each replica."""
    return summed(tf.pad(vector[None], [[replica_id(), replica_count() - replica_id() - 1], [0, 0]]))
