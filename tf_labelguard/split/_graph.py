"""Reads a Functional model's graph, and builds parts of it again on other inputs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from tf_labelguard._base import _compat


def names_of(structure: Any) -> list[str]:
    """What the user calls each input: its key in a dict, and otherwise the name of its `keras.Input`."""
    tensors = keras.tree.flatten(structure)
    if isinstance(structure, Mapping) and len(structure) == len(tensors):
        keys = {id(tensor): str(key) for key, tensor in structure.items()}
        return [keys.get(id(tensor), tensor.name) for tensor in tensors]
    return [tensor.name for tensor in tensors]


def input_like(tensor: Any, name: str | None = None) -> keras.KerasTensor:
    """A new input for a symbolic or real tensor."""
    kinds = {kind: True for kind in ("sparse", "ragged") if getattr(tensor, kind, False)}
    if _compat.is_optional(tensor):
        kinds["optional"] = True
    dtype = keras.backend.standardize_dtype(tensor.dtype)
    if isinstance(tensor, np.ndarray) and dtype == "float64":
        dtype = "float32"  # As `fit` will feed it.
    return keras.Input(tuple(tensor.shape)[1:], dtype=dtype, name=name, **kinds)


def listed(names: Iterable[str]) -> str:
    return ", ".join(map(repr, names))


def nodes_behind(graph: keras.Model, outputs: Sequence[Any], stop_at: Iterable[Any] = ()) -> list[Any]:
    """The calls that `outputs` depend on, in order, without going past the tensors of `stop_at`."""
    stops = {*map(id, stop_at)}
    needed, found = {*map(id, outputs)} - stops, []
    for node in reversed(_compat.nodes_in_order(graph)):
        if any(id(tensor) in needed for tensor in node.output_tensors):
            found.append(node)
            needed |= {*map(id, node.input_tensors)} - stops
    return found[::-1]


def replay(
    nodes: Sequence[Any],
    given: Mapping[int, Any],
    outputs: Sequence[Any],
    operation_for: Callable[[Any], Any] = lambda operation: operation,
    stand_in: Callable[[Any], Any] | None = None,
) -> list[Any]:
    """Calls `nodes` again, with `given[id(tensor)]` in place of each tensor, and returns the new `outputs`.

    With `stand_in`, calls that read nothing given are left out, and it replaces what they would have made.
    """
    tensors, stand_ins = dict(given), dict[int, Any]()

    def value(tensor: Any) -> Any:
        if id(tensor) in tensors or stand_in is None:
            return tensors[id(tensor)]
        if id(tensor) not in stand_ins:
            stand_ins[id(tensor)] = stand_in(tensor)
        return stand_ins[id(tensor)]

    for node in nodes:
        if any(id(tensor) in tensors for tensor in node.input_tensors):
            arguments, keywords = _compat.call_arguments(node, {id(x): value(x) for x in node.input_tensors})
            results = keras.tree.flatten(operation_for(node.operation)(*arguments, **keywords))
            tensors.update(zip(map(id, node.output_tensors), results, strict=True))
    return [value(tensor) for tensor in outputs]
