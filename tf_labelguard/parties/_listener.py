"""The active party's end of the connection."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from tf_labelguard._errors import InputError
from tf_labelguard._tls import Tls
from tf_labelguard.parties import _protocol
from tf_labelguard.parties._answerer import Answerer

_LINGER_SECONDS = 10  # After a restart of a finished run, for a partner who missed the last receipt.


class Listener:
    def __init__(self, answerer: Answerer, address: str, tls: Tls | None, most_bytes: int) -> None:
        self._answerer, self._lock = answerer, threading.Lock()
        self._heard_at = time.monotonic()
        self._failure: Exception | None = None
        methods = {
            "Hello": self._method(answerer.hello, _protocol.HelloRequest),
            "Train": self._method(answerer.train, _protocol.Step),
            "Evaluate": self._method(answerer.evaluate, _protocol.Step),
        }
        options = [("grpc.max_receive_message_length", most_bytes + _protocol.OVERHEAD_BYTES)]
        handlers = [grpc.method_handlers_generic_handler(_protocol.SERVICE, methods)]
        self._server = grpc.server(
            ThreadPoolExecutor(2),
            handlers,
            options=[*options, ("grpc.so_reuseport", 0)],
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

    def _method(self, answer: Callable[[Any], Any], request_type: Any) -> grpc.RpcMethodHandler:
        def handle(body: bytes, context: grpc.ServicerContext) -> bytes:
            with self._lock:
                code, message = grpc.StatusCode.UNAVAILABLE, "The active party has failed."
                try:
                    # After a failure the head may be a step ahead of the record, so nothing more is answered.
                    if self._failure is None:
                        reply = answer(request_type.FromString(body))
                        self._heard_at = time.monotonic()
                        return bytes(reply.SerializeToString())
                except DecodeError:
                    code, message = grpc.StatusCode.INVALID_ARGUMENT, "The request does not parse."
                except _protocol.Refusal as refusal:
                    code, message = refusal.code, str(refusal)
                except Exception as error:
                    self._failure = error
            return bytes(context.abort(code, message))

        return grpc.unary_unary_rpc_method_handler(handle)

    def wait(self, timeout: float, on_step: Callable[[int], None]) -> None:
        """Until the run ends, or no request has been accepted for `timeout` seconds."""
        answerer, was_finished = self._answerer, self._answerer.finished
        while not answerer.finished or (was_finished and self._idle() < min(timeout, _LINGER_SECONDS)):
            if self._failure:
                raise self._failure
            if answerer.mismatch:
                raise InputError(answerer.mismatch)
            if self._idle() > timeout and not self._lock.locked():
                raise InputError(
                    f"The passive party sent nothing usable for {timeout:g} s. Check its address and both "
                    "certificates, then run the same command to resume."
                )
            on_step(answerer.step)
            time.sleep(0.05)

    def _idle(self) -> float:
        return time.monotonic() - self._heard_at

    def close(self) -> None:
        self._server.stop(10).wait()
