"""Trains one model under one guard with `fit`, as a user would, while the partner attacks."""

import contextlib
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tf_labelguard import guards
from tf_labelguard._base._errors import InputError
from tf_labelguard.attacks._auc import auc
from tf_labelguard.evaluate._blueprint import Blueprint
from tf_labelguard.evaluate._results import Scores, Settings, Utility
from tf_labelguard.evaluate._task import Split
from tf_labelguard.evaluate._watch import Traffic, Watch
from tf_labelguard.guards._guard import Guard
from tf_labelguard.guards._step_parts import Crossing
from tf_labelguard.privacy import PrivacyStatement
from tf_labelguard.privacy._throwaway import throwaway_key
from tf_labelguard.split import SplitModel

EXAMPLE_ID, _GROUPS = "labelguard_example_id", "labelguard_groups"
_PREDICTED_ROWS = 16_384

_Batch = tuple[dict[str, np.ndarray], np.ndarray]


class Trained(NamedTuple):
    model: SplitModel
    statement: PrivacyStatement
    utility: Utility
    scores: dict[str, Scores]


@contextlib.contextmanager
def trial_guard(
    spec: guards.GuardSpec, seed: int, options: Mapping[str, Any] | None = None
) -> Iterator[Guard]:
    """A guard whose gradients go to nobody, so its noise may repeat. It gets the `options` it takes."""
    with throwaway_key(seed) as key_file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "seed=")
        noise = {"key_file": key_file} if spec.has_proof else {"seed": seed}
        try:
            yield guards.make(spec, {**noise, **(options or {})})
        except InputError:
            raise
        except ValueError as error:  # A guard or its step refuses a setting, a model or a value.
            raise InputError(f"Under {spec.text}: {error}") from error


def train(
    blueprint: Blueprint,
    split: Split,
    spec: guards.GuardSpec,
    settings: Settings,
    seed: int,
    *,
    guard_options: Mapping[str, Any] | None = None,
    groups: np.ndarray | None = None,
    watch: Watch | None = None,
    on_step: Callable[[], None] = lambda: None,
) -> Trained:
    """One seed gives every guard the same first weights, and the same batches.

    `groups` has each row's tokens, for a guard that pools labels.
    """

    def batch(rows: np.ndarray) -> _Batch:
        tokens = {_GROUPS: groups[rows]} if spec.needs_groups and groups is not None else {}
        return {**blueprint.features(rows), EXAMPLE_ID: rows, **tokens}, split.labels[rows, None]

    with trial_guard(spec, seed, guard_options) as guard:
        keras.utils.set_random_seed(seed)
        model = blueprint.assemble(guard=guard, ids=EXAMPLE_ID, groups=_GROUPS if spec.needs_groups else None)
        epochs = _Epochs(split.train, settings.batch_size, seed, watch, on_step)
        if watch:
            guard.add_observer(epochs.tap)
        optimizer = blueprint.optimizer(len(epochs.batches))
        # An average of the weights stands in for the choice of an epoch.
        chooses_epoch = settings.epochs > 1 and len(split.validation) > 0 and not optimizer.use_ema
        model.compile(
            optimizer,
            keras.losses.BinaryCrossentropy(from_logits=True),
            metrics=[keras.metrics.BinaryCrossentropy("log_loss", from_logits=True)]
            if chooses_epoch
            else None,
            jit_compile=False,  # The attacks read each step on the host.
        )
        model.optimizer.build(model.trainable_variables)  # A step that makes variables is traced again.
        best = keras.callbacks.EarlyStopping(
            "val_private_loss" if guard.has_proof else "val_log_loss",  # A proof lets no true label choose.
            mode="min",
            patience=settings.epochs,
            restore_best_weights=True,
        )
        validation = _in_parts(split.validation, _PREDICTED_ROWS)
        model.fit(
            _data_set(lambda: list(epochs.batches), batch),
            epochs=settings.epochs,
            validation_data=_data_set(lambda: validation, batch) if chooses_epoch else None,
            callbacks=[epochs, best] if chooses_epoch else [epochs],
            shuffle=False,
            verbose=0,
        )
        statement = model.privacy_statement(positive_rate=split.positive_rate)

    scores = {
        name: Scores(logits(model, blueprint, rows), split.labels[rows])
        for name, rows in (("validation", split.validation), ("test", split.test))
    }
    shareable_auc = None
    if guard.shareable_head is not None:
        shareable_auc = auc(logits(model.shareable(), blueprint, split.test), split.labels[split.test])
    epoch = best.best_epoch + 1 if chooses_epoch else settings.epochs
    return Trained(model, statement, Utility.of(spec, scores, epoch, shareable_auc), scores)


def logits(model: keras.Model, blueprint: Blueprint, rows: np.ndarray) -> np.ndarray:
    """Runs eagerly, since a few large batches take less time than a trace."""
    parts = [np.empty(0)]
    for part in _in_parts(rows, _PREDICTED_ROWS):
        features = {name: tf.constant(array) for name, array in blueprint.features(part).items()}
        given = features if isinstance(model, SplitModel) else [features[x.name] for x in model.inputs]
        parts.append(np.ravel(tf.cast(tf.nest.flatten(model(given, training=False))[0], tf.float64)))
    return np.concatenate(parts)


def _in_parts(rows: np.ndarray, size: int) -> list[np.ndarray]:
    return [rows[part * size : (part + 1) * size] for part in range(math.ceil(len(rows) / size))]


def _data_set(
    parts: Callable[[], list[np.ndarray]], batch: Callable[[np.ndarray], _Batch]
) -> tf.data.Dataset:
    """Each pass asks `parts` for the row numbers of its batches."""

    def spec(array: np.ndarray) -> tf.TensorSpec:
        return tf.TensorSpec([None, *array.shape[1:]], tf.string if array.dtype == object else array.dtype)

    signature = tf.nest.map_structure(spec, batch(parts()[0]))
    batches = tf.data.Dataset.from_generator(lambda: map(batch, parts()), output_signature=signature)
    return batches.apply(tf.data.experimental.assert_cardinality(len(parts())))


class _Epochs(keras.callbacks.Callback):
    """Shuffles the rows for each epoch, and so can tell `watch` which rows each step's traffic is of."""

    def __init__(
        self, rows: np.ndarray, batch_size: int, seed: int, watch: Watch | None, on_step: Callable[[], None]
    ) -> None:
        super().__init__()
        # Batches of one size are traced once. That leaves out fewer rows than there are batches.
        count = math.ceil(len(rows) / batch_size)
        self.batches = rows[: len(rows) // count * count].reshape(count, -1)
        self._random, self._watch, self._on_step = np.random.default_rng([seed, 1]), watch, on_step
        self._latest = [
            tf.Variable(0.0, trainable=False, shape=tf.TensorShape(None)) for _ in Traffic._fields
        ]

    def tap(self, crossing: Crossing) -> None:
        """An observer of the guard, which keeps what crossed the cut in the latest step."""
        candidates = crossing.candidates() if crossing.candidates else []
        matrices = crossing.embeddings, crossing.clean, crossing.sent, *candidates
        for variable, matrix in zip(self._latest, matrices, strict=False):
            variable.assign(tf.cast(matrix, tf.float32))

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self.batches = self._random.permutation(self.batches.ravel()).reshape(self.batches.shape)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if self._watch:
            matrices = (variable.numpy() for variable in self._latest)
            self._watch.observe(self.batches[batch], Traffic(*(each for each in matrices if each.ndim)))
        self._on_step()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self._watch:
            self._watch.end_epoch()
