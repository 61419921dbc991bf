"""Pairs each forward pass through a guard with the labels of the loss that follows it.

A guard opens a ticket as it runs forward, the next wrapped loss fills it, and the guard reads it as it
runs backward. All of this happens in Python, once per trace. Tickets belong to one thread and one graph,
so replicas cannot see each other's, and a traced function cannot keep an old batch's labels.
"""

import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from tf_labelguard._base._compat import tape_is_recording

_NO_LABELS = (
    "{name} needs this batch's labels, and none reached it. Compile with loss=lg.with_labels(loss), or "
    "call the layer with labels=. On Keras 2 the wrapper is lg.keras2.with_labels. The forward pass and the "
    "loss must run in the same tf.function, or both outside one."
)
_AMBIGUOUS = (
    "{name} cannot tell which labels belong to its forward pass. Wrap only the loss of the one label to "
    "protect in with_labels, and compute it before the next forward pass; or call the layer with labels=."
)


@dataclass
class LossInputs:
    """The labels and predictions that a wrapped loss received in this step."""

    labels: Any
    probabilities: Callable[[], tf.Tensor | None] = lambda: None
    is_plain: bool = False  # Whether a row's gradient is its probability less its label, times a Jacobian.
    is_alone: bool = True  # Whether no other loss adds to the gradient.
    guard_calls: int = 1  # How often the guard ran in this step. Each call may show the same rows.
    contested: bool = False  # Another loss came with other labels, and no forward pass of its own.
    shared: bool = False  # It filled several tickets, so one of them may be another batch's.
    backward_at: int = -1


def current_graph() -> tf.Graph | None:
    return None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()


class Ticket:
    """One forward pass through a guard, until its backward pass."""

    def __init__(self, owner: keras.layers.Layer, labels: Any, wants_labels: bool) -> None:
        self.owner, self.graph, self.wants_labels = owner, current_graph(), wants_labels
        self.loss = None if labels is None else LossInputs(labels)
        self.penalty: Callable[[Any], tf.Tensor] | None = None  # Of the labels; it joins their loss.
        self.drawn: tuple[tf.Tensor, tf.Tensor] | None = None  # A key and a memory, if drawn early.
        self.gate: tf.Tensor | None = None  # The output of a noise guard at work, in a traced step.
        # Which call of the layer this is, within one step.
        self.use = sum(ticket.owner is owner for ticket in _desk.open_tickets())
        self.calls = 1  # How many there are, which is known once the backward pass begins.
        _desk.tickets.add(self)
        _desk.clock += 1

    def close(self) -> None:
        alike = [each for each in _desk.tickets if each.owner is self.owner and each.graph is self.graph]
        for ticket in alike:
            ticket.calls = max(ticket.calls, len(alike))
        _desk.tickets.discard(self)

    def redeem(self) -> LossInputs:
        name = f"{type(self.owner).__name__} '{self.owner.name}'"
        if self.loss is None:
            raise ValueError(_NO_LABELS.format(name=name))
        if self.loss.contested or (self.loss.shared and self.loss.backward_at != _desk.clock):
            raise ValueError(_AMBIGUOUS.format(name=name))
        return self.loss


class _Desk(threading.local):
    def __init__(self) -> None:
        self.tickets: weakref.WeakSet[Ticket] = weakref.WeakSet()  # A dropped tape drops its tickets.
        self.last: Callable[[], LossInputs | None] = lambda: None
        self.clock = 0  # Counts forward passes.

    def open_tickets(self) -> list[Ticket]:
        graph = current_graph()
        return [ticket for ticket in self.tickets if ticket.graph is graph]


_desk = _Desk()


def guard_has_run() -> bool:
    """Whether a guard or a tap is waiting for its backward pass."""
    return bool(_desk.open_tickets())


def waiting_tickets() -> list[Ticket]:
    return [ticket for ticket in _desk.open_tickets() if ticket.loss is None]


def offer(loss: LossInputs, value: tf.Tensor) -> tf.Tensor:
    """Fills the waiting tickets, and returns the loss to differentiate."""
    tickets = [ticket for ticket in _desk.open_tickets() if ticket.wants_labels]
    waiting = [ticket for ticket in tickets if ticket.loss is None]
    if not waiting:
        last = _desk.last()
        differentiable = tape_is_recording() or not tf.executing_eagerly()
        if differentiable and last and last.labels is not loss.labels:
            last.contested |= any(ticket.loss is last for ticket in tickets)
        return value
    for ticket in waiting:
        ticket.loss = loss
        if ticket.penalty:
            penalty = tf.cast(ticket.penalty(loss.labels), value.dtype)
            value += penalty - tf.stop_gradient(penalty)
    _desk.last = weakref.ref(loss)
    loss.shared = len(waiting) > 1
    if not loss.shared:
        return value

    def backward(gradient: tf.Tensor) -> tf.Tensor:
        loss.backward_at = _desk.clock
        return gradient

    return tf.custom_gradient(lambda x: (tf.identity(x), backward))(value)
