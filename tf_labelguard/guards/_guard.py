"""The interface of every guard."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_labelguard._base import _checks, _compat
from tf_labelguard._base._saving import read_format, require_tensorflow, with_format
from tf_labelguard.guards._step_parts import Batches, Boundary, Crossing, HeadPass, Reply, RowNames, Target
from tf_labelguard.ops._cell import PerReplica
from tf_labelguard.ops._errors import StepErrors
from tf_labelguard.ops._keys import check_seed
from tf_labelguard.ops._path import PATHS, active_path
from tf_labelguard.privacy._statement import PrivacyStatement

_BARE = (
    "The guard is a bare layer, and sees only the tensors that it is called on. Nothing else of the "
    "partner's reaches a loss; lg.protect would check that."
)
_SEEDED = "The partner does not know the seed. With seed= the noise is predictable, so it is not secret."


@dataclass(eq=False)
class _Runtime:
    """State that Keras must neither track nor save."""

    seed: int | None
    cells: PerReplica = field(default_factory=PerReplica)
    observers: list[Callable[[Crossing], None]] = field(default_factory=list)
    errors: StepErrors = field(default_factory=StepErrors)
    last_path: str | None = None
    boundary: Boundary | None = None  # Of a model that the library took apart.
    trial_scores: list[tf.Tensor] = field(default_factory=list)
    bare_tensors: dict[str, tf.TensorSpec] = field(default_factory=dict)


class Guard(keras.layers.Layer):
    """What stands between the labels and the partner. To write your own, subclass `NoiseGuard`.

    The training step calls `connect` once. For each batch it calls `admit`, runs the served head, and calls
    `reply`. The partner receives what `reply` returns, and nothing else.

    Args:
        enabled: False passes the gradient on untouched.
        path: "auto", "native" or "portable".
        seed: Makes the noise predictable, so only for tests and experiments. It is never saved.
        distance_correlation: The weight of a penalty on what the cut itself tells of the label. A bare
            layer that is given `labels=` adds it to its `losses`.
    """

    _remedy = "Choose a stronger setting, or use label DP."

    def __init__(
        self,
        *,
        enabled: bool = True,
        path: str = "auto",
        seed: int | None = None,
        distance_correlation: float = 0.0,
        **kwargs: Any,
    ) -> None:
        require_tensorflow()
        super().__init__(**{**kwargs, "autocast": False})
        if not isinstance(enabled, bool):
            raise ValueError(f"enabled must be True or False, but is {enabled!r}.")
        self.enabled = enabled
        self.distance_correlation = _checks.number("distance_correlation", distance_correlation, zero=True)
        self._wanted_path = _checks.choice("path", path, PATHS)
        self.supports_masking = True
        self._runtime = _Runtime(check_seed(seed))

    @tf.autograph.experimental.do_not_convert
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        refuse_keras_2_call(self, (args, kwargs))
        return super().__call__(*args, **kwargs)

    @property
    def has_proof(self) -> bool:
        """Whether a theorem bounds the leak. True labels may then steer no part of training."""
        return False

    @property
    def needs_groups(self) -> bool:
        """Whether it counts by the partner's groups, and so must be shown all training rows in `prepare`."""
        return False

    @property
    def last_path(self) -> str | None:
        """The path of the latest backward pass to be traced or run eagerly: "native" or "portable"."""
        return self._runtime.last_path

    @property
    def shareable_head(self) -> keras.layers.Layer | None:
        """A head that the partner may keep at no further cost, if the guard trains one."""
        return None

    def connect(self, boundary: Boundary) -> None:
        self._runtime.boundary = boundary
        self.built = True

    def prepare(self, batches: Batches) -> None:
        """Shows all training rows to a guard that must see them before the first step."""

    def plan_passes(self, passes: int) -> None:
        """Says that a training begins in which each row is sent this often. `fit` does so itself."""

    def check_targets(self, targets: Sequence[Target]) -> None:
        """Raises if this guard cannot protect all the labels that are not public."""

    def admit(self, targets: Sequence[Target], row_names: RowNames) -> Any:
        """Checks a batch's labels and pays for them, outside XLA. Returns the tensors that `reply` needs."""
        return ()

    def reply(self, head: HeadPass) -> Reply:
        raise NotImplementedError(f"{type(self).__name__} must implement reply, or subclass lg.NoiseGuard.")

    def check(self) -> None:
        """Raises the error of a step that ran under XLA, which cannot raise. `fit` calls this itself."""
        self._runtime.errors.raise_first()

    def collecting_errors(self) -> contextlib.AbstractContextManager[list[tf.Operation]]:
        """Checks that are traced inside are this guard's to raise. It yields their ops."""
        return self._runtime.errors.collecting()

    def remedy(self, attack: str) -> str:
        """What to do when this attack reads too much."""
        if not self.enabled:
            return "This cut has no guard. Use lg.protect, or put SumKLNoise() there."
        return self._remedy

    def privacy_statement(self, *, positive_rate: float | None = None) -> PrivacyStatement:
        """What this guard guarantees so far, and on which assumptions."""
        boundary = self._runtime.boundary or Boundary(self._runtime.bare_tensors)
        assumptions = [] if self._runtime.boundary else [_BARE]
        if self._runtime.seed is not None:
            assumptions.append(_SEEDED)
        if not self.enabled:
            assumptions = ["There is no guard, so the gradient gives every label away."]
        elif not self.has_proof:
            assumptions.append("There is no proof. The guard is judged by the attacks that we know.")
            assumptions += self._known_leaks()
        return PrivacyStatement(
            mechanism=self._describe() if self.enabled else "none",
            positive_rate=positive_rate,
            tensors=tuple(f"{name} {_shape_text(spec)}" for name, spec in boundary.tensors.items()),
            inputs=(*boundary.partner_inputs, *boundary.own_inputs),
            public=tuple(boundary.public),
            assumptions=tuple(assumptions),
        )

    def add_observer(self, observer: Callable[[Crossing], None]) -> None:
        """`observer` is called with each `Crossing` as a step is traced, or run eagerly."""
        self._runtime.observers.append(observer)

    def remove_observer(self, observer: Callable[[Crossing], None]) -> None:
        self._runtime.observers.remove(observer)

    def running_state(self) -> dict[str, np.ndarray]:
        """One replica's running statistics and a seeded stream's place, which no Keras file holds."""
        return {}

    def restore_running_state(self, state: Mapping[str, np.ndarray]) -> None:
        """Continues from what `running_state` returned."""

    def get_config(self) -> dict[str, Any]:
        # No seed: a reloaded model draws secret noise.
        config = keras.layers.Layer.get_config(self)
        kept = {name: config[name] for name in ("name", "trainable", "dtype") if name in config}
        if self.distance_correlation:
            kept["distance_correlation"] = self.distance_correlation
        return with_format({**kept, "enabled": self.enabled, "path": self._wanted_path})

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Guard":
        return cls(**read_format(config))

    def _describe(self) -> str:
        return type(self).__name__

    def _known_leaks(self) -> tuple[str, ...]:
        """What a guard without a proof is known to let through, a sentence or two for each."""
        return ()

    def _choose_path(self) -> str:
        self._runtime.last_path = path = active_path(self._wanted_path)
        return path


@tf.autograph.experimental.do_not_convert
def refuse_keras_2_call(layer: keras.layers.Layer, inputs: Any) -> None:
    """Raises if the Keras 3 layer is called on Keras 2's symbolic tensors, or by a Keras 2 layer."""
    name, caller = type(layer).__name__, _compat.keras_2_caller()
    _checks.not_keras_2(**{f"The input of lg.{name}": inputs, f"The model around lg.{name}": caller})


def _shape_text(spec: tf.TensorSpec) -> str:
    sizes = ", ".join(["rows", *("any" if size is None else str(size) for size in spec.shape[1:])])
    return f"({sizes}) {spec.dtype.name}"
