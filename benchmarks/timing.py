"""Timing on a noisy machine: the contenders take short turns, and ratios are taken within a round."""

import time
from collections.abc import Callable, Mapping

import numpy as np
from scipy import stats


def take_turns(
    contenders: Mapping[str, Callable[[], object]], turns: int, clock: Callable[[], float] = time.perf_counter
) -> dict[str, np.ndarray]:
    """Seconds for each call, after one call each to warm up."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(turns + 1):
        for name, run in contenders.items():
            start = clock()
            run()
            seconds[name].append(clock() - start)
    return {name: np.array(values[1:]) for name, values in seconds.items()}


def ratio(top: np.ndarray, bottom: np.ndarray) -> str:
    """The median over rounds, with its 95% interval."""
    ratios = np.sort(top / bottom)
    outside = max(int(stats.binom.ppf(0.025, len(ratios), 0.5)) - 1, 0)
    digits = 1 if ratios[len(ratios) // 2] > 5 else 2
    low, middle, high = (
        f"{x:.{digits}f}" for x in (ratios[outside], np.median(ratios), ratios[-1 - outside])
    )
    return f"{middle} ({low} to {high})"
