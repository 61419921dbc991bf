"""Finds the routes around a bare layer that a traced step shows. `lg.protect` leaves none to find."""

import itertools
import warnings
import weakref
from collections.abc import Callable, Iterable, Sequence, Set

import keras
import tensorflow as tf

from tf_labelguard._base import _compat
from tf_labelguard._base._compat import TensorSet
from tf_labelguard.guards._handoff import current_graph, waiting_tickets

_NEXT_BATCH = "IteratorGetNext"  # Its input is a resource, like a weight's.
_PASS_NO_GRADIENT = ("StopGradient", "ZerosLike", "OnesLike", _NEXT_BATCH)
_READ_ONLY_SHAPES = ("Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike")
_MOST_NAMES = 6
_CURE = "Send that through the guard too, or use lg.protect (on Keras 2, lg.keras2.insert_guard)."
_gates: "weakref.WeakKeyDictionary[tf.Graph, set[str]]" = weakref.WeakKeyDictionary()


def compiled_losses() -> int:
    """How many losses the Keras model has whose step is running, or 0 outside one."""
    step = _compat.running(_compat.model_classes(), ("train_step",))
    losses = getattr(step["self"], "loss", None) if step else None
    return sum(loss is not None for loss in tf.nest.flatten(losses))


def mark_as_gate(tensor: tf.Tensor) -> None:
    """Notes that a guard decides all gradients that pass through the op that made `tensor`."""
    if tf.is_symbolic_tensor(tensor):
        _gates.setdefault(tensor.graph, set()).add(tensor.op.name)


def watched_below(cut: tf.Tensor) -> list[tf.Tensor]:
    """The weights and watched tensors that `cut` comes from. A raw feature may go anywhere.

    Call it going forward, while the tape records.
    """
    if not _is_in_graph(cut):
        return []
    variables = _variable_handles(cut.graph)
    return [each for each in _reach([cut], _sources) if each in variables or _compat.tape_watches(each)]


def refuse_jacobian(guard: keras.layers.Layer) -> None:
    if _compat.running(tf.GradientTape, ("jacobian", "batch_jacobian")):
        raise ValueError(
            f"A Jacobian through {type(guard).__name__} shows it one row at a time, and no noise hides a "
            "row that is alone. Use tape.gradient on the batch's loss."
        )


def refuse_routes(guard: keras.layers.Layer, below: Sequence[tf.Tensor], gate: tf.Tensor) -> None:
    """Call it going backward. `below` is from `watched_below`, and `gate` is the guard's output."""
    if compiled_losses() > 1:
        warnings.warn(
            f"{type(guard).__name__} protects one label, and the labels of the other outputs stay exposed. "
            "lg.protect guards each label, or has you name it in public=.",
            RuntimeWarning,
            stacklevel=2,
        )
    if not _is_in_graph(gate):
        return
    ops = gate.graph.get_operations()
    start = ops.index(gate.op)
    forward = {*ops[:start], *itertools.takewhile(lambda op: not _compat.is_backward(op), ops[start:])}
    if readers := _weights_beside(gate, forward):
        more = f" and {len(readers) - _MOST_NAMES} more" if len(readers) > _MOST_NAMES else ""
        raise ValueError(
            "Weights learn from true labels around the guard, on an input that also feeds the cut: "
            f"{', '.join(readers[:_MOST_NAMES])}{more}. If the partner holds them, their gradient gives "
            f"every label away. {_CURE} If they are yours, give your copy of that feature its own input."
        )
    following = _reach([gate], lambda x: [y for op in x.consumers() if op in forward for y in op.outputs])
    if not _unguarded_sources(following).isdisjoint(below):
        raise ValueError(f"The cut also reaches the loss around the guard, which gives labels away. {_CURE}")


def refuse_unused_guards(predictions: tf.Tensor) -> None:
    """A guard whose result was dropped never runs backward, so the loss must look for it."""
    tickets = [ticket for ticket in waiting_tickets() if ticket.gate is not None]
    if not tickets:
        return
    upstream = _reach(filter(_is_in_graph, tf.nest.flatten(predictions)), lambda x: x.op.inputs)
    used = {ticket.owner for ticket in tickets if ticket.gate in upstream}
    if names := sorted({type(ticket.owner).__name__ for ticket in tickets if ticket.owner not in used}):
        raise ValueError(
            f"The output of {', '.join(names)} does not reach this wrapped loss, so the gradient goes around "
            "the guard and gives the labels away. Go on with what it returns: cut = guard(cut)."
        )


def _weights_beside(gate: tf.Tensor, forward: Set[tf.Operation]) -> list[str]:
    """Names the ops whose weights learn around every guard, from an input that this guard's cut reads."""
    captured = TensorSet(held for _, held in gate.graph.captures)
    batch = TensorSet(x for op in forward if _brings_the_batch(op, captured) for x in op.outputs)

    def earlier(tensor: tf.Tensor) -> list[tf.Tensor]:
        return [] if tensor in batch or tensor.op.type in _READ_ONLY_SHAPES else list(tensor.op.inputs)

    def later(tensor: tf.Tensor) -> list[tf.Tensor]:
        readers = [op for op in tensor.consumers() if op in forward and op.type not in _READ_ONLY_SHAPES]
        return [out for op in readers for out in op.outputs]

    gates = [x for op in forward for x in op.outputs if _is_gate(x)]
    ours = batch - _reach(gates, earlier)  # The labels are among these.
    partners = batch & _reach([gate], earlier)
    unguarded = _unguarded_sources(_reach([gate, *ours], later)) - _reach(gates, later)
    beside = _reach(partners, lambda x: [each for each in later(x) if not _is_gate(each)])
    variables, learning = _variable_handles(gate.graph), _reach(beside & unguarded, _sources)
    return sorted({x.op.name for x in learning if not variables.isdisjoint(_sources(x))})


def _unguarded_sources(head: Set[tf.Tensor]) -> Set[tf.Tensor]:
    """Where gradients flow from `head`. A scalar from outside it is a regulariser, which no label enters."""

    def is_penalty(tensor: tf.Tensor) -> bool:
        return tensor.dtype.is_floating and tensor.shape.rank == 0 and tensor not in head

    return _reach(head, lambda x: [each for each in _sources(x) if not is_penalty(each)])


def _reach(start: Iterable[tf.Tensor], step: Callable[[tf.Tensor], Iterable[tf.Tensor]]) -> Set[tf.Tensor]:
    found, waiting = TensorSet(), list(start)
    while waiting:
        if (tensor := waiting.pop()) not in found:
            found.add(tensor)
            waiting += step(tensor)
    return found


def _sources(tensor: tf.Tensor) -> list[tf.Tensor]:
    """The tensors that a gradient flows to from this one, unless a guard is in the way."""
    stops = tensor.op.type in _PASS_NO_GRADIENT or _is_gate(tensor) or not _differentiable(tensor)
    return [] if stops else [*filter(_differentiable, tensor.op.inputs)]


def _differentiable(tensor: tf.Tensor) -> bool:
    return bool(tensor.dtype.is_floating or tensor.dtype == tf.resource)


def _is_gate(tensor: tf.Tensor) -> bool:
    return tensor.op.name in _gates.get(tensor.graph, ())


def _is_in_graph(tensor: tf.Tensor) -> bool:
    return tf.is_symbolic_tensor(tensor) and tensor.graph is current_graph()


def _variable_handles(graph: tf.Graph) -> Set[tf.Tensor]:
    return TensorSet(held for _, held in graph.captures if held.dtype == tf.resource)


def _brings_the_batch(op: tf.Operation, captured: Set[tf.Tensor]) -> bool:
    if op.type == "Placeholder":
        return op.outputs[0] not in captured and op.outputs[0].dtype not in (tf.resource, tf.variant)
    # Under tf.distribute a batch comes out of a test for the data set's end.
    unpacks = op.type in ("If", "StatelessIf") and any(x.dtype == tf.variant for x in op.inputs)
    return unpacks or op.type in (_NEXT_BATCH, "OptionalGetValue")
