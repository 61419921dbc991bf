"""One SavedModel in memory, and the requests that warm it up. Those are constants, and nobody's record."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike
from tensorflow.core.protobuf.meta_graph_pb2 import SignatureDef
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel
from tensorflow_serving.apis.predict_pb2 import PredictRequest, PredictResponse
from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog

from tf_labelguard.serving import _protocol
from tf_labelguard.serving._protocol import OWN_MESSAGE, SIGNATURE, Code, ServingError, input_specs, invalid
from tf_labelguard.serving._request_check import check_request

_FAILED = "The model could not run on this request. Check its values."
_WARM_UP_FILE = Path("assets.extra", "tf_serving_warmup_requests")
_WARM_UP_ROWS, _MOST_WARM_UP_VALUES = 32, 2**16
_ONE_PIXEL_GIF = b"GIF87a\1\0\1\0\x80\0\0\0\0\0\0\0\0,\0\0\0\0\1\0\1\0\0\2\2D\1\0;"
# A number and a text. The number 1 and the first text are also valid noise seeds.
_FILLINGS = ((1, b"1" * 32), (0, b""), (1, b""), (1, _ONE_PIXEL_GIF))


class Loaded:
    """A version that has loaded and run its warm-up."""

    def __init__(self, path: Path) -> None:
        saved = SavedModel.FromString((path / "saved_model.pb").read_bytes())
        meta_graph = next(graph for graph in saved.meta_graphs if "serve" in graph.meta_info_def.tags)
        self.graph, self.signatures = meta_graph.graph_def, meta_graph.signature_def
        self._path, self._model = path, tf.saved_model.load(os.fspath(path), tags=["serve"])
        self._calls = {name: self._on_protos(name) for name in self._model.signatures}
        for alias in _protocol.alias_names(*_protocol.read_aliases(self.signatures)):
            self._calls[alias] = self._calls[SIGNATURE]
        for request in self.warm_up_requests():
            self._run(request)

    def _on_protos(self, name: str) -> tf.types.experimental.ConcreteFunction:
        """The signature, on serialised tensors. Parsing them in the graph keeps Python out of each row."""
        definition = self.signatures[name]

        def call(protos: tf.Tensor) -> tf.Tensor:
            parts = zip(sorted(definition.inputs), tf.unstack(protos, len(definition.inputs)), strict=True)
            inputs = {key: tf.io.parse_tensor(proto, definition.inputs[key].dtype) for key, proto in parts}
            outputs = self._invoke(name, inputs)
            return tf.stack([tf.io.serialize_tensor(outputs[key]) for key in sorted(definition.outputs)])

        return tf.function(call, autograph=False).get_concrete_function(tf.TensorSpec([None], tf.string))

    def _invoke(self, name: str, inputs: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        """Python knows an input whose key is no valid node name by its node's name."""
        function, specs = self._model.signatures[name], self.signatures[name].inputs
        known = function.structured_input_signature[1]
        nodes = {key: specs[key].name.removeprefix(f"{name}_").removesuffix(":0") for key in inputs}
        return function(**{key if key in known else nodes[key]: x for key, x in inputs.items()})

    def signature(self, name: str) -> SignatureDef:
        if (name := name or SIGNATURE) not in self._calls:
            raise ServingError(Code.FAILED_PRECONDITION, f"Serving signature key {name[:200]!r} not found.")
        return self.signatures[name]

    def inputs(self) -> dict[str, tf.TensorSpec]:
        return input_specs(self.signature(SIGNATURE))

    def predict(self, inputs: Mapping[str, ArrayLike]) -> dict[str, np.ndarray]:
        specs = self.signature(SIGNATURE).inputs
        tensors = {name: tf.convert_to_tensor(x, specs[name].dtype) for name, x in inputs.items()}
        return {name: x.numpy() for name, x in self._invoke(SIGNATURE, tensors).items()}

    def answer(self, request: PredictRequest) -> PredictResponse:
        check_request(request, self.signature(request.model_spec.signature_name))
        return self._run(request)

    def _run(self, request: PredictRequest) -> PredictResponse:
        name = request.model_spec.signature_name or SIGNATURE
        definition = self.signature(name)
        protos = [request.inputs[key].SerializeToString() for key in sorted(definition.inputs)]
        try:
            results = self._calls[name](tf.constant(protos, tf.string)).numpy()
        except UnicodeDecodeError:  # TensorFlow could not word its error, which quotes bytes of the request.
            raise invalid(_FAILED) from None
        except tf.errors.OpError as error:  # Its message may quote the values.
            code = next(code for code in Code if code.value[0] == error.error_code)
            own = re.search(re.escape(OWN_MESSAGE) + r"([^\]\n]*)", error.message)
            raise ServingError(code, own[1].replace("\\'", "'") if own else _FAILED) from None
        response = PredictResponse(model_spec={"signature_name": name})
        for key, result in zip(sorted(definition.outputs), results, strict=True):
            if not request.output_filter or key in request.output_filter:
                response.outputs[key].ParseFromString(result)
        return response

    def warm_up_requests(self) -> Iterator[PredictRequest]:
        if (file := self._path / _WARM_UP_FILE).exists():
            for record in tf.data.TFRecordDataset(os.fspath(file)):
                yield PredictionLog.FromString(record.numpy()).predict_log.request

    def write_warm_up(self, examples: Mapping[str, tf.Tensor]) -> None:
        """Writes the first filling that runs, or no file: a failed warm-up would fail the load."""
        row_values = sum(x.shape[1:].num_elements() for x in examples.values())
        sizes = [1, _WARM_UP_ROWS] if row_values * _WARM_UP_ROWS <= _MOST_WARM_UP_VALUES else [1]
        for number, text in _FILLINGS:
            requests = [_filled(examples, rows, number, text) for rows in sizes]
            try:
                for request in requests:
                    self._run(request)
            except ServingError:
                continue
            with tf.io.TFRecordWriter(os.fspath(self._path / _WARM_UP_FILE)) as writer:
                for request in requests:
                    writer.write(PredictionLog(predict_log={"request": request}).SerializeToString())
            return


def _filled(examples: Mapping[str, tf.Tensor], rows: int, number: int, text: bytes) -> PredictRequest:
    request = PredictRequest(model_spec={"signature_name": SIGNATURE})
    for name, x in examples.items():
        value = text if x.dtype == tf.string else x.dtype.as_numpy_dtype(number)
        proto = tf.make_tensor_proto(value, x.dtype, [rows, *x.shape[1:]])  # It holds the value once.
        request.inputs[name].CopyFrom(proto)
    return request
