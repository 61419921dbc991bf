"""A receiver who has the extractor and public rows, and so can draw as many releases as it can learn from."""

import functools
import itertools
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from numpy.random import Generator
from scipy.special import softmax
from sklearn.preprocessing import StandardScaler

from tf_labelguard.attacks._leak import measure
from tf_labelguard.attacks._learners import fit_linear, fit_trees, quietly

# From row numbers to their features, with fresh noise at each call. That noise serves a measurement, which
# should repeat, so it comes from the generator.
Draw = Callable[[np.ndarray, Generator], np.ndarray]
Rows = tuple[np.ndarray, np.ndarray]  # To learn from, and to score.
# A "quick" attacker serves for comparisons, and stops at the first plateau. "network" has no other learner.
Effort = Literal["full", "quick", "network"]

_ROUND_ROWS = 4096, 16384  # The least and the most releases in one round of training.
_PATIENCE = 15, 25  # Rounds with no gain. A large table can show a leak after a long plateau.
_SHORT_PATIENCE = 4
_WIDTH, _BATCH_ROWS, _LEARNING_RATE = 128, 256, 2e-3
_LEAST_GAIN, _MOST_ROUNDS = 1e-3, 300
_AVERAGING = 0.75  # What the network's averaged weights keep of themselves in each round.
_MOST_DRAWS, _SCORED_RELEASES, _STATIC_RELEASES = 4, 20_000, 60_000
_FOLDS = 4
_Weights = list[np.ndarray]  # A network's matrices. The last row of each is its bias.
_LEAST_CLASS_ROWS = 30  # For a true-positive rate.


def class_columns(labels: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Each label's place among the sorted `classes`, or -1."""
    return np.where(np.isin(labels, classes), np.searchsorted(classes, labels), -1)


class Reading(NamedTuple):
    """What an attacker reads of each class against the rest: the mean AUC, and the highest rate."""

    attacker_auc: float
    standard_error: float
    tpr_at_1pct_fpr: float


def reading(probabilities: np.ndarray, labels: np.ndarray, rows: np.ndarray | None = None) -> Reading:
    """`labels` come from `class_columns`. `rows` names each release's record, if some have several."""
    found = (measure(scores, labels == index, rows) for index, scores in enumerate(probabilities.T))
    leaks = [leak for leak in found if leak is not None]
    if not leaks:
        return Reading(0.5, 0.5, 0.01)
    common = [leak for leak in leaks if min(leak.positives, leak.negatives) >= _LEAST_CLASS_ROWS]
    errors = np.nan_to_num([leak.standard_error for leak in leaks], nan=0.5)
    rate = max(leak.tpr_at_1pct_fpr for leak in common or leaks)
    return Reading(float(np.mean([leak.auc for leak in leaks])), float(errors.mean()), rate)


def strongest(readings: Collection[Reading]) -> Reading:
    highest = max(readings, key=lambda each: each.attacker_auc)
    return highest._replace(tpr_at_1pct_fpr=max(each.tpr_at_1pct_fpr for each in readings))


@dataclass(frozen=True)
class Attack:
    """Each attacker's probabilities for releases of rows that it never learnt from."""

    probabilities: dict[str, np.ndarray]
    labels: np.ndarray
    rows: np.ndarray

    @functools.cached_property
    def _readings(self) -> dict[str, Reading]:
        return {name: reading(scores, self.labels, self.rows) for name, scores in self.probabilities.items()}

    def aucs(self) -> dict[str, float]:
        return {name: each.attacker_auc for name, each in self._readings.items()}

    def best(self) -> Reading:
        return strongest(self._readings.values())

    def on_several(self, records: int, seed: int) -> Reading:
        """With that many unrelated records of one class, whose log-odds add up."""
        rng, aucs = np.random.default_rng(seed), self.aucs()
        probabilities = self.probabilities[max(aucs, key=aucs.__getitem__)].astype(float) + 1e-9
        evidence, total = np.log(probabilities / probabilities.mean(0)), np.log(probabilities)
        for label in np.unique(self.labels):
            members = np.flatnonzero(self.labels == label)
            for _ in range(records - 1):
                total[members] += evidence[rng.permutation(members)]
        return reading(total - np.logaddexp.reduce(total, 1, keepdims=True), self.labels, self.rows)


def stronger(attacks: Iterable[Attack]) -> Attack:
    return max(attacks, key=lambda each: each.best().attacker_auc)


def repeated(rows: np.ndarray, releases: int = _SCORED_RELEASES) -> np.ndarray:
    """Each row up to four times, as far as that stays within `releases`."""
    return np.repeat(rows, int(np.clip(releases // len(rows), 1, _MOST_DRAWS)))


@quietly()
def attack(draw: Draw, labels: np.ndarray, split: Rows, seed: int, effort: Effort = "full") -> Attack:
    """Trains each learner on the known rows, and scores the others. `labels` has the class of every row.

    If the scored rows are known too, each fold of them is scored without its own.
    """
    known, scored = split
    if np.isin(scored, known).any():
        return _by_folds(draw, labels, split, seed, effort)
    classes = np.unique(labels[known])
    if len(np.intersect1d(classes, labels[scored])) < 2:
        raise ValueError("The judge needs at least two classes in both the public and the test rows.")
    numbers, rng = class_columns(labels, classes), np.random.default_rng(seed)
    some = rng.permutation(known)[: _ROUND_ROWS[0]]
    sample = _flat(draw(some, rng))
    scaler, has_noise = StandardScaler().fit(sample), not np.array_equal(sample, _flat(draw(some, rng)))
    mean, deviation = np.float32(scaler.mean_), np.float32(scaler.scale_)

    def scaled(rows: np.ndarray, rng: Generator) -> np.ndarray:
        return np.asarray((_flat(draw(rows, rng)) - mean) / deviation)

    network, models = _network(scaled, numbers, known, rng, effort), {}
    if effort != "network":
        rows = repeated(known, _STATIC_RELEASES) if has_noise else known
        x, y, rounds = scaled(rows, rng), numbers[rows], int(np.clip(len(known) // 100, 30, 150))
        models = {"linear": fit_linear(x, y), "trees": fit_trees(x, y, seed=seed, rounds=rounds)}
    rows = repeated(scored) if has_noise else scored
    x = scaled(rows, rng)
    probabilities = {"neural": softmax(_activations(network, x)[-1], 1)}
    if models:
        probabilities |= {name: model.predict_proba(x) for name, model in models.items()}
        probabilities["blend"] = (probabilities["neural"] + probabilities["trees"]) / 2
    return Attack(probabilities, numbers[rows], rows)


def _by_folds(draw: Draw, labels: np.ndarray, split: Rows, seed: int, effort: Effort) -> Attack:
    """An extractor hides best on the rows that it learnt from. Only other rows teach where it fails."""
    known, scored = split
    in_order = scored[np.argsort(labels[scored], kind="stable")]  # Each fold gets its share of each class.
    folds = [in_order[start::_FOLDS] for start in range(_FOLDS)]
    known_by_fold = [np.setdiff1d(known, fold) for fold in folds]
    classes = functools.reduce(np.intersect1d, (labels[rows] for rows in known_by_fold))
    parts = [
        attack(draw, labels, (rows[np.isin(labels[rows], classes)], fold), seed, effort)
        for rows, fold in zip(known_by_fold, folds, strict=True)
    ]
    return Attack(
        {name: np.vstack([part.probabilities[name] for part in parts]) for name in parts[0].probabilities},
        np.concatenate([part.labels for part in parts]),
        np.concatenate([part.rows for part in parts]),
    )


def _flat(features: np.ndarray) -> np.ndarray:
    if not np.isfinite(features).all():
        raise ValueError("The features are not all finite. Check the extractor and its inputs for NaN.")
    return np.asarray(features, np.float32).reshape(len(features), -1)


def _activations(weights: _Weights, x: np.ndarray) -> list[np.ndarray]:
    layers = [x]
    for matrix in weights:
        output = layers[-1] @ matrix[:-1]
        output += matrix[-1]
        layers.append(output if matrix is weights[-1] else np.maximum(output, 0, out=output))
    return layers


def _adam_step(weights: _Weights, moments: _Weights, step: int, x: np.ndarray, labels: np.ndarray) -> None:
    *inputs, logits = _activations(weights, x)
    errors = softmax(logits, 1)
    errors[np.arange(len(x)), labels] -= 1
    rate = _LEARNING_RATE * (1 - 0.999**step) ** 0.5 / (1 - 0.9**step)
    for below, matrix, (mean, square) in zip(inputs[::-1], weights[::-1], moments[::-1], strict=True):
        gradient = np.vstack([below.T @ errors, errors.sum(0)])
        if below is not x:
            errors = errors @ matrix[:-1].T
            errors *= below > 0
        mean += 0.1 * (gradient - mean)
        square += 0.001 * (gradient * gradient - square)
        matrix -= rate * mean / (np.sqrt(square) + 1e-6)


def _network(draw: Draw, labels: np.ndarray, known: np.ndarray, rng: Generator, effort: Effort) -> _Weights:
    """Trains on fresh releases until a tenth of the rows, which it does not train on, shows no more gain.

    Most of a judge's time is spent on these two hidden layers, and scikit-learn's take twice it. The result
    is a running mean of the weights. That stands in for a falling rate, which would need a fixed end.
    """
    held_out, train = np.split(rng.permutation(known), [max(1, len(known) // 10)])
    held_out = repeated(held_out[: _ROUND_ROWS[1]], _ROUND_ROWS[1] // 2)
    features, round_rows = draw(held_out, rng), int(np.clip(len(train), *_ROUND_ROWS))
    patience = _SHORT_PATIENCE if effort == "quick" else np.interp(round_rows, _ROUND_ROWS, _PATIENCE)
    best = averaged = weights = [
        (rng.uniform(-1, 1, (before + 1, after)) * np.sqrt(6 / (before + after))).astype(np.float32)
        for before, after in itertools.pairwise([features.shape[1], _WIDTH, _WIDTH, labels.max() + 1])
    ]
    moments, steps = [np.zeros((2, *each.shape), np.float32) for each in weights], itertools.count(1)
    best_auc, auc_to_beat, rounds_without_gain = 0.0, 0.0, 0
    for _ in range(_MOST_ROUNDS):
        rows = np.resize(rng.permutation(train), round_rows)
        x, y = draw(rows, rng), labels[rows]
        for at in range(0, round_rows, _BATCH_ROWS):
            _adam_step(weights, moments, next(steps), x[at : at + _BATCH_ROWS], y[at : at + _BATCH_ROWS])
        pairs = zip(averaged, weights, strict=True)
        averaged = [_AVERAGING * old + (1 - _AVERAGING) * new for old, new in pairs]
        auc = reading(softmax(_activations(averaged, features)[-1], 1), labels[held_out]).attacker_auc
        if auc >= best_auc:
            best, best_auc = averaged, auc
        rounds_without_gain += 1
        if auc > auc_to_beat:
            auc_to_beat, rounds_without_gain = auc + _LEAST_GAIN, 0
        if rounds_without_gain >= patience or best_auc > 1 - _LEAST_GAIN:
            break
    return best
