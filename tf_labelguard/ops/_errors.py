"""Checks inside a step. XLA drops assertions, so there a failure is counted, and raised on the host."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

import numpy as np
import tensorflow as tf

from tf_labelguard._base._compat import under_xla
from tf_labelguard.ops._cell import Cell, PerReplica

# Who takes the checks that are being traced, and the list of their ops.
_collector: ContextVar[tuple["StepErrors", list[tf.Operation]] | None] = ContextVar("collector", default=None)


class StepErrors:
    """One guard's failed checks."""

    def __init__(self) -> None:
        self._failures = PerReplica()

    @contextlib.contextmanager
    def collecting(self) -> Iterator[list[tf.Operation]]:
        """Takes the checks made inside. Yields their ops, which what follows should depend on."""
        ops: list[tf.Operation] = []
        before = _collector.set((self, ops))
        try:
            yield ops
        finally:
            _collector.reset(before)

    def count(self, condition: tf.Tensor, message: str) -> tf.Operation:
        _, cell = self._failures.get(message, lambda: (message, Cell(np.zeros([], np.int64))))
        return cell.add(tf.cast(~condition, tf.int64))

    def raise_first(self) -> None:
        """Raises what a graph without XLA would have raised since the last call."""
        failed = [(message, cell) for message, cell in self._failures.values() if cell.read().numpy()]
        for _, cell in failed:
            cell.write(0)
        if failed:
            raise tf.errors.InvalidArgumentError(None, None, failed[0][0])


def require(condition: tf.Tensor, message: str) -> None:
    """Raises now, or when the graph runs. Under XLA the step goes on, so callers must also send nothing."""
    if tf.executing_eagerly():
        if not condition:
            raise ValueError(message)
        return
    errors, ops = _collector.get() or (None, [])
    if not under_xla():
        ops.append(tf.raw_ops.Assert(condition=condition, data=[message]))
    elif errors is not None:
        ops.append(errors.count(condition, message))
