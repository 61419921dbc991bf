"""Fresh models, trained on released features, as the judge of what those tell."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike
from sklearn.preprocessing import StandardScaler

from tf_labelguard.attacks._auc import auc
from tf_labelguard.attacks._learners import fit_linear, fit_network, fit_trees, quietly
from tf_labelguard.serving._protocol import SEED_INPUT, Arrays
from tf_labelguard.tiprdc._attackers import Draw, attack, stronger

Extractor = Callable[[Mapping[str, np.ndarray]], Mapping[str, Any]]  # A release, or an export's `predict`.
_MOST_ROWS, _CHUNK_ROWS = 100_000, 4096
_ROWS_TO_STOP_EARLY = 2000
_EDITS, _MOST_EDITS_A_ROW = 100_000, 20
_TRIED_ROWS, _NEARLY_ALL = 1024, 0.95  # For choosing the column to edit.
_LEAST_SIGNAL = 0.1  # The share of a feature's variance that must come from the record, and not from noise.
_ROUNDING_VARIANCE = 1e-8


def draw_from(extractor: Extractor, inputs: Mapping[str, np.ndarray]) -> Draw:
    """Sends rows of `inputs` through `extractor`, each time with new seeds unless its `noise` is 0."""

    def features(rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        records = {name: values[rows] for name, values in inputs.items()}
        if getattr(extractor, "noise", True):
            records[SEED_INPUT] = rng.integers(-(2**63), 2**63, (len(rows), 2))
        return np.asarray(extractor(records)["features"]).reshape(len(rows), -1)

    return lambda rows, rng: np.concatenate(
        [features(rows[at : at + _CHUNK_ROWS], rng) for at in range(0, len(rows), _CHUNK_ROWS)]
    )


def draw_among(releases: np.ndarray) -> Draw:
    """From releases of every row. A row that is asked for several times running gets different ones."""

    def draw(rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        picks = (rng.integers(len(releases)) + np.arange(len(rows))) % len(releases)
        return releases[picks, rows].astype(np.float32)

    return draw


def real_edits(release: keras.Model, inputs: Arrays, columns: Sequence[str], seed: int) -> tuple[str, Draw]:
    """Sends each record through `release`, and with the same seed a copy with another value in one column.

    That is the first of `columns` whose edit changes nearly every release, or else the closest to that.
    The draw gives the sum and the difference of the two, in which noise that ignores the record cancels.
    """
    traced, rng = tf.function(release, autograph=False, reduce_retracing=True), np.random.default_rng(seed)

    def pair(column: str, rows: np.ndarray) -> list[np.ndarray]:
        both, shared = (inputs, {**inputs, column: _edited(inputs[column], rng)}), rng.integers(2**63)
        one, other = (draw_from(traced, each)(rows, np.random.default_rng(shared)) for each in both)
        return [one + other, one - other]

    rows, changed = np.arange(len(inputs[columns[0]])), {}
    for column in columns:
        changed[column] = pair(column, rows[:_TRIED_ROWS])[1].any(1).mean()
        if changed[column] >= _NEARLY_ALL:
            break
    column = max(changed, key=changed.__getitem__)
    count = np.clip(_EDITS // len(rows), 1, _MOST_EDITS_A_ROW) if getattr(release, "noise", True) else 1
    return column, draw_among(np.stack([np.hstack(pair(column, rows)) for _ in range(count)]))


def _edited(values: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Each row's value, or the last of its vector, becomes another that occurs there."""
    edited = values.reshape(len(values), -1).copy()
    choices, places = np.unique(edited[:, -1], return_inverse=True)
    edited[:, -1] = choices[(places + rng.integers(1, max(len(choices), 2), len(places))) % len(choices)]
    return edited.reshape(values.shape)


def has_collapsed(draw: Draw, rows: np.ndarray, seed: int) -> bool:
    """Whether in every feature two releases of one record are hardly more alike than those of two."""
    pairs = draw(np.repeat(np.resize(rows, _CHUNK_ROWS), 2), np.random.default_rng(seed)).astype(float)
    pairs -= pairs.mean(0)
    shared = np.mean(pairs[::2] * pairs[1::2], 0) / (pairs.var(0) + _ROUNDING_VARIANCE)
    return not np.any(shared >= _LEAST_SIGNAL)


def judge_release(
    release: Extractor,
    public: Mapping[str, ArrayLike] | ArrayLike,
    public_labels: ArrayLike,
    test: Mapping[str, ArrayLike] | ArrayLike,
    test_labels: ArrayLike,
    *,
    seed: int = 0,
) -> dict[str, Any]:
    """What a receiver who has `release` and the `public` rows reads of the `test` rows' attribute.

    It draws fresh noise for as long as it improves. An extractor hides best on the rows that it learnt from,
    so a second receiver learns from folds of the test rows alone, and the stronger one counts.

    The result has `attacker_auc`, its `standard_error`, `tpr_at_1pct_fpr`, each learner's AUC under
    `attackers`, and `collapsed`, which is true if the features say nothing of a record at all.

    Args:
        release: `TIPRDC.release()`, a `Transport`, or the `predict` of an export or a client.
        public, test: The release's inputs by name, or the array `x`. The extractor must not have trained on
            `test`. The judge adds its own seeds, unless `release.noise` is 0.
        public_labels, test_labels: Each row's class.
    """
    known, unknown = (dict(rows) if isinstance(rows, Mapping) else {"x": rows} for rows in (public, test))
    inputs = {name: np.concatenate([known[name], unknown[name]]) for name in known if name != SEED_INPUT}
    labels, count = np.append(public_labels, test_labels), np.size(public_labels)
    if any(len(np.asarray(known[name])) != count or len(x) != len(labels) for name, x in inputs.items()):
        raise ValueError("Give one label for each row. Judge several attributes one at a time.")
    draw, (public_rows, test_rows) = draw_from(release, inputs), np.split(np.arange(len(labels)), [count])
    found = stronger(attack(draw, labels, (rows, test_rows), seed) for rows in (public_rows, test_rows))
    collapsed = has_collapsed(draw, test_rows, seed)
    return {**found.best()._asdict(), "attackers": found.aucs(), "collapsed": collapsed}


@quietly()
def judge(
    train: ArrayLike, train_labels: ArrayLike, test: ArrayLike, test_labels: ArrayLike, *, seed: int = 0
) -> dict[str, float]:
    """The held-out AUC of a "linear", a "neural" and a boosted-"trees" model. The highest is the answer.

    It sees one release of each row, which suits a task. For a private attribute, use `judge_release`.
    With several classes it is the mean AUC of each against the rest. An AUC under 0.5 is folded.
    """
    arrays = (np.asarray(x, np.float32)[:_MOST_ROWS] for x in (train, test))
    known, unknown = (x.reshape(len(x), -1) for x in arrays)
    y, truth = (np.ravel(labels)[:_MOST_ROWS] for labels in (train_labels, test_labels))
    if len(classes := np.intersect1d(y, truth)) < 2:
        raise ValueError("The judge needs at least two classes in both the training and the test rows.")
    scaler = StandardScaler().fit(known)
    known, unknown = scaler.transform(known), scaler.transform(unknown)
    early = bool(len(y) >= _ROWS_TO_STOP_EARLY and np.unique(y, return_counts=True)[1].min() > 1)
    models = {
        "linear": fit_linear(known, y),
        "neural": fit_network(known, y, seed=seed),
        "trees": fit_trees(known, y, seed=seed, rounds=200 if early else 30, early_stopping=early),
    }
    aucs = {}
    for name, model in models.items():
        scores = model.predict_proba(unknown)[:, np.searchsorted(model.classes_, classes)]
        mean = float(np.mean([auc(scores[:, at], truth == each) or 0.0 for at, each in enumerate(classes)]))
        aucs[name] = max(mean, 1 - mean)
    return aucs
