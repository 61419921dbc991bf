"""The local server: the service over gRPC and REST."""

import contextlib
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from tensorflow_serving.apis import get_model_metadata_pb2, get_model_status_pb2, predict_pb2

from tf_labelguard._base import _checks
from tf_labelguard._base._errors import InputError
from tf_labelguard.serving._protocol import ServingError
from tf_labelguard.serving._rest_server import RestServer
from tf_labelguard.serving._service import Service

MAX_REQUEST_BYTES = 64 * 2**20


def address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _grpc_method(call: Callable[[Any], Any], request_type: Any) -> grpc.RpcMethodHandler:
    def handle(body: bytes, context: grpc.ServicerContext) -> bytes:
        try:
            return bytes(call(request_type.FromString(body)).SerializeToString())
        except DecodeError:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, "The request does not parse.")
        except ServingError as error:
            context.abort(error.code, str(error))
        raise AssertionError("abort raises")

    return grpc.unary_unary_rpc_method_handler(handle)


class Server:
    """Serves the two newest versions under `folder` until `close`, for trying an export. It has no TLS.

    Args:
        name: The model's name in requests. By default the folder's.
        port, rest_port: 0 picks a free one, which the attribute of that name then holds.
        host: Loopback by default.
        max_request_bytes: Larger requests are refused.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        name: str | None = None,
        port: int = 8500,
        rest_port: int = 8501,
        host: str = "127.0.0.1",
        max_request_bytes: int = MAX_REQUEST_BYTES,
    ) -> None:
        _checks.count("max_request_bytes", max_request_bytes)
        self._service = service = Service(Path(folder), name or Path(folder).resolve().name)
        self.name = service.name
        predictions = {
            "Predict": _grpc_method(service.predict, predict_pb2.PredictRequest),
            "GetModelMetadata": _grpc_method(
                service.metadata, get_model_metadata_pb2.GetModelMetadataRequest
            ),
        }
        models = {"GetModelStatus": _grpc_method(service.status, get_model_status_pb2.GetModelStatusRequest)}
        handlers = [
            grpc.method_handlers_generic_handler(f"tensorflow.serving.{title}Service", methods)
            for title, methods in (("Prediction", predictions), ("Model", models))
        ]
        options = [("grpc.max_receive_message_length", max_request_bytes), ("grpc.so_reuseport", 0)]
        self._workers = ThreadPoolExecutor(8)
        self._grpc = grpc.server(self._workers, handlers, options=options)
        try:
            with contextlib.ExitStack() as undo:
                self._rest = RestServer(service, host, rest_port, max_request_bytes, self._workers)
                undo.callback(self._rest.close)
                self.port, self.rest_port = self._grpc.add_insecure_port(address(host, port)), self._rest.port
                undo.pop_all()
        except (OSError, RuntimeError, OverflowError) as error:
            raise InputError(
                f"Cannot listen on {host}, ports {port} and {rest_port}. Choose free ones."
            ) from error
        self._closed = threading.Event()
        self._grpc.start()
        threading.Thread(target=self._poll, daemon=True).start()

    @property
    def version(self) -> int:
        """The newest version that is being served."""
        return self._service.version

    def _poll(self) -> None:
        while not self._closed.wait(1):
            with contextlib.suppress(OSError):  # The folder is gone for now.
                self._service.poll()

    def close(self) -> None:
        """Stops serving, as the end of a `with` block does."""
        self._closed.set()
        self._rest.close()
        self._grpc.stop(5).wait()
        self._workers.shutdown(wait=False)

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
