"""Pairs a head's outputs with their losses, labels and weights, in any of the forms that Keras takes."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_labelguard.guards._loss import WithLabels
from tf_labelguard.guards._step_parts import Target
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

    def targets(self, loss: Any, labels: Any, weights: Any = None) -> list[Target]:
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
        return [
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
