"""The guards whose gradient comes from a shadow: a second head that sees private labels only."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_labelguard._base import _compat
from tf_labelguard.guards import _shadow
from tf_labelguard.guards._guard import Guard
from tf_labelguard.guards._step_parts import Boundary, Crossing, HeadPass, Reply, Target
from tf_labelguard.guards._tensors import dense, detached, is_float, joined
from tf_labelguard.ops._batch import double
from tf_labelguard.ops._cell import Cell
from tf_labelguard.ops._distance_correlation import penalty as distance_correlation_penalty
from tf_labelguard.ops._inputs import as_rows
from tf_labelguard.ops._replicas import replica_count
from tf_labelguard.privacy._statement import PrivacyStatement
from tf_labelguard.privacy._tasks import LabelTask

_ASSUMPTIONS = (
    "No feature was computed from the label. What the features predict anyway is not hidden.",
    "Which examples exist, and their order and batches, do not depend on any label.",
    "The partner's half and the shadow began from weights that these labels did not enter, and true "
    "labels chose no setting and no stopping point.",
    "The partner sees neither the served head, nor its predictions or metrics, nor the key.",
    "A user with m examples spends m times as much.",
)


@dataclass(frozen=True)
class GuardedOutput:
    """One of the shadow's outputs, and how to read it."""

    index: int
    task: LabelTask
    from_logits: Callable[[tf.Tensor], bool]


class ShadowGuard(Guard):
    """A subclass supplies the private labels in `admit`, and their loss in `_row_losses`.

    `admit` returns `(private, sendable)`: a tensor of private labels for each output that is not public, and
    whether the batch was valid and paid for. No true label of those outputs goes further.
    """

    shadow: keras.layers.Layer

    @property
    def has_proof(self) -> bool:
        return self.enabled

    @property
    def shareable_head(self) -> keras.layers.Layer | None:
        return getattr(self, "shadow", None) if self.enabled else None

    def _row_losses(
        self, task: LabelTask, probabilities: tf.Tensor, private: tf.Tensor, tasks: int
    ) -> tf.Tensor:
        """The loss of each row and column. `probabilities` is (rows, columns, classes)."""
        raise NotImplementedError

    def _as_shares(self, task: LabelTask, private: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
        """Private labels as (rows, columns, classes)."""
        return task.one_hot(private, dtype)

    def _from_logits(self, scores: tf.Tensor, loss_from_logits: bool | None) -> bool:
        return not _compat.is_activated(scores) and loss_from_logits is not False

    def _task(self, shape: tf.TensorShape, binary_loss: bool | None) -> LabelTask:
        return LabelTask.of(shape, bool(binary_loss))

    @property
    def _sum_kl(self) -> float:
        """The strength in the monitor's unit."""
        raise NotImplementedError

    def connect(self, boundary: Boundary) -> None:
        if boundary.make_shadow is not None and self._runtime.boundary is not None:
            raise ValueError(
                f"The guard {self.name!r} stands in another model. Make a new one for this model."
            )
        if self.enabled and boundary.make_shadow is not None:
            shadow = boundary.make_shadow()
            if hasattr(self, "shadow"):
                del self.shadow
            self.shadow = shadow
        super().connect(boundary)

    def _guarded(self, targets: Sequence[Target]) -> list[GuardedOutput]:
        def output(target: Target) -> GuardedOutput:
            task = self._task(target.shape, target.loss.binary)
            return GuardedOutput(target.index, task, lambda x: self._from_logits(x, target.loss.from_logits))

        return [output(target) for target in targets if not target.public]

    def _true_classes(self, targets: Sequence[Target]) -> tuple[list[tf.Tensor], tf.Tensor]:
        """The class numbers of each guarded output, and whether all were valid."""
        labels = [target.labels for target in targets if not target.public]
        pairs = zip(self._guarded(targets), labels, strict=True)
        numbers, valid = zip(*(output.task.class_numbers(y, y) for output, y in pairs), strict=True)
        return list(numbers), tf.reduce_all(valid)

    def _count_positives(self, task: LabelTask, classes: tf.Tensor) -> None:
        cell = self._runtime.cells.get("positives", lambda: Cell(np.zeros(2, np.int64)))
        positive = tf.cast(_is_positive(task, classes), tf.int64)
        cell.add(tf.stack([tf.reduce_sum(positive), tf.size(positive, tf.int64)]))

    def _shadow_argument(self, cut: Sequence[tf.Tensor], own: Mapping[str, Any]) -> Any:
        assert self._runtime.boundary is not None
        return [*cut, *(own[name] for name in self._runtime.boundary.shadow_inputs)]

    def reply(self, head: HeadPass) -> Reply:
        if not self.enabled:
            return Reply(head.clean())
        private, sendable = head.admitted
        self._choose_path()
        argument = (
            head.head_argument if self._reads_like_the_head else self._shadow_argument(head.cut, head.own)
        )
        run = ShadowPass(self, argument, sum(map(is_float, head.cut)), training=True)
        run.require_apart(head.head_variables)
        run.describe(self._guarded(head.targets), [target for target in head.targets if target.public])
        scale = head.scale_loss(tf.constant(1.0))
        factor = tf.cast(sendable, tf.float32) * scale / replica_count()
        loss, gradients = run.gradients(private, factor, [*run.cut, *run.weights], regularised=True)

        def unscaled(gradients: Sequence[Any]) -> list[tf.Tensor]:
            return [dense(g, x) / tf.cast(scale, x.dtype) for g, x in zip(gradients, run.cut, strict=False)]

        sent = unscaled(gradients)
        if self._runtime.observers:
            labels, _ = self._true_classes(head.targets)
            run.show(labels, sent, lambda these: unscaled(run.gradients(these, factor, run.cut)[1]), use=0)
        return Reply(sent, gradients[len(run.cut) :], loss)

    @property
    def _reads_like_the_head(self) -> bool:
        """Whether the shadow is a whole copy of the head, as a bare layer's is."""
        return self._runtime.boundary is None or self._runtime.boundary.make_shadow is None

    def private_loss(
        self, cut: Sequence[tf.Tensor], own: Mapping[str, Any], targets: Sequence[Target], admitted: Any
    ) -> tf.Tensor:
        run = ShadowPass(self, self._shadow_argument(cut, own), sum(map(is_float, cut)), training=False)
        run.describe(self._guarded(targets), [target for target in targets if target.public])
        return run.loss(admitted[0])

    def privacy_statement(self, *, positive_rate: float | None = None) -> PrivacyStatement:
        """`positive_rate` is by default that of the rows that this process has trained on."""
        if positive_rate is None:
            cells = [cell for name, cell in self._runtime.cells.items() if name == "positives"]
            positives, rows = sum((cell.read().numpy() for cell in cells), np.zeros(2))
            positive_rate = float(positives / rows) if rows else None
        statement, boundary = super().privacy_statement(positive_rate=positive_rate), self._runtime.boundary
        if not self.enabled:
            return statement
        assumptions = [*_ASSUMPTIONS, *statement.assumptions]
        if boundary is not None and not self._reads_like_the_head:
            statement = replace(statement, inputs=(*boundary.partner_inputs, *boundary.shadow_inputs))
            shown = list(boundary.shadow_inputs)
        else:
            shown = list(boundary.own_inputs if boundary else list(self._runtime.bare_tensors)[1:])
        if shown:
            assumptions.append(
                f"The partner may learn these inputs of ours, and all that they predict: {', '.join(shown)}."
            )
        if statement.public:
            assumptions.append("The partner has the public labels already. What they imply is not hidden.")
        return replace(statement, assumptions=tuple(assumptions))


def _is_positive(task: LabelTask, classes: tf.Tensor) -> tf.Tensor:
    """Of the first column; and of several classes, the last against the rest."""
    return tf.reshape(classes, [-1, task.columns])[:, 0] == task.classes - 1


class ShadowPass:
    """The shadow's pass over one batch. The first `cut_count` float tensors of its argument are the cut."""

    def __init__(self, guard: ShadowGuard, argument: Any, cut_count: int, training: Any) -> None:
        self._guard, copies = guard, detached(argument)
        self.inputs = [*filter(is_float, tf.nest.flatten(copies))]
        self.cut = self.inputs[:cut_count]
        self.weights = [weight.value for weight in guard.shadow.trainable_weights]
        self._tape = tf.GradientTape(persistent=True)
        with self._tape:
            self._tape.watch(self.inputs)
            options = _compat.training_option(guard.shadow, training)
            self.scores = tf.nest.flatten(guard.shadow(copies, **options))

    def require_apart(self, head_variables: Sequence[keras.Variable]) -> None:
        """Also catches a layer that reaches the head's weights through a closure."""
        read = {id(variable) for variable in self._tape.watched_variables()}
        if any(id(variable.value) in read for variable in head_variables):
            raise ValueError(_shadow.SHARES_A_LAYER)

    def describe(self, guarded: Sequence[GuardedOutput], public: Sequence[Target] = ()) -> None:
        self._guarded, self._public = guarded, public

    def loss(self, private: Sequence[tf.Tensor]) -> tf.Tensor:
        """The mean over rows. Sample weights are left out, since they often follow from true labels."""
        rows = tf.maximum(tf.cast(tf.shape(self.scores[0])[0], tf.float32), 1)
        tasks, losses = sum(output.task.columns for output in self._guarded), []
        for output, labels in zip(self._guarded, private, strict=True):
            scores = self.scores[output.index]
            probabilities = output.task.probabilities(scores, output.from_logits(scores))
            each = self._guard._row_losses(output.task, probabilities, labels, tasks)
            losses.append(tf.cast(tf.reduce_sum(each), tf.float32) / (rows * output.task.columns))
        for target in self._public:  # Keras's losses divide by the number of replicas themselves.
            value = target.loss.value(target.labels, self.scores[target.index])
            losses.append(tf.cast(value, tf.float32) * replica_count())
        return tf.add_n(losses)

    def gradients(
        self,
        private: Sequence[tf.Tensor],
        factor: tf.Tensor,
        sources: Sequence[Any],
        *,
        regularised: bool = False,
    ) -> tuple[tf.Tensor, list[Any]]:
        """The loss on `private`, and the gradients of that loss with its penalties, times `factor`."""
        guard = self._guard
        with self._tape:
            terms = [loss := self.loss(private)]
            if guard.distance_correlation:
                pairs = zip(self._guarded, private, strict=True)
                shares = [as_rows(guard._as_shares(output.task, y, tf.float32)) for output, y in pairs]
                penalty = distance_correlation_penalty(joined(self.cut), tf.concat(shares, 1))
                terms.append(guard.distance_correlation * penalty)
            if regularised:
                terms += [tf.reduce_sum(tf.cast(term, tf.float32)) for term in guard.shadow.losses]
            total = tf.add_n(terms)
        return loss, list(self._tape.gradient(total, sources, factor))

    def show(
        self,
        labels: Sequence[tf.Tensor],
        sent: Sequence[tf.Tensor],
        supposing: Callable[[Sequence[tf.Tensor]], Sequence[tf.Tensor]],
        use: int,
    ) -> None:
        """Tells the observers of the first task. `supposing` gives the cut's gradient under other labels."""
        guard, task = self._guard, self._guarded[0].task

        def candidates() -> list[tf.Tensor]:
            firsts = (tf.zeros_like(labels[0]) + y for y in (0, task.classes - 1))
            return [joined(supposing([first, *labels[1:]])) for first in firsts]

        positive = tf.cast(_is_positive(task, labels[0]), tf.float32)
        report = double([math.nan, guard._sum_kl, 0])
        rows = joined(self.cut), joined(supposing(labels)), joined(sent)
        guard._notify(Crossing(*rows, positive, report, guard._choose_path(), use, candidates))
