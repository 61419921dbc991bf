"""Serves a schedule's batches from the spool, one block in memory at a time."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tf_labelguard.parties._schedule import BatchSchedule
from tf_labelguard.parties._spool import Spool

Encode = Callable[[pa.RecordBatch], dict[str, np.ndarray]]


class ModelBatch(NamedTuple):
    inputs: dict[str, np.ndarray]
    labels: np.ndarray
    draw_ids: np.ndarray
    groups: np.ndarray | None


class Batches:
    """`groups` gives a block's tokens, under pooled labels."""

    def __init__(
        self,
        spool: Spool,
        schedule: BatchSchedule,
        encode: Encode,
        groups: Callable[[int], np.ndarray] | None = None,
    ) -> None:
        self.schedule, self._spool, self._encode, self._groups = schedule, spool, encode, groups
        self._held: tuple[int, ModelBatch] | None = None

    def train(self, step: int) -> ModelBatch:
        return self._take(*self.schedule.train(step))

    def test(self, index: int) -> ModelBatch:
        return self._take(*self.schedule.test(index))

    def _take(self, block: int, positions: np.ndarray) -> ModelBatch:
        if self._held is None or self._held[0] != block:
            self._held = None  # Frees the last block before the next is read.
            spool, numbers = self._spool, self.schedule.numbers(block)
            inputs = self._encode(spool.features(numbers)) if spool.feature_names else {}
            groups = self._groups(block) if self._groups else None
            self._held = (
                block,
                ModelBatch(inputs, spool.labels(numbers), self.schedule.draw_ids(block), groups),
            )
        rows = self._held[1]
        inputs = {name: values.take(positions, axis=0) for name, values in rows.inputs.items()}
        groups = None if rows.groups is None else rows.groups[positions]
        return ModelBatch(inputs, rows.labels[positions], rows.draw_ids[positions], groups)
