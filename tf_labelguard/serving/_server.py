"""The local server: a folder's newest versions, over TF Serving's gRPC and REST interfaces."""

import asyncio
import contextlib
import logging
import os
import re
import socket
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import unquote

import grpc
from aiohttp import web
from google.protobuf.json_format import MessageToDict
from google.protobuf.message import DecodeError, Message
from tensorflow_serving.apis.get_model_metadata_pb2 import (
    GetModelMetadataRequest,
    GetModelMetadataResponse,
    SignatureDefMap,
)
from tensorflow_serving.apis.get_model_status_pb2 import GetModelStatusRequest, GetModelStatusResponse
from tensorflow_serving.apis.model_pb2 import ModelSpec
from tensorflow_serving.apis.predict_pb2 import PredictRequest, PredictResponse

from tf_labelguard._base import _checks
from tf_labelguard._base._errors import InputError
from tf_labelguard._base._publish import versions
from tf_labelguard.serving import _rest
from tf_labelguard.serving._loaded import Loaded
from tf_labelguard.serving._protocol import Code, ServingError, invalid, too_large

_log = logging.getLogger("tf_labelguard.serving")
_NOT_LOADED = "Version %d does not load (%s). It is tried again if it changes."
SERVED_VERSIONS = 2  # As in serving/models.config, so that yesterday's answers while today's rolls out.
_ROUTE = re.compile(r"/v1/models/([^/:?]+)(?:/versions/([0-9]{1,18}))?(:predict|/metadata)?")
_JSON = {"preserving_proto_field_name": True, "always_print_fields_with_no_presence": True}
_BODY_SECONDS, _BACKLOG = 30, 1024
# aiohttp logs a malformed request with a traceback and its bytes, which may be someone's record.
_unlogged = logging.Logger("unlogged", logging.CRITICAL + 1)


class Service:
    """TF Serving's three calls, on the newest versions in a folder."""

    def __init__(self, folder: Path, name: str) -> None:
        self._folder, self.name = folder, name
        self.served: dict[int, Loaded] = {}  # Newest first. It is replaced, and never changed.
        self._failed: dict[int, object] = {}  # The state of each version's files when it did not load.
        if not folder.is_dir() or (folder / "saved_model.pb").exists():
            raise InputError(f"{folder} is not a folder of numbered versions. Name the one that holds 1/.")
        self.poll()
        if not self.served:
            raise InputError(f"{folder} holds no version that loads. Export a model there first.")

    def poll(self) -> None:
        """Switches to the highest versions that load. Requests under way finish on the old ones."""
        served: dict[int, Loaded] = {}
        for version, path in reversed(versions(self._folder).items()):
            if len(served) == SERVED_VERSIONS:
                break
            if model := self.served.get(version) or self._load(version, path):
                served[version] = model
        self.served = served or self.served

    def _load(self, version: int, path: Path) -> Loaded | None:
        stats = {file: file.stat() for file in path.rglob("*") if file.exists()}
        # It changes whenever a file is added, written or given other permissions.
        state = {(file, stat.st_size, stat.st_ctime_ns) for file, stat in stats.items()}
        if self._failed.get(version) == state:
            return None
        try:
            model = Loaded(path)
        except Exception as error:
            if version not in self._failed:
                _log.warning(_NOT_LOADED, version, type(error).__name__)
            self._failed[version] = state
            return None
        _log.info("Serving version %d.", version)
        return model

    def find(self, spec: ModelSpec) -> tuple[int, Loaded]:
        served, pinned = self.served, spec.WhichOneof("version_choice")
        if not spec.name:
            raise invalid("Missing ModelSpec name.")
        if pinned == "version_label":
            raise invalid("Unrecognized servable version label. Name a version by its number.")
        version = spec.version.value if pinned else max(served)
        if spec.name != self.name or version not in served:
            wanted = f"Specific({spec.name[:200]}, {version})" if pinned else f"Latest({spec.name[:200]})"
            raise ServingError(Code.NOT_FOUND, f"Servable not found for request: {wanted}")
        return version, served[version]

    def predict(self, request: PredictRequest) -> PredictResponse:
        version, model = self.find(request.model_spec)
        response = model.answer(request)
        response.model_spec.name, response.model_spec.version.value = self.name, version
        return response

    def metadata(self, request: GetModelMetadataRequest) -> GetModelMetadataResponse:
        if set(request.metadata_field) != {"signature_def"}:
            raise invalid('metadata_field must be "signature_def".')
        version, model = self.find(request.model_spec)
        response = GetModelMetadataResponse()
        response.model_spec.name, response.model_spec.version.value = self.name, version
        response.metadata["signature_def"].Pack(SignatureDefMap(signature_def=model.signatures))
        return response

    def status(self, request: GetModelStatusRequest) -> GetModelStatusResponse:
        asked, _ = self.find(request.model_spec)
        response = GetModelStatusResponse()
        for version in [asked] if request.model_spec.HasField("version") else self.served:
            response.model_version_status.add(version=version, state="AVAILABLE", status={})
        return response


def address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _grpc_handler(
    service: str, method: str, call: Callable[[Message], Message], request_type: type[Message]
) -> grpc.GenericRpcHandler:
    def handle(body: bytes, context: grpc.ServicerContext) -> bytes:
        try:
            return call(request_type.FromString(body)).SerializeToString()
        except DecodeError:
            return context.abort(Code.INVALID_ARGUMENT, "The request does not parse.")
        except ServingError as error:
            return context.abort(error.code, str(error))

    methods = {method: grpc.unary_unary_rpc_method_handler(handle)}
    return grpc.method_handlers_generic_handler(f"tensorflow.serving.{service}", methods)


def _rest_answer(service: Service, method: str, path: str, body: bytes) -> bytes:
    route = _ROUTE.fullmatch(path)
    if not route or method != ("POST" if route[3] == ":predict" else "GET"):
        raise invalid(f"Malformed request: {method} {path}")
    name, version, call = route.groups()
    spec = ModelSpec(name=unquote(name).encode(errors="replace"), version=version and {"value": int(version)})
    if call == ":predict":
        return _rest.predict(service.find(spec)[1], body)
    if call is None:
        return _rest.dumps(MessageToDict(service.status(GetModelStatusRequest(model_spec=spec)), **_JSON))
    request = GetModelMetadataRequest(model_spec=spec, metadata_field=["signature_def"])
    document = MessageToDict(service.metadata(request), **_JSON)
    del document["metadata"]["signature_def"]["@type"]
    return _rest.dumps(document)


class Server(contextlib.AbstractContextManager["Server"]):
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
        max_request_bytes: int = 64 * 2**20,
    ) -> None:
        self._most_bytes = _checks.count("max_request_bytes", max_request_bytes)
        self.name = name or Path(folder).resolve().name
        self._service = service = Service(Path(folder), self.name)
        handlers = [
            _grpc_handler("PredictionService", "Predict", service.predict, PredictRequest),
            _grpc_handler("PredictionService", "GetModelMetadata", service.metadata, GetModelMetadataRequest),
            _grpc_handler("ModelService", "GetModelStatus", service.status, GetModelStatusRequest),
        ]
        options = [("grpc.max_receive_message_length", max_request_bytes), ("grpc.so_reuseport", 0)]
        self._workers, self._closed = ThreadPoolExecutor(8), threading.Event()
        self._grpc = grpc.server(self._workers, handlers, options=options)
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            with socket.create_server((host, rest_port), family=family, backlog=_BACKLOG) as listener:
                self.port: int = self._grpc.add_insecure_port(address(host, port))
                self.rest_port: int = listener.getsockname()[1]
                serve_rest = self._serve_rest(listener.dup())  # Now that both ports are ours.
        except (OSError, RuntimeError, OverflowError) as error:
            message = f"Cannot listen on {host}, ports {port} and {rest_port}. Choose free ones."
            raise InputError(message) from error
        self._rest = threading.Thread(target=asyncio.run, args=[serve_rest], daemon=True)
        self._rest.start()
        self._grpc.start()
        threading.Thread(target=self._poll, daemon=True).start()

    @property
    def version(self) -> int:
        """The newest version that is being served."""
        return max(self._service.served)

    def _poll(self) -> None:
        while not self._closed.wait(1):
            with contextlib.suppress(OSError):  # The folder is gone for now.
                self._service.poll()

    async def _serve_rest(self, listener: socket.socket) -> None:
        application = web.Application(client_max_size=self._most_bytes + 1)
        application.router.add_route("*", "/{path:.*}", self._handle_rest)
        runner = web.AppRunner(application, access_log=None, logger=_unlogged, shutdown_timeout=5)
        await runner.setup()
        await web.SockSite(runner, listener, backlog=_BACKLOG).start()
        while not self._closed.is_set():
            await asyncio.sleep(0.1)
        await runner.cleanup()

    async def _handle_rest(self, request: web.Request) -> web.Response:
        """Connections wait in the event loop, and only whole requests take one of the workers."""
        try:
            arguments = (self._service, request.method, request.raw_path, await self._body(request))
            status, body = 200, await asyncio.wrap_future(self._workers.submit(_rest_answer, *arguments))
        except ServingError as error:
            status, body = _rest.HTTP_STATUS.get(error.code, 500), _rest.dumps({"error": str(error)})
        return web.Response(status=status, body=body, content_type="application/json")

    async def _body(self, request: web.Request) -> bytes:
        oversized = too_large(f"The request is over {self._most_bytes} bytes.")
        if (request.content_length or 0) > self._most_bytes:
            raise oversized
        try:
            return await asyncio.wait_for(request.read(), _BODY_SECONDS)
        except web.HTTPRequestEntityTooLarge:
            raise oversized from None
        except asyncio.TimeoutError:
            raise ServingError(Code.DEADLINE_EXCEEDED, f"The body took over {_BODY_SECONDS} s.") from None
        except (ConnectionError, web.RequestPayloadError):
            raise invalid("The body is cut short or wrongly encoded.") from None

    def close(self) -> None:
        """Stops serving, as the end of a `with` block does."""
        self._closed.set()
        self._rest.join()
        self._grpc.stop(5).wait()
        self._workers.shutdown(wait=False)

    def __exit__(self, *_: object) -> None:
        self.close()
