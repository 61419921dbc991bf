"""From scores and labels to a leak figure and its sampling error."""

import math
from dataclasses import asdict, dataclass

import numpy as np
from scipy.special import rel_entr

from tf_labelguard._base import _checks
from tf_labelguard.attacks._auc import Ranking, by_class, chance_level, rate_bounds

FALSE_POSITIVE_RATES = {"tpr_at_1pct_fpr": 0.01, "tpr_at_0_1pct_fpr": 0.001}
FIGURES = ("auc", *FALSE_POSITIVE_RATES, "epsilon_lower")

_FALSE_ALARM = 1e-6
_EPSILON_RISK = 0.001
_WIDEST_LAW_WEIGHT = 2.0  # In misplaced rows.


@dataclass(frozen=True)
class Leak:
    """How well one attack ranks the labels. A figure that was not measured is NaN.

    Attributes:
        auc: `max(AUC, 1 - AUC)`, since a reversed ranking leaks as much.
        tpr_at_1pct_fpr: The share of positives found while 1% of negatives are accused.
        chance: Random scores stay under this AUC with probability 99.9% at these class counts.
        positives: The number of positive rows scored.
        negatives: The number of negative rows scored.
        tpr_at_0_1pct_fpr: The share of positives found while 0.1% of negatives are accused.
        standard_error: Of the AUC.
        epsilon_lower: With 99.9% confidence, no label DP guard with a smaller epsilon allows these scores.
            That needs canaries: on true labels it includes what features predict.
        sightings: How often one example was scored. Errors count examples, not rows.
        auc_upper: The attack's true AUC is below this, with 95% confidence. Derived if it is left out.
    """

    auc: float
    tpr_at_1pct_fpr: float
    chance: float
    positives: int
    negatives: int
    tpr_at_0_1pct_fpr: float = math.nan
    standard_error: float = math.nan
    epsilon_lower: float = math.nan
    sightings: float = 1.0
    auc_upper: float = math.nan

    def __post_init__(self) -> None:
        if math.isnan(self.auc_upper) and self._rarer_examples:
            object.__setattr__(self, "auc_upper", self.bounds()[1])

    def bounds(self, figure: str = "auc", confidence: float = 0.95) -> tuple[float, float]:
        """A lower and an upper bound on the AUC or a true-positive rate. Each holds with `confidence`."""
        _checks.choice("figure", figure, ("auc", *FALSE_POSITIVE_RATES))
        risk = 1 - _checks.number("confidence", confidence, below=1)
        return self._auc_bounds(risk) if figure == "auc" else self._tpr_bounds(figure, risk)

    def exceeds(self, limit: float, figure: str = "auc") -> bool:
        """Whether the figure is above `limit` by more than sampling error.

        False alarms are under one in a million, and for "epsilon_lower" under one in a thousand.
        """
        _checks.choice("figure", figure, FIGURES)
        if math.isnan(limit):
            raise ValueError(f"limit is NaN. Give the highest acceptable {figure}.")
        if figure == "epsilon_lower":
            return self.epsilon_lower > limit
        if figure != "auc":
            return self._tpr_bounds(figure, _FALSE_ALARM)[0] > limit
        if self.auc <= limit or limit <= 0:
            return self.auc > limit
        # Hoeffding (1963), section 5b: a two-sample U-statistic has tails no heavier than the mean of
        # min(m, n) coin flips, whatever the scores' law. Folding makes two tails.
        divergence = float(rel_entr(self.auc, limit) + rel_entr(1 - self.auc, 1 - limit))
        return self._rarer_examples * divergence > math.log(2 / _FALSE_ALARM)

    def document(self) -> dict[str, float | None]:
        """The JSON form: every field, with None for NaN."""
        return {name: None if math.isnan(value) else value for name, value in asdict(self).items()}

    @property
    def _rarer_examples(self) -> float:
        return min(self.positives, self.negatives) / self.sightings

    def _auc_bounds(self, risk: float) -> tuple[float, float]:
        """Binomial bounds, at the number of coin flips whose mean varies as much as this AUC does.

        No AUC varies more than one flip for each example of the rarer class. A standard error from few
        misplaced rows is itself uncertain, so it is pulled towards that widest law.
        """
        examples, share_of_widest = self._rarer_examples, 1.0
        if 0 < self.auc < 1 and not math.isnan(self.standard_error):
            measured = min(self.standard_error**2 * examples / (self.auc * (1 - self.auc)), 1.0)
            misplaced = examples * (1 - self.auc)
            share_of_widest = (misplaced * measured + _WIDEST_LAW_WEIGHT) / (misplaced + _WIDEST_LAW_WEIGHT)
        flips = examples / share_of_widest
        lower = rate_bounds(self.auc, flips, risk / 2)[0]  # Folding takes the better of two tails.
        return max(float(lower), 0.5), float(rate_bounds(self.auc, flips, risk)[1])

    def _tpr_bounds(self, figure: str, risk: float) -> tuple[float, float]:
        """The threshold comes from a sample too, so the rate is scaled by how far off that may be."""
        found, accused = getattr(self, figure), FALSE_POSITIVE_RATES[figure]
        if math.isnan(found):
            return 0.0, 1.0
        least_found, most_found = rate_bounds(found, self.positives / self.sightings, risk / 2)
        least_accused, most_accused = rate_bounds(accused, self.negatives / self.sightings, risk / 2)
        upper = most_found * accused / least_accused if least_accused > most_found * accused else 1.0
        return float(least_found * accused / most_accused), float(upper)


def measure(scores: np.ndarray, labels: np.ndarray, ids: np.ndarray | None = None) -> Leak | None:
    """The exact folded AUC, ties counting half, and the other figures. None unless both classes are present.

    With `ids`, an example that was scored several times counts once towards the errors.
    """
    positive, negative = by_class(scores, labels)
    positives, negatives = len(positive), len(negative)
    if not positives or not negatives:
        return None
    ranking = Ranking(positive, negative)
    if ranking.auc < 0.5:
        ranking = Ranking(-positive, -negative)
    repeats = (1.0, 1.0) if ids is None else (_sightings(ids[labels]), _sightings(ids[~labels]))
    sightings = (repeats[0] * negatives + repeats[1] * positives) / len(labels)  # As each adds error.
    return Leak(
        auc=ranking.auc,
        chance=chance_level(positives / sightings, negatives / sightings),
        positives=positives,
        negatives=negatives,
        standard_error=ranking.standard_error() * math.sqrt(sightings),
        epsilon_lower=ranking.least_epsilon(_EPSILON_RISK, repeats),
        sightings=sightings,
        **{name: ranking.true_positive_rate(rate) for name, rate in FALSE_POSITIVE_RATES.items()},
    )


def _sightings(ids: np.ndarray) -> float:
    """By how much repeats would inflate a mean's variance if each example's scores were all equal."""
    counts = np.unique(ids, return_counts=True)[1]
    return float(counts @ counts / len(ids))
