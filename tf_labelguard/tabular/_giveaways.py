"""Finds columns that give the label away by themselves, such as an order's value or the time of a sale."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from tf_labelguard.tabular._table import Table, listing

_MOST_ROWS_OF_A_CLASS = 20_000
_LEAST_ROWS_OF_A_CLASS = 10
_LEAST_AUC = 0.95
_LEAST_SHARE_FILLED = 0.05
_LEAST_PRECISION = 0.98
_MISSING = np.finfo(float).min  # A value like any other, below all the rest.
_MOST_CODES = 256  # Numbers with no more values than this are tried one by one.


@dataclass(frozen=True)
class Giveaway:
    """A column, and the shares of each class that a rule on it alone calls positive. `str` is a warning."""

    column: str
    true_positive_rate: float
    false_positive_rate: float

    @property
    def auc(self) -> float:
        return (1 + self.true_positive_rate - self.false_positive_rate) / 2

    def __str__(self) -> str:
        return (
            f"The column {listing([self.column])} gives the label away by itself: it picks out "
            f"{self.true_positive_rate:.0%} of the positives and {self.false_positive_rate:.1%} of the "
            "negatives. If it is not known before the label is, name it in `drop`."
        )


def find_giveaways(table: Table, labels: np.ndarray, names: Iterable[str]) -> list[Giveaway]:
    """The columns among `names` that nearly determine the 0/1 `labels`, or are filled only for positives.

    With fewer than ten rows of a class, nothing is found.
    """
    rng, is_positive = np.random.default_rng(0), np.asarray(labels).reshape(-1) == 1
    classes = [np.flatnonzero(is_positive), np.flatnonzero(~is_positive)]
    if min(map(len, classes)) < _LEAST_ROWS_OF_A_CLASS:
        return []
    odds = len(classes[0]) / len(classes[1])
    samples = [rng.choice(rows, min(len(rows), _MOST_ROWS_OF_A_CLASS), replace=False) for rows in classes]
    found = []
    for name in names:
        column = table.columns[name]
        positives, negatives = (np.nan_to_num(column.values[x].astype(float), nan=_MISSING) for x in samples)
        by_value = Giveaway(name, *_held_out_rates(positives, negatives, column.kind != "categorical"))
        by_filling = Giveaway(name, *_filled_shares(positives, negatives))
        if by_value.auc >= _LEAST_AUC:
            found.append(max(by_value, by_filling, key=lambda giveaway: giveaway.auc))
        elif _only_positives(by_filling, len(positives), odds):
            found.append(by_filling)
    return found


def _filled_shares(positives: np.ndarray, negatives: np.ndarray) -> tuple[float, float]:
    """The negatives' commonest value is taken for "not filled": it may be missing, 0, -1 or a word."""
    values, counts = np.unique(negatives, return_counts=True)
    blank = values[counts.argmax()]
    return float(np.mean(positives != blank)), float(np.mean(negatives != blank))


def _only_positives(rule: Giveaway, positives: int, odds: float) -> bool:
    hits, false_alarms = rule.true_positive_rate * odds, rule.false_positive_rate
    return (
        rule.true_positive_rate >= max(_LEAST_SHARE_FILLED, _LEAST_ROWS_OF_A_CLASS / positives)
        and hits >= _LEAST_PRECISION * (hits + false_alarms)
        and rule.false_positive_rate <= (1 - _LEAST_PRECISION) * rule.true_positive_rate
    )


def _held_out_rates(positives: np.ndarray, negatives: np.ndarray, ordered: bool) -> tuple[float, float]:
    """Each half of the rows is judged by a rule from the other half, so a unique ID gives nothing away."""
    values = np.concatenate([positives, negatives])
    is_positive, half = np.arange(len(values)) < len(positives), np.arange(len(values)) % 2
    _, groups, counts = np.unique(values, return_inverse=True, return_counts=True)
    groups = np.where(counts[groups] > 1, groups, len(counts))  # Values that occur once form one group.
    called = np.empty(len(values), bool)
    for known in (half == 0, half == 1):
        if ordered and (len(counts) > _MOST_CODES or 2 * len(counts) > len(values)):
            groups = _bins(values, values[known & is_positive], values[known & ~is_positive])
        among_positives, among_negatives = (
            np.bincount(groups[rows], minlength=groups.max() + 1) / rows.sum()
            for rows in (known & is_positive, known & ~is_positive)
        )
        called[~known] = (among_positives > among_negatives)[groups[~known]]
    return float(called[is_positive].mean()), float(called[~is_positive].mean())


def _bins(values: np.ndarray, *classes: np.ndarray) -> np.ndarray:
    """Cuts at each class's quantiles. A value that fills several, such as 0 or -1, gets a bin of its own."""
    quantiles = [np.quantile(known, np.arange(16) / 16, method="lower") for known in classes]
    edges, counts = np.unique(np.concatenate(quantiles), return_counts=True)
    edges = np.union1d(edges, np.nextafter(edges[counts > 1], np.inf))
    return np.searchsorted(edges, values, side="right")
