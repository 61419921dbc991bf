"""Shares a total sumKL among the passes over the rows, and counts the passes of `fit`."""

import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_labelguard._base import _compat
from tf_labelguard.guards._guard import Guard
from tf_labelguard.ops._cell import Cell, PerReplica

_KERAS_BATCH_SIZE = 32
_CANNOT_COUNT = (
    "sum_kl is the total over all passes, and fit cannot count the passes over {data}. Say how often each "
    "row is sent with passes=, on SumKLNoise or protect. Or give data that holds each row once, and use "
    "epochs= with no steps_per_epoch."
)


class Passes:
    """What each pass may spend, and what was spent. Steps outside any plan are one custom loop.

    Attributes:
        declared: The user's own count, if they gave one.
    """

    def __init__(self, sum_kl: float, declared: int | None) -> None:
        self._sum_kl, self.declared = sum_kl, declared
        self._planned = 0  # 0 while no plan is open.
        self._spent, self._has_looped = 0.0, False
        self._cells = PerReplica()  # For each, the share and whether a step has taken it.

    @property
    def each(self) -> float:
        """The sumKL of one pass."""
        return self._sum_kl / max(self._planned, self.declared or 1)

    @property
    def total(self) -> float:
        """Infinite once the guard has taken over from a training that kept no count."""
        return self._spent + (self._sum_kl if self._loop_has_run() else 0.0)

    def share_for_step(self) -> tf.Tensor:
        """`each` as a tensor, so that a new plan needs no new trace."""
        share, taken = self._cells.get("share", lambda: (Cell(np.array(self.each)), Cell(np.array(0.0))))
        with tf.control_dependencies([taken.write(1.0)]):
            return share.read()

    def plan(self, passes: int) -> None:
        """Begins a training of that many passes, or with 0 ends one."""
        with tf.init_scope():
            self._has_looped, self._planned = self._loop_has_run(), passes
            for share, taken in self._cells.values():
                share.write(self.each)
                taken.write(0.0)

    def charge(self, passes: int) -> None:
        self._spent += passes * self.each

    def raise_total_to(self, total: float) -> None:
        self._spent += max(total - self.total, 0.0) if self.total < math.inf else 0.0

    def state(self) -> np.ndarray:
        return np.array([self._spent, self._loop_has_run(), self._planned], np.float64)

    def restore(self, state: np.ndarray) -> None:
        self.plan(int(state[2]))
        self._spent, self._has_looped = float(state[0]), bool(state[1])

    def _loop_has_run(self) -> bool:
        with tf.init_scope():
            is_taken = any(taken.read().numpy() for _, taken in self._cells.values())
        return self._has_looped or (is_taken and not self._planned)


def pass_counters(
    guard: Guard, x: Any, batch_size: int | None, validation_split: float = 0.0
) -> list[keras.callbacks.Callback]:
    """The callbacks that one `fit` on `x` needs for this guard: one if it counts passes, else none."""
    passes = getattr(guard, "_passes", None)
    return [] if passes is None else [_PassCounter(passes, x, batch_size, validation_split)]


class _PassCounter(keras.callbacks.Callback):
    """Plans the passes of a whole `fit`, and charges each as it begins."""

    def __init__(self, passes: Passes, x: Any, batch_size: int | None, validation_split: float) -> None:
        super().__init__()
        self._passes = passes
        self._batches, self._repeats = _size_of(x, batch_size or _KERAS_BATCH_SIZE, validation_split)
        self._charged: int | None = None

    def on_train_begin(self, logs: dict[str, float] | None = None) -> None:
        counted = self._count(self.params["epochs"])
        if counted is None and self._passes.declared is None:
            data = (
                "part of a data set of unknown size"
                if self._repeats
                else "an endless data set or a generator"
            )
            raise ValueError(_CANNOT_COUNT.format(data=data))
        self._passes.plan(max(counted or self._passes.declared or 1, 1))

    def on_epoch_begin(self, epoch: int, logs: dict[str, float] | None = None) -> None:
        begun = self._count(epoch + 1) or self._passes.declared or 1
        if self._charged is None:
            # A new fit starts its data anew, so even a resumed one begins a pass.
            self._charged = min(self._count(epoch) or 0, begun - 1)
        self._passes.charge(begun - self._charged)
        self._charged = begun

    def on_train_end(self, logs: dict[str, float] | None = None) -> None:
        self._passes.plan(0)

    def _count(self, epochs: int) -> int | None:
        """The most times that so many epochs send one row. None if that cannot be known."""
        steps = self.params["steps"]
        if self._repeats is None or (self._batches is None and steps is not None):
            return None
        if self._batches is None or steps is None:
            return epochs * self._repeats
        at_once = int(tf.convert_to_tensor(self.model.steps_per_execution))  # A variable in Keras 2.
        steps = math.ceil(steps / at_once) * at_once
        return min(epochs, math.ceil(epochs * steps / max(self._batches, 1))) * self._repeats


def _size_of(x: Any, batch_size: int, validation_split: float) -> tuple[int | None, int | None]:
    """How many batches the training data holds, and how often it holds each row. None where unknown."""
    if (dataset := _compat.dataset_behind(x)) is not None:
        batches = int(dataset.cardinality())
        if batches == tf.data.INFINITE_CARDINALITY:
            return None, None
        return batches if batches >= 0 else None, _compat.repeats_in(dataset)
    if hasattr(first := tf.nest.flatten(x)[0], "shape"):
        return math.ceil(int(first.shape[0] * (1 - validation_split)) / batch_size), 1
    try:
        return len(x), 1  # A PyDataset, or the like.
    except (TypeError, NotImplementedError):
        return None, None
