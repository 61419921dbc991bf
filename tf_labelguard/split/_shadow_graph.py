"""Builds the shadow from the head's graph: the same layers with new weights, and without our own inputs."""

import itertools
from collections.abc import Sequence
from typing import Any

import keras

from tf_labelguard._base import _compat
from tf_labelguard.guards._shadow import GIVE_A_SHADOW, fresh_copy, require_apart, start_without_labels
from tf_labelguard.split._graph import Graph, input_like, replay
from tf_labelguard.split._layers import StandIn
from tf_labelguard.split._sharing import was_trained_without_proof


def build_shadow(
    head: keras.layers.Layer, graph: keras.Model, visible: Sequence[Any], second: keras.layers.Layer | None
) -> keras.Model:
    """Returns an untrained model from `visible` to outputs like the head's.

    Args:
        graph: The head's graph, or one that calls it.
        visible: Those of its inputs that the shadow takes, the cut first.
        second: The user's own copy of the head, if they gave one.
    """
    copies: dict[int, tuple[keras.Layer | None, keras.Layer]] = {}  # As `start_without_labels` takes them.
    if second is not None:
        _require_like(head, second)
        copies[id(head)] = None, second
    inputs = keras.tree.map_structure(lambda x: input_like(x, x.name), list(visible))
    given = dict(zip(map(id, keras.tree.flatten(visible)), keras.tree.flatten(inputs), strict=True))
    numbers = itertools.count()

    def copy(operation: Any) -> Any:
        if not isinstance(operation, keras.layers.Layer):
            return operation
        if id(operation) not in copies:
            copies[id(operation)] = operation, fresh_copy(operation, suffix="")  # Optimizers choose by name.
        return copies[id(operation)][1]

    def stand_in(tensor: Any) -> Any:
        return StandIn(tensor.shape[1:], tensor.dtype, name=f"stand_in_{next(numbers)}")(inputs[0])

    outputs = replay(Graph.of(graph).calls, given, graph.output, copy, stand_in)
    shadow = keras.Model(inputs, outputs, name="shadow")
    require_apart(head, shadow)
    start_without_labels(shadow, copies.values())
    return shadow


def _require_like(head: keras.layers.Layer, second: keras.layers.Layer) -> None:
    def shapes(layer: keras.layers.Layer) -> Any:
        graph = _compat.graph_of(layer)
        return graph and [[x.shape[1:] for x in tensors] for tensors in (graph.inputs, graph.outputs)]

    if shapes(head) and shapes(second) and shapes(head) != shapes(second):
        raise ValueError(f"The shadow's inputs or outputs differ from the head's. {GIVE_A_SHADOW}")
    if was_trained_without_proof(second.weights):
        raise ValueError(f"The shadow has been trained. {GIVE_A_SHADOW}")
