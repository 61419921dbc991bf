"""Which guards and strengths to try when the user names none."""

import math

DEFAULT_GUARDS = ("none", "frozen", "max-norm", "sum-kl-paper:0.16", "sum-kl:0.16", "label-dp:1")
POOLED = ("pooled:0.128", "pooled:0.758")  # Their bounds are AUC 0.60 and 0.731.
_COMMON_RATE = 0.05


def sweep(positive_rate: float) -> list[str]:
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
        *("none", "frozen", "max-norm", "sum-kl-paper:0.16"),
        *(f"isotropic:{power * scale}" for power in (25, 250, 2500)),
        *(f"sum-kl:{target}" for target in reversed(targets)),
        *(f"label-dp:{epsilon}" for epsilon in epsilons),
    ]
