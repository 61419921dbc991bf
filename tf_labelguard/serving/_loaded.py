"""One SavedModel in memory."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2
from tensorflow.core.protobuf.meta_graph_pb2 import SignatureDef
from tensorflow_serving.apis import predict_pb2

from tf_labelguard.serving import _warm_up
from tf_labelguard.serving._protocol import (
    OWN_MESSAGE,
    SIGNATURE,
    Code,
    ServingError,
    input_specs,
    invalid,
    is_alias,
)
from tf_labelguard.serving._request_check import check_request

_FAILED = "The model could not run on this request. Check its values."


class Loaded:
    """A version that has loaded and run its warm-up."""

    def __init__(self, path: Path) -> None:
        saved = saved_model_pb2.SavedModel.FromString((path / "saved_model.pb").read_bytes())
        self.meta_graph = next(graph for graph in saved.meta_graphs if "serve" in graph.meta_info_def.tags)
        self._model = tf.saved_model.load(os.fspath(path), tags=["serve"])
        self._calls = {name: self._wrap(name) for name in self._model.signatures}
        aliases = filter(is_alias, self.meta_graph.signature_def) if SIGNATURE in self._calls else ()
        self._calls |= dict.fromkeys(aliases, self._calls[SIGNATURE])
        for request in _warm_up.read(path):
            self.run(request)

    def _wrap(self, name: str) -> Any:
        """Parsing and serialising inside the graph keeps Python out of each row."""
        definition = self.meta_graph.signature_def[name]

        def call(protos: tf.Tensor) -> tf.Tensor:
            parts = zip(sorted(definition.inputs), tf.unstack(protos, len(definition.inputs)), strict=True)
            inputs = {key: tf.io.parse_tensor(proto, definition.inputs[key].dtype) for key, proto in parts}
            outputs = self._invoke(name, inputs)
            return tf.stack([tf.io.serialize_tensor(outputs[key]) for key in sorted(definition.outputs)])

        return tf.function(call, autograph=False).get_concrete_function(tf.TensorSpec([None], tf.string))

    def _invoke(self, name: str, inputs: Mapping[str, tf.Tensor]) -> Any:
        """Python knows an input whose key is no valid node name by its node's name."""
        function, specs = self._model.signatures[name], self.meta_graph.signature_def[name].inputs
        known = function.structured_input_signature[1]
        nodes = {key: specs[key].name.removeprefix(f"{name}_").removesuffix(":0") for key in inputs}
        return function(**{key if key in known else nodes[key]: x for key, x in inputs.items()})

    def signature(self, name: str) -> SignatureDef:
        if (name := name or SIGNATURE) not in self._calls:
            raise ServingError(Code.FAILED_PRECONDITION, f"Serving signature key {name[:200]!r} not found.")
        return self.meta_graph.signature_def[name]

    def answer(self, request: predict_pb2.PredictRequest) -> predict_pb2.PredictResponse:
        check_request(request, self.signature(request.model_spec.signature_name))
        return self.run(request)

    def run(self, request: predict_pb2.PredictRequest) -> predict_pb2.PredictResponse:
        """For a request that needs no check."""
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
        response = predict_pb2.PredictResponse()
        response.model_spec.signature_name = name
        for key, result in zip(sorted(definition.outputs), results, strict=True):
            if not request.output_filter or key in request.output_filter:
                response.outputs[key].ParseFromString(result)
        return response

    def inputs(self) -> dict[str, tf.TensorSpec]:
        return input_specs(self.signature(SIGNATURE))

    def predict(self, inputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
        specs = self.signature(SIGNATURE).inputs
        tensors = {name: tf.convert_to_tensor(x, specs[name].dtype) for name, x in inputs.items()}
        return {name: x.numpy() for name, x in self._invoke(SIGNATURE, tensors).items()}
