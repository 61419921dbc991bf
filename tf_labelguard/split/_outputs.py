"""Pairs a head's outputs with their losses, labels and weights, in any of the forms that Keras takes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import keras
import tensorflow as tf

from tf_labelguard.guards._loss import WithLabels
from tf_labelguard.guards._step_parts import Target
from tf_labelguard.ops._errors import require
from tf_labelguard.ops._inputs import as_tensor, per_row
from tf_labelguard.split._graph import listed


class Outputs:
    """An output answers to its key in a dict, and to the name of the layer that makes it."""

    def __init__(self, structure: Any, layer_names: Sequence[str] | None, public: Sequence[str]) -> None:
        tensors = keras.tree.flatten(structure)
        self._shapes = [tf.TensorShape(tensor.shape) for tensor in tensors]
        self._layer_names = list(layer_names or (f"output_{index}" for index in range(len(tensors))))
        self.names = self._layer_names
        if isinstance(structure, Mapping) and len(structure) == len(tensors):
            self.names = keras.tree.flatten({key: str(key) for key in structure})
        if unknown := [name for name in public if name not in (*self.names, *self._layer_names)]:
            raise ValueError(f"public names {listed(unknown)}, but the outputs are {listed(self.names)}.")
        self._public = [
            bool({*names} & {*public}) for names in zip(self.names, self._layer_names, strict=True)
        ]
        if all(self._public):
            raise ValueError('Every output is in public=, so nothing is guarded. Use guard="none" for that.')

    @property
    def public(self) -> list[str]:
        return [name for name, is_public in zip(self.names, self._public, strict=True) if is_public]

    def targets(self, loss: Any, labels: Any, weights: Any = None, are_public: bool = False) -> list[Target]:
        """One for each output that has a loss. `are_public` says that the partner knows the weights."""
        losses = self.each(loss, range(len(self.names)))
        trained = [index for index, each in enumerate(losses) if each is not None]
        if all(self._public[index] for index in trained):
            raise ValueError("No guarded output has a loss. Give compile the loss of the label to protect.")
        if len(trained) > 1 and not keras.tree.is_nested(labels):
            labels = None  # One label for several outputs would be reported several times.
        labels, weights = self.each(labels, trained), self.each(weights, trained)
        if missing := [self.names[index] for index in trained if labels[index] is None]:
            raise ValueError(
                f"The batch has no labels for {listed(missing)}. Give one array for each output."
            )
        targets = [
            Target(
                name=self.names[index],
                index=index,
                shape=self._shapes[index],
                labels=labels[index],
                loss=WithLabels(losses[index]),
                public=self._public[index],
                weighted=weights[index] is not None,
            )
            for index in trained
        ]
        if not are_public:
            return targets
        return [
            _with_public_weights(each, weights[each.index]) if each.weighted else each for each in targets
        ]

    def filled_in(self, loss: Any, labels: Any, weights: Any) -> Any:
        """`labels`, with 0 in place of each that is NaN or negative in a row of weight 0."""
        targets, filled = self.targets(loss, labels, weights), {}
        weights = self.each(weights, [target.index for target in targets])
        for target in targets:
            if target.weighted and (y := as_tensor("labels", target.labels)).dtype != tf.bool:
                is_kept = _by_row(tf.cast(weights[target.index], tf.float32) != 0, y) | (y >= 0)
                filled[id(target.labels)] = tf.where(is_kept, y, tf.zeros_like(y))
        return keras.tree.map_structure(lambda y: filled.get(id(y), y), labels)

    def each(self, given: Any, wanted: Sequence[int]) -> list[Any]:
        """One of `given` for each output. A list may hold only those of the outputs in `wanted`."""
        count = len(self.names)
        if isinstance(given, Mapping):
            pairs = zip(self.names, self._layer_names, strict=True)
            return [given.get(name, given.get(layer_name)) for name, layer_name in pairs]
        if not isinstance(given, list | tuple):
            return [given] * count
        if len(given) == count:
            return list(given)
        if len(given) != len(wanted):
            raise ValueError(f"Give one loss and one label for each of the outputs, {listed(self.names)}.")
        by_index = dict(zip(wanted, given, strict=True))
        return [by_index.get(index) for index in range(count)]


def _with_public_weights(target: Target, given: Any) -> Target:
    """A row of weight 0 needs no label, so it gets the first class in place of whatever it has."""
    labels = as_tensor("labels", target.labels)
    weights = tf.reshape(tf.cast(as_tensor("sample_weight", given), tf.float32), [-1])
    weights = per_row(weights, labels, "Public weights must be one number for each row.")
    require(tf.reduce_all((weights >= 0) & tf.math.is_finite(weights)), "Public weights must be 0 or more.")
    first_class = tf.zeros_like(labels)
    if labels.shape.rank == 2 and (labels.shape[1] or 1) > 1:
        first_class = tf.cast(tf.one_hot(0, labels.shape[1]), labels.dtype)
    return replace(
        target, labels=tf.where(_by_row(weights > 0, labels), labels, first_class), weights=weights
    )


def _by_row(values: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    return tf.reshape(values, [-1, *[1] * (like.shape.rank - 1)])
