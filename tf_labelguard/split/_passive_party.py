"""The party that holds the features."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_labelguard._base import _checks, _compat
from tf_labelguard.split import _party_state
from tf_labelguard.split._cut_checks import checked_matrix
from tf_labelguard.split._model import SplitModel
from tf_labelguard.split._partner_side import partner_gradients, run_partner
from tf_labelguard.split._sharing import note_guarded
from tf_labelguard.split._tracing import compiled


class PassiveParty:
    """Makes embeddings, and learns from the gradient that comes back for each. It has no transport.

    Args:
        model: From the features to the cut: one tensor, a list or a dict. Of a `SplitModel` only the
            partner's half is used.
        optimizer: A Keras optimizer or its name.

    Example:
        party = lg.PassiveParty(keras.Sequential([keras.Input([4]), keras.layers.Dense(8)]), optimizer="sgd")
        embedding = party.embed(np.ones((64, 4), "float32"))  # Send this to the active party.
        party.apply(np.zeros_like(embedding))  # Apply the gradient that it sends back.
    """

    def __init__(self, model: keras.Model, *, optimizer: Any = "adam") -> None:
        _checks.not_keras_2(model=model, optimizer=optimizer)
        self._input_names = model.partner_inputs if isinstance(model, SplitModel) else None
        model = model.partner if isinstance(model, SplitModel) else model
        if not model.built:
            raise ValueError("The model is not built. Start it with keras.Input, or call it once.")
        self.model, self.optimizer = model, keras.optimizers.get(optimizer)
        self.optimizer.build(model.trainable_variables)
        note_guarded(self.optimizer)  # Which guard the other party uses cannot be known here.
        self._forward, self._predict = compiled(self._trace_forward), compiled(self._trace_predict)
        self._update = tf.function(self._trace_update, autograph=False, reduce_retracing=True)
        self._open: tuple[tf.GradientTape, Any, tf.Tensor] | None = None

    def embed(self, features: Any) -> Any:
        """A training pass, with floats as float32. `apply` takes its gradient; another `embed` drops it."""
        with tf.GradientTape() as tape:
            cut, penalty = self._forward(self._own(features))
        self._open = tape, cut, penalty
        return tf.nest.map_structure(np.asarray, cut)

    def apply(self, gradient: Any) -> None:
        """`gradient` has the structure of the cut. What it holds for a mask is not read."""
        if self._open is None:
            raise ValueError("No embedding is waiting for a gradient. Call embed first, and apply once.")
        tape, cut, penalty = self._open
        outputs = tf.nest.flatten(cut)
        parts = tf.nest.flatten(gradient) if tf.nest.is_nested(cut) else [gradient]
        if len(parts) != len(outputs):
            raise ValueError(f"The gradient must have the cut's {len(outputs)} parts, but has {len(parts)}.")
        received = [
            tf.constant(checked_matrix("gradient", part, tuple(output.shape)))
            for part, output in zip(parts, outputs, strict=True)
            if output.dtype.is_floating
        ]
        self._open = None
        if variables := self.model.trainable_variables:
            self._update(partner_gradients(tape, cut, penalty, received, variables, self.optimizer))

    def predict(self, features: Any) -> Any:
        """Embeddings for evaluation or serving. No gradient is expected."""
        return tf.nest.map_structure(np.asarray, self._predict(self._own(features)))

    def state(self) -> dict[str, np.ndarray]:
        """Weights and optimizer, for `numpy.savez`."""
        return _party_state.read([*self.model.variables, *self.optimizer.variables])

    def restore(self, state: Mapping[str, np.ndarray]) -> None:
        """Continues from what `state` returned."""
        _party_state.write([*self.model.variables, *self.optimizer.variables], _party_state.values_of(state))
        self._open = None

    def _own(self, features: Any) -> Any:
        """A dict may hold more than a Functional model takes."""
        graph = _compat.graph_of(self.model)
        if graph is None or not isinstance(features, Mapping) or isinstance(graph.input, Mapping):
            return features
        names = self._input_names or [x.name for x in graph.inputs]
        if not set(names) <= set(features):
            return features
        return keras.tree.pack_sequence_as(graph.input, [features[name] for name in names])

    def _trace_forward(self, features: Any) -> tuple[Any, tf.Tensor]:
        return self._cut(features, training=True)

    def _cut(self, features: Any, *, training: bool) -> tuple[Any, tf.Tensor]:
        cut, penalty = run_partner(self.model, features, training=training)
        flat = tf.nest.flatten(cut)
        if any(_compat.mask_of(x) is not None for x in flat) and not any(x.dtype == tf.bool for x in flat):
            raise ValueError(
                "The cut has a mask, which would not travel with it. Make the mask an output too, as "
                "lg.protect does."
            )
        as_sent = [tf.cast(x, tf.float32) if x.dtype.is_floating else x for x in flat]
        return tf.nest.pack_sequence_as(cut, as_sent), penalty

    def _trace_predict(self, features: Any) -> Any:
        return self._cut(features, training=False)[0]

    def _trace_update(self, gradients: list[Any]) -> None:
        self.optimizer.apply(gradients, self.model.trainable_variables)
