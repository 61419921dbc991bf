"""What the monitor knows about one cut, over all replicas."""

import math
from collections import deque
from dataclasses import replace

import numpy as np

from tf_labelguard.attacks import AttackSuite, Leak
from tf_labelguard.attacks.internal import chance_level
from tf_labelguard.layers.internal import Crossing
from tf_labelguard.monitor._recorder import Counts, Recorder
from tf_labelguard.monitor._report import Report
from tf_labelguard.ops.internal import PerReplica, under_xla

_LEAST_PER_CLASS = 100
_LEAST_SAMPLE_ROWS = 1024
_MOST_INTERVALS = 4096


class Cut:
    def __init__(self, suite: AttackSuite, window: int) -> None:
        self._suite, self._window = suite, window
        self._recorders = PerReplica()
        self._intervals: deque[np.ndarray] = deque(maxlen=_MOST_INTERVALS)
        self._total = np.zeros(len(Counts._fields))
        self._sampled_rows = 0
        self._path = ""

    def record(self, crossing: Crossing) -> None:
        kind = (under_xla(), crossing.path, crossing.sent.dtype, crossing.sent.shape[1])
        self._recorders.get(kind, lambda: Recorder(crossing)).record(crossing)

    def sample(self) -> bool:
        """Attacks each replica's latest batch. True once the sample is large enough to report on."""
        wanted = 0
        for recorder in self._recorders.values():
            counts = recorder.take_counts()
            if not Counts(*counts).batches:
                continue
            self._path = recorder.path
            self._total += counts
            self._intervals.append(counts)
            if batch := recorder.latest_batch():
                self._suite.observe(batch)
                self._sampled_rows += len(batch.labels)
                wanted = max(_LEAST_SAMPLE_ROWS, 7 * batch.gradients.shape[1])
        return self._sampled_rows >= wanted

    def report(self, step: int) -> Report:
        self._sampled_rows = 0
        counts, leaks = self._pooled(), self._suite.results()
        if exact := _norm_leak(counts.sent_wins, counts.sent_pairs, counts):
            rate = leaks["norm"].tpr_at_1pct_fpr if "norm" in leaks else math.nan
            leaks = {**leaks, "norm": replace(exact, tpr_at_1pct_fpr=rate)}
        clean = _norm_leak(counts.clean_wins, counts.clean_pairs, counts)
        return Report(
            step=step,
            leaks=leaks,
            clean_norm_auc=clean.auc if clean else None,
            noise_power=counts.noise_power / counts.with_power if counts.with_power else None,
            sum_kl=counts.sum_kl / counts.with_sum_kl if counts.with_sum_kl else None,
            fallback_batches=round(Counts(*self._total).fallbacks),
            batches=round(Counts(*self._total).batches),
            path=self._path,
        )

    def _pooled(self) -> Counts:
        """The newest counts that fill the window, and more while a class is rare."""
        replicas, total = len(self._recorders.values()), np.zeros_like(self._total)
        for taken, interval in enumerate(reversed(self._intervals), 1):
            total += interval
            counts = Counts(*total)
            rarer = min(counts.positives, counts.rows - counts.positives)
            if counts.rows >= self._window and rarer >= _LEAST_PER_CLASS and taken % replicas == 0:
                break
        return Counts(*total.tolist())


def _norm_leak(wins: float, pairs: float, counts: Counts) -> Leak | None:
    positives, negatives = round(counts.positives), round(counts.rows - counts.positives)
    if not pairs or not positives or not negatives:
        return None
    auc = max(wins, pairs - wins) / pairs
    return Leak(auc, math.nan, chance_level(positives, negatives), positives, negatives)
