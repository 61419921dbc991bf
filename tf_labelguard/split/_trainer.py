"""How a `SplitModel` trains under stock Keras: only the guard's output passes from one half to the other."""

import contextlib
import functools
import os
import zipfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import h5py
import keras
import tensorflow as tf

from tf_labelguard._base import _checks, _compat
from tf_labelguard.guards._guard import Guard
from tf_labelguard.guards._passes import pass_counters
from tf_labelguard.split import _sharing
from tf_labelguard.split._bad_batches import NanCheck, plain_errors
from tf_labelguard.split._callbacks import (
    PrivateFigures,
    may_replace_weights,
    note_true_figures,
    private_callbacks,
    wants_private_validation,
)
from tf_labelguard.split._features import FeatureOwners, one_pass
from tf_labelguard.split._label_side import Labels, LabelSide
from tf_labelguard.split._optimizer import SplitOptimizer
from tf_labelguard.split._partner_side import partner_gradients, run_partner

_PRETRAINED = (
    "The partner's half was trained with no proof, so its weights may give away labels whatever this guard "
    "does. Build the model anew. If that training used none of these labels, pass partner_pretrained=True."
)
_PLAIN_WEIGHTS = (
    "This file holds a plain model's weights. Load them into that model before lg.protect. If they were "
    "trained, and not on these labels, pass partner_pretrained=True."
)


@dataclass(frozen=True)
class Call:
    """The call of `fit`, `evaluate` or the like that is running. Each kind has a trace of its own.

    Attributes:
        by_class: Its weights come from `class_weight`.
        validated_by: The callback of a `fit` whose validation rows the guard sees.
        predicts: It is `predict`, and not an export, which traces the same step for a server with no XLA.
    """

    by_class: bool = False
    validated_by: PrivateFigures | None = None
    predicts: bool = False


@dataclass(eq=False)
class TrainerState:
    """What Keras must neither track nor save."""

    side: LabelSide
    features: FeatureOwners
    nan_check: NanCheck
    partner_pretrained: bool
    call: Call = field(default_factory=Call)
    private_means: dict[str, keras.metrics.Mean] = field(default_factory=dict)
    under_xla: dict[str, Callable[..., Any]] = field(default_factory=dict)


class SplitTrainer(keras.Model):
    """The part of `SplitModel` that replaces Keras's training."""

    partner: keras.layers.Layer
    head: keras.layers.Layer
    guard: Guard
    optimizer: Any
    jit_compile: bool
    _state: TrainerState

    def _features(self, x: Any) -> dict[str, Any]:
        """The features that either half reads, by name."""
        raise NotImplementedError

    @property
    def losses(self) -> list[tf.Tensor]:
        """Those of the user's own model, without the shadow's."""
        return [tf.cast(loss, tf.float32) for half in (self.partner, self.head) for loss in half.losses]

    @property
    def metrics(self) -> list[keras.metrics.Metric]:
        """Those of the user's own model, without the copies in the shadow's layers."""
        shadow, of_head = self.guard.shareable_head, self.head.metrics
        copies = {*map(id, [] if shadow is None else shadow.metrics)} - {*map(id, of_head)}
        return [metric for metric in super().metrics if id(metric) not in copies]

    def get_metrics_result(self) -> Any:
        note_true_figures()
        return super().get_metrics_result()

    def set_weights(self, weights: Any) -> None:
        if may_replace_weights():
            super().set_weights(weights)

    def load_weights(self, filepath: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
        if _is_of_a_plain_model(Path(filepath)):
            raise ValueError(_PLAIN_WEIGHTS)
        if may_replace_weights():
            super().load_weights(filepath, *args, **kwargs)

    def save_own_variables(self, store: Any) -> None:
        store["partner_saw_labels"] = _sharing.has_labels_in(self.partner.weights)

    def load_own_variables(self, store: Any) -> None:
        """A file that does not say is taken for trained under this guard."""
        says = "partner_saw_labels" in store.keys()  # noqa: SIM118  It is no dict.
        if store["partner_saw_labels"][()] if says else not self.guard.has_proof:
            _sharing.note_labels_in(self.partner.weights)

    def _require_untrained_partner(self) -> None:
        is_needed = self.guard.has_proof and not self._state.partner_pretrained
        if is_needed and _sharing.was_trained_without_proof(self.partner.weights):
            raise ValueError(_PRETRAINED)

    def compile(self, optimizer: Any = "rmsprop", loss: Any = None, *args: Any, **kwargs: Any) -> None:
        """As `keras.Model.compile`. The losses need no wrapping."""
        self._compile(optimizer, loss, *args, **kwargs)
        if (side := self._state.side).connected and loss is not None:
            side.targets(Labels([0] * len(side.outputs.names)))

    def _compile(self, optimizer: Any = "rmsprop", loss: Any = None, *args: Any, **kwargs: Any) -> None:
        _checks.not_keras_2(optimizer=optimizer, loss=loss, **kwargs)
        state, earlier = self._state, getattr(self, "optimizer", None)
        super().compile(
            optimizer.head if isinstance(optimizer, SplitOptimizer) else optimizer, loss, *args, **kwargs
        )
        if earlier is not None and self.optimizer is earlier.head:
            self.optimizer = earlier  # The partner's and the shadow's keep their state too.
        elif self.optimizer is not None:
            self.optimizer = SplitOptimizer(
                self.optimizer,
                partner_variables=lambda: self.partner.trainable_variables,
                shadow_variables=lambda: state.side.guard_variables,
                apart=self.guard.enabled,
            )
        state.side.loss, state.side.compiled_loss = self.loss, _compat.compiled_loss(self)
        if self.guard.has_proof:  # They stay out of `metrics`, so `evaluate` returns what the user compiled.
            state.private_means = {
                name: keras.metrics.Mean() for name in ("private_loss", "val_private_loss")
            }

    def compile_from_config(self, config: dict[str, Any]) -> None:
        self._compile(
            **keras.saving.deserialize_keras_object(config)
        )  # A model that cannot train still loads.
        if self.built and self.optimizer is not None:
            self.optimizer.build(self.trainable_variables)

    def fit(
        self,
        x: Any = None,
        y: Any = None,
        batch_size: int | None = None,
        epochs: int = 1,
        verbose: int | str = "auto",
        callbacks: Any = None,
        validation_split: float = 0.0,
        validation_data: Any = None,
        shuffle: bool = True,
        class_weight: Mapping[int, float] | None = None,
        sample_weight: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> keras.callbacks.History:
        """As `keras.Model.fit`. Under a guard with a proof it also logs `epsilon` and `private_loss`.

        Callbacks that follow `loss` or `val_loss` then follow the shadow's loss on private labels, and
        those that true labels could steer are refused.
        """
        _checks.not_keras_2(callbacks=callbacks)
        if not self.compiled:
            raise ValueError("Call compile() on the protected model before fit().")
        self._require_untrained_partner()
        state, for_keras = self._state, self._state.features.for_keras
        x, held_out = for_keras(x), validation_split if validation_data is None else 0.0
        if isinstance(validation_data, list | tuple):
            validation_data = (for_keras(validation_data[0]), *validation_data[1:])
        else:
            validation_data = for_keras(validation_data)
        callbacks = [*filter(None, keras.tree.flatten(getattr(callbacks, "callbacks", callbacks)))]
        with contextlib.ExitStack() as stack:
            call, running = Call(by_class=bool(class_weight)), callbacks
            if (proof := state.side.proof) is not None:
                figures = PrivateFigures(proof, state.private_means)
                running = [figures, *stack.enter_context(private_callbacks(callbacks))]
                call = replace(call, validated_by=figures if wants_private_validation(callbacks) else None)
                stack.enter_context(proof.during_fit())
            stack.enter_context(self._during(call))
            self.prepare(x, y, sample_weight=sample_weight, validation_split=held_out)
            running = [*pass_counters(self.guard, x, batch_size, held_out), *running]
            arguments = (x, y, batch_size, epochs, verbose, running, validation_split)
            return super().fit(
                *arguments, validation_data, shuffle, class_weight, sample_weight, *args, **kwargs
            )

    def prepare(
        self, x: Any, y: Any = None, *, sample_weight: Any = None, validation_split: float = 0.0
    ) -> None:
        """Shows all training rows to a guard that pools labels. `fit` calls this; `train_on_batch` cannot."""
        state = self._state

        def batches() -> Iterator[tuple[Labels, dict[str, Any]]]:
            rows = state.features.for_keras(x)
            for features, labels, weights in one_pass(rows, y, sample_weight, validation_split):
                self._features(features)
                yield Labels(labels, weights), state.features.for_guard(features)

        state.side.prepare(batches)

    def train_on_batch(
        self,
        x: Any,
        y: Any = None,
        sample_weight: Any = None,
        class_weight: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if self.train_function is None:
            self._require_untrained_partner()
        with self._during(Call(by_class=bool(class_weight))):
            x = self._state.features.for_keras(x)
            return super().train_on_batch(x, y, sample_weight, class_weight, *args, **kwargs)

    def evaluate(self, x: Any = None, *args: Any, **kwargs: Any) -> Any:
        state = self._state
        is_private_validation = state.call.validated_by in getattr(kwargs.get("callbacks"), "callbacks", ())
        with self._during(state.call if is_private_validation else Call()):
            return super().evaluate(state.features.for_keras(x), *args, **kwargs)

    def test_on_batch(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        with self._during(Call()):
            return super().test_on_batch(self._state.features.for_keras(x), *args, **kwargs)

    def predict(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        with self._during(Call(predicts=True)):
            return super().predict(self._state.features.for_keras(x), *args, **kwargs)

    def predict_on_batch(self, x: Any) -> Any:
        with self._during(Call(predicts=True)):
            return super().predict_on_batch(self._features(x))

    @contextlib.contextmanager
    def _during(self, call: Call) -> Iterator[None]:
        """A callback may make one call inside another."""
        note_true_figures()  # Every call that comes here returns some.
        before, self._state.call = self._state.call, call
        try:
            yield
        finally:
            self._state.call = before

    def _maybe_symbolic_build(self, iterator: Any = None, data_batch: Any = None) -> None:
        """Under a strategy Keras builds on the mean of the replicas' batches, and text has no mean."""
        if iterator is not None and self.distribute_strategy.num_replicas_in_sync > 1:
            *_, batches = next(iter(iterator))
            iterator, data_batch = None, self.distribute_strategy.experimental_local_results(next(batches))[0]
        super()._maybe_symbolic_build(iterator=iterator, data_batch=data_batch)

    def make_train_function(self, force: bool = False) -> None:
        self._make("train", super().make_train_function, force, lambda call: call.by_class)

    def make_test_function(self, force: bool = False) -> None:
        self._make("test", super().make_test_function, force, lambda call: call.validated_by is not None)

    def make_predict_function(self, force: bool = False) -> None:
        self._make("predict", super().make_predict_function, force, lambda call: call.predicts)

    def _make(
        self, name: str, make: Callable[..., Any], force: bool, kind_of: Callable[[Call], bool]
    ) -> None:
        """Sets `NAME_function` to one that runs Keras's own, traced once for each kind of call."""
        state, attribute, functions = self._state, f"{name}_function", {}
        if getattr(self, attribute) is not None and not force:
            return

        def run(data: Any) -> Any:
            if (kind := kind_of(state.call)) not in functions:
                # Keras would put the whole step under XLA. The account needs the host, so `_run` does it.
                wanted, self.jit_compile = self.jit_compile, False
                make(force=True)
                functions[kind], self.jit_compile = getattr(self, attribute), wanted
                setattr(self, attribute, run)
            with plain_errors(self.guard):
                try:
                    return functions[kind](data)
                except (ValueError, TypeError, LookupError):
                    del functions[kind]  # A function whose first trace failed would do nothing from then on.
                    raise

        state.under_xla.pop(name, None)
        setattr(self, attribute, run)

    def _run(self, name: str, function: Callable[..., Any], *arguments: Any) -> Any:
        if not self.jit_compile or self.run_eagerly or _compat.under_xla() or tf.distribute.has_strategy():
            return function(*arguments)
        compiled = self._state.under_xla
        if name not in compiled:
            compiled[name] = tf.function(function, jit_compile=True, autograph=False, reduce_retracing=True)
        return compiled[name](*arguments)

    def _admit(self, x: Any, labels: Labels) -> tuple[Any, list[Any]]:
        return self._state.side.admit(
            labels, self._state.features.for_guard(x) if self.guard.has_proof else {}
        )

    @tf.autograph.experimental.do_not_convert
    def train_step(self, data: Any) -> dict[str, Any]:
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        features, labels = self._features(x), Labels(y, sample_weight, self._state.call.by_class)
        if not self.optimizer.built:
            self.optimizer.build(self.trainable_variables)
        if not self.guard.has_proof:
            _sharing.note_labels_in(self.partner.trainable_weights)
        with tf.control_dependencies(self._state.nan_check.in_step(features)):
            admitted, checks = self._admit(x, labels)
            with tf.control_dependencies(checks):
                return dict(self._run("train", self._learn, features, labels, admitted))

    def _learn(self, features: dict[str, Any], labels: Labels, admitted: Any) -> dict[str, Any]:
        state, theirs = self._state, self.partner.trainable_variables
        with tf.GradientTape() as tape:
            cut, penalty = run_partner(self.partner, state.features.for_partner(features), training=True)
        _sharing.require_unread(self.head.trainable_variables, tape.watched_variables())

        with self.guard.collecting_errors() as checks:
            answer = state.side.answer(
                cut, state.features.for_head(features), labels, admitted, self.optimizer
            )
        _sharing.require_unread(theirs, answer.variables_read)
        gradients = partner_gradients(tape, cut, penalty, answer.sent, theirs, self.optimizer.partner)
        with tf.control_dependencies(checks):
            self.optimizer.apply([*gradients, *answer.gradients], [*theirs, *answer.variables])

        if answer.private_loss is not None and self.guard.has_proof:
            state.private_means["private_loss"].update_state(answer.private_loss, _rows(cut))
        return self._logs(features, labels, answer.predictions, answer.loss, penalty)

    @tf.autograph.experimental.do_not_convert
    def test_step(self, data: Any) -> dict[str, Any]:
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        features, labels = self._features(x), Labels(y, sample_weight)
        admitted, checks = self._admit(x, labels) if self._state.call.validated_by else (None, [])
        with tf.control_dependencies(checks):
            return dict(self._run("test", self._test, features, labels, admitted))

    def _test(self, features: dict[str, Any], labels: Labels, admitted: Any) -> dict[str, Any]:
        state, side = self._state, self._state.side
        cut, penalty = run_partner(self.partner, state.features.for_partner(features), training=False)
        if admitted is not None:
            private_loss = side.private_loss(cut, state.features.for_head(features), labels, admitted)
            state.private_means["val_private_loss"].update_state(private_loss, _rows(cut))
        predictions = self.head(side.argument(side.as_received(cut), features), training=False)
        return self._logs(features, labels, predictions, side.served_loss(labels, predictions), penalty)

    def _logs(
        self, features: dict[str, Any], labels: Labels, predictions: Any, loss: tf.Tensor, penalty: tf.Tensor
    ) -> dict[str, Any]:
        """From one replica's share of the head's loss, and the partner's penalty."""
        tracker = next(metric for metric in self.metrics if metric.name == "loss")
        tracker.update_state(
            loss * self.distribute_strategy.num_replicas_in_sync + penalty, _rows(predictions)
        )
        y, sample_weight, _ = self._state.side.filled_in(labels)
        return dict(self.compute_metrics(features, y, predictions, sample_weight=sample_weight))

    @tf.autograph.experimental.do_not_convert
    def predict_step(self, data: Any) -> Any:
        features = self._features(keras.utils.unpack_x_y_sample_weight(data)[0])
        predict = functools.partial(self.__call__, training=False)
        return self._run("predict", predict, features) if self._state.call.predicts else predict(features)


def _is_of_a_plain_model(path: Path) -> bool:
    if not path.is_file() or not path.name.endswith((".weights.h5", ".keras")):
        return False
    weights = zipfile.Path(path, "model.weights.h5") if path.suffix == ".keras" else path
    with weights.open("rb") as file, h5py.File(file) as groups:
        return "guard" not in groups and "head" not in groups


def _rows(tensors: Any) -> tf.Tensor:
    return tf.shape(tf.nest.flatten(tensors)[0])[0]
