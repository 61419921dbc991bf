"""One training pass through LabelDP. True labels enter `_randomized`, and only its result goes on."""

import math
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from tf_labelguard.layers import _handoff
from tf_labelguard.layers._guard import Crossing
from tf_labelguard.layers._label_dp import _ledger, _shadow, _side_doors
from tf_labelguard.layers._label_dp._randomizer import Mechanism, digest, id_numbers
from tf_labelguard.layers._label_dp._tasks import Task, widened
from tf_labelguard.ops.internal import as_rows, distance_correlation_penalty, double, per_row, response_loss

if TYPE_CHECKING:
    from tf_labelguard.layers._label_dp._layer import LabelDP


def is_float(tensor: Any) -> bool:
    return isinstance(tensor, tf.Tensor) and tensor.dtype.is_floating


def _detached(inputs: Any) -> Any:
    return tf.nest.map_structure(lambda x: tf.stop_gradient(x) if is_float(x) else x, inputs)


class Step:
    def __init__(self, guard: "LabelDP", inputs: Any, labels: Any, ids: Any, training: Any) -> None:
        self._guard, self._ids = guard, ids
        self._inputs = [x for x in tf.nest.flatten(inputs) if is_float(x)]
        self._scale, skips_steps = guard._loss_scale()

        options = guard._call_options(guard.head, training)
        if skips_steps:
            served = _shadow.run_without_overflow(guard.head, _detached(inputs), options)
        else:
            served = tf.nest.map_structure(widened, guard.head(_detached(inputs), **options))
        self._served = tf.nest.flatten(served)
        _side_doors.check_losses(len(self._served))

        copies = _detached(inputs)
        weights = [weight.value for weight in guard.shadow.trainable_weights]
        self._sources = [*filter(is_float, tf.nest.flatten(copies)), *weights]
        self._tape = tf.GradientTape(persistent=True, watch_accessed_variables=False)
        with self._tape:
            self._tape.watch(self._sources)
            self._scores = tf.nest.flatten(
                guard.shadow(copies, **guard._call_options(guard.shadow, training))
            )
        if [x.shape[1:] for x in self._scores] != [x.shape[1:] for x in self._served]:
            raise ValueError("The shadow's outputs differ from the head's. Give both the same shapes.")

        self._answers: dict[Any, list[Any]] = {}
        self._gated = _shadow.gate(self._served, [*self._inputs, *weights], self._backward)
        self.outputs = tf.nest.pack_sequence_as(served, self._gated)
        self._ticket = _handoff.Ticket(guard, labels, True, self._gated)

    def _backward(self, *upstream: tf.Tensor) -> list[Any]:
        # `upstream` goes to the served head alone, so no weight or loss that true labels enter goes down.
        graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
        if graph not in self._answers:  # A persistent tape may ask twice, and must not get a second draw.
            self._answers[graph] = self._answer()
        return [*upstream, *self._answers[graph]]

    def _answer(self) -> list[Any]:
        self._ticket.close()
        claims = self._ticket.redeem_each(self.outputs)
        _side_doors.check_graph(
            self._inputs, [*self._served, *(claim.labels for claim in claims)], self._gated
        )
        mechanism = self._guard._mechanism(self._scores, claims)
        self._mechanism, self._claims, self._path = mechanism, claims, self._guard._choose_path()
        parts = zip(mechanism.tasks, claims, self._scores, strict=True)
        labels, valid = zip(*(task.class_numbers(claim.labels, x) for task, claim, x in parts), strict=True)
        readable = tf.reduce_all(valid)
        randomized, paid = self._randomized(mechanism, list(labels), readable)
        # XLA cannot raise. Bad labels then give NaN, and a spent budget or a wrong key gives zeros.
        factor = tf.where(readable, tf.cast(paid, tf.float32), math.nan) * self._scale
        gradients = self._gradients(randomized, factor, self._sources)
        if self._guard._runtime.observers:
            self._show(list(labels), gradients[0], factor)
        return gradients

    def _randomized(
        self, mechanism: Mechanism, labels: list[tf.Tensor], valid: tf.Tensor
    ) -> tuple[list[tf.Tensor], tf.Tensor]:
        guard, path, entries, fingerprint = self._guard, self._path, None, 0
        if self._ids is None:
            randomized = mechanism.randomize_afresh(labels, guard._key(path), path)
        else:
            ids = per_row(id_numbers(self._ids), self._scores[0], "There must be one ID for each row.")
            key, fingerprint = guard._keyed(mechanism)
            randomized = mechanism.randomize(labels, key.words.read(), ids, path)
            if guard.ledger_ids:
                entries = _ledger.entries(key.pseudonyms(ids, path), mechanism.tasks, labels)
        setting = digest(mechanism.identity(), bool(fingerprint))
        most = max(task.classes for task in mechanism.tasks)
        return randomized, guard.accountant.charge(
            mechanism.epsilon, setting, fingerprint, entries, most, valid
        )

    def _gradients(self, labels: list[tf.Tensor], factor: tf.Tensor, sources: list[Any]) -> list[Any]:
        """Of the shadow's loss on `labels`, times `factor`."""
        guard, epsilon, one_hots, losses = self._guard, self._mechanism.task_epsilon, [], []
        rows = tf.maximum(tf.cast(tf.shape(self._scores[0])[0], tf.float32), 1)
        with self._tape:
            for task, scores, y, claim in zip(
                self._mechanism.tasks, self._scores, labels, self._claims, strict=True
            ):
                probabilities = self._probabilities(task, scores, claim)
                one_hots.append(task.one_hot(y, probabilities.dtype))
                each = response_loss(probabilities, one_hots[-1], epsilon, guard.negative_rate)
                losses.append(tf.cast(tf.reduce_sum(each), tf.float32) / (rows * task.columns))
            if guard.distance_correlation:
                flat = tf.concat([as_rows(one_hot) for one_hot in one_hots], 1)
                penalty = distance_correlation_penalty(as_rows(self._sources[0]), flat)
                losses.append(guard.distance_correlation * penalty)
            total = tf.add_n(losses)
        return list(self._tape.gradient(total, sources, factor))

    def _probabilities(self, task: Task, scores: tf.Tensor, claim: _handoff.Claim) -> tf.Tensor:
        from_logits = self._guard.from_logits
        if from_logits is None:
            activated = hasattr(scores, "_keras_logits")  # Keras's sigmoid and softmax leave this mark.
            direct = any(claim.predictions is output for output in self._gated)
            from_logits = not activated and not (direct and claim.from_logits is False)
        return task.probabilities(scores, from_logits)

    def _show(self, labels: list[tf.Tensor], sent: Any, factor: tf.Tensor) -> None:
        """The monitor gets the first task, and of several classes the last against the rest."""
        task, cut = self._mechanism.tasks[0], self._inputs[0]

        def rows(gradient: Any) -> tf.Tensor:
            gradient = tf.zeros_like(cut) if gradient is None else tf.convert_to_tensor(gradient)
            gradient.set_shape(cut.shape)
            return as_rows(gradient)

        def supposing(these: list[tf.Tensor]) -> tf.Tensor:
            return rows(self._gradients(these, factor, self._sources[:1])[0])

        def candidates() -> list[tf.Tensor]:
            return [supposing([tf.zeros_like(labels[0]) + y, *labels[1:]]) for y in (0, task.classes - 1)]

        positive = tf.cast(tf.reshape(labels[0], [-1, task.columns])[:, 0] == task.classes - 1, tf.float32)
        report = double([math.nan, self._guard.sum_kl, 0])
        use = self._ticket.use
        crossing = Crossing(
            as_rows(cut), supposing(labels), rows(sent), positive, report, self._path, use, candidates
        )
        for observer in self._guard._runtime.observers:
            observer(crossing)
