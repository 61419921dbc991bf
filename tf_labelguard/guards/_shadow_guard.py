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
from tf_labelguard.guards._shadow import trial_outputs
from tf_labelguard.guards._step_parts import Boundary, Crossing, HeadPass, Reply, RowNames, Target
from tf_labelguard.guards._tensors import dense, detached, is_float, joined
from tf_labelguard.ops._batch import double
from tf_labelguard.ops._cell import Cell
from tf_labelguard.ops._distance_correlation import penalty as distance_correlation_penalty
from tf_labelguard.ops._inputs import as_rows
from tf_labelguard.ops._replicas import replica_count
from tf_labelguard.privacy._statement import PrivacyStatement
from tf_labelguard.privacy._tasks import AMOUNTS, LabelTask

_ASSUMPTIONS = (
    "No feature was computed from the label. What the features predict anyway is not hidden.",
    "Which examples exist, and their order and batches, do not depend on any label.",
    "The partner's half and the shadow began from weights that these labels did not enter, and true "
    "labels chose no setting and no stopping point.",
    "The partner sees neither the served head, nor its predictions or metrics, nor the key.",
)

_LOGIT_OR_PROBABILITY = (
    "Neither the loss nor a last sigmoid or softmax says whether the output {name!r} is a logit or a "
    "probability. Say which with from_logits=True or False, or use one of Keras's cross-entropies. "
)
_NO_PROBABILITY = (
    "The output {name!r} is read as a probability, but can lie outside 0 to 1. End it with a sigmoid, or "
    "give the loss from_logits=True. "
)
_NO_CLASSES = (
    "The columns of the output {name!r} are read as classes, but do not add up to 1. End it with a softmax, "
    "or pass multi_label=True if each is its own yes-or-no task."
)
_LEAST_PROBABILITY = 1e-12


@dataclass(frozen=True)
class GuardedOutput:
    """An output whose label is not public, and how to read it. `from_logits` is what the user stated."""

    target: Target
    task: LabelTask
    from_logits: bool | None

    def require_readable(self, trial_scores: Callable[[], list[tf.Tensor]]) -> None:
        """Raises unless its scores are known to be logits, or behave as probabilities on trial inputs."""
        name, loss = self.target.name, self.target.loss
        if self.from_logits or (self.from_logits is None and loss.from_logits):
            return
        scores = trial_scores()[self.target.index]
        if self.from_logits is None and loss.from_logits is None and not _compat.is_activated(scores):
            raise ValueError(_LOGIT_OR_PROBABILITY.format(name=name) + AMOUNTS)
        values = np.asarray(scores, float)
        if (np.abs(values - 0.5) > 0.51).any():
            raise ValueError(_NO_PROBABILITY.format(name=name) + AMOUNTS)
        if self.task.softmax and loss.binary is None and (np.abs(values.sum(1) - 1) > 0.02).any():
            raise ValueError(_NO_CLASSES.format(name=name))

    def probabilities(self, scores: tf.Tensor) -> tf.Tensor:
        """Shaped (rows, columns, classes). It looks behind a sigmoid, and clips, as Keras's losses do."""
        is_inferred = self.from_logits is None and self.target.loss.from_logits
        if self.from_logits or (is_inferred and not _compat.is_activated(scores)):
            return self.task.probabilities(scores, from_logits=True)
        clipped = tf.clip_by_value(self.task.probabilities(scores, from_logits=False), _LEAST_PROBABILITY, 1)
        return clipped / tf.reduce_sum(clipped, 2, keepdims=True)


class ShadowGuard(Guard):
    """A subclass makes the private labels in `_privatize`, and gives their loss in `_row_losses`."""

    shadow: keras.layers.Layer

    def __init__(self, *, from_logits: bool | Sequence[bool] | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.from_logits = from_logits

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "from_logits": self.from_logits}

    @property
    def has_proof(self) -> bool:
        return self.enabled

    @property
    def shareable_head(self) -> keras.layers.Layer | None:
        return getattr(self, "shadow", None) if self.enabled else None

    def _privatize(self, targets: Sequence[Target], row_names: RowNames) -> tuple[list[tf.Tensor], tf.Tensor]:
        """Private labels for each guarded output, and whether the batch was valid and paid for.

        No true label of those outputs goes further.
        """
        raise NotImplementedError

    def _row_losses(
        self, task: LabelTask, probabilities: tf.Tensor, private: tf.Tensor, tasks: int
    ) -> tf.Tensor:
        """The loss of each row and column. `probabilities` is (rows, columns, classes)."""
        raise NotImplementedError

    def _as_shares(self, task: LabelTask, private: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
        """Private labels as (rows, columns, classes)."""
        return task.one_hot(private, dtype)

    def _task(self, shape: tf.TensorShape, binary_loss: bool | None) -> LabelTask:
        return LabelTask.of(shape, bool(binary_loss))

    @property
    def sum_kl(self) -> float:
        """The strength in the monitor's unit."""
        raise NotImplementedError

    def connect(self, boundary: Boundary) -> None:
        if self._runtime.boundary is not None:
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
            stated = self.from_logits
            from_logits = stated[target.index] if isinstance(stated, Sequence) else stated
            return GuardedOutput(target, self._task(target.shape, target.loss.binary), from_logits)

        outputs = [output(target) for target in targets if not target.public]
        for each in outputs:
            each.require_readable(self._trial_scores)
        return outputs

    def _trial_scores(self) -> list[tf.Tensor]:
        """The shadow's outputs for extreme inputs."""
        if not self._runtime.trial_scores:
            self._runtime.trial_scores = trial_outputs(self.shadow, spread=30.0)
        return self._runtime.trial_scores

    def check_targets(self, targets: Sequence[Target]) -> None:
        if self.enabled:
            self._guarded(targets)

    def admit(self, targets: Sequence[Target], row_names: RowNames) -> Any:
        """Rows of public weight 0 need no label. They get a private label of 0, and weigh nothing."""
        if not self.enabled:
            return ()
        private, sendable = self._privatize(*labelled_rows(targets, row_names))
        if (weights := _largest_weights(targets)) is None:
            return private, sendable

        def spread(labels: tf.Tensor, columns: int) -> tf.Tensor:
            shape = [tf.size(weights, tf.int64), columns]
            return tf.reshape(
                tf.scatter_nd(tf.where(weights > 0), tf.reshape(labels, [-1, columns]), shape), [-1]
            )

        pairs = zip(private, self._guarded(targets), strict=True)
        return [spread(labels, output.task.columns) for labels, output in pairs], sendable

    def _true_classes(self, targets: Sequence[Target]) -> tuple[list[tf.Tensor], tf.Tensor]:
        """The class numbers of each guarded output, and whether all were valid."""
        outputs = self._guarded(targets)
        numbers, valid = zip(
            *(x.task.class_numbers(x.target.labels, x.target.labels) for x in outputs), strict=True
        )
        return list(numbers), tf.reduce_all(valid)

    def _count_positives(self, task: LabelTask, classes: tf.Tensor) -> None:
        cell = self._runtime.cells.get("positives", lambda: Cell(np.zeros(2, np.int64)))
        positive = tf.cast(_is_positive(task, classes), tf.int64)
        cell.add(tf.stack([tf.reduce_sum(positive), tf.size(positive, tf.int64)]))

    def reply(self, head: HeadPass) -> Reply:
        if not self.enabled:
            return Reply(head.clean())
        private, sendable = head.admitted
        self._choose_path()
        run = _ShadowPass(self, head.cut, head.own, head.targets, training=True)
        run.require_apart(head.head_variables)
        scale = head.scale_loss(tf.constant(1.0))
        factor = tf.cast(sendable, tf.float32) * scale / replica_count()
        loss, gradients = run.gradients(private, factor, [*run.cut, *run.weights], regularised=True)

        def unscaled(gradients: Sequence[Any]) -> list[tf.Tensor]:
            return [dense(g, x) / tf.cast(scale, x.dtype) for g, x in zip(gradients, run.cut, strict=False)]

        sent = unscaled(gradients)
        if self._runtime.observers:
            labels, _ = self._true_classes(head.targets)
            run.show(labels, sent, lambda these: unscaled(run.gradients(these, factor, run.cut)[1]))
        return Reply(sent, gradients[len(run.cut) :], loss)

    def private_loss(
        self, cut: Sequence[tf.Tensor], own: Mapping[str, Any], targets: Sequence[Target], admitted: Any
    ) -> tf.Tensor:
        """The shadow's loss on a batch's private labels, without training."""
        return _ShadowPass(self, cut, own, targets, training=False).loss(admitted[0])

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
        shown = boundary.shadow_inputs if boundary else ()
        statement = replace(statement, inputs=(*(boundary.partner_inputs if boundary else ()), *shown))
        if shown:
            assumptions.append(
                f"The partner may learn these inputs of ours, and all that they predict: {', '.join(shown)}."
            )
        if statement.public:
            assumptions.append("The partner has the public labels already. What they imply is not hidden.")
        return replace(statement, assumptions=tuple(assumptions))


def labelled_rows(targets: Sequence[Target], row_names: RowNames) -> tuple[Sequence[Target], RowNames]:
    """Leaves out the rows of public weight 0, which can so be reported later, once they have a label.

    The row names then hold the "weights" too.
    """
    if (weights := _largest_weights(targets)) is None:
        return targets, row_names
    is_labelled = weights > 0

    def kept(x: Any) -> Any:
        if x is None or tf.is_tensor(x):
            return x if x is None else tf.boolean_mask(x, is_labelled)
        return np.asarray(x)[is_labelled.numpy()]

    targets = [
        replace(target, labels=kept(target.labels), weights=kept(target.weights)) for target in targets
    ]
    return targets, tf.nest.map_structure(kept, {**row_names, "weights": weights})


def _largest_weights(targets: Sequence[Target]) -> tf.Tensor | None:
    """Each row's largest public weight among the guarded outputs, or None unless all have such weights."""
    weights = [target.weights for target in targets if not target.public]
    return None if any(each is None for each in weights) else tf.reduce_max(weights, axis=0)


def _is_positive(task: LabelTask, classes: tf.Tensor) -> tf.Tensor:
    """Of the first column; and of several classes, the last against the rest."""
    return tf.reshape(classes, [-1, task.columns])[:, 0] == task.classes - 1


class _ShadowPass:
    """The shadow's pass over one batch."""

    def __init__(
        self,
        guard: ShadowGuard,
        cut: Sequence[tf.Tensor],
        own: Mapping[str, Any],
        targets: Sequence[Target],
        *,
        training: bool,
    ) -> None:
        assert guard._runtime.boundary is not None
        self._guard, self._guarded = guard, guard._guarded(targets)
        self._public = [target for target in targets if target.public]
        inputs = detached([*cut, *(own[name] for name in guard._runtime.boundary.shadow_inputs)])
        self.cut = [*filter(is_float, inputs[: len(cut)])]
        self.weights = [weight.value for weight in guard.shadow.trainable_weights]
        self._tape = tf.GradientTape(persistent=True)
        with self._tape:
            self._tape.watch(self.cut)
            self.scores = tf.nest.flatten(guard.shadow(inputs, training=training))

    def require_apart(self, head_variables: Sequence[keras.Variable]) -> None:
        """Also catches a layer that reaches the head's weights through a closure."""
        read = {id(variable) for variable in self._tape.watched_variables()}
        if any(id(variable.value) in read for variable in head_variables):
            raise ValueError(_shadow.SHARES_A_LAYER)

    def loss(self, private: Sequence[tf.Tensor]) -> tf.Tensor:
        """The mean over rows, with those of their weights that are public."""
        rows = tf.maximum(tf.cast(tf.shape(self.scores[0])[0], tf.float32), 1)
        tasks, losses = sum(output.task.columns for output in self._guarded), []
        for output, labels in zip(self._guarded, private, strict=True):
            probabilities = output.probabilities(self.scores[output.target.index])
            each = tf.cast(self._guard._row_losses(output.task, probabilities, labels, tasks), tf.float32)
            if output.target.weights is not None:
                each *= output.target.weights[:, None]
            losses.append(tf.reduce_sum(each) / (rows * output.task.columns))
        for target in self._public:  # Keras's losses divide by the number of replicas themselves.
            value = target.loss.value(target.labels, self.scores[target.index], target.weights)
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
    ) -> None:
        """Tells the observers of the first task. `supposing` gives the cut's gradient under other labels."""
        guard, task = self._guard, self._guarded[0].task

        def candidates() -> list[tf.Tensor]:
            firsts = (tf.zeros_like(labels[0]) + y for y in (0, task.classes - 1))
            return [joined(supposing([first, *labels[1:]])) for first in firsts]

        positive = tf.cast(_is_positive(task, labels[0]), tf.float32)
        report = double([math.nan, guard.sum_kl, 0])
        rows = joined(self.cut), joined(supposing(labels)), joined(sent)
        for observer in guard._runtime.observers:
            observer(Crossing(*rows, positive, report, guard._choose_path(), 0, candidates))
