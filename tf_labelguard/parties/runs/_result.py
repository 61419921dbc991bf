"""The figures in the active party's result."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy import special

from tf_labelguard import _core
from tf_labelguard.attacks import Leak
from tf_labelguard.attacks._catalogue import EMBEDDING_ATTACKS

FORMAT = 2


def _utility(logits: np.ndarray, labels: np.ndarray) -> dict[str, float | None]:
    """A figure that cannot be measured is None. To fail instead would tell the partner of the labels."""
    logits, labels = logits.astype(np.float64), np.ascontiguousarray(labels)
    wins, pairs = _core.count_pairs(logits, labels)
    return {
        "test_auc": wins / pairs if pairs else None,
        "log_loss": float(np.mean(np.logaddexp(0, logits) - labels * logits)),
        "calibration": float(special.expit(logits).mean() / labels.mean()) if labels.any() else None,
    }


def figures(
    logits: np.ndarray, labels: np.ndarray, other_outputs: Sequence[str], leaks: Mapping[str, Leak]
) -> dict[str, Any]:
    """`logits` are as `Learner.logits` gives them, and `labels` have the same order."""
    leak_auc = {name: leak.auc for name, leak in leaks.items() if np.isfinite(leak.auc)}
    found: dict[str, Any] = {**_utility(logits[:, 0], labels[:, 0]), "leak_auc": leak_auc}
    if of_gradients := [auc for name, auc in leak_auc.items() if name not in EMBEDDING_ATTACKS]:
        found["worst_leak"] = max(of_gradients)
    if logits.shape[1] > 1 + len(other_outputs):
        found["shareable_auc"] = _utility(logits[:, -1], labels[:, 0])["test_auc"]
    if other_outputs:
        found["other_outputs"] = {
            name: _utility(logits[:, place], labels[:, place]) for place, name in enumerate(other_outputs, 1)
        }
    return found
