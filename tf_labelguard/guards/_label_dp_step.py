"""One training pass through LabelDP as a bare layer, where gradients come from the user's own tape."""

import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_labelguard._base import _compat
from tf_labelguard.guards import _handoff, _routes, _shadow
from tf_labelguard.guards._shadow_guard import GuardedOutput, ShadowPass
from tf_labelguard.guards._tensors import dense, detached, is_float
from tf_labelguard.privacy._tasks import widened


class BareStep:
    """`guard` is the `LabelDP`. True labels enter its `_reports`, and only the result goes on."""

    def __init__(self, guard: Any, inputs: Any, labels: Any, ids: Any, training: Any) -> None:
        self._guard, self._ids = guard, ids
        self._inputs = [*filter(is_float, tf.nest.flatten(inputs))]
        self._below = _routes.watched_below(self._inputs)
        self._scale, skips_steps = guard._loss_scale()

        options = _compat.training_option(guard.head, training)
        if skips_steps:
            served = _shadow.run_without_overflow(guard.head, detached(inputs), options)
        else:
            served = tf.nest.map_structure(widened, guard.head(detached(inputs), **options))
        self._served = tf.nest.flatten(served)
        _routes.check_losses(len(self._served))

        self._shadow = ShadowPass(guard, inputs, 1, training)
        self._shadow.require_apart(guard.head.trainable_variables)
        if [x.shape[1:] for x in self._shadow.scores] != [x.shape[1:] for x in self._served]:
            raise ValueError("The shadow's outputs differ from the head's. Give both the same shapes.")

        for added in map(_compat.own_losses, _compat.all_layers(guard)):
            added[:] = map(widened, added)  # Keras cannot add losses of two types.

        self._answers: dict[Any, list[Any]] = {}
        self._gated = _shadow.gate(self._served, [*self._inputs, *self._shadow.weights], self._backward)
        _routes.mark_as_gate(self._gated[0])
        self.outputs = tf.nest.pack_sequence_as(served, self._gated)
        self._ticket = _handoff.Ticket(guard, labels, True, self._gated)

    def _backward(self, *upstream: tf.Tensor) -> list[Any]:
        # `upstream` goes to the served head alone, so no weight or loss that true labels enter goes down.
        graph = _handoff.current_graph()
        if graph not in self._answers:  # A persistent tape may ask twice, and must not get a second draw.
            self._answers[graph] = self._answer()
        return [*upstream, *self._answers[graph]]

    def _answer(self) -> list[Any]:
        guard, shadow = self._guard, self._shadow
        self._ticket.close()
        guard._choose_path()
        losses = self._ticket.redeem_each(self.outputs)
        tainted = [*self._served, *(loss.labels for loss in losses)]
        _routes.check_label_dp_routes(self._inputs[0], self._below, tainted, self._gated[0])
        outputs = [self._output(index, loss) for index, loss in enumerate(losses)]
        shadow.describe(outputs)
        with guard.collecting_errors() as checks:
            parts = zip(outputs, losses, shadow.scores, strict=True)
            labels, valid = zip(*(o.task.class_numbers(loss.labels, x) for o, loss, x in parts), strict=True)
            readable = tf.reduce_all(valid)
            reports, paid = guard._reports(outputs, labels, readable, self._ids, None)
        # Under XLA the step goes on. Bad labels then give NaN, and a spent budget or a wrong key gives zeros.
        with tf.control_dependencies(checks):
            factor = tf.where(readable, tf.cast(paid, tf.float32), math.nan) * self._scale
        _, gradients = shadow.gradients(reports, factor, [*shadow.inputs, *shadow.weights])

        def supposing(these: Sequence[tf.Tensor]) -> list[tf.Tensor]:
            return [dense(shadow.gradients(these, factor, shadow.cut)[1][0], shadow.cut[0])]

        if guard._runtime.observers:
            shadow.show(labels, [dense(gradients[0], shadow.cut[0])], supposing, self._ticket.use)
        return gradients

    def _output(self, index: int, loss: _handoff.LossInputs) -> GuardedOutput:
        """The loss says what the head gives only if nothing stands between them."""
        direct = any(loss.predictions is output for output in self._gated)
        from_logits = loss.from_logits if direct else None
        task = self._guard._task(self._shadow.scores[index].shape, loss.binary)
        return GuardedOutput(index, task, lambda scores: self._guard._from_logits(scores, from_logits))
