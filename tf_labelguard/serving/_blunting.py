"""Serving less than a model's exact probabilities."""

from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from tf_labelguard._base import _checks


@dataclass(frozen=True)
class Blunting:
    decimals: int | None
    label_only: bool

    def __post_init__(self) -> None:
        if self.decimals is not None and _checks.count("decimals", self.decimals, least=0) > 30:
            raise ValueError(f"decimals must be at most 30, but is {self.decimals}.")

    def __bool__(self) -> bool:
        return self.decimals is not None or self.label_only

    def _picks_a_class(self, scores: tf.Tensor | np.ndarray) -> bool:
        return self.label_only and len(scores.shape) == 2 and (scores.shape[1] or 1) > 1

    @property
    def _scale(self) -> float:
        return 1.0 if self.label_only else float(10 ** (self.decimals or 0))

    def apply(self, scores: tf.Tensor) -> tf.Tensor:
        if not self:
            return scores
        if self._picks_a_class(scores):
            return tf.one_hot(tf.argmax(scores, 1), scores.shape[1])
        return tf.round(scores * self._scale) / self._scale

    def agrees(self, served: np.ndarray, exact: np.ndarray, tolerance: float) -> bool:
        """Whether `served` is what `apply` gives for some scores within `tolerance` of `exact`."""
        if self._picks_a_class(exact):
            return bool(np.all((served * exact).sum(1) >= exact.max(1) - tolerance))
        rounding = 0.5 / self._scale if self else 0
        return bool(np.isfinite(exact).all() and np.allclose(served, exact, tolerance, tolerance + rounding))
