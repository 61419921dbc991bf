"""Turns the scores of many batches into one leak that is not clearly below what the batches show.

Plain pooling loses a leak when an attack's sign or scale moves between batches. Folding each batch on its
own invents one: with one positive a batch, random scores read 0.75. The two repairs here have no such bias,
and each is used only when what it finds is far beyond chance.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from tf_labelguard.attacks._leak import FALSE_POSITIVE_RATES, Leak, measure

CLEAR_SIGMAS = 4.5
_FOLDS = 4


def pooled_leak(
    scores: np.ndarray, raw: np.ndarray, labels: np.ndarray, batches: np.ndarray, ids: np.ndarray | None
) -> Leak | None:
    """`scores` are centred and comparable across batches. `raw` has the exact order within each batch.

    Each batch's rows lie together.
    """
    plain = measure(scores, labels, ids)
    if plain is None or (batches == batches[0]).all():
        return measure(raw, labels, ids) if plain else None
    ranks = np.unique(raw, return_inverse=True)[1]
    within = _WithinBatches(ranks, labels, batches)
    if not within.weight:
        return plain
    clear = 0.5 + CLEAR_SIGMAS * math.sqrt(plain.sightings / (12 * within.weight))
    leak, signs = plain, np.full(len(scores), 1.0 if within.auc >= 0.5 else -1.0)
    turned = orientation(ranks, labels, batches)
    if within.auc_with(turned) > max(within.auc_with(signs), clear):
        signs = turned
        repaired = measure(signs * scores, labels, ids)
        leak = repaired if repaired and repaired.auc > plain.auc else plain
    if within.auc_with(signs) <= clear:
        return leak
    rates: dict[str, Any] = {
        name: max(getattr(leak, name), within.true_positive_rate(signs, rate))
        for name, rate in FALSE_POSITIVE_RATES.items()
    }
    return replace(leak, auc=max(leak.auc, within.auc_with(signs)), auc_upper=math.nan, **rates)


class _WithinBatches:
    """Each positive's place among the negatives of its own batch."""

    def __init__(self, ranks: np.ndarray, labels: np.ndarray, batches: np.ndarray) -> None:
        span = int(ranks.max()) + 1
        starts = batches * span  # So that one sorted array holds every batch's order.
        negative = np.sort((starts + ranks)[~labels])
        self._rows = np.flatnonzero(labels)
        start, own = starts[self._rows], (starts + ranks)[self._rows]
        first, last = np.searchsorted(negative, start), np.searchsorted(negative, start + span)
        self._below = np.searchsorted(negative, own, "left") - first
        self._above = last - np.searchsorted(negative, own, "right")
        self._negatives = last - first
        _, owners, positives = np.unique(start, return_inverse=True, return_counts=True)
        # Van Elteren's weights, under which random scores have variance 1 / (12 weight).
        self._weights = self._negatives / (self._negatives + positives[owners] + 1)
        self.weight = float(self._weights.sum())
        self.margins = (self._below - self._above) / (2 * np.maximum(self._negatives, 1))
        self.auc = self.auc_with(np.ones(len(ranks)))

    def auc_with(self, signs: np.ndarray) -> float:
        return min(0.5 + float(self._weights @ (signs[self._rows] * self.margins)) / (self.weight or 1), 1.0)

    def true_positive_rate(self, signs: np.ndarray, false_positive_rate: float) -> float:
        """A positive is ranked as one more negative would be, so random scores find no more than chance."""
        ahead = np.where(signs[self._rows] > 0, self._above, self._below)
        places = self._negatives - self._above - self._below + 1
        found = np.clip((false_positive_rate * (self._negatives + 1) - ahead) / places, 0, 1)
        return float(np.average(found, weights=self._weights))


def orientation(ranks: np.ndarray, labels: np.ndarray, batches: np.ndarray) -> np.ndarray:
    """1 or -1 for each row: which way the other folds of its batch rank their positives."""
    batch_of = np.cumsum(np.diff(batches, prepend=batches[0]) != 0)
    # Each class is dealt out in turn, so that a batch's two positives never share a fold.
    folds = np.where(labels, np.cumsum(labels), np.cumsum(~labels)) % _FOLDS
    cells = batch_of * _FOLDS + folds
    margins = _WithinBatches(ranks, labels, cells).margins
    by_cell = np.bincount(cells[labels], margins, (batch_of.max() + 1) * _FOLDS).reshape(-1, _FOLDS)
    others = by_cell.sum(axis=1, keepdims=True) - by_cell
    evidence = others.ravel()[cells]
    # With no evidence, as for a batch's only positive, a fixed sign would itself mark that row.
    return np.where(np.abs(evidence) > 1e-12, np.sign(evidence), 1.0 - 2 * (batches & 1))
