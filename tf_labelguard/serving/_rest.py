"""TF Serving's REST form: JSON to and from its protocol buffers."""

import base64
import json
from typing import Any

import grpc
import numpy as np
import tensorflow as tf
from tensorflow_serving.apis import predict_pb2

from tf_labelguard.serving._loaded import invalid, to_proto

_Code = grpc.StatusCode
HTTP_STATUS = {
    _Code.INVALID_ARGUMENT: 400,
    _Code.FAILED_PRECONDITION: 400,
    _Code.NOT_FOUND: 404,
    _Code.RESOURCE_EXHAUSTED: 429,
    _Code.UNAVAILABLE: 503,
    _Code.DEADLINE_EXCEEDED: 504,
}


def loads(body: bytes) -> dict[str, Any]:
    def decode(fields: dict[str, Any]) -> Any:
        return base64.b64decode(fields["b64"], validate=True) if fields.keys() == {"b64"} else fields

    try:
        document = json.loads(body, object_hook=decode)
    except (ValueError, TypeError, RecursionError):
        raise invalid("JSON Parse error: the body is not valid JSON.") from None
    if not isinstance(document, dict):
        raise invalid("JSON Value is not an object.")
    return document


def dumps(document: Any) -> bytes:
    def encode(value: bytes) -> Any:
        try:
            return value.decode()
        except UnicodeDecodeError:
            return {"b64": base64.b64encode(value).decode()}

    return json.dumps(document, default=encode).encode()


def fill_request(document: dict[str, Any], definition: Any, request: predict_pb2.PredictRequest) -> None:
    if ("instances" in document) == ("inputs" in document):
        raise invalid('Give exactly one of "instances" and "inputs".')
    names, given = list(definition.inputs), document.get("instances", document.get("inputs"))
    if "instances" in document:
        if not isinstance(given, list) or not given:
            raise invalid('"instances" must be a list with at least one row.')
        if isinstance(given[0], dict):
            if not all(isinstance(row, dict) and row.keys() == set(names) for row in given):
                raise invalid(f"Each instance must have exactly the keys {sorted(names)}.")
            given = {name: [row[name] for row in given] for name in names}
    columns = given if isinstance(given, dict) else {names[0]: given}
    if columns.keys() != set(names):
        raise invalid(f"Inputs must have exactly the keys {sorted(names)}.")
    for name, values in columns.items():
        dtype = definition.inputs[name].dtype
        try:
            to_proto(values, dtype, request.inputs[name])
        except (TypeError, ValueError, OverflowError):
            raise invalid(f"Input {name} must be a rectangular array of {tf.as_dtype(dtype).name}.") from None


def reply(response: predict_pb2.PredictResponse, *, by_row: bool) -> dict[str, Any]:
    outputs = {name: np.asarray(tf.make_ndarray(x)).tolist() for name, x in response.outputs.items()}
    if len(outputs) == 1:  # A single output loses its name.
        return {"predictions" if by_row else "outputs": next(iter(outputs.values()))}
    if not by_row:
        return {"outputs": outputs}
    return {
        "predictions": [dict(zip(outputs, row, strict=True)) for row in zip(*outputs.values(), strict=True)]
    }
