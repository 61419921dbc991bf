"""The client's two protocols. Each makes one attempt, and raises ServingError."""

import ssl
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

import grpc
import tensorflow as tf
import urllib3
from google.protobuf.json_format import ParseDict
from google.protobuf.message import Message
from tensorflow.core.protobuf.meta_graph_pb2 import SignatureDef
from tensorflow_serving.apis.get_model_metadata_pb2 import GetModelMetadataRequest, SignatureDefMap
from tensorflow_serving.apis.get_model_status_pb2 import GetModelStatusRequest
from tensorflow_serving.apis.model_service_pb2_grpc import ModelServiceStub
from tensorflow_serving.apis.predict_pb2 import PredictRequest
from tensorflow_serving.apis.prediction_service_pb2_grpc import PredictionServiceStub

from tf_labelguard._base._tls import Tls, open_channel
from tf_labelguard.serving import _rest
from tf_labelguard.serving._protocol import Arrays, Code, ServingError, as_array, fill_proto, invalid

_KEPT_CONNECTIONS = 64


class GrpcChannel:
    def __init__(self, address: str, model: str, tls: Tls | None) -> None:
        options = [("grpc.max_receive_message_length", -1), ("grpc.initial_reconnect_backoff_ms", 100)]
        self._model, self.connection = model, open_channel(address, tls, options)
        self._predictions = PredictionServiceStub(self.connection)
        self._models = ModelServiceStub(self.connection)

    def _call(
        self, method: grpc.UnaryUnaryMultiCallable, request: Message, version: int | None, timeout: float
    ) -> Message:
        request.model_spec.name = self._model
        if version is not None:
            request.model_spec.version.value = version
        try:
            return method(request, timeout=timeout)
        except grpc.RpcError as error:
            raise ServingError(error.code(), error.details() or error.code().name) from None

    def metadata(self, version: int | None, timeout: float) -> tuple[int, Mapping[str, SignatureDef]]:
        request = GetModelMetadataRequest(metadata_field=["signature_def"])
        response = self._call(self._predictions.GetModelMetadata, request, version, timeout)
        signatures = SignatureDefMap.FromString(response.metadata["signature_def"].value)
        return response.model_spec.version.value, signatures.signature_def

    def status(self, version: int | None, timeout: float) -> dict[int, str]:
        response = self._call(self._models.GetModelStatus, GetModelStatusRequest(), version, timeout)
        return {each.version: each.State.Name(each.state) for each in response.model_version_status}

    def predict(self, inputs: Arrays, signature: SignatureDef, version: int | None, timeout: float) -> Arrays:
        request = PredictRequest()
        for name, values in inputs.items():
            fill_proto(request.inputs[name], values)
        response = self._call(self._predictions.Predict, request, version, timeout)
        return {name: tf.make_ndarray(x) for name, x in response.outputs.items()}


class RestChannel:
    def __init__(self, address: str, model: str, tls: Tls | None) -> None:
        self._address, self._model = address, quote(model, safe="")
        self.connection = urllib3.connection_from_url(
            f"{'https' if tls else 'http'}://{address}",
            maxsize=_KEPT_CONNECTIONS,
            retries=False,
            headers={"Content-Type": "application/json"},
            **({"ssl_context": tls.ssl_context()} if tls else {}),
        )

    def _call(
        self, version: int | None, ending: str, timeout: float, body: bytes | None = None, *, expected: str
    ) -> dict[str, Any]:
        """The reply, which has the key `expected`."""
        path = f"/v1/models/{self._model}{'' if version is None else f'/versions/{version}'}{ending}"
        try:
            response = self.connection.request("POST" if body else "GET", path, body=body, timeout=timeout)
        except urllib3.exceptions.ReadTimeoutError:
            raise ServingError(Code.DEADLINE_EXCEEDED, "Deadline Exceeded") from None
        except urllib3.exceptions.HTTPError as error:
            untrusted = any(isinstance(cause, ssl.SSLCertVerificationError) for cause in error.args)
            code = Code.UNAUTHENTICATED if untrusted else Code.UNAVAILABLE
            raise ServingError(code, f"Cannot reach {self._address}: {error}") from None
        try:
            document = _rest.loads(response.data)
        except ServingError:  # A proxy's page, for one.
            document = {}
        if response.status != 200:
            message = str(document.get("error", f"HTTP {response.status} {response.reason}"))
            raise ServingError(_rest.CODE_OF_STATUS.get(response.status, Code.UNKNOWN), message)
        if expected not in document:
            raise ServingError(Code.INTERNAL, f"{self._address} is not TF Serving. Check the port.")
        return document

    def metadata(self, version: int | None, timeout: float) -> tuple[int, Mapping[str, SignatureDef]]:
        reply = self._call(version, "/metadata", timeout, expected="metadata")
        found = ParseDict(reply["metadata"]["signature_def"], SignatureDefMap(), ignore_unknown_fields=True)
        return int(reply["model_spec"]["version"]), found.signature_def

    def status(self, version: int | None, timeout: float) -> dict[int, str]:
        found = self._call(version, "", timeout, expected="model_version_status")["model_version_status"]
        return {int(each["version"]): each["state"] for each in found}

    def predict(self, inputs: Arrays, signature: SignatureDef, version: int | None, timeout: float) -> Arrays:
        body = _rest.dumps({"inputs": {name: values.tolist() for name, values in inputs.items()}})
        outputs = self._call(version, ":predict", timeout, body, expected="outputs")["outputs"]
        named = outputs if isinstance(outputs, dict) else {next(iter(signature.outputs)): outputs}
        if named.keys() != set(signature.outputs):
            raise invalid("The outputs differ from the signature's, so a new version is being served.")
        return {name: as_array(x, tf.as_dtype(signature.outputs[name].dtype)) for name, x in named.items()}
