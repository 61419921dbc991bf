"""One trace for all batch sizes, on any number of replicas."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_labelguard._base import _compat


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Traced once for each structure of arguments, whatever the batch size."""
    traces: dict[str, Any] = {}

    def call(*arguments: Any) -> Any:
        tensors = each_array(tf.convert_to_tensor, arguments)
        specs = each_array(lambda x: tf.TensorSpec([None, *x.shape[1:]], x.dtype), tensors)
        if (key := repr(specs)) not in traces:
            traces[key] = tf.function(function, autograph=False).get_concrete_function(*specs)
        return traces[key](*tensors)

    return call


def over_replicas(strategy: tf.distribute.Strategy, step: Callable[..., Any], batch: Any) -> Any:
    """Runs `step` on each replica's share of the rows, and joins the results in the order of the rows."""
    replicas = strategy.num_replicas_in_sync
    if replicas == 1:
        return strategy.run(step, batch)

    def share(x: tf.Tensor) -> tf.Tensor:
        rows, index = tf.shape(x)[0], _compat.replica_id_in_cluster()
        return x[rows * index // replicas : rows * (index + 1) // replicas]

    results = strategy.run(lambda: step(*each_array(share, batch)))
    return tf.nest.map_structure(lambda part: strategy.gather(part, axis=0), results)


def each_array(function: Callable[[Any], Any], structure: Any) -> Any:
    """Leaves None and flags as they are."""
    return tf.nest.map_structure(lambda x: x if x is None or isinstance(x, bool) else function(x), structure)
