"""The losses, as Keras 2 weights, reduces and saves them."""

from typing import Any

import tensorflow as tf
import tf_keras

from tf_labelguard._base import _checks, _compat
from tf_labelguard._base._saving import read_format, with_format
from tf_labelguard.guards import _pipeline
from tf_labelguard.guards._handoff import guard_has_run
from tf_labelguard.guards._loss import LossWrapper, refuse_reports
from tf_labelguard.keras2._layers import register


def _refuse_keras_3_caller(name: str) -> None:
    if _compat.keras_3_caller() is not None:
        raise ValueError(f"lg.keras2.{name} is for Keras 2. In a Keras 3 model, use lg.{name}.")


@register
class WithLabels(LossWrapper, tf_keras.losses.Loss):
    _losses = tf_keras.losses

    def __init__(self, loss: Any) -> None:
        _checks.not_keras_3(loss=loss)
        super().__init__(loss)

    def _check_caller(self) -> None:
        _refuse_keras_3_caller("with_labels")
        if _compat.tape_is_recording() and not guard_has_run():
            raise ValueError(
                "No guard is at work before this wrapped loss, so the gradients give the labels away. If you "
                "called insert_guard, train the model that it returned."
            )

    def value(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> tf.Tensor:
        if isinstance(self.loss, tf_keras.losses.Loss):
            _compat.copy_keras_2_reduction_rule(self, self.loss)
        return super().value(y_true, y_pred, sample_weight)

    def call(self, y_true: Any, y_pred: Any) -> tf.Tensor:
        return super().call(tf.convert_to_tensor(y_true), tf.convert_to_tensor(y_pred))

    def get_config(self) -> dict[str, Any]:
        # Only Keras 2's older form can be read back from all three kinds of file.
        return with_format({"loss": tf_keras.utils.legacy.serialize_keras_object(self.loss)})

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "WithLabels":
        return cls(tf_keras.losses.deserialize(read_format(config)["loss"], use_legacy_format=True))


def with_labels(loss: Any) -> tf_keras.losses.Loss:
    """`lg.with_labels` for Keras 2: the guards in the forward pass before this loss receive its labels.

    Args:
        loss: Anything that Keras 2's `compile` takes as one loss: an instance, a function or a name.

    Example:
        import tf_keras

        partner, head = tf_keras.layers.Dense(8, name="cut"), tf_keras.layers.Dense(1, "sigmoid")
        model = tf_keras.Sequential([tf_keras.Input([4]), partner, lg.keras2.SumKLNoise(), head])
        model.compile("adam", lg.keras2.with_labels("binary_crossentropy"))
    """
    refuse_reports(loss)
    return WithLabels(loss)


@register
class DebiasedCrossentropy(tf_keras.losses.Loss):
    """`lg.DebiasedCrossentropy` for Keras 2, with the same keywords. It takes `randomize_labels`' reports.

    Example:
        import tf_keras

        partner, head = tf_keras.layers.Dense(8, name="cut"), tf_keras.layers.Dense(1, "sigmoid")
        model = tf_keras.Sequential([tf_keras.Input([4]), partner, head])
        model.compile("adam", lg.keras2.DebiasedCrossentropy(epsilon=1))
    """

    def __init__(
        self, *, name: str = "debiased_crossentropy", reduction: str = "auto", **settings: Any
    ) -> None:
        super().__init__(name=name, reduction=reduction)
        self._loss = loss = _pipeline.DebiasedCrossentropy(**settings)
        self.epsilon, self.from_logits, self.negative_rate = (
            loss.epsilon,
            loss.from_logits,
            loss.negative_rate,
        )

    @tf.autograph.experimental.do_not_convert
    def call(self, y_true: Any, y_pred: Any) -> tf.Tensor:
        _refuse_keras_3_caller("DebiasedCrossentropy")
        return self._loss.call(y_true, tf.convert_to_tensor(y_pred))

    def get_config(self) -> dict[str, Any]:
        return {**self._loss.get_config(), **super().get_config()}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "DebiasedCrossentropy":
        return cls(**read_format(config))
