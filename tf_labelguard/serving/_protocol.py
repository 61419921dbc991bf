"""What a client and a server agree on: errors, tensors, noise seeds, and what an export's signatures tell.

TF Serving tells a client nothing about a model but its signatures. So an export's run, and each input
that it does not read, is the name of a further signature that equals `serving_default`.
"""

import re
from collections.abc import Collection, Iterable

import grpc
import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike
from tensorflow.core.framework.tensor_pb2 import TensorProto
from tensorflow.core.protobuf.meta_graph_pb2 import SignatureDef

from tf_labelguard.ops._errors import require

SIGNATURE = "serving_default"
OWN_MESSAGE = "tf_labelguard: "  # Begins a graph's message that quotes no value, so a server may pass it on.
_RUN, _UNREAD = "run/", "unread/"

# A record's 128-bit noise seed travels as two int64 words, or as 32 hexadecimal digits.
SEED_INPUT, SEED_SPEC = "noise_seed", tf.TensorSpec([None, 2], tf.int64)
UNSET_SEED = (
    f"A {SEED_INPUT} is unset, so a receiver could subtract the noise. "
    "Give each record its own, from tiprdc.new_seeds or tiprdc.derive_seeds."
)
_BAD_SEED_TEXT = f"A {SEED_INPUT} in text must be 32 hexadecimal digits. Use tiprdc.seeds_as_text."
_FILLERS = (0, -1, -(2**63))  # What an empty field becomes. The last is NaN cast to int64.

Code = grpc.StatusCode
Arrays = dict[str, np.ndarray]


class ServingError(RuntimeError):
    """A refused or failed request. `code` is its `grpc.StatusCode`, over REST too."""

    def __init__(self, code: grpc.StatusCode, message: str) -> None:
        super().__init__(message)
        self.code = code


def invalid(message: str) -> ServingError:
    return ServingError(Code.INVALID_ARGUMENT, message)


def of_wrong_type(name: str, wanted: str) -> ServingError:
    cure = " Send seeds as text to the signature text_seeds." if name == SEED_INPUT else ""
    return invalid(f"Input {name} must be {wanted}.{cure}")


def too_large(message: str) -> ServingError:
    return ServingError(Code.RESOURCE_EXHAUSTED, message)


def check_run(run: str | None) -> None:
    if run is not None and not (isinstance(run, str) and re.fullmatch(r"[\w.-]{1,64}", run, re.ASCII)):
        raise ValueError(f"run must be 1 to 64 letters, digits, dots, dashes or underscores, but is {run!r}.")


def alias_names(run: str | None, unread: Iterable[str]) -> list[str]:
    return [*([_RUN + run] if run else []), *(_UNREAD + name for name in unread)]


def read_aliases(names: Collection[str]) -> tuple[str | None, set[str]]:
    """The run and the unread inputs, from the names of a version's signatures."""
    run = next((name.removeprefix(_RUN) for name in names if name.startswith(_RUN)), None)
    return run, {name.removeprefix(_UNREAD) for name in names if name.startswith(_UNREAD)}


def input_specs(signature: SignatureDef) -> dict[str, tf.TensorSpec]:
    return {
        name: tf.TensorSpec(tf.TensorShape(x.tensor_shape), x.dtype) for name, x in signature.inputs.items()
    }


def as_array(values: ArrayLike, dtype: tf.DType) -> np.ndarray:
    """None and NaN are missing values in text and floats. Raises TypeError rather than change a value."""
    if dtype == tf.string:
        cells = np.asarray(values, object)
        try:
            encoded = list(map(str.encode, cells.ravel().tolist()))  # The usual case, and the quick one.
        except TypeError:
            encoded = list(map(_encode, cells.flat))
        return np.array(encoded, object).reshape(cells.shape)
    array = np.asarray(values)
    if array.dtype == object:
        array = np.array(np.where(np.equal(array, np.array(None)), np.nan, array).tolist())
    if array.dtype.kind in "OUSMmc" or (dtype.is_integer and array.dtype.kind == "f" and array.size):
        raise TypeError(f"expected {dtype.name}")
    converted = array.astype(dtype.as_numpy_dtype, copy=False)
    if (dtype.is_integer or dtype.is_bool) and not np.array_equal(converted, array):
        raise TypeError(f"out of the range of {dtype.name}")
    return converted


def _encode(value: object) -> bytes:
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


def is_unset(seeds: np.ndarray | tf.Tensor) -> np.ndarray | tf.Tensor:
    """Whether each seed holds one filler twice."""
    first, second = seeds[:, 0], seeds[:, 1]
    return (first == second) & ((first == _FILLERS[0]) | (first == _FILLERS[1]) | (first == _FILLERS[2]))


def parse_seeds(texts: tf.Tensor) -> tf.Tensor:
    """From each seed's digits to its two words, in stock ops."""
    are_digits = tf.strings.regex_full_match(texts, "[0-9a-fA-F]{32}")
    require(tf.reduce_all(are_digits), OWN_MESSAGE + _BAD_SEED_TEXT)
    characters = tf.io.decode_raw(tf.strings.lower(tf.reshape(texts, [-1])), tf.uint8, fixed_length=32)
    characters = tf.cast(characters, tf.int64)
    digits = tf.where(characters >= ord("a"), characters - (ord("a") - 10), characters - ord("0"))
    shifts = tf.range(60, -1, -4, dtype=tf.int64)
    return tf.reduce_sum(tf.bitwise.left_shift(tf.reshape(digits, [-1, 2, 16]), shifts), 2)
