"""Follows `fit` for a bare layer, which Keras tells nothing. `lg.protect` needs none of this."""

import sys
import weakref
from types import FrameType
from typing import Any

import keras
import tensorflow as tf

from tf_labelguard._base import _compat
from tf_labelguard.guards._guard import Guard
from tf_labelguard.guards._passes import pass_counters


def follow(guard: Guard) -> None:
    """Call it inside a step. If Keras is training a model, the guard follows this step and all later ones."""
    call = _compat.running(_compat.model_classes(), ("fit", "evaluate", "train_on_batch"))
    # A replica's thread sees no further than the step.
    call = call or _compat.running(_compat.model_classes(), ("train_step",))
    model = call["self"] if call and call["method"] != "evaluate" else None
    if model is None or model.train_function is None:
        return
    if not isinstance(model.train_function, _Followed):
        model.train_function = _Followed(model)
    model.train_function.guards.add(guard)
    with tf.init_scope():
        model.train_function.join_fit()


class _Followed:
    """Stands in for a model's `train_function`. It counts passes, and raises the errors that XLA cannot."""

    def __init__(self, model: keras.Model) -> None:
        self._model, self._function = weakref.ref(model), model.train_function
        self.guards: set[Guard] = set()

    def __call__(self, iterator: Any) -> Any:
        self.join_fit()
        self._check()  # The first step began before it could be wrapped.
        logs = self._function(iterator)
        self._check()
        return logs

    def join_fit(self) -> None:
        """Adds each guard's callbacks to the running `fit`, once, and tells them how far it has come."""
        if (fit := _locals_of_fit(self._model())) is None:
            return
        running = fit["callbacks"]
        joined = vars(running).setdefault("labelguard_joined", set())
        for guard in self.guards - joined:
            joined.add(guard)
            checker = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: self._check())
            for callback in (*pass_counters(guard, fit["x"], fit["batch_size"]), checker):
                callback.set_model(self._model())
                callback.set_params(running.params)
                callback.on_train_begin()
                callback.on_epoch_begin(fit["epoch"])
                running.callbacks.insert(0, callback)

    def _check(self) -> None:
        for guard in self.guards:
            guard.check()


def _locals_of_fit(model: keras.Model) -> dict[str, Any] | None:
    """Those of Keras's own `fit` of this model, on any thread, once its first epoch has begun."""
    frame: FrameType | None
    for frame in sys._current_frames().values():
        while frame is not None:
            found = frame.f_locals if frame.f_code.co_name == "fit" else {}
            if found.get("self") is model and "epoch" in found and hasattr(found.get("callbacks"), "params"):
                return found
            frame = frame.f_back
    return None
