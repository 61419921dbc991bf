"""The active party's end of the connection.

gRPC's threads only queue the requests. The thread that calls `answer_next` answers them, so a step runs in
the caller's `tf.distribute` scope, and Ctrl-C reaches it.
"""

import queue
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import grpc
from google.protobuf.message import DecodeError

from tf_labelguard._base._errors import InputError
from tf_labelguard._base._tls import Tls
from tf_labelguard.parties import _protocol
from tf_labelguard.parties._peer import Peer, names_of

_REQUESTS = {
    "Hello": _protocol.HelloRequest,
    "Match": _protocol.MatchRequest,
    "Group": _protocol.MatchRequest,
    "Train": _protocol.Step,
    "Evaluate": _protocol.Step,
}
Answers = Mapping[str, Callable[[Any], bytes]]


class _Stranger(_protocol.Refusal):
    code = grpc.StatusCode.PERMISSION_DENIED

    def __init__(self) -> None:
        super().__init__("This certificate is not the one that the active party names as its `peer`.")


class _ServerStopped(_protocol.Refusal):
    code = grpc.StatusCode.UNAVAILABLE


class _Call(NamedTuple):
    method: str
    request: Any
    names: list[str]
    reply: "Future[bytes]"


class Listener:
    """`peer` is None without TLS.

    Attributes:
        strangers: The names in the last certificate that was turned away.
    """

    def __init__(self, address: str, tls: Tls | None, peer: Peer | None, most_bytes: int) -> None:
        self._peer, self.strangers = peer, list[str]()
        self._calls: queue.SimpleQueue[_Call] = queue.SimpleQueue()
        self._is_open, self._closing = True, threading.Lock()
        self._unanswered: set[Future[bytes]] = set()
        methods = {method: self._handler(method) for method in _REQUESTS}
        self._server = grpc.server(
            ThreadPoolExecutor(4),
            [grpc.method_handlers_generic_handler(_protocol.SERVICE, methods)],
            options=[
                ("grpc.max_receive_message_length", most_bytes + _protocol.OVERHEAD_BYTES),
                ("grpc.so_reuseport", 0),
            ],
            maximum_concurrent_rpcs=8,
        )
        try:
            self.port = (
                self._server.add_secure_port(address, tls.server_credentials())
                if tls
                else self._server.add_insecure_port(address)
            )
        except RuntimeError:
            raise InputError(f"Cannot listen on {address}. Give a free HOST:PORT of this machine.") from None
        self._server.start()

    def answer_next(self, answers: Answers, seconds: float) -> _protocol.Refusal | bool:
        """Waits that long for a request. Returns the refusal, or whether a request was answered.

        After any other error the head may be a step ahead of the record, so the caller must only `close`.
        """
        try:
            call = self._calls.get(timeout=seconds)
        except queue.Empty:
            return False
        try:
            self._admit(call.names)  # Again, since the peer may have become known while this call waited.
            reply = answers[call.method](call.request)
        except _protocol.Refusal as refusal:
            call.reply.set_exception(refusal)
            return refusal
        if self._peer:
            self._peer.accept(call.names)
        call.reply.set_result(reply)
        return True

    def close(self) -> None:
        with self._closing:
            self._is_open = False
            for reply in self._unanswered:
                if not reply.done():
                    reply.set_exception(_ServerStopped("The active party has stopped."))
        self._server.stop(10).wait()

    def _admit(self, names: list[str]) -> None:
        if self._peer and not self._peer.admits(names):
            self.strangers = names
            raise _Stranger

    def _handler(self, method: str) -> grpc.RpcMethodHandler:
        def handle(body: bytes, context: grpc.ServicerContext) -> bytes:
            try:
                self._admit(names := names_of(context))
                return self._await(_Call(method, _REQUESTS[method].FromString(body), names, Future()))
            except DecodeError:
                code, message = grpc.StatusCode.INVALID_ARGUMENT, "The request does not parse."
            except _protocol.Refusal as refusal:
                code, message = refusal.code, str(refusal)
            return bytes(context.abort(code, message))

        return grpc.unary_unary_rpc_method_handler(handle)

    def _await(self, call: _Call) -> bytes:
        with self._closing:
            if not self._is_open:
                raise _ServerStopped("The active party has stopped.")
            self._unanswered.add(call.reply)
        self._calls.put(call)
        try:
            return call.reply.result()
        finally:
            with self._closing:
                self._unanswered.remove(call.reply)
