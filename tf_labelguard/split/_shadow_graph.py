"""Builds the shadow from the head's graph: the same layers with new weights, and without our own inputs."""

import itertools
from collections.abc import Sequence
from typing import Any

import keras

from tf_labelguard._base import _compat
from tf_labelguard.guards._shadow import fresh_copy
from tf_labelguard.guards._shadow_start import start_without_labels
from tf_labelguard.split._graph import input_like, replay
from tf_labelguard.split._layers import StandIn


def build_shadow(graph: keras.Model, visible: Sequence[Any], copies: dict[int, Any]) -> keras.Model:
    """Returns an untrained model from `visible` to outputs like the head's.

    Args:
        graph: The head.
        visible: Those of its inputs that the shadow takes, the cut first.
        copies: Untrained layers to use in place of some of the head's, by the `id` of the head's.
    """
    inputs = keras.tree.map_structure(lambda x: input_like(x, x.name), list(visible))
    given = dict(zip(map(id, keras.tree.flatten(visible)), keras.tree.flatten(inputs), strict=True))
    numbers = itertools.count()
    pairs: list[tuple[Any, Any]] = [(None, layer) for layer in copies.values()]

    def copy(operation: Any) -> Any:
        if not isinstance(operation, keras.layers.Layer):
            return operation
        if id(operation) not in copies:
            copies[id(operation)] = fresh_copy(operation, suffix="")  # Optimizers may choose by name.
            pairs.append((operation, copies[id(operation)]))
        return copies[id(operation)]

    def stand_in(tensor: Any) -> Any:
        return StandIn(tensor.shape[1:], tensor.dtype, name=f"stand_in_{next(numbers)}")(inputs[0])

    outputs = replay(_compat.nodes_in_order(graph), given, graph.outputs, copy, stand_in)
    shadow = keras.Model(inputs, keras.tree.pack_sequence_as(graph.output, outputs), name="shadow")
    start_without_labels(shadow, pairs)
    return shadow
