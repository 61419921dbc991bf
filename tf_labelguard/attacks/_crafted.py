"""A partner who crafts its embeddings, to make the gradients of a few chosen rows stand out."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

from tf_labelguard._base import _checks
from tf_labelguard.attacks._attack import Batch, Scored
from tf_labelguard.attacks._history import RecentScores, Window
from tf_labelguard.attacks._leak import Leak, measure
from tf_labelguard.attacks._linalg import Compass, Matrix, dots, one_blas_thread, tame, unit

_TARGET_SHARES = {"constant_vectors": 0.03, "large_vector": 0.02, "noise_level": 0.0}
CRAFTED_ATTACKS = tuple(_TARGET_SHARES)
"""The names of the attacks that `crafted_leak` takes."""

_LARGE = 1000.0  # As a multiple of an honest embedding's length.
_LEAST_RATE = 0.05
_WIDEST = 512
_CANDIDATES = 5
_MEMORY = 0.9  # What each batch leaves of the earlier ones' directions, which move as the head trains.


def crafted_leak(
    attack: str,
    send: Callable[..., ArrayLike],
    batches: Iterable[Sequence[Any]],
    *,
    rate: float | None = None,
    seed: int = 0,
) -> Leak | None:
    """Plays a dishonest partner against your own head and guard, and returns the leak on its target rows.

    The targets' labels are drawn anew, so they are canaries. The result is None if they have one class.

    Args:
        attack: "constant_vectors" sends one vector for 3% of the rows and another for all the rest.
            "large_vector" sends the honest embeddings, but one very large vector for 2% of the rows.
            "noise_level" sends one honest vector for all rows but one, and reads that row's label from
            the size of the others' noise. It needs several hundred batches, which may be small.
        send: Called as `send(embeddings, labels, *rest)`, it returns the gradient that the partner gets.
            `ActiveParty.train_step` is such a function. It trains the head, so give it a copy.
        batches: Each is `(embeddings, labels, *rest)`, as an honest partner's step would be. The first
            is sent as it is. About 2,000 targets give an error near 0.015.
        rate: The share of positives among the targets. By default the batch's, and at least 0.05.
        seed: Fixes the vectors, the targets and their labels.

    Example:
        def send(embeddings, labels):  # A logistic head with no guard.
            return (1 / (1 + np.exp(-embeddings.mean(axis=1))) - labels)[:, None] * np.ones(8)

        rng = np.random.default_rng(0)
        batches = [(rng.normal(size=(1000, 8)), rng.random(1000) < 0.3)] * 10
        assert lg.attacks.crafted_leak("constant_vectors", send, batches).auc > 0.9
    """
    share = _TARGET_SHARES[_checks.choice("attack", attack, CRAFTED_ATTACKS)]
    if rate is not None:
        _checks.number("rate", rate, below=1)
    rng, reader = np.random.default_rng(seed), LevelAttack() if attack == "noise_level" else OutlierAttack()
    vectors: np.ndarray | None = None  # The common one and the targets', each with entries of about 1.
    for honest, given_labels, *rest in batches:
        embeddings, labels = np.array(honest), np.array(given_labels)
        truth = Batch(np.zeros(len(embeddings)), labels, embeddings=embeddings).labels
        if embeddings.dtype.kind in "biu":
            raise ValueError(f"embeddings has type {embeddings.dtype.name}. Give floats.")
        if len(truth) < 2:
            continue
        if vectors is None:
            gradients = _received(send(embeddings, labels, *rest), embeddings)
            vectors = rng.normal(size=(2, gradients.shape[1]))
            if attack == "noise_level":
                vectors[0] = embeddings[0].ravel()
            elif attack == "large_vector" and np.isfinite(gradients).all() and gradients.any():
                # The head reacts most along the gradients' top direction.
                vectors[1] = rng.choice([-1, 1]) * Matrix(tame(gradients)).top * np.sqrt(gradients.shape[1])
            continue
        targets = rng.permutation(len(truth)) < max(share * len(truth), 1)
        truth[targets] = rng.random(targets.sum()) < (rate or max(truth.mean(), _LEAST_RATE))
        one_hot = labels.shape[1:] == (2,)
        labels[...] = np.column_stack([~truth, truth]) if one_hot else truth.reshape(labels.shape)
        _craft(attack, embeddings, targets, vectors)
        reader.observe(_received(send(embeddings, labels, *rest), embeddings), truth, targets)
    return reader.result()


def _received(gradient: ArrayLike, embeddings: np.ndarray) -> np.ndarray:
    rows = np.asarray(gradient, np.float64)
    if rows.shape != embeddings.shape:
        raise ValueError(f"send must return the gradient, of shape {embeddings.shape}, not {rows.shape}.")
    return rows.reshape(len(rows), -1)


def _craft(attack: str, embeddings: np.ndarray, targets: np.ndarray, vectors: np.ndarray) -> None:
    """Overwrites rows in place."""
    common, special = vectors.reshape(2, *embeddings.shape[1:])
    if attack != "large_vector":
        embeddings[~targets] = common
    else:
        size = _LARGE * (np.sqrt(np.mean(np.square(embeddings, dtype=np.float64))) or 1.0)
        largest = np.finfo(np.float16).max if embeddings.dtype == np.float16 else np.inf
        special = np.clip(size * special, -largest, largest)
    embeddings[targets] = special


class LevelAttack:
    """Reads one marked row a batch from the other rows' noise, in its own step and the next.

    Each target is scored by the measure of that noise which has told the earlier targets' labels best.
    """

    def __init__(self) -> None:
        self._levels: list[np.ndarray] = []
        self._labels: list[bool] = []

    @one_blas_thread()
    def observe(self, gradients: np.ndarray, labels: np.ndarray, marked: np.ndarray) -> None:
        if np.isfinite(gradients).all():
            others = gradients[~marked]
            energy = np.sum(others**2)
            along = np.sum((others @ Matrix(tame(others)).top) ** 2)
            self._levels.append(np.log(np.maximum([along, energy - along], 1e-300)))
            self._labels.append(labels[marked][0])

    def result(self) -> Leak | None:
        if len(self._labels) < 4:
            return None
        levels, labels = np.array(self._levels), np.array(self._labels[1:-1])
        changes = np.diff(levels, axis=0)
        clues = np.hstack([levels[1:-1], changes[:-1], changes[1:]])
        ranks = stats.rankdata(clues, axis=0) / (len(clues) + 1) - 0.5
        agreement = ranks * (labels - labels.mean())[:, None]
        earlier = np.cumsum(agreement, axis=0) - agreement
        best = np.arange(len(labels)), np.abs(earlier).argmax(axis=1)
        return measure(ranks[best] * np.sign(earlier[best]), labels)


class OutlierAttack:
    """Reads the labels of marked rows, against the noise that the other rows show.

    Marked rows with one embedding share a Jacobian, so their gradients lie at two points of one line. Two
    attackers look for that line, and the stronger is reported. One takes the principal direction of each
    batch's marked rows, and knows no label. The other learns from the marked rows of earlier batches.
    """

    def __init__(self, window: Window | None = None) -> None:
        self._pools = [RecentScores(window, calibrated=calibrated) for calibrated in (False, True)]
        self._batches = 0
        self._start_learning(0)

    def _start_learning(self, width: int) -> None:
        self._compass = Compass()
        self._sum, self._contrast = np.zeros(width), np.zeros(width)
        self._gram, self._agreement = np.eye(_CANDIDATES), np.zeros(_CANDIDATES)

    @one_blas_thread()
    def observe(self, gradients: np.ndarray, labels: np.ndarray, marked: np.ndarray) -> None:
        if not marked.any() or marked.all() or not np.isfinite(gradients).all():
            return
        values = Matrix(tame(gradients)).narrowed(_WIDEST).values
        if values.shape[1] != len(self._sum):
            self._start_learning(values.shape[1])
        along, across = self._whitened(values[marked], Matrix(values[~marked]))
        truth = labels[marked]
        found = (_principal(np.column_stack([along, across])), self._blend(along, across, truth))
        for pool, scores in zip(self._pools, found, strict=True):
            pool.add(Scored(self._batches, scores, truth, np.zeros_like(truth), None))
        self._batches += 1

    def result(self) -> Leak | None:
        leaks = (pool.leak() for pool in self._pools)
        return max(filter(None, leaks), key=lambda leak: leak.auc, default=None)

    def _whitened(self, rows: np.ndarray, others: Matrix) -> tuple[np.ndarray, np.ndarray]:
        """The rows along the others' top direction and across it, each in units of the others' spread."""
        top = self._compass.align(others.top)
        energy, energy_along = np.mean(others.norms**2), np.mean((others.values @ top) ** 2)
        least = 1e-12 * max(energy, np.mean(rows**2)) or 1.0
        energy_across = (energy - energy_along) / max(others.width - 1, 1)
        along = rows @ top
        across = rows - np.outer(along, top)
        return along / np.sqrt(max(energy_along, least)), across / np.sqrt(max(energy_across, least))

    def _blend(self, along: np.ndarray, across: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """A few candidate scores, weighted by how well each told earlier labels. Then it learns these."""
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


def _principal(rows: np.ndarray) -> np.ndarray:
    """Turned so that the longer tail, where the rarer class lies, is positive."""
    centred = rows - rows.mean(axis=0)
    scores = centred @ Matrix(centred).top
    return scores if np.sum(scores**3) >= 0 else -scores
