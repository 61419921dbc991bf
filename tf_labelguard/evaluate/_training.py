"""Trains the reference model once, under one guard, with the partner attacking all the while."""

from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf
from scipy.special import expit

from tf_labelguard import _core
from tf_labelguard._errors import InputError
from tf_labelguard.attacks import Batch
from tf_labelguard.evaluate._dataset import Dataset
from tf_labelguard.evaluate._guard_specs import GuardSpec
from tf_labelguard.evaluate._model import Recipe, build_model
from tf_labelguard.evaluate._results import Utility
from tf_labelguard.evaluate._watch import Watch
from tf_labelguard.layers import with_labels
from tf_labelguard.layers._guard import Crossing, Guard

_PREDICT_ROWS = 16_384


def _auc(scores: np.ndarray, labels: np.ndarray) -> float | None:
    wins, pairs = _core.count_pairs(scores, labels)
    return wins / pairs if pairs else None


class _Trainer:
    def __init__(self, model: keras.Model, guard: Guard, recipe: Recipe) -> None:
        self._model, self._guard = model, guard
        self._optimizer = keras.optimizers.Adam(recipe.learning_rate)
        self._optimizer.build(model.trainable_variables)
        self._loss = with_labels(keras.losses.BinaryCrossentropy(from_logits=True))
        specs = [tf.TensorSpec(x.shape, x.dtype) for x in model.inputs]
        self.step = tf.function(self._step, [specs, tf.TensorSpec([None, 1])], autograph=False)
        self._predict = tf.function(lambda inputs: model(inputs)[:, 0], [specs], autograph=False)
        self._predict = self._predict.get_concrete_function()  # Spares a false warning about retracing.

    def _step(self, inputs: list[tf.Tensor], labels: tf.Tensor) -> list[tf.Tensor]:
        crossings: list[Crossing] = []
        self._guard._runtime.observers[:] = [crossings.append]
        with tf.GradientTape() as tape:
            logits = self._model(inputs, training=True)
            loss = self._loss(labels, logits)
        variables = self._model.trainable_variables
        self._optimizer.apply(tape.gradient(loss, variables), variables)
        self._guard._runtime.observers.clear()
        return [crossings[0].embeddings, crossings[0].clean, crossings[0].sent, logits]

    def logits(self, data: Dataset, rows: np.ndarray) -> np.ndarray:
        parts = np.array_split(rows, len(rows) // _PREDICT_ROWS + 1)
        return np.concatenate(
            [self._predict([*map(tf.constant, data.inputs(part))]) for part in parts]
        ).astype(np.float64)


def _as_batch(data: Dataset, rows: np.ndarray, outputs: list[tf.Tensor], sampled: bool) -> Batch:
    embeddings, clean, sent, logits = (np.asarray(tensor) for tensor in outputs)
    labels, canaries = data.labels[rows], data.canaries[rows]
    if not sampled:
        return Batch(sent, labels, ids=rows, canaries=canaries)
    # A row's gradient is (p - y) J, so the other label's is -(1 - p) / p times this one, or the inverse.
    positive = labels[:, None] == 1
    other = -clean * np.exp(np.clip(np.where(positive, logits, -logits), -15, 15))
    return Batch(
        sent,
        labels,
        clean=clean,
        embeddings=embeddings,
        ids=rows,
        canaries=canaries,
        if_negative=np.where(positive, other, clean),
        if_positive=np.where(positive, clean, other),
    )


def train(
    data: Dataset,
    spec: GuardSpec,
    *,
    epochs: int,
    batch_size: int,
    seed: int,
    recipe: Recipe,
    watch: Watch | None = None,
    on_step: Callable[[], None] = lambda: None,
) -> Utility:
    trainer = _Trainer(*build_model(data, spec, recipe, seed), recipe)
    rng = np.random.default_rng([seed, 1])
    best: tuple[float | None, int, np.ndarray] | None = None
    for epoch in range(1, epochs + 1):
        order = rng.permutation(data.train)
        batches = np.split(order, range(batch_size, len(order), batch_size))
        for step, rows in enumerate(batches):
            outputs = trainer.step(data.inputs(rows), data.labels[rows, None])
            if watch:
                sampled = watch.wants(step, len(batches), epochs, batch_size)
                watch.observe(_as_batch(data, rows, outputs, sampled), sampled=sampled)
            on_step()
        if watch:
            watch.end_epoch()
        score = _auc(trainer.logits(data, data.validation), data.labels[data.validation])
        if best is None or best[0] is None or (score or 0) > best[0]:
            best = score, epoch, trainer.logits(data, data.test)

    assert best is not None
    (score, epoch, logits), labels = best, data.labels[data.test]
    if (test_auc := _auc(logits, labels)) is None:
        raise InputError(f"Training diverged under {spec.text}. Choose a milder strength.")
    log_loss = float(np.mean(np.logaddexp(0, logits) - labels * logits))
    return Utility(test_auc, log_loss, float(expit(logits).mean() / labels.mean()), score, epoch)
