"""TF Serving's REST routes, on aiohttp in a thread of its own."""

import asyncio
import logging
import re
import socket
import threading
from concurrent.futures import Executor
from typing import Any
from urllib.parse import unquote

from aiohttp import web
from google.protobuf.json_format import MessageToDict
from tensorflow_serving.apis import get_model_metadata_pb2, predict_pb2

from tf_labelguard.serving import _rest
from tf_labelguard.serving._protocol import HTTP_STATUS, SIGNATURE, Code, ServingError, invalid, too_large
from tf_labelguard.serving._request_check import check_json_size
from tf_labelguard.serving._service import Service

_ROUTE = re.compile(r"/v1/models/([^/:?]+)(?:/versions/([0-9]{1,18}))?(:predict|/metadata)?")
_JSON = {"preserving_proto_field_name": True, "always_print_fields_with_no_presence": True}
_BODY_SECONDS = 30
_BACKLOG = 1024

# aiohttp logs a malformed request with a traceback and its bytes, which may be someone's record.
_unlogged = logging.Logger("unlogged", logging.CRITICAL + 1)


def _answer(service: Service, method: str, path: str, body: bytes) -> bytes:
    route = _ROUTE.fullmatch(path)
    if not route or method != ("POST" if route[3] == ":predict" else "GET"):
        raise invalid(f"Malformed request: {method} {path}")
    spec: dict[str, Any] = {"name": unquote(route[1]).encode(errors="replace").decode()}
    if route[2]:
        spec["version"] = {"value": int(route[2])}
    if route[3] == "/metadata":
        asked = get_model_metadata_pb2.GetModelMetadataRequest(
            model_spec=spec, metadata_field=["signature_def"]
        )
        document = MessageToDict(service.metadata(asked), **_JSON)
        del document["metadata"]["signature_def"]["@type"]
        return _rest.dumps(document)
    request = predict_pb2.PredictRequest(model_spec=spec)
    if not route[3]:
        return _rest.dumps(MessageToDict(service.status(request), **_JSON))
    _, model = service.find(request.model_spec)
    check_json_size(body, model.signature(SIGNATURE))
    document = _rest.loads(body)
    request.model_spec.signature_name = _rest.signature_name(document)
    _rest.fill_request(document, model.signature(request.model_spec.signature_name), request)
    return _rest.dumps(_rest.reply(model.answer(request), by_row="instances" in document))


class RestServer:
    """Connections wait in the event loop, and only whole requests take one of the `workers`."""

    def __init__(self, service: Service, host: str, port: int, most_bytes: int, workers: Executor) -> None:
        self._service, self._most_bytes, self._workers = service, most_bytes, workers
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
        self.port: int = listener.getsockname()[1]
        self._closed = threading.Event()
        self._thread = threading.Thread(target=asyncio.run, args=[self._serve(listener)], daemon=True)
        self._thread.start()

    async def _serve(self, listener: socket.socket) -> None:
        application = web.Application(client_max_size=self._most_bytes + 1)
        application.router.add_route("*", "/{path:.*}", self._handle)
        runner = web.AppRunner(application, access_log=None, logger=_unlogged, shutdown_timeout=5)
        await runner.setup()
        await web.SockSite(runner, listener, backlog=_BACKLOG).start()
        while not self._closed.is_set():
            await asyncio.sleep(0.1)
        await runner.cleanup()

    async def _handle(self, request: web.Request) -> web.Response:
        try:
            arguments = (self._service, request.method, request.raw_path, await self._body(request))
            status, body = 200, await asyncio.wrap_future(self._workers.submit(_answer, *arguments))
        except ServingError as error:
            status, body = HTTP_STATUS.get(error.code, 500), _rest.dumps({"error": str(error)})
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
            raise ServingError(
                Code.DEADLINE_EXCEEDED, f"The body took over {_BODY_SECONDS} seconds."
            ) from None
        except (ConnectionError, web.RequestPayloadError):
            raise invalid("The body is cut short or wrongly encoded.") from None

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
