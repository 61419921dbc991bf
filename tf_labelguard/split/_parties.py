"""The two parties, which take and return arrays and have no transport."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, get_args

import keras
import numpy as np
import tensorflow as tf

from tf_labelguard._base import _checks, _compat
from tf_labelguard._base._ids import HashedIds
from tf_labelguard.guards._guard import Guard
from tf_labelguard.guards._label_dp import LabelDP
from tf_labelguard.monitor._monitor import LeakageMonitor
from tf_labelguard.privacy._statement import PrivacyStatement
from tf_labelguard.split._bad_batches import NanCheck, plain_errors
from tf_labelguard.split._cut_checks import checked_cut, checked_matrix
from tf_labelguard.split._label_side import Batch, LabelSide, WeightKind, make_guard, require_layers
from tf_labelguard.split._model import SplitModel
from tf_labelguard.split._optimizer import SplitOptimizer
from tf_labelguard.split._partner_side import PartnerSide
from tf_labelguard.split._sharing import note_guarded
from tf_labelguard.split._tracing import compiled, over_replicas

_STATE_FORMAT = 3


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
        guard: str | Guard | None = None,
        optimizer: str | keras.Optimizer = "adam",
        loss: Any = None,
        monitor: LeakageMonitor | None = None,
        unguarded: bool = False,
        cut_tensors: int = 1,
        shadow_inputs: Sequence[str] = (),
        public: Sequence[str] = (),
        sample_weights: WeightKind | None = None,
        **guard_options: Any,
    ) -> None:
        require_layers(head=head)
        _checks.not_keras_2(optimizer=optimizer, loss=loss, monitor=monitor)
        if isinstance(head, SplitModel | Guard):
            if guard is not None or guard_options or shadow_inputs:
                raise ValueError(
                    "A SplitModel, or a LabelDP around a head, has its guard already. Pass it alone, in "
                    "place of the head."
                )
            side = _side_inside(head, public)
        else:
            guard = make_guard("none" if guard is None and not guard_options else guard, guard_options)
            side = LabelSide(head, guard, shadow_inputs=shadow_inputs, public=public)
        if not side.guard.enabled and unguarded is not True:
            raise ValueError(
                "Without a guard the gradient gives every label away. Give one, or unguarded=True."
            )
        if not side.head.built:
            raise ValueError("The head is not built. Start it with keras.Input, or call it once.")
        if sample_weights is not None:
            _checks.choice("sample_weights", sample_weights, get_args(WeightKind))
            side.sample_weights = sample_weights
        if loss is not None or side.loss is None:
            side.loss, side.compiled_loss = loss or keras.losses.BinaryCrossentropy(from_logits=True), None
        self._side, self.head, self.guard, self.monitor = side, side.head, side.guard, monitor
        self._strategy = getattr(self.head, "distribute_strategy", tf.distribute.get_strategy())
        with self._strategy.scope():
            if not side.cut_specs and side.graph is not None:
                side.connect(side.graph.inputs[: _checks.count("cut_tensors", cut_tensors)], {})
            self.optimizer = keras.optimizers.get(optimizer)
            is_float16 = any(layer.compute_dtype == "float16" for layer in _compat.all_layers(self.head))
            if is_float16 and not isinstance(self.optimizer, keras.optimizers.LossScaleOptimizer):
                self.optimizer = keras.optimizers.LossScaleOptimizer(self.optimizer)
            self._optimizers = SplitOptimizer(
                self.optimizer, shadow_variables=side.guard_variables, apart=self.guard.has_proof
            )
        if monitor:
            monitor.attach(self.guard)
        self._step, self._predict = compiled(self._trace_step), compiled(self._trace_prediction)
        self._private_loss = compiled(self._trace_private_loss)
        self._nan_check = NanCheck(self._predict_without_cut)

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
        self._side.prepare(lambda: (self._batch({}, labels, **given) for labels, given in batches()))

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
        cut, own = self._inputs(embedding, features)
        labels = self._one_for_each_row(labels, cut)
        batch = self._batch(own, labels, sample_weight, ids=ids, users=users, looks=looks, groups=groups)
        if refusal := self._nan_check.refusal(own, cut):
            raise ValueError(refusal)
        with plain_errors(self.guard):
            sent = iter(self._step(cut, batch))
        if self.monitor:
            self.monitor.step()
        gradients = [np.asarray(next(sent)) if x.dtype.kind == "f" else None for x in cut]
        return tf.nest.map_structure(gradients.__getitem__, self._places(embedding))

    def private_loss(self, embedding: Any, labels: Any, *, features: Any = None, **given: Any) -> float:
        """The shadow's loss on private labels, which may choose when to stop. It trains nothing.

        It needs a guard with a proof, and the arguments of `train_step`. The rows' labels are paid for.
        """
        cut, own = self._inputs(embedding, features)
        batch = self._batch(own, self._one_for_each_row(labels, cut), **given)
        with plain_errors(self.guard):
            return float(self._private_loss(cut, batch))

    def predict(self, embedding: Any, *, features: Any = None) -> Any:
        """The head's output. It comes from true labels, so keep it from the partner."""
        return tf.nest.map_structure(np.asarray, self._predict(*self._inputs(embedding, features)))

    def state(self) -> dict[str, np.ndarray]:
        """Weights, optimizers and the guard's running state, for `numpy.savez`. It holds no key."""
        running = self.guard.running_state()
        arrays = _state_of([*self._weights(), *self._optimizer_variables()])
        return {**arrays, "state_format": np.array(_STATE_FORMAT), **running}

    def restore(self, state: Mapping[str, np.ndarray]) -> None:
        """Continues from what `state` returned."""
        version, values = int(state.get("state_format", 1)), _values_in(state)
        if version > _STATE_FORMAT:
            raise ValueError(
                f"This state has format {version}, from a newer tf_labelguard. Upgrade the package."
            )
        if version < _STATE_FORMAT:
            from tf_labelguard.migrations._models import party_values

            values = party_values(self, self._weights(), values, version)
        _assign([*self._weights(), *self._optimizer_variables()], values)
        self.guard.restore_running_state(state)

    def _places(self, embedding: Any) -> Any:
        """The embedding's structure, with each tensor's place in the cut."""
        if isinstance(embedding, Mapping) and set(embedding) == set(self._side.cut_specs):
            return {name: place for place, name in enumerate(self._side.cut_specs)}
        if isinstance(embedding, list | tuple) and not all(hasattr(x, "shape") for x in embedding):
            return 0  # One matrix, as lists of numbers.
        return tf.nest.pack_sequence_as(embedding, range(len(tf.nest.flatten(embedding))))

    def _inputs(self, embedding: Any, features: Any) -> tuple[list[np.ndarray], dict[str, Any]]:
        """The checked cut, and our own inputs by name. A subclassed head is connected to the first."""
        side, places = self._side, self._places(embedding)
        tensors = tf.nest.flatten(embedding) if tf.nest.is_nested(places) else [embedding]
        by_place = dict(zip(tf.nest.flatten(places), tensors, strict=True))
        specs = None if side.graph is None else list(side.cut_specs.values())
        cut = checked_cut([np.asarray(by_place[place]) for place in sorted(by_place)], specs)

        parts = [] if features is None else features if isinstance(features, list | tuple) else [features]
        if not side.cut_specs:
            side.own_inputs = [f"features_{index}" for index in range(len(parts))]
        names = side.own_inputs
        if isinstance(features, Mapping) and names and set(names) <= set(features):
            parts = [features[name] for name in names]
        elif side.graph is not None:
            parts = tf.nest.flatten(parts)
        if len(parts) != len(names):
            raise ValueError(f"The head takes {len(names)} features beside the cut, but got {len(parts)}.")
        own = dict(zip(names, parts, strict=True))
        if not side.cut_specs:
            with self._strategy.scope():
                side.connect(tf.nest.map_structure(cut.__getitem__, places), own)
        return cut, tf.nest.map_structure(lambda x: x if x is None else tf.convert_to_tensor(x), own)

    def _one_for_each_row(self, labels: Any, cut: list[np.ndarray]) -> Any:
        rows = len(cut[0])
        if isinstance(labels, list | tuple) and len(self._side.outputs.names) == 1:
            labels = np.asarray(labels)
        if any(np.shape(part)[:1] != (rows,) for part in tf.nest.flatten(labels)):
            raise ValueError(f"There must be one label for each of the cut's {rows} rows. Pass this batch's.")
        return labels

    def _batch(
        self,
        own: dict[str, Any],
        labels: Any,
        sample_weight: Any = None,
        *,
        ids: Any = None,
        users: Any = None,
        looks: Any = None,
        groups: Any = None,
    ) -> Batch:
        names = {} if groups is None else {"groups": groups}
        for role, given in (("id", ids), ("user", users), ("look", looks)):
            if isinstance(given, HashedIds):
                names[f"{role}_numbers"] = np.asarray(given.numbers).view(np.int64)
            elif given is not None:
                names[f"{role}s"] = given if tf.is_tensor(given) else np.asarray(given)
        return Batch(own, labels, sample_weight, row_names=names if self.guard.has_proof else {})

    def _weights(self) -> list[keras.Variable]:
        return list({id(each): each for each in (*self.head.variables, *self.guard.variables)}.values())

    def _build_optimizers(self) -> None:
        with tf.init_scope(), self._strategy.scope():
            self._optimizers.build([*self.head.trainable_variables, *self._side.guard_variables()])

    def _optimizer_variables(self) -> list[keras.Variable]:
        self._build_optimizers()
        of_shadow = self._optimizers.shadow.variables if self.guard.has_proof else []
        return [*self.optimizer.variables, *of_shadow]

    def _predict_without_cut(self, own: dict[str, Any], cut: list[np.ndarray]) -> Any:
        """Otherwise the partner could choose a cut that overflows the head under some labels only."""
        return self._side.predict([tf.zeros_like(x) for x in cut], own)

    def _trace_prediction(self, cut: list[tf.Tensor], own: dict[str, Any]) -> Any:
        return self._side.predict(cut, own)

    def _trace_private_loss(self, cut: list[tf.Tensor], batch: Batch) -> tf.Tensor:
        return self._side.private_loss(cut, self._side.admit(batch))

    def _trace_step(self, cut: list[tf.Tensor], batch: Batch) -> list[tf.Tensor]:
        self._build_optimizers()
        sent = over_replicas(self._strategy, self._replica_step, (cut, batch))
        finite = tf.math.is_finite(tf.add_n([tf.reduce_sum(part) for part in sent]))
        return list(tf.cond(finite, lambda: sent, lambda: [tf.zeros_like(part) for part in sent]))

    def _replica_step(self, cut: list[tf.Tensor], batch: Batch) -> list[tf.Tensor]:
        answer = self._side.answer(cut, self._side.admit(batch), self._optimizers)
        with tf.control_dependencies([*answer.checks, *answer.sent]):
            self._optimizers.apply(answer.gradients, answer.variables)
        return answer.sent


def _side_inside(holder: SplitModel | Guard, public: Sequence[str]) -> LabelSide:
    if isinstance(holder, SplitModel):
        return copy.copy(holder.label_side())  # The party may have another loss.
    if not isinstance(holder, LabelDP) or holder.head is None:
        raise ValueError("This guard has no head. Pass the head first, and this as guard=.")
    return LabelSide(holder.head, holder, public=public, shadow=holder.shadow, shadow_reads_all=True)


class PassiveParty:
    """Makes embeddings, and learns from the gradient that comes back for each. It has no transport.

    Args:
        model: From the features to the cut: one tensor, a list or a dict. Of a `SplitModel` only the
            partner's half is used.
        optimizer: A Keras optimizer or its name.

    Example:
        party = lg.PassiveParty(keras.Sequential([keras.Input([4]), keras.layers.Dense(8)]), optimizer="sgd")
        embedding = party.embed(np.ones((64, 4), "float32"))  # Send this to the active party.
        party.apply(np.zeros_like(embedding))  # Apply the gradient that it sends back.
    """

    def __init__(self, model: keras.Model, *, optimizer: str | keras.Optimizer = "adam") -> None:
        _checks.not_keras_2(model=model, optimizer=optimizer)
        self._side = model.partner_side() if isinstance(model, SplitModel) else PartnerSide(model)
        self.model, self.optimizer = self._side.layer, keras.optimizers.get(optimizer)
        if not self.model.built:
            raise ValueError("The model is not built. Start it with keras.Input, or call it once.")
        self.optimizer.build(self.model.trainable_variables)
        note_guarded(self.optimizer)  # Which guard the other party uses cannot be known here.
        self._run = compiled(self._trace_run)
        self._update = tf.function(self.optimizer.apply, autograph=False, reduce_retracing=True)
        self._open: tuple[tf.GradientTape, Any, tf.Tensor] | None = None

    def embed(self, features: Any) -> Any:
        """A training pass, with floats as float32. `apply` takes its gradient; another `embed` drops it."""
        with tf.GradientTape() as tape:
            cut, penalty = self._run(self._argument(features), True)
        self._open = tape, cut, penalty
        return tf.nest.map_structure(np.asarray, cut)

    def apply(self, gradient: Any) -> None:
        """`gradient` has the structure of the cut. What it holds for a mask is not read."""
        if self._open is None:
            raise ValueError("No embedding is waiting for a gradient. Call embed first, and apply once.")
        tape, cut, penalty = self._open
        outputs = tf.nest.flatten(cut)
        parts = tf.nest.flatten(gradient) if tf.nest.is_nested(cut) else [gradient]
        if len(parts) != len(outputs):
            raise ValueError(f"The gradient must have the cut's {len(outputs)} parts, but has {len(parts)}.")
        received = [
            tf.constant(checked_matrix("gradient", part, tuple(output.shape)))
            for part, output in zip(parts, outputs, strict=True)
            if output.dtype.is_floating
        ]
        self._open = None
        if self.model.trainable_variables:
            self._update(self._side.gradients(tape, (cut, penalty), received, self.optimizer))

    def predict(self, features: Any) -> Any:
        """Embeddings for evaluation or serving. No gradient is expected."""
        cut, _ = self._run(self._argument(features), False)
        return tf.nest.map_structure(np.asarray, cut)

    def state(self) -> dict[str, np.ndarray]:
        """Weights and optimizer, for `numpy.savez`."""
        return _state_of([*self.model.variables, *self.optimizer.variables])

    def restore(self, state: Mapping[str, np.ndarray]) -> None:
        """Continues from what `state` returned."""
        _assign([*self.model.variables, *self.optimizer.variables], _values_in(state))
        self._open = None

    def _argument(self, features: Any) -> Any:
        """A dict may hold more than the model takes."""
        names = self._side.names
        is_by_name = names is not None and isinstance(features, Mapping) and set(names) <= set(features)
        return self._side.argument(features) if is_by_name else features

    def _trace_run(self, argument: Any, training: bool) -> tuple[Any, tf.Tensor]:
        cut, penalty = self._side.run(argument, training=training)
        flat = tf.nest.flatten(cut)
        if any(_compat.mask_of(x) is not None for x in flat) and not any(x.dtype == tf.bool for x in flat):
            raise ValueError(
                "The cut has a mask, which would not travel with it. Make the mask an output too, as "
                "lg.protect does."
            )
        as_sent = [tf.cast(x, tf.float32) if x.dtype.is_floating else x for x in flat]
        return tf.nest.pack_sequence_as(cut, as_sent), penalty


def _state_of(variables: Sequence[keras.Variable]) -> dict[str, np.ndarray]:
    return {f"variable/{index}": np.asarray(variable.numpy()) for index, variable in enumerate(variables)}


def _values_in(state: Mapping[str, np.ndarray]) -> list[np.ndarray]:
    names = [name for name in state if name.startswith("variable/")]
    return [state[name] for name in sorted(names, key=lambda name: int(name.split("/")[1]))]


def _assign(variables: Sequence[keras.Variable], values: Sequence[np.ndarray]) -> None:
    if [value.shape for value in values] != [tuple(variable.shape) for variable in variables]:
        raise ValueError("This state is from another model or optimizer. Build the party as it was.")
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)
