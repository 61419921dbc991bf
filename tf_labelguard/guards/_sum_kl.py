"""The sumKL guard."""

from typing import Any

import tensorflow as tf

from tf_labelguard._base._saving import register
from tf_labelguard.guards._noise_guard import NoiseGuard
from tf_labelguard.ops._batch import Guarded
from tf_labelguard.ops._class_memory import memory_size as class_memory_size
from tf_labelguard.ops._known_leaks import sum_kl_leaks
from tf_labelguard.ops._sum_kl import SumKLSettings
from tf_labelguard.ops._sum_kl import guard as guard_sum_kl


@register
class SumKLNoise(NoiseGuard):
    """Adds Gaussian noise to the gradient, so that positive and negative rows look alike.

    Each batch gets the least noise that brings `KL(pos || neg) + KL(neg || pos)`, between Gaussian models
    of the two classes, down to `sum_kl`. Going forward the layer is the identity. It stops the cheap
    attacks on one pass. It has no proof, and its noise averages away over epochs.

    Labels come from a loss wrapped in `with_labels`, or from the call: `layer(x, labels=y)`.

    Args:
        sum_kl: The target divergence, 0.16 by default. Smaller is safer.
        error_bound: The same target as the attacker's least error rate L: `sum_kl = (2 - 4L)^2`.
        power_scale: In place of a target, a fixed noise power, as a multiple of the squared distance
            between the class means.
        noise_floor: Variance added in every direction, as a multiple of the larger class variance. 0 is
            the published method, which gives every label away to the residual attack. By default the
            floor also follows the gap between the classes, and rows that would stand out from the noise
            are clipped. A number turns both off, and a partner who crafts embeddings then reads labels.
        distance_correlation: The weight of a penalty on what the cut itself tells of the label. With
            `labels=` it is added to the layer's `losses`.
        enabled: False passes the gradient on untouched.
        path: "auto", "native" or "portable".
        seed: Makes the noise predictable, so only for tests and experiments. It is never saved.

    Example:
        partner, head = keras.layers.Dense(8, "relu"), keras.layers.Dense(1)
        model = keras.Sequential([keras.Input([4]), partner, lg.SumKLNoise(sum_kl=0.16), head])
        model.compile("adam", lg.with_labels(keras.losses.BinaryCrossentropy(from_logits=True)))
        x = np.random.default_rng(0).normal(size=(256, 4))
        model.fit(x, x[:, 0] > 1, batch_size=256)
    """

    def __init__(
        self,
        *,
        sum_kl: float | None = None,
        error_bound: float | None = None,
        power_scale: float | None = None,
        noise_floor: float | None = None,
        distance_correlation: float = 0.0,
        enabled: bool = True,
        path: str = "auto",
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            enabled=enabled, path=path, seed=seed, distance_correlation=distance_correlation, **kwargs
        )
        self._settings = SumKLSettings.checked(sum_kl, error_bound, power_scale, noise_floor)

    @property
    def sum_kl(self) -> float | None:
        return self._settings.sum_kl or None

    @property
    def power_scale(self) -> float | None:
        return self._settings.power_scale or None

    @property
    def noise_floor(self) -> float | None:
        return self._settings.noise_floor

    def get_config(self) -> dict[str, Any]:
        own = {"sum_kl": self.sum_kl, "power_scale": self.power_scale, "noise_floor": self.noise_floor}
        return {**super().get_config(), **own}

    def remedy(self, attack: str) -> str:
        if not self.enabled:
            return super().remedy(attack)
        if attack == "crafted" and self.noise_floor is not None:
            return "Leave out noise_floor, so that rows which stand out are clipped, or use LabelDP."
        if attack in ("residual", "probe") and self.noise_floor is not None:
            return "Leave out noise_floor, or raise it."
        return "Lower sum_kl, or use LabelDP."

    def _known_leaks(self) -> tuple[str, ...]:
        return sum_kl_leaks(self._settings)

    def _describe(self) -> str:
        strength = f"sumKL {self.sum_kl:g}" if self.sum_kl else f"power_scale {self.power_scale:g}"
        return f"Gaussian noise on the gradient, at {strength}"

    def _memory_size(self, width: int) -> int:
        return class_memory_size(width)

    def _perturb(
        self, rows: tf.Tensor, labels: Any, claim: Any, key: tf.Tensor, memory: tf.Tensor, path: str
    ) -> Guarded:
        return guard_sum_kl(rows, labels, self._settings, key, memory, path)
