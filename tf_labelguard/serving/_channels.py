"""The client's two protocols. Each makes one attempt, and raises ServingError."""

import http.client
import json
import ssl
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

import grpc
import numpy as np
import tensorflow as tf
from google.protobuf.json_format import ParseDict
from tensorflow_serving.apis import (
    get_model_metadata_pb2,
    get_model_status_pb2,
    model_service_pb2_grpc,
    predict_pb2,
    prediction_service_pb2_grpc,
)

from tf_labelguard._tls import Tls, open_channel
from tf_labelguard.serving import _rest
from tf_labelguard.serving._loaded import SIGNATURE, ServingError, invalid, to_proto

_Code = grpc.StatusCode
_CODES = {status: code for code, status in reversed(_rest.HTTP_STATUS.items())} | {502: _Code.UNAVAILABLE}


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

    def signature(self, version: int | None, timeout: float) -> tuple[int, Any]:
        request = get_model_metadata_pb2.GetModelMetadataRequest(metadata_field=["signature_def"])
        response = self._call(self._predictions.GetModelMetadata, request, version, timeout)
        signatures = get_model_metadata_pb2.SignatureDefMap()
        response.metadata["signature_def"].Unpack(signatures)
        return response.model_spec.version.value, signatures.signature_def[SIGNATURE]

    def status(self, version: int | None, timeout: float) -> dict[int, str]:
        request = get_model_status_pb2.GetModelStatusRequest()
        found = self._call(self._models.GetModelStatus, request, version, timeout).model_version_status
        return {each.version: each.State.Name(each.state) for each in found}

    def predict(
        self, inputs: Mapping[str, np.ndarray], signature: Any, version: int | None, timeout: float
    ) -> dict[str, np.ndarray]:
        request = predict_pb2.PredictRequest()
        for name, values in inputs.items():
            try:
                to_proto(values, signature.inputs[name].dtype, request.inputs[name])
            except (TypeError, ValueError):
                raise invalid(
                    f"Input {name} must be {tf.as_dtype(signature.inputs[name].dtype).name}."
                ) from None
        response = self._call(self._predictions.Predict, request, version, timeout)
        return {name: tf.make_ndarray(x) for name, x in response.outputs.items()}

    def close(self) -> None:
        self._channel.close()


class RestChannel:
    def __init__(self, address: str, model: str, tls: Tls | None) -> None:
        self._address, self._model = address, quote(model, safe="")
        self._context = tls.ssl_context() if tls else None

    def _call(self, version: int | None, ending: str, timeout: float, body: bytes | None = None) -> Any:
        path = f"/v1/models/{self._model}{'' if version is None else f'/versions/{version}'}{ending}"
        connection = (
            http.client.HTTPSConnection(self._address, timeout=timeout, context=self._context)
            if self._context
            else http.client.HTTPConnection(self._address, timeout=timeout)
        )
        try:
            connection.request("GET" if body is None else "POST", path, body)
            response = connection.getresponse()
            text = response.read()
        except TimeoutError:
            raise ServingError(_Code.DEADLINE_EXCEEDED, "Deadline Exceeded") from None
        except (OSError, http.client.HTTPException) as error:
            code = (
                _Code.UNAUTHENTICATED
                if isinstance(error, ssl.SSLCertVerificationError)
                else _Code.UNAVAILABLE
            )
            raise ServingError(code, f"Cannot reach {self._address}: {error}") from None
        finally:
            connection.close()
        if response.status == 200:
            return _rest.loads(text)
        try:
            message = json.loads(text)["error"]
        except (ValueError, KeyError, TypeError):
            message = f"HTTP {response.status} {response.reason}"
        raise ServingError(_CODES.get(response.status, _Code.UNKNOWN), message)

    def signature(self, version: int | None, timeout: float) -> tuple[int, Any]:
        document, signatures = (
            self._call(version, "/metadata", timeout),
            get_model_metadata_pb2.SignatureDefMap(),
        )
        ParseDict(document["metadata"]["signature_def"], signatures, ignore_unknown_fields=True)
        return int(document["model_spec"]["version"]), signatures.signature_def[SIGNATURE]

    def status(self, version: int | None, timeout: float) -> dict[int, str]:
        found = self._call(version, "", timeout)["model_version_status"]
        return {int(each["version"]): each["state"] for each in found}

    def predict(
        self, inputs: Mapping[str, np.ndarray], signature: Any, version: int | None, timeout: float
    ) -> dict[str, np.ndarray]:
        def listed(name: str, values: np.ndarray) -> Any:
            if values.dtype == object:  # TF Serving takes no null.
                blank = "" if signature.inputs[name].dtype == tf.string else float("nan")
                values = np.where(np.equal(values, np.array(None)), blank, values)
            return values.tolist()

        body = _rest.dumps({"inputs": {name: listed(name, values) for name, values in inputs.items()}})
        outputs = self._call(version, ":predict", timeout, body)["outputs"]
        named = outputs if len(signature.outputs) > 1 else {next(iter(signature.outputs)): outputs}
        kinds = {name: tf.as_dtype(spec.dtype).as_numpy_dtype for name, spec in signature.outputs.items()}
        return {name: np.array(values, kinds[name]) for name, values in named.items()}

    def close(self) -> None:
        """Each call has its own connection."""
