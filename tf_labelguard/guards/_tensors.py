"""Helpers for a cut of several tensors."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_labelguard._base import _compat
from tf_labelguard.ops._inputs import as_rows, shaped_like


def is_float(tensor: Any) -> bool:
    return isinstance(tensor, tf.Tensor) and tensor.dtype.is_floating


def detached(inputs: Any) -> Any:
    """The same values and masks, which no gradient passes through."""

    def detach(x: Any) -> Any:
        return _compat.with_mask(tf.stop_gradient(x), _compat.mask_of(x)) if is_float(x) else x

    return tf.nest.map_structure(detach, inputs)


def without_gradient(inputs: Any, message: str) -> Any:
    """The same values and masks, by a stock op that exports. Asking for its gradient raises `message`."""

    def barred(x: tf.Tensor) -> tf.Tensor:
        return _compat.with_mask(tf.raw_ops.PreventGradient(input=x, message=message), _compat.mask_of(x))

    return tf.nest.map_structure(lambda x: barred(x) if is_float(x) else x, inputs)


def dense(gradient: Any, source: tf.Tensor) -> tf.Tensor:
    """A gradient as a plain tensor of its source's shape, also where none flowed."""
    gradient = tf.zeros_like(source) if gradient is None else tf.convert_to_tensor(gradient)
    gradient.set_shape(source.shape)
    return gradient


def joined(tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    """One matrix, with a row for each example."""
    if len(tensors) == 1:
        return as_rows(tensors[0])
    widest = max((tensor.dtype for tensor in tensors), key=lambda dtype: dtype.size)
    return tf.concat([tf.cast(as_rows(tensor), widest) for tensor in tensors], 1)


def split_like(rows: tf.Tensor, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Undoes `joined`."""
    if len(tensors) == 1:
        return [shaped_like(rows, tensors[0])]
    widths = [tensor.shape[1:].num_elements() or tf.shape(as_rows(tensor))[1] for tensor in tensors]
    parts = zip(tf.split(rows, widths, axis=1), tensors, strict=True)
    return [shaped_like(tf.cast(part, tensor.dtype), tensor) for part, tensor in parts]
