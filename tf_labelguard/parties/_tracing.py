"""One trace for all batch sizes."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf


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
