"""Trains candidates, and judges them on other threads meanwhile. The result is the model card."""

import bisect
import functools
import os
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.metrics import adjusted_mutual_info_score

from tf_labelguard.attacks._auc import chance_deviation
from tf_labelguard.attacks._learners import fit_trees, quietly
from tf_labelguard.tabular import Table, split_rows
from tf_labelguard.tiprdc import _attackers
from tf_labelguard.tiprdc._attackers import Attack, Draw, Effort, Reading, Rows, attack, stronger, strongest
from tf_labelguard.tiprdc._candidates import Candidate, Sample, learn
from tf_labelguard.tiprdc._codes import Coding
from tf_labelguard.tiprdc._encodings import Plan
from tf_labelguard.tiprdc._judge import has_collapsed, judge, real_edits

_DEFAULT_LIMIT = 0.75
_FORMAT = 1
_RECORDS_OF_A_PERSON = 5
_LEAST_TASK_SHARE = 0.25  # Of the unprotected features' AUC above 0.5.
_SIGMAS = 4  # How far above chance a task must be for its loss to be told.
_MOST_THREADS = 4
Figures = dict[str, Any]


class Trial:
    """One run of a plan on a sample. Every choice is made before the test rows are read."""

    def __init__(self, sample: Sample, plan: Plan, verbose: bool) -> None:
        self._sample, self._plan, self._seed, self._verbose = sample, plan, plan.seed, verbose
        train, validation, self._test = split_rows(np.arange(len(sample.task)))
        self._choosing: Rows = train, validation
        self._final: Rows = np.concatenate([validation, train]), self._test
        self._unseen: Rows = np.concatenate([validation, self._test]), self._test
        self._threads = ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS))

    @quietly()
    def run(self) -> tuple[Candidate, Figures, str]:
        """The chosen candidate, its result, and why it must not be published, if so."""
        try:
            return self._run()
        finally:
            self._threads.shutdown(cancel_futures=True)

    def _run(self) -> tuple[Candidate, Figures, str]:
        submit, sample, seed = self._threads.submit, self._sample, self._seed
        raw = submit(self._figures, _unchanged(sample.encoding.unprotected), self._final, "quick")
        chosen, point, sweep = self._choose()
        self._say("Judging the extractor")
        pending = [submit(self._attacks, chosen.draw, split, "full") for split in (self._final, self._unseen)]
        task = submit(self._task_auc, chosen.draw, self._final)
        rival = submit(self._rival, point["attacker_auc"])
        other_version = learn(sample, replace(self._plan, seed=seed + 1), point["budget"], sketch=True)
        attacks = {name: stronger(each.result()[name] for each in pending) for name in sample.private}
        result = {
            "format": _FORMAT,
            "private": list(attacks),
            "budget": point["budget"],
            "max_leak": self._plan.max_leak or _DEFAULT_LIMIT,
            "backbone": sample.encoding.backbone,
            "test_rows": len(self._test),
            "rows_not_trained_on": len(self._unseen[0]),
            **_summary(attacks, task.result()),
            "raw": raw.result(),
            "sweep": sweep,
        }
        result["refused"], refusal = self._refusal(chosen.draw, result)
        if not refusal:
            self._say("Judging an edited record, a second version and several records")
            result["repeats"] = self._repeats(attacks, chosen, other_version.draw)
        return chosen, {**result, "rival": rival.result()}, refusal

    def _say(self, step: str) -> None:
        if self._verbose:
            print(step, file=sys.stderr)

    def _choose(self) -> tuple[Candidate, Figures, list[Figures]]:
        """A candidate, its point on the trade-off, and all the points. The task has no say."""
        budgets, limit = sorted(set(self._plan.budgets)), self._plan.max_leak
        usual = min(budgets, key=lambda budget: abs(budget - self._plan.usual_budget))
        limit_chooses, candidates, points = limit is not None and len(budgets) > 1, {}, {}
        effort: Effort = "full" if limit_chooses else "quick"
        for budget in budgets:
            self._say(f"Training with lambda {budget:g}" if len(budgets) > 1 else "Training")
            sketch = budget != usual and not limit_chooses
            candidates[budget] = each = learn(self._sample, self._plan, budget, sketch=sketch)
            points[budget] = self._threads.submit(self._figures, each.draw, self._choosing, effort)
        sweep = [{"budget": budget, **point.result()} for budget, point in points.items()]
        point = sweep[budgets.index(usual)]
        if limit is not None:  # The least lambda within it, or else the one that leaks least.
            point = min(sweep, key=lambda point: max(point["attacker_auc"], limit))
        return candidates[point["budget"]], point, sweep

    def _refusal(self, draw: Draw, result: Figures) -> tuple[str | None, str]:
        """A word and a message. Features that say nothing look perfectly private, so that is asked first."""
        if has_collapsed(draw, self._test, self._seed):
            return "collapsed", (
                "The features have collapsed and say nothing of a record, so nothing was exported. Try a "
                "lower lambda or more `steps`."
            )
        rarest = max(np.unique(self._sample.task[self._test], return_counts=True)[1].min(), 1)
        by_chance = _SIGMAS * chance_deviation(rarest, len(self._test) - rarest)
        raw, kept = result["raw"]["task_auc"], result["task_auc"]
        if raw - 0.5 > by_chance and kept - 0.5 < _LEAST_TASK_SHARE * (raw - 0.5):
            return "task", (
                f"The features have lost the task, at AUC {kept:.3f} against {raw:.3f} with no extractor, so "
                "nothing was exported. Try a lower lambda, or more `features` or `steps`. A task that "
                "follows the private attribute cannot be kept."
            )
        if result["attacker_auc"] <= result["max_leak"]:
            return None, ""
        cures = ["a higher lambda", "fewer `features`"]
        if self._sample.table:
            cures = ["more rows"] if self._plan.recipe == "transport" else ["`recipe=transport`", *cures]
            cures.append("without the closest proxies")
        return "leak", (
            f"An attacker reads {result['attacker_auc']:.3f}, over the limit of {result['max_leak']:g}, so "
            f"nothing was exported. Try {', or '.join(cures)}. To accept that leak, raise `max_leak`."
        )

    def _attacks(self, draw: Draw, split: Rows, effort: Effort) -> dict[str, Attack]:
        return {name: attack(draw, u, split, self._seed, effort) for name, u in self._sample.private.items()}

    def _task_auc(self, draw: Draw, split: Rows) -> float:
        """The task is learnt from one release of each row, as a receiver would have it."""
        known, scored = split[0], _attackers.repeated(split[1])
        task, rng = self._sample.task, np.random.default_rng(self._seed)
        aucs = judge(draw(known, rng), task[known], draw(scored, rng), task[scored], seed=self._seed)
        return max(aucs.values())

    def _figures(self, draw: Draw, split: Rows, effort: Effort) -> Figures:
        return _summary(self._attacks(draw, split, effort), self._task_auc(draw, split))

    def _least_telling_first(self, table: Table) -> list[str]:
        """By what each column alone says of the private attributes. Columns that never vary come last."""
        train, _ = self._choosing

        def tells(name: str) -> float:
            column = table.columns[name].take(train)
            codes = Coding.of_feature(name, column).encode(column)
            if codes.min() == codes.max():
                return np.inf
            return max(adjusted_mutual_info_score(u[train], codes) for u in self._sample.private.values())

        return sorted(self._sample.encoding.records, key=tells)

    def _rival(self, leak: float) -> Figures | None:
        """A table's least telling raw columns: one, and more while trees read no more than `leak`."""
        if self._sample.table is None:
            return None
        order, encoding = self._least_telling_first(self._sample.table), self._sample.encoding
        known, scored = self._choosing

        def first_columns(count: int) -> np.ndarray:
            return encoding.x.compress([name in order[:count] for name in encoding.column_of_feature], 1)

        def read(x: np.ndarray, classes: np.ndarray) -> float:
            trees = fit_trees(x[known], classes[known], seed=self._seed, rounds=50)
            labels = _attackers.class_columns(classes[scored], trees.classes_)
            return _attackers.reading(trees.predict_proba(x[scored]), labels).attacker_auc

        def leaks_more(count: int) -> bool:
            return any(read(first_columns(count), u) > leak for u in self._sample.private.values())

        count = 1 + bisect.bisect_left(range(2, len(order) + 1), True, key=leaks_more)
        figures = self._figures(_unchanged(first_columns(count)), self._final, "quick")
        return {"columns": order[:count], "left_out": order[count:][::-1], **figures}

    def _repeats(self, single: Mapping[str, Attack], chosen: Candidate, other_version: Draw) -> Figures:
        """What several releases of one person tell.

        The slightest edit should give a record new noise, so edits are judged as further draws of one record.
        A real edit is sent too, which tells more if the noise can be subtracted.
        """
        draw, is_gaussian = chosen.draw, "noise" in chosen.settings  # Then the mean holds all that they tell.

        def drawn_again(releases: int, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
            features = draw(np.repeat(rows, releases), rng).reshape(len(rows), releases, -1)
            return features.mean(1) if is_gaussian else np.hstack([features.mean(1), features.std(1)])

        def start(each: Draw, split: Rows = self._final) -> Future[dict[str, Attack]]:
            return self._threads.submit(self._attacks, each, split, "network")

        def figures(*pending: Future[dict[str, Attack]], others: Sequence[Reading] = ()) -> Figures:
            """A receiver of several releases may also ignore all but one."""
            attacks = [*single.values(), *(each for found in pending for each in found.result().values())]
            return strongest([*(each.best() for each in attacks), *others])._asdict()

        versions = start(lambda rows, rng: np.hstack([draw(rows, rng), other_version(rows, rng)]))
        twice, often = (start(functools.partial(drawn_again, n)) for n in (2, _RECORDS_OF_A_PERSON))
        table = self._sample.table
        columns = self._least_telling_first(table) if table else ["x"]
        column, edits = real_edits(*chosen.editable, columns, self._seed)
        edited = start(edits), start(edits, self._unseen)
        unrelated = [each.on_several(_RECORDS_OF_A_PERSON, self._seed) for each in single.values()]
        return {
            "edited_record": {"column": column if table else None, **figures(twice, *edited)},
            "two_versions": figures(versions),
            "several_records": {"records": _RECORDS_OF_A_PERSON, **figures(often, *edited, others=unrelated)},
        }


def _unchanged(features: np.ndarray) -> Draw:
    return lambda rows, _: features[rows]


def _summary(attacks: Mapping[str, Attack], task_auc: float) -> Figures:
    return {
        **strongest([each.best() for each in attacks.values()])._asdict(),
        "task_auc": task_auc,
        "attackers": {name: each.aucs() for name, each in attacks.items()},
    }
