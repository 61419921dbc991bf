"""Chooses canaries: training rows whose labels are replaced by random draws."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tf_labelguard.evaluate._task import Split

_HARMLESS_SHARE = 0.1  # Costs the model about 0.005 of AUC.
_LEAST_OF_RARER_CLASS = 150  # Gives an attack's AUC a standard error near 0.025.
_WANTED_OF_RARER_CLASS = 400
_LARGEST_SHARE = 0.5
_LARGEST_BOOST = 3.0  # With the largest share, this doubles the rarer class, so batches stay realistic.


class CanaryPlan(NamedTuple):
    """
    Attributes:
        share: Of the training rows.
        boost: How many times likelier the rarer label is on a canary than on another row.
        separate: Whether they get a training run of their own, so that the reported model has none.
    """

    share: float
    boost: float = 1.0
    separate: bool = False


def plan_canaries(split: Split) -> CanaryPlan:
    """The fewest canaries that can measure a leak at this size and positive rate."""
    rarer_rate = min(split.positive_rate, 1 - split.positive_rate)
    rarer_rows = rarer_rate * len(split.train)
    if _HARMLESS_SHARE * rarer_rows >= _LEAST_OF_RARER_CLASS:
        return CanaryPlan(_HARMLESS_SHARE)
    share = min(_WANTED_OF_RARER_CLASS / rarer_rows, _LARGEST_SHARE)
    boost = min(_WANTED_OF_RARER_CLASS / (share * rarer_rows), _LARGEST_BOOST, 0.5 / rarer_rate)
    return CanaryPlan(round(share, 2), round(boost, 1), separate=True)


def with_canaries(split: Split, plan: CanaryPlan, seed: int) -> Split:
    rng, rate = np.random.default_rng([seed, 2]), split.positive_rate
    canary_rate = plan.boost * rate if rate <= 0.5 else 1 - plan.boost * (1 - rate)
    canaries, labels = split.canaries.copy(), split.labels.copy()
    canaries[split.train] = rng.random(len(split.train)) < plan.share
    labels[canaries] = rng.random(canaries.sum()) < canary_rate
    return replace(split, labels=labels, canaries=canaries)
