"""From a table to a judged and published extractor."""

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_labelguard import serving
from tf_labelguard._base._errors import InputError, LimitExceeded
from tf_labelguard.serving._seeds import SEED_INPUT
from tf_labelguard.tabular import Table, split_rows
from tf_labelguard.tiprdc._attackers import (
    Attack,
    AttackerFigures,
    Draw,
    attack,
    attack_from_new_rows,
    stronger,
    strongest,
)
from tf_labelguard.tiprdc._judge import judge
from tf_labelguard.tiprdc._receiver import Extractor, Receiver
from tf_labelguard.tiprdc._rival import least_telling_first, rival_columns
from tf_labelguard.tiprdc._table_recipes import Plan, TableSample, table_recipe

_FORMAT = 1
_MOST_ROWS = 200_000
_RECORDS_OF_A_PERSON = 5


def _traced(release: keras.Model) -> Extractor:
    function: Extractor = tf.function(release, autograph=False, reduce_retracing=True)
    return function


class Job:
    """`private` and `task` hold class numbers. `inputs` names the columns that the features are made of."""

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
        rows = np.random.default_rng(plan.seed).permutation(table.rows)[:_MOST_ROWS]
        self._train, self._validation, self._test = split_rows(np.arange(len(rows)))
        for labels in (*private.values(), task):
            trained_on = labels[rows[self._train]]
            if any(
                len(np.intersect1d(trained_on, labels[rows[part]])) < 2
                for part in (self._validation, self._test)
            ):
                raise InputError("The held-out rows lack a class of --private or --task. Use more rows.")
        self._plan, self._task = plan, task[rows]
        self._sample = TableSample(table, inputs, private, rows, self._train)
        self._recipe = table_recipe(self._sample, plan)
        # The final attackers also learn from rows that the extractor never trained on.
        self._public = np.concatenate([self._validation, self._train])

    def run(self, folder: Path, on_progress: Callable[[str], None]) -> dict[str, Any]:
        """The result. Its "export" is None if the leak was over the limit."""
        plan, releases, sweep = self._plan, {}, []
        for budget in sorted(plan.budgets):
            on_progress("Training" if plan.recipe == "transport" else f"Training with lambda {budget:g}")
            releases[budget] = self._recipe.release(budget, plan.seed)
            sweep.append(
                {
                    "budget": budget,
                    **self._figures(self._receiver(_traced(releases[budget])).once, final=False),
                }
            )
        chosen = self._choose(sweep)
        on_progress("Judging the raw columns")
        order = least_telling_first(self._sample)
        result: dict[str, Any] = {
            "format": _FORMAT,
            "private": list(self._sample.private),
            "budget": chosen["budget"],
            "recipe": self._recipe.settings,
            "max_leak": plan.max_leak,
            "test_rows": len(self._test),
            "rows_not_trained_on": len(self._validation) + len(self._test),
            "raw": self._figures(self._sample.dense.__getitem__, final=True),
            "rival": self._rival(order, chosen["attacker_auc"]),
            "sweep": sweep,
        }

        def card(predict: Extractor) -> dict[str, Any]:
            on_progress("Judging the export")
            receiver = self._receiver(predict)
            attacks = self._attacks_on_export(receiver.once)
            result.update(self._figures(receiver.once, final=True, attacks=attacks))
            if plan.max_leak is not None and result["attacker_auc"] > plan.max_leak:
                raise LimitExceeded
            on_progress("Judging an edited record, a second version and several records")
            other_version = _traced(self._recipe.release(chosen["budget"], plan.seed + 1))
            column = receiver.column_to_edit(order, self._validation)
            result["repeats"] = self._repeats(receiver, attacks, column, other_version)
            return result

        release = releases[chosen["budget"]]
        try:
            published = str(serving.export(release, folder, self._examples(release), card=card))
        except LimitExceeded:
            published = None
        return {**result, "export": published}

    def publish_one(self, folder: Path, *, judged: bool = True) -> dict[str, Any]:
        """The export's own figures, with no sweep, limit or comparison."""
        release, figures = self._recipe.release(self._plan.budget, self._plan.seed), {}

        def card(predict: Extractor) -> dict[str, Any]:
            draw = self._receiver(predict).once
            figures.update(self._figures(draw, final=True, attacks=self._attacks_on_export(draw)))
            return figures

        published = serving.export(release, folder, self._examples(release), card=card if judged else None)
        return {**figures, "export": str(published)}

    def _examples(self, release: keras.Model) -> dict[str, np.ndarray]:
        return self._receiver(release).records(self._train[:256])

    def _choose(self, sweep: list[dict[str, Any]]) -> dict[str, Any]:
        """The task has no say: with a limit, the least lambda within it."""
        if (limit := self._plan.max_leak) is None:
            return next(point for point in sweep if point["budget"] == self._plan.budget)
        within = (point for point in sweep if point["attacker_auc"] <= limit)
        return next(within, min(sweep, key=lambda point: point["attacker_auc"]))

    def _receiver(self, extractor: Extractor) -> Receiver:
        return Receiver(
            extractor, self._recipe.inputs, takes_seeds=self._recipe.takes_seeds, seed=self._plan.seed
        )

    def _rows(self, final: bool) -> tuple[np.ndarray, np.ndarray]:
        return (self._public, self._test) if final else (self._train, self._validation)

    def _attacks(self, draw: Draw, *, final: bool, network_only: bool = False) -> dict[str, Attack]:
        return {
            name: attack(draw, classes, *self._rows(final), seed=self._plan.seed, network_only=network_only)
            for name, classes in self._sample.private.items()
        }

    def _attacks_on_export(self, draw: Draw) -> dict[str, Attack]:
        attacks = self._attacks(draw, final=True)
        if self._plan.recipe == "transport":
            for name, classes in self._sample.private.items():
                other = attack_from_new_rows(
                    draw, classes, self._validation, self._test, seed=self._plan.seed
                )
                attacks[name] = stronger(attacks[name], other)
        return attacks

    def _figures(
        self, draw: Draw, *, final: bool, attacks: Mapping[str, Attack] | None = None
    ) -> dict[str, Any]:
        """The task is learnt from one release of each row, as a receiver would have it."""
        attacks, (known, scored) = attacks or self._attacks(draw, final=final), self._rows(final)
        task = judge(draw(known), self._task[known], draw(scored), self._task[scored], seed=self._plan.seed)
        return {
            **strongest(*(each.best() for each in attacks.values())).to_dict(),
            "task_auc": max(task.values()),
            "attackers": {name: each.aucs() for name, each in attacks.items()},
        }

    def _rival(self, order: list[str], leak: float) -> dict[str, Any]:
        kept = rival_columns(self._sample, order, self._validation, leak, self._plan.seed)
        figures = self._figures(self._sample.dense_columns(kept).__getitem__, final=True)
        return {"columns": kept, "left_out": order[len(kept) :][::-1], **figures}

    def _repeats(
        self, receiver: Receiver, single: Mapping[str, Attack], column: str, other_version: Extractor
    ) -> dict[str, Any]:
        def reading(draw: Draw, *others: AttackerFigures) -> dict[str, float]:
            """A receiver of several releases may also ignore all but one."""
            attacks = (*single.values(), *self._attacks(draw, final=True, network_only=True).values())
            return strongest(*others, *(each.best() for each in attacks)).to_dict()

        edited = functools.partial(receiver.edited, column=column)
        unrelated = [each.on_several(_RECORDS_OF_A_PERSON, self._plan.seed) for each in single.values()]
        return {
            "edited_record": {"column": column, **reading(functools.partial(edited, releases=2))},
            "two_versions": reading(functools.partial(receiver.with_version, other=other_version)),
            "several_records": {
                "records": _RECORDS_OF_A_PERSON,
                **reading(functools.partial(edited, releases=_RECORDS_OF_A_PERSON), *unrelated),
            },
        }
