"""The sumKL guard."""

import math
from collections.abc import Mapping, MutableMapping
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from tf_labelguard._base import _checks
from tf_labelguard._base._saving import register
from tf_labelguard.guards._handoff import LossInputs
from tf_labelguard.guards._noise_guard import NoiseGuard
from tf_labelguard.guards._passes import Passes
from tf_labelguard.ops import _class_memory, _preset_noise, _sum_kl
from tf_labelguard.ops._batch import Guarded, double
from tf_labelguard.privacy._statement import PrivacyStatement

_PASSES, _TOTAL = "guard/passes", "sum_kl_spent"


def auc_bound(sum_kl: float) -> float:
    """The published bound on any attack's AUC."""
    return 0.5 + math.sqrt(sum_kl) / 2 - sum_kl / 8 if sum_kl < 4 else 1.0


@register
class SumKLNoise(NoiseGuard):
    """Adds Gaussian noise to the gradient, so that positive and negative rows look alike.

    `sum_kl` limits `KL(pos || neg) + KL(neg || pos)` over the whole training, and each pass gets its share.
    The published bound on an attack's AUC is then `1/2 + sqrt(sum_kl)/2 - sum_kl/8`, or 0.68 by default.
    Going forward the layer is the identity. It has no proof, because the head learns true labels.

    Labels come from a loss wrapped in `with_labels`, or from the call: `layer(x, labels=y)`.

    Args:
        sum_kl: The divergence over all sightings of a row, 0.16 by default. Smaller is safer.
        passes: How often a row is sent. `fit` counts this itself where it can, and takes the larger number.
            A custom loop is one pass unless it is given.
        error_bound: The same target as the attacker's least error rate L: `sum_kl = (2 - 4L)^2`.
        power_scale: In place of a target, each pass's noise power, as a multiple of the squared distance
            between the class means.
        noise_floor: Selects the published method, in which each batch meets the target by itself and no row
            is clipped. It is the variance added in every direction, as a multiple of the larger class
            variance. The paper's is 0, which gives every label away to the residual attack.
        **kwargs: `enabled`, `path`, `seed` and `distance_correlation`, as for `Guard`.

    Example:
        partner, head = keras.layers.Dense(8, "relu"), keras.layers.Dense(1)
        model = keras.Sequential([keras.Input([4]), partner, lg.SumKLNoise(sum_kl=0.16), head])
        model.compile("adam", lg.with_labels(keras.losses.BinaryCrossentropy(from_logits=True)))
        x = np.random.default_rng(0).normal(size=(256, 4))
        model.fit(x, x[:, 0] > 1, batch_size=256)
    """

    _remedy = "Lower sum_kl, or use a guard with a proof."

    def __init__(
        self,
        *,
        sum_kl: float | None = None,
        passes: int | None = None,
        error_bound: float | None = None,
        power_scale: float | None = None,
        noise_floor: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._settings = _sum_kl.SumKLSettings(sum_kl, error_bound, power_scale, noise_floor)
        self.passes = None if passes is None else _checks.count("passes", passes)
        has_total = noise_floor is None and power_scale is None
        if passes is not None and not has_total:
            raise ValueError(
                "noise_floor and power_scale set each pass's noise, so leave out them or passes."
            )
        self._passes = Passes(self._settings.sum_kl, self.passes) if has_total and self.enabled else None
        self._pools_replicas = noise_floor is not None

    @property
    def sum_kl(self) -> float | None:
        return self._settings.sum_kl or None

    @property
    def power_scale(self) -> float | None:
        return self._settings.power_scale or None

    @property
    def noise_floor(self) -> float | None:
        return self._settings.noise_floor

    def plan_passes(self, passes: int) -> None:
        """Says that a training begins in which each row is sent this often. `fit` does so itself."""
        if self._passes is not None:
            self._passes.plan(_checks.count("passes", passes))
            self._passes.charge(passes)

    def privacy_statement(self, *, positive_rate: float | None = None) -> PrivacyStatement:
        statement = super().privacy_statement(positive_rate=positive_rate)
        if self._passes is None or (total := self._passes.total) == math.inf:
            return statement
        total = round(total, 12)  # The shares of one training add up to its sum_kl.
        return replace(statement, sum_kl=total, max_auc=auc_bound(total))

    def running_state(self) -> dict[str, np.ndarray]:
        return super().running_state() | ({} if self._passes is None else {_PASSES: self._passes.state()})

    def restore_running_state(self, state: Mapping[str, np.ndarray]) -> None:
        super().restore_running_state(state)
        if self._passes is not None and _PASSES in state:
            self._passes.restore(state[_PASSES])
        elif self._passes is not None:
            self._passes.raise_total_to(math.inf)

    def save_own_variables(self, store: MutableMapping[str, Any]) -> None:
        if self._passes is not None:
            store[_TOTAL] = np.array(self._passes.total)

    def load_own_variables(self, store: Mapping[str, Any]) -> None:
        """Going back to earlier weights does not take back what the partner has seen."""
        if self._passes is not None:
            is_counted = _TOTAL in list(store.keys())
            self._passes.raise_total_to(float(np.asarray(store[_TOTAL])) if is_counted else math.inf)

    def get_config(self) -> dict[str, Any]:
        own = {"sum_kl": self.sum_kl, "power_scale": self.power_scale, "noise_floor": self.noise_floor}
        return {**super().get_config(), **own, "passes": self.passes}

    def remedy(self, attack: str) -> str:
        if (
            self.enabled
            and self.noise_floor is not None
            and attack in ("crafted", "level", "residual", "probe")
        ):
            return "Leave out noise_floor, so that the noise is set beforehand and rows are clipped to it."
        return super().remedy(attack)

    def _known_leaks(self) -> tuple[str, ...]:
        if self.noise_floor is not None:
            return ("With noise_floor given, the noise averages away over passes, and crafted rows show.",)
        if self._passes is None:
            return ("With power_scale given, the noise averages away over passes.",)
        if self._passes.total == math.inf:
            return ("The model was trained before with no count of sumKL, so its total is not known.",)
        return ("One pass holds each row once. A custom loop makes as many as passes= says, or one.",)

    def _describe(self) -> str:
        strength = f"sumKL {self.sum_kl:g}" if self.sum_kl else f"power_scale {self.power_scale:g}"
        return f"Gaussian noise on the gradient, at {strength} a {'training' if self._passes else 'pass'}"

    def _memory_size(self, width: int | None) -> int:
        if self.noise_floor is None:
            return _preset_noise.memory_size(width or 0)
        return 0 if width is None else _class_memory.memory_size(width)

    def _perturb(
        self,
        rows: tf.Tensor,
        labels: tf.Tensor,
        loss: LossInputs,
        key: tf.Tensor,
        memory: tf.Tensor,
        path: str,
    ) -> Guarded:
        if self.noise_floor is None:
            if self._passes is None:
                share = double(1 / self._settings.power_scale)
            else:
                share = self._passes.share_for_step() / loss.guard_calls
            return _preset_noise.guard(rows, labels, _predictions(loss, rows), share, key, memory, path)
        if rows.shape[1] is not None:
            return _sum_kl.guard(rows, labels, self._settings, key, memory, path)
        # No class mean carries over between batches of different widths.
        cold = tf.zeros([_class_memory.memory_size(tf.shape(rows)[1])], tf.float64)
        return _sum_kl.guard(rows, labels, self._settings, key, cold, path)._replace(memory=memory)


def _predictions(loss: LossInputs, rows: tf.Tensor) -> tf.Tensor | None:
    """Each row's chance of being positive, if that tells how long its gradient is."""
    if not loss.is_plain or (predictions := loss.probabilities()) is None:
        return None
    predictions = tf.reshape(predictions, tf.shape(rows)[:1])
    # Another loss adds a part that is long even where this one's prediction is right.
    return predictions if loss.is_alone else 0.2 + 0.6 * predictions
