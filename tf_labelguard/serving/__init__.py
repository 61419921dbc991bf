"""Exports for TF Serving, a client, and a small local server."""

from tf_labelguard._base._tls import Tls
from tf_labelguard.serving._client import Client, predict_halves
from tf_labelguard.serving._export import export
from tf_labelguard.serving._protocol import ServingError
from tf_labelguard.serving._server import Server

__all__ = ["Client", "Server", "ServingError", "Tls", "export", "predict_halves"]
