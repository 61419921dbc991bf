"""The loss wrapper that hands labels to the guards."""

from types import ModuleType
from typing import Any

import keras
import tensorflow as tf

from tf_labelguard._base import _checks, _compat
from tf_labelguard._base._saving import read_format, register, require_tensorflow, with_format
from tf_labelguard.guards import _handoff, _routes

_BINARY = ("binary_crossentropy", "binary_focal_crossentropy")
_ON_PROBABILITIES = ("binary_crossentropy", "categorical_crossentropy", "sparse_categorical_crossentropy")


class LossWrapper:
    """All that the wrapper does in either Keras. A subclass also derives from that Keras's `Loss`."""

    _losses: ModuleType  # That Keras's `losses` module.

    def __init__(self, loss: Any) -> None:
        if loss is None or isinstance(loss, list | tuple):
            raise ValueError(
                "with_labels takes one loss. On several outputs, wrap that of the label to protect."
            )
        loss = self._losses.get(loss)
        self.loss: Any = loss.loss if isinstance(loss, LossWrapper) else loss
        self._losses.Loss.__init__(
            self,
            name=getattr(self.loss, "name", getattr(self.loss, "__name__", None)),
            reduction=getattr(self.loss, "reduction", "sum_over_batch_size"),
        )

    def _check_caller(self) -> None:
        """The other Keras would take this loss for a function, and weight its mean in place of its rows."""
        raise NotImplementedError

    @tf.autograph.experimental.do_not_convert
    def __call__(self, y_true: Any, y_pred: tf.Tensor, sample_weight: tf.Tensor | None = None) -> tf.Tensor:
        self._check_caller()
        _routes.refuse_unused_guards(y_pred)
        value = self.value(y_true, y_pred, sample_weight)
        return _handoff.offer(self.inputs(y_true, y_pred, weighted=sample_weight is not None), value)

    def value(self, y_true: Any, y_pred: tf.Tensor, sample_weight: tf.Tensor | None = None) -> tf.Tensor:
        # A plain function gets Keras's weighting and reduction from the base class.
        whole = isinstance(self.loss, self._losses.Loss)
        return (self.loss if whole else self._reduced)(y_true, y_pred, sample_weight)

    def _reduced(self, y_true: Any, y_pred: tf.Tensor, sample_weight: tf.Tensor | None) -> tf.Tensor:
        return self._losses.Loss.__call__(self, y_true, y_pred, sample_weight)

    def inputs(self, y_true: Any, y_pred: tf.Tensor, *, weighted: bool) -> _handoff.LossInputs:
        def probabilities() -> tf.Tensor | None:
            # Under weights, a prediction no longer tells how long its row's gradient is.
            return None if weighted else self._probabilities(y_pred)

        is_entropy = getattr(self.loss, "fn", self.loss) in self._functions(_ON_PROBABILITIES)
        is_plain = is_entropy and not self._setting("label_smoothing")
        return _handoff.LossInputs(y_true, probabilities, is_plain)

    def _setting(self, name: str) -> Any:
        return self.loss.get_config().get(name) if isinstance(self.loss, self._losses.Loss) else None

    @property
    def from_logits(self) -> bool | None:
        return getattr(
            self.loss, "from_logits", False if self.loss in self._functions(_ON_PROBABILITIES) else None
        )

    @property
    def binary(self) -> bool | None:
        """Whether each column is its own yes-or-no task, if the loss says."""
        function = getattr(self.loss, "fn", self.loss)
        if function in self._functions(_BINARY):
            return True
        return False if function in self._functions(_ON_PROBABILITIES) else None

    def _functions(self, names: tuple[str, ...]) -> list[Any]:
        return [getattr(self._losses, name) for name in names]

    def call(self, y_true: tf.Tensor, y_pred: tf.Tensor) -> tf.Tensor:
        if y_true.shape.rank == 1 and y_pred.shape[1:] == [1]:
            y_true = y_true[:, None]
        elif y_pred.shape.rank == 1 and y_true.shape[1:] == [1]:
            y_pred = y_pred[:, None]
        return self.loss(y_true, y_pred)

    def _probabilities(self, y_pred: tf.Tensor) -> tf.Tensor | None:
        """Each row's predicted chance of being positive, if the loss says what `y_pred` means."""
        if (from_logits := self.from_logits) is None:
            return None
        scores = tf.cast(y_pred, tf.float32)
        if scores.shape[1:] == [2]:
            return tf.nn.softmax(scores)[:, 1] if from_logits else scores[:, 1]
        return tf.sigmoid(scores) if from_logits else scores


@register
class WithLabels(LossWrapper, keras.losses.Loss):
    _losses = keras.losses

    def __init__(self, loss: Any) -> None:
        require_tensorflow()
        _checks.not_keras_2(loss=loss)
        super().__init__(loss)

    def _check_caller(self) -> None:
        if _compat.keras_2_caller() is not None:
            raise ValueError("lg.with_labels is for Keras 3. In a Keras 2 model, use lg.keras2.with_labels.")

    def get_config(self) -> dict[str, Any]:
        return with_format({"loss": keras.saving.serialize_keras_object(self.loss)})

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "WithLabels":
        return cls(keras.saving.deserialize_keras_object(read_format(config)["loss"]))


def with_labels(loss: Any) -> keras.losses.Loss:
    """Wraps a loss so that the guards in the forward pass before it receive its labels.

    The loss's value is unchanged. On a model with several outputs, wrap only the loss of the label to
    protect; the other labels stay exposed.

    Args:
        loss: Anything that `Model.compile` takes as one loss: an instance, a function or a name.

    Example:
        partner, head = keras.layers.Dense(8, "relu"), keras.layers.Dense(1)
        model = keras.Sequential([keras.Input([4]), partner, lg.SumKLNoise(), head])
        model.compile("adam", lg.with_labels(keras.losses.BinaryCrossentropy(from_logits=True)))
    """
    refuse_reports(loss)
    return WithLabels(loss)


def refuse_reports(loss: Any) -> None:
    if type(loss).__name__ == "DebiasedCrossentropy":  # Of either Keras.
        raise ValueError(
            "DebiasedCrossentropy takes randomised labels, which need no guard. A monitor would score those, "
            "and say nothing of the true labels. Compile with the loss itself, and leave out the monitor."
        )
