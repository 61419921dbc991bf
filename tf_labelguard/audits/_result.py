"""The result that the inference audits share: from attacks' scores to figures, tables and a page."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
from scipy import stats
from sklearn.metrics import roc_curve

from tf_labelguard._base._errors import InputError
from tf_labelguard.attacks._auc import Ranking
from tf_labelguard.attacks._learners import fit_blend
from tf_labelguard.evaluate._report import TextTable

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


def findings(scores: Mapping[str, np.ndarray], truth: np.ndarray) -> dict[str, Finding]:
    """Each attack's figures. A score above 0 is its guess that the case is a member, or has the property."""
    if (fewest := min(truth.sum(), (~truth).sum())) < LEAST_SCORED:
        raise InputError(
            f"Only {fewest} cases of one kind can be scored, and each needs {LEAST_SCORED}. Give more."
        )
    return {
        name: _finding(np.asarray(each, float), truth, 0.025 / len(scores)) for name, each in scores.items()
    }


def _finding(scores: np.ndarray, truth: np.ndarray, risk: float) -> Finding:
    inside, outside = scores[truth], scores[~truth]
    ranking = Ranking(inside, outside)
    margin = float(stats.norm.isf(risk) * ranking.standard_error())
    if ranking.auc in (0, 1):  # A perfect sample has no spread, yet it is a sample.
        margin = 1 - risk ** (1 / min(len(inside), len(outside)))
    curve = np.column_stack(roc_curve(truth, scores)[:2])
    recall, accused = float(np.mean(inside > 0)), float(np.mean(outside > 0))
    return Finding(
        auc=ranking.auc,
        interval=(max(ranking.auc - margin, 0.0), min(ranking.auc + margin, 1.0)),
        advantage=recall - accused,
        tpr_at_1pct_fpr=ranking.true_positive_rate(0.01),
        accuracy=(recall + 1 - accused) / 2,
        precision=recall / (recall + accused) if recall + accused else None,
        recall=recall,
        positives=len(inside),
        negatives=len(outside),
        roc=curve[np.unique(np.linspace(0, len(curve) - 1, _ROC_POINTS).astype(int))].round(4).tolist(),
    )


def aucs(found: Mapping[str, Finding]) -> dict[str, float]:
    return {name: finding.auc for name, finding in found.items()}


@dataclass(frozen=True)
class Audit:
    """The result of an audit, which prints as tables. Its headline figures are the strongest attack's.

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
        from matplotlib.figure import Figure

        from tf_labelguard._base._html import page, svg

        figure = Figure(figsize=(8.5, 4.2), layout="constrained")
        axes = figure.subplots()
        axes.plot([0, 1], [0, 1], ":", color="grey", label="chance")
        for (name, found), line in zip(self.attacks.items(), itertools.cycle(("-", "--", "-."))):
            axes.plot(*np.transpose(found.roc), line, label=f"{name.replace('$', '')} ({found.auc:.2f})")
        axes.set(xlabel="False-positive rate", ylabel="True-positive rate")
        figure.legend(loc="outside right center", frameon=False)
        return page("audits/report.html.j2", audit=self, tables=self._text_tables(), roc=svg(figure))

    def __str__(self) -> str:
        return "\n\n".join([*map(str, self._text_tables()), self.advice])

    def _text_tables(self) -> list[TextTable]:
        attacks = [
            {
                "attack": name,
                "AUC": found.auc,
                "interval": "{:.2f}-{:.2f}".format(*found.interval),
                "advantage": found.advantage,
                "TPR at 1%": found.tpr_at_1pct_fpr,
                **{metric: getattr(found, metric) for metric in ("accuracy", "precision", "recall")},
            }
            for name, found in self.attacks.items()
        ]
        return text_tables({"Attacks": attacks, **self.tables})


def text_tables(tables: Mapping[str, Rows]) -> list[TextTable]:
    """Those that have rows, for a terminal or a page."""

    def text(value: object) -> str:
        return "-" if value is None else f"{value:.3f}" if isinstance(value, float) else str(value)

    return [
        TextTable(title, [{heading: text(value) for heading, value in row.items()} for row in rows])
        for title, rows in tables.items()
        if rows
    ]
