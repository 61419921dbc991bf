"""From a table to a judged and published extractor."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_labelguard import serving
from tf_labelguard._errors import InputError, LimitExceeded
from tf_labelguard.serving.internal import SEED_INPUT, TableInputs
from tf_labelguard.tabular import Encoder, Table, raw_columns, split_rows
from tf_labelguard.tiprdc._architectures import for_tables
from tf_labelguard.tiprdc._judge import judge
from tf_labelguard.tiprdc._model import TIPRDC
from tf_labelguard.tiprdc._recipe import Recipe

_FORMAT = 1
_MOST_LEVELS = 100  # Of one categorical column; rarer values count as unseen.
_MOST_ROWS = 200_000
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


class Job:
    """`private` and `task` hold class numbers. `inputs` names the columns that the extractor reads."""

    def __init__(
        self,
        table: Table,
        inputs: Sequence[str],
        private: Mapping[str, np.ndarray],
        task: np.ndarray,
        plan: Plan,
    ) -> None:
        if not inputs or SEED_INPUT in inputs:
            raise InputError(f"The extractor needs feature columns, and none may be named {SEED_INPUT}.")
        self._plan, rng = plan, np.random.default_rng(plan.seed)
        rows = rng.permutation(table.rows)[:_MOST_ROWS]
        self._train, self._validation, self._test = split_rows(np.arange(len(rows)))
        self._private, self._task = {name: u[rows] for name, u in private.items()}, task[rows]
        for labels in (*self._private.values(), self._task):
            if any(
                len(np.intersect1d(labels[self._train], labels[p])) < 2
                for p in (self._validation, self._test)
            ):
                raise InputError("The held-out rows lack a class of --private or --task. Use more rows.")
        encoder = Encoder.fit(table, inputs, rows[self._train], most_levels=_MOST_LEVELS)
        self._preprocessing = TableInputs(encoder, dense=True)
        self._raw = raw_columns(table, inputs, rows)
        self._x = self._preprocessing({name: tf.constant(x) for name, x in self._raw.items()}).numpy()
        # These seeds only serve the measurement, which should repeat.
        self._raw[SEED_INPUT] = rng.integers(-(2**63), 2**63, (len(rows), 2))

    def fit(self, budget: float, recipe: Recipe | None = None) -> TIPRDC:
        keras.utils.set_random_seed(self._plan.seed)
        steps, u = self._plan.steps, np.stack(list(self._private.values()), 1)
        if recipe is None:
            paper = self._plan.recipe == "paper"
            recipe = (
                Recipe.paper(pretrain_steps=steps // 10) if paper else replace(Recipe(), decay_steps=steps)
            )
        classes = (u.max(0) + 1).tolist()
        networks = for_tables(self._x.shape[1], classes, recipe=recipe, features=self._plan.features)
        model = TIPRDC(*networks, classes=classes, budget=budget, recipe=recipe)
        model.compile(steps_per_execution=math.gcd(steps, 50))
        x, u = tf.constant(self._x), tf.constant(u)
        order = tf.data.Dataset.from_tensor_slices(self._train).shuffle(len(self._train)).repeat()
        batches = order.batch(_BATCH_SIZE).map(lambda rows: (tf.gather(x, rows), tf.gather(u, rows)))
        model.fit(batches, steps_per_epoch=steps, verbose=0, shuffle=False)
        return model

    def figures(self, z: np.ndarray, *, final: bool) -> dict[str, Any]:
        """The final attackers also learn from rows that the extractor never trained on."""
        known = np.concatenate([self._validation, self._train]) if final else self._train
        scored = self._test if final else self._validation

        def fresh(labels: np.ndarray) -> dict[str, float]:
            return judge(z[known], labels[known], z[scored], labels[scored], seed=self._plan.seed)

        attackers = {name: fresh(u) for name, u in self._private.items()}
        best = max(auc for aucs in attackers.values() for auc in aucs.values())
        return {"attacker_auc": best, "task_auc": max(fresh(self._task).values()), "attackers": attackers}

    def validate(self, model: TIPRDC) -> dict[str, Any]:
        z = model.release()({"x": self._x, SEED_INPUT: self._raw[SEED_INPUT]})["features"].numpy()
        return {"budget": model.budget, **self.figures(z, final=False)}

    def run(self, folder: Path, on_progress: Callable[[str], None]) -> dict[str, Any]:
        """The result. Its "export" is None if the leak was over the limit."""
        plan, models, sweep = self._plan, {}, []
        for budget in sorted(plan.budgets):
            on_progress(f"Training with lambda {budget:g}")
            models[budget] = self.fit(budget)
            sweep.append(self.validate(models[budget]))
        budget = plan.budget
        if plan.max_leak is not None:  # The task has no say: the least lambda within the limit.
            within = (point for point in sweep if point["attacker_auc"] <= plan.max_leak)
            budget = next(within, min(sweep, key=lambda point: point["attacker_auc"]))["budget"]
        on_progress(f"Judging the raw features, and the export for lambda {budget:g}")
        model = models[budget]
        result: dict[str, Any] = {
            "format": _FORMAT,
            "private": list(self._private),
            "budget": budget,
            "recipe": asdict(model.recipe),
            "max_leak": plan.max_leak,
            "test_rows": len(self._test),
            "raw": self.figures(self._x, final=True),
            "sweep": sweep,
        }
        raw = {name: x for name, x in self._raw.items() if name != SEED_INPUT or model.recipe.noise}

        def card(predict: Any) -> dict[str, Any]:
            result.update(self.figures(predict(raw)["features"], final=True))
            if plan.max_leak is not None and result["attacker_auc"] > plan.max_leak:
                raise LimitExceeded
            return result

        try:
            published = str(serving.export(model.release(self._preprocessing), folder, raw, card=card))
        except LimitExceeded:
            published = None
        return {**result, "export": published}
