"""Statistics of the global batch under a synchronous `tf.distribute` strategy."""

import tensorflow as tf

from tf_labelguard._base._compat import replica_id_in_cluster


def replica_count() -> int:
    context = tf.distribute.get_replica_context()
    return int(context.num_replicas_in_sync) if context else 1


def summed(values: tf.Tensor) -> tf.Tensor:
    return values if replica_count() == 1 else tf.distribute.get_replica_context().all_reduce("SUM", values)


def stacked(vector: tf.Tensor) -> tf.Tensor:
    """A row for each replica."""
    place = replica_id_in_cluster()
    return summed(tf.pad(vector[None], [[place, replica_count() - place - 1], [0, 0]]))
