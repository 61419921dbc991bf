"""How a `SplitModel` trains under stock Keras: only the guard's output passes from one half to the other."""

import contextlib
import enum
import functools
import inspect
import os
import zipfile
from collections.abc import Callable, Iterator, Mapping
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
from tf_labelguard.split._callbacks import PrivateFigures, may_replace_weights, note_true_figures
from tf_labelguard.split._features import FeatureOwners, one_pass
from tf_labelguard.split._label_side import Batch, LabelSide
from tf_labelguard.split._optimizer import SplitOptimizer
from tf_labelguard.split._tracing import each_array

_PRETRAINED = (
    "The partner's half was trained with no proof, or its weights were loaded or set, so they may give away "
    "labels whatever this guard does. Build the model anew, and load a protected model's checkpoint after "
    "lg.protect. If these true labels did not enter the weights, pass partner_pretrained=True."
)
_PLAIN_WEIGHTS = (
    "This file holds a plain model's weights. Load them into that model before lg.protect. If they were "
    "trained, and not on these labels, pass partner_pretrained=True."
)


class _Purpose(enum.Enum):
    """What a step must know of the call that runs it. Each purpose has a trace of its own."""

    PLAIN = enum.auto()
    BY_CLASS = enum.auto()  # The weights come from `class_weight`.
    PRIVATE_VALIDATION = enum.auto()  # The guard sees these validation rows.
    PREDICT = enum.auto()  # Not an export, which traces the same step for a server with no XLA.


class SplitTrainer(keras.Model):
    """The part of `SplitModel` that replaces Keras's training. Keras tracks none of its private state."""

    partner: keras.layers.Layer
    head: keras.layers.Layer
    guard: Guard
    optimizer: Any
    jit_compile: bool
    _settings: Mapping[str, Any]
    _side: LabelSide
    _owners: FeatureOwners
    _nan_check: NanCheck
    _figures: PrivateFigures | None = None
    _purpose = _Purpose.PLAIN

    def _features(self, x: Any) -> dict[str, Any]:
        """The features that either half reads, by name."""
        raise NotImplementedError

    def _partners_argument(self, features: Mapping[str, Any]) -> Any:
        return self._owners.partner.argument(self._owners.for_partner(features))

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
        if (
            self._side.cut_specs and loss is not None
        ):  # So that a loss which cannot be guarded is refused now.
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
        fencing = (
            contextlib.nullcontext(callbacks)
            if self._figures is None
            else self._figures.during_fit(callbacks)
        )
        purpose = _Purpose.BY_CLASS if given.get("class_weight") else _Purpose.PLAIN
        with fencing as callbacks, self._running_for(purpose):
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

    def train_on_batch(
        self,
        x: Any,
        y: Any = None,
        sample_weight: Any = None,
        class_weight: Any = None,
        return_dict: bool = False,
    ) -> Any:
        if self.train_function is None:
            self._require_untrained_partner()
        with self._running_for(_Purpose.BY_CLASS if class_weight else _Purpose.PLAIN):
            return super().train_on_batch(
                self._owners.for_keras(x), y, sample_weight, class_weight, return_dict
            )

    def evaluate(self, x: Any = None, *args: Any, **kwargs: Any) -> Any:
        is_private = self._figures is not None and self._figures.validates(kwargs.get("callbacks"))
        with self._running_for(_Purpose.PRIVATE_VALIDATION if is_private else _Purpose.PLAIN):
            return super().evaluate(self._owners.for_keras(x), *args, **kwargs)

    def test_on_batch(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        with self._running_for(_Purpose.PLAIN):
            return super().test_on_batch(self._owners.for_keras(x), *args, **kwargs)

    def predict(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        with self._running_for(_Purpose.PREDICT):
            return super().predict(self._owners.for_keras(x), *args, **kwargs)

    def predict_on_batch(self, x: Any) -> Any:
        with self._running_for(_Purpose.PREDICT):
            return super().predict_on_batch(self._features(x))

    @contextlib.contextmanager
    def _running_for(self, purpose: _Purpose) -> Iterator[None]:
        """Encloses `fit`, `evaluate` and the like. A callback may call one inside another."""
        note_true_figures()  # Every call that comes here returns some.
        before, self._purpose = self._purpose, purpose
        try:
            yield
        finally:
            self._purpose = before

    def _maybe_symbolic_build(self, iterator: Any = None, data_batch: Any = None) -> None:
        """Under a strategy Keras builds on the mean of the replicas' batches, and text has no mean."""
        if iterator is not None and self.distribute_strategy.num_replicas_in_sync > 1:
            *_, batches = next(iter(iterator))
            iterator, data_batch = None, self.distribute_strategy.experimental_local_results(next(batches))[0]
        super()._maybe_symbolic_build(iterator=iterator, data_batch=data_batch)

    def make_train_function(self, force: bool = False) -> None:
        self._make("train_function", super().make_train_function, force)

    def make_test_function(self, force: bool = False) -> None:
        self._make("test_function", super().make_test_function, force)

    def make_predict_function(self, force: bool = False) -> None:
        self._make("predict_function", super().make_predict_function, force)

    def _make(self, attribute: str, make: Callable[..., None], force: bool) -> None:
        """Sets `attribute` to a function that runs Keras's own, traced once for each purpose."""
        if getattr(self, attribute) is not None and not force:
            return
        functions = {}

        def run(data: Any) -> Any:
            if self._purpose not in functions:
                # Keras would put the whole step under XLA. The account needs the host, so `_run` does it.
                wanted, self.jit_compile = self.jit_compile, False
                make(force=True)
                functions[self._purpose], self.jit_compile = getattr(self, attribute), wanted
                setattr(self, attribute, run)
            with plain_errors(self.guard):
                try:
                    return functions[self._purpose](data)
                except (ValueError, TypeError, LookupError):
                    del functions[self._purpose]  # After a failed first trace it would do nothing.
                    raise

        self._under_xla.cache_clear()
        setattr(self, attribute, run)

    @functools.cached_property
    def _under_xla(self) -> Any:
        """Compiles each method once."""
        return functools.cache(
            lambda f: tf.function(f, jit_compile=True, autograph=False, reduce_retracing=True)
        )

    def _run(self, method: Callable[[Any], Any], argument: Any) -> Any:
        if not self.jit_compile or self.run_eagerly or _compat.under_xla() or tf.distribute.has_strategy():
            return method(argument)
        return self._under_xla(method)(argument)

    def _batch(self, data: Any, *, with_row_names: bool) -> Batch:
        x, y, weights = keras.utils.unpack_x_y_sample_weight(data)
        features, row_names = self._features(x), self._owners.for_guard(x) if with_row_names else {}
        return Batch(features, y, weights, self._purpose is _Purpose.BY_CLASS, row_names)

    @tf.autograph.experimental.do_not_convert
    def train_step(self, data: Any) -> dict[str, Any]:
        batch = self._batch(data, with_row_names=self.guard.has_proof)
        if not self.optimizer.built:
            self.optimizer.build(self.trainable_variables)
        if not self.guard.has_proof:
            _sharing.note_labels_in(self.partner.trainable_weights)
        with tf.control_dependencies(self._nan_check.in_step(batch.features)):
            return dict(self._run(self._learn, self._side.admit(batch)))

    def _learn(self, batch: Batch) -> dict[str, Any]:
        partner, theirs = self._owners.partner, self.partner.trainable_variables
        with tf.GradientTape() as tape:
            cut, penalty = partner.run(self._partners_argument(batch.features), training=True)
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
        is_private = self._purpose is _Purpose.PRIVATE_VALIDATION
        batch = self._batch(data, with_row_names=is_private)
        return dict(self._run(self._test, self._side.admit(batch) if is_private else batch))

    def _test(self, batch: Batch) -> dict[str, Any]:
        cut, penalty = self._owners.partner.run(self._partners_argument(batch.features), training=False)
        if self._figures is not None and batch.admitted is not None:
            self._figures.means["val_private_loss"].update_state(
                self._side.private_loss(cut, batch), _rows(cut)
            )
        predictions = self._side.predict(cut, batch.features)
        return self._logs(batch, predictions, self._side.served_loss(batch, predictions), penalty)

    def _logs(self, batch: Batch, predictions: Any, loss: tf.Tensor, penalty: tf.Tensor) -> dict[str, Any]:
        """From one replica's share of the head's loss, and the partner's penalty."""
        tracker = next(metric for metric in self.metrics if metric.name == "loss")
        tracker.update_state(
            loss * self.distribute_strategy.num_replicas_in_sync + penalty, _rows(predictions)
        )
        labels = self._side.served_labels(batch)
        return dict(self.compute_metrics(batch.features, labels, predictions, sample_weight=batch.weights))

    @tf.autograph.experimental.do_not_convert
    def predict_step(self, data: Any) -> Any:
        features = self._features(keras.utils.unpack_x_y_sample_weight(data)[0])
        return self._run(self.__call__, features) if self._purpose is _Purpose.PREDICT else self(features)


def _is_of_a_plain_model(path: Path) -> bool:
    if not path.is_file() or not path.name.endswith((".weights.h5", ".keras")):
        return False
    weights = zipfile.Path(path, "model.weights.h5") if path.suffix == ".keras" else path
    with weights.open("rb") as file, h5py.File(file) as groups:
        return "guard" not in groups and "head" not in groups


def _rows(tensors: Any) -> tf.Tensor:
    return tf.shape(tf.nest.flatten(tensors)[0])[0]
