"""Reads a Functional model's graph, of either Keras, and builds parts of it again on other inputs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import KerasTensor

from tf_labelguard._base import _compat


@dataclass(eq=False)
class Call:
    """One call of a layer or an operation. `inputs` are the symbolic tensors among its `arguments`."""

    operation: Any
    arguments: tuple[Sequence[Any], Mapping[str, Any]]
    inputs: list[KerasTensor]
    outputs: list[KerasTensor]


@dataclass
class Graph:
    """A Functional model with its inputs by name, and its calls, each after those that it depends on."""

    model: keras.Model
    inputs: dict[str, KerasTensor]
    calls: list[Call]

    @classmethod
    def of(cls, model: keras.Model) -> "Graph":
        calls = [
            Call(n.operation, (n.arguments.args, n.arguments.kwargs), n.input_tensors, n.output_tensors)
            for n in _compat.nodes_in_order(model)
        ]
        return cls(model, dict(zip(names_of(model.input), model.inputs, strict=True)), calls)

    def behind(self, tensors: Iterable[KerasTensor], stop_at: Iterable[KerasTensor] = ()) -> list[Call]:
        """The calls that `tensors` depend on, in order, without going past those of `stop_at`."""
        stops = ids_of(stop_at)
        needed, found = ids_of(tensors) - stops, []
        for call in reversed(self.calls):
            if needed & ids_of(call.outputs):
                found.append(call)
                needed |= ids_of(call.inputs) - stops
        return found[::-1]


def replay(
    calls: Sequence[Call],
    given: Mapping[int, KerasTensor],
    outputs: Any,
    operation_for: Callable[[Any], Any] = lambda operation: operation,
    stand_in: Callable[[KerasTensor], KerasTensor] = lambda tensor: tensor,
) -> Any:
    """Makes `calls` again, with `given[id(tensor)]` in place of each tensor, and returns the new `outputs`.

    Calls that read nothing given are left out, and `stand_in` gives what they would have made.
    """
    new, stand_ins = dict(given), dict[int, KerasTensor]()

    def replaced(structure: Any, tensors: Sequence[KerasTensor]) -> Any:
        for x in tensors:
            if id(x) not in new and id(x) not in stand_ins:
                stand_ins[id(x)] = stand_in(x)
        return keras.tree.map_structure(lambda x: new.get(id(x), stand_ins.get(id(x), x)), structure)

    for call in calls:
        if ids_of(call.inputs) & new.keys():
            arguments, keywords = replaced(call.arguments, call.inputs)
            results = keras.tree.flatten(operation_for(call.operation)(*arguments, **keywords))
            new.update(zip(map(id, call.outputs), results, strict=True))
    return replaced(outputs, keras.tree.flatten(outputs))


def names_of(structure: Any) -> list[str]:
    """What the user calls each input: its key in a dict, and otherwise the name of its `keras.Input`."""
    tensors = keras.tree.flatten(structure)
    if isinstance(structure, Mapping) and len(structure) == len(tensors):
        keys = {id(tensor): str(key) for key, tensor in structure.items()}
        return [keys.get(id(tensor), tensor.name) for tensor in tensors]
    return [tensor.name for tensor in tensors]


def input_like(tensor: Any, name: str | None = None) -> Any:
    """A new input for a symbolic or real tensor, or unnamed ones for a structure of them."""
    if keras.tree.is_nested(tensor):
        return keras.tree.map_structure(input_like, tensor)
    kinds = {kind: True for kind in ("sparse", "ragged") if getattr(tensor, kind, False)}
    dtype = keras.backend.standardize_dtype(tensor.dtype)
    if isinstance(tensor, np.ndarray) and dtype == "float64":
        dtype = "float32"  # As `fit` will feed it.
    shape = tuple(tensor.shape)[1:]
    return keras.Input(shape, dtype=dtype, name=name, optional=_compat.is_optional(tensor), **kinds)


def ids_of(objects: Iterable[Any]) -> set[int]:
    """Tensors and weights compare by their values, so a set of them holds their identities."""
    return {*map(id, objects)}


def as_names(names: str | Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def listed(names: Iterable[str]) -> str:
    return ", ".join(map(repr, names))
