"""Checks of what the other party sent. No message holds a value."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

LARGEST = 1e9  # Beyond this, squares and products near the end of float32.


def checked_matrix(name: str, values: Any, shape: Sequence[int | None] | None) -> np.ndarray:
    array = np.asarray(values)
    if array.dtype.kind != "f" and array.dtype.name != "bfloat16":
        raise ValueError(f"The {name} must hold floats, but has type {array.dtype.name}.")
    if array.ndim < 2 or not array.size or not tf.TensorShape(shape).is_compatible_with(array.shape):
        raise ValueError(f"The {name} must have shape {shape or '(rows, ...)'}, but has {array.shape}.")
    if not (float(array.min()) > -LARGEST and float(array.max()) < LARGEST):
        raise ValueError(
            f"The {name} holds NaN or a value beyond {LARGEST:g}. Check the model for divergence."
        )
    return array.astype(np.float32, copy=False)
