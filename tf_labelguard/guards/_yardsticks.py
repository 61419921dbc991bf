"""The yardsticks to compare real guards with: no guard, no gradient, and plain noise."""

from typing import Any

import tensorflow as tf

from tf_labelguard._base import _checks
from tf_labelguard._base._saving import register
from tf_labelguard.guards._noise_guard import NoiseGuard
from tf_labelguard.ops._batch import Guarded, double


@register
class LeakageTap(NoiseGuard):
    """Marks the cut for `LeakageMonitor`, and protects nothing: gradients pass through unchanged.

    Example:
        partner, head = keras.layers.Dense(8), keras.layers.Dense(1)
        model = keras.Sequential([keras.Input([4]), partner, lg.LeakageTap(), head])
        model.compile("adam", lg.with_labels(keras.losses.BinaryCrossentropy(from_logits=True)))
    """

    def __init__(self, *, path: str = "auto", **kwargs: Any) -> None:
        super().__init__(enabled=False, path=path, seed=None, **kwargs)

    def get_config(self) -> dict[str, Any]:
        return {name: value for name, value in super().get_config().items() if name != "enabled"}


@register
class SendZeros(NoiseGuard):
    """Sends no gradient, so the partner's half stays as it began."""

    _needs_labels = False

    def _describe(self) -> str:
        return "zeros in place of the gradient"

    def _perturb(
        self, rows: tf.Tensor, labels: Any, loss: Any, key: tf.Tensor, memory: tf.Tensor, path: str
    ) -> Guarded:
        return Guarded(tf.zeros_like(rows), memory, double([0, 0, 0]))


@register
class IsotropicNoise(NoiseGuard):
    """The same Gaussian noise in every direction, with `power` times the clean gradient's power."""

    _needs_labels = False

    def __init__(self, power: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.power = _checks.number("power", power)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "power": self.power}

    def perturb(self, gradients: tf.Tensor, labels: tf.Tensor | None) -> tf.Tensor:
        deviation = tf.sqrt(self.power * tf.reduce_mean(tf.square(gradients)))
        return gradients + deviation * self.normal_like(gradients)
