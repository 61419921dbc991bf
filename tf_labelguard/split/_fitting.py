"""What `SplitModel.fit` adds to Keras's own: the guard follows each step, and logs its private figures."""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_labelguard.guards._guard import FitWatch
from tf_labelguard.guards._supervisor import may_repeat

_ROWS_AT_ONCE = 65_536


def one_pass(x: Any, y: Any, validation_split: float) -> Iterator[tuple[Any, Any]]:
    """The features and labels that `fit` would train on, in batches."""
    if not may_repeat(x):
        x, y = keras.tree.map_structure(lambda part: part if tf.is_tensor(part) else np.asarray(part), (x, y))
        rows = int(len(keras.tree.flatten(x)[0]) * (1 - validation_split))  # Keras holds out the last rows.
        for start in range(0, rows, _ROWS_AT_ONCE):
            places = slice(start, min(start + _ROWS_AT_ONCE, rows))
            yield keras.tree.map_structure(operator.itemgetter(places), (x, y))
        return
    if isinstance(x, keras.utils.PyDataset) and x.num_batches is not None:
        batches: Any = (x[index] for index in range(x.num_batches))
    elif isinstance(x, tf.data.Dataset) and x.cardinality() != tf.data.INFINITE_CARDINALITY:
        batches = x
    else:
        raise ValueError(
            "This guard reads all training rows once before the first step. Give arrays, or a data set that "
            "ends and can be read again; use epochs= in place of repeat()."
        )
    for batch in batches:
        yield keras.utils.unpack_x_y_sample_weight(batch)[:2]


class PrivateLosses:
    """Means that stay out of the model's metrics, so that `evaluate` returns what the user compiled."""

    def __init__(self) -> None:
        self.training, self.validation = (
            keras.metrics.Mean(name=name) for name in ("private", "val_private")
        )


class Fitting(keras.callbacks.Callback):
    """The first callback of one `fit`.

    Args:
        validates: Whether the guard sees the validation rows.
        held_out: Whether those are known to be other rows than the training rows.
    """

    def __init__(
        self, watch: FitWatch, losses: PrivateLosses | None, *, validates: bool, held_out: bool
    ) -> None:
        super().__init__()
        self._watch, self._losses = watch, losses
        self.validates, self._held_out = validates, held_out
        self._validated = False

    def step(self, function: Callable[[Any], Any], iterator: Any) -> Any:
        with self._watch.step():
            return function(iterator)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._validated = False
        self._watch.begin_pass()
        if self._losses is not None:
            self._losses.training.reset_state()

    def on_test_begin(self, logs: Any = None) -> None:
        if self.validates and self._losses is not None:
            self._validated = True
            self._losses.validation.reset_state()
            if not self._held_out:
                self._watch.begin_pass()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        logs.update(self._watch.end_epoch())
        if self._losses is not None:
            logs["private_loss"] = float(self._losses.training.result())
            if self._validated:
                logs["val_private_loss"] = float(self._losses.validation.result())
