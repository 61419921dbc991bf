"""What a client and a server agree on: errors, tensors, and what an export's signatures tell.

TF Serving tells a client nothing about a model but its signatures. So an export's run, and each input
that it does not read, is the name of a further signature that equals `serving_default`.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import grpc
import numpy as np
import tensorflow as tf
from tensorflow.core.framework.tensor_pb2 import TensorProto
from tensorflow.core.protobuf.meta_graph_pb2 import SignatureDef

SIGNATURE = "serving_default"
OWN_MESSAGE = "tf_labelguard: "  # Begins a graph's message that quotes no value, so a server may pass it on.
_RUN, _UNREAD = "run/", "unread/"

Code = grpc.StatusCode
# Of several codes with one status, a client reports the first. Every other code is sent as 500.
HTTP_STATUS = {
    Code.INVALID_ARGUMENT: 400,
    Code.FAILED_PRECONDITION: 400,
    Code.OUT_OF_RANGE: 400,
    Code.UNAUTHENTICATED: 401,
    Code.PERMISSION_DENIED: 403,
    Code.NOT_FOUND: 404,
    Code.ABORTED: 409,
    Code.ALREADY_EXISTS: 409,
    Code.RESOURCE_EXHAUSTED: 429,
    Code.CANCELLED: 499,
    Code.UNIMPLEMENTED: 501,
    Code.UNAVAILABLE: 503,
    Code.DEADLINE_EXCEEDED: 504,
}
_FROM_PROXIES = {408: Code.DEADLINE_EXCEEDED, 413: Code.RESOURCE_EXHAUSTED, 502: Code.UNAVAILABLE}
CODE_OF_STATUS = {status: code for code, status in reversed(HTTP_STATUS.items())} | _FROM_PROXIES


class ServingError(RuntimeError):
    """A refused or failed request. `code` is its `grpc.StatusCode`, over REST too."""

    def __init__(self, code: grpc.StatusCode, message: str) -> None:
        super().__init__(message)
        self.code = code


def invalid(message: str) -> ServingError:
    return ServingError(Code.INVALID_ARGUMENT, message)


def too_large(message: str) -> ServingError:
    return ServingError(Code.RESOURCE_EXHAUSTED, message)


def check_run(run: str | None) -> None:
    if run is not None and not (isinstance(run, str) and re.fullmatch(r"[\w.-]{1,64}", run, re.ASCII)):
        raise ValueError(f"run must be 1 to 64 letters, digits, dots, dashes or underscores, but is {run!r}.")


def alias_names(run: str | None, unread: Iterable[str]) -> list[str]:
    return [*([_RUN + run] if run else []), *(_UNREAD + name for name in unread)]


def is_alias(name: str) -> bool:
    return name.startswith((_RUN, _UNREAD))


def input_specs(signature: SignatureDef) -> dict[str, tf.TensorSpec]:
    return {
        name: tf.TensorSpec(tf.TensorShape(x.tensor_shape), x.dtype) for name, x in signature.inputs.items()
    }


@dataclass(frozen=True)
class Metadata:
    """What a server says of one version."""

    version: int
    signature: SignatureDef
    run: str | None
    unread: frozenset[str]

    @classmethod
    def of(cls, version: int, signatures: Mapping[str, SignatureDef]) -> "Metadata":
        def after(prefix: str) -> list[str]:
            return [name.removeprefix(prefix) for name in signatures if name.startswith(prefix)]

        return cls(version, signatures[SIGNATURE], next(iter(after(_RUN)), None), frozenset(after(_UNREAD)))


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


def fill_proto(proto: TensorProto, array: np.ndarray) -> None:
    """`array` comes from `as_array`."""
    if array.dtype == object:
        proto.string_val.extend(array.ravel().tolist())
    else:
        proto.tensor_content = array.tobytes()
    proto.dtype = tf.as_dtype(array.dtype).as_datatype_enum
    for size in array.shape:
        proto.tensor_shape.dim.add(size=size)
