"""What was measured of one guard: for one seed, and over all seeds."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import numpy as np
from scipy import special, stats

from tf_labelguard._base._errors import InputError
from tf_labelguard.attacks import FeatureLeak, Leak
from tf_labelguard.attacks._auc import auc
from tf_labelguard.attacks._catalogue import EMBEDDING_ATTACKS, INFORMED_ATTACKS
from tf_labelguard.guards import GuardSpec


@dataclass(frozen=True)
class Settings:
    """`attacked_rows` is how many rows of a run the expensive attacks see, unless labels are rare."""

    epochs: int
    batch_size: int
    seeds: tuple[int, ...]
    canary_share: float = 0.0
    max_leak: float | None = None
    attacked_rows: int = 75_000
    canary_boost: float = 1.0
    separate_canary_run: bool = False
    all_attacks: bool = True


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
        return cls(
            test_auc=test_auc,
            log_loss=float(np.mean(np.logaddexp(0, logits) - labels * logits)),
            calibration=float(special.expit(logits).mean() / labels.mean()),
            validation_auc=auc(*scores["validation"]),
            best_epoch=epoch,
            shareable_auc=shareable_auc,
        )


@dataclass(frozen=True)
class Trial:
    """One guard, one seed."""

    seed: int
    utility: Utility
    leaks: dict[str, Leak]
    canary_leaks: dict[str, Leak] = field(default_factory=dict)
    leak_by_epoch: list[dict[str, float]] = field(default_factory=list)
    canary_leaks_by_epoch: list[dict[str, Leak]] = field(default_factory=list)
    feature_leaks: dict[str, FeatureLeak] = field(default_factory=dict)
    own_features_cross: bool = False  # Whether they shape the gradient.
    privacy: dict[str, Any] | None = None
    scores: dict[str, Scores] = field(default_factory=dict, repr=False)  # For "validation" and "test".

    def document(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name not in ("scores", "privacy")}


class Figure(NamedTuple):
    mean: float
    margin: float | None  # Half of the 95% Student interval over seeds; None with one seed.

    @classmethod
    def of(cls, values: Iterable[float]) -> "Figure":
        sample = list(values)
        margin = float(stats.t.ppf(0.975, len(sample) - 1) * stats.sem(sample)) if len(sample) > 1 else None
        return cls(float(np.mean(sample)), margin)

    def text(self, form: str = ".3f") -> str:
        return f"{self.mean:{form}}" + ("" if self.margin is None else f" ± {self.margin:{form}}")


def counted_attacks(names: Iterable[str], *, canaries: bool, informed: bool = True) -> Iterator[str]:
    """On true labels, what the embedding predicts by itself is no leak of the guard's."""
    apart = (*(() if canaries else EMBEDDING_ATTACKS), *(() if informed else INFORMED_ATTACKS))
    return (name for name in names if name not in apart)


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
    def privacy(self) -> dict[str, Any] | None:
        """The guard's privacy statement: the weakest, if the seeds differ."""
        statements = [trial.privacy for trial in self.trials if trial.privacy is not None]
        return max(statements, key=lambda each: each["max_auc"], default=None)

    @property
    def proven_auc(self) -> float | None:
        """The AUC that no attack on labels can exceed, if the guard has a proof."""
        statement = self.privacy
        return float(statement["max_auc"]) if statement and self.spec.has_proof else None

    @property
    def own_features_cross(self) -> bool:
        return any(trial.own_features_cross for trial in self.trials)

    def leaks(self, *, canaries: bool = False, field: str = "auc") -> dict[str, Figure]:
        """Each attack's AUC, or another `field` of its `Leak`, on true labels or on canaries."""
        tables = [trial.canary_leaks if canaries else trial.leaks for trial in self.trials]
        names = dict.fromkeys(name for table in tables for name in table)
        return {n: Figure.of(getattr(table[n], field) for table in tables if n in table) for n in names}

    def worst(self, *, canaries: bool = False, informed: bool = True) -> tuple[str, Figure] | None:
        """The strongest attack; without `informed`, among those that do not know the head."""
        leaks = self.leaks(canaries=canaries)
        counted = counted_attacks(leaks, canaries=canaries, informed=informed)
        return max(((name, leaks[name]) for name in counted), key=lambda pair: pair[1].mean, default=None)

    def feature_leaks(self) -> dict[str, list[FeatureLeak]]:
        """Each probed feature of our own, with each seed's result."""
        return by_name(trial.feature_leaks for trial in self.trials)


def by_name(tables: Iterable[dict[str, Any]]) -> dict[str, list[Any]]:
    gathered: dict[str, list[Any]] = {}
    for table in tables:
        for name, value in table.items():
            gathered.setdefault(name, []).append(value)
    return gathered
