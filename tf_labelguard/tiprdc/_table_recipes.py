"""How each of the command's recipes turns a table's rows into a release."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Protocol

import keras
import numpy as np
import tensorflow as tf

from tf_labelguard.serving._table_inputs import TableInputs
from tf_labelguard.tabular import Encoder, Table, raw_columns
from tf_labelguard.tiprdc._architectures import for_tables
from tf_labelguard.tiprdc._model import TIPRDC
from tf_labelguard.tiprdc._recipe import Recipe
from tf_labelguard.tiprdc._transport import Transport

_MOST_LEVELS = 100  # Of one categorical column; rarer values count as unseen.
_BATCH_SIZE = 512


@dataclass(frozen=True)
class Plan:
    recipe: str
    budgets: Sequence[float]
    budget: float  # Exported unless there is a limit.
    max_leak: float | None
    features: int
    steps: int
    seed: int


class TableSample:
    """Some rows of a table, raw and as one dense matrix. Row numbers count within the sample."""

    def __init__(
        self,
        table: Table,
        inputs: Sequence[str],
        private: Mapping[str, np.ndarray],
        rows: np.ndarray,
        train: np.ndarray,
    ) -> None:
        self.inputs, self.train = list(inputs), train
        self.private = {name: classes[rows] for name, classes in private.items()}
        self.raw = raw_columns(table, [*inputs, *private], rows)
        encoder = Encoder.fit(table, inputs, rows[train], most_levels=_MOST_LEVELS)
        self.preprocessing = TableInputs(encoder, dense=True)
        self.dense = self.preprocessing({name: tf.constant(self.raw[name]) for name in inputs}).numpy()
        widths = {name: 1 + scaler.flags_missing for name, scaler in encoder.scalers.items()}
        widths |= {name: vocabulary.size for name, vocabulary in encoder.vocabularies.items()}
        self._dense_names = np.repeat(np.array(list(widths), object), list(widths.values()))

    def dense_columns(self, names: Sequence[str]) -> np.ndarray:
        return np.asarray(self.dense[:, [name in names for name in self._dense_names]])


class TableRecipe(Protocol):
    inputs: Mapping[str, np.ndarray]  # The raw columns that a release reads.
    takes_seeds: bool
    settings: dict[str, Any]  # For the result and the card.

    def release(self, budget: float, seed: int) -> keras.Model: ...


class _Adversarial:
    def __init__(self, sample: TableSample, plan: Plan) -> None:
        self._sample, self._plan = sample, plan
        paper = Recipe.paper(pretrain_steps=plan.steps // 10)
        self._recipe = paper if plan.recipe == "paper" else Recipe.for_tables(decay_steps=plan.steps)
        self.inputs: Mapping[str, np.ndarray] = {name: sample.raw[name] for name in sample.inputs}
        self.takes_seeds = bool(self._recipe.noise)
        self.settings = {"name": plan.recipe, **asdict(self._recipe)}

    def release(self, budget: float, seed: int) -> keras.Model:
        keras.utils.set_random_seed(seed)
        sample, steps = self._sample, self._plan.steps
        attributes = np.stack(list(sample.private.values()), 1)
        classes = (attributes.max(0) + 1).tolist()
        networks = for_tables(
            sample.dense.shape[1], classes, recipe=self._recipe, features=self._plan.features
        )
        model = TIPRDC(*networks, classes=classes, budget=budget, recipe=self._recipe)
        model.compile(steps_per_execution=math.gcd(steps, 50))
        x, u = tf.constant(sample.dense), tf.constant(attributes)
        order = tf.data.Dataset.from_tensor_slices(sample.train).shuffle(len(sample.train)).repeat()
        batches = order.batch(_BATCH_SIZE).map(lambda rows: (tf.gather(x, rows), tf.gather(u, rows)))
        model.fit(batches, steps_per_epoch=steps, verbose=0, shuffle=False)
        return model.release(sample.preprocessing)


class _Transported:
    def __init__(self, sample: TableSample, plan: Plan) -> None:
        self._sample, self._steps = sample, plan.steps
        self.inputs: Mapping[str, np.ndarray] = sample.raw
        self.takes_seeds = True
        self.settings: dict[str, Any] = {"name": plan.recipe, "steps": plan.steps}

    def release(self, budget: float, seed: int) -> keras.Model:
        """Transport has no trade-off to set, so `budget` is not read."""
        train = self._sample.train
        columns = {name: values[train] for name, values in self.inputs.items()}
        private = {name: classes[train] for name, classes in self._sample.private.items()}
        return Transport.learn(columns, private, steps=self._steps, seed=seed)


def table_recipe(sample: TableSample, plan: Plan) -> TableRecipe:
    return _Transported(sample, plan) if plan.recipe == "transport" else _Adversarial(sample, plan)
