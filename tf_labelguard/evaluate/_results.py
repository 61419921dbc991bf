"""What was measured of one guard: for one seed, over all seeds, and as a bound on its leak."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np
from scipy import special, stats

from tf_labelguard._base._errors import InputError
from tf_labelguard.attacks import FeatureLeak, Leak
from tf_labelguard.attacks._auc import auc, auc_difference
from tf_labelguard.attacks._catalogue import EMBEDDING_ATTACKS
from tf_labelguard.guards import GuardSpec

_ONE_SIDED_95 = 1.645
_LEAST_IN_AN_EPOCH = 30  # Of each class. An attack that scored fewer counts only over the whole run.
_Value = TypeVar("_Value")


class Scores(NamedTuple):
    """A model's logits on held-out rows, kept so that two models can be compared row by row."""

    logits: np.ndarray
    labels: np.ndarray


@dataclass(frozen=True)
class Utility:
    """Test figures of the epoch that did best on the validation rows."""

    test_auc: float
    log_loss: float
    calibration: float  # The mean prediction over the true rate.
    validation_auc: float | None
    best_epoch: int
    shareable_auc: float | None = None  # Of the model that the partner may keep, if the guard has one.

    @classmethod
    def of(
        cls, guard: GuardSpec, scores: Mapping[str, Scores], epoch: int, shareable_auc: float | None
    ) -> "Utility":
        logits, labels = scores["test"]
        test_auc = auc(logits, labels) if all(np.isfinite(x.logits).all() for x in scores.values()) else None
        if test_auc is None:
            raise InputError(
                f"Training diverged under {guard.text}. Choose a milder strength, or scale the model's "
                "inputs. A float input is fed NaN for a missing value, which the model must replace."
            )
        log_loss = float(np.mean(np.logaddexp(0, logits) - labels * logits))
        calibration = float(special.expit(logits).mean() / labels.mean())
        return cls(test_auc, log_loss, calibration, auc(*scores["validation"]), epoch, shareable_auc)


@dataclass(frozen=True)
class Trial:
    """One guard, one seed."""

    seed: int
    utility: Utility
    leaks: dict[str, Leak] = field(default_factory=dict)
    canary_leaks: dict[str, Leak] = field(default_factory=dict)
    leak_by_epoch: list[dict[str, float]] = field(default_factory=list)
    canary_leaks_by_epoch: list[dict[str, Leak]] = field(default_factory=list)
    feature_leaks: dict[str, FeatureLeak] = field(default_factory=dict)
    own_features_cross: bool = False  # Whether they shape the gradient.
    privacy: dict[str, Any] | None = None
    scores: dict[str, Scores] = field(default_factory=dict, repr=False)  # For "validation" and "test".


class Figure(NamedTuple):
    mean: float
    margin: float | None  # Half of the 95% Student interval over seeds; None with one seed.

    @classmethod
    def of(cls, values: Iterable[float]) -> "Figure":
        sample = list(values)
        margin = float(stats.t.ppf(0.975, len(sample) - 1) * stats.sem(sample)) if len(sample) > 1 else None
        return cls(float(np.mean(sample)), margin)


class Advantage(NamedTuple):
    """By how much one guard's AUC is above another's on the same rows, and the 95% margin of that."""

    auc: float
    margin: float

    @property
    def is_clear(self) -> bool:
        return self.auc > self.margin


@dataclass(frozen=True)
class Run:
    """One guard, over all seeds."""

    spec: GuardSpec
    trials: list[Trial]

    def utility(self, name: str) -> Figure:
        """The mean over the seeds of "test_auc", "log_loss" or "calibration", with its margin."""
        return Figure.of(getattr(trial.utility, name) for trial in self.trials)

    def shareable_auc(self) -> Figure | None:
        return None if self.trials[0].utility.shareable_auc is None else self.utility("shareable_auc")

    @property
    def validation_auc(self) -> float:
        return sum(trial.utility.validation_auc or 0 for trial in self.trials) / len(self.trials)

    def advantage(self, other: "Run | None", rows: Literal["validation", "test"] = "test") -> Advantage:
        """Over another guard by DeLong's paired test, or with no `other` over chance."""
        found = []
        for seed, trial in enumerate(self.trials):
            logits, labels = trial.scores[rows]
            rival = other.trials[seed].scores[rows].logits if other else np.zeros_like(logits)
            has_both_classes = min(np.sum(labels == 1), np.sum(labels == 0)) >= 2
            found.append(auc_difference(logits, rival, labels) if has_both_classes else (0.0, 0.5))
        differences, errors = np.transpose(found)
        return Advantage(float(differences.mean()), _margin_of_mean(differences, 1.96 * errors, 1.96))

    @property
    def privacy(self) -> dict[str, Any] | None:
        """The guard's privacy statement: the weakest, if the seeds differ."""
        statements = [trial.privacy for trial in self.trials if trial.privacy is not None]
        return max(statements, key=lambda each: each["max_auc"], default=None)

    @property
    def own_features_cross(self) -> bool:
        return any(trial.own_features_cross for trial in self.trials)

    def leaks(self, *, canaries: bool = False, field: str = "auc") -> dict[str, Figure]:
        """Each attack's AUC, or another `field` of its `Leak`, on true labels or on canaries."""
        found = by_name(trial.canary_leaks if canaries else trial.leaks for trial in self.trials)
        return {name: Figure.of(getattr(leak, field) for leak in leaks) for name, leaks in found.items()}

    def worst(self, *, canaries: bool = False) -> Figure | None:
        """The strongest attack's AUC. On true labels, what the embedding predicts does not count."""
        apart = () if canaries else EMBEDDING_ATTACKS
        counted = [figure for name, figure in self.leaks(canaries=canaries).items() if name not in apart]
        return max(counted, key=lambda figure: figure.mean, default=None)

    def feature_leaks(self) -> dict[str, list[FeatureLeak]]:
        """Each probed feature of our own, with each seed's result."""
        return by_name(trial.feature_leaks for trial in self.trials)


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
        return cls(attack, float(aucs.mean()), _margin_of_mean(aucs, uppers - aucs, _ONE_SIDED_95))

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


def _margin_of_mean(values: np.ndarray, margins: np.ndarray, deviations: float) -> float:
    """Over the seeds: what their own margins imply, or so many standard errors of their spread if more."""
    implied = margins.mean() / math.sqrt(len(values))
    return float(max(implied, deviations * stats.sem(values)) if len(values) > 1 else implied)


def by_name(tables: Iterable[Mapping[str, _Value]]) -> dict[str, list[_Value]]:
    gathered: dict[str, list[_Value]] = {}
    for table in tables:
        for name, value in table.items():
            gathered.setdefault(name, []).append(value)
    return gathered
