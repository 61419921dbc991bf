"""A client for TF Serving and for `labelguard serve`, over gRPC or REST."""

import binascii
import contextlib
import random
import ssl
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote

import grpc
import numpy as np
import tensorflow as tf
import urllib3
from google.protobuf.json_format import ParseDict
from google.protobuf.message import Message
from numpy.typing import ArrayLike
from tensorflow.core.protobuf.meta_graph_pb2 import SignatureDef
from tensorflow_serving.apis.get_model_metadata_pb2 import GetModelMetadataRequest, SignatureDefMap
from tensorflow_serving.apis.get_model_status_pb2 import GetModelStatusRequest
from tensorflow_serving.apis.model_service_pb2_grpc import ModelServiceStub
from tensorflow_serving.apis.predict_pb2 import PredictRequest
from tensorflow_serving.apis.prediction_service_pb2_grpc import PredictionServiceStub

from tf_labelguard._base import _checks
from tf_labelguard._base._tls import Tls, open_channel
from tf_labelguard.serving import _protocol, _rest
from tf_labelguard.serving._protocol import SEED_INPUT, Arrays, Code, ServingError, as_array, invalid

_KEPT_CONNECTIONS = 64
_Result = TypeVar("_Result")


class _GrpcChannel:
    """In either channel, a call makes one attempt, and raises ServingError."""

    def __init__(self, address: str, model: str, tls: Tls | None) -> None:
        options = [("grpc.max_receive_message_length", -1), ("grpc.initial_reconnect_backoff_ms", 100)]
        self._model, self.connection = model, open_channel(address, tls, options)
        self._predictions = PredictionServiceStub(self.connection)
        self._models = ModelServiceStub(self.connection)

    def _call(
        self, method: grpc.UnaryUnaryMultiCallable, request: Message, version: int | None, timeout: float
    ) -> Message:
        request.model_spec.name = self._model
        if version is not None:
            request.model_spec.version.value = version
        try:
            return method(request, timeout=timeout)
        except grpc.RpcError as error:
            raise ServingError(error.code(), error.details() or error.code().name) from None

    def metadata(self, version: int | None, timeout: float) -> tuple[int, Mapping[str, SignatureDef]]:
        request = GetModelMetadataRequest(metadata_field=["signature_def"])
        response = self._call(self._predictions.GetModelMetadata, request, version, timeout)
        signatures = SignatureDefMap.FromString(response.metadata["signature_def"].value)
        return response.model_spec.version.value, signatures.signature_def

    def status(self, version: int | None, timeout: float) -> dict[int, str]:
        response = self._call(self._models.GetModelStatus, GetModelStatusRequest(), version, timeout)
        return {each.version: each.State.Name(each.state) for each in response.model_version_status}

    def predict(self, inputs: Arrays, signature: SignatureDef, version: int | None, timeout: float) -> Arrays:
        request = PredictRequest()
        for name, values in inputs.items():
            _protocol.fill_proto(request.inputs[name], values)
        response = self._call(self._predictions.Predict, request, version, timeout)
        return {name: tf.make_ndarray(x) for name, x in response.outputs.items()}


class _RestChannel:
    def __init__(self, address: str, model: str, tls: Tls | None) -> None:
        self._address, self._model = address, quote(model, safe="")
        self.connection = urllib3.connection_from_url(
            f"{'https' if tls else 'http'}://{address}",
            maxsize=_KEPT_CONNECTIONS,
            retries=False,
            headers={"Content-Type": "application/json"},
            **({"ssl_context": tls.ssl_context()} if tls else {}),
        )

    def _call(
        self, version: int | None, ending: str, timeout: float, body: bytes | None = None, *, expected: str
    ) -> dict[str, Any]:
        """The reply, which has the key `expected`."""
        path = f"/v1/models/{self._model}{'' if version is None else f'/versions/{version}'}{ending}"
        try:
            response = self.connection.request("POST" if body else "GET", path, body=body, timeout=timeout)
        except urllib3.exceptions.ReadTimeoutError:
            raise ServingError(Code.DEADLINE_EXCEEDED, "Deadline Exceeded") from None
        except urllib3.exceptions.HTTPError as error:
            untrusted = any(isinstance(cause, ssl.SSLCertVerificationError) for cause in error.args)
            code = Code.UNAUTHENTICATED if untrusted else Code.UNAVAILABLE
            raise ServingError(code, f"Cannot reach {self._address}: {error}") from None
        try:
            document = _rest.loads(response.data)
        except ServingError:  # A proxy's page, for one.
            document = {}
        if response.status != 200:
            message = str(document.get("error", f"HTTP {response.status} {response.reason}"))
            raise ServingError(_rest.CODE_OF_STATUS.get(response.status, Code.UNKNOWN), message)
        if expected not in document:
            raise ServingError(Code.INTERNAL, f"{self._address} is not TF Serving. Check the port.")
        return document

    def metadata(self, version: int | None, timeout: float) -> tuple[int, Mapping[str, SignatureDef]]:
        reply = self._call(version, "/metadata", timeout, expected="metadata")
        found = ParseDict(reply["metadata"]["signature_def"], SignatureDefMap(), ignore_unknown_fields=True)
        return int(reply["model_spec"]["version"]), found.signature_def

    def status(self, version: int | None, timeout: float) -> dict[int, str]:
        found = self._call(version, "", timeout, expected="model_version_status")["model_version_status"]
        return {int(each["version"]): each["state"] for each in found}

    def predict(self, inputs: Arrays, signature: SignatureDef, version: int | None, timeout: float) -> Arrays:
        body = _rest.dumps({"inputs": {name: values.tolist() for name, values in inputs.items()}})
        outputs = self._call(version, ":predict", timeout, body, expected="outputs")["outputs"]
        named = outputs if isinstance(outputs, dict) else {next(iter(signature.outputs)): outputs}
        if named.keys() != set(signature.outputs):
            raise invalid("The outputs differ from the signature's, so a new version is being served.")
        return {name: as_array(x, tf.as_dtype(signature.outputs[name].dtype)) for name, x in named.items()}


class _Version(NamedTuple):
    """What a server says of one version of the model."""

    number: int
    signature: SignatureDef
    run: str | None
    unread: set[str]


def _converted(name: str, values: ArrayLike, spec: tf.TensorSpec) -> np.ndarray:
    is_seed = name == SEED_INPUT and spec == _protocol.SEED_SPEC
    try:
        return _seed_words(np.asarray(values)) if is_seed else as_array(values, spec.dtype)
    except (TypeError, ValueError, OverflowError):
        each = "two int64 numbers, or 32 hexadecimal digits" if is_seed else f"fit for {spec.dtype.name}"
        raise invalid(f"Input {name} must be a rectangular array of values that are {each}.") from None


def _seed_words(seeds: np.ndarray) -> np.ndarray:
    """Checked here, because in TF Serving one unset seed fails every request that shares its batch."""
    if seeds.ndim == 1:
        seeds = np.array([np.frombuffer(binascii.unhexlify(text), ">i8") for text in seeds.tolist()])
    words = seeds.view(np.int64) if seeds.dtype == np.uint64 else as_array(seeds, tf.int64)
    if words.shape[1:] != (2,):
        raise ValueError
    if _protocol.is_unset(words).any():
        raise invalid(_protocol.UNSET_SEED)
    return words


class Client(contextlib.AbstractContextManager["Client"]):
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
        _protocol.check_run(run)
        self._timeout = _checks.number("timeout", timeout)
        self._retries = _checks.count("retries", retries, least=0)
        self._batch_size = _checks.count("batch_size", batch_size)
        self._version, self._run = version, run
        if "/" in address:
            raise ValueError(f"address must be host:port, but is {address!r}. For https, pass tls=Tls().")
        _checks.choice("protocol", protocol, ("grpc", "rest"))
        self._channel = (_GrpcChannel if protocol == "grpc" else _RestChannel)(address, model, tls)
        self._latest: _Version | None = None

    def status(self) -> dict[int, str]:
        """Each version's state, such as "AVAILABLE"."""
        return self._retrying(self._channel.status, self._version)

    def inputs(self) -> dict[str, tf.TensorSpec]:
        """The type and shape of each input, by name."""
        return _protocol.input_specs(self._describe(self._version).signature)

    def run(self) -> str | None:
        """The `run` that the served version was exported with."""
        return self._describe(self._version).run

    def predict(self, inputs: Mapping[str, Any], *, version: int | None = None) -> Arrays:
        """Maps arrays by input name, rows first, to arrays by output name.

        Inputs that the model declares and its export does not read, such as example IDs, are not sent.
        """
        wanted = self._version if version is None else version
        is_split = any(hasattr(x, "__len__") and len(x) > self._batch_size for x in inputs.values())
        pins_version = is_split or self._run is not None or version is not None
        served = self._describe(wanted) if pins_version or self._latest is None else self._latest
        attempt = 0
        while True:
            try:
                return self._predict(inputs, served, served.number if pins_version else wanted)
            except ServingError as error:
                # A new version may have other inputs or outputs, or have replaced the one that was pinned.
                if error.code not in (Code.INVALID_ARGUMENT, Code.NOT_FOUND) or attempt > self._retries:
                    raise
                tried, served = served, self._describe(wanted)
                if error.code == Code.INVALID_ARGUMENT and served == tried:
                    raise
            attempt += 1

    def _predict(self, inputs: Mapping[str, Any], served: _Version, version: int | None) -> Arrays:
        specs = _protocol.input_specs(served.signature)
        missing, unknown = sorted({*specs} - {*inputs}), sorted({*inputs} - {*specs} - served.unread)
        if missing or unknown:
            raise invalid(f"The model takes {sorted(specs)}. Missing: {missing}. Unknown: {unknown}.")
        arrays = {name: _converted(name, inputs[name], spec) for name, spec in specs.items()}
        rows, *other_counts = {len(x) if x.ndim else 0 for x in arrays.values()}
        if other_counts or not rows:
            raise invalid("Every input needs the same number of rows, and at least one.")
        parts = []
        for start in range(0, rows, self._batch_size):
            batch = {name: x[start : start + self._batch_size] for name, x in arrays.items()}
            parts.append(self._retrying(self._channel.predict, batch, served.signature, version))
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def _describe(self, version: int | None) -> _Version:
        number, signatures = self._retrying(self._channel.metadata, version)
        run, unread = _protocol.read_aliases(signatures)
        if self._run not in (None, run):
            message = f"Version {number} is of run {run}, not {self._run}. Serve that run's export."
            raise ServingError(Code.FAILED_PRECONDITION, message)
        served = _Version(number, signatures[_protocol.SIGNATURE], run, unread)
        if version == self._version:
            self._latest = served
        return served

    def _versions(self) -> Iterator[_Version]:
        """Those that are served, newest first. The others are asked about only if the newest will not do."""
        yield self._describe(self._version)
        for version, state in sorted(self.status().items(), reverse=True):
            with contextlib.suppress(ServingError):  # It is of another run than was asked for, or has gone.
                if state == "AVAILABLE":
                    yield self._describe(version)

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
        self._channel.connection.close()

    def __exit__(self, *_: object) -> None:
        self.close()


def predict_halves(partner: Client | Sequence[Client], head: Client, inputs: Mapping[str, Any]) -> Arrays:
    """Scores rows with the halves of one model, in the newest run that all of them serve.

    Each half is sent only its own entries of `inputs`. The partners' outputs go to the head's inputs of the
    same names, or a lone output to the head's one input that `inputs` lacks.

    Args:
        partner: The client of the partner's half, or a list with one for each partner.
    """
    partners = [partner] if isinstance(partner, Client) else list(partner)
    for upper in head._versions():
        lower = [next((x for x in each._versions() if x.run == upper.run), None) for each in partners]
        try:
            if upper.run is not None and all(lower):
                return _through_halves([*partners, head], [*filter(None, lower), upper], inputs)
        except ServingError as error:
            if error.code != Code.NOT_FOUND:  # In a rollout, some replicas lack the newest version.
                raise
    raise ServingError(
        Code.FAILED_PRECONDITION,
        f"The partner's half is of run {' and '.join(str(each.run()) for each in partners)} and the head of "
        f"run {head.run()}, and no run is served by all. Serve halves that were trained together, and "
        "exported with the same run=.",
    )


def _through_halves(halves: list[Client], versions: list[_Version], inputs: Mapping[str, Any]) -> Arrays:
    def predict(half: Client, served: _Version, given: Mapping[str, Any]) -> Arrays:
        own = {name: x for name, x in given.items() if name in served.signature.inputs}
        return half._predict(own, served, served.number)

    cut: Arrays = {}
    for partner, served in zip(halves[:-1], versions, strict=False):
        if cut.keys() & served.signature.outputs:
            raise invalid("Two partners' outputs have the same name. Export each under its name at the head.")
        cut |= predict(partner, served, inputs)
    lacking = [name for name in versions[-1].signature.inputs if name not in inputs]
    if len(cut) == len(lacking) == 1:
        cut = dict(zip(lacking, cut.values(), strict=True))
    return predict(halves[-1], versions[-1], {**inputs, **cut})
