"""The property audit on a table: a split model under each guard, and behind an extractor."""

import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_labelguard import guards, tiprdc
from tf_labelguard.attacks._auc import auc
from tf_labelguard.audits._property import audit_embedding_rows, audit_property, halves
from tf_labelguard.audits._result import Audit, aucs
from tf_labelguard.evaluate import Split, TableModel, Task
from tf_labelguard.evaluate._blueprint import Blueprint, table_blueprint
from tf_labelguard.evaluate._training import EXAMPLE_ID, logits, trial_guard
from tf_labelguard.guards import GuardSpec
from tf_labelguard.guards._guard import Guard
from tf_labelguard.serving._table_inputs import TableInputs
from tf_labelguard.split import ActiveParty, PassiveParty, SplitModel
from tf_labelguard.tabular import Column, Encoder, Table, raw_columns

_STEPS, _STEP_ROWS, _EXTRACTOR_STEPS = 200, 256, 1500
_TASK_SHARE = 0.7  # The paper's alpha, in the active attack.


class _Steering(keras.layers.Layer):
    """Passes the embedding on, and adds the partner's own loss for the property. NaN marks an unknown row."""

    def call(self, embedding: tf.Tensor, logits: tf.Tensor, has_property: tf.Tensor) -> tf.Tensor:
        known = tf.math.is_finite(has_property)
        losses = tf.nn.sigmoid_cross_entropy_with_logits(tf.where(known, has_property, 0.0), logits[:, 0])
        weights = tf.cast(known, losses.dtype)
        mean = tf.math.divide_no_nan(tf.reduce_sum(losses * weights), tf.reduce_sum(weights))
        self.add_loss((1 - _TASK_SHARE) / _TASK_SHARE * mean)
        return tf.identity(embedding)


def _steered(blueprint: Blueprint, known_property: np.ndarray) -> Blueprint:
    """The same model, with a partner who steers its embedding toward the property."""

    def assemble(**options: Any) -> SplitModel:
        honest, has_property = blueprint.assemble(guard="none"), keras.Input([], name="has_property")
        embedding = honest.partner.outputs[0]
        cut = _Steering()(embedding, keras.layers.Dense(1)(embedding), has_property)
        return SplitModel(keras.Model([*honest.partner.inputs, has_property], cut), honest.head, **options)

    inputs = {**blueprint.inputs, "has_property": known_property}
    return replace(blueprint, assemble=assemble, inputs=inputs)


class ObservedModel:
    """A trained split model. Observing it changes no weight."""

    def __init__(self, blueprint: Blueprint, split: Split, guard: Guard, seed: int) -> None:
        self._blueprint, self._split = blueprint, split
        keras.utils.set_random_seed(seed)
        self._model = blueprint.assemble(guard=guard, ids=EXAMPLE_ID)
        # The schedule is copied with the optimizer, so it stops the shadow as well.
        rate = float(blueprint.optimizer().learning_rate)
        stopping = keras.optimizers.schedules.PiecewiseConstantDecay([_STEPS - 1], [rate, 0.0])
        self._active = ActiveParty(self._model, optimizer=keras.optimizers.Adam(stopping), unguarded=True)
        self._passive = PassiveParty(self._model, optimizer=blueprint.optimizer())
        self._updates = tf.function(self._weight_gradients, autograph=False, reduce_retracing=True)
        rng = np.random.default_rng(seed)
        for _ in range(_STEPS):
            self._passive.apply(self._exchange(rng.choice(split.train, _STEP_ROWS))[1])

    def _exchange(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The embedding that the partner sends for these rows, and the gradient that it gets."""
        features, labels = self._blueprint.features(rows), self._split.labels[rows, None]
        embedding, own = self._passive.embed(features), [features[name] for name in self._model.own_inputs]
        return embedding, self._active.train_step(embedding, labels, features=own, ids=rows)

    def _weight_gradients(self, features: dict[str, tf.Tensor], sent: tf.Tensor) -> list[tf.Tensor]:
        partner = self._model.partner
        with tf.GradientTape() as tape:
            cut = partner([features[each.name] for each in partner.inputs])
        weights = [weight.value for weight in partner.trainable_variables]
        return [*map(tf.convert_to_tensor, tape.gradient(cut, weights, sent, unconnected_gradients="zero"))]

    def task_auc(self) -> float | None:
        rows = self._split.test[:20_000]
        return auc(logits(self._model, self._blueprint, rows), self._split.labels[rows])

    def observe(self, rows: np.ndarray) -> dict[str, Any]:
        """The three views of a batch that `audit_property` attacks."""
        embedding, gradient = self._exchange(rows)
        updates = self._updates(self._blueprint.features(rows), gradient)
        sizes = [np.linalg.norm(update, axis=1) for update in updates if update.ndim == 2]
        return {"gradients": gradient, "embeddings": embedding, "weight updates": sizes}

    def table_gradient(self, rows: np.ndarray) -> np.ndarray:
        """The gradient of the partner's embedding tables, side by side."""
        updates = self._updates(self._blueprint.features(rows), self._exchange(rows)[1])
        pairs = zip(self._model.partner.trainable_variables, updates, strict=True)
        return np.hstack([update for weight, update in pairs if weight.name == "embeddings"])


def _behind_an_extractor(task: Task, split: Split, has_property: np.ndarray, seed: int) -> Task:
    """The task with the partner's columns replaced by features that hide the property."""
    keras.utils.set_random_seed(seed)
    encode = TableInputs(Encoder.fit(task.table, task.partner, split.train, most_levels=100), dense=True)

    def dense(rows: np.ndarray) -> np.ndarray:
        columns = raw_columns(task.table, task.partner, rows)
        return np.asarray(encode({name: tf.constant(values) for name, values in columns.items()}))

    train = split.train[:50_000]
    inputs = dense(train)
    recipe = tiprdc.Recipe(decay_steps=_EXTRACTOR_STEPS)
    model = tiprdc.TIPRDC(*tiprdc.for_tables(inputs.shape[1]), recipe=recipe)
    model.compile()
    batches = tf.data.Dataset.from_tensor_slices((inputs, has_property[train])).batch(512).cache().repeat()
    model.fit(batches, steps_per_epoch=_EXTRACTOR_STEPS, verbose=0, shuffle=False)
    parts = np.array_split(np.arange(task.table.rows), task.table.rows // 50_000 + 1)
    features = np.concatenate([model(dense(rows)) for rows in parts])  # Each row's noise is drawn once.
    extracted = {f"extracted[{k}]": Column.from_numbers(values) for k, values in enumerate(features.T)}
    own = {name: task.table.columns[name] for name in task.own}
    return replace(task, table=Table(task.table.rows, {**own, **extracted}), partner=list(extracted))


def audit_table(
    model: TableModel,
    task: Task,
    has_property: np.ndarray,
    specs: list[GuardSpec],
    batch_size: int,
    seed: int,
) -> Audit:
    """Attacks the model in each setting, and says on stderr which one it has reached.

    The headline is the passive attack under the first of `specs`. The model's cut is one tensor, and its
    first input holds the rows of the partner's embedding table.
    """
    split, none = task.split(seed), guards.parse("none")
    honest = table_blueprint(model, task, split)

    def settings() -> Iterator[tuple[str, GuardSpec, Blueprint]]:
        yield from ((spec.text, spec, honest) for spec in specs)
        known_property = has_property.astype(np.float32)
        known_property[np.concatenate(halves(has_property, batch_size, seed)[1])] = np.nan
        yield "active attack", none, _steered(honest, known_property)
        hidden = _behind_an_extractor(task, split, has_property, seed)
        yield "extractor", none, table_blueprint(model, hidden, split)

    effects, audits, rows = [], [], []
    for name, spec, blueprint in settings():
        print(f"Observing: {name}", file=sys.stderr)
        with trial_guard(spec, seed) as guard:
            observed = ObservedModel(blueprint, split, guard, seed)
            audits.append(audit_property(observed.observe, has_property, batch_size=batch_size, seed=seed))
            effects.append({"setting": name, **aucs(audits[-1].attacks), "task AUC": observed.task_auc()})
            if len(audits) == 1 and honest.inputs["partner_ids"].shape[1]:
                rows = audit_embedding_rows(observed.table_gradient, honest.inputs["partner_ids"], seed=seed)
    tables = {
        "Single-batch AUC by setting": effects,
        **audits[0].tables,
        "Membership through embedding rows": rows,
        "The property": [{"correlation with the label": float(np.corrcoef(has_property, task.labels)[0, 1])}],
    }
    return replace(audits[0], tables=tables)
