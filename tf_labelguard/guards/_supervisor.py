"""Follows `fit` for a bare layer, which Keras tells nothing. `lg.protect` needs none of this."""

import contextlib
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tf_labelguard._base import _compat
from tf_labelguard.guards._guard import Guard


def may_repeat(data: Any) -> bool:
    """Keras takes each row of an array once in an epoch. Of a data set or a generator nothing is known."""
    return not all(hasattr(part, "shape") for part in tf.nest.flatten(data) if part is not None)


def backup_dir_of(callbacks: Any) -> str | None:
    backups = [each for each in callbacks if isinstance(each, keras.callbacks.BackupAndRestore)]
    local = [str(each.backup_dir) for each in backups if "://" not in str(each.backup_dir)]
    return local[0] if local else None


def follow(guard: Guard, *, inside_step: bool = True) -> None:
    """Puts the guard's watch around each step of the model that is training now, if Keras is training one."""
    call = _compat.running(_compat.model_classes(), ("fit", "evaluate", "train_on_batch"))
    # A replica's thread sees no further than the step.
    call = call or _compat.running(_compat.model_classes(), ("train_step",))
    model = call["self"] if call and call["method"] != "evaluate" else None
    if model is None or model.train_function is None:
        return
    if not isinstance(model.train_function, _Supervised):
        model.train_function = _Supervised(model.train_function)
    supervised: _Supervised = model.train_function
    if guard not in supervised.guards:
        supervised.guards.append(guard)
        if call is not None and call["method"] == "fit":
            follower = _Follower.of(guard, call)
            if inside_step:  # This step began before it could be wrapped.
                follower.enter_step(call["epoch"])
                supervised.left_open.append(follower)


class _Supervised:
    """Stands in for a model's `train_function`."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function
        self.guards: list[Guard] = []
        self.left_open: list[_Follower] = []

    def __call__(self, iterator: Any) -> Any:
        while self.left_open:
            self.left_open.pop().leave_step()
        call = _compat.running(_compat.model_classes(), ("fit", "train_on_batch"))
        with contextlib.ExitStack() as steps:
            for guard in self.guards:
                if call is not None and call["method"] == "fit":
                    steps.enter_context(_Follower.of(guard, call).step(call["epoch"]))
                else:
                    guard.check()
                    steps.callback(guard.check)
            return self._function(iterator)


class _Follower(keras.callbacks.Callback):
    def __init__(self, guard: Guard, fit: dict[str, Any]) -> None:
        super().__init__()
        callbacks = fit["callbacks"].callbacks
        for callback in callbacks:
            guard.check_callback(callback)
            if guard.has_proof and getattr(callback, "save_best_only", False):
                warnings.warn(
                    "True labels choose the best checkpoint. Keep that choice, and the partner's layers in "
                    "it, from the partner; or use lg.protect, which chooses by a private loss.",
                    RuntimeWarning,
                    stacklevel=2,
                )
        self.guard, self._epoch = guard, None
        self._watch = guard.watch_fit(may_repeat=may_repeat(fit["x"]), backup_dir=backup_dir_of(callbacks))
        self._open_step = contextlib.ExitStack()

    @classmethod
    def of(cls, guard: Guard, fit: dict[str, Any]) -> "_Follower":
        callbacks = fit["callbacks"].callbacks
        for callback in callbacks:
            if isinstance(callback, cls) and callback.guard is guard:
                return callback
        callbacks.insert(0, follower := cls(guard, fit))
        return follower

    def step(self, epoch: Any) -> contextlib.AbstractContextManager[None]:
        if epoch != self._epoch:
            self._epoch = epoch
            self._watch.begin_pass()
        return self._watch.step()

    def enter_step(self, epoch: int) -> None:
        with tf.init_scope():
            self._open_step.enter_context(self.step(epoch))

    def leave_step(self) -> None:
        self._open_step.close()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.leave_step()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.leave_step()
        self._watch.end_epoch()

    def on_train_end(self, logs: Any = None) -> None:
        self._watch.close()


class SpentEpsilon(keras.metrics.Metric):
    """Logs the total. Keras resets metrics before an epoch, which lets the guard follow its first step."""

    def __init__(self, guard: Guard, total: keras.Variable) -> None:
        super().__init__(name="epsilon", dtype="float32")
        self._guard, self._total = weakref.ref(guard), lambda: total.value

    def update_state(self, *args: Any, **kwargs: Any) -> None:
        """The accountant holds the state."""

    def result(self) -> tf.Tensor:
        return tf.cast(self._total(), tf.float32)

    def reset_state(self) -> None:
        if (guard := self._guard()) is not None and guard.enabled:
            follow(guard, inside_step=False)
