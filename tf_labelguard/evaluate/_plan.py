"""What a comparison will run: its settings, how many canaries, and which guards at which strengths."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist

from tf_labelguard import guards
from tf_labelguard._base._errors import InputError

MOST_ATTACKED_ROWS = 75_000
_HARMLESS_SHARE = 0.1  # Costs the model about 0.005 of AUC.
_LEAST_OF_RARER_CLASS = 150  # Gives an attack's AUC a standard error near 0.025.
_WANTED_OF_RARER_CLASS = 400
_LARGEST_SHARE = 0.5
_LARGEST_BOOST = 3.0  # With the largest share, this doubles the rarer class, so batches stay realistic.
_YARDSTICKS = ("none", "frozen")
_USUAL_STRENGTHS = ("sum-kl:0.16", "label-dp:1", "pooled:0.758")
_USUAL_LIMITS = (0.7311, 0.75)  # The proofs of those strengths give AUC 0.731.
_MILDEST_LIMIT = 0.95
_COMMON_RATE = 0.05


@dataclass(frozen=True)
class Settings:
    """How every guard is trained and attacked. Canaries are training rows with labels drawn at random."""

    epochs: int
    batch_size: int
    seeds: tuple[int, ...]
    canary_share: float = 0.0
    max_leak: float | None = None
    attacked_rows: int = MOST_ATTACKED_ROWS  # That the expensive attacks see, unless labels are rare.
    canary_boost: float = 1.0  # How many times likelier the rarer label is on a canary than on another row.
    separate_canary_run: bool = False  # So that the reported model has no canaries.
    all_attacks: bool = True

    def with_enough_canaries(self, training_rows: int, positive_rate: float) -> "Settings":
        """The fewest canaries that can measure a leak at this size and rate."""
        rarer_rate = min(positive_rate, 1 - positive_rate)
        rarer_rows = rarer_rate * training_rows
        if _HARMLESS_SHARE * rarer_rows >= _LEAST_OF_RARER_CLASS:
            return replace(self, canary_share=_HARMLESS_SHARE)
        share = min(_WANTED_OF_RARER_CLASS / rarer_rows, _LARGEST_SHARE)
        boost = min(_WANTED_OF_RARER_CLASS / (share * rarer_rows), _LARGEST_BOOST, 0.5 / rarer_rate)
        return replace(
            self, canary_share=round(share, 2), canary_boost=round(boost, 1), separate_canary_run=True
        )


def named_guards(names: Sequence[str]) -> list[guards.GuardSpec]:
    """With the yardsticks, since the gain that a guard keeps is measured between them."""
    if not names or not all(isinstance(name, str) for name in names):
        raise InputError(
            "Give the guards by name, such as ['none', 'label-dp:1'], since each run needs a new one. "
            "lg.guards.register names a guard of your own."
        )
    return [guards.parse(name) for name in dict.fromkeys([*names, *_YARDSTICKS])]


def default_guards(max_leak: float | None, positive_rate: float, *, sweep: bool) -> list[guards.GuardSpec]:
    further = _sweep(positive_rate) if sweep else []
    return named_guards([*_YARDSTICKS, "max-norm", *further, *_mildest_within(max_leak)])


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
