"""One SavedModel in memory, with TF Serving's checks of a request."""

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import grpc
import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2
from tensorflow_serving.apis import predict_pb2, prediction_log_pb2

SIGNATURE = "serving_default"
_MOST_VALUES = 2**26  # A TensorProto may state a huge shape and give one value to repeat.


class ServingError(RuntimeError):
    """A refused or failed request. `code` is its `grpc.StatusCode`, over REST too."""

    def __init__(self, code: grpc.StatusCode, message: str) -> None:
        super().__init__(message)
        self.code = code


def invalid(message: str) -> ServingError:
    return ServingError(grpc.StatusCode.INVALID_ARGUMENT, message)


def to_proto(values: Any, dtype: int, into: Any) -> None:
    """Fills a TensorProto. Text is encoded as UTF-8, and None in text or floats is a missing value."""
    kind = tf.as_dtype(dtype)
    if kind == tf.string:
        array = np.asarray(values, object)
        into.string_val.extend(_texts(array.ravel().tolist()))
    else:
        array = np.asarray(values)
        if array.dtype.kind in "US" or (kind.is_integer and array.dtype.kind == "f" and array.size):
            raise TypeError(f"expected {kind.name}")
        into.tensor_content = (array := array.astype(kind.as_numpy_dtype)).tobytes()
    into.dtype = dtype
    for size in array.shape:
        into.tensor_shape.dim.add(size=size)


def _texts(values: list[Any]) -> list[bytes]:
    try:
        return list(map(str.encode, values))  # The usual case, with no Python call for each value.
    except TypeError:
        return [x if type(x) is bytes else _text(x) for x in values]


def _text(value: Any) -> bytes:
    if value is None or isinstance(value, str | bytes):
        return value.encode() if isinstance(value, str) else bytes(value or b"")
    raise TypeError("expected string")


def input_specs(signature: Any) -> dict[str, tf.TensorSpec]:
    return {
        name: tf.TensorSpec(tf.TensorShape(x.tensor_shape), x.dtype) for name, x in signature.inputs.items()
    }


class Loaded:
    def __init__(self, path: Path) -> None:
        saved = saved_model_pb2.SavedModel.FromString((path / "saved_model.pb").read_bytes())
        self.meta_graph = next(graph for graph in saved.meta_graphs if "serve" in graph.meta_info_def.tags)
        self._model = tf.saved_model.load(os.fspath(path), tags=["serve"])
        self._calls = {name: self._wrap(name) for name in self._model.signatures}
        if (warm_up := path / "assets.extra" / "tf_serving_warmup_requests").exists():
            for record in tf.data.TFRecordDataset(os.fspath(warm_up)):
                self.answer(prediction_log_pb2.PredictionLog.FromString(record.numpy()).predict_log.request)

    def _wrap(self, name: str) -> Any:
        """Parsing and serialising inside the graph keeps Python out of each row."""
        definition = self.meta_graph.signature_def[name]

        def call(protos: tf.Tensor) -> tf.Tensor:
            parts = zip(sorted(definition.inputs), tf.unstack(protos, len(definition.inputs)), strict=True)
            inputs = {key: tf.io.parse_tensor(proto, definition.inputs[key].dtype) for key, proto in parts}
            outputs = self._run(name, inputs)
            return tf.stack([tf.io.serialize_tensor(outputs[key]) for key in sorted(definition.outputs)])

        return tf.function(call, autograph=False).get_concrete_function(tf.TensorSpec([None], tf.string))

    def _run(self, name: str, inputs: Mapping[str, tf.Tensor]) -> Any:
        """Python knows an input whose key is no valid node name by its node's name."""
        function, specs = self._model.signatures[name], self.meta_graph.signature_def[name].inputs
        known = function.structured_input_signature[1]
        nodes = {key: specs[key].name.removeprefix(f"{name}_").removesuffix(":0") for key in inputs}
        return function(**{key if key in known else nodes[key]: x for key, x in inputs.items()})

    def signature(self, name: str) -> Any:
        if (name := name or SIGNATURE) not in self._calls:
            raise ServingError(
                grpc.StatusCode.FAILED_PRECONDITION, f'Serving signature key "{name}" not found.'
            )
        return self.meta_graph.signature_def[name]

    def answer(self, request: predict_pb2.PredictRequest) -> predict_pb2.PredictResponse:
        name = request.model_spec.signature_name or SIGNATURE
        definition = self.signature(name)
        _check(request, definition)
        protos = [request.inputs[key].SerializeToString() for key in sorted(definition.inputs)]
        try:
            results = self._calls[name](tf.constant(protos, tf.string)).numpy()
        except tf.errors.OpError as error:  # Its message may quote the values.
            code = next(code for code in grpc.StatusCode if code.value[0] == error.error_code)
            raise ServingError(code, "The model could not run on this request. Check its values.") from None
        response = predict_pb2.PredictResponse()
        response.model_spec.signature_name = name
        for key, result in zip(sorted(definition.outputs), results, strict=True):
            if not request.output_filter or key in request.output_filter:
                response.outputs[key].ParseFromString(result)
        return response

    def predict(self, inputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
        specs = self.signature(SIGNATURE).inputs
        tensors = {name: tf.convert_to_tensor(x, specs[name].dtype) for name, x in inputs.items()}
        return {name: x.numpy() for name, x in self._run(SIGNATURE, tensors).items()}


def _check(request: predict_pb2.PredictRequest, definition: Any) -> None:
    if set(request.inputs) != set(definition.inputs):
        raise invalid(f"input keys do not match signature. Inputs expected: {sorted(definition.inputs)}")
    if not set(request.output_filter) <= set(definition.outputs):
        raise invalid(f"output tensor alias not found in signature. Outputs: {sorted(definition.outputs)}")
    rows, values = set[int](), 0
    for name, spec in definition.inputs.items():
        given = request.inputs[name]
        shape, wanted = [dim.size for dim in given.tensor_shape.dim], [d.size for d in spec.tensor_shape.dim]
        if given.dtype != spec.dtype:
            raise invalid(f"Expects input {name} to be {tf.as_dtype(spec.dtype).name}.")
        fits = len(shape) == len(wanted) and all(w in (-1, s) for s, w in zip(shape, wanted, strict=True))
        if min(shape, default=0) < 0 or not (fits or spec.tensor_shape.unknown_rank):
            raise invalid(f"Expects input {name} to have shape {wanted}, but it has {shape}.")
        rows.update(shape[:1] if wanted[:1] == [-1] else ())
        values += math.prod(shape) * max(1, len(given.string_val[-1]) // 8 if given.string_val else 1)
    if len(rows) > 1:
        raise invalid("Input tensors must have equal 0th-dimension size.")
    if values > _MOST_VALUES:
        raise ServingError(grpc.StatusCode.RESOURCE_EXHAUSTED, "The request is too large. Send fewer rows.")
