"""Under a guard with a proof, keeps true labels from steering `fit` through its callbacks."""

import contextlib
import contextvars
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras
from keras.callbacks import Callback, History

from tf_labelguard._base._compat import inner_optimizers
from tf_labelguard.guards._keyed_guard import KeyedGuard

_PRIVATE_FIGURES = ("epsilon", "private_loss", "val_private_loss")
_PRIVATE_TWIN = {"loss": "private_loss", "val_loss": "val_private_loss"}
_HARMLESS_KEYS = (*_PRIVATE_FIGURES, "learning_rate")
_HOOKS = [name for name in dir(Callback) if name.startswith(("on_train", "on_test", "on_epoch"))]
_RUN_USERS_CODE = (keras.callbacks.LambdaCallback, keras.callbacks.LearningRateScheduler)
_running: "contextvars.ContextVar[_Fenced | None]" = contextvars.ContextVar("callback", default=None)


def note_true_figures() -> None:
    """The running callback, if any, is reading something that true labels enter."""
    if (callback := _running.get()) is not None:
        callback.saw_labels = True


def may_replace_weights() -> bool:
    """Warns and says no inside a callback that has read true figures."""
    callback = _running.get()
    if callback is None or not callback.saw_labels:
        return True
    callback.warn_once()
    return False


def _steers(callback: Callback) -> bool:
    if isinstance(callback, keras.callbacks.ModelCheckpoint):
        return bool(callback.save_best_only)
    return isinstance(getattr(callback, "monitor", None), str)


def _refuse_threshold(callback: Callback) -> None:
    """The private loss is on another scale, so a figure for the true loss would never be reached."""
    threshold = getattr(callback, "baseline", None)
    if isinstance(callback, keras.callbacks.ModelCheckpoint) and "follows_private_loss" not in vars(callback):
        threshold = callback.best  # After an earlier fit it is that fit's private loss, and no threshold.
    if threshold is not None and math.isfinite(threshold):
        raise ValueError(
            f"{type(callback).__name__} has a threshold for {callback.monitor!r}, which true labels enter. "
            f"It must follow {_PRIVATE_TWIN[callback.monitor]!r}, which is on another scale. Leave the "
            "threshold out, or monitor that figure with a threshold of its own."
        )


def _follow_private_figure(callback: Callback) -> None:
    if callback.monitor in _PRIVATE_TWIN:
        _refuse_threshold(callback)
        callback.monitor, callback.follows_private_loss = _PRIVATE_TWIN[callback.monitor], True
    if callback.monitor not in _PRIVATE_FIGURES:
        raise ValueError(
            f"{type(callback).__name__} steers training by {callback.monitor!r}, which true labels enter, "
            'and that breaks the guarantee. Use monitor="val_private_loss".'
        )
    if callback.monitor.endswith("private_loss") and getattr(callback, "mode", None) == "auto":
        callback.mode = "min"


def _is_keras_own(callback: Callback) -> bool:
    return type(callback).__module__.startswith("keras.") and not isinstance(callback, _RUN_USERS_CODE)


class PrivateFigures(Callback):
    """Runs before the user's callbacks, and logs the figures that no true label enters.

    Attributes:
        means: They stay out of the model's `metrics`, so that `evaluate` returns what the user compiled.
    """

    def __init__(self, guard: KeyedGuard) -> None:
        super().__init__()
        self._guard, self._wants_validation = guard, False
        self.means = {name: keras.metrics.Mean() for name in _PRIVATE_TWIN.values()}

    @contextlib.contextmanager
    def during_fit(self, callbacks: Sequence[Callback]) -> Iterator[list[Callback]]:
        """Yields the callbacks to run. Those that follow the loss follow the private loss meanwhile."""
        for callback in callbacks:
            if isinstance(callback, keras.callbacks.TerminateOnNaN) or getattr(
                callback, "steered_by_labels", False
            ):
                raise ValueError(
                    f"{type(callback).__name__} would end training at a step that true labels decide, which "
                    "breaks the guarantee. Leave out TerminateOnNaN, and a monitor's on_breach='stop', and "
                    "look at the figures afterwards."
                )
        steering = [*filter(_steers, callbacks)]
        histories = [each for each in callbacks if isinstance(each, History)]
        with self._guard.during_fit(), contextlib.ExitStack() as restore:
            for callback in steering:
                restore.callback(setattr, callback, "monitor", callback.monitor)
                _follow_private_figure(callback)
            self._wants_validation = any(each.monitor == "val_private_loss" for each in steering)
            yield [self, *(each if _is_keras_own(each) else _Fenced(each, histories) for each in callbacks)]

    def validates(self, callbacks: keras.callbacks.CallbackList | None) -> bool:
        """Whether `evaluate` with these is the validation of a `fit` that needs the private loss."""
        return self._wants_validation and self in getattr(callbacks, "callbacks", ())

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        for mean in self.means.values():
            mean.reset_state()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        logs.update(self._guard.end_epoch())
        logs.update({name: float(mean.result()) for name, mean in self.means.items() if mean.count.numpy()})


class _WatchedLogs(dict[str, Any]):
    """Notes whether a figure that true labels enter was read."""

    def __getitem__(self, key: str) -> Any:
        if key not in _HARMLESS_KEYS:
            note_true_figures()
        return super().__getitem__(key)

    def __iter__(self) -> Iterator[str]:
        return super().__iter__()  # With this, `dict(logs)` and `**logs` go through `__getitem__`.

    # Unlike a dict's own, so do these.
    get, items, values = Mapping.get, Mapping.items, Mapping.values  # type: ignore[assignment]

    def copy(self) -> dict[str, Any]:
        return dict(self)


@contextlib.contextmanager
def _watching(history: History) -> Iterator[None]:
    plain = history.history
    history.history = _WatchedLogs(dict.items(plain))
    try:
        yield
    finally:
        plain.update(dict.items(history.history))
        history.history = plain


class _Fenced(Callback):
    """Runs a user's callback, which may read true figures or steer training, but not both.

    An error would itself end training at a step that true labels chose, so the steering is undone instead.
    """

    def __init__(self, callback: Callback, histories: list[History]) -> None:
        super().__init__()
        self._callback, self._histories, self._warned = callback, histories, False
        self.saw_labels = hasattr(callback, "steered_by_labels")  # The monitor sees them without the logs.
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
            with contextlib.ExitStack() as stack:
                for history in filter(None, {*self._histories, getattr(self.model, "history", None)}):
                    stack.enter_context(_watching(history))
                stack.callback(_running.reset, _running.set(self))
                hook(*numbers, watched)
            if logs is not None:
                logs.update({key: value for key, value in dict.items(watched) if key not in _PRIVATE_FIGURES})
            if self.saw_labels and self._steering() != before:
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
        self.warn_once()

    def warn_once(self) -> None:
        if not self._warned:
            self._warned = True
            warnings.warn(
                f"{type(self._callback).__name__} read figures that true labels enter, and then stopped "
                "training, set a rate or put back weights. That would break the guarantee, so it was undone. "
                'Give it monitor="val_private_loss", and read only that.',
                RuntimeWarning,
                stacklevel=2,
            )


def _overrides(callback: Callback, hook: str) -> bool:
    return getattr(getattr(callback, hook), "__func__", None) is not getattr(Callback, hook)
