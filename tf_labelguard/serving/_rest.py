"""TF Serving's REST form: its statuses, and tensors as JSON by the rules of its json_tensor.cc."""

import base64
import json
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow_serving.apis.predict_pb2 import PredictRequest, PredictResponse

from tf_labelguard.serving._loaded import Loaded
from tf_labelguard.serving._protocol import Code, ServingError, as_array, fill_proto, invalid, of_wrong_type
from tf_labelguard.serving._request_check import check_json_size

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


class _Constant(float):
    """NaN or Infinity by name, as against a number too large for a double."""


_JSON_TYPES: dict[tf.DType, set[type]] = {
    **{dtype: {int} for dtype in (tf.int8, tf.int16, tf.int32, tf.int64, tf.uint8, tf.uint32, tf.uint64)},
    **{dtype: {int, float, _Constant} for dtype in (tf.float32, tf.float64)},
    tf.bool: {bool},
    tf.string: {str, bytes},
}


def loads(body: bytes) -> dict[str, Any]:
    def decode(pairs: list[tuple[str, Any]]) -> Any:
        fields = dict(pairs)
        if len(fields) < len(pairs):
            raise invalid("A JSON object has the same key twice.")
        is_bytes = fields.keys() == {"b64"} and isinstance(fields["b64"], str)
        return base64.b64decode(fields["b64"], validate=True) if is_bytes else fields

    try:
        document = json.loads(body.decode("utf-8-sig"), object_pairs_hook=decode, parse_constant=_Constant)
    except (ValueError, RecursionError):
        raise invalid("JSON Parse error: the body is not valid JSON in UTF-8.") from None
    if not isinstance(document, dict):
        raise invalid("JSON Value is not an object.")
    return document


def _base64(value: bytes) -> dict[str, str]:
    return {"b64": base64.b64encode(value).decode()}


def dumps(document: Any) -> bytes:
    def encode(value: bytes) -> Any:
        try:
            return value.decode()
        except UnicodeDecodeError:
            return _base64(value)

    return json.dumps(document, default=encode).encode()


def predict(model: Loaded, body: bytes) -> bytes:
    """The reply to a request's body, by row or by column as it was asked."""
    check_json_size(body, model.signature(""))
    document = loads(body)
    if not isinstance(signature_name := document.get("signature_name", ""), str):
        raise invalid('"signature_name" must be a string.')
    request = PredictRequest(model_spec={"signature_name": signature_name.encode(errors="replace")})
    specs = model.signature(request.model_spec.signature_name).inputs
    columns = _columns(document, list(specs))
    for name, spec in specs.items():
        fill_proto(request.inputs[name], _array(name, columns[name], tf.as_dtype(spec.dtype)))
    return dumps(_reply(model.answer(request), by_row="instances" in document))


def _columns(document: dict[str, Any], names: list[str]) -> dict[str, Any]:
    if ("instances" in document) == ("inputs" in document):
        raise invalid('Give exactly one of "instances" and "inputs".')
    given = document.get("instances", document.get("inputs"))
    if "instances" in document:
        if not isinstance(given, list) or not given:
            raise invalid('"instances" must be a list with at least one row.')
        if isinstance(given[0], dict):
            if not all(isinstance(row, dict) and row.keys() == set(names) for row in given):
                raise invalid(f"Each instance must have exactly the keys {sorted(names)}.")
            return {name: [row[name] for row in given] for name in names}
    columns = given if isinstance(given, dict) else dict.fromkeys(names[:1], given)
    if not columns.keys() >= set(names):  # TF Serving ignores further keys in "inputs".
        raise invalid(f"Inputs must have the keys {sorted(names)}.")
    return columns


def _array(name: str, values: Any, dtype: tf.DType) -> np.ndarray:
    if dtype not in _JSON_TYPES:
        raise ServingError(
            Code.UNIMPLEMENTED, f"REST cannot carry input {name}, which is {dtype.name}. Use gRPC."
        )
    try:
        cells = np.array(values, object)
        if not set(map(type, cells.ravel().tolist())) <= _JSON_TYPES[dtype]:
            raise TypeError
        if dtype == tf.string:
            return as_array(cells, dtype)
        with np.errstate(over="ignore"):
            array = np.array(values, dtype.as_numpy_dtype)
        if dtype.is_integer and (array.astype(object) != cells).any():  # NumPy 1 wraps around.
            raise OverflowError
        if dtype.is_floating and not all(type(cell) is _Constant for cell in cells[np.isinf(array)]):
            raise OverflowError
        return array
    except (TypeError, ValueError, OverflowError):
        raise of_wrong_type(name, f"a rectangular array of {dtype.name}, with no null") from None


def _reply(response: PredictResponse, *, by_row: bool) -> dict[str, Any]:
    outputs, row_counts = {}, set()
    for name, proto in response.outputs.items():
        if tf.as_dtype(proto.dtype) not in _JSON_TYPES:
            raise invalid(f"REST cannot carry the type of output {name}. Use gRPC.")
        x = np.asarray(tf.make_ndarray(proto))
        if name.endswith("_bytes") and x.dtype == object:
            x = np.asarray(np.frompyfunc(_base64, 1, 1)(x))
        outputs[name] = x.tolist()
        row_counts.add(len(x) if x.ndim else None)
    if by_row and (len(row_counts) > 1 or None in row_counts):
        raise invalid('The outputs do not all have one row for each instance. Send "inputs".')
    if len(outputs) == 1:  # A single output loses its name.
        return {"predictions" if by_row else "outputs": next(iter(outputs.values()))}
    if not by_row:
        return {"outputs": outputs}
    rows = zip(*outputs.values(), strict=True)
    return {"predictions": [dict(zip(outputs, row, strict=True)) for row in rows]}
