"""Every attack on arrays that are already in memory."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from tf_labelguard.attacks._batch import Batch
from tf_labelguard.attacks._catalogue import CATALOGUE
from tf_labelguard.attacks._custom import ScoreFunction
from tf_labelguard.attacks._leak import Leak
from tf_labelguard.attacks._suite import AttackSuite, check_count


class LeakReport(dict[str, float]):
    """Attack name to AUC. `details` has each attack's `Leak`; `skipped` counts non-finite batches."""

    def __init__(self, details: Mapping[str, Leak], skipped: int) -> None:
        super().__init__((name, leak.auc) for name, leak in details.items())
        self.details = dict(details)
        self.skipped = skipped


def leak_report(
    gradients: ArrayLike,
    labels: ArrayLike,
    *,
    clean: ArrayLike | None = None,
    embeddings: ArrayLike | None = None,
    ids: ArrayLike | None = None,
    canaries: ArrayLike | None = None,
    if_negative: ArrayLike | None = None,
    if_positive: ArrayLike | None = None,
    batch_size: int | None = None,
    attacks: Sequence[str] | None = None,
    custom: Mapping[str, ScoreFunction] | None = None,
    seed: int = 0,
) -> LeakReport:
    """Runs every attack that the given arrays allow, and returns a dict from each name to its AUC.

    The result's `details` maps each name to its `Leak`.

    Args:
        gradients: What the partner received, with the rows in the order sent.
        labels: 0 or 1 for each row.
        clean, embeddings, ids, if_negative, if_positive: As for `Batch`. Each allows further attacks.
        canaries: True where the label is an independent random draw. Only those rows are then scored.
        batch_size: The rows of one step. By default all rows are one batch.
        attacks, custom, seed: As for `AttackSuite`.

    Example:
        rng = np.random.default_rng(0)
        labels = rng.random(1000) < 0.1
        gradients = (0.1 - labels)[:, None] * rng.normal(1, 0.3, (1000, 8))
        report = lg.attacks.leak_report(gradients, labels, attacks=["norm", "spectral"])
        assert report["norm"] > 0.99
        print(report.details["norm"].standard_error)
    """
    check_count("batch_size", batch_size)
    suite = AttackSuite(attacks, custom=custom, seed=seed)
    whole = Batch(
        gradients,
        labels,
        clean=clean,
        embeddings=embeddings,
        ids=ids,
        canaries=canaries,
        if_negative=if_negative,
        if_positive=if_positive,
    )
    _check_answerable(whole, attacks or ())
    arrays = {name: array for name, array in vars(whole).items() if array is not None}
    rows = len(whole.labels)
    size = batch_size or rows
    for start in range(0, rows, size):
        part = whole if size >= rows else Batch(**{k: v[start : start + size] for k, v in arrays.items()})
        suite.observe(part)
    details = suite.results(canaries=canaries is not None)
    if suite.skipped and not details:
        raise ValueError(
            f"Nothing could be scored: {suite.skipped} of {suite.batches} batches hold NaN or infinity. "
            "Leave out the steps that overflowed, or give the batch size so that only they are skipped."
        )
    return LeakReport(details, suite.skipped)


def _check_answerable(batch: Batch, attacks: Sequence[str]) -> None:
    if len(np.unique(batch.labels)) < 2:
        raise ValueError("labels does not hold both classes. Give rows with positives and negatives.")
    if batch.canaries is not None and len(np.unique(batch.labels[batch.canaries])) < 2:
        raise ValueError("The canaries do not hold both classes. Flag more rows, or leave canaries out.")
    for name in attacks:
        needs = CATALOGUE[name].needs if name in CATALOGUE else ()
        if missing := [need for need in needs if getattr(batch, need) is None]:
            raise ValueError(f"The {name} attack needs {' and '.join(missing)}. Give that, or leave it out.")
