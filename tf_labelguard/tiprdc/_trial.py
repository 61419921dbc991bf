"""Trains candidates, and judges them on other threads meanwhile. The result is the model card."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from tf_labelguard.attacks._auc import chance_deviation
from tf_labelguard.attacks._learners import quietly
from tf_labelguard.tabular import Table, split_rows
from tf_labelguard.tiprdc import _rival
from tf_labelguard.tiprdc._attackers import (
    Attack,
    Draw,
    attack,
    attack_from_new_rows,
    repeated,
    stronger,
    strongest,
)
from tf_labelguard.tiprdc._candidates import Candidate
from tf_labelguard.tiprdc._encodings import Encoding
from tf_labelguard.tiprdc._judge import has_collapsed, judge

_DEFAULT_LIMIT = 0.75
_FORMAT = 1
_RECORDS_OF_A_PERSON = 5
_LEAST_TASK_SHARE = 0.25  # Of the unprotected features' AUC above 0.5.
_SIGMAS = 4  # How far above chance a task must be for its loss to be told.
_MOST_THREADS = 4
Learn = Callable[[float, int, bool], Candidate]  # From lambda, a seed, and whether a sketch will do.
Figures = dict[str, Any]


@dataclass(frozen=True)
class Trial:
    """A shuffled sample of records, with the class numbers of each private attribute and of the task."""

    encoding: Encoding
    table: Table | None  # If the records are rows of one.
    private: Mapping[str, np.ndarray]
    task: np.ndarray
    seed: int
    say: Callable[[str], None]

    @functools.cached_property
    def _parts(self) -> list[np.ndarray]:
        return split_rows(np.arange(len(self.task)))

    def _rows(self, final: bool) -> tuple[np.ndarray, np.ndarray]:
        """The rows to learn from and the rows to score. Choices are made before the test rows are read."""
        train, validation, test = self._parts
        return (np.concatenate([validation, train]), test) if final else (train, validation)

    def run(
        self, learn: Learn, budgets: Sequence[float], max_leak: float | None
    ) -> tuple[Candidate, Figures]:
        """The chosen candidate and its result, whose "refused" says why it must not be published, if so."""
        threads = ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS))
        with quietly():
            try:
                return self._run(threads, learn, budgets, max_leak)
            finally:
                threads.shutdown(cancel_futures=True)

    def _run(
        self,
        threads: ThreadPoolExecutor,
        learn: Learn,
        budgets: Sequence[float],
        max_leak: float | None,
    ) -> tuple[Candidate, Figures]:
        raw = threads.submit(self._figures, _unchanged(self.encoding.unprotected), final=True)
        usual = min(budgets, key=lambda budget: abs(budget - self.encoding.training.budget))
        choosing, candidates, points = max_leak is not None and len(budgets) > 1, {}, {}
        for budget in budgets:
            self.say(f"Training with lambda {budget:g}" if len(budgets) > 1 else "Training")
            candidates[budget] = learn(budget, self.seed, not choosing and budget != usual)
            points[budget] = threads.submit(
                self._figures, candidates[budget].draw, final=False, patient=choosing
            )
        sweep = [{"budget": budget, **point.result()} for budget, point in points.items()]
        point = sweep[budgets.index(usual)] if max_leak is None else _least_within(sweep, max_leak)
        chosen, (_, validation, test) = candidates[point["budget"]], self._parts

        self.say("Judging the extractor")
        pending = [threads.submit(job, chosen.draw) for job in (self._attacks, self._attacks_from_new_rows)]
        task = threads.submit(self._task_auc, chosen.draw, final=True)
        rival = threads.submit(self._rival, point["attacker_auc"])
        other_version = learn(point["budget"], self.seed + 1, True)
        attacks = {name: stronger(*(each.result()[name] for each in pending)) for name in self.private}
        result = {
            "format": _FORMAT,
            "private": list(self.private),
            "budget": point["budget"],
            "max_leak": _DEFAULT_LIMIT if max_leak is None else max_leak,
            "backbone": self.encoding.backbone,
            "test_rows": len(test),
            "rows_not_trained_on": len(validation) + len(test),
            **_summary(attacks, task.result()),
            "raw": raw.result(),
            "sweep": sweep,
        }
        result["refused"] = self._refusal(chosen.draw, result)
        if not result["refused"]:
            self.say("Judging an edited record, a second version and several records")
            result["repeats"] = self._repeats(threads, attacks, chosen, other_version.draw)
        return chosen, {**result, "rival": rival.result()}

    def _refusal(self, draw: Draw, result: Figures) -> str | None:
        """Features that say nothing look perfectly private, so that is asked first."""
        _, test = self._rows(final=True)
        if has_collapsed(draw, test, self.seed):
            return "collapsed"
        rarest = max(np.unique(self.task[test], return_counts=True)[1].min(), 1)
        gain, kept = result["raw"]["task_auc"] - 0.5, result["task_auc"] - 0.5
        if gain > _SIGMAS * chance_deviation(rarest, len(test) - rarest) and kept < _LEAST_TASK_SHARE * gain:
            return "task"
        return "leak" if result["attacker_auc"] > result["max_leak"] else None

    def _attacks(
        self, draw: Draw, *, final: bool = True, network_only: bool = False, patient: bool = True
    ) -> dict[str, Attack]:
        rows = self._rows(final)
        return {
            name: attack(draw, u, *rows, seed=self.seed, network_only=network_only, patient=patient)
            for name, u in self.private.items()
        }

    def _attacks_from_new_rows(self, draw: Draw) -> dict[str, Attack]:
        _, validation, test = self._parts
        return {
            name: attack_from_new_rows(draw, u, validation, test, seed=self.seed)
            for name, u in self.private.items()
        }

    def _task_auc(self, draw: Draw, *, final: bool) -> float:
        """The task is learnt from one release of each row, as a receiver would have it."""
        (known, scored), rng = self._rows(final), np.random.default_rng(self.seed)
        scored = repeated(scored)
        aucs = judge(draw(known, rng), self.task[known], draw(scored, rng), self.task[scored], seed=self.seed)
        return max(aucs.values())

    def _figures(self, draw: Draw, *, final: bool, patient: bool = False) -> Figures:
        return _summary(self._attacks(draw, final=final, patient=patient), self._task_auc(draw, final=final))

    def _rival(self, leak: float) -> Figures | None:
        if self.table is None:
            return None
        names, private, rows = list(self.encoding.examples), list(self.private.values()), self._rows(False)
        order = _rival.least_telling_first(self.table, names, private, rows[0])
        kept = _rival.rival_columns(self.encoding, order, private, rows, leak, self.seed)
        figures = self._figures(_unchanged(_rival.features_of(self.encoding, kept)), final=True)
        return {"columns": kept, "left_out": order[len(kept) :][::-1], **figures}

    def _repeats(
        self,
        threads: ThreadPoolExecutor,
        single: Mapping[str, Attack],
        chosen: Candidate,
        other_version: Draw,
    ) -> Figures:
        """The slightest edit gives a record new noise, so edits are judged as further draws of one record."""
        draw, is_gaussian = chosen.draw, "noise" in chosen.settings  # Then the mean holds all that they tell.

        def edited(releases: int, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
            features = draw(np.repeat(rows, releases), rng).reshape(len(rows), releases, -1)
            return (
                np.asarray(features.mean(1))
                if is_gaussian
                else np.hstack([features.mean(1), features.std(1)])
            )

        draws: dict[str, Draw] = {
            "two_versions": lambda rows, rng: np.hstack([draw(rows, rng), other_version(rows, rng)]),
            "several_records": functools.partial(edited, _RECORDS_OF_A_PERSON),
            "edited_record": functools.partial(edited, 2),
        }
        pending: dict[str, Future[dict[str, Attack]]] = {
            name: threads.submit(self._attacks, each, network_only=True) for name, each in draws.items()
        }
        # A receiver of several releases may also ignore all but one.
        readings = {
            name: [each.best() for each in (*single.values(), *found.result().values())]
            for name, found in pending.items()
        }
        readings["several_records"] += [
            each.on_several(_RECORDS_OF_A_PERSON, self.seed) for each in single.values()
        ]
        repeats: Figures = {name: strongest(*each).to_dict() for name, each in readings.items()}
        repeats["several_records"]["records"] = _RECORDS_OF_A_PERSON
        return repeats


def _unchanged(features: np.ndarray) -> Draw:
    return lambda rows, _: features[rows]


def _summary(attacks: Mapping[str, Attack], task_auc: float) -> Figures:
    return {
        **strongest(*(each.best() for each in attacks.values())).to_dict(),
        "task_auc": task_auc,
        "attackers": {name: each.aucs() for name, each in attacks.items()},
    }


def _least_within(sweep: list[Figures], max_leak: float) -> Figures:
    """The least lambda within the limit, or else the one that leaks least. The task has no say."""
    within = (point for point in sweep if point["attacker_auc"] <= max_leak)
    return next(within, min(sweep, key=lambda point: point["attacker_auc"]))
