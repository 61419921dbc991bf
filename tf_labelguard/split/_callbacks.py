"""Under a guard with a proof, keeps true labels from steering `fit` through its callbacks."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import keras

from tf_labelguard._optimizers import inner_optimizers
from tf_labelguard.layers.internal import PRIVATE_FIGURES, Guard

_PRIVATE_TWIN = {"loss": "private_loss", "val_loss": "val_private_loss"}
_HARMLESS_KEYS = (*PRIVATE_FIGURES, "learning_rate")
_HOOKS = [
    name for name in dir(keras.callbacks.Callback) if name.startswith(("on_train", "on_test", "on_epoch"))
]


def _steers(callback: keras.callbacks.Callback) -> bool:
    if isinstance(callback, keras.callbacks.ModelCheckpoint):
        return bool(callback.save_best_only)
    return isinstance(getattr(callback, "monitor", None), str)


@contextlib.contextmanager
def private_callbacks(guard: Guard, callbacks: Sequence[Any]) -> Iterator[list[Any]]:
    """Yields the callbacks to run. Those that follow the loss follow the private loss meanwhile."""
    with contextlib.ExitStack() as restore:
        for callback in callbacks:
            if _steers(callback):
                restore.callback(setattr, callback, "monitor", callback.monitor)
                callback.monitor = _PRIVATE_TWIN.get(callback.monitor, callback.monitor)
                if callback.monitor.endswith("private_loss") and getattr(callback, "mode", None) == "auto":
                    callback.mode = "min"
                if callback.monitor not in PRIVATE_FIGURES:
                    raise ValueError(
                        f"{type(callback).__name__} steers training by {callback.monitor!r}, which true "
                        'labels enter, and that breaks the guarantee. Use monitor="val_private_loss".'
                    )
            guard.check_callback(callback)
        yield [each if _is_keras_own(each) else _Fenced(each) for each in callbacks]


def _is_keras_own(callback: Any) -> bool:
    is_lambda = isinstance(callback, keras.callbacks.LambdaCallback)
    return type(callback).__module__.startswith("keras.") and not is_lambda


def wants_private_validation(callbacks: Sequence[Any]) -> bool:
    return any(_steers(each) and each.monitor == "val_private_loss" for each in callbacks)


class _WatchedLogs(dict[str, Any]):
    """Notes whether a figure that true labels enter was read."""

    saw_labels = False

    def __getitem__(self, key: str) -> Any:
        self.saw_labels |= key not in _HARMLESS_KEYS
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def __iter__(self) -> Iterator[str]:
        return super().__iter__()  # With this, `dict(logs)` and `**logs` go through `__getitem__`.

    def items(self) -> Any:
        return {key: self[key] for key in self}.items()

    def values(self) -> Any:
        return {key: self[key] for key in self}.values()

    def copy(self) -> dict[str, Any]:
        return dict(self.items())


class _Fenced(keras.callbacks.Callback):
    """Runs a user's callback, which may read true figures or steer training, but not both.

    An error would itself end training at a step that true labels chose, so the steering is undone instead.
    """

    def __init__(self, callback: keras.callbacks.Callback) -> None:
        super().__init__()
        self._callback, self._warned = callback, False
        self._saw_labels = hasattr(callback, "steered_by_labels")  # The monitor sees them without the logs.
        for hook in _HOOKS:
            if _overrides(callback, hook) or _overrides(callback, hook.replace("train_batch", "batch")):
                setattr(self, hook, self._fenced(getattr(callback, hook)))

    def set_model(self, model: keras.Model) -> None:
        super().set_model(model)
        self._callback.set_model(model)

    def set_params(self, params: Any) -> None:
        self._callback.set_params(params)

    def _fenced(self, hook: Any) -> Any:
        def run(*arguments: Any, logs: Any = None) -> None:
            numbers = [each for each in arguments if each is not None and not isinstance(each, dict)]
            logs = next((each for each in arguments if isinstance(each, dict)), logs)
            watched, before = _WatchedLogs(logs or {}), self._steering()
            hook(*numbers, watched)
            self._saw_labels |= watched.saw_labels
            if logs is not None:
                logs.update({key: value for key, value in dict.items(watched) if key not in PRIVATE_FIGURES})
            if self._saw_labels and self._steering() != before:
                self._undo(*before)

        return run

    def _rates(self) -> list[Any]:
        rates = (each.learning_rate for each in inner_optimizers(self.model.optimizer.head))
        return [rate for rate in rates if isinstance(rate, keras.Variable)]

    def _steering(self) -> tuple[bool, list[float]]:
        return self.model.stop_training, [float(rate.numpy()) for rate in self._rates()]

    def _undo(self, stop_training: bool, rates: list[float]) -> None:
        self.model.stop_training = stop_training
        for variable, rate in zip(self._rates(), rates, strict=True):
            variable.assign(rate)
        if not self._warned:
            self._warned = True
            warnings.warn(
                f"{type(self._callback).__name__} read figures that true labels enter, and then stopped "
                "training or set a rate. That would break the guarantee, so it was undone. Give it "
                'monitor="val_private_loss", and read only that.',
                RuntimeWarning,
                stacklevel=2,
            )


def _overrides(callback: keras.callbacks.Callback, hook: str) -> bool:
    return getattr(getattr(callback, hook), "__func__", None) is not getattr(keras.callbacks.Callback, hook)
