"""How a `SplitModel` trains under stock Keras: only the guard's output passes from one half to the other."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import keras
import tensorflow as tf

from tf_labelguard._base import _checks, _compat
from tf_labelguard.guards._guard import Guard
from tf_labelguard.guards._step_parts import Target
from tf_labelguard.guards._supervisor import backup_dir_of, may_repeat
from tf_labelguard.split._callbacks import (
    may_replace_weights,
    note_true_figures,
    private_callbacks,
    wants_private_validation,
)
from tf_labelguard.split._features import FeatureOwners, as_keras_takes
from tf_labelguard.split._fitting import Fitting, PrivateLosses, one_pass
from tf_labelguard.split._label_side import LabelSide
from tf_labelguard.split._optimizer import SplitOptimizer
from tf_labelguard.split._partner_side import partner_gradients, run_partner
from tf_labelguard.split._sharing import require_unread


@dataclass(eq=False)
class Unsaved:
    """State that Keras must neither track nor save."""

    side: LabelSide
    features: FeatureOwners
    settings: dict[str, Any]
    given_shadow: keras.layers.Layer | None
    inputs: dict[str, Any] = field(default_factory=dict)  # Symbolic, by name.
    compiled: dict[str, Callable[..., Any]] = field(default_factory=dict)
    private_losses: PrivateLosses | None = None
    fitting: Fitting | None = None
    in_head_pass: bool = False
    predicting: bool = False


class SplitTrainer(keras.Model):
    partner: keras.layers.Layer
    head: keras.layers.Layer
    guard: Guard
    _unsaved: Unsaved
    test_function: Any

    def _features(self, x: Any) -> dict[str, Any]:
        """The features that either half reads, by name."""
        raise NotImplementedError

    @property
    def losses(self) -> list[tf.Tensor]:
        """Those of the user's own model. The partner's reach it in its own step, and the shadow's in its."""
        halves = [self.head] if self._unsaved.in_head_pass else [self.partner, self.head]
        return [tf.cast(loss, tf.float32) for half in halves for loss in half.losses]

    def get_metrics_result(self) -> Any:
        note_true_figures()
        return super().get_metrics_result()

    def set_weights(self, weights: Any) -> None:
        if may_replace_weights():
            super().set_weights(weights)

    def load_weights(self, *args: Any, **kwargs: Any) -> None:
        if may_replace_weights():
            super().load_weights(*args, **kwargs)

    def compile(self, optimizer: Any = "rmsprop", loss: Any = None, *args: Any, **kwargs: Any) -> None:
        """As `keras.Model.compile`. The losses need no wrapping."""
        _checks.not_keras_2(optimizer=optimizer, loss=loss, **kwargs)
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
        _checks.not_keras_2(callbacks=callbacks)
        state, x = self._unsaved, self._as_keras_takes(x)
        if isinstance(validation_data, list | tuple):
            validation_data = (self._as_keras_takes(validation_data[0]), *validation_data[1:])
        callbacks = [*filter(None, keras.tree.flatten(getattr(callbacks, "callbacks", callbacks)))]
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
            self.prepare(x, y, validation_split=validation_split if validation_data is None else 0.0)
            arguments = (x, y, batch_size, epochs, verbose, [fitting, *running], validation_split)
            return super().fit(*arguments, validation_data, *args, **kwargs)

    def _as_keras_takes(self, x: Any) -> Any:
        """A data frame that lacks the inputs' names is one matrix, as it is for Keras."""
        names = {*(self._unsaved.features.partner or ()), *self._unsaved.features.own}
        is_matrix = hasattr(x, "columns") and not (names and names <= set(x.columns))
        return x if is_matrix else as_keras_takes(x)

    def prepare(self, x: Any, y: Any = None, *, validation_split: float = 0.0) -> None:
        """Shows all training rows to a guard that pools labels. `fit` calls this; `train_on_batch` cannot."""

        def batches() -> Iterator[tuple[list[Target], dict[str, Any]]]:
            for features, labels in one_pass(x, y, validation_split):
                self._features(features)
                targets = self._unsaved.side.outputs.targets(self.loss, labels)
                yield targets, self._unsaved.features.for_guard(features)

        self.guard.prepare(batches)

    def train_on_batch(self, *args: Any, **kwargs: Any) -> Any:
        with self._while_fitting(None):  # Even inside a callback, this step is no part of an epoch's pass.
            return super().train_on_batch(*args, **kwargs)

    def predict(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        return super().predict(self._as_keras_takes(x), *args, **kwargs)

    def evaluate(self, x: Any = None, *args: Any, **kwargs: Any) -> Any:
        fitting = self._unsaved.fitting
        is_fits_own = fitting in getattr(kwargs.get("callbacks"), "callbacks", ())
        with self._while_fitting(fitting if is_fits_own else None):
            return super().evaluate(self._as_keras_takes(x), *args, **kwargs)

    def test_on_batch(self, *args: Any, **kwargs: Any) -> Any:
        with self._while_fitting(None):
            return super().test_on_batch(*args, **kwargs)

    @contextlib.contextmanager
    def _while_fitting(self, fitting: Fitting | None) -> Iterator[None]:
        def switch(to: Fitting | None) -> None:
            if self._validates != bool(to and to.validates):
                self.test_function = None
            self._unsaved.fitting = to

        note_true_figures()  # Every call that comes here returns some.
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
        note_true_figures()  # The head has learnt true labels.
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
        require_unread(self.head.trainable_variables, tape.watched_variables())

        own, targets = (
            state.features.for_head(features),
            state.side.outputs.targets(self.loss, y, sample_weight),
        )
        loss_of = functools.partial(self.head_loss, features, y, sample_weight)
        with self.guard.collecting_errors() as checks:
            answer = state.side.answer(cut, own, targets, admitted, loss_of, self.optimizer)
        require_unread(theirs, answer.variables_read)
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
            flat, targets = (
                tf.nest.flatten(state.side.as_received(cut)),
                state.side.outputs.targets(self.loss, y),
            )
            loss = self.guard.private_loss(flat, state.features.for_head(features), targets, admitted)
            state.private_losses.validation.update_state(loss, sample_weight=tf.shape(flat[0])[0])
        return dict(super().test_step((features, y, sample_weight)))

    @tf.autograph.experimental.do_not_convert
    def predict_step(self, data: Any) -> Any:
        features = self._features(keras.utils.unpack_x_y_sample_weight(data)[0])
        if not self._unsaved.predicting:  # An export traces this too, and a server may have no XLA.
            return self(features, training=False)
        return self._run("predict", functools.partial(self.__call__, training=False), features)
