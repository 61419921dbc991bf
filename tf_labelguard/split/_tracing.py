"""One trace for all batch sizes, on any number of replicas."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_labelguard._base import _compat


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Traced once for each structure of arguments, whatever the batch size."""
    traces: dict[str, Any] = {}

    def spec(x: tf.Tensor | None) -> tf.TensorSpec | None:
        return None if x is None else tf.TensorSpec([None, *x.shape[1:]], x.dtype)

    def call(*arguments: Any) -> Any:
        tensors = tf.nest.map_structure(lambda x: None if x is None else tf.convert_to_tensor(x), arguments)
        specs = tf.nest.map_structure(spec, tensors)
        if (key := repr(specs)) not in traces:
            traces[key] = tf.function(function, autograph=False).get_concrete_function(*specs)
        return traces[key](*tensors)

    return call


def over_replicas(strategy: tf.distribute.Strategy, step: Callable[..., Any], batch: Any) -> Any:
    """Runs `step` on each replica's share of the rows, and joins the results in the order of the rows."""
    replicas = strategy.num_replicas_in_sync
    if replicas == 1:
        return strategy.run(step, batch)

    def share(x: tf.Tensor | None) -> tf.Tensor | None:
        if x is None:
            return None
        rows, index = tf.shape(x)[0], _compat.replica_id_in_cluster()
        return x[rows * index // replicas : rows * (index + 1) // replicas]

    results = strategy.run(lambda: step(*tf.nest.map_structure(share, batch)))
    return tf.nest.map_structure(lambda part: strategy.gather(part, axis=0), results)
