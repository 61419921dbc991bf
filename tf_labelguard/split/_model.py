"""A Keras model of two halves, whose training step passes only the guard's output between them."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import keras
import tensorflow as tf

from tf_labelguard import _checks, _compat, guards
from tf_labelguard._saving import read_format, register, require_tensorflow, with_format
from tf_labelguard.layers.internal import Guard, backup_dir_of, is_float, learnt_weights, may_repeat
from tf_labelguard.privacy.internal import PrivacyStatement
from tf_labelguard.split._callbacks import private_callbacks, wants_private_validation
from tf_labelguard.split._features import Features
from tf_labelguard.split._fitting import Fitting, PrivateLosses
from tf_labelguard.split._graph import input_like, listed, names_of
from tf_labelguard.split._label_side import LabelSide
from tf_labelguard.split._optimizer import SplitOptimizer
from tf_labelguard.split._partner_side import partner_gradients, run_partner

_NO_GRADIENT = (
    "A gradient through a SplitModel's call would reach the partner with no guard. Train with fit, "
    "train_on_batch or train_step, or give lg.ActiveParty the model."
)
_MODEL_OPTIONS = ("name", "dtype", "trainable")


def as_names(names: str | Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def make_guard(guard: Any, options: Mapping[str, Any], if_taken: Mapping[str, Any] | None = None) -> Guard:
    """`options` that other built-in guards take are dropped, so that only the name has to change."""
    if isinstance(guard, str | guards.GuardSpec):
        shared = {
            name: value for name, value in options.items() if name in ("seed", "key_file", "account_dir")
        }
        rest = {name: value for name, value in options.items() if name not in shared}
        return guards.make(guard, {**(if_taken or {}), **shared}, **rest)
    if not isinstance(guard, Guard):
        raise ValueError(f'guard must be a guard or a name such as "label-dp:1", but is {guard!r}.')
    if options:
        raise ValueError(f"A guard object has its settings already. Give {listed(options)} to it, not here.")
    return guard


@dataclass(eq=False)
class _Unsaved:
    """State that Keras must neither track nor save."""

    side: LabelSide
    features: Features
    settings: dict[str, Any]
    given_shadow: keras.layers.Layer | None
    inputs: dict[str, Any] = field(default_factory=dict)  # Symbolic, by name.
    compiled: dict[str, Callable[..., Any]] = field(default_factory=dict)
    private_losses: PrivateLosses | None = None
    fitting: Fitting | None = None
    in_head_pass: bool = False
    predicting: bool = False


@register
class SplitModel(keras.Model):
    """Two halves and a guard, under stock `compile` and `fit`. `lg.protect` makes one from a whole model.

    Args:
        partner: From the partner's features to the cut: one tensor, a list or a dict.
        head: From the cut to the predictions. With inputs of your own it takes `[*cut, *own]`.
        guard: A name from `lg.guards.names()` with its strength, or a guard.
        ids: The entry of the features dict that names each example. Only training needs it.
        partner_inputs, own_inputs: The entries of the features dict that each half takes. A Functional half
            names its own. By default a subclassed partner gets all entries that are not yours.
        public: Outputs whose labels the partner has already, such as clicks. They cost no epsilon.
        shadow_inputs: Those of your own inputs that may shape the partner's gradient under label DP.
        looks: The entry that says, for each row, how often its label was looked at before. It must follow
            a schedule that no label enters. Each look is drawn and charged anew.
        groups: The entries that hold each row's group tokens, for pooled labels.
        shadow: A second, untrained head, if `head` cannot be copied from its config.
        input_names: The order of the features, if they come as a list. By default the partner's are first.
        **options: For the guard, such as `key_file`.

    Example:
        model = lg.SplitModel(partner, head, guard="label-dp:1", ids="example_id", key_file="labels.key")
    """

    def __init__(
        self,
        partner: keras.layers.Layer,
        head: keras.layers.Layer,
        *,
        guard: str | Guard = "label-dp:1",
        ids: str | None = None,
        partner_inputs: str | Sequence[str] | None = None,
        own_inputs: str | Sequence[str] | None = None,
        public: str | Sequence[str] = (),
        shadow_inputs: str | Sequence[str] = (),
        looks: str | None = None,
        groups: str | Sequence[str] | None = None,
        shadow: keras.layers.Layer | None = None,
        input_names: Sequence[str] | None = None,
        **options: Any,
    ) -> None:
        require_tensorflow()
        super().__init__(
            autocast=False, **{name: options.pop(name) for name in _MODEL_OPTIONS if name in options}
        )
        _compat.accept_any_inputs(self)
        for role, half in (("partner", partner), ("head", head)):
            if not isinstance(half, keras.layers.Layer):
                raise ValueError(
                    f"{role} must be a Keras 3 layer or model, but is a {_checks.kind_of(half)}."
                )
        _require_no_shared_layer(partner, head)
        self.partner, self.head, self.guard = partner, head, make_guard(guard, options)
        if self.guard.wrapped_head not in (None, head):
            raise ValueError("This guard wraps another head. Make it with none: lg.LabelDP(epsilon=1).")
        if hasattr(head, "output_names"):
            self.output_names = list(head.output_names)

        lists = {"partner_inputs": partner_inputs, "own_inputs": own_inputs, "public": public}
        lists |= {"shadow_inputs": shadow_inputs, "groups": groups, "input_names": input_names}
        named: dict[str, Any] = {key: None if v is None else as_names(v) for key, v in lists.items()}
        side = LabelSide(
            head,
            self.guard,
            own_inputs=named["own_inputs"],
            shadow_inputs=named["shadow_inputs"],
            public=named["public"],
            shadow=shadow,
        )
        row_names = {"ids": ids, "looks": looks, "groups": named["groups"]}
        graph = _compat.graph_of(partner)
        features = Features(
            row_names={role: name for role, name in row_names.items() if name is not None},
            partner=_partner_names(graph, named["partner_inputs"]),
            partner_structure=None if graph is None else graph.input,
            own=side.name_own_inputs(graph.output) if graph is not None else named["own_inputs"] or [],
            order=named["input_names"],
        )
        self._unsaved = _Unsaved(side, features, {**named, "ids": ids, "looks": looks}, shadow)
        if graph is not None and (side.graph is not None or not features.own):
            self._connect(dict(zip(features.partner or (), graph.inputs, strict=True)))

    @property
    def cut_specs(self) -> dict[str, tf.TensorSpec]:
        """Each tensor that crosses the cut, in the order of the partner's outputs."""
        return dict(self.label_side().cut_specs)

    @property
    def partner_inputs(self) -> list[str]:
        return self._unsaved.features.partner_names(self.declared_inputs())

    @property
    def own_inputs(self) -> list[str]:
        return list(self._unsaved.features.own)

    def declared_inputs(self) -> dict[str, Any]:
        """The inputs that a prediction reads, by name."""
        self.label_side()
        return dict(self._unsaved.inputs)

    def label_side(self) -> LabelSide:
        """The step that `lg.ActiveParty` takes for this model."""
        if not self._unsaved.side.connected:
            raise ValueError("This model has not seen its inputs yet. Call it once on a batch.")
        return self._unsaved.side

    def privacy_statement(self, *, positive_rate: float | None = None) -> PrivacyStatement:
        """What the partner can have learnt so far, and the assumptions that this rests on."""
        return self.guard.privacy_statement(positive_rate=positive_rate)

    def shareable(self) -> keras.Model:
        """The partner's half with the shadow head: a model that the partner may keep, at no further cost.

        It shares its layers with this model, and takes the partner's inputs and any `shadow_inputs`.
        """
        state, self_inputs = self._unsaved, self.declared_inputs()
        if (shadow := self.guard.shareable_head) is None:
            raise ValueError(
                "Only a guard with a proof has a model that the partner may keep. This one's head has learnt "
                'true labels. Use guard="label-dp:1".'
            )
        names = [*self.partner_inputs, *state.settings["shadow_inputs"]]
        inputs = {name: _inputs_like(self_inputs[name], name) for name in names}
        cut = keras.tree.flatten(self.partner(state.features.for_partner(inputs)))
        outputs = shadow([*cut, *(inputs[name] for name in state.settings["shadow_inputs"])])
        flat = keras.tree.flatten(list(inputs.values()))
        model = keras.Model(flat if len(flat) > 1 else flat[0], outputs, name="shareable")
        if hasattr(self, "output_names"):
            model.output_names = list(self.output_names)
        # The positive rate comes from true labels, so it stays here.
        model.privacy_statement = lambda: replace(self.privacy_statement(), positive_rate=None)
        return model

    def _connect(self, features: Mapping[str, Any]) -> None:
        """Builds both halves and the guard, once the inputs' shapes and types are known."""
        state = self._unsaved
        with tf.init_scope():
            theirs = {
                name: _inputs_like(features[name], name) for name in state.features.partner_names(features)
            }
            cut = self.partner(state.features.for_partner(theirs))
            state.features.own = own_names = state.side.name_own_inputs(cut)
            theirs = {
                name: x for name, x in theirs.items() if state.features.partner or name not in own_names
            }
            if both := [name for name in own_names if name in theirs]:
                raise ValueError(
                    f"There is a route around the cut: the head reads the partner's input {listed(both)}. If "
                    "you hold that feature too, give your copy another name."
                )
            own = {name: _inputs_like(features[name], name) for name in own_names if state.side.graph is None}
            state.side.connect(
                cut, own, partner_inputs=list(theirs), row_names=list(state.features.row_names)
            )
            _require_no_shared_layer(self.partner, self.head)
        inputs = {**theirs, **state.side.own_tensors}
        state.inputs = {name: inputs[name] for name in state.features.order or inputs if name in inputs}
        self.built = True

    def _features(self, x: Any) -> dict[str, Any]:
        if not self._unsaved.side.connected:
            self._connect(self._unsaved.features.by_name(x))
        return self._unsaved.features.for_model(x)

    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        features = keras.tree.map_structure(_as_tensor, self._features(inputs))
        return super().__call__(features, *args, **kwargs)

    def call(self, inputs: Any, training: bool = False) -> Any:
        state, features = self._unsaved, self._features(inputs)
        cut = self.partner(state.features.for_partner(features), training=training)
        if self.guard.enabled:
            cut = tf.nest.map_structure(_without_gradient, cut)
        return self.head(state.side.argument(cut, state.features.for_head(features)), training=training)

    @property
    def losses(self) -> list[tf.Tensor]:
        """Those of the user's own model. The partner's reach it in its own step, and the shadow's in its."""
        halves = [self.head] if self._unsaved.in_head_pass else [self.partner, self.head]
        return [tf.cast(loss, tf.float32) for half in halves for loss in half.losses]

    def compile(self, optimizer: Any = "rmsprop", loss: Any = None, *args: Any, **kwargs: Any) -> None:
        """As `keras.Model.compile`. The losses need no wrapping."""
        if isinstance(optimizer, SplitOptimizer):
            optimizer = optimizer.head
        super().compile(optimizer, loss, *args, **kwargs)
        side = self._unsaved.side
        if self.optimizer is not None:
            self.optimizer: Any = SplitOptimizer(
                self.optimizer,
                partner_variables=lambda: self.partner.trainable_variables,
                shadow_variables=lambda: side.guard_variables,
                apart=self.guard.enabled,
            )
        self._unsaved.private_losses = PrivateLosses() if self.guard.has_proof else None
        if side.connected and loss is not None:
            names = side.outputs.names
            self.guard.check_targets(side.outputs.targets(loss, [0] * len(names)))

    def compile_from_config(self, config: dict[str, Any]) -> None:
        self.compile(**keras.saving.deserialize_keras_object(config))
        if self.built and self.optimizer is not None:
            self.optimizer.build(self.trainable_variables)

    def fit(
        self,
        x: Any = None,
        y: Any = None,
        batch_size: int | None = None,
        epochs: int = 1,
        verbose: Any = "auto",
        callbacks: Any = None,
        validation_split: float = 0.0,
        validation_data: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """As `keras.Model.fit`. Under a guard with a proof it also logs `epsilon` and `private_loss`.

        Callbacks that follow `loss` or `val_loss` then follow the shadow's loss on private labels, and
        those that true labels could steer are refused.
        """
        state = self._unsaved
        callbacks = [*filter(None, keras.tree.flatten(getattr(callbacks, "callbacks", callbacks)))]
        if self.guard.enabled and any(isinstance(each, keras.callbacks.SwapEMAWeights) for each in callbacks):
            raise ValueError(
                "SwapEMAWeights cannot reach each half's optimizer. Leave it out; use_ema works."
            )
        with contextlib.ExitStack() as stack:
            running = callbacks
            if self.guard.has_proof:
                running = stack.enter_context(private_callbacks(self.guard, callbacks))
            validates = self.guard.has_proof and wants_private_validation(callbacks)
            repeats = may_repeat(x) or (validates and may_repeat(validation_data))
            watch = self.guard.watch_fit(may_repeat=repeats, backup_dir=backup_dir_of(callbacks))
            stack.callback(watch.close)
            fitting = Fitting(
                watch, state.private_losses, validates=validates, held_out=validation_data is None
            )
            stack.enter_context(self._while_fitting(fitting))
            arguments = (x, y, batch_size, epochs, verbose, [fitting, *running], validation_split)
            return super().fit(*arguments, validation_data, *args, **kwargs)

    def train_on_batch(self, *args: Any, **kwargs: Any) -> Any:
        with self._while_fitting(None):  # Even inside a callback, this step is no part of an epoch's pass.
            return super().train_on_batch(*args, **kwargs)

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        fitting = self._unsaved.fitting
        is_fits_own = fitting in getattr(kwargs.get("callbacks"), "callbacks", ())
        with self._while_fitting(fitting if is_fits_own else None):
            return super().evaluate(*args, **kwargs)

    def test_on_batch(self, *args: Any, **kwargs: Any) -> Any:
        with self._while_fitting(None):
            return super().test_on_batch(*args, **kwargs)

    @contextlib.contextmanager
    def _while_fitting(self, fitting: Fitting | None) -> Iterator[None]:
        def switch(to: Fitting | None) -> None:
            if self._validates != bool(to and to.validates):
                self.test_function = None
            self._unsaved.fitting = to

        before = self._unsaved.fitting
        switch(fitting)
        try:
            yield
        finally:
            switch(before)

    @property
    def _validates(self) -> bool:
        return bool(self._unsaved.fitting and self._unsaved.fitting.validates)

    def make_train_function(self, force: bool = False) -> None:
        if self.train_function is None or force:
            self._make("train", super().make_train_function)
            self.train_function: Any = functools.partial(self._watched_step, self.train_function)

    def make_test_function(self, force: bool = False) -> None:
        if self.test_function is None or force:
            self._make("test", super().make_test_function)
            if self._validates:
                self.test_function = functools.partial(self._watched_step, self.test_function)

    def make_predict_function(self, force: bool = False) -> None:
        if self.predict_function is None or force:
            self._make("predict", super().make_predict_function)
            self.predict_function: Any = functools.partial(self._predicting, self.predict_function)

    def _predicting(self, function: Callable[[Any], Any], data: Any) -> Any:
        self._unsaved.predicting = True
        try:
            return function(data)
        finally:
            self._unsaved.predicting = False

    def _make(self, name: str, make: Callable[..., Any]) -> None:
        """Keras would put the whole step under XLA. IDs and the account need the host, so `_run` does it."""
        self._unsaved.compiled.pop(name, None)
        wanted = self.jit_compile
        self.jit_compile: bool = False
        try:
            make(force=True)
        finally:
            self.jit_compile = wanted

    def _watched_step(self, function: Callable[[Any], Any], iterator: Any) -> Any:
        if (fitting := self._unsaved.fitting) is not None:
            return fitting.step(function, iterator)
        logs = function(iterator)
        self.guard.check()
        return logs

    def _run(self, name: str, function: Callable[..., Any], *arguments: Any) -> Any:
        if not self.jit_compile or self.run_eagerly or _compat.under_xla() or tf.distribute.has_strategy():
            return function(*arguments)
        compiled = self._unsaved.compiled
        if name not in compiled:
            compiled[name] = tf.function(function, jit_compile=True, autograph=False, reduce_retracing=True)
        return compiled[name](*arguments)

    def _admit(self, x: Any, y: Any) -> tuple[Any, list[Any]]:
        """What the guard admits of a batch, and the checks that must pass before anything learns from it."""
        targets = self._unsaved.side.outputs.targets(self.loss, y)
        self.guard.check_targets(targets)
        row_names = self._unsaved.features.for_guard(x) if self.guard.has_proof else {}
        with self.guard.collecting_errors() as checks:
            return self.guard.admit(targets, row_names), checks

    @tf.autograph.experimental.do_not_convert
    def train_step(self, data: Any) -> dict[str, Any]:
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        features = self._features(x)
        if not self.optimizer.built:
            self.optimizer.build(self.trainable_variables)
        admitted, checks = self._admit(x, y)
        with tf.control_dependencies(checks):
            return dict(self._run("train", self._learn, features, y, sample_weight, admitted))

    def _learn(self, features: dict[str, Any], y: Any, sample_weight: Any, admitted: Any) -> dict[str, Any]:
        state, theirs = self._unsaved, self.partner.trainable_variables
        with tf.GradientTape() as tape:
            cut, penalty = run_partner(self.partner, state.features.for_partner(features), training=True)
        _require_unread(self.head.trainable_variables, tape.watched_variables())

        own, targets = (
            state.features.for_head(features),
            state.side.outputs.targets(self.loss, y, sample_weight),
        )
        loss_of = functools.partial(self.head_loss, features, y, sample_weight)
        with self.guard.collecting_errors() as checks:
            answer = state.side.answer(cut, own, targets, admitted, loss_of, self.optimizer)
        _require_unread(theirs, answer.variables_read)
        gradients = partner_gradients(tape, cut, penalty, answer.sent, theirs, self.optimizer.partner)
        with tf.control_dependencies(checks):
            self.optimizer.apply([*gradients, *answer.gradients], [*theirs, *answer.variables])

        rows, replicas = tf.shape(answer.sent[0])[0], tf.distribute.get_strategy().num_replicas_in_sync
        tracker = next(metric for metric in self.metrics if metric.name == "loss")
        tracker.update_state(tf.cast(answer.loss, tf.float32) * replicas + penalty, sample_weight=rows)
        if state.private_losses is not None and answer.private_loss is not None:
            state.private_losses.training.update_state(answer.private_loss, sample_weight=rows)
        return dict(self.compute_metrics(features, y, answer.predictions, sample_weight=sample_weight))

    def head_loss(self, x: Any, y: Any, sample_weight: Any, predictions: Any) -> tf.Tensor:
        """The compiled loss, with the head's own penalties and not the partner's."""
        self._unsaved.in_head_pass = True
        try:
            return self.compute_loss(x=x, y=y, y_pred=predictions, sample_weight=sample_weight)
        finally:
            self._unsaved.in_head_pass = False

    @tf.autograph.experimental.do_not_convert
    def test_step(self, data: Any) -> dict[str, Any]:
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        features = self._features(x)
        admitted, checks = self._admit(x, y) if self._validates else (None, [])
        with tf.control_dependencies(checks):
            return dict(self._run("test", self._test, features, y, sample_weight, admitted))

    def _test(self, features: dict[str, Any], y: Any, sample_weight: Any, admitted: Any) -> dict[str, Any]:
        state = self._unsaved
        if admitted is not None and state.private_losses is not None:
            cut, _ = run_partner(self.partner, state.features.for_partner(features), training=False)
            flat, targets = tf.nest.flatten(cut), state.side.outputs.targets(self.loss, y)
            loss = self.guard.private_loss(flat, state.features.for_head(features), targets, admitted)
            state.private_losses.validation.update_state(loss, sample_weight=tf.shape(flat[0])[0])
        return dict(super().test_step((features, y, sample_weight)))

    @tf.autograph.experimental.do_not_convert
    def predict_step(self, data: Any) -> Any:
        features = self._features(keras.utils.unpack_x_y_sample_weight(data)[0])
        if not self._unsaved.predicting:  # An export traces this too, and a server may have no XLA.
            return self(features, training=False)
        return self._run("predict", functools.partial(self, training=False), features)

    def get_config(self) -> dict[str, Any]:
        parts = {"partner": self.partner, "head": self.head, "guard": self.guard}
        parts["shadow"] = self._unsaved.given_shadow
        serialised = {name: keras.saving.serialize_keras_object(part) for name, part in parts.items()}
        own = {"name": self.name, "trainable": self.trainable, "dtype": self.dtype_policy.name}
        return with_format({**serialised, **self._unsaved.settings, **own})

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "SplitModel":
        config = read_format(config)
        for name in ("partner", "head", "guard", "shadow"):
            config[name] = keras.saving.deserialize_keras_object(config[name], custom_objects)
        if config.pop("trainable") is False:
            config["trainable"] = False
        return cls(**config)

    def get_build_config(self) -> dict[str, Any]:
        def described(x: Any) -> dict[str, Any]:
            return {"shape": list(x.shape[1:]), "dtype": x.dtype}

        return {
            "inputs": {
                n: [described(x) for x in keras.tree.flatten(xs)] for n, xs in self._unsaved.inputs.items()
            }
        }

    def build_from_config(self, config: dict[str, Any]) -> None:
        if config["inputs"] and not self._unsaved.side.connected:
            inputs = {
                name: [keras.Input(**each) for each in parts] for name, parts in config["inputs"].items()
            }
            self._connect({name: parts if len(parts) > 1 else parts[0] for name, parts in inputs.items()})


def _as_tensor(x: Any) -> Any:
    return x if isinstance(x, keras.KerasTensor) or tf.is_tensor(x) else tf.convert_to_tensor(x)


def _inputs_like(feature: Any, name: str) -> Any:
    if keras.tree.is_nested(feature):
        return keras.tree.map_structure(input_like, feature)
    return input_like(feature, name)


def _partner_names(graph: keras.Model | None, given: list[str] | None) -> list[str] | None:
    if graph is None:
        return given
    names = names_of(graph.input)
    if given is None or set(given) == set(names):
        return names
    if len(given) != len(names):
        raise ValueError(
            f"partner_inputs names {listed(given)}, but the partner's half takes {listed(names)}."
        )
    return given


def _without_gradient(x: Any) -> Any:
    if not is_float(x):
        return x
    return _compat.with_mask(tf.raw_ops.PreventGradient(input=x, message=_NO_GRADIENT), _compat.mask_of(x))


def _shared_layer_error(name: str) -> ValueError:
    return ValueError(
        f"Both halves use {name!r}, so true labels would reach the partner through its weights. Give each "
        "half a layer of its own, or add the partner's uses of it to the cut."
    )


def _require_no_shared_layer(partner: keras.layers.Layer, head: keras.layers.Layer) -> None:
    theirs = {*map(id, learnt_weights(partner))}
    for layer in reversed(_compat.all_layers(head)):
        if any(id(weight) in theirs for weight in learnt_weights(layer)):
            raise _shared_layer_error(layer.name)


def _require_unread(variables: Sequence[keras.Variable], read: Sequence[tf.Variable]) -> None:
    """Catches a half that reaches the other's weights through a closure, which Keras does not track."""
    identities = {*map(id, read)}
    for variable in variables:
        if id(variable.value) in identities:
            raise _shared_layer_error(variable.path)
