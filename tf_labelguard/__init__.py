"""Keeps labels out of the gradients of split learning.

Names load on first use, so the solver, the attacks and `labelguard inspect` run without TensorFlow.
"""

import importlib
from typing import TYPE_CHECKING, Any

import wrapt

from tf_labelguard._base._solver import SumKLSolution, solve_sum_kl

if TYPE_CHECKING:
    from tf_labelguard import (
        attacks,
        audits,
        evaluate,
        guards,
        migrations,
        monitor,
        ops,
        parties,
        pooling,
        privacy,
        reference,
        serving,
        tiprdc,
    )
    from tf_labelguard.guards._guard import Guard
    from tf_labelguard.guards._label_dp import LabelDP
    from tf_labelguard.guards._loss import with_labels
    from tf_labelguard.guards._max_norm import MaxNormAlignment
    from tf_labelguard.guards._noise_guard import NoiseGuard
    from tf_labelguard.guards._pipeline import DebiasedCrossentropy, randomize_labels
    from tf_labelguard.guards._pooled import PooledLabels
    from tf_labelguard.guards._sum_kl import SumKLNoise
    from tf_labelguard.guards._yardsticks import LeakageTap
    from tf_labelguard.monitor import LeakageMonitor
    from tf_labelguard.pooling import pool_labels
    from tf_labelguard.privacy import PrivacyStatement
    from tf_labelguard.split import ActiveParty, PassiveParty, SplitModel, protect

__all__ = [
    "ActiveParty",
    "DebiasedCrossentropy",
    "Guard",
    "LabelDP",
    "LeakageMonitor",
    "LeakageTap",
    "MaxNormAlignment",
    "NoiseGuard",
    "PassiveParty",
    "PooledLabels",
    "PrivacyStatement",
    "SplitModel",
    "SumKLNoise",
    "SumKLSolution",
    "attacks",
    "audits",
    "evaluate",
    "guards",
    "migrations",
    "monitor",
    "ops",
    "parties",
    "pool_labels",
    "pooling",
    "privacy",
    "protect",
    "randomize_labels",
    "reference",
    "serving",
    "solve_sum_kl",
    "tiprdc",
    "with_labels",
]
_MODULE_OF = {
    "ActiveParty": "split",
    "DebiasedCrossentropy": "guards._pipeline",
    "Guard": "guards._guard",
    "LabelDP": "guards._label_dp",
    "LeakageMonitor": "monitor",
    "LeakageTap": "guards._yardsticks",
    "MaxNormAlignment": "guards._max_norm",
    "NoiseGuard": "guards._noise_guard",
    "PassiveParty": "split",
    "PooledLabels": "guards._pooled",
    "PrivacyStatement": "privacy",
    "SplitModel": "split",
    "SumKLNoise": "guards._sum_kl",
    "pool_labels": "pooling",
    "protect": "split",
    "randomize_labels": "guards._pipeline",
    "with_labels": "guards._loss",
}


def __getattr__(name: str) -> Any:
    if name in _MODULE_OF:
        if _MODULE_OF[name] not in ("pooling", "privacy"):
            importlib.import_module("keras")  # First, because the hook below needs each module whole.
        return getattr(importlib.import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
    if name in (*__all__, "keras2", "tabular"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__


def _register_with_keras(_: Any) -> None:
    """`keras.saving.load_model` finds only registered classes, whichever package is imported first."""
    for module in _MODULE_OF.values():
        if module.startswith(("guards", "split")):
            importlib.import_module(f"{__name__}.{module}")


wrapt.register_post_import_hook(_register_with_keras, "keras")
