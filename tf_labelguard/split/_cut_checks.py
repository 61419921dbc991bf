"""Checks of what the other party sent. No message holds a value."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

LARGEST = 1e9  # Beyond this, squares and products near the end of float32.


def checked_matrix(name: str, values: Any, shape: Sequence[int | None]) -> np.ndarray:
    array = np.asarray(values)
    if array.dtype.kind != "f" and array.dtype.name != "bfloat16":
        raise ValueError(f"The {name} must hold floats, but has type {array.dtype.name}.")
    if not array.ndim or not array.size or not tf.TensorShape(shape).is_compatible_with(array.shape):
        raise ValueError(f"The {name} must have rows, and the shape {shape}, but has {array.shape}.")
    if not (float(array.min()) > -LARGEST and float(array.max()) < LARGEST):
        raise ValueError(
            f"The {name} holds NaN or a value beyond {LARGEST:g}. Check the model for divergence."
        )
    return array.astype(np.float32, copy=False)


def checked_cut(parts: Sequence[np.ndarray], specs: Sequence[tf.TensorSpec] | None) -> list[np.ndarray]:
    """Without `specs`, as for a subclassed head, any shapes will do, and integers beside the floats."""
    if specs is None:
        dtypes = [x.dtype if x.dtype.kind in "biu" and len(parts) > 1 else tf.float32 for x in parts]
        specs = [tf.TensorSpec(x.shape, dtype) for x, dtype in zip(parts, dtypes, strict=True)]
    if len(parts) != len(specs):
        raise ValueError(f"The embedding must have the cut's {len(specs)} tensors, but has {len(parts)}.")
    checked = []
    for part, spec in zip(parts, specs, strict=True):
        if spec.dtype.is_floating:
            checked.append(checked_matrix("embedding", part, tuple(spec.shape)))
        elif spec.shape.is_compatible_with(part.shape) and part.dtype.kind in "biu":
            checked.append(np.asarray(part, spec.dtype.as_numpy_dtype))
        else:
            raise ValueError(f"A part of the embedding must be {spec.dtype.name} of shape {spec.shape}.")
    if len({len(part) for part in checked}) > 1:
        raise ValueError("The tensors of the embedding must have the same number of rows.")
    return checked
