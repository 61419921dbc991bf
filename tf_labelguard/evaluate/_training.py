"""Trains the reference model once, under one guard, with the partner attacking all the while."""

import contextlib
import math
from collections.abc import Callable, Iterator

import keras
import numpy as np
import tensorflow as tf

from tf_labelguard.attacks import Batch
from tf_labelguard.evaluate._dataset import Dataset
from tf_labelguard.evaluate._guard_specs import GuardSpec
from tf_labelguard.evaluate._model import Recipe, build_model
from tf_labelguard.evaluate._results import Utility, auc
from tf_labelguard.evaluate._watch import Watch
from tf_labelguard.layers import with_labels
from tf_labelguard.layers.internal import Crossing, Guard

_PREDICT_ROWS = 16_384
_AVERAGED_EPOCHS, _MOST_AVERAGED_STEPS = 0.5, 50


class _Trainer:
    def __init__(self, model: keras.Model, guard: Guard, recipe: Recipe, steps: int, watched: bool) -> None:
        self.model, self._guard, self._watched = model, guard, watched
        self._optimizer = keras.optimizers.Adam(recipe.learning_rate)
        self._optimizer.build(model.trainable_variables)
        self._loss = with_labels(keras.losses.BinaryCrossentropy(from_logits=True))
        self._momentum = math.exp(-1 / min(_AVERAGED_EPOCHS * steps, _MOST_AVERAGED_STEPS))
        self._means = [tf.Variable(tf.zeros(v.shape)) for v in model.trainable_variables if recipe.averaging]
        specs = [tf.TensorSpec(x.shape, x.dtype) for x in model.inputs]
        self.step = tf.function(self._step, [specs, tf.TensorSpec([None, 1])], autograph=False)
        predict = tf.function(lambda inputs: model(inputs)[:, 0], [specs], autograph=False)
        self._predict = predict.get_concrete_function()  # Spares a false warning about retracing.

    def _step(self, inputs: list[tf.Tensor], labels: tf.Tensor) -> list[tf.Tensor]:
        seen: list[tf.Tensor] = []

        def observe(crossing: Crossing) -> None:
            seen.extend([crossing.embeddings, crossing.clean, crossing.sent])
            seen.extend(crossing.candidates() if crossing.candidates else _candidates(crossing, logits))

        self._guard._runtime.observers[:] = [observe] if self._watched else []
        with tf.GradientTape() as tape:
            logits = self.model(inputs, training=True)
            loss = sum(self.model.losses, self._loss(labels, logits))
        variables = self.model.trainable_variables
        self._optimizer.apply(tape.gradient(loss, variables), variables)
        self._guard._runtime.observers.clear()
        for mean, variable in zip(self._means, variables, strict=False):
            mean.assign_sub((1 - self._momentum) * (mean - variable))
        return seen

    @contextlib.contextmanager
    def averaged(self) -> Iterator[None]:
        pairs = list(zip(self._means, self.model.trainable_variables, strict=False))
        latest = [variable.numpy() for _, variable in pairs]
        for mean, variable in pairs:
            variable.assign(mean / (1 - self._momentum ** int(self._optimizer.iterations)))
        yield
        for value, (_, variable) in zip(latest, pairs, strict=True):
            variable.assign(value)

    def logits(self, data: Dataset, rows: np.ndarray) -> np.ndarray:
        parts = np.array_split(rows, len(rows) // _PREDICT_ROWS + 1)
        logits = [self._predict([*map(tf.constant, data.inputs(part))]) for part in parts]
        return np.concatenate(logits).astype(np.float64)


def _candidates(crossing: Crossing, logits: tf.Tensor) -> list[tf.Tensor]:
    """A row's gradient is (p - y) J, so the other label's is -(1 - p) / p times this one, or the inverse."""
    positive, clean = crossing.labels[:, None] == 1, crossing.clean
    other = -clean * tf.exp(tf.clip_by_value(tf.where(positive, logits, -logits), -15, 15))
    return [tf.where(positive, other, clean), tf.where(positive, clean, other)]


def _as_batch(data: Dataset, rows: np.ndarray, outputs: list[tf.Tensor], sampled: bool) -> Batch:
    embeddings, clean, sent, if_negative, if_positive = (np.asarray(tensor) for tensor in outputs)
    more = {"clean": clean, "embeddings": embeddings, "if_negative": if_negative, "if_positive": if_positive}
    return Batch(sent, data.labels[rows], ids=rows, canaries=data.canaries[rows], **(more if sampled else {}))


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
    steps = -(-len(data.train) // batch_size)
    trainer = _Trainer(*build_model(data, spec, recipe, seed), recipe, steps, watch is not None)
    rng = np.random.default_rng([seed, 1])
    best: tuple[float | None, int, np.ndarray] | None = None
    for epoch in range(1, epochs + 1):
        order = rng.permutation(data.train)
        batches = np.split(order, range(batch_size, len(order), batch_size))
        for step, rows in enumerate(batches):
            outputs = trainer.step(data.inputs(rows), data.labels[rows, None])
            if watch:
                sampled = watch.wants(step, steps, epochs, batch_size)
                watch.observe(_as_batch(data, rows, outputs, sampled), sampled=sampled)
            on_step()
        if watch:
            watch.end_epoch()
        with trainer.averaged():
            score = auc(trainer.logits(data, data.validation), data.labels[data.validation])
            if best is None or best[0] is None or (score or 0) > best[0]:
                best = score, epoch, trainer.logits(data, data.test)

    assert best is not None
    return Utility.of(spec, best[2], data.labels[data.test], *best[:2])
