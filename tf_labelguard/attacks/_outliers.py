"""Attacks on the few rows of a batch that a partner has made unlike the others."""

import numpy as np

from tf_labelguard.attacks._attack import Scored
from tf_labelguard.attacks._leak import Leak
from tf_labelguard.attacks._linalg import Compass, Matrix, dots, one_blas_thread, tame, unit
from tf_labelguard.attacks._pool import ScorePool, Window

_WIDEST = 512
_CANDIDATES = 5
_MEMORY = 0.9  # What each batch leaves of the earlier ones' directions, which move as the head trains.


class OutlierAttack:
    """Reads the labels of marked rows, against the noise that the other rows show.

    Marked rows with one embedding share a Jacobian, so their gradients lie at two points of one line. Two
    attackers look for that line, and the stronger is reported. One takes the principal direction of each
    batch's marked rows, and knows no label. The other learns from the marked rows of earlier batches.
    """

    def __init__(self, window: Window | None = None) -> None:
        self._pools = [ScorePool(window, calibrated=calibrated) for calibrated in (False, True)]
        self._batches = 0
        self._learner: _ScoreBlend | None = None

    @one_blas_thread()
    def observe(self, gradients: np.ndarray, labels: np.ndarray, marked: np.ndarray) -> None:
        if not marked.any() or marked.all() or not np.isfinite(gradients).all():
            return
        values = Matrix(tame(gradients)).narrowed(_WIDEST).values
        if self._learner is None or self._learner.width != values.shape[1]:
            self._learner = _ScoreBlend(values.shape[1])
        along, across = self._learner.whitened(values[marked], Matrix(values[~marked]))
        truth = labels[marked]
        found = (_principal(np.column_stack([along, across])), self._learner.score(along, across, truth))
        for pool, scores in zip(self._pools, found, strict=True):
            pool.add(Scored(self._batches, scores, truth, np.zeros_like(truth), None))
        self._batches += 1

    def result(self) -> Leak | None:
        leaks = (pool.leak([], canaries=False, since=0) for pool in self._pools)
        return max(filter(None, leaks), key=lambda leak: leak.auc, default=None)


def _principal(rows: np.ndarray) -> np.ndarray:
    """Turned so that the longer tail, where the rarer class lies, is positive."""
    centred = rows - rows.mean(axis=0)
    scores = centred @ Matrix(centred).top
    return scores if np.sum(scores**3) >= 0 else -scores


class _ScoreBlend:
    """A few candidate scores, weighted by how well each has told the labels so far."""

    def __init__(self, width: int) -> None:
        self.width = width
        self._compass = Compass()
        self._sum, self._contrast = np.zeros(width), np.zeros(width)
        self._gram, self._agreement = np.eye(_CANDIDATES), np.zeros(_CANDIDATES)

    def whitened(self, rows: np.ndarray, others: Matrix) -> tuple[np.ndarray, np.ndarray]:
        """The rows along the others' top direction and across it, each in units of the others' spread."""
        top = self._compass.align(others.top)
        energy, energy_along = np.mean(others.norms**2), np.mean((others.values @ top) ** 2)
        least = 1e-12 * max(energy, np.mean(rows**2)) or 1.0
        energy_across = (energy - energy_along) / max(self.width - 1, 1)
        along = rows @ top
        across = rows - np.outer(along, top)
        return along / np.sqrt(max(energy_along, least)), across / np.sqrt(max(energy_across, least))

    def score(self, along: np.ndarray, across: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Scores the rows by what earlier batches taught, and only then learns their labels."""
        # The marked rows' mean lies on their line too. Each row is compared with the mean of the others.
        means = [memory * self._sum + across.sum(axis=0) - across for memory in (0, _MEMORY)]
        on_means = [dots(across, Matrix(mean).units) for mean in means]
        lengths = np.linalg.norm(across, axis=1)
        candidates = np.column_stack([along, lengths, across @ unit(self._contrast), *on_means])
        candidates -= candidates.mean(axis=0)
        candidates /= np.maximum(candidates.std(axis=0), 1.0)
        scores = candidates @ np.linalg.solve(self._gram, self._agreement)
        centred_labels = labels - labels.mean()
        self._gram += candidates.T @ candidates
        self._agreement += centred_labels @ candidates
        self._sum = _MEMORY * self._sum + across.sum(axis=0)
        self._contrast = _MEMORY * self._contrast + centred_labels @ across
        return scores
