"""The party that holds the labels."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_labelguard.layers import LabelDP, LeakageTap, with_labels
from tf_labelguard.layers.internal import NoiseGuard
from tf_labelguard.monitor import LeakageMonitor
from tf_labelguard.parties import _state
from tf_labelguard.parties._checks import checked_matrix
from tf_labelguard.parties._tracing import compiled


class ActiveParty:
    """Trains the head on a partner's embeddings, and returns only the guarded gradient. It has no transport.

    Every call of `train_step` is a new answer. A platform that retries must repeat the recorded reply.

    Args:
        head: A built model from the embedding, or from `[embedding, *features]`, to the prediction. Or a
            `LabelDP` around one, which is then the guard.
        guard: `SumKLNoise` or `MaxNormAlignment`.
        optimizer: A Keras optimizer or its name. Under float16 it gets a loss scale.
        loss: By default binary cross-entropy on logits.
        monitor: Stepped after each batch. With `LabelDP` it may not stop training.
        unguarded: Must be True to send gradients with no guard.

    Example:
        party = ActiveParty(head, guard=lg.SumKLNoise())
        gradient = party.train_step(embedding, labels)
    """

    def __init__(
        self,
        head: keras.layers.Layer,
        *,
        guard: NoiseGuard | None = None,
        optimizer: Any = "adam",
        loss: Any = None,
        monitor: LeakageMonitor | None = None,
        unguarded: bool = False,
    ) -> None:
        self._dp = head if isinstance(head, LabelDP) else None
        if guard is not None and (self._dp or not isinstance(guard, NoiseGuard)):
            raise ValueError(
                "guard takes a noise guard. Pass LabelDP(head, ...) in place of the head, alone."
            )
        self.guard = self._dp or guard or LeakageTap()
        self.head, self.monitor = self._dp.head if self._dp else head, monitor
        if not self.guard.enabled and unguarded is not True:
            raise ValueError(
                "Without a guard the gradient gives every label away. Give one, or unguarded=True."
            )
        if not self.head.built:
            raise ValueError("The head is not built. Start it with keras.Input, or call it once.")
        self.optimizer = keras.optimizers.get(optimizer)
        half = any(layer.compute_dtype == "float16" for layer in self.head._flatten_layers())
        if half and not isinstance(self.optimizer, keras.optimizers.LossScaleOptimizer):
            self.optimizer = keras.optimizers.LossScaleOptimizer(self.optimizer)
        if self._dp:
            self._dp.attach(self.optimizer)
        if monitor:
            monitor.attach(self.guard)
        loss = keras.losses.BinaryCrossentropy(from_logits=True) if loss is None else loss
        self._loss = with_labels(loss)
        self._step, self._predict = compiled(self._trace_step), compiled(self._trace_predict)

    def train_step(self, embedding: Any, labels: Any, *, features: Any = None, ids: Any = None) -> np.ndarray:
        """Updates the head, and returns the guarded float32 gradient of the mean loss, with no loss scale.

        A step that overflows returns zeros. `ids` are for `LabelDP`.
        """
        arguments = self._checked(embedding), labels, features, ids if self._dp else None
        gradient = np.asarray(self._step(*arguments))
        if self.monitor:
            self.monitor.step()
        return gradient

    def predict(self, embedding: Any, *, features: Any = None) -> np.ndarray:
        """The head's output. It comes from true labels, so keep it from the partner."""
        return np.asarray(self._predict(self._checked(embedding), features))

    def state(self) -> dict[str, np.ndarray]:
        """Weights, optimizer and the guard's running state, for `numpy.savez`. It holds no key."""
        return {**_state.read(self._variables()), **self.guard._running_state()}

    def restore(self, state: Mapping[str, np.ndarray]) -> None:
        _state.write(self._variables(), state)
        self.guard._restore_running_state(state)

    def _checked(self, embedding: Any) -> np.ndarray:
        inputs = getattr(self.head, "inputs", None)
        return checked_matrix("embedding", embedding, (None, *inputs[0].shape[1:]) if inputs else None)

    def _variables(self) -> list[keras.Variable]:
        trained = self._dp or self.head
        if not self.optimizer.built:
            self.optimizer.build(trained.trainable_variables)
        return _state.variables_of([trained], self.optimizer)

    def _trace_predict(self, embedding: tf.Tensor, features: Any) -> tf.Tensor:
        return self.head(_joined(embedding, features), training=False)

    def _trace_step(self, embedding: tf.Tensor, labels: tf.Tensor, features: Any, ids: Any) -> tf.Tensor:
        with tf.GradientTape() as tape:
            tape.watch(embedding)
            if self._dp:
                outputs = self._dp(_joined(embedding, features), ids=ids, training=True)
            else:
                outputs = self.head(_joined(self.guard(embedding, training=True), features), training=True)
            trained = self._dp or self.head
            loss = self.optimizer.scale_loss(sum(trained.losses, self._loss(labels, outputs)))
        sent, *gradients = tape.gradient(loss, [embedding, *trained.trainable_variables])
        sent = tf.convert_to_tensor(sent) / self.optimizer.scale_loss(tf.constant(1.0))
        with tf.control_dependencies([sent]):
            self.optimizer.apply(gradients, trained.trainable_variables)
        return tf.cond(tf.math.is_finite(tf.reduce_sum(sent)), lambda: sent, lambda: tf.zeros_like(sent))


def _joined(embedding: tf.Tensor, features: Any) -> Any:
    if features is None:
        return embedding
    return [embedding, *features] if isinstance(features, list | tuple) else [embedding, features]
