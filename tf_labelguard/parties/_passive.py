"""The party that holds the features."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_labelguard.parties import _state
from tf_labelguard.parties._checks import checked_matrix
from tf_labelguard.parties._tracing import compiled


class PassiveParty:
    """Makes embeddings, and learns from the gradient that comes back for each. It has no transport.

    Example:
        party = PassiveParty(model)
        party.apply(send(party.embed(features)))
    """

    def __init__(self, model: keras.Model, *, optimizer: Any = "adam") -> None:
        if not model.built:
            raise ValueError("The model is not built. Start it with keras.Input, or call it once.")
        self.model, self.optimizer = model, keras.optimizers.get(optimizer)
        self.optimizer.build(model.trainable_variables)
        self._forward, self._predict = compiled(self._trace_forward), compiled(self._trace_predict)
        self._update = tf.function(self._trace_update, autograph=False, reduce_retracing=True)
        self._open: tuple[tf.GradientTape, list[tf.Tensor]] | None = None

    def embed(self, features: Any) -> np.ndarray:
        """A training pass, as float32. `apply` takes its gradient; another `embed` drops it."""
        with tf.GradientTape() as tape:
            outputs = list(self._forward(features))
        self._open = tape, outputs
        return np.asarray(outputs[0])

    def apply(self, gradient: Any) -> None:
        self._update(self._weight_gradients(gradient))

    def _weight_gradients(self, gradient: Any) -> list[Any]:
        if self._open is None:
            raise ValueError("No embedding is waiting for a gradient. Call embed first, and apply once.")
        tape, outputs = self._open
        gradient = checked_matrix("gradient", gradient, tuple(outputs[0].shape))
        self._open, scale = None, self.optimizer.scale_loss(1.0)
        upstream = [tf.constant(gradient), tf.constant(1.0)]
        if tf.is_tensor(scale) or scale != 1:
            upstream = [part * scale for part in upstream]
        return list(tape.gradient(outputs, self.model.trainable_variables, upstream))

    def predict(self, features: Any) -> np.ndarray:
        """Embeddings for evaluation or serving. No gradient is expected."""
        return np.asarray(self._predict(features))

    def state(self) -> dict[str, np.ndarray]:
        """Weights and optimizer, for `numpy.savez`."""
        return _state.read(_state.variables_of([self.model], self.optimizer))

    def restore(self, state: Mapping[str, np.ndarray]) -> None:
        _state.write(_state.variables_of([self.model], self.optimizer), state)
        self._open = None

    def _trace_forward(self, features: Any) -> tuple[tf.Tensor, tf.Tensor]:
        embedding = tf.cast(self.model(features, training=True), tf.float32)
        return embedding, sum(self.model.losses, tf.zeros([]))

    def _trace_predict(self, features: Any) -> tf.Tensor:
        return tf.cast(self.model(features, training=False), tf.float32)

    def _trace_update(self, gradients: list[Any]) -> None:
        self.optimizer.apply(gradients, self.model.trainable_variables)
