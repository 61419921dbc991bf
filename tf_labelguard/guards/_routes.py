"""Finds the routes around a bare layer that a traced step shows. `lg.protect` leaves none to find."""

import itertools
import warnings
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_labelguard._base import _compat
from tf_labelguard.guards._handoff import current_graph, waiting_tickets

_PASS_NO_GRADIENT = ("StopGradient", "ZerosLike", "OnesLike")
_NEXT_BATCH = "IteratorGetNext"  # Its input is a resource, like a weight's.
_READ_ONLY_SHAPES = ("Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike")
_MOST_NAMES = 6
_CURE = "Send that through the guard too, or use lg.protect (on Keras 2, lg.keras2.insert_guard)."
_gates: "weakref.WeakKeyDictionary[tf.Graph, set[str]]" = weakref.WeakKeyDictionary()


def compiled_losses() -> int:
    """How many losses the Keras model has whose step is running, or 0 outside one."""
    step = _compat.running(_compat.model_classes(), ("train_step",))
    losses = getattr(step["self"], "loss", None) if step else None
    return sum(loss is not None for loss in tf.nest.flatten(losses))


def refuse_jacobian(guard: keras.layers.Layer) -> None:
    if _compat.running(tf.GradientTape, ("jacobian", "batch_jacobian")):
        raise ValueError(
            f"A Jacobian through {type(guard).__name__} shows it one row at a time, and no noise hides a "
            "row that is alone. Use tape.gradient on the batch's loss."
        )


def mark_as_gate(tensor: tf.Tensor) -> None:
    """Notes that a guard decides all gradients that pass through the op that made `tensor`."""
    if tf.is_symbolic_tensor(tensor):
        _gates.setdefault(tensor.graph, set()).add(tensor.op.name)


def _reach(start: Iterable[tf.Tensor], step: Callable[[tf.Tensor], Iterable[tf.Tensor]]) -> list[tf.Tensor]:
    found = {id(tensor): tensor for tensor in start}
    waiting = list(found.values())
    while waiting:
        for tensor in step(waiting.pop()):
            if id(tensor) not in found:
                found[id(tensor)] = tensor
                waiting.append(tensor)
    return list(found.values())


def _differentiable(tensor: tf.Tensor) -> bool:
    return bool(tensor.dtype.is_floating or tensor.dtype == tf.resource)


def _sources(tensor: tf.Tensor) -> list[tf.Tensor]:
    """The tensors that a gradient flows to from this one, unless a guard is in the way."""
    stops = tensor.op.type in _PASS_NO_GRADIENT or tensor.op.type == _NEXT_BATCH or is_gate(tensor)
    return [] if stops or not _differentiable(tensor) else [*filter(_differentiable, tensor.op.inputs)]


def _in_graph(tensors: Iterable[Any]) -> list[tf.Tensor]:
    graph = current_graph()
    return [tensor for tensor in tensors if tf.is_symbolic_tensor(tensor) and tensor.graph is graph]


def _variable_handles(graph: tf.Graph) -> set[int]:
    return {id(held) for _, held in graph.captures if held.dtype == tf.resource}


def watched_below(inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """The weights and watched tensors that `inputs` come from. A raw feature may go anywhere.

    Call it going forward, while the tape records.
    """
    if not (inputs := _in_graph(inputs)):
        return []
    variables = _variable_handles(inputs[0].graph)
    return [each for each in _reach(inputs, _sources) if id(each) in variables or _compat.tape_watches(each)]


def _forward_ops(gate: tf.Tensor) -> set[tf.Operation]:
    """All ops before the first of this step's backward pass."""
    ops = gate.graph.get_operations()
    start = ops.index(gate.op)
    return {*ops[:start], *itertools.takewhile(lambda op: not _compat.is_backward(op), ops[start:])}


def _reached_around(gate: tf.Tensor) -> list[tf.Tensor]:
    """The tensors that get a gradient from what follows this guard, by a route that passes no guard."""
    forward = _forward_ops(gate)

    def later(tensor: tf.Tensor) -> list[tf.Tensor]:
        return [out for op in tensor.consumers() if op in forward for out in op.outputs]

    def is_penalty(tensor: tf.Tensor) -> bool:
        """A regulariser: one number that no label enters, on its way into the total loss."""
        return tensor.dtype.is_floating and tensor.shape.rank == 0 and id(tensor) not in following_ids

    following = _reach([gate], later)
    following_ids = {*map(id, following)}
    return _reach(following, lambda x: [each for each in _sources(x) if not is_penalty(each)])


def refuse_routes(guard: keras.layers.Layer, below: Sequence[tf.Tensor], gate: tf.Tensor) -> None:
    """Call it going backward. `below` is from `watched_below`, and `gate` is the guard's output."""
    name = type(guard).__name__
    if compiled_losses() > 1:
        warnings.warn(
            f"{name} protects one label, and the labels of the other outputs stay exposed. lg.protect "
            "guards each label, or has you name it in public=.",
            RuntimeWarning,
            stacklevel=2,
        )
    if not _in_graph([gate]):
        return
    if readers := _weights_beside(gate):
        more = f" and {len(readers) - _MOST_NAMES} more" if len(readers) > _MOST_NAMES else ""
        raise ValueError(
            "Weights learn from true labels around the guard, on an input that also feeds the cut: "
            f"{', '.join(readers[:_MOST_NAMES])}{more}. If the partner holds them, their gradient gives "
            f"every label away. {_CURE} If they are yours, give your copy of that feature its own input."
        )
    if {*map(id, _reached_around(gate))} & {*map(id, below)}:
        raise ValueError(f"The cut also reaches the loss around the guard, which gives labels away. {_CURE}")


def refuse_unused_guards(predictions: Any) -> None:
    """A guard whose result was dropped never runs backward, so the loss must look for it."""
    tickets = [ticket for ticket in waiting_tickets() if ticket.gate is not None]
    if not tickets:
        return
    upstream = {*map(id, _reach(_in_graph(tf.nest.flatten(predictions)), lambda x: x.op.inputs))}
    used = {id(ticket.owner) for ticket in tickets if id(ticket.gate) in upstream}
    if names := sorted({type(ticket.owner).__name__ for ticket in tickets if id(ticket.owner) not in used}):
        raise ValueError(
            f"The output of {', '.join(names)} does not reach this wrapped loss, so the gradient goes around "
            "the guard and gives the labels away. Go on with what it returns: cut = guard(cut)."
        )


def is_gate(tensor: tf.Tensor) -> bool:
    return bool(tf.is_symbolic_tensor(tensor) and tensor.op.name in _gates.get(tensor.graph, ()))


def _brings_the_batch(op: tf.Operation, captured: set[int]) -> bool:
    if op.type == "Placeholder":
        return id(op.outputs[0]) not in captured and op.outputs[0].dtype not in (tf.resource, tf.variant)
    # Under tf.distribute a batch comes out of a test for the data set's end.
    unpacks = op.type in ("If", "StatelessIf") and any(x.dtype == tf.variant for x in op.inputs)
    return unpacks or op.type in (_NEXT_BATCH, "OptionalGetValue")


def _weights_beside(gate: tf.Tensor) -> list[str]:
    """Finds the weights that learn around every guard, in a branch on an input that this guard's cut reads.

    It needs no labels. Call it going backward, when the graph holds the loss. Returns the names of the ops
    that read those weights.
    """
    graph, forward = gate.graph, _forward_ops(gate)
    captured = {id(held) for _, held in graph.captures}
    batch = {id(x): x for op in forward if _brings_the_batch(op, captured) for x in op.outputs}

    def earlier(tensor: tf.Tensor) -> list[tf.Tensor]:
        return [] if id(tensor) in batch or tensor.op.type in _READ_ONLY_SHAPES else list(tensor.op.inputs)

    def later(tensor: tf.Tensor) -> list[tf.Tensor]:
        readers = [op for op in tensor.consumers() if op in forward and op.type not in _READ_ONLY_SHAPES]
        return [out for op in readers for out in op.outputs]

    def later_around_guards(tensor: tf.Tensor) -> list[tf.Tensor]:
        return [out for out in later(tensor) if not is_gate(out)]

    gates = [x for op in forward for x in op.outputs if is_gate(x)]
    behind_guards = {*map(id, _reach(gates, earlier))}
    ours = [x for x in batch.values() if id(x) not in behind_guards]  # The labels are among these.
    partners = [x for x in _reach([gate], earlier) if id(x) in batch]
    in_head = _reach([gate, *ours], later)
    in_head_ids = {*map(id, in_head)}

    def sources_but_penalties(tensor: tf.Tensor) -> list[tf.Tensor]:
        return [x for x in _sources(tensor) if x.shape.rank != 0 or id(x) in in_head_ids]

    unguarded = {*map(id, _reach(in_head, sources_but_penalties))}
    guarded = {*map(id, _reach(gates, later))}
    on_partners_inputs = _reach(partners, later_around_guards)
    branches = [x for x in on_partners_inputs if id(x) in unguarded and id(x) not in guarded]
    variables = _variable_handles(graph)
    readers = [x.op for x in _reach(branches, _sources) if any(id(y) in variables for y in _sources(x))]
    return sorted({op.name for op in readers})
