"""Finds the cut in a model's graph, of either Keras, and refuses every route that misses it."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import tensorflow as tf
from keras import KerasTensor

from tf_labelguard._base import _compat
from tf_labelguard.split._graph import Call, Graph, ids_of, listed


class Cut:
    """Sorts a graph's calls and inputs into the partner's, which the cut depends on, and the head's.

    Args:
        where: Layers, their names or their outputs.
        held_by_partner: Inputs that must not pass for our own.

    Attributes:
        tensors: What crosses, named after the layers that make it.
        masks: Those that older Keras passes on as arguments of their own, by the name of their tensor.
        read_by_head: The `id` of each tensor that the head reads or gives.
    """

    def __init__(self, graph: Graph, where: Any, held_by_partner: Sequence[str] = ()) -> None:
        self.graph, self.tensors = graph, _tensors_at(graph, where)
        self.masks = {n: mask for n, x in self.tensors.items() if (mask := _compat.mask_of(x)) is not None}
        crossing, outputs = [*self.tensors.values(), *self.masks.values()], graph.model.outputs
        self.partner_calls = graph.behind(self.tensors.values())
        self.head_calls = graph.behind(outputs, stop_at=crossing)
        self.read_by_head = _read_by(self.head_calls) | ids_of(outputs)
        theirs = _read_by(self.partner_calls) | ids_of(self.tensors.values())
        self.partner_inputs = {n: x for n, x in graph.inputs.items() if id(x) in theirs}
        self.own_inputs = {n: x for n, x in graph.inputs.items() if id(x) in self.read_by_head - theirs}
        self._refuse_routes(ids_of(crossing), held_by_partner)

    def _refuse_routes(self, crossing: set[int], held_by_partner: Sequence[str]) -> None:
        inputs = self.graph.inputs
        if unknown := [name for name in held_by_partner if name not in inputs]:
            raise ValueError(f"partner_inputs names {listed(unknown)}, but the inputs are {listed(inputs)}.")
        theirs = {
            id(inputs[name]): f"the input {name!r}" for name in (*self.partner_inputs, *held_by_partner)
        }
        theirs |= {id(x): f"the layer {c.operation.name!r}" for c in self.partner_calls for x in c.outputs}
        readers = [
            (c.operation.name, x) for c in self.head_calls if c not in self.partner_calls for x in c.inputs
        ]
        for reader, x in [*readers, *(("the model's output", x) for x in self.graph.model.outputs)]:
            if id(x) in theirs and id(x) not in crossing:
                raise ValueError(
                    f"There is a route around the cut: {reader!r} reads {theirs[id(x)]}, which is the "
                    f"partner's. If the partner runs {reader!r}, add it, or the last layer of its branch, to "
                    "cut=. If you hold that feature too, give your copy an input of its own."
                )


def _read_by(calls: Sequence[Call]) -> set[int]:
    return ids_of(x for call in calls for x in call.inputs)


def _tensors_at(graph: Graph, where: Any) -> dict[str, KerasTensor]:
    made = [(name, x, None) for name, x in graph.inputs.items()]
    made += [(call.operation.name, x, call.operation) for call in graph.calls for x in call.outputs]
    found: dict[int, tuple[str, KerasTensor]] = {}
    for part in where if isinstance(where, list | tuple | set) else [where]:
        if isinstance(part, str):
            matches = [(name, x) for name, x, _ in made if name == part]
        else:
            matches = [(name, x) for name, x, maker in made if part is x or part is maker]
        if not matches:
            raise ValueError(_not_found(graph, getattr(part, "name", part)))
        found |= {id(x): (name, x) for name, x in matches}
    if not any(tf.as_dtype(x.dtype).is_floating for _, x in found.values()):
        raise ValueError("cut names no layer with a float output. Name the partner's last layers.")
    counts, seen, tensors = Counter(name for name, _ in found.values()), Counter[str](), {}
    for name, x in found.values():
        if getattr(x, "sparse", False) or getattr(x, "ragged", False) or not x.shape or x.dtype == "string":
            raise ValueError(
                f"The output of {name!r} must be dense numbers to cross the cut. Pad or pool it."
            )
        tensors[name if counts[name] == 1 else f"{name}_{seen[name]}"] = x
        seen[name] += 1
    return tensors


def _not_found(graph: Graph, name: object) -> str:
    for layer in graph.model.layers:
        if any(inner.name == name for inner in _compat.all_layers(layer)[1:]):
            return (
                f"The layer {name!r} lies inside {layer.name!r}, which cannot be cut. Name {layer.name!r}, "
                "or call its layers directly when you build the model."
            )
    names = [layer.name for layer in graph.model.layers]
    return f"The model has no layer {name!r} to cut at. Its layers are {listed(names[:40])}."
