"""The time and peak memory of pooling generated rows with 8 tokens each: `pooling_speed.py [ROWS]`."""

import resource
import sys
import time
from collections.abc import Iterator

import numpy as np
from markdown_table import print_header, print_row
from scipy.special import expit

from tf_labelguard.pooling import Pool

ROWS = int(sys.argv[1]) if sys.argv[1:] else 10_000_000
BATCH = 100_000
TOKENS = np.array([1_000_000, 200_000, 50_000, 10_000, 1000, 200, 24, 4])


def batches() -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    rng = np.random.default_rng(0)
    effects = rng.normal(0, 0.4, TOKENS.sum())
    for start in range(0, ROWS, BATCH):
        groups = (TOKENS * rng.random((BATCH, 8)) ** 2).astype(np.int64) + np.cumsum(TOKENS) - TOKENS
        yield groups, rng.random(BATCH) < expit(effects[groups].sum(axis=1) - 4), start + np.arange(BATCH)


start = time.perf_counter()
labeller = Pool().soft_labeller(batches(), sum_kl=0.758)
for groups, _, _ in batches():
    labeller(groups)
usage = resource.getrusage(resource.RUSAGE_SELF)
seconds = time.perf_counter() - start, usage.ru_utime + usage.ru_stime
print_header("Rows", "Tokens", "Seconds", "Processor seconds", "Peak, GB")
counts = (f"{count:,.0f}" for count in (ROWS, sum(map(len, labeller.tokens)), *seconds))
print_row(*counts, f"{usage.ru_maxrss * 1024 / 1e9:.2f}")
