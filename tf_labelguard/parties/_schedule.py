"""Which rows each step holds. It follows from the plan alone, and no label enters."""

import hashlib
from typing import Any

import numpy as np

_TRAIN_SHARE = 0.8


def _shuffled(count: int, seed: bytes, purpose: str) -> np.ndarray:
    """By a hash, so that two companies' NumPy versions need not agree."""
    keys = np.frombuffer(hashlib.shake_128(seed + purpose.encode()).digest(8 * count), "<u8")
    return np.argsort(keys, kind="stable")


class Schedule:
    """Rows are numbered in the order of their IDs. Batches are of even size, so none is tiny."""

    def __init__(self, plan: Any, rows: int) -> None:
        self._seed, self._epoch = plan.order_seed, -1
        self.train, self.test = np.split(_shuffled(rows, self._seed, "split"), [int(rows * _TRAIN_SHARE)])
        self.steps_per_epoch = -(-len(self.train) // plan.batch_size)
        self.steps = plan.epochs * self.steps_per_epoch
        self.test_batches = np.array_split(self.test, -(-len(self.test) // plan.batch_size))
        self._batches: list[np.ndarray] = []

    def rows(self, step: int) -> np.ndarray:
        epoch, index = divmod(step, self.steps_per_epoch)
        if epoch != self._epoch:
            order = self.train[_shuffled(len(self.train), self._seed, f"epoch {epoch}")]
            self._epoch, self._batches = epoch, np.array_split(order, self.steps_per_epoch)
        return self._batches[index]
