"""The property audit on a table: the reference model, under each guard and behind an extractor."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_labelguard import tiprdc
from tf_labelguard.audits._finding import aucs
from tf_labelguard.audits._property import audit_embedding_rows, audit_property, halves
from tf_labelguard.audits._result import Audit
from tf_labelguard.evaluate._dataset import Dataset, Task, prepare
from tf_labelguard.evaluate._guard_specs import GuardSpec, parse_guard
from tf_labelguard.evaluate._model import build_guard
from tf_labelguard.evaluate._results import auc
from tf_labelguard.layers import LabelDP
from tf_labelguard.parties import ActiveParty, PassiveParty
from tf_labelguard.reference import Recipe, Side, build_head, build_partner, head_features
from tf_labelguard.serving.internal import TableInputs
from tf_labelguard.tabular import Encoder, Features, raw_columns

_STEPS, _STEP_ROWS, _EXTRACTOR_STEPS = 200, 256, 1500
_TASK_SHARE = 0.7  # The paper's alpha, in the active attack.
_RECIPE = Recipe(wide_shrinkage=0, deep_shrinkage=0)  # A penalty would move every embedding row.


class _Split:
    """A trained split model. Observing it changes no weight."""

    def __init__(self, data: Dataset, spec: GuardSpec, seed: int) -> None:
        keras.utils.set_random_seed(seed)
        self._data, self._seed, self._partner = data, seed, build_partner(data.partner, _RECIPE)
        head = build_head(data.own, _RECIPE)
        guard: Any = build_guard(spec, head, _RECIPE, seed=seed, ledger_ids=0)
        self._active = (
            ActiveParty(guard)
            if isinstance(guard, LabelDP)
            else ActiveParty(head, guard=guard, unguarded=True)
        )
        self._passive = PassiveParty(self._partner)

    def _exchange(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        inputs = self._data.inputs(rows)
        embedding, own = self._passive.embed(inputs[:2]), head_features(inputs[2:4])
        return embedding, self._active.train_step(
            embedding, self._data.labels[rows, None], features=own, ids=rows
        )

    def train(self, has_property: np.ndarray | None, known: np.ndarray) -> "_Split":
        """With `has_property`, the observer steers the embedding toward it, on the `known` rows."""
        rng = np.random.default_rng(self._seed)
        spy = ActiveParty(
            keras.Sequential([keras.Input([_RECIPE.width + 1]), keras.layers.Dense(1)]), unguarded=True
        )
        for _ in range(_STEPS):
            embedding, gradient = self._exchange(rows := rng.choice(self._data.train, _STEP_ROWS))
            if has_property is not None:
                mine, gradient = np.isin(rows, known), _TASK_SHARE * gradient
                gradient[mine] += (1 - _TASK_SHARE) * spy.train_step(
                    embedding[mine], has_property[rows[mine], None]
                )
            self._passive.apply(gradient)
        self._active.optimizer.learning_rate = 0.0
        return self

    def task_auc(self) -> float | None:
        inputs = self._data.inputs(rows := self._data.test[:20_000])
        own = head_features(inputs[2:4])
        logits = self._active.predict(self._passive.predict(inputs[:2]), features=own)
        return auc(logits[:, 0], self._data.labels[rows])

    def _updates(self, gradient: np.ndarray) -> list[np.ndarray]:
        return [np.asarray(tf.convert_to_tensor(part)) for part in self._passive._weight_gradients(gradient)]

    def observe(self, rows: np.ndarray) -> dict[str, Any]:
        embedding, gradient = self._exchange(rows)
        sizes = [np.linalg.norm(part, axis=1) for part in self._updates(gradient) if part.ndim == 2]
        return {"gradients": gradient, "embeddings": embedding, "weight updates": sizes}

    def table_gradient(self, rows: np.ndarray) -> np.ndarray:
        parts = zip(self._partner.trainable_variables, self._updates(self._exchange(rows)[1]), strict=True)
        return np.hstack([part for weight, part in parts if weight.name == "embeddings"])


def _behind_an_extractor(task: Task, data: Dataset, has_property: np.ndarray, seed: int) -> Dataset:
    keras.utils.set_random_seed(seed)
    everyone = np.arange(task.table.rows)
    encode = TableInputs(Encoder.fit(task.table, task.partner, data.train, most_levels=100), dense=True)

    def dense(rows: np.ndarray) -> np.ndarray:
        return np.asarray(
            encode({n: tf.constant(x) for n, x in raw_columns(task.table, task.partner, rows).items()})
        )

    x = dense(train := data.train[:50_000])
    model = tiprdc.TIPRDC(*tiprdc.for_tables(x.shape[1]), recipe=tiprdc.Recipe(decay_steps=_EXTRACTOR_STEPS))
    model.compile()
    batches = tf.data.Dataset.from_tensor_slices((x, has_property[train])).batch(512).cache().repeat()
    model.fit(batches, steps_per_epoch=_EXTRACTOR_STEPS, verbose=0, shuffle=False)
    parts = np.array_split(everyone, len(everyone) // 50_000 + 1)
    z = np.concatenate([model(dense(rows)) for rows in parts])  # Each row's noise is drawn once.
    return replace(data, partner=Side(Features(z, np.zeros((len(z), 0), np.int32)), 0, len(data.train)))


def audit_table(
    task: Task,
    has_property: np.ndarray,
    guards: Sequence[GuardSpec],
    *,
    batch_size: int,
    seed: int,
    on_progress: Callable[[str], None],
) -> Audit:
    """The headline is the passive attack under the first of `guards`."""
    known, data, none = (
        np.concatenate(halves(has_property, batch_size, seed)[0]),
        prepare(task, seed),
        parse_guard("none"),
    )
    effects, audits, rows = [], [], []
    settings = [(spec.text, spec) for spec in guards] + [("active attack", none), ("extractor", none)]
    for name, spec in settings:
        on_progress(f"Observing: {name}")
        own = _behind_an_extractor(task, data, has_property, seed) if name == "extractor" else data
        split = _Split(own, spec, seed).train(has_property if name == "active attack" else None, known)
        audits.append(audit_property(split.observe, has_property, batch_size=batch_size, seed=seed))
        effects.append({"setting": name, **aucs(audits[-1].attacks), "task AUC": split.task_auc()})
        if len(audits) == 1 and data.partner.features.ids.shape[1]:
            rows = audit_embedding_rows(split.table_gradient, data.partner.features.ids, seed=seed)
    tables = {
        "Single-batch AUC by setting": effects,
        **audits[0].tables,
        "Membership through embedding rows": rows,
        "The property": [{"correlation with the label": float(np.corrcoef(has_property, task.labels)[0, 1])}],
    }
    return replace(audits[0], tables=tables)
