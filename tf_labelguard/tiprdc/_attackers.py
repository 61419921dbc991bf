"""A receiver who has the extractor and public rows, and so can draw as many releases as it can learn from."""

import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.preprocessing import StandardScaler

from tf_labelguard._base._fitting import quietly
from tf_labelguard.attacks._leak import measure

Draw = Callable[
    [np.ndarray], np.ndarray
]  # From row numbers to their features, with fresh noise at each call.

_ROUND_ROWS = 4096, 16384  # The least and the most releases in one round of training.
_PATIENCE = 15, 25  # Rounds with no gain. A large table can show a leak after a long plateau.
_LEAST_GAIN, _MOST_ROUNDS = 1e-3, 300
_AVERAGING = 0.75  # What the network's averaged weights keep of themselves in each round.
_MOST_DRAWS, _SCORED_RELEASES, _STATIC_RELEASES = 4, 20_000, 60_000
_FOLDS = 4
_LEAST_CLASS_ROWS = 30  # For a true-positive rate.


def class_columns(labels: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Each label's place among the sorted `classes`, or -1."""
    return np.where(np.isin(labels, classes), np.searchsorted(classes, labels), -1)


@dataclass(frozen=True)
class AttackerFigures:
    """What an attacker reads of each class against the rest: the mean AUC, and the highest rate."""

    auc: float
    standard_error: float
    tpr_at_1pct_fpr: float

    @classmethod
    def of(
        cls, probabilities: np.ndarray, labels: np.ndarray, rows: np.ndarray | None = None
    ) -> "AttackerFigures":
        """`labels` come from `class_columns`. `rows` names each release's record, if some have several."""
        found = (measure(scores, labels == index, rows) for index, scores in enumerate(probabilities.T))
        leaks = [leak for leak in found if leak is not None]
        if not leaks:
            return cls(0.5, 0.5, 0.01)
        common = [leak for leak in leaks if min(leak.positives, leak.negatives) >= _LEAST_CLASS_ROWS]
        errors = np.nan_to_num([leak.standard_error for leak in leaks], nan=0.5)
        rate = max(leak.tpr_at_1pct_fpr for leak in common or leaks)
        return cls(float(np.mean([leak.auc for leak in leaks])), float(errors.mean()), rate)

    def to_dict(self) -> dict[str, float]:
        return {
            "attacker_auc": self.auc,
            "standard_error": self.standard_error,
            "tpr_at_1pct_fpr": self.tpr_at_1pct_fpr,
        }


def strongest(*readings: AttackerFigures) -> AttackerFigures:
    highest = max(readings, key=lambda reading: reading.auc)
    return replace(highest, tpr_at_1pct_fpr=max(reading.tpr_at_1pct_fpr for reading in readings))


@dataclass(frozen=True)
class Attack:
    """Each attacker's probabilities for releases of rows that it never learnt from."""

    probabilities: dict[str, np.ndarray]
    labels: np.ndarray
    rows: np.ndarray

    @functools.cached_property
    def _readings(self) -> dict[str, AttackerFigures]:
        return {
            name: AttackerFigures.of(scores, self.labels, self.rows)
            for name, scores in self.probabilities.items()
        }

    def aucs(self) -> dict[str, float]:
        return {name: reading.auc for name, reading in self._readings.items()}

    def best(self) -> AttackerFigures:
        return strongest(*self._readings.values())

    def on_several(self, records: int, seed: int) -> AttackerFigures:
        """With that many unrelated records of one class, whose log-odds add up."""
        rng, aucs = np.random.default_rng(seed), self.aucs()
        probabilities = self.probabilities[max(aucs, key=aucs.__getitem__)].astype(float) + 1e-9
        evidence, total = np.log(probabilities / probabilities.mean(0)), np.log(probabilities)
        for label in np.unique(self.labels):
            members = np.flatnonzero(self.labels == label)
            for _ in range(records - 1):
                total[members] += evidence[rng.permutation(members)]
        return AttackerFigures.of(
            total - np.logaddexp.reduce(total, 1, keepdims=True), self.labels, self.rows
        )


def stronger(first: Attack, second: Attack) -> Attack:
    return max(first, second, key=lambda each: each.best().auc)


def _repeated(rows: np.ndarray, releases: int) -> np.ndarray:
    return np.tile(rows, int(np.clip(releases // len(rows), 1, _MOST_DRAWS)))


def attack(
    draw: Draw,
    labels: np.ndarray,
    known: np.ndarray,
    scored: np.ndarray,
    *,
    seed: int,
    network_only: bool = False,
) -> Attack:
    """Trains on the rows `known`, and scores the rows `scored`. `labels` has the class of every row."""
    classes = np.unique(labels[known])
    if len(np.intersect1d(classes, labels[scored])) < 2:
        raise ValueError("The judge needs at least two classes in both the public and the test rows.")
    numbers = class_columns(labels, classes)
    rng = np.random.default_rng(seed)
    scaler = StandardScaler().fit(_flat(draw(rng.permutation(known)[: _ROUND_ROWS[0]])))

    def scaled(rows: np.ndarray) -> np.ndarray:
        return np.asarray(scaler.transform(_flat(draw(rows))), np.float32)

    with quietly():
        models = {"neural": _network(scaled, numbers, known, rng)}
        if not network_only:
            rows = _repeated(known, _STATIC_RELEASES)
            x, y = scaled(rows), numbers[rows]
            trees = HistGradientBoostingClassifier(
                max_iter=int(np.clip(len(known) // 100, 30, 150)), early_stopping=False, random_state=seed
            )
            models |= {"linear": LogisticRegression(max_iter=100).fit(x, y), "trees": trees.fit(x, y)}
        rows = _repeated(scored, _SCORED_RELEASES)
        x = scaled(rows)
        probabilities = {name: model.predict_proba(x) for name, model in models.items()}
    if not network_only:
        probabilities["blend"] = (probabilities["neural"] + probabilities["trees"]) / 2
    return Attack(probabilities, numbers[rows], rows)


def attack_from_new_rows(
    draw: Draw, labels: np.ndarray, known: np.ndarray, scored: np.ndarray, *, seed: int
) -> Attack:
    """Learns from `known` and from the scored rows too, each fold of which is scored without its own.

    Laws that were fitted to some rows show no error on them. Only other rows teach that error.
    """
    folds = np.array_split(scored, _FOLDS)
    known_by_fold = [np.setdiff1d(np.append(known, scored), fold) for fold in folds]
    classes = functools.reduce(np.intersect1d, (labels[rows] for rows in known_by_fold))
    parts = [
        attack(draw, labels, rows[np.isin(labels[rows], classes)], fold, seed=seed)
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


def _network(draw: Draw, labels: np.ndarray, known: np.ndarray, rng: np.random.Generator) -> MLPClassifier:
    """Trains on fresh releases until a tenth of the rows, which it does not train on, shows no more gain."""
    held_out, train = np.split(rng.permutation(known), [max(1, len(known) // 10)])
    held_out = _repeated(held_out[: _ROUND_ROWS[1]], _ROUND_ROWS[1] // 2)
    held_out_features, classes = draw(held_out), np.arange(labels.max() + 1)
    round_rows = int(np.clip(len(train), *_ROUND_ROWS))
    patience = np.interp(round_rows, _ROUND_ROWS, _PATIENCE)
    network = MLPClassifier(
        (128, 128), alpha=1e-4, batch_size=256, learning_rate_init=2e-3, random_state=int(rng.integers(2**31))
    )
    averaged, best, best_auc, mark, idle = None, None, 0.0, 0.0, 0
    for _ in range(_MOST_ROUNDS):
        rows = np.resize(rng.permutation(train), round_rows)
        network.partial_fit(draw(rows), labels[rows], classes=classes)
        averaged = _averaged(averaged, network)
        auc = AttackerFigures.of(averaged.predict_proba(held_out_features), labels[held_out]).auc
        if auc >= best_auc:
            best, best_auc = averaged, auc
        mark, idle = (auc, 0) if auc > mark + _LEAST_GAIN else (mark, idle + 1)
        if idle >= patience or best_auc > 1 - _LEAST_GAIN:
            break
    return best


def _averaged(earlier: MLPClassifier | None, network: MLPClassifier) -> MLPClassifier:
    """A running mean of the weights stands in for a falling learning rate, which would need a fixed end."""
    averaged, start = copy.copy(network), network if earlier is None else earlier
    for name in ("coefs_", "intercepts_"):
        pairs = zip(getattr(start, name), getattr(network, name), strict=True)
        setattr(averaged, name, [_AVERAGING * old + (1 - _AVERAGING) * new for old, new in pairs])
    return averaged
