"""The client's two protocols. Each makes one attempt, and raises ServingError."""

import contextlib
import json
import ssl
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

import grpc
import numpy as np
import tensorflow as tf
import urllib3
from google.protobuf.json_format import ParseDict
from tensorflow.core.protobuf.meta_graph_pb2 import SignatureDef
from tensorflow_serving.apis import (
    get_model_metadata_pb2,
    get_model_status_pb2,
    model_service_pb2_grpc,
    predict_pb2,
    prediction_service_pb2_grpc,
)

from tf_labelguard._base._tls import Tls, open_channel
from tf_labelguard.serving import _rest
from tf_labelguard.serving._protocol import (
    CODE_OF_STATUS,
    Code,
    Metadata,
    ServingError,
    as_array,
    fill_proto,
    invalid,
)

_KEPT_CONNECTIONS = 64


class GrpcChannel:
    def __init__(self, address: str, model: str, tls: Tls | None) -> None:
        options = [("grpc.max_receive_message_length", -1), ("grpc.initial_reconnect_backoff_ms", 100)]
        self._model = model
        self._channel = open_channel(address, tls, options)
        self._predictions = prediction_service_pb2_grpc.PredictionServiceStub(self._channel)
        self._models = model_service_pb2_grpc.ModelServiceStub(self._channel)

    def _call(self, method: Any, request: Any, version: int | None, timeout: float) -> Any:
        request.model_spec.name = self._model
        if version is not None:
            request.model_spec.version.value = version
        try:
            return method(request, timeout=timeout)
        except grpc.RpcError as error:
            raise ServingError(error.code(), error.details() or error.code().name) from None

    def metadata(self, version: int | None, timeout: float) -> Metadata:
        request = get_model_metadata_pb2.GetModelMetadataRequest(metadata_field=["signature_def"])
        response = self._call(self._predictions.GetModelMetadata, request, version, timeout)
        signatures = get_model_metadata_pb2.SignatureDefMap()
        response.metadata["signature_def"].Unpack(signatures)
        return Metadata.of(response.model_spec.version.value, signatures.signature_def)

    def status(self, version: int | None, timeout: float) -> dict[int, str]:
        request = get_model_status_pb2.GetModelStatusRequest()
        found = self._call(self._models.GetModelStatus, request, version, timeout).model_version_status
        return {each.version: each.State.Name(each.state) for each in found}

    def predict(
        self, inputs: Mapping[str, np.ndarray], signature: SignatureDef, version: int | None, timeout: float
    ) -> dict[str, np.ndarray]:
        request = predict_pb2.PredictRequest()
        for name, values in inputs.items():
            fill_proto(request.inputs[name], values)
        response = self._call(self._predictions.Predict, request, version, timeout)
        return {name: tf.make_ndarray(x) for name, x in response.outputs.items()}

    def close(self) -> None:
        self._channel.close()


class RestChannel:
    def __init__(self, address: str, model: str, tls: Tls | None) -> None:
        self._address, self._model = address, quote(model, safe="")
        self._pool = urllib3.connection_from_url(
            f"{'https' if tls else 'http'}://{address}",
            maxsize=_KEPT_CONNECTIONS,
            retries=False,
            headers={"Content-Type": "application/json"},
            **({"ssl_context": tls.ssl_context()} if tls else {}),
        )

    def _call(
        self, version: int | None, ending: str, timeout: float, body: bytes | None = None, *, expected: str
    ) -> Any:
        """The reply, which has the key `expected`."""
        path = f"/v1/models/{self._model}{'' if version is None else f'/versions/{version}'}{ending}"
        try:
            response = self._pool.request("POST" if body else "GET", path, body=body, timeout=timeout)
        except urllib3.exceptions.ReadTimeoutError:
            raise ServingError(Code.DEADLINE_EXCEEDED, "Deadline Exceeded") from None
        except urllib3.exceptions.HTTPError as error:
            untrusted = any(isinstance(cause, ssl.SSLCertVerificationError) for cause in error.args)
            code = Code.UNAUTHENTICATED if untrusted else Code.UNAVAILABLE
            raise ServingError(code, f"Cannot reach {self._address}: {error}") from None
        if response.status == 200:
            with contextlib.suppress(ServingError):
                if expected in (document := _rest.loads(response.data)):
                    return document
            raise ServingError(
                Code.INTERNAL, f"{self._address} does not answer as TF Serving. Check the port."
            )
        try:
            message = str(json.loads(response.data)["error"])
        except (ValueError, KeyError, TypeError):
            message = f"HTTP {response.status} {response.reason}"
        raise ServingError(CODE_OF_STATUS.get(response.status, Code.UNKNOWN), message)

    def metadata(self, version: int | None, timeout: float) -> Metadata:
        document = self._call(version, "/metadata", timeout, expected="metadata")
        signatures = get_model_metadata_pb2.SignatureDefMap()
        ParseDict(document["metadata"]["signature_def"], signatures, ignore_unknown_fields=True)
        return Metadata.of(int(document["model_spec"]["version"]), signatures.signature_def)

    def status(self, version: int | None, timeout: float) -> dict[int, str]:
        found = self._call(version, "", timeout, expected="model_version_status")["model_version_status"]
        return {int(each["version"]): each["state"] for each in found}

    def predict(
        self, inputs: Mapping[str, np.ndarray], signature: SignatureDef, version: int | None, timeout: float
    ) -> dict[str, np.ndarray]:
        body = _rest.dumps({"inputs": {name: values.tolist() for name, values in inputs.items()}})
        outputs = self._call(version, ":predict", timeout, body, expected="outputs")["outputs"]
        named = outputs if isinstance(outputs, dict) else {next(iter(signature.outputs)): outputs}
        if named.keys() != set(signature.outputs):
            raise invalid("The outputs differ from the signature's, so a new version is being served.")
        return {name: as_array(x, tf.as_dtype(signature.outputs[name].dtype)) for name, x in named.items()}

    def close(self) -> None:
        self._pool.close()
