"""From attacks' scores to their figures, and the result that the inference audits share."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
from scipy import stats
from sklearn.metrics import roc_curve

from tf_labelguard._base._errors import InputError
from tf_labelguard.attacks._auc import auc_with_error, true_positive_rate
from tf_labelguard.attacks._learners import fit_blend

_FORMAT = 1
_ROC_POINTS = 200
LEAST_SCORED = 20  # Of each kind.
Rows = list[dict[str, Any]]


def attack_model(features: np.ndarray, truth: np.ndarray, seed: int) -> Callable[[np.ndarray], np.ndarray]:
    """Learns `truth`, and scores further cases above 0 for a guess of True."""
    model = fit_blend(features, truth, seed=seed)
    return lambda cases: model.predict_proba(cases)[:, 1] - 0.5


@dataclass(frozen=True)
class Finding:
    """One attack, on cases that its model never saw.

    Attributes:
        auc: Not folded: each attack settles its direction before it is scored.
        interval: DeLong's, widened so that all of an audit's intervals hold together 95% of the time.
        advantage: The true-positive rate less the false-positive rate, at the attack's own threshold.
        accuracy, precision, recall: The papers' metrics, at that threshold, with both kinds equally likely.
        roc: Pairs of false- and true-positive rates.
    """

    auc: float
    interval: tuple[float, float]
    advantage: float
    tpr_at_1pct_fpr: float
    accuracy: float
    precision: float | None
    recall: float
    positives: int
    negatives: int
    roc: list[list[float]] = field(repr=False)


def _finding(scores: np.ndarray, truth: np.ndarray, attacks: int) -> Finding:
    inside, outside = scores[truth], scores[~truth]
    m, n = len(inside), len(outside)
    if min(m, n) < LEAST_SCORED:
        raise InputError(
            f"Only {m} and {n} cases can be scored, and each kind needs {LEAST_SCORED}. Give more."
        )
    auc, error = auc_with_error(scores, truth)
    margin = float(stats.norm.isf(0.025 / attacks) * error)
    if auc in (0, 1):  # A perfect sample has no spread, yet it is a sample.
        margin = float(1 - (0.025 / attacks) ** (1 / min(m, n)))
    false, true, _ = roc_curve(truth, scores)
    recall, accused = float(np.mean(inside > 0)), float(np.mean(outside > 0))
    shown = np.unique(np.linspace(0, len(false) - 1, _ROC_POINTS).astype(int))
    return Finding(
        auc=auc,
        interval=(max(auc - margin, 0.0), min(auc + margin, 1.0)),
        advantage=recall - accused,
        tpr_at_1pct_fpr=true_positive_rate(scores, truth, 0.01),
        accuracy=(recall + 1 - accused) / 2,
        precision=recall / (recall + accused) if recall + accused else None,
        recall=recall,
        positives=m,
        negatives=n,
        roc=np.stack([false, true], 1)[shown].round(4).tolist(),
    )


def findings(scores: Mapping[str, np.ndarray], truth: np.ndarray) -> dict[str, Finding]:
    """A score above 0 is the attack's guess that the case is a member, or has the property."""
    return {name: _finding(np.asarray(each, float), truth, len(scores)) for name, each in scores.items()}


def aucs(found: Mapping[str, Finding]) -> dict[str, float]:
    return {name: finding.auc for name, finding in found.items()}


@dataclass(frozen=True)
class Audit:
    """The result of an audit. Its headline figures are those of the strongest attack.

    Attributes:
        kind: "property", "membership" or "recommender".
        attacks: Each attack's `Finding`.
        remedy: What to do if there is a leak.
        tables: Further measurements by title, such as the effect of each defence.
    """

    kind: str
    attacks: dict[str, Finding]
    remedy: str
    tables: dict[str, Rows] = field(default_factory=dict)

    @property
    def strongest(self) -> str:
        """The name of the attack with the highest AUC."""
        return max(self.attacks, key=lambda name: self.attacks[name].auc)

    @property
    def auc(self) -> float:
        """The strongest attack's AUC."""
        return self.attacks[self.strongest].auc

    @property
    def interval(self) -> tuple[float, float]:
        """The confidence interval of that AUC."""
        return self.attacks[self.strongest].interval

    @property
    def advice(self) -> str:
        """One sentence on what was found, and what to do."""
        low, high = self.interval
        found = f"The strongest attack, {self.strongest}, reads AUC {self.auc:.3f} ({low:.3f} to {high:.3f})"
        if all(finding.interval[0] <= 0.5 for finding in self.attacks.values()):
            return f"{found}, which is within chance: audit again when the model or its data change."
        return f"{found}: {self.remedy}"

    def document(self) -> dict[str, Any]:
        """The JSON form."""
        attacks = {name: asdict(finding) for name, finding in self.attacks.items()}
        headline = {name: value for name, value in attacks[self.strongest].items() if name != "roc"}
        about = {"format": _FORMAT, "audit": self.kind, "attack": self.strongest, "advice": self.advice}
        return {**about, **headline, "attacks": attacks, "tables": self.tables}

    def html(self) -> str:
        """One page that needs no other file."""
        from tf_labelguard.audits._report import render

        return render(self, self.attacks, self.tables)
