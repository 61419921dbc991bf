"""The active party's end of the connection.

gRPC's threads only queue the requests. The thread that calls `answer_next` answers them, so a step runs in
the caller's `tf.distribute` scope, and Ctrl-C reaches it.
"""

import contextlib
import queue
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, InvalidStateError, ThreadPoolExecutor
from typing import NamedTuple

import grpc
from google.protobuf.message import DecodeError

from tf_labelguard._base._errors import InputError
from tf_labelguard._base._tls import Tls
from tf_labelguard.parties.wire import _protocol
from tf_labelguard.parties.wire._protocol import Message, Refusal

_CALLS_PER_PARTNER = 8
_GRACE_SECONDS = 5  # For the last replies to leave.

# From the names in a certificate and a request to the partner who sent it. It may raise `Stranger`.
Identify = Callable[[list[str], Message], str]
# From a method, a partner and a request to the reply, or to None while other partners are still to call.
Answer = Callable[[str, str, Message], bytes | None]


class _Call(NamedTuple):
    method: str
    partner: str
    request: Message
    reply: "Future[bytes]"

    def refuse(self, refusal: Refusal) -> None:
        with contextlib.suppress(InvalidStateError):  # Its caller has given up.
            self.reply.set_exception(refusal)


class Listener:
    """Listens from the moment that it is made, until `close`."""

    def __init__(
        self,
        address: str,
        tls: Tls | None,
        identify: Identify,
        answer: Answer,
        partners: int,
        most_bytes: int,
    ) -> None:
        self._identify, self._answer = identify, answer
        self._calls: queue.SimpleQueue[_Call] = queue.SimpleQueue()
        self._held: dict[str, _Call] = {}  # By partner: calls that wait for the other partners.
        methods = {method: self._handler(method) for method in _protocol.METHODS}
        self._server = grpc.server(
            ThreadPoolExecutor(_CALLS_PER_PARTNER * partners),
            [grpc.method_handlers_generic_handler(_protocol.SERVICE, methods)],
            options=[
                ("grpc.max_receive_message_length", most_bytes + _protocol.OVERHEAD_BYTES),
                ("grpc.so_reuseport", 0),
            ],
            maximum_concurrent_rpcs=_CALLS_PER_PARTNER * partners,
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

    def answer_next(self, seconds: float) -> bool:
        """Waits that long for a request, and returns whether one was answered. A refusal is raised too.

        After any other error the head may be a step ahead of the record, so the caller must only `close`.
        """
        try:
            call = self._calls.get(timeout=seconds)
        except queue.Empty:
            return False
        if call.reply.cancelled():
            return False
        if earlier := self._held.get(call.partner):
            earlier.reply.cancel()
        self._held[call.partner] = call
        try:
            if not self._try(call):
                return False
        except Refusal:
            self.answer_held()
            raise
        self.answer_held()
        return True

    def answer_held(self) -> None:
        """Tries again each call that waits for other partners."""
        for call in self._held.values():
            if not call.reply.done():
                with contextlib.suppress(Refusal):
                    self._try(call)

    def close(self, refusal: Refusal | None = None) -> None:
        """Calls that still wait get `refusal`. By default they are told to try again."""
        stopped = self._server.stop(_GRACE_SECONDS)
        queued = [self._calls.get() for _ in range(self._calls.qsize())]
        for call in (*self._held.values(), *queued):
            call.refuse(refusal or _protocol.Stopping("The active party has stopped."))
        stopped.wait()

    def _try(self, call: _Call) -> bool:
        """Returns whether there was a reply. A refusal is sent, and then raised."""
        try:
            reply = self._answer(call.method, call.partner, call.request)
        except Refusal as refusal:
            call.refuse(refusal)
            raise
        if reply is not None:
            with contextlib.suppress(InvalidStateError):
                call.reply.set_result(reply)
        return reply is not None

    def _handler(self, method: str) -> grpc.RpcMethodHandler:
        def handle(body: bytes, context: grpc.ServicerContext) -> bytes:
            try:
                request = _protocol.METHODS[method][0].FromString(body)
                call = _Call(method, self._identify(_names(context), request), request, Future())
                if not context.add_callback(call.reply.cancel):  # Or an expired call would hold its thread.
                    raise CancelledError
                self._calls.put(call)
                return call.reply.result()
            except DecodeError:
                code, message = grpc.StatusCode.INVALID_ARGUMENT, "The request does not parse."
            except CancelledError:
                code, message = grpc.StatusCode.CANCELLED, "A later call took this one's place."
            except Refusal as refusal:
                code, message = refusal.code, str(refusal)
            return bytes(context.abort(code, message))

        return grpc.unary_unary_rpc_method_handler(handle)


def _names(context: grpc.ServicerContext) -> list[str]:
    """The common name and alternative names in the caller's certificate. There are none without TLS."""
    facts = context.auth_context()
    names = [*facts.get("x509_common_name", ()), *facts.get("x509_subject_alternative_name", ())]
    return sorted({name.decode(errors="backslashreplace") for name in names})
