"""The active party's result, in the form of `labelguard evaluate`'s JSON with one run."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
from scipy import special

from tf_labelguard import _core
from tf_labelguard.attacks import Leak
from tf_labelguard.attacks._catalogue import EMBEDDING_ATTACKS
from tf_labelguard.parties._learner import HeldOutLogits, Terms
from tf_labelguard.privacy._statement import PrivacyStatement

FORMAT = 1


def _auc(logits: np.ndarray, labels: np.ndarray) -> float | None:
    wins, pairs = _core.count_pairs(logits, labels) if len(logits) else (0, 0)
    return wins / pairs if pairs else None


def _utility(scores: HeldOutLogits) -> dict[str, float | None]:
    """A figure that cannot be measured is None. To fail instead would tell the partner of the labels."""
    logits, labels = scores.logits.astype(np.float64), scores.labels
    if not np.isfinite(logits).all():
        return dict.fromkeys(("test_auc", "log_loss", "calibration"))
    return {
        "test_auc": _auc(logits, labels),
        "log_loss": float(np.mean(np.logaddexp(0, logits) - labels * logits)),
        "calibration": float(special.expit(logits).mean() / labels.mean()) if labels.any() else None,
    }


def _measured(leak: Leak) -> dict[str, float | None]:
    return {name: value if np.isfinite(value) else None for name, value in asdict(leak).items()}


def result_document(
    terms: Terms,
    columns: Sequence[str],
    scores: HeldOutLogits,
    leaks: Mapping[str, Leak],
    statement: PrivacyStatement,
) -> dict[str, Any]:
    utility, privacy = _utility(scores), statement.to_dict()
    leak_auc = {name: leak.auc for name, leak in leaks.items()}
    trial = {
        "seed": terms.seed or 0,
        "utility": {**utility, "validation_auc": None, "best_epoch": terms.epochs},
        "leaks": {name: _measured(leak) for name, leak in leaks.items()},
        "canary_leaks": {},
        "leak_by_epoch": [],
        "norm_histograms": {},
    }
    run = {
        "guard": terms.guard_name,
        **utility,
        "shareable_auc": _auc(scores.shareable_logits.astype(np.float64), scores.labels),
        "gain_kept": None,
        "leak_auc": leak_auc,
        "canary_auc": {},
        "worst_leak": max(
            (auc for name, auc in leak_auc.items() if name not in EMBEDDING_ATTACKS), default=None
        ),
        "worst_canary_leak": None,
        "margins": {
            **dict.fromkeys([*utility, "gain_kept"]),
            "leak_auc": dict.fromkeys(leaks),
            "canary_auc": {},
        },
        "trials": [trial],
        "privacy": privacy,
    }
    settings = {
        "epochs": terms.epochs,
        "batch_size": terms.batch_size,
        "seeds": [] if terms.seed is None else [terms.seed],
        "match": terms.match,
        "warm_start": terms.warm_start,
        "canary_share": 0.0,
        "max_leak": None,
        "attacked_rows": terms.watched_rows,
    }
    return {
        "source": terms.source,
        "synthetic": False,
        "partner_columns": [],
        "own_columns": list(columns),
        "settings": settings,
        "recommended": None,
        "runs": [run],
        "privacy": privacy,
    }
