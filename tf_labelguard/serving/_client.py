"""A client for TF Serving and for `labelguard serve`."""

import random
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import grpc
import numpy as np
import tensorflow as tf

from tf_labelguard import _checks
from tf_labelguard._tls import Tls
from tf_labelguard.serving._channels import GrpcChannel, RestChannel
from tf_labelguard.serving._loaded import ServingError, input_specs, invalid

_Result = TypeVar("_Result")


class Client:
    """Calls one model's `serving_default` signature.

    Args:
        address: "host:port".
        model: The model's name at the server.
        protocol: "grpc" or "rest".
        tls: Turns TLS on. TF Serving's own TLS covers gRPC only, so REST needs a proxy in front.
        version: By default the newest. All rows of one `predict` come from one version.
        timeout: Seconds for each request, retries included.
        retries: Further attempts while the server is unavailable.
        batch_size: The most rows in one request.
    """

    def __init__(
        self,
        address: str,
        model: str,
        *,
        protocol: str = "grpc",
        tls: Tls | None = None,
        version: int | None = None,
        timeout: float = 30.0,
        retries: int = 3,
        batch_size: int = 1024,
    ) -> None:
        self._timeout, self._retries = (
            _checks.number("timeout", timeout),
            _checks.count("retries", retries, least=0),
        )
        self._batch_size, self._version = _checks.count("batch_size", batch_size), version
        if "/" in address:
            raise ValueError(f"address must be host:port, but is {address!r}. For https, pass tls=Tls().")
        kind = (
            GrpcChannel if _checks.choice("protocol", protocol, ("grpc", "rest")) == "grpc" else RestChannel
        )
        self._channel = kind(address, model, tls)
        self._signature: Any = None

    def status(self) -> dict[int, str]:
        """Each version's state, such as "AVAILABLE"."""
        return self._retrying(self._channel.status, self._version)

    def inputs(self) -> dict[str, tf.TensorSpec]:
        self._refresh()
        return input_specs(self._signature)

    def predict(self, inputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """Maps arrays by input name, rows first, to arrays by output name."""
        arrays = {name: np.asarray(values) for name, values in inputs.items()}
        if len(lengths := {len(x) if x.ndim else 0 for x in arrays.values()}) != 1 or 0 in lengths:
            raise invalid("Every input needs the same number of rows, and at least one.")
        starts = range(0, lengths.pop(), self._batch_size)
        for attempts_left in range(self._retries, -1, -1):
            stale = self._signature is None or set(arrays) != set(self._signature.inputs)
            newest = self._refresh() if stale or len(starts) > 1 else None
            if set(arrays) != set(self._signature.inputs):
                raise invalid(f"The model takes {sorted(self._signature.inputs)}, not {sorted(arrays)}.")
            version = newest if len(starts) > 1 else self._version
            try:
                batches = ({n: x[at : at + self._batch_size] for n, x in arrays.items()} for at in starts)
                parts = [self._retrying(self._channel.predict, b, self._signature, version) for b in batches]
                break
            except ServingError as error:
                replaced = error.code == grpc.StatusCode.NOT_FOUND and version != self._version
                if not replaced or not attempts_left:
                    raise
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def _refresh(self) -> int:
        version, self._signature = self._retrying(self._channel.signature, self._version)
        return version

    def _retrying(self, call: Callable[..., _Result], *arguments: Any) -> _Result:
        deadline, attempt = time.monotonic() + self._timeout, 0
        while True:
            try:
                return call(*arguments, max(deadline - time.monotonic(), 1e-3))
            except ServingError as error:
                pause = min(0.2 * 2**attempt, 5) * random.SystemRandom().uniform(0.5, 1)
                spent = attempt >= self._retries or time.monotonic() + pause > deadline
                if spent or error.code != grpc.StatusCode.UNAVAILABLE:
                    raise
            time.sleep(pause)
            attempt += 1

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
