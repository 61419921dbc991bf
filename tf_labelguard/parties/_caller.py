"""The passive party's end of the connection."""

import socket
import ssl
import time
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from tf_labelguard._base._errors import InputError
from tf_labelguard._base._tls import Tls, open_channel
from tf_labelguard.parties import _protocol

_ATTEMPT_SECONDS = 60  # Then the same bytes go out again, in case the line has gone silent.
_RETRIED = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED, grpc.StatusCode.CANCELLED)
_REJECTIONS = 3


class Refused(InputError):
    def __init__(self, code: grpc.StatusCode, reason: str) -> None:
        super().__init__(f"The active party refused: {ascii(reason)[1:-1][:800]}")
        self.code, self.reason = code, reason


class Caller:
    """The active party's certificate must name `peer`, or else the host in `address`."""

    def __init__(self, address: str, tls: Tls | None, timeout: float, peer: str | None = None) -> None:
        self._address, self._tls, self._timeout, self._peer = address, tls, timeout, peer
        self._channel, self._is_closed = self._connect(), False

    def _connect(self) -> grpc.Channel:
        options: list[tuple[str, int | str]] = [
            ("grpc.max_receive_message_length", _protocol.MOST_BYTES + _protocol.OVERHEAD_BYTES),
            ("grpc.use_local_subchannel_pool", 1),
        ]
        if self._peer:
            options.append(("grpc.ssl_target_name_override", self._peer))
        return open_channel(self._address, self._tls, options)

    def call(self, method: str, request: Any, reply_type: Any) -> Any:
        """Repeats the same bytes until there is a reply, a refusal or the deadline."""
        body, deadline, rejections = request.SerializeToString(), time.monotonic() + self._timeout, 0
        while (left := deadline - time.monotonic()) > 0 and not self._is_closed:
            try:
                send = self._channel.unary_unary(f"/{_protocol.SERVICE}/{method}")
                return reply_type.FromString(send(body, timeout=min(left, _ATTEMPT_SECONDS)))
            except DecodeError:
                raise InputError("The active party's reply does not parse. Use one release.") from None
            except grpc.RpcError as error:
                if error.code() not in _RETRIED:
                    raise Refused(error.code(), error.details() or error.code().name) from None
            rejections = rejections + 1 if method == "Hello" and self._rejects_us() else 0
            if rejections == _REJECTIONS:
                raise InputError(
                    f"{self._address} rejects the connection. Each certificate must be signed by the other "
                    "side's `ca`, and the active one's must have the alternative name "
                    f"{self._peer or 'of that host'}. Or use `plaintext` on both."
                )
            time.sleep(0.2)
            self._channel.close()
            self._channel = self._connect()
        raise InputError(
            f"No answer from {self._address} for {self._timeout:g} s. Check that the active party runs and "
            "shows no error, then run the same command to resume."
        )

    def _rejects_us(self) -> bool:
        """gRPC reports a failed handshake as it does a server that is not up yet."""
        host, _, port = self._address.rpartition(":")
        try:
            line = socket.create_connection((host := host.strip("[]"), int(port)), timeout=5)
        except OSError:
            return False
        try:
            if self._tls:
                (context := self._tls.ssl_context()).set_alpn_protocols(["h2"])
                line = context.wrap_socket(line, server_hostname=self._peer or host)
            line.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
            return line.recv(9)[3:4] != b"\x04"  # A gRPC server opens with a SETTINGS frame.
        except (ssl.SSLError, ConnectionError):
            return True
        except OSError:
            return False
        finally:
            line.close()

    def close(self) -> None:
        self._is_closed = True
        self._channel.close()
