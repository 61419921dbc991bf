"""Sinks that write files."""

import json
import os
import time
from pathlib import Path
from typing import Any

import tensorflow as tf

from tf_labelguard.monitor._report import Report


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
        self._writer: Any = None

    def __call__(self, report: Report) -> None:
        # A writer that fails is not kept, so the next report opens a new file.
        writer, self._writer = self._writer or tf.summary.create_file_writer(self._log_dir), None
        metadata = tf.compat.v1.SummaryMetadata(plugin_data={"plugin_name": "scalars"})
        with writer.as_default(), tf.summary.record_if(True):
            for name, value in report.scalars().items():
                tf.summary.write(name, tf.constant(value), step=report.step, metadata=metadata)
        writer.flush()
        self._writer = writer
