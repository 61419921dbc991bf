"""TF Serving's checks of a Predict request, and limits on its size. They run before any tensor is made."""

import math

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.tensor_pb2 import TensorProto
from tensorflow.core.protobuf.meta_graph_pb2 import SignatureDef, TensorInfo
from tensorflow_serving.apis.predict_pb2 import PredictRequest

from tf_labelguard.serving import _protocol
from tf_labelguard.serving._protocol import SEED_INPUT, invalid, of_wrong_type, too_large

MOST_ROWS = 2**17  # The max_batch_size of serving/batching.config.
_TOO_MANY_ROWS = f"The request is too large: it has over {MOST_ROWS:,} rows. Send fewer."
_MOST_OUTPUT_BYTES = 2**28
# A TensorProto may declare a shape and send fewer values, of which the last is then repeated.
_MOST_UNSENT_BYTES = 2**22
_MOST_UNSENT_ROWS = 2**13
_NOT_MARKS = bytes(set(range(256)) - set(b'[],"'))
_SPARE_MARKS = 2**20  # For keys that are ignored. So few take no time to parse.
_STRING_BYTES = 24  # Of a string tensor's element, beside its text.


def check_json_size(body: bytes, signature: SignatureDef) -> None:
    """Counts rows and values by a body's punctuation, since parsing it takes thirty times its memory."""
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_MARKS), np.uint8)
    marks = marks[~np.logical_xor.accumulate(marks == ord('"'))]
    opens, commas = marks == ord("["), marks == ord(",")
    depths = np.cumsum(opens.view(np.int8) - (marks == ord("]")).view(np.int8), dtype=np.int8)
    # In either form, the outermost lists have a comma for each input of each row.
    rows = np.count_nonzero(commas & (depths == 1)) // max(len(signature.inputs), 1) + 1
    if rows > MOST_ROWS + 1:
        raise too_large(_TOO_MANY_ROWS)
    shapes = [_sizes(spec) or [-1, -1] for spec in signature.inputs.values()]
    if all(shape[0] == -1 and -1 not in shape[1:] for shape in shapes):
        row_marks = sum(len(shape) * math.prod(shape[1:]) for shape in shapes)
        if np.count_nonzero(opens | commas) > rows * row_marks + _SPARE_MARKS:
            raise too_large("The request is too large: its rows hold more values than the model takes.")


def check_request(request: PredictRequest, signature: SignatureDef) -> None:
    if set(request.inputs) != set(signature.inputs):
        raise invalid(f"input keys do not match signature. Inputs expected: {sorted(signature.inputs)}")
    if not set(request.output_filter) <= set(signature.outputs):
        raise invalid(f"output tensor alias not found in signature. Outputs: {sorted(signature.outputs)}")
    if len(set(request.output_filter)) < len(request.output_filter):
        raise invalid("duplicate output tensor alias.")
    for name, spec in signature.inputs.items():
        _check_type(name, request.inputs[name], spec)
    batched = [name for name, spec in signature.inputs.items() if _sizes(spec)[:1] == [-1]]
    row_counts = {_sizes(request.inputs[name])[0] for name in batched}
    if len(row_counts) > 1:
        raise invalid("Input tensors must have equal 0th-dimension size.")
    _check_size(request, signature, max(row_counts, default=1))
    if SEED_INPUT in signature.inputs:
        _check_seeds(request.inputs[SEED_INPUT])


def _sizes(tensor: TensorProto | TensorInfo) -> list[int]:
    return [dim.size for dim in tensor.tensor_shape.dim]


def _check_type(name: str, given: TensorProto, spec: TensorInfo) -> None:
    if given.dtype != spec.dtype:
        raise of_wrong_type(name, tf.as_dtype(spec.dtype).name)
    shape, wanted = _sizes(given), _sizes(spec)
    fits = len(shape) == len(wanted) and all(w in (-1, s) for s, w in zip(shape, wanted, strict=True))
    if min(shape, default=0) < 0 or len(shape) > 32 or not (fits or spec.tensor_shape.unknown_rank):
        raise invalid(f"Expects input {name} to have shape {wanted}, but it has {shape[:32]}.")


def _check_size(request: PredictRequest, signature: SignatureDef, rows: int) -> None:
    if rows > MOST_ROWS:
        raise too_large(_TOO_MANY_ROWS)
    unsent = sum(map(_unsent_bytes, request.inputs.values()))
    if unsent > _MOST_UNSENT_BYTES or (unsent and rows > _MOST_UNSENT_ROWS):
        raise too_large("The request is too large for the values that it holds. Send each one.")
    longest_open_axis = 1
    for name, spec in signature.inputs.items():
        axes = zip(_sizes(request.inputs[name])[1:], _sizes(spec)[1:], strict=False)
        longest_open_axis = max([longest_open_axis, *(size for size, wanted in axes if wanted == -1)])
    reply_bytes = 0
    for spec in signature.outputs.values():
        # An output's open axes are taken to be as long as the longest of the inputs'.
        row = math.prod(longest_open_axis if size == -1 else size for size in _sizes(spec)[1:])
        reply_bytes += rows * row * tf.as_dtype(spec.dtype).size
    if reply_bytes > _MOST_OUTPUT_BYTES:
        raise too_large(
            f"The reply would be too large: over {_MOST_OUTPUT_BYTES >> 20} MiB. Send fewer rows."
        )


def _unsent_bytes(proto: TensorProto) -> int:
    """The memory that repeating the last value takes. An axis of length 0 hides none of the others."""
    declared = math.prod(max(size, 1) for size in _sizes(proto))
    if proto.dtype == tf.string:
        last = len(proto.string_val[-1]) if proto.string_val else 0
        return max(declared - len(proto.string_val), 0) * (_STRING_BYTES + last)
    size = tf.as_dtype(proto.dtype).size
    lists = [values for field, values in proto.ListFields() if field.name.endswith("_val")]
    listed = max(map(len, lists), default=0)
    return int(max(declared - listed - len(proto.tensor_content) // size, 0) * size)


def _check_seeds(proto: TensorProto) -> None:
    """Not every stored export has this check in its graph."""
    if proto.dtype != tf.int64 or _sizes(proto)[1:] != [2]:
        return
    try:
        seeds = tf.make_ndarray(proto)
    except ValueError:
        raise invalid(f"Input {SEED_INPUT} does not hold the values that its shape declares.") from None
    if _protocol.is_unset(seeds).any():
        raise invalid(_protocol.UNSET_SEED)
