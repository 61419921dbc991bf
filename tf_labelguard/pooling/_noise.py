"""The one place where true counts become private ones."""

import math
from collections.abc import Sequence

import numpy as np

# Counts are released as integers, in steps of 1 / GRID. A discrete Gaussian whose variance is greater by
# _ROUNDING squared is a continuous one that was then rounded at random, to within a factor of 1 + 1e-70.
# So the bounds of the continuous mechanism hold for it.
GRID = 1024
_ROUNDING = 3
_TOTAL_WEIGHT = 0.05
_LARGE_GROUP = 200
_CALL_SIZE = 2**16


def column_weights(sizes: Sequence[int], rows: float) -> list[float]:
    """Large groups drown their noise anyway, so a column of few tokens gets less of the sumKL."""
    return [min(1.0, math.sqrt(_LARGE_GROUP * size / rows)) for size in sizes]


def variances(sum_kl: float, weights: Sequence[float]) -> list[float]:
    """The noise on each column's counts, and last on the total.

    One label, or all of one user's, move each by at most 1, so the sumKL is the sum of their inverses.
    """
    shares = [*weights, _TOTAL_WEIGHT * sum(weights) / len(weights)]
    return [sum(shares) / (share * sum_kl) for share in shares]


def add_noise(exact: np.ndarray, variance: float, seeded: np.random.Generator | None) -> np.ndarray:
    """Adds OpenDP's exact discrete Gaussian noise to counts that are in steps of 1 / GRID."""
    scale = math.sqrt(variance * GRID**2 + _ROUNDING**2)
    if seeded is not None:
        return exact + np.rint(seeded.normal(0, scale, len(exact))).astype(np.int64)
    # Not `opendp.prelude`, which takes seconds to load scikit-learn.
    from opendp import domains, measurements, metrics, mod

    mod.enable_features("contrib")
    space = domains.vector_domain(domains.atom_domain(T="i64")), metrics.l2_distance(T="f64")
    mechanism = measurements.make_gaussian(*space, scale=scale)
    starts = range(0, len(exact), _CALL_SIZE)
    return np.concatenate([np.array(mechanism(exact[i : i + _CALL_SIZE]), np.int64) for i in starts])
