"""What `SplitModel.fit` adds to Keras's own: the guard follows each step, and logs its private figures."""

from collections.abc import Callable
from typing import Any

import keras

from tf_labelguard.layers.internal import FitWatch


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
