"""TLS settings, for the serving client and for the parties."""

import ipaddress
import os
import ssl
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import grpc

from tf_labelguard._base._errors import InputError

_Path = str | os.PathLike[str]


@dataclass(frozen=True, kw_only=True)
class Tls:
    """Paths of PEM files.

    Args:
        ca: Who may have signed the other side's certificate. By default the system's authorities.
        certificate, key: This side's own, for mutual TLS.
    """

    ca: _Path | None = None
    certificate: _Path | None = None
    key: _Path | None = None

    def __post_init__(self) -> None:
        if (self.certificate is None) != (self.key is None):
            raise InputError("A TLS certificate and its key go together. Give both.")
        self.ssl_context()  # gRPC would report a bad file only as a failed connection.

    def ssl_context(self) -> ssl.SSLContext:
        try:
            context = ssl.create_default_context(cafile=self.ca)
            if self.certificate:
                context.load_cert_chain(self.certificate, self.key, password="")
        except OSError as error:
            files = ", ".join(str(path) for path in (self.ca, self.certificate, self.key) if path)
            raise InputError(
                f"Cannot use the TLS files {files}: {error.strerror}. Give PEM files, and an unencrypted key "
                "that matches the certificate."
            ) from None
        return context

    def client_credentials(self) -> grpc.ChannelCredentials:
        ca = self.ca or ssl.get_default_verify_paths().cafile  # gRPC's default is a bundle of its own.
        return grpc.ssl_channel_credentials(*map(_read, (ca, self.key, self.certificate)))

    def server_credentials(self) -> grpc.ServerCredentials:
        """Demands a client certificate signed by `ca`."""
        pair = (_read(self.key), _read(self.certificate))
        return grpc.ssl_server_credentials([pair], _read(self.ca), require_client_auth=True)


def open_channel(address: str, tls: Tls | None, options: Sequence[tuple[str, int | str]]) -> grpc.Channel:
    """Only encrypted traffic to another machine obeys the environment's proxy settings."""
    if tls is None or _is_this_machine(address):
        options = [*options, ("grpc.enable_http_proxy", 0)]
    if tls:
        return grpc.secure_channel(address, tls.client_credentials(), options)
    return grpc.insecure_channel(address, options)


def _is_this_machine(address: str) -> bool:
    host = (address.rpartition(":")[0] or address).strip("[]").lower().removeprefix("::ffff:")
    try:
        number = ipaddress.ip_address(host)
    except ValueError:
        return host.rstrip(".").rpartition(".")[2] == "localhost"
    return number.is_loopback or number.is_unspecified


def _read(path: _Path | None) -> bytes | None:
    return None if path is None else Path(path).read_bytes()
