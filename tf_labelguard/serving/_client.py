"""A client for TF Serving and for `labelguard serve`."""

import contextlib
import random
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from tf_labelguard._base import _checks
from tf_labelguard._base._tls import Tls
from tf_labelguard.serving._channels import GrpcChannel, RestChannel
from tf_labelguard.serving._protocol import (
    Code,
    Metadata,
    ServingError,
    as_array,
    check_run,
    input_specs,
    invalid,
)
from tf_labelguard.serving._seeds import SEED_INPUT, UNSET_SEED, is_unset, seeds_from_text

_Result = TypeVar("_Result")


def _row_count(inputs: Mapping[str, Any]) -> int:
    if nested := [name for name, values in inputs.items() if isinstance(values, Mapping)]:
        raise invalid(
            f"{nested} hold dicts. Give each array under its name in `inputs()`, such as 'user/age'."
        )
    try:
        lengths = {0 if isinstance(values, str | bytes) else len(values) for values in inputs.values()}
    except TypeError:
        lengths = {0}
    if len(lengths) != 1 or 0 in lengths:
        raise invalid("Every input needs the same number of rows, and at least one.")
    return lengths.pop()


def _converted(name: str, values: Any, spec: tf.TensorSpec) -> np.ndarray:
    if name == SEED_INPUT and spec.dtype == tf.int64 and spec.shape[1:] == [2]:
        return _seed_words(values)
    try:
        return as_array(values, spec.dtype)
    except (TypeError, ValueError, OverflowError):
        raise invalid(
            f"Input {name} must be a rectangular array of values that fit {spec.dtype.name}."
        ) from None


def _seed_words(values: Any) -> np.ndarray:
    """Checked here, because in TF Serving one unset seed fails every request that shares its batch."""
    try:
        given = np.asarray(values)
        if given.ndim == 1 and given.dtype.kind in "OUS":
            given = seeds_from_text(given)
        words = given.view(np.int64) if given.dtype == np.uint64 else as_array(given, tf.int64)
        if words.shape[1:] != (2,):
            raise ValueError
    except (TypeError, ValueError, OverflowError):
        raise invalid(f"Each {SEED_INPUT} must be two int64 numbers, or 32 hexadecimal digits.") from None
    if is_unset(words).any():
        raise invalid(UNSET_SEED)
    return words


class Client:
    """Calls one model's `serving_default` signature.

    Args:
        address: "host:port".
        model: The model's name at the server.
        protocol: "grpc" or "rest".
        tls: Turns TLS on. TF Serving's own TLS covers gRPC only, so REST needs a proxy in front.
        version: By default the newest. All rows of one `predict` come from one version.
        run: Refuses a version that was not exported with this `run`.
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
        run: str | None = None,
        timeout: float = 30.0,
        retries: int = 3,
        batch_size: int = 1024,
    ) -> None:
        check_run(run)
        self._timeout = _checks.number("timeout", timeout)
        self._retries = _checks.count("retries", retries, least=0)
        self._batch_size = _checks.count("batch_size", batch_size)
        self._version, self._run = version, run
        if "/" in address:
            raise ValueError(f"address must be host:port, but is {address!r}. For https, pass tls=Tls().")
        kind = (
            GrpcChannel if _checks.choice("protocol", protocol, ("grpc", "rest")) == "grpc" else RestChannel
        )
        self._channel = kind(address, model, tls)
        self._latest: Metadata | None = None

    def status(self) -> dict[int, str]:
        """Each version's state, such as "AVAILABLE"."""
        return self._retrying(self._channel.status, self._version)

    def inputs(self) -> dict[str, tf.TensorSpec]:
        """The type and shape of each input, by name."""
        return input_specs(self._metadata().signature)

    def run(self) -> str | None:
        """The `run` that the served version was exported with."""
        return self._metadata().run

    def predict(self, inputs: Mapping[str, Any], *, version: int | None = None) -> dict[str, np.ndarray]:
        """Maps arrays by input name, rows first, to arrays by output name.

        Inputs that the model declares and its export does not read, such as example IDs, are not sent.
        """
        wanted = self._version if version is None else version
        pins_version = _row_count(inputs) > self._batch_size or self._run is not None or version is not None
        remembered = None if pins_version else self._latest
        if remembered is not None:
            try:
                return self._predict(inputs, remembered, wanted)
            except ServingError as error:
                # A new version may have other inputs or outputs.
                if error.code != Code.INVALID_ARGUMENT or self._metadata(wanted) == remembered:
                    raise
        attempts_left = self._retries
        while True:
            metadata = self._metadata(wanted)
            try:
                return self._predict(inputs, metadata, metadata.version if pins_version else wanted)
            except ServingError as error:
                replaced = error.code == Code.NOT_FOUND and wanted is None
                if not replaced or not attempts_left:
                    raise
            attempts_left -= 1

    def _predict(
        self, inputs: Mapping[str, Any], metadata: Metadata, version: int | None
    ) -> dict[str, np.ndarray]:
        specs = input_specs(metadata.signature)
        if set(inputs) - metadata.unread != set(specs):
            missing, unknown = set(specs) - set(inputs), set(inputs) - set(specs) - metadata.unread
            raise invalid(
                f"The model takes {sorted(specs)}. Missing: {sorted(missing)}. Unknown: {sorted(unknown)}."
            )
        arrays = {name: _converted(name, inputs[name], spec) for name, spec in specs.items()}
        parts = []
        for start in range(0, _row_count(arrays), self._batch_size):
            batch = {name: x[start : start + self._batch_size] for name, x in arrays.items()}
            parts.append(self._retrying(self._channel.predict, batch, metadata.signature, version))
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def _metadata(self, version: int | None = None) -> Metadata:
        metadata = self._retrying(self._channel.metadata, self._version if version is None else version)
        if self._run is not None and metadata.run != self._run:
            raise ServingError(
                Code.FAILED_PRECONDITION,
                f"Version {metadata.version} is of run {metadata.run}, not {self._run}. Serve that run's "
                "export.",
            )
        if version in (None, self._version):
            self._latest = metadata
        return metadata

    def _served_runs(self) -> dict[str | None, Metadata]:
        """The newest available version of each run, newest first."""
        runs: dict[str | None, Metadata] = {}
        for version, state in sorted(self.status().items(), reverse=True):
            with contextlib.suppress(ServingError):  # It is of another run than was asked for, or has gone.
                if state == "AVAILABLE":
                    metadata = self._metadata(version)
                    runs.setdefault(metadata.run, metadata)
        return runs

    def _retrying(self, call: Callable[..., _Result], *arguments: Any) -> _Result:
        deadline, attempt = time.monotonic() + self._timeout, 0
        while True:
            try:
                return call(*arguments, max(deadline - time.monotonic(), 1e-3))
            except ServingError as error:
                pause = min(0.2 * 2**attempt, 5) * random.SystemRandom().uniform(0.5, 1)
                spent = attempt >= self._retries or time.monotonic() + pause > deadline
                if spent or error.code != Code.UNAVAILABLE:
                    raise
            time.sleep(pause)
            attempt += 1

    def close(self) -> None:
        """Closes the connection, as the end of a `with` block does."""
        self._channel.close()

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def predict_halves(
    partner: Client | Sequence[Client], head: Client, inputs: Mapping[str, Any]
) -> dict[str, np.ndarray]:
    """Scores rows with the halves of one model, in the newest run that all of them serve.

    Each half is sent only its own entries of `inputs`. The partners' outputs go to the head's inputs of the
    same names, or a lone output to the head's one input that `inputs` lacks.

    Args:
        partner: The client of the partner's half, or a list with one for each partner.
    """
    halves = [partner, head] if isinstance(partner, Client) else [*partner, head]
    for versions in _of_one_run(halves):
        try:
            return _predict_with(halves, versions, inputs)
        except ServingError as error:
            if error.code != Code.NOT_FOUND:  # In a rollout, some replicas lack the newest version.
                raise
    *lower, upper = (str(half.run()) for half in halves)
    raise ServingError(
        Code.FAILED_PRECONDITION,
        f"The partner's half is of run {' and '.join(lower)} and the head of run {upper}, and no run is "
        "served by all. Serve halves that were trained together, and exported with the same run=.",
    )


def _of_one_run(halves: Sequence[Client]) -> Iterator[list[Metadata]]:
    """A version for each half. Older ones are asked about only if the newest will not do."""
    newest = [half._metadata() for half in halves]
    if newest[0].run is not None and len({version.run for version in newest}) == 1:
        yield newest
    served = [half._served_runs() for half in halves]
    for run in served[-1]:
        if run is not None and all(run in runs for runs in served):
            yield [runs[run] for runs in served]


def _predict_with(
    halves: Sequence[Client], versions: Sequence[Metadata], inputs: Mapping[str, Any]
) -> dict[str, np.ndarray]:
    def predict(half: Client, metadata: Metadata, given: Mapping[str, Any]) -> dict[str, np.ndarray]:
        own = {name: x for name, x in given.items() if name in metadata.signature.inputs}
        return half._predict(own, metadata, metadata.version)

    cut: dict[str, np.ndarray] = {}
    for partner, metadata in zip(halves[:-1], versions, strict=False):
        if cut.keys() & metadata.signature.outputs:
            raise invalid("Two partners' outputs have the same name. Export each under its name at the head.")
        cut |= predict(partner, metadata, inputs)
    lacking = [name for name in versions[-1].signature.inputs if name not in inputs]
    if len(cut) == len(lacking) == 1:
        cut = dict(zip(lacking, cut.values(), strict=True))
    return predict(halves[-1], versions[-1], {**inputs, **cut})
