"""What the monitor knows about one cut, over all replicas."""

import math
from collections import deque
from dataclasses import replace

import numpy as np

from tf_labelguard._base._compat import under_xla
from tf_labelguard.attacks import AttackSuite, Batch, Leak
from tf_labelguard.attacks._attack import ScoreFunction
from tf_labelguard.attacks._auc import chance_level
from tf_labelguard.attacks._crafted import OutlierAttack
from tf_labelguard.attacks._history import Window
from tf_labelguard.attacks._leak import FIGURES
from tf_labelguard.guards._guard import Guard
from tf_labelguard.guards._step_parts import Crossing
from tf_labelguard.monitor._recorder import SAMPLE_ROWS, Counts, Recorder
from tf_labelguard.monitor._report import Report
from tf_labelguard.ops._cell import PerReplica

CRAFTED = "crafted"  # The attack on rows that the partner's embeddings single out.
_WIDEST = 256  # Wider rows are projected to this, which bounds the attacks' cost.

_LEAST_SAMPLE_ROWS = 1024
_MOST_INTERVALS = 4096


class Cut:
    """Gathers the counts and samples of one cut's recorders, and attacks the samples."""

    def __init__(
        self, guard: Guard, names: list[str], custom: dict[str, ScoreFunction], window: Window
    ) -> None:
        self.guard, self._window = guard, window
        rows, per_class = window
        self._suite = AttackSuite(names, custom=custom, window=rows, per_class=per_class, widest=_WIDEST)
        self._outliers = OutlierAttack(window)
        self._recorders = PerReplica()
        self._intervals: deque[np.ndarray] = deque(maxlen=_MOST_INTERVALS)
        self._total = np.zeros(len(Counts._fields))
        self.rows_wanted = self.rows_since_report = 0
        self._path = ""
        self.sampled_by_class = np.zeros(2, np.int64)
        # The latest figures of the sampled rows. A report's norm attack has the AUC and counts of all rows.
        self.sampled: dict[str, Leak] = {}

    def record(self, crossing: Crossing) -> None:
        kind = (under_xla(), crossing.path, crossing.sent.dtype, crossing.sent.shape[1])
        self._recorders.get(kind, lambda: Recorder(crossing)).record(crossing)

    def sample(self) -> None:
        """Takes the counts, and attacks the latest batch. The replicas' shards are joined into one."""
        interval, self.rows_wanted = np.zeros_like(self._total), 0
        shards: dict[int, list[list[np.ndarray]]] = {}
        for recorder in self._recorders.values():
            counts = recorder.take_counts()
            if not Counts(*counts).batches:
                continue
            self._path = recorder.path
            interval += counts
            if shard := recorder.latest_sample():
                shards.setdefault(shard[0].shape[1], []).append(shard)
        if interval.any():
            self._total += interval
            self._intervals.append(interval)
        for same_width in shards.values():
            self._attack(*(np.concatenate(part)[:SAMPLE_ROWS] for part in zip(*same_width, strict=True)))

    def read(self, step: int) -> Report:
        self.rows_since_report = 0
        counts, total, self.sampled = self._pooled(), Counts(*self._total), self._suite.results()
        if crafted := self._outliers.result():
            self.sampled.setdefault(CRAFTED, crafted)
        leaks = dict(self.sampled)
        if norm_auc := _folded(counts.sent_clear_margin, counts.sent_faint_margin, counts.sent_pairs):
            leaks["norm"] = _over_all_rows(self.sampled.get("norm"), norm_auc, counts)
        statement = self.guard.privacy_statement()
        is_proven = self.guard.has_proof and self.guard.enabled
        if is_proven:
            leaks = {name: replace(leak, epsilon_lower=math.nan) for name, leak in leaks.items()}
        return Report(
            step=step,
            leaks=leaks,
            clean_norm_auc=_folded(counts.clean_clear_margin, counts.clean_faint_margin, counts.clean_pairs),
            noise_power=counts.noise_power / counts.with_power if counts.with_power else None,
            sum_kl=counts.sum_kl / counts.with_sum_kl if counts.with_sum_kl else None,
            fallback_batches=round(total.fallbacks),
            crafted_batches=round(total.crafted_batches),
            batches=round(total.batches),
            path=self._path,
            includes_features=is_proven,
            proven_auc=statement.max_auc if is_proven else None,
            epsilon=statement.epsilon,
            total_sum_kl=statement.sum_kl,
        )

    def _attack(self, *sample: np.ndarray) -> None:
        embeddings, clean, sent, labels, marks = sample
        batch = Batch(sent, labels, clean=clean, embeddings=embeddings)
        self._suite.observe(batch)
        self._outliers.observe(batch.gradients, batch.labels, marks == 1)
        self.sampled_by_class += np.bincount(batch.labels, minlength=2)
        self.rows_since_report += len(batch.labels)
        # The residual attack needs several rows for each column.
        self.rows_wanted = max(_LEAST_SAMPLE_ROWS, 7 * min(batch.gradients.shape[1], _WIDEST))

    def _pooled(self) -> Counts:
        """The newest counts that fill the window, and more while a class is rare."""
        total = np.zeros_like(self._total)
        for interval in reversed(self._intervals):
            total += interval
            counts = Counts(*total)
            rarer = min(counts.positives, counts.rows - counts.positives)
            if counts.rows >= self._window.rows and rarer >= self._window.per_class:
                break
        return Counts(*total.tolist())


def _folded(clear_margin: float, faint_margin: float, pairs: float) -> float | None:
    return min(0.5 + (clear_margin + abs(faint_margin)) / pairs, 1.0) if pairs else None


def _over_all_rows(sampled: Leak | None, auc: float, counts: Counts) -> Leak:
    """The norm attack's exact AUC. Its other figures are known only for the sampled rows."""
    positives, negatives = round(counts.positives), round(counts.rows - counts.positives)
    rates = {figure: getattr(sampled, figure, math.nan) for figure in FIGURES if figure != "auc"}
    chance = chance_level(positives, negatives)
    return Leak(auc, chance=chance, positives=positives, negatives=negatives, **rates)
