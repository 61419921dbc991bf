"""The partner's end of the connection."""

import re
import time

import grpc
from google.protobuf.message import DecodeError

from tf_labelguard._base._errors import InputError
from tf_labelguard._base._tls import Tls, open_channel
from tf_labelguard.parties.wire import _protocol
from tf_labelguard.parties.wire._protocol import GreetAgain, Message

_LONGEST_FIRST_ATTEMPT = 60
_PAUSE_SECONDS = 0.2
_RETRIED = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED, grpc.StatusCode.CANCELLED)
# A closed connection proves nothing: a forwarder closes it too, while its backend is down.
_TLS_FAULT = re.compile("CERTIFICATE_VERIFY_FAILED|WRONG_VERSION_NUMBER|Hostname Verification|Peer name")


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

    def call(self, method: str, request: Message) -> Message:
        """Repeats the same bytes on a new connection, until there is a reply, a refusal or the deadline.

        A silent line gets a part of the time, and each next attempt twice that, in case it is only slow.
        """
        body, deadline = request.SerializeToString(), time.monotonic() + self._timeout
        attempt_seconds = min(self._timeout / 8, _LONGEST_FIRST_ATTEMPT)
        while (left := deadline - time.monotonic()) > 0 and not self._is_closed:
            try:
                send = self._channel.unary_unary(f"/{_protocol.SERVICE}/{method}")
                return _protocol.METHODS[method][1].FromString(send(body, timeout=min(left, attempt_seconds)))
            except DecodeError:
                raise InputError("The active party's reply does not parse. Use one release.") from None
            except grpc.RpcError as error:
                self._raise_if_lasting(error.code(), error.details() or error.code().name)
                if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                    attempt_seconds *= 2
            time.sleep(_PAUSE_SECONDS)
            self._channel.close()
            self._channel = self._connect()
        security = "trusts this side's certificate" if self._tls else "has `plaintext` too"
        raise InputError(
            f"No answer from {self._address} for {self._timeout:g} s. Check that the active party runs, "
            f"shows no error, {security} and waits for no other partner. Then run the same command to resume."
        )

    def _raise_if_lasting(self, code: grpc.StatusCode, details: str) -> None:
        if details.startswith(_protocol.OTHER_VERSION):
            details = (
                f"It speaks another protocol than {_protocol.VERSION}. Upgrade tf_labelguard on the side "
                "that has the older release."
            )
        if code not in _RETRIED:  # The reason is shown escaped, since it is another company's text.
            kind = GreetAgain if code == GreetAgain.code else InputError
            raise kind(f"The active party refused: {ascii(details)[1:-1]:.800}") from None
        if _TLS_FAULT.search(details):
            raise InputError(
                f"{self._address} cannot be trusted. It must use TLS, with a certificate that `ca` signed "
                f"and that has the alternative name {self._peer or 'of that host'}."
            ) from None

    def close(self) -> None:
        self._is_closed = True
        self._channel.close()
