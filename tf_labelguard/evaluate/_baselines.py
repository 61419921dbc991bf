"""Two yardsticks for the real guards. They are for the comparison only."""

from typing import Any

import numpy as np
import tensorflow as tf

from tf_labelguard.layers.internal import NoiseGuard
from tf_labelguard.ops.internal import Guarded, double


class _Baseline(NoiseGuard):
    def __init__(self) -> None:
        super().__init__(enabled=True, path="auto", seed=None)

    def _memory_size(self, width: int) -> int:
        return 0


class SendZeros(_Baseline):
    def _perturb(
        self, rows: tf.Tensor, labels: Any, claim: Any, key: tf.Tensor, memory: tf.Tensor, path: str
    ) -> Guarded:
        return Guarded(tf.zeros_like(rows), memory, double([0, 0, 0]))


class IsotropicNoise(_Baseline):
    """The same Gaussian noise in every direction, with `power` times the clean gradient's power."""

    def __init__(self, power: float) -> None:
        super().__init__()
        self.power = power

    def _perturb(
        self, rows: tf.Tensor, labels: Any, claim: Any, key: tf.Tensor, memory: tf.Tensor, path: str
    ) -> Guarded:
        noise = tf.random.normal(tf.shape(rows)) * tf.sqrt(self.power * tf.reduce_mean(tf.square(rows)))
        return Guarded(rows + noise, memory, double([self.power, np.nan, 0]))
