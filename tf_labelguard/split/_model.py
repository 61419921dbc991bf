"""A Keras model of two halves, in whose training only a guard's output passes from one to the other."""

import contextlib
import functools
import inspect
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType
from typing import Any

import keras
import tensorflow as tf

from tf_labelguard._base import _checks, _compat
from tf_labelguard._base._saving import read_format, register, require_tensorflow, with_format
from tf_labelguard.guards._guard import Guard, refuse_keras_2_call
from tf_labelguard.guards._passes import pass_counters
from tf_labelguard.guards._tensors import without_gradient
from tf_labelguard.privacy._statement import PrivacyStatement
from tf_labelguard.split import _sharing
from tf_labelguard.split._bad_batches import NanCheck
from tf_labelguard.split._callbacks import PrivateFigures, may_replace_weights, note_true_figures
from tf_labelguard.split._features import FeatureOwners, one_pass
from tf_labelguard.split._graph import as_names, ids_of, input_like, listed
from tf_labelguard.split._label_side import Batch, LabelSide, WeightKind, make_guard, require_layers
from tf_labelguard.split._optimizer import SplitOptimizer
from tf_labelguard.split._partner_side import PartnerSide
from tf_labelguard.split._tracing import KerasSteps, Purpose, each_array

_PRETRAINED = (
    "The partner's half was trained with no proof, or its weights were loaded or set, so they may give away "
    "labels whatever this guard does. Build the model anew, and load a protected model's checkpoint after "
    "lg.protect. If these true labels did not enter the weights, pass partner_pretrained=True."
)
_PLAIN_WEIGHTS = (
    "This file holds a plain model's weights. Load them into that model before lg.protect. If they were "
    "trained, and not on these labels, pass partner_pretrained=True."
)
_NO_GRADIENT = (
    "A gradient through a SplitModel's call would reach the partner with no guard. Train with fit, "
    "train_on_batch or train_step, or give lg.ActiveParty the model."
)
_MODEL_OPTIONS = ("name", "dtype", "trainable")

Names = str | Sequence[str]


@register
class SplitModel(keras.Model):
    """A Keras model made of the partner's half, a guard and your head. Train it with `compile` and `fit`.

    `lg.protect` makes one from a whole model. Use this class directly if your model is subclassed.

    Args:
        partner: From the partner's features to the cut: one tensor, a list or a dict.
        head: From the cut to the predictions. With inputs of your own it takes `[*cut, *own]`.
        guard: A name from `lg.guards.names()` with its strength, or a guard.
        ids, users: The entries of the features dict that name each example, and its user. With `users` the
            guarantee is for all of a user's labels. Only training needs them.
        looks: The entry that says, for each row, how often its label was looked at before. It must follow
            a schedule that no label enters. Each look is drawn and charged anew.
        groups: The entries by which pooled labels count. By default, some of the partner's inputs.
        public: Outputs whose labels the partner has already, such as clicks. They cost no epsilon.
        sample_weights: Under a proof, whether the partner knows the rows' weights. "public" ones shape its
            gradient too, and a row of weight 0 needs no label. Only the head uses "private" ones.
        partner_inputs, own_inputs: The entries of the features dict that each half takes. A Functional half
            names its own. By default a subclassed partner gets all entries that are not yours.
        partner_pretrained: The partner's weights were trained, loaded or set, but not from these labels.
        shadow_inputs: Those of your own inputs that may shape the partner's gradient under a proof.
        shadow: A second, untrained head, if `head` cannot be copied.
        input_names: The features' order, if they come as a list. By default the partner's are first.
        **options: For the guard, such as `key_file`.

    Attributes:
        partner, head: The halves. The head learns true labels, so keep it from the partner.
        guard: The guard object.

    Example:
        partner = keras.Sequential([keras.Input([4], name="x"), keras.layers.Dense(8, "relu")])
        head = keras.Sequential([keras.Input([8]), keras.layers.Dense(1)])
        model = lg.SplitModel(partner, head, guard="label-dp:1", ids="id", key_file="labels.key")
        assert model.partner_inputs == ["x"]
        print(model.cut_specs)
    """

    optimizer: Any  # A `SplitOptimizer` around the user's.

    def __init__(
        self,
        partner: keras.layers.Layer,
        head: keras.layers.Layer,
        *,
        guard: str | Guard = "label-dp:1",
        ids: str | None = None,
        users: str | None = None,
        looks: str | None = None,
        groups: Names | None = None,
        public: Names = (),
        sample_weights: WeightKind | None = None,
        partner_inputs: Names | None = None,
        own_inputs: Names | None = None,
        partner_pretrained: bool = False,
        shadow_inputs: Names = (),
        shadow: keras.layers.Layer | None = None,
        input_names: Names | Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        require_tensorflow()
        super().__init__(
            autocast=False, **{name: options.pop(name) for name in _MODEL_OPTIONS if name in options}
        )
        _compat.accept_any_inputs(self)
        require_layers(partner=partner, head=head)
        _checks.not_keras_2(shadow=shadow)
        _sharing.require_no_shared_layer(partner, head)
        self.partner, self.head, self.guard = partner, head, make_guard(guard, options)
        if hasattr(head, "output_names"):
            self.output_names = list(head.output_names)

        lists = {"groups": groups, "public": public, "shadow_inputs": shadow_inputs}
        lists |= {"partner_inputs": partner_inputs, "own_inputs": own_inputs}
        named: dict[str, Any] = {key: None if v is None else as_names(v) for key, v in lists.items()}
        row_names = {"ids": ids, "users": users, "looks": looks, "groups": named["groups"]}
        flags = {"sample_weights": sample_weights, "partner_pretrained": partner_pretrained}
        settings: dict[str, Any] = {**named, **row_names, **flags, "input_names": input_names}
        self._settings = MappingProxyType(settings)  # Keras would track a dict.
        own = named["own_inputs"] or []
        self._partner_side = theirs = PartnerSide(partner, named["partner_inputs"], {*own, ids, looks})
        self._side = LabelSide(
            head, self.guard, own, named["shadow_inputs"] or [], named["public"], shadow, sample_weights
        )
        row_names = {role: name for role, name in row_names.items() if name is not None}
        self._owners = FeatureOwners(theirs, self._side, row_names, keras.tree.flatten(input_names or []))
        self._nan_check, self._steps = NanCheck(self._through_halves), KerasSteps(self)
        self._figures: PrivateFigures | None = None  # Under a proof, from `compile` on.
        _sharing.note_guarded(self)
        self._require_untrained_partner(is_new=True)
        if theirs.graph is not None and (self._side.graph is not None or not own):
            self._connect(dict(zip(theirs.names or (), theirs.graph.inputs, strict=True)))

    # The parts

    @property
    def cut_specs(self) -> dict[str, tf.TensorSpec]:
        """Each tensor that crosses the cut, in the order of the partner's outputs."""
        return dict(self.label_side().cut_specs)

    @property
    def partner_inputs(self) -> list[str]:
        """The names of the features that the partner's half reads."""
        return list(self._partner_side.read(self.declared_inputs()))

    @property
    def own_inputs(self) -> list[str]:
        """The names of the features that the head reads beside the cut."""
        return list(self._side.own_inputs)

    def declared_inputs(self) -> dict[str, Any]:
        """The inputs that a prediction reads, by name."""
        self.label_side()
        return dict(self._owners.declared)

    @property
    def input(self) -> Any:
        """The symbolic inputs, in the structure of the user's own model."""
        if self._owners.users_inputs is not None:
            return self._owners.users_inputs
        declared, names = self.declared_inputs(), self._settings["input_names"]
        is_complete = len(declared) == len(self._owners.order)  # A file lacks inputs that nothing reads.
        return keras.tree.map_structure(declared.__getitem__, names) if is_complete else declared

    @property
    def inputs(self) -> list[keras.KerasTensor]:
        return list(keras.tree.flatten(self.input))

    @property
    def input_shape(self) -> Any:
        return keras.tree.map_structure(lambda x: x.shape, self.input)

    @property
    def outputs(self) -> list[keras.KerasTensor]:
        return list(keras.tree.flatten(self.output))

    @property
    def output_shape(self) -> Any:
        return keras.tree.map_structure(lambda x: x.shape, self.output)

    @functools.cached_property
    def output(self) -> Any:
        """A model that is built on it cannot train the partner's half."""
        return self(self.input)

    def get_layer(self, name: str | None = None, index: int | None = None) -> keras.layers.Layer:
        """Also finds the layers of both halves."""
        inner = [layer for half in (self.partner, self.head) for layer in getattr(half, "layers", ())]
        # The head's inputs are named after the partner's last layers, which come first.
        if found := [layer for layer in (*inner, *self.layers) if layer.name == name]:
            return found[0]
        if name is not None:
            raise ValueError(
                f"No such layer: {name!r}. The layers are {listed(each.name for each in inner)}."
            )
        return super().get_layer(name, index)

    def export(self, filepath: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
        """As `keras.Model.export`. It holds both halves, and nothing of the guard."""
        inputs = keras.tree.map_structure(lambda x: input_like(x, x.name), self.input)
        plain = keras.Model(inputs, self._through_halves(self._features(inputs)), name=self.name)
        plain.export(filepath, *args, **kwargs)

    def label_side(self) -> LabelSide:
        """The step that `lg.ActiveParty` takes for this model."""
        if not self._side.cut_specs:
            raise ValueError("This model has not seen its inputs yet. Call it once on a batch.")
        return self._side

    def partner_side(self) -> PartnerSide:
        """The step that `lg.PassiveParty` takes for this model."""
        return self._partner_side

    def privacy_statement(self, *, positive_rate: float | None = None) -> PrivacyStatement:
        """What the partner can have learnt so far, and the assumptions that this rests on."""
        return self.guard.privacy_statement(positive_rate=positive_rate)

    def shareable(self) -> keras.Model:
        """The partner's half with the shadow head: a model that the partner may keep, at no further cost.

        It shares its layers with this model, and takes the partner's inputs and any `shadow_inputs`.
        """
        declared, shown = self.declared_inputs(), self._side.shadow_inputs
        if (shadow := self.guard.shareable_head) is None:
            raise ValueError(
                "Only a guard with a proof has a model that the partner may keep. This one's head has learnt "
                'true labels. Use guard="label-dp:1".'
            )
        inputs = {name: input_like(declared[name], name) for name in (*self.partner_inputs, *shown)}
        cut = self._side.received(self._partner_side(inputs))
        outputs = shadow([*cut, *(inputs[name] for name in shown)])
        model = keras.Model(keras.tree.flatten(list(inputs.values())), outputs, name="shareable")
        if hasattr(self, "output_names"):
            model.output_names = list(self.output_names)
        # The positive rate comes from true labels, so it stays here.
        model.privacy_statement = lambda: replace(self.privacy_statement(), positive_rate=None)
        return model

    # Calling

    def _connect(self, features: Mapping[str, Any]) -> None:
        """Builds both halves and the guard, once the inputs' shapes and types are known."""
        owners, partner, side = self._owners, self._partner_side, self._side
        with tf.init_scope():
            theirs = {name: input_like(x, name) for name, x in partner.read(features).items()}
            cut = partner(theirs)
            side.wire(cut)
            partner.withheld |= {*side.own_inputs}  # A Functional head has only now named them.
            theirs = partner.read(theirs)
            if both := [name for name in side.own_inputs if name in theirs]:
                raise ValueError(
                    f"There is a route around the cut: the head reads the partner's input {listed(both)}. If "
                    "you hold that feature too, give your copy another name."
                )
            hidden = set(side.own_inputs) - set(side.shadow_inputs)
            if shown := [name for name in owners.row_names.get("groups", ()) if name in hidden]:
                raise ValueError(
                    f"groups names your own input {listed(shown)}, which the partner could read from its "
                    "gradient. Use the partner's columns, or allow that with shadow_inputs=."
                )
            inputs = theirs | side.connect(cut, features, list(theirs), list(owners.row_names))
            _sharing.require_no_shared_layer(self.partner, self.head)
        owners.declared = {name: inputs[name] for name in owners.order or inputs if name in inputs}
        for half in (self.partner, self.head):  # So that a party with one half knows the cut.
            object.__setattr__(half, "cut_specs", MappingProxyType(side.cut_specs))
        if self.guard.has_proof:
            _sharing.mark(self.partner.weights, _sharing.STARTED_CLEAN)
        self.built = True

    def _features(self, x: Any) -> dict[str, Any]:
        if not self._side.cut_specs:
            self._connect(self._owners.by_name(x))
        return self._owners.for_model(x)

    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        refuse_keras_2_call(self, inputs)
        return super().__call__(self._features(inputs), *args, **kwargs)

    def call(self, inputs: Any, training: bool = False) -> Any:
        return self._through_halves(self._features(inputs), training, stops_gradient=self.guard.enabled)

    def _through_halves(
        self, features: Mapping[str, Any], training: bool = False, stops_gradient: bool = False
    ) -> Any:
        cut = self._partner_side(features, training)
        if stops_gradient:
            cut = without_gradient(cut, _NO_GRADIENT)
        return self._side.predict(cut, features, training)

    # Saving

    def get_config(self) -> dict[str, Any]:
        parts = {"partner": self.partner, "head": self.head, "guard": self.guard, "shadow": self._side.shadow}
        serialised = {name: keras.saving.serialize_keras_object(part) for name, part in parts.items()}
        own = {"name": self.name, "trainable": self.trainable, "dtype": self.dtype_policy.name}
        return with_format({**serialised, **self._settings, **own})

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "SplitModel":
        config = read_format(config)
        for name in ("partner", "head", "guard", "shadow"):
            config[name] = keras.saving.deserialize_keras_object(config[name], custom_objects)
        return cls(**config)

    def get_build_config(self) -> dict[str, Any]:
        def described(x: Any) -> dict[str, Any]:
            return {"shape": list(x.shape[1:]), "dtype": x.dtype}

        declared = self._owners.declared
        return {"inputs": {name: [*map(described, keras.tree.flatten(declared[name]))] for name in declared}}

    def build_from_config(self, config: dict[str, Any]) -> None:
        if config["inputs"] and not self._side.cut_specs:
            inputs = {
                name: [keras.Input(**each) for each in parts] for name, parts in config["inputs"].items()
            }
            self._connect({name: parts if len(parts) > 1 else parts[0] for name, parts in inputs.items()})

    def set_weights(self, weights: Any) -> None:
        if may_replace_weights():
            super().set_weights(weights)

    def load_weights(self, filepath: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
        if _sharing.is_of_a_plain_model(Path(filepath)):
            raise ValueError(_PLAIN_WEIGHTS)
        if may_replace_weights():
            super().load_weights(filepath, *args, **kwargs)

    def save_own_variables(self, store: Any) -> None:
        store["partner_saw_labels"] = _sharing.has_labels_in(self.partner.weights)

    def load_own_variables(self, store: Any) -> None:
        """A file that does not say is taken for trained under this guard."""
        says = "partner_saw_labels" in store.keys()  # noqa: SIM118  It is no dict.
        if store["partner_saw_labels"][()] if says else not self.guard.has_proof:
            _sharing.mark(self.partner.weights, _sharing.SAW_LABELS)

    # Training

    @property
    def losses(self) -> list[tf.Tensor]:
        """Those of the user's own model, without the shadow's."""
        return [tf.cast(loss, tf.float32) for half in (self.partner, self.head) for loss in half.losses]

    @property
    def metrics(self) -> list[keras.metrics.Metric]:
        """Those of the user's own model, without the copies in the shadow's layers."""
        shadow, of_head = self.guard.shareable_head, self.head.metrics
        copies = ids_of([] if shadow is None else shadow.metrics) - ids_of(of_head)
        return [metric for metric in super().metrics if id(metric) not in copies]

    def get_metrics_result(self) -> Any:
        note_true_figures()
        return super().get_metrics_result()

    def _require_untrained_partner(self, *, is_new: bool = False) -> None:
        """Only a new model is judged by its weights' values, since a later change may be a checkpoint's."""
        if not self.guard.has_proof or self._settings["partner_pretrained"] is True:
            return
        was_trained = _sharing.was_trained_without_proof(self.partner.weights)
        if was_trained or (is_new and _sharing.was_loaded_or_set(self.partner)):
            raise ValueError(_PRETRAINED)

    def compile(self, optimizer: Any = "rmsprop", loss: Any = None, *args: Any, **kwargs: Any) -> None:
        """As `keras.Model.compile`. The losses need no wrapping."""
        self._compile(optimizer, loss, *args, **kwargs)
        if self._side.cut_specs and loss is not None:  # A loss that cannot be guarded is refused now.
            self._side.targets(Batch({}, [0] * len(self._side.outputs.names)))

    def _compile(self, optimizer: Any = "rmsprop", loss: Any = None, *args: Any, **kwargs: Any) -> None:
        _checks.not_keras_2(optimizer=optimizer, loss=loss, **kwargs)
        earlier = getattr(self, "optimizer", None)
        super().compile(
            optimizer.head if isinstance(optimizer, SplitOptimizer) else optimizer, loss, *args, **kwargs
        )
        if earlier is not None and self.optimizer is earlier.head:
            self.optimizer = earlier  # The partner's and the shadow's keep their state too.
        elif self.optimizer is not None:
            self.optimizer = SplitOptimizer(
                self.optimizer,
                partner_variables=lambda: self.partner.trainable_variables,
                shadow_variables=self._side.guard_variables,
                apart=self.guard.enabled,
            )
        self._side.loss, self._side.compiled_loss = self.loss, _compat.compiled_loss(self)
        if (proof := self._side.proof) is not None:
            self._figures = PrivateFigures(proof)

    def compile_from_config(self, config: dict[str, Any]) -> None:
        """It leaves out the check of `compile`, so that a model which cannot train still loads."""
        self._compile(**keras.saving.deserialize_keras_object(config))
        if self.built and self.optimizer is not None:
            self.optimizer.build(self.trainable_variables)

    def fit(self, x: Any = None, y: Any = None, *args: Any, **kwargs: Any) -> keras.callbacks.History:
        """As `keras.Model.fit`. Under a guard with a proof it also logs `epsilon` and `private_loss`.

        Callbacks that follow `loss` or `val_loss` then follow the shadow's loss on private labels, and
        those that true labels could steer are refused.
        """
        x = self._owners.for_keras(x)
        given = inspect.signature(super().fit).bind(x, y, *args, **kwargs).arguments
        callbacks, validation = given.pop("callbacks", None), given.pop("validation_data", None)
        _checks.not_keras_2(callbacks=callbacks)
        if not self.compiled:
            raise ValueError("Call compile() on the protected model before fit().")
        self._require_untrained_partner()
        held_out = given.get("validation_split", 0.0) if validation is None else 0.0
        if isinstance(validation, list | tuple):
            validation = (self._owners.for_keras(validation[0]), *validation[1:])
        else:
            validation = self._owners.for_keras(validation)
        callbacks = [*filter(None, keras.tree.flatten(getattr(callbacks, "callbacks", callbacks)))]
        with contextlib.ExitStack() as stack:
            if self._figures is not None:
                callbacks = stack.enter_context(self._figures.during_fit(callbacks))
            stack.enter_context(self._training_with(given.get("class_weight")))
            self.prepare(x, y, sample_weight=given.get("sample_weight"), validation_split=held_out)
            counters = pass_counters(self.guard, x, given.get("batch_size"), held_out)
            return super().fit(**given, callbacks=[*counters, *callbacks], validation_data=validation)

    def prepare(
        self, x: Any, y: Any = None, *, sample_weight: Any = None, validation_split: float = 0.0
    ) -> None:
        """Shows all training rows to a guard that pools labels. `fit` calls this; `train_on_batch` cannot."""

        def batches() -> Iterator[Batch]:
            for rows in one_pass(self._owners.for_keras(x), y, sample_weight, validation_split):
                yield self._batch(rows, with_row_names=True)

        self._side.prepare(batches)

    def train_on_batch(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        if self.train_function is None:
            self._require_untrained_partner()
        given = inspect.signature(super().train_on_batch).bind(x, *args, **kwargs).arguments
        with self._training_with(given.get("class_weight")):
            return super().train_on_batch(self._owners.for_keras(x), *args, **kwargs)

    def _training_with(
        self, class_weight: Mapping[int, float] | None
    ) -> contextlib.AbstractContextManager[None]:
        return self._steps.running_for(Purpose.BY_CLASS if class_weight else Purpose.PLAIN)

    def evaluate(self, x: Any = None, *args: Any, **kwargs: Any) -> Any:
        is_private = self._figures is not None and self._figures.validates(kwargs.get("callbacks"))
        with self._steps.running_for(Purpose.PRIVATE_VALIDATION if is_private else Purpose.PLAIN):
            return super().evaluate(self._owners.for_keras(x), *args, **kwargs)

    def test_on_batch(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        with self._steps.running_for(Purpose.PLAIN):
            return super().test_on_batch(self._owners.for_keras(x), *args, **kwargs)

    def predict(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        with self._steps.running_for(Purpose.PREDICT):
            return super().predict(self._owners.for_keras(x), *args, **kwargs)

    def predict_on_batch(self, x: Any) -> Any:
        with self._steps.running_for(Purpose.PREDICT):
            return super().predict_on_batch(self._features(x))

    def _maybe_symbolic_build(self, iterator: Any = None, data_batch: Any = None) -> None:
        """Under a strategy Keras builds on the mean of the replicas' batches, and text has no mean."""
        if iterator is not None and self.distribute_strategy.num_replicas_in_sync > 1:
            *_, batches = next(iter(iterator))
            iterator, data_batch = None, self.distribute_strategy.experimental_local_results(next(batches))[0]
        super()._maybe_symbolic_build(iterator=iterator, data_batch=data_batch)

    def make_train_function(self, force: bool = False) -> None:
        self._steps.make("train_function", super().make_train_function, force)

    def make_test_function(self, force: bool = False) -> None:
        self._steps.make("test_function", super().make_test_function, force)

    def make_predict_function(self, force: bool = False) -> None:
        self._steps.make("predict_function", super().make_predict_function, force)

    def _batch(self, data: Any, *, with_row_names: bool) -> Batch:
        x, y, weights = keras.utils.unpack_x_y_sample_weight(data)
        features, row_names = self._features(x), self._owners.for_guard(x) if with_row_names else {}
        return Batch(features, y, weights, self._steps.purpose is Purpose.BY_CLASS, row_names)

    @tf.autograph.experimental.do_not_convert
    def train_step(self, data: Any) -> dict[str, Any]:
        batch = self._batch(data, with_row_names=self.guard.has_proof)
        if not self.optimizer.built:
            self.optimizer.build(self.trainable_variables)
        if not self.guard.has_proof:
            _sharing.mark(self.partner.trainable_weights, _sharing.SAW_LABELS)
        with tf.control_dependencies(self._nan_check.in_step(batch.features)):
            return dict(self._steps.run(self._learn, self._side.admit(batch)))

    def _learn(self, batch: Batch) -> dict[str, Any]:
        partner, theirs = self._partner_side, self.partner.trainable_variables
        with tf.GradientTape() as tape:
            cut, penalty = partner.run(partner.argument(batch.features), training=True)
        _sharing.require_unread(self.head.trainable_variables, tape.watched_variables())

        answer = self._side.answer(cut, batch, self.optimizer)
        _sharing.require_unread(theirs, answer.variables_read)
        gradients = partner.gradients(tape, (cut, penalty), answer.sent, self.optimizer.partner)
        with tf.control_dependencies(answer.checks):
            self.optimizer.apply([*gradients, *answer.gradients], [*theirs, *answer.variables])
            loss, labels = each_array(tf.identity, (answer.loss, batch.labels))  # So the metrics wait too.

        if self._figures is not None:
            self._figures.means["private_loss"].update_state(answer.private_loss, _rows(cut))
        return self._logs(batch._replace(labels=labels), answer.predictions, loss, penalty)

    @tf.autograph.experimental.do_not_convert
    def test_step(self, data: Any) -> dict[str, Any]:
        is_private = self._steps.purpose is Purpose.PRIVATE_VALIDATION
        batch = self._batch(data, with_row_names=is_private)
        return dict(self._steps.run(self._test, self._side.admit(batch) if is_private else batch))

    def _test(self, batch: Batch) -> dict[str, Any]:
        cut, penalty = self._partner_side.run(self._partner_side.argument(batch.features), training=False)
        if self._figures is not None and batch.admitted is not None:
            private_loss = self._side.private_loss(cut, batch)
            self._figures.means["val_private_loss"].update_state(private_loss, _rows(cut))
        predictions = self._side.predict(cut, batch.features)
        return self._logs(batch, predictions, self._side.served_loss(batch, predictions), penalty)

    def _logs(self, batch: Batch, predictions: Any, loss: tf.Tensor, penalty: tf.Tensor) -> dict[str, Any]:
        """From one replica's share of the head's loss, and the partner's penalty."""
        tracker = next(metric for metric in self.metrics if metric.name == "loss")
        whole_loss = loss * self.distribute_strategy.num_replicas_in_sync + penalty
        tracker.update_state(whole_loss, _rows(predictions))
        labels = self._side.served_labels(batch)
        return dict(self.compute_metrics(batch.features, labels, predictions, sample_weight=batch.weights))

    @tf.autograph.experimental.do_not_convert
    def predict_step(self, data: Any) -> Any:
        features = self._features(keras.utils.unpack_x_y_sample_weight(data)[0])
        return (
            self._steps.run(self.__call__, features)
            if self._steps.purpose is Purpose.PREDICT
            else self(features)
        )


def _rows(tensors: Any) -> tf.Tensor:
    return tf.shape(tf.nest.flatten(tensors)[0])[0]
