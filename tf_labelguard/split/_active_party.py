"""The party that holds the labels."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, get_args

import keras
import numpy as np
import tensorflow as tf

from tf_labelguard._base import _checks, _compat
from tf_labelguard._base._ids import HashedIds
from tf_labelguard.guards._guard import Guard
from tf_labelguard.guards._label_dp import LabelDP
from tf_labelguard.guards._tap import LeakageTap
from tf_labelguard.monitor import LeakageMonitor
from tf_labelguard.privacy._statement import PrivacyStatement
from tf_labelguard.split import _party_state
from tf_labelguard.split._bad_batches import NanCheck, plain_errors
from tf_labelguard.split._cut_checks import checked_cut
from tf_labelguard.split._label_side import Labels, LabelSide, WeightKind
from tf_labelguard.split._model import SplitModel, make_guard
from tf_labelguard.split._optimizer import SplitOptimizer
from tf_labelguard.split._tracing import compiled, over_replicas


class ActiveParty:
    """Trains the head on a partner's embeddings, and returns only the guarded gradient. It has no transport.

    Every call of `train_step` is a new answer. A platform that retries must repeat the recorded reply. Made
    inside a `tf.distribute` strategy's scope, it spreads each batch over the replicas.

    Args:
        head: A `SplitModel`, of which only the head and the guard are used. Or a built model from the cut,
            or from `[*cut, *features]`, to the prediction. Or a `LabelDP` around such a model, which is then
            the guard, and whose shadow sees the features too.
        guard: A guard or its name, beside a plain head.
        optimizer: A Keras optimizer or its name. Under float16 it gets a loss scale.
        loss: By default a compiled `SplitModel`'s, or else binary cross-entropy on logits.
        monitor: Stepped after each batch. Under a guard with a proof it may not stop training.
        unguarded: Must be True to send gradients with no guard.
        cut_tensors: How many of a plain head's first inputs are the cut.
        shadow_inputs, public, sample_weights: As on `SplitModel`, beside a plain head.
        **guard_options: For a guard that is given by name, such as `key_file`.

    Example:
        head = keras.Sequential([keras.Input([8]), keras.layers.Dense(1)])
        party = lg.ActiveParty(head, guard="max-norm", optimizer="sgd")
        embedding = np.random.default_rng(0).normal(size=(64, 8)).astype("float32")  # From the partner.
        gradient = party.train_step(embedding, embedding[:, 0] > 0)  # For the partner.
        assert gradient.shape == embedding.shape
    """

    def __init__(
        self,
        head: keras.layers.Layer,
        *,
        guard: Any = None,
        optimizer: Any = "adam",
        loss: Any = None,
        monitor: LeakageMonitor | None = None,
        unguarded: bool = False,
        cut_tensors: int = 1,
        shadow_inputs: Sequence[str] = (),
        public: Sequence[str] = (),
        sample_weights: WeightKind | None = None,
        **guard_options: Any,
    ) -> None:
        if not isinstance(head, keras.layers.Layer):
            raise ValueError(f"head must be a Keras 3 layer or model, but is a {_checks.kind_of(head)}.")
        _checks.not_keras_2(optimizer=optimizer, loss=loss, monitor=monitor)
        self._side = _label_side(head, guard, guard_options, shadow_inputs, public)
        if sample_weights is not None:
            _checks.choice("sample_weights", sample_weights, get_args(WeightKind))
            self._side.sample_weights = sample_weights
        self.head, self.guard, self.monitor = self._side.head, self._side.guard, monitor
        if not self.guard.enabled and unguarded is not True:
            raise ValueError(
                "Without a guard the gradient gives every label away. Give one, or unguarded=True."
            )
        if not self.head.built:
            raise ValueError("The head is not built. Start it with keras.Input, or call it once.")
        self._strategy = getattr(self.head, "distribute_strategy", tf.distribute.get_strategy())
        if loss is not None or self._side.loss is None:
            self._side.loss = loss or keras.losses.BinaryCrossentropy(from_logits=True)
            self._side.compiled_loss = None
        with self._strategy.scope():
            if not self._side.connected and self._side.graph is not None:
                cut = self._side.graph.inputs[: _checks.count("cut_tensors", cut_tensors)]
                self._side.connect(cut if len(cut) > 1 else cut[0], {})
            self.optimizer = keras.optimizers.get(optimizer)
            half = any(layer.compute_dtype == "float16" for layer in _compat.all_layers(self.head))
            if half and not isinstance(self.optimizer, keras.optimizers.LossScaleOptimizer):
                self.optimizer = keras.optimizers.LossScaleOptimizer(self.optimizer)
            self._optimizers = SplitOptimizer(
                self.optimizer,
                shadow_variables=lambda: self._side.guard_variables,
                apart=self.guard.has_proof,
            )
        if monitor:
            monitor.attach(self.guard)
        self._step, self._predict = compiled(self._trace_step), compiled(self._trace_predict)
        self._private_loss, self._nan_check = (
            compiled(self._trace_private_loss),
            NanCheck(self._predict_without_cut),
        )

    @property
    def shareable_head(self) -> keras.layers.Layer | None:
        """The shadow, if the guard has one. It takes the cut, and then any features that it may see."""
        return self.guard.shareable_head

    def privacy_statement(self, *, positive_rate: float | None = None) -> PrivacyStatement:
        """What the partner can have learnt so far, and the assumptions that this rests on."""
        return self.guard.privacy_statement(positive_rate=positive_rate)

    def prepare(self, batches: Callable[[], Iterable[tuple[Any, Mapping[str, Any]]]]) -> None:
        """Shows all training rows to a guard that pools labels, before the first step.

        `batches()` starts one pass over them. For each batch it gives the labels, and a dict of those of
        "ids", "users", "groups" and "sample_weight" that `train_step` will get.
        """

        def converted() -> Iterator[tuple[Labels, dict[str, Any]]]:
            for labels, given in batches():
                names = {role: value for role, value in given.items() if role != "sample_weight"}
                yield Labels(labels, given.get("sample_weight")), self._row_names(**names)

        self._side.prepare(converted)

    def train_step(
        self,
        embedding: Any,
        labels: Any,
        *,
        features: Any = None,
        ids: Any = None,
        users: Any = None,
        looks: Any = None,
        groups: Any = None,
        sample_weight: Any = None,
    ) -> Any:
        """Updates the head, and returns the guarded float32 gradient of the mean loss, with no loss scale.

        The cut may be an array, a list or a dict, and the gradient has its structure, with None for a mask.
        A step that overflows returns zeros. `ids`, `users`, `looks` and `groups` are for guards with a proof.
        """
        cut, own = self._arguments(embedding, features)
        names = self._row_names(ids=ids, users=users, looks=looks, groups=groups)
        own = tf.nest.map_structure(lambda x: x if x is None else tf.convert_to_tensor(x), own)
        if refusal := self._nan_check.refusal(own, cut):
            raise ValueError(refusal)
        with plain_errors(self.guard):
            sent = iter(self._step(cut, own, self._checked(labels, cut), sample_weight, names))
        if self.monitor:
            self.monitor.step()
        gradients = [np.asarray(next(sent)) if x.dtype.kind == "f" else None for x in tf.nest.flatten(cut)]
        if isinstance(embedding, Mapping) and not isinstance(cut, Mapping):
            return dict(zip(self._side.cut_specs, gradients, strict=True))
        return tf.nest.pack_sequence_as(cut, gradients)

    def private_loss(
        self,
        embedding: Any,
        labels: Any,
        *,
        features: Any = None,
        sample_weight: Any = None,
        **row_names: Any,
    ) -> float:
        """The shadow's loss on private labels, which may choose when to stop. It trains nothing.

        It needs a guard with a proof, and the arguments of `train_step`. The rows' labels are paid for.
        """
        cut, own = self._arguments(embedding, features)
        names = self._row_names(**row_names)
        with plain_errors(self.guard):
            return float(self._private_loss(cut, own, self._checked(labels, cut), sample_weight, names))

    def predict(self, embedding: Any, *, features: Any = None) -> Any:
        """The head's output. It comes from true labels, so keep it from the partner."""
        return tf.nest.map_structure(np.asarray, self._predict(*self._arguments(embedding, features)))

    def state(self) -> dict[str, np.ndarray]:
        """Weights, optimizers and the guard's running state, for `numpy.savez`. It holds no key."""
        running = self.guard.running_state()
        return {**_party_state.of_active(self._variables(), self._built_optimizers()), **running}

    def restore(self, state: Mapping[str, np.ndarray]) -> None:
        """Continues from what `state` returned."""
        trained = self.head.trainable_variables, self._side.guard_variables
        _party_state.restore_active(state, self._variables(), self._built_optimizers(), self.guard, *trained)
        self.guard.restore_running_state(state)

    def _arguments(self, embedding: Any, features: Any) -> tuple[Any, dict[str, Any]]:
        side = self._side
        cut = checked_cut("embedding", embedding, side.cut_specs if side.graph is not None else None)
        parts = (
            [] if features is None else list(features) if isinstance(features, list | tuple) else [features]
        )
        if not side.connected:
            side.own_inputs = [f"features_{index}" for index in range(len(parts))]
        names = side.own_inputs or []
        if isinstance(features, Mapping) and names and set(names) <= set(features):
            parts = [features[name] for name in names]
        elif side.graph is not None:
            parts = tf.nest.flatten(parts)
        if len(parts) != len(names):
            raise ValueError(f"The head takes {len(names)} features beside the cut, but got {len(parts)}.")
        own = dict(zip(names, parts, strict=True))
        if not side.connected:
            with self._strategy.scope():
                self._side.connect(cut, own)
        return cut, own

    def _checked(self, labels: Any, cut: Any) -> Any:
        rows = len(tf.nest.flatten(cut)[0])
        if isinstance(labels, list | tuple) and len(self._side.outputs.names) == 1:
            labels = np.asarray(labels)
        if any(np.shape(part)[:1] != (rows,) for part in tf.nest.flatten(labels)):
            raise ValueError(f"There must be one label for each of the cut's {rows} rows. Pass this batch's.")
        return labels

    def _row_names(
        self, *, ids: Any = None, users: Any = None, looks: Any = None, groups: Any = None
    ) -> dict[str, Any]:
        names = {"looks": _as_array(looks), "groups": groups}
        for role, given in (("id", ids), ("user", users)):
            if isinstance(given, HashedIds):
                names[f"{role}_numbers"] = np.asarray(given.numbers).view(np.int64)
            else:
                names[f"{role}s"] = _as_array(given)
        return {role: value for role, value in names.items() if value is not None and self.guard.has_proof}

    def _variables(self) -> list[keras.Variable]:
        return list({id(each): each for each in (*self.head.variables, *self.guard.variables)}.values())

    def _built_optimizers(self) -> SplitOptimizer:
        with self._strategy.scope():
            self._optimizers.build([*self.head.trainable_variables, *self._side.guard_variables])
        return self._optimizers

    def _trace_predict(self, cut: Any, own: dict[str, Any]) -> Any:
        return self.head(self._side.argument(cut, own), training=False)

    def _predict_without_cut(self, own: dict[str, Any], cut: Any) -> Any:
        """Otherwise the partner could choose a cut that overflows the head under some labels only."""
        return self._trace_predict(tf.nest.map_structure(tf.zeros_like, cut), own)

    def _trace_private_loss(
        self, cut: Any, own: dict[str, Any], labels: Any, weights: Any, row_names: dict[str, Any]
    ) -> tf.Tensor:
        admitted, checks = self._side.admit(Labels(labels, weights), row_names)
        with tf.control_dependencies(checks):
            return self._side.private_loss(cut, own, Labels(labels, weights), admitted)

    def _trace_step(self, *batch: Any) -> list[tf.Tensor]:
        with tf.init_scope():
            self._built_optimizers()
        sent = over_replicas(self._strategy, self._replica_step, batch)
        finite = tf.math.is_finite(tf.add_n([tf.reduce_sum(part) for part in sent]))
        return list(tf.cond(finite, lambda: sent, lambda: [tf.zeros_like(part) for part in sent]))

    def _replica_step(
        self, cut: Any, own: dict[str, Any], labels: Any, weights: Any, row_names: dict[str, Any]
    ) -> list[tf.Tensor]:
        admitted, checks = self._side.admit(Labels(labels, weights), row_names)
        with tf.control_dependencies(checks), self.guard.collecting_errors() as checks:
            answer = self._side.answer(cut, own, Labels(labels, weights), admitted, self._optimizers)
        with tf.control_dependencies([*checks, *answer.sent]):
            self._optimizers.apply(answer.gradients, answer.variables)
        return answer.sent


def _as_array(values: Any) -> Any:
    return values if values is None or tf.is_tensor(values) else np.asarray(values)


def _label_side(
    head: Any, guard: Any, options: dict[str, Any], shadow_inputs: Sequence[str], public: Sequence[str]
) -> LabelSide:
    if isinstance(head, SplitModel | Guard):
        if guard is not None or options or shadow_inputs:
            raise ValueError(
                "A SplitModel, or a LabelDP around a head, has its guard already. Pass it alone, in place "
                "of the head."
            )
        if isinstance(head, SplitModel):
            return copy.copy(head.label_side())  # The party may have another loss.
        if not isinstance(head, LabelDP) or head.head is None:
            raise ValueError("This guard has no head. Pass the head first, and this as guard=.")
        side = LabelSide(head.head, head, public=public, shadow=head.shadow)
        side.shadow_reads_all = True
        return side
    guard = LeakageTap() if guard is None and not options else make_guard(guard, options)
    if isinstance(guard, LabelDP) and guard.head is not None:
        raise ValueError("This guard wraps a head. Pass LabelDP(head, ...) in place of the head, alone.")
    return LabelSide(head, guard, shadow_inputs=shadow_inputs, public=public)
