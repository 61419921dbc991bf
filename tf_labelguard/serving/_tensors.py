"""From a caller's values to arrays of a signature's types, and on to protocol buffers."""

from typing import Any

import numpy as np
import tensorflow as tf


def as_array(values: Any, dtype: tf.DType) -> np.ndarray:
    """None and NaN are missing values in text and floats. Raises TypeError rather than change a value."""
    if dtype == tf.string:
        cells = np.asarray(values, object)
        return np.array(_encoded(cells.ravel().tolist()), object).reshape(cells.shape)
    array = np.asarray(values)
    if array.dtype == object:
        array = np.array(np.where(np.equal(array, np.array(None)), np.nan, array).tolist())
    if array.dtype.kind in "OUSMmc" or (dtype.is_integer and array.dtype.kind == "f" and array.size):
        raise TypeError(f"expected {dtype.name}")
    converted = array.astype(dtype.as_numpy_dtype, copy=False)
    if (dtype.is_integer or dtype.is_bool) and not np.array_equal(converted, array):
        raise TypeError(f"out of the range of {dtype.name}")
    return converted


def _encoded(values: list[Any]) -> list[bytes]:
    try:
        return list(map(str.encode, values))  # The usual case, with no Python call for each value.
    except TypeError:
        return list(map(_encode, values))


def _encode(value: Any) -> bytes:
    if isinstance(value, str | bytes):
        return value.encode() if isinstance(value, str) else bytes(value)
    if value is None or (isinstance(value, float) and np.isnan(value)):
        return b""
    raise TypeError("expected string")


def fill_proto(proto: Any, array: np.ndarray) -> None:
    """`array` comes from `as_array`."""
    if array.dtype == object:
        proto.string_val.extend(array.ravel().tolist())
    else:
        proto.tensor_content = array.tobytes()
    proto.dtype = tf.as_dtype(array.dtype).as_datatype_enum
    for size in array.shape:
        proto.tensor_shape.dim.add(size=size)
