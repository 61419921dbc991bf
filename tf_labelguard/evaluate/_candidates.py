"""Which guards to compare, and at which strengths."""

import math
from collections.abc import Sequence
from statistics import NormalDist

from tf_labelguard import guards
from tf_labelguard._base._errors import InputError

_YARDSTICKS = ("none", "frozen")
_USUAL_STRENGTHS = ("sum-kl:0.16", "label-dp:1", "pooled:0.758")
_USUAL_LIMITS = (0.7311, 0.75)  # The proofs of those strengths give AUC 0.731.
_MILDEST_LIMIT = 0.95
_COMMON_RATE = 0.05


def parse_guards(names: Sequence[str]) -> list[guards.GuardSpec]:
    if not names or not all(isinstance(name, str) for name in names):
        raise InputError(
            "Give the guards by name, such as ['none', 'label-dp:1'], since each run needs a new one. "
            "lg.guards.register names a guard of your own."
        )
    return [guards.parse(name) for name in dict.fromkeys(names)]


def with_yardsticks(named: Sequence[str]) -> list[guards.GuardSpec]:
    """The gain that a guard keeps is measured between no guard and no gradient."""
    parse_guards(named)
    return parse_guards([*named, *_YARDSTICKS])


def default_guards(max_leak: float | None, positive_rate: float, *, sweep: bool) -> list[guards.GuardSpec]:
    further = _sweep(positive_rate) if sweep else []
    return parse_guards([*_YARDSTICKS, "max-norm", *further, *_mildest_within(max_leak)])


def _mildest_within(limit: float | None) -> Sequence[str]:
    """The strengths whose stated bounds are just within the limit."""
    if limit is None or limit == 0.5 or _USUAL_LIMITS[0] <= limit <= _USUAL_LIMITS[1]:
        return _USUAL_STRENGTHS
    auc = min(limit, _MILDEST_LIMIT)
    strengths = {
        "sum-kl": (2 - math.sqrt(8 - 8 * auc)) ** 2,
        "label-dp": math.log(auc / (1 - auc)),
        "pooled": 2 * NormalDist().inv_cdf(auc) ** 2,
    }
    return [f"{name}:{0.99 * strength:.3g}" for name, strength in strengths.items()]  # Room to round up.


def _sweep(positive_rate: float) -> list[str]:
    """Strengths from safe to useful. The rarer the label, the less noise it takes to drown it."""
    rate = min(positive_rate, 1 - positive_rate)
    if rate >= _COMMON_RATE:
        epsilons, targets = [0.4, 1, 2], [0.04, 0.16, 0.64]
    else:
        # Beyond the log-odds, most rows that are reported positive are so: nothing is hidden.
        epsilons = [epsilon for epsilon in (1, 2, 4, 6) if epsilon <= math.log((1 - rate) / rate)]
        targets = [0.16, 0.64, 2.56, 10.24][: len(epsilons)]
    # Isotropic noise is a multiple of the mean row's power, of which a positive row has about 1 / rate.
    scale = 10 ** max(round(math.log10(0.1 / rate)), 0)
    return [
        "sum-kl-paper:0.16",
        *(f"isotropic:{power * scale}" for power in (25, 250, 2500)),
        *(f"sum-kl:{target}" for target in reversed(targets)),
        *(f"label-dp:{epsilon}" for epsilon in epsilons),
        "pooled:0.128",
    ]
