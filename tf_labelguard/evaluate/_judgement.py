"""How much one guard leaks at most, and whether that keeps within a limit."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from tf_labelguard.attacks import Leak
from tf_labelguard.evaluate._results import Run, by_name, margin_of_mean

_ONE_SIDED_95 = 1.645
_LEAST_IN_AN_EPOCH = 30  # Of each class. An attack that scored fewer counts only over the whole run.


class _Reading(NamedTuple):
    """One attack's AUC, averaged over the seeds, and the distance to its one-sided 95% bound."""

    attack: str
    auc: float
    margin: float

    @classmethod
    def of(cls, attack: str, leaks: Sequence[Leak], known: Sequence[float] | None = None) -> "_Reading":
        """`known` has the AUC that the partner reaches anyway under each seed, which then reads as 0.5."""
        found = np.transpose([(leak.auc, leak.auc_upper) for leak in leaks])
        if known is not None:
            found = 0.5 + 0.5 * np.maximum(found - known, 0) / np.maximum(np.subtract(1, known), 1e-9)
        aucs, uppers = found
        return cls(attack, float(aucs.mean()), margin_of_mean(aucs, uppers - aucs, _ONE_SIDED_95))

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
    status: Literal["within", "over", "undecided"] | None = None
    data_needed: int | None = None
    proof_broken: bool = False

    @property
    def proven(self) -> bool:
        return self.basis == "proof"


def judge(run: Run, limit: float | None) -> Judgement | None:
    """None if the guard has no proof, and no attack was scored on canaries."""
    proof = float(run.privacy["max_auc"]) if run.privacy and run.spec.has_proof else None
    attacks = by_name(trial.canary_leaks for trial in run.trials)
    is_broken = proof is not None and any(leak.exceeds(proof) for leaks in attacks.values() for leak in leaks)
    if proof is not None and not is_broken:  # It covers the labels only, so our own features count beside it.
        whole_run = [_Reading("proof", proof, 0.0), *(_of_features(run) if run.own_features_cross else ())]
        readings = whole_run
    elif attacks:
        whole_run = [*(_Reading.of(attack, leaks) for attack, leaks in attacks.items()), *_of_features(run)]
        readings = [*whole_run, *_of_epochs(run)]
    else:
        return None

    # The largest of the upper bounds is a bound on the strongest attack, with no correction for many.
    highest = max(readings, key=lambda reading: reading.upper)
    judgement = Judgement(highest.upper, highest.attack, proof_broken=is_broken)
    if limit is None:
        return judgement
    if highest.upper <= limit:
        return replace(judgement, status="within")
    if any(reading.auc - reading.margin > limit for reading in whole_run):
        return replace(judgement, status="over")
    return replace(judgement, status="undecided", data_needed=_data_needed(limit, whole_run, readings))


def _data_needed(limit: float, whole_run: list[_Reading], readings: list[_Reading]) -> int | None:
    """Margins shrink with the square root of the data. One reading can reject, but all must pass."""

    def factor(reading: _Reading) -> float:
        return (reading.margin / max(abs(limit - reading.auc), 1e-9)) ** 2

    above = [reading for reading in whole_run if reading.auc > limit]
    needed = min(map(factor, above)) if above else max(factor(r) for r in readings if r.upper > limit)
    return max(math.ceil(needed), 2) if needed <= 100 else None


def _of_epochs(run: Run) -> Iterator[_Reading]:
    """A leak in one epoch is a leak, however well the other epochs dilute it."""
    for epoch, tables in enumerate(zip(*(t.canary_leaks_by_epoch for t in run.trials), strict=True), 1):
        for attack, leaks in by_name(tables).items():
            if large := [leak for leak in leaks if min(leak.positives, leak.negatives) >= _LEAST_IN_AN_EPOCH]:
                yield _Reading.of(f"{attack} in epoch {epoch}", large)


def _of_features(run: Run) -> Iterator[_Reading]:
    for name, found in run.feature_leaks().items():
        if any(each.is_clear for each in found):
            known = [each.baseline.auc for each in found]
            yield _Reading.of(f"own feature {name}", [each.leak for each in found], known)
