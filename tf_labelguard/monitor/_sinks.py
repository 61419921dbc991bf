"""The places that reports go: a file of JSON lines, TensorBoard and Prometheus."""

import contextlib
import json
import math
import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from wsgiref.simple_server import WSGIServer

import tensorflow as tf
from prometheus_client import CollectorRegistry, Metric, start_http_server

from tf_labelguard._base import _checks
from tf_labelguard.monitor._report import Report

_PER_ATTACK = {
    "auc": ("leak_auc", "AUC of the attack on the gradient that was sent."),
    "chance": ("leak_chance_auc", "AUC that random scores stay under at this sample size."),
    "tpr_at_1pct_fpr": ("leak_tpr", "Share of positives found at 1% false positives."),
    "tpr_at_0_1pct_fpr": ("leak_strict_tpr", "Share of positives found at 0.1% false positives."),
    "epsilon_lower": ("leak_epsilon_lower", "Lower bound on epsilon, with what features predict included."),
}


class JsonLinesSink:
    """Appends each report to `path` as one line of JSON. A line goes in whole or not at all."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path)

    def __call__(self, report: Report) -> None:
        line = (json.dumps({**report.document(), "time": time.time()}, allow_nan=False) + "\n").encode()
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._path.open("ab", buffering=0) as file:
            if (written := file.write(line)) < len(line):
                file.truncate(file.tell() - written)
                raise OSError(f"{self._path} has no room for another line")


class TensorBoardSink:
    """Writes each report's figures as scalars under `log_dir`. Writing needs no TensorBoard package."""

    def __init__(self, log_dir: str | os.PathLike[str]) -> None:
        self._log_dir = os.fspath(log_dir)
        self._writer: tf.summary.SummaryWriter | None = None

    def __call__(self, report: Report) -> None:
        # A writer that fails is not kept, so the next report opens a new file.
        writer, self._writer = self._writer or tf.summary.create_file_writer(self._log_dir), None
        metadata = tf.compat.v1.SummaryMetadata(plugin_data={"plugin_name": "scalars"})
        with writer.as_default(), tf.summary.record_if(True):
            for name, value in report.scalars().items():
                tf.summary.write(name, tf.constant(value), step=report.step, metadata=metadata)
        writer.flush()
        self._writer = writer


class PrometheusSink:
    """Serves the latest report at `http://address:port/metrics`, until `close` or the process ends.

    Args:
        port: 0 picks a free one, which `port` then holds.
        address: Loopback by default. The endpoint has no authentication.
    """

    def __init__(self, port: int = 9464, *, address: str = "127.0.0.1") -> None:
        self.port, self._address = _checks.count("port", port, least=0), address
        self._latest: tuple[Report, float] | None = None
        self._server: WSGIServer | None = None
        with contextlib.suppress(OSError):  # Each report tries again, and the monitor then warns.
            self._listen()

    def __call__(self, report: Report) -> None:
        self._latest = report, time.time()
        self._listen()

    def close(self) -> None:
        if server := self._server:
            self._server = None
            server.shutdown()
            server.server_close()

    def _listen(self) -> None:
        if self._server is None:
            registry = CollectorRegistry()
            registry.register(self)
            self._server, _ = start_http_server(self.port, self._address, registry)
            self.port = self._server.server_port

    def collect(self) -> Iterator[Metric]:
        """Called at each scrape. It builds the metrics anew, so that a figure with no value has no series."""
        if self._latest is None:
            return
        report, when = self._latest
        marks = {"includes_features": "true"} if report.includes_features else {}
        for field, (name, text) in _PER_ATTACK.items():
            values = (({"attack": key, **marks}, getattr(leak, field)) for key, leak in report.leaks.items())
            yield _metric(name, text, values)
        yield _metric("path", "The path that the guard runs on.", [({"path": report.path}, 1)])
        for name, text, value in (
            ("clean_norm_auc", "AUC of the norm attack before the guard.", report.clean_norm_auc),
            ("noise_power", "Noise power over the clean gradient's power.", report.noise_power),
            ("sum_kl", "The sumKL that the guard reached.", report.sum_kl),
            ("sum_kl_spent", "The sumKL of all passes or releases so far.", report.total_sum_kl),
            ("proven_auc", "The AUC that the guard's proof allows an attack.", report.proven_auc),
            ("epsilon", "The epsilon spent so far.", report.epsilon),
            ("budget_auc", "The leak budget.", report.budget),
            ("over_budget", "1 while an attack, or the proof, is above the budget.", report.over_budget),
            ("last_report_timestamp_seconds", "When the monitor last reported.", when),
            ("steps_total", "Training steps.", report.step),
            ("batches_total", "Batches over all replicas.", report.batches),
            ("fallback_batches_total", "Batches guarded from running statistics.", report.fallback_batches),
            ("crafted_batches_total", "Batches whose embeddings singled out rows.", report.crafted_batches),
        ):
            yield _metric(name, text, [({}, value)])


def _metric(name: str, text: str, values: Iterable[tuple[dict[str, str], float | None]]) -> Metric:
    kind = "counter" if name.endswith("_total") else "gauge"
    family = Metric(f"labelguard_{name.removesuffix('_total')}", text, kind)
    for labels, value in values:
        if value is not None and not math.isnan(value):
            family.add_sample(f"labelguard_{name}", labels, float(value))
    return family
