"""Property inference, and membership through embedding rows (Melis et al. 2019)."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tf_labelguard._base import _checks
from tf_labelguard._base._errors import InputError
from tf_labelguard.audits._result import LEAST_SCORED, Audit, Rows, attack_model, findings

_TRAINING_BATCHES, _SCORED_BATCHES, _DATA_SET_BATCHES = 150, 100, 20  # Of each kind, or share.
_MOST_FEATURES = 1024
_REMEDY = "guards hide only labels, so send features through an extractor or mix larger batches."


def _pooled(view: Any) -> np.ndarray:
    """One vector, whatever the order of a batch's rows: each matrix by its columns' means and sizes."""
    parts = []
    for array in map(np.asarray, view if isinstance(view, list | tuple) else [view]):
        rows = array.reshape(len(array), -1).astype(np.float64)
        parts += [rows.mean(0), np.abs(rows).mean(0)] if array.ndim > 1 else [rows.ravel()]
    vector = np.concatenate(parts)
    if not np.isfinite(vector).all():
        raise InputError("An observation holds NaN or infinity. Check the model for divergence.")
    return np.bincount(np.arange(len(vector)) % _MOST_FEATURES, vector)


def halves(has_property: np.ndarray, batch_size: int, seed: int) -> list[list[np.ndarray]]:
    """The observer's rows and the victim's, each as [without the property, with it]."""
    if has_property.ndim != 1 or not np.isin(has_property, (0, 1)).all():
        raise InputError("has_property must hold one true or false for each row.")
    rng = np.random.default_rng([seed, 0])
    kinds = [rng.permutation(np.flatnonzero(has_property == kind)) for kind in (0, 1)]
    if (fewest := min(map(len, kinds))) < (needed := 2 * LEAST_SCORED * batch_size):
        raise InputError(
            f"The audit needs {needed:,} rows with the property and as many without, but one kind has "
            f"{fewest:,}. Give more rows, or a smaller batch size."
        )
    return [[rows[half::2] for rows in kinds] for half in (0, 1)]


def audit_property(
    observe: Callable[[np.ndarray], Any], has_property: Any, *, batch_size: int = 32, seed: int = 0
) -> Audit:
    """Can an observer tell whether a batch has a property, from what training on that batch shows?

    The observer trains on batches from half of the rows. The scored batches come from the other half, and
    share no row with each other.

    Args:
        observe: Maps row numbers to what is seen of that batch: an array or a list of arrays, or a dict of
            such views. Matrices are pooled over their first axis, so flatten one to keep it whole.
        has_property: True or false for each row.
    """
    mine, theirs = halves(np.asarray(has_property), _checks.count("batch_size", batch_size), seed)
    rng = np.random.default_rng([seed, 1])

    def seen(batches: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        views = (view if isinstance(view, Mapping) else {"update": view} for view in map(observe, batches))
        pooled = [{name: _pooled(part) for name, part in view.items()} for view in views]
        return {name: np.stack([each[name] for each in pooled]) for name in pooled[0]}

    def mixed(pools: list[np.ndarray], share: float) -> np.ndarray:
        counts = batch_size - round(share * batch_size), round(share * batch_size)
        return np.concatenate([rng.choice(*each, replace=False) for each in zip(pools, counts, strict=True)])

    known = np.arange(2 * _TRAINING_BATCHES) % 2 == 1
    training = seen([mixed(mine, float(kind)) for kind in known])
    models = {name: attack_model(features, known, seed) for name, features in training.items()}

    count = min(_SCORED_BATCHES, *(len(rows) // batch_size for rows in theirs))
    truth = np.arange(2 * count) % 2 == 1
    victims = seen([theirs[i % 2][i // 2 * batch_size :][:batch_size] for i in range(2 * count)])
    found = findings({name: model(victims[name]) for name, model in models.items()}, truth)

    whole: Rows = []
    for share in (0.0, 0.25, 0.5, 0.75, 1.0):
        views = seen([mixed(theirs, share) for _ in range(_DATA_SET_BATCHES)])
        whole.append({"true share": share, **{n: 0.5 + float(m(views[n]).mean()) for n, m in models.items()}})
    tables = {f"Whole data set: mean score of {_DATA_SET_BATCHES} batches": whole}
    return Audit("property", found, _REMEDY, tables)


def audit_embedding_rows(
    table_gradient: Callable[[np.ndarray], Any],
    ids: Any,
    *,
    batch_sizes: Sequence[int] = (8, 32, 128, 512, 2048),
    seed: int = 0,
) -> Rows:
    """Precision and recall of one guess: a record was in the batch if all its embedding rows moved.

    Each batch is scored against as many records from outside it, so a precision of 0.5 is chance.

    Args:
        table_gradient: Maps row numbers to the dense gradient of the embedding table on that batch.
        ids: Each record's rows of that table, shaped (records, k).
    """
    ids, rng, table = np.asarray(ids).reshape(len(ids), -1), np.random.default_rng(seed), []
    if not (sizes := [size for size in batch_sizes if 2 * size <= len(ids)]):
        raise InputError(f"{len(ids):,} records are too few for these batch sizes. Give smaller sizes.")
    for size in sizes:
        hits = np.zeros(2)
        for _ in range(repeats := -(-1024 // size)):
            inside, outside = rng.choice(len(ids), (2, size), replace=False)
            gradient = np.asarray(table_gradient(inside))
            moved = np.count_nonzero(gradient.reshape(len(gradient), -1), axis=1) > 0
            hits += [moved[ids[rows]].all(1).sum() for rows in (inside, outside)]
        precision = float(hits[0] / hits.sum()) if hits.any() else None
        table.append({"batch size": size, "precision": precision, "recall": float(hits[0] / size / repeats)})
    return table
