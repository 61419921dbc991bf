"""Checks of what the other party sent. No message holds a value."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

LARGEST = 1e9  # Beyond this, squares and products near the end of float32.


def checked_matrix(name: str, values: Any, shape: Sequence[int | None] | None) -> np.ndarray:
    array = np.asarray(values)
    if array.dtype.kind != "f" and array.dtype.name != "bfloat16":
        raise ValueError(f"The {name} must hold floats, but has type {array.dtype.name}.")
    if (
        array.ndim < (1 if shape else 2)
        or not array.size
        or not tf.TensorShape(shape).is_compatible_with(array.shape)
    ):
        raise ValueError(f"The {name} must have shape {shape or '(rows, ...)'}, but has {array.shape}.")
    if not (float(array.min()) > -LARGEST and float(array.max()) < LARGEST):
        raise ValueError(
            f"The {name} holds NaN or a value beyond {LARGEST:g}. Check the model for divergence."
        )
    return array.astype(np.float32, copy=False)


def checked_cut(name: str, cut: Any, specs: Mapping[str, tf.TensorSpec] | None) -> Any:
    """One array, or a list or dict of arrays. With `specs` it is one array or a list, in their order."""
    several = isinstance(cut, Mapping) or (
        isinstance(cut, list | tuple) and all(hasattr(x, "shape") for x in cut)
    )
    if specs is None:
        if not several:
            return checked_matrix(name, cut, None)
        flat = [np.asarray(part) for part in tf.nest.flatten(cut)]
        specs = {
            str(i): tf.TensorSpec(x.shape, "float32" if x.dtype.kind in "fV" else x.dtype)
            for i, x in enumerate(flat)
        }
        return tf.nest.pack_sequence_as(cut, _checked_parts(name, flat, specs))
    if isinstance(cut, Mapping) and set(cut) == set(specs):
        parts = [cut[key] for key in specs]
    else:
        parts = tf.nest.flatten(cut) if several else [cut]
    checked = _checked_parts(name, parts, specs)
    return checked if several else checked[0]


def _checked_parts(name: str, parts: Sequence[Any], specs: Mapping[str, tf.TensorSpec]) -> list[np.ndarray]:
    if len(parts) != len(specs):
        raise ValueError(f"The {name} must have the cut's {len(specs)} tensors, but has {len(parts)}.")
    checked = []
    for part, spec in zip(parts, specs.values(), strict=True):
        if spec.dtype.is_floating:
            checked.append(checked_matrix(name, part, tuple(spec.shape)))
        elif spec.shape.is_compatible_with(np.shape(part)) and np.asarray(part).dtype.kind in "biu":
            checked.append(np.asarray(part, spec.dtype.as_numpy_dtype))
        else:
            raise ValueError(f"A part of the {name} must be {spec.dtype.name} of shape {spec.shape}.")
    if len({len(part) for part in checked}) > 1:
        raise ValueError(f"The tensors of the {name} must have the same number of rows.")
    return checked
