"""Serves a schedule's batches from the spool, one block in memory at a time."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tf_labelguard.parties._schedule import Schedule
from tf_labelguard.parties._spool import Spool

Encode = Callable[[pa.RecordBatch], dict[str, np.ndarray]]


class Batch(NamedTuple):
    inputs: dict[str, np.ndarray]
    labels: np.ndarray
    draw_ids: np.ndarray


class Batches:
    def __init__(self, spool: Spool, schedule: Schedule, encode: Encode) -> None:
        self.schedule, self._spool, self._encode = schedule, spool, encode
        self._held: tuple[int, Batch] | None = None

    def train(self, step: int) -> Batch:
        return self._take(*self.schedule.train(step))

    def test(self, index: int) -> Batch:
        return self._take(*self.schedule.test(index))

    def _take(self, block: int, positions: np.ndarray) -> Batch:
        if self._held is None or self._held[0] != block:
            self._held = None  # Frees the last block before the next is read.
            spool, numbers = self._spool, self.schedule.numbers(block)
            inputs = self._encode(spool.features(numbers)) if spool.feature_names else {}
            self._held = block, Batch(inputs, spool.labels(numbers), self.schedule.draw_ids(block))
        rows = self._held[1]
        inputs = {name: values.take(positions, axis=0) for name, values in rows.inputs.items()}
        return Batch(inputs, rows.labels[positions], rows.draw_ids[positions])
