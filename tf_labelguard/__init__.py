"""Keeps labels out of the gradients of split learning.

Names load on first use, so the solver, the attacks and `labelguard inspect` run without TensorFlow.
"""

import importlib
from typing import TYPE_CHECKING, Any

import wrapt

from tf_labelguard._solver import SumKLSolution, solve_sum_kl

if TYPE_CHECKING:
    from tf_labelguard import (
        attacks,
        audits,
        evaluate,
        guards,
        monitor,
        ops,
        parties,
        pooling,
        reference,
        serving,
        tiprdc,
    )
    from tf_labelguard.layers import (
        DebiasedCrossentropy,
        Guard,
        LabelDP,
        LeakageTap,
        MaxNormAlignment,
        NoiseGuard,
        PooledLabels,
        SumKLNoise,
        randomize_labels,
        with_labels,
    )
    from tf_labelguard.monitor import LeakageMonitor
    from tf_labelguard.parties import ActiveParty, PassiveParty
    from tf_labelguard.privacy import PrivacyStatement, pool_labels
    from tf_labelguard.split import SplitModel, protect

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
    "monitor",
    "ops",
    "parties",
    "pool_labels",
    "pooling",
    "protect",
    "randomize_labels",
    "reference",
    "serving",
    "solve_sum_kl",
    "tiprdc",
    "with_labels",
]
_PACKAGES = (
    "attacks",
    "audits",
    "evaluate",
    "guards",
    "keras2",  # Not in `__all__`, since it needs tf_keras.
    "monitor",
    "ops",
    "parties",
    "pooling",
    "reference",
    "serving",
    "tabular",
    "tiprdc",
)
_NOT_IN_LAYERS = {
    "ActiveParty": "parties",
    "LeakageMonitor": "monitor",
    "PassiveParty": "parties",
    "PrivacyStatement": "privacy",
    "SplitModel": "split",
    "pool_labels": "privacy",
    "protect": "split",
}


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return importlib.import_module(f"{__name__}.{name}")
    if name in __all__:
        package = _NOT_IN_LAYERS.get(name, "layers")
        return getattr(importlib.import_module(f"{__name__}.{package}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__


# `keras.saving.load_model` finds only registered classes, whichever package is imported first.
wrapt.register_post_import_hook(lambda _: importlib.import_module(f"{__name__}.split.internal"), "keras")
