"""Timing on a noisy machine: the contenders take turns, and ratios are taken within a turn."""

import time
from collections.abc import Callable, Mapping

import numpy as np


def take_turns(contenders: Mapping[str, Callable[[], object]], turns: int) -> dict[str, np.ndarray]:
    """Seconds for each call, after one call each to warm up."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(turns + 1):
        for name, run in contenders.items():
            start = time.perf_counter()
            run()
            seconds[name].append(time.perf_counter() - start)
    return {name: np.array(values[1:]) for name, values in seconds.items()}


def ratio(top: np.ndarray, bottom: np.ndarray) -> str:
    low, middle, high = np.quantile(top / bottom, [0.25, 0.5, 0.75])
    return f"{middle:.3f}x (quartiles {low:.3f} to {high:.3f})"
