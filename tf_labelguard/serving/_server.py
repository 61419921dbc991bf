"""The local server: the service over gRPC and REST."""

import contextlib
import os
import re
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import grpc
from google.protobuf.json_format import MessageToDict
from google.protobuf.message import DecodeError
from tensorflow_serving.apis import get_model_metadata_pb2, get_model_status_pb2, predict_pb2

from tf_labelguard._errors import InputError
from tf_labelguard.serving import _rest
from tf_labelguard.serving._loaded import ServingError, invalid
from tf_labelguard.serving._service import Service

MAX_REQUEST_BYTES = 64 * 2**20
_ROUTE = re.compile(r"/v1/models/([^/:]+)(?:/versions/(\d{1,18}))?(:predict|/metadata)?")
_JSON = {"preserving_proto_field_name": True, "always_print_fields_with_no_presence": True}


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


class _Http(BaseHTTPRequestHandler):
    server: Any
    protocol_version, timeout, disable_nagle_algorithm = "HTTP/1.1", 30, True

    def do_GET(self) -> None:
        try:
            status, document = 200, self._answer(self.server.service)
        except ServingError as error:
            status, document = _rest.HTTP_STATUS.get(error.code, 500), {"error": str(error)}
        body = _rest.dumps(document)
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_GET

    def log_message(self, *_: Any) -> None:
        """Requests are not logged."""

    def _body(self) -> bytes:
        length = self.headers.get("Content-Length", "0")
        if not re.fullmatch(r"[0-9]{1,18}", length) or "Transfer-Encoding" in self.headers:
            self.close_connection = True
            raise invalid("Send the body with a Content-Length.")
        if (left := int(length)) <= self.server.limit:
            return self.rfile.read(left)
        while left > 0 and (part := self.rfile.read(min(left, 2**20))):  # So that the caller sees the error.
            left -= len(part)
        raise ServingError(
            grpc.StatusCode.RESOURCE_EXHAUSTED, f"The request is over {self.server.limit} bytes."
        )

    def _answer(self, service: Service) -> Any:
        body, route = self._body(), _ROUTE.fullmatch(self.path)
        if not route or (route[3] == ":predict") != (self.command == "POST"):
            raise invalid(f"Malformed request: {self.command} {self.path}")
        request = predict_pb2.PredictRequest(model_spec={"name": unquote(route[1])})
        if route[2]:
            request.model_spec.version.value = int(route[2])
        if not route[3]:
            return MessageToDict(service.status(request), **_JSON)
        if route[3] == "/metadata":
            document = MessageToDict(service.metadata(request), **_JSON)
            del document["metadata"]["signature_def"]["@type"]
            return document
        _, model = service.find(request.model_spec)
        document = _rest.loads(body)
        request.model_spec.signature_name = ascii(document.get("signature_name", ""))[1:-1]
        _rest.fill_request(document, model.signature(request.model_spec.signature_name), request)
        return _rest.reply(model.answer(request), by_row="instances" in document)


class Server:
    """Serves the newest version under `folder` until `close`, for trying an export. It has no TLS.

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
        self._grpc = grpc.server(ThreadPoolExecutor(8), handlers, options=options)
        try:
            http: Any = ThreadingHTTPServer((host, rest_port), _Http)
            self.port, self.rest_port = self._grpc.add_insecure_port(f"{host}:{port}"), http.server_port
        except (OSError, RuntimeError, OverflowError) as error:
            raise InputError(
                f"Cannot listen on {host}, ports {port} and {rest_port}. Choose free ones."
            ) from error
        self._http: Any = http
        self._http.service, self._http.limit = service, max_request_bytes
        self._closed = threading.Event()
        self._grpc.start()
        for work in (self._http.serve_forever, self._poll):
            threading.Thread(target=work, daemon=True).start()

    @property
    def version(self) -> int:
        return self._service.version

    def _poll(self) -> None:
        while not self._closed.wait(1):
            with contextlib.suppress(OSError):  # The folder is gone for now.
                self._service.poll()

    def close(self) -> None:
        self._closed.set()
        self._http.shutdown()
        self._http.server_close()
        self._grpc.stop(5).wait()

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
