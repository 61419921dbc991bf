"""The base of the guards: an identity going forward, a mechanism going backward."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tf_labelguard import _checks
from tf_labelguard._saving import read_format, require_tensorflow, with_format
from tf_labelguard.layers import _handoff
from tf_labelguard.ops.internal import (
    PATHS,
    Cell,
    Guarded,
    KeyStream,
    PerReplica,
    active_path,
    as_rows,
    binary_labels,
    check_seed,
    distance_correlation_penalty,
    replica_count,
    secret_key,
    seeded_words,
    shaped_like,
)

_WIDEST = 2**20
_TRACED_FOR_INFERENCE = (
    "This graph was traced for inference, so it has no label guard and must not be trained. "
    "Call the Keras model with training=True. To resume training, load a .keras file, not an export."
)


class Crossing(NamedTuple):
    """What crossed the cut in one step, as rows. Only the monitor and the evaluation see it."""

    embeddings: tf.Tensor
    clean: tf.Tensor
    sent: tf.Tensor
    labels: tf.Tensor
    report: tf.Tensor
    path: str
    use: int
    # The rows that the other label would have sent: [if negative, if positive]. Only LabelDP knows them.
    candidates: Callable[[], list[tf.Tensor]] | None = None


@dataclass(eq=False)
class _Runtime:
    """State that Keras must neither track nor save."""

    seed: int | None
    cells: PerReplica = field(default_factory=PerReplica)
    observers: list[Callable[[Crossing], None]] = field(default_factory=list)
    last_path: str | None = None


class Guard(keras.layers.Layer):
    def __init__(
        self, *, enabled: bool, path: str, seed: int | None, distance_correlation: float = 0.0, **kwargs: Any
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

    @property
    def last_path(self) -> str | None:
        """The path of the latest backward pass to be traced or run eagerly: "native" or "portable"."""
        return self._runtime.last_path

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

    def _will_train(self, training: Any) -> bool:
        # `training` alone would fail open in a loop or a subclassed model that does not pass it.
        return tf.is_tensor(training) or bool(training) or _handoff.tape_is_recording()

    def _for_inference(self, inputs: tf.Tensor) -> tf.Tensor:
        """A stock identity op that exports, and whose gradient is an error."""
        if tf.executing_eagerly():
            return inputs
        return tf.raw_ops.PreventGradient(input=inputs, message=_TRACED_FOR_INFERENCE)

    def _choose_path(self) -> str:
        self._runtime.last_path = path = active_path(self._wanted_path)
        return path

    def _running_state(self) -> dict[str, np.ndarray]:
        """One replica's running statistics and a seeded stream's place, which no Keras file holds."""
        state = {}
        for name, made in self._runtime.cells.items():
            if name == "key":
                state["guard/draws"] = made.counter.read().numpy()
            elif isinstance(made, Cell):
                state["guard/memory/{}/{}".format(*name)] = made.read().numpy()
        return state

    def _restore_running_state(self, state: Mapping[str, np.ndarray]) -> None:
        for name, value in state.items():
            if name == "guard/draws" and self._runtime.seed is not None:
                self._seeded_stream(self._runtime.seed).counter.write(value)
            elif name.startswith("guard/memory/"):
                place = tuple(map(int, name.split("/")[2:]))
                self._runtime.cells.get(place, functools.partial(Cell, value)).write(value)

    def _seeded_stream(self, seed: int) -> Any:
        return self._runtime.cells.get("key", lambda: KeyStream(seeded_words(seed)))

    def _key(self, path: str) -> tf.Tensor:
        seed = self._runtime.seed
        if seed is None:
            return secret_key(path)
        return self._seeded_stream(seed).draw()


class NoiseGuard(Guard):
    """A guard that changes the gradient which reaches it."""

    _needs_labels = True

    def _choose_path(self) -> str:
        if not self.enabled or replica_count() == 1:
            return super()._choose_path()
        if self._wanted_path == "native":
            raise ValueError("The native path cannot pool statistics over replicas. Use path='auto'.")
        self._runtime.last_path = "portable"
        return "portable"

    def _memory_size(self, width: int) -> int:
        raise NotImplementedError

    def _perturb(
        self, rows: tf.Tensor, labels: Any, claim: Any, key: tf.Tensor, memory: tf.Tensor, path: str
    ) -> Guarded:
        raise NotImplementedError

    def build(self, inputs_shape: Any) -> None:
        if not all(size is None or isinstance(size, int) for size in inputs_shape):
            raise ValueError(f"{type(self).__name__} guards one tensor. Concatenate the partner's first.")
        if (width := math.prod(size or 1 for size in inputs_shape[1:])) > _WIDEST:
            raise ValueError(f"The cut has {width:,} values a row, and the limit is {_WIDEST:,}. Narrow it.")

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape

    def compute_output_spec(self, inputs: Any, labels: Any = None, training: Any = None) -> Any:
        return keras.KerasTensor(inputs.shape, inputs.dtype)

    @tf.autograph.experimental.do_not_convert
    def call(self, inputs: tf.Tensor, labels: Any = None, training: Any = None) -> tf.Tensor:
        watched = bool(self._runtime.observers)
        if not self.enabled and not watched:
            return inputs
        if not isinstance(inputs, tf.Tensor) or not inputs.dtype.is_floating:
            raise ValueError(f"{type(self).__name__} guards one dense float tensor. Pad or cast the cut.")
        if not self._will_train(training):
            return self._for_inference(inputs) if self.enabled else inputs
        penalised = self.enabled and bool(self.distance_correlation)
        ticket = _handoff.Ticket(self, labels, self._needs_labels or watched or penalised)

        def backward(gradient: tf.Tensor) -> tf.Tensor:
            gradient = tf.convert_to_tensor(gradient)
            gradient.set_shape(inputs.shape)
            return shaped_like(self._backward(as_rows(gradient), inputs, ticket), gradient)

        outputs = tf.custom_gradient(lambda cut: (tf.identity(cut), backward))(inputs)
        if penalised:  # On the outputs, so that its gradient passes through the guard.
            if labels is None:
                ticket.penalty = functools.partial(self._penalty, outputs)
            else:
                self.add_loss(self._penalty(outputs, labels))
        return outputs

    def _penalty(self, outputs: tf.Tensor, labels: Any) -> tf.Tensor:
        rows = as_rows(outputs)
        y = binary_labels(labels, rows, "portable")
        return self.distance_correlation * distance_correlation_penalty(rows, tf.stack([1 - y, y], 1))

    def _backward(self, clean: tf.Tensor, inputs: tf.Tensor, ticket: _handoff.Ticket) -> tf.Tensor:
        ticket.close()
        claim = ticket.redeem() if ticket.wants_labels else None
        path, width = self._choose_path(), clean.shape[1]
        labels = binary_labels(claim.labels, clean, path) if claim else None
        if not self.enabled:
            sent, report = clean, tf.constant([0, np.nan, 0], tf.float64)
        elif width is None:  # Nothing carries over between batches of different widths.
            cold = tf.zeros([self._memory_size(tf.shape(clean)[1])], tf.float64)
            sent, _, report = self._perturb(clean, labels, claim, self._key(path), cold, path)
        else:
            cell = self._runtime.cells.get(
                (ticket.use, width), lambda: Cell(np.zeros(self._memory_size(width)))
            )
            sent, memory, report = self._perturb(clean, labels, claim, self._key(path), cell.read(), path)
            cell.write(memory)
        if labels is not None:
            for observer in self._runtime.observers:
                observer(Crossing(as_rows(inputs), clean, sent, labels, report, path, ticket.use))
        return sent
