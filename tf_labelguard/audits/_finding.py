"""One inference attack's figures, from its scores."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy import stats
from sklearn.metrics import roc_curve

from tf_labelguard._base._errors import InputError

_ROC_POINTS = 200
LEAST_SCORED = 20  # Of each kind.
Rows = list[dict[str, Any]]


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
    m, n, ranks = len(inside), len(outside), stats.rankdata(scores)
    if min(m, n) < LEAST_SCORED:
        raise InputError(
            f"Only {m} and {n} cases can be scored, and each kind needs {LEAST_SCORED}. Give more."
        )
    wins, losses = (ranks[truth] - stats.rankdata(inside)) / n, (ranks[~truth] - stats.rankdata(outside)) / m
    auc, error = float(wins.mean()), np.sqrt(wins.var(ddof=1) / m + losses.var(ddof=1) / n)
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
        tpr_at_1pct_fpr=float(np.interp(0.01, false, true)),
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
