"""Follows `fit`: it logs epsilon, counts passes, and refuses callbacks that true labels steer."""

import warnings
import weakref
from typing import TYPE_CHECKING, Any

import keras
import tensorflow as tf

from tf_labelguard.layers._label_dp import _side_doors

if TYPE_CHECKING:
    from tf_labelguard.layers._label_dp._layer import LabelDP


class SpentEpsilon(keras.metrics.Metric):
    """Keras resets metrics before each epoch, which is the one moment at which a layer hears from `fit`."""

    def __init__(self, guard: "LabelDP") -> None:
        super().__init__(name="epsilon", dtype="float32")
        self._guard = weakref.ref(guard)

    def update_state(self, *args: Any, **kwargs: Any) -> None:
        """The accountant holds the state."""

    def result(self) -> tf.Tensor:
        guard = self._guard()
        assert guard is not None
        return tf.cast(guard.accountant.total.value, tf.float32)

    def reset_state(self) -> None:
        call, guard = _side_doors.running("fit", "evaluate"), self._guard()
        if call is None or call["method"] != "fit" or guard is None or not guard.enabled:
            return
        callbacks = call["callbacks"].callbacks
        _side_doors.check_callbacks(callbacks)
        if not any(isinstance(callback, _Passes) and callback.guard is guard for callback in callbacks):
            callbacks.append(_Passes(guard, uneven=call["steps_per_epoch"] is not None))


class _Passes(keras.callbacks.Callback):
    def __init__(self, guard: "LabelDP", *, uneven: bool) -> None:
        super().__init__()
        self.guard, self._uneven, self._warned = guard, uneven, False

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self.guard.new_pass()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.guard.accountant.declare_pass(False)
        if self.guard._changed_labels():
            self._warn(
                "A label changed, or there are more IDs than ledger_ids, so LabelDP charged a second draw. "
                "A partner who sees an example's randomised label change knows that the true one did. "
                "To hide that, raise revision= whenever labels are updated."
            )
        elif self._uneven and not self.guard._uses_ids:
            self._warn(
                "LabelDP counts each epoch as one pass. If steps_per_epoch lets an example appear twice in "
                "an epoch, the logged epsilon is too low. Pass ids=, and repeats cost nothing."
            )

    def _warn(self, message: str) -> None:
        if not self._warned:
            self._warned = True
            warnings.warn(message, RuntimeWarning, stacklevel=2)
