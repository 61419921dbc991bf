"""The sumKL solver for plain numbers. It needs no TensorFlow."""

from dataclasses import dataclass

from tf_labelguard._base import _checks

DEFAULT_SUM_KL = 0.16


@dataclass(frozen=True)
class SumKLSolution:
    """Each class's noise variance along the gap between the class means, and in each other direction."""

    power: float
    sum_kl: float
    negative_along: float
    negative_across: float
    positive_along: float
    positive_across: float


def solve_sum_kl(
    *,
    negative_variance: float,
    positive_variance: float,
    dim: int,
    mean_gap_sq: float,
    positive_rate: float,
    sum_kl: float | None = None,
    power: float | None = None,
) -> SumKLSolution:
    """Finds the least noise that reaches `sum_kl`, or the least sumKL that `power` buys.

    Args:
        negative_variance: Mean variance per coordinate of the negatives' gradients.
        positive_variance: The same for the positives.
        dim: Width of the cut.
        mean_gap_sq: Squared distance between the two class means.
        positive_rate: Share of positives.
        sum_kl: Target for the symmetric KL divergence between the noisy classes; 0.16 by default.
        power: Expected squared length of a row's noise, in place of `sum_kl`.
    """
    from tf_labelguard import _core

    _checks.at_most_one(sum_kl=sum_kl, power=power)
    problem = (
        _checks.number("negative_variance", negative_variance, zero=True),
        _checks.number("positive_variance", positive_variance, zero=True),
        _checks.count("dim", dim),
        _checks.number("mean_gap_sq", mean_gap_sq, zero=True),
        _checks.number("positive_rate", positive_rate, below=1),
    )
    if power is not None:
        return SumKLSolution(*_core.solve(*problem, 0, _checks.number("power", power, zero=True)))
    target = _checks.number("sum_kl", DEFAULT_SUM_KL if sum_kl is None else sum_kl)
    return SumKLSolution(*_core.solve(*problem, target, 0))
