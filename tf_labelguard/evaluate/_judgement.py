"""Whether one guard keeps within a leak limit, and whether one model is better than another."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from scipy import stats

from tf_labelguard.attacks import FeatureLeak, Leak
from tf_labelguard.attacks._auc import auc_difference
from tf_labelguard.evaluate._results import Run, Scores, by_name

_ONE_SIDED_95 = 1.645
_LEAST_IN_AN_EPOCH = 30  # Of each class. An attack that scored fewer counts only over the whole run.

Status = Literal["within", "over", "undecided"]


class AttackEstimate(NamedTuple):
    """One attack's AUC, averaged over the seeds, and the distance to its one-sided 95% bound."""

    attack: str
    auc: float
    margin: float

    @classmethod
    def of(cls, attack: str, aucs: Sequence[float], uppers: Sequence[float]) -> "AttackEstimate":
        margin = float(np.mean(np.subtract(uppers, aucs))) / math.sqrt(len(aucs))
        if len(aucs) > 1:
            margin = max(margin, _ONE_SIDED_95 * float(stats.sem(aucs)))
        return cls(attack, float(np.mean(aucs)), margin)

    @property
    def upper(self) -> float:
        return min(self.auc + self.margin, 1.0)


@dataclass(frozen=True)
class Judgement:
    """How much a guard leaks at most.

    Attributes:
        bound: The AUC that no attack exceeds: by proof, or else with 95% confidence for the attacks tried.
        basis: "proof", or the attack that sets the bound.
        status: Against the limit, if there is one.
        data_needed: If undecided, about how many times the rows or seeds would decide. None if the
            reading is so near the limit that no practical amount would.
        proof_broken: Whether an attack beat the guard's proof, which then does not count.
    """

    bound: float
    basis: str
    status: Status | None = None
    data_needed: int | None = None
    proof_broken: bool = False

    @property
    def proven(self) -> bool:
        return self.basis == "proof"


def judge(run: Run, limit: float | None) -> Judgement | None:
    """None if the guard has no proof, and no attack was scored on canaries.

    A proof covers the labels only, so what our own features leak counts beside it.
    """
    proof = run.proven_auc
    proof_broken = proof is not None and _exceeded(run, proof)
    if proof is not None and not proof_broken:
        readings = [
            AttackEstimate("proof", proof, 0.0),
            *(_feature_readings(run) if run.own_features_cross else ()),
        ]
        return _against(limit, readings, [], proof_broken)
    whole_run = list(_readings([trial.canary_leaks for trial in run.trials]))
    if not whole_run:
        return None
    return _against(limit, [*whole_run, *_feature_readings(run)], list(_epoch_readings(run)), proof_broken)


def _exceeded(run: Run, bound: float) -> bool:
    return any(leak.exceeds(bound) for trial in run.trials for leak in trial.canary_leaks.values())


def _against(
    limit: float | None, whole_run: list[AttackEstimate], epochs: list[AttackEstimate], broken: bool
) -> Judgement:
    """The largest of the upper bounds is a bound on the strongest attack, with no correction for many."""
    readings = [*whole_run, *epochs]
    highest = max(readings, key=lambda reading: reading.upper)
    status: Status | None = None
    data_needed = None
    if limit is not None and highest.upper <= limit:
        status = "within"
    elif limit is not None and any(reading.auc - reading.margin > limit for reading in whole_run):
        status = "over"
    elif limit is not None:
        status, data_needed = "undecided", _data_needed(limit, whole_run, readings)
    return Judgement(highest.upper, highest.attack, status, data_needed, broken)


def _data_needed(limit: float, whole_run: list[AttackEstimate], readings: list[AttackEstimate]) -> int | None:
    """Margins shrink with the square root of the data. One reading can reject, but all must pass."""

    def factor(reading: AttackEstimate) -> float:
        return (reading.margin / max(abs(limit - reading.auc), 1e-9)) ** 2

    above = [reading for reading in whole_run if reading.auc > limit]
    needed = min(map(factor, above)) if above else max(factor(r) for r in readings if r.upper > limit)
    return max(math.ceil(needed), 2) if needed <= 100 else None


def _readings(tables: list[dict[str, Leak]], suffix: str = "") -> Iterator[AttackEstimate]:
    for attack, leaks in by_name(tables).items():
        yield AttackEstimate.of(
            attack + suffix, [leak.auc for leak in leaks], [leak.auc_upper for leak in leaks]
        )


def _epoch_readings(run: Run) -> Iterator[AttackEstimate]:
    """A leak in one epoch is a leak, however well the other epochs dilute it."""
    for epoch, tables in enumerate(zip(*(t.canary_leaks_by_epoch for t in run.trials), strict=True), 1):
        large_enough = [
            {name: x for name, x in table.items() if min(x.positives, x.negatives) >= _LEAST_IN_AN_EPOCH}
            for table in tables
        ]
        yield from _readings(large_enough, f" in epoch {epoch}")


def _feature_readings(run: Run) -> Iterator[AttackEstimate]:
    for name, found in run.feature_leaks().items():
        if any(each.is_clear for each in found):
            aucs = [_beyond_baseline(each.leak.auc, each) for each in found]
            uppers = [_beyond_baseline(each.leak.auc_upper, each) for each in found]
            yield AttackEstimate.of(f"own feature {name}", aucs, uppers)


def _beyond_baseline(auc: float, found: FeatureLeak) -> float:
    """Rescales an AUC so that what the partner knew anyway reads 0.5, and certainty reads 1."""
    return 0.5 + 0.5 * max(auc - found.baseline.auc, 0) / max(1 - found.baseline.auc, 1e-9)


class Advantage(NamedTuple):
    """By how much one guard's AUC is above another's on the same rows, and the 95% margin of that."""

    auc: float
    margin: float

    @classmethod
    def of(cls, run: Run, other: Run | None, rows: Literal["validation", "test"]) -> "Advantage":
        """With no `other`, the advantage is over chance."""
        scores = [trial.scores[rows] for trial in run.trials]
        if other is None:
            rivals = [Scores(np.zeros_like(each.logits), each.labels) for each in scores]
        else:
            rivals = [trial.scores[rows] for trial in other.trials]
        found = [_paired_difference(one, two) for one, two in zip(scores, rivals, strict=True)]
        differences, errors = np.transpose(found)
        error = errors.mean() / math.sqrt(len(found))
        if len(found) > 1:
            error = max(error, stats.sem(differences))
        return cls(float(differences.mean()), 1.96 * float(error))

    @property
    def is_clear(self) -> bool:
        return self.auc > self.margin


def _paired_difference(one: Scores, other: Scores) -> tuple[float, float]:
    """The difference of two AUCs and its standard error. With a class nearly absent, nothing is known."""
    if min(np.sum(one.labels == 1), np.sum(one.labels == 0)) < 2:
        return 0.0, 0.5
    return auc_difference(one.logits, other.logits, one.labels)
