"""The worst case: an attacker who knows both gradients that a row could have had, and the noise law."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tf_labelguard.attacks._attack import Attacker, Observation, Scored
from tf_labelguard.attacks._linalg import Matrix, divide, dots, tame, unit

_ROUNDING = 0.01  # Relative; above that of bfloat16.
_CERTAIN = 50.0
_FOLDS = 5
_POWER_STEPS = 4
_REMEMBERED_ROWS = 16
_CLIP_RADII = np.array([np.inf, *2 ** (np.arange(4, -11, -1) / 2)])  # In standard deviations of the noise.
_CLIP_EVIDENCE = 3.0  # The log-likelihood by which a clip must beat no clip.
_TINY = 1e-14  # A variance, in units of the candidates' mean squared distance.


class Informed(Attacker):
    """The log-likelihood ratio of the two candidates, with no prior.

    The noise law comes from what was sent less the true candidate. That takes labels, so each fold of a
    batch is scored with a law estimated from the other folds and from earlier batches.
    """

    needs = ("if_negative", "if_positive")
    calibrated = True

    def __init__(self, rng: np.random.Generator) -> None:
        super().__init__(rng)
        self._along, self._across = _NoiseLaw(), _NoiseLaw()

    def observe(self, seen: Observation) -> list[Scored]:
        batch = seen.batch
        assert batch.if_negative is not None and batch.if_positive is not None
        arrays = tame(np.stack([batch.gradients, batch.if_negative, batch.if_positive]))
        spans = Matrix(arrays[2] - arrays[1])
        scale = np.sqrt(np.mean(spans.norms**2)) or 1.0
        arrays /= scale
        sent, candidates = arrays[0], arrays[1:]  # The first axis of `candidates` is the label supposed.
        noise = sent - candidates
        distances = np.sqrt(np.einsum("kij,kij->ki", noise, noise))
        nearest = _CERTAIN * np.sign(distances[0] - distances[1])
        if (distances.min(axis=0) <= _ROUNDING * (spans.norms / scale + 1)).all():
            return [seen.scored(nearest)]
        if len(sent) < 2:
            return []
        position, energy = dots(sent, spans.units), dots(sent, sent)
        if (energy - position**2 <= _ROUNDING**2 * (energy + energy.mean())).all():
            centres = np.einsum("kij,ij->ki", candidates, spans.units)
            ratios = self._parallel(position, centres, seen.labels)
            untouched = distances.min(axis=0) < 1e-6 * distances.max(axis=0)  # Max-norm's longest row.
            return [seen.scored(np.where(untouched, nearest, ratios))]
        return [seen.scored(self._gaussian(sent, candidates, noise, seen.labels))]

    def _folds(self, rows: int) -> Iterator[np.ndarray]:
        folds = self.rng.permutation(rows) % _FOLDS
        return (folds == fold for fold in range(min(_FOLDS, rows)))

    def _gaussian(
        self, sent: np.ndarray, candidates: np.ndarray, noise: np.ndarray, labels: np.ndarray
    ) -> np.ndarray:
        """Per class, one variance along the class gap and one across it. Either part may be clipped."""
        energies, sizes, overlaps = (
            np.einsum("kij,kij->ki", *pair)
            for pair in ((noise, noise), (candidates, candidates), (noise, candidates))
        )
        true_noise, others = np.where(labels[:, None], noise[1], noise[0]), sent.shape[1] - 1
        ratios = np.empty(len(labels))
        for held in self._folds(len(labels)):
            # The guard's own gap is the noise's top direction, which the known rows' gap only comes near.
            axis = unit(np.where(held, 0, labels - labels[~held].mean() + 1e-6) @ sent)
            for _ in range(_POWER_STEPS):
                axis = unit(np.where(held, 0, true_noise @ axis) @ true_noise)
            centre = candidates @ axis
            offset = sent @ axis - centre
            along = _RowComponent(offset**2, np.abs(centre), offset * np.sign(centre), 1)
            lengths = np.sqrt(np.maximum(sizes - centre**2, 0))
            outward = divide(overlaps - offset * centre, lengths)
            across = _RowComponent(np.maximum(energies - offset**2, 0), lengths, outward, max(others, 1))
            fit = self._along.fit(along, labels, ~held) + others * self._across.fit(across, labels, ~held)
            ratios[held] = (fit[1] - fit[0])[held]
        self._along.remember(along, labels)
        self._across.remember(across, labels)
        return ratios

    def _parallel(self, position: np.ndarray, centres: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Noise on each row's own line, with variance `level * shape - deficit`; the likeliest law wins."""
        squares, own, flat = (position - centres) ** 2, centres**2, np.ones_like(centres)
        laws = (
            (flat, own),  # Max-norm, Algorithm 6: every row is raised to one expected energy.
            (flat * (centres[1] - centres[0]) ** 2, own),  # Algorithm 5: to a multiple of its Jacobian's.
            (own, 0 * own),  # A random factor.
            (flat, 0 * own),  # Added noise.
        )
        ratios = np.empty(len(labels))
        for held in self._folds(len(labels)):
            fits = []
            for shape, deficit in laws:
                levels = np.choose(labels, divide(squares + deficit, shape))[~held]
                prior = _REMEMBERED_ROWS * levels.mean()
                sums, counts = _by_class(levels, labels[~held])
                ceiling = shape * ((sums + prior) / (counts + _REMEMBERED_ROWS))[:, None]
                fits.append(_log_density(squares, np.maximum(ceiling - deficit, 0.05 * ceiling)))
            fit = max(fits, key=lambda each: np.choose(labels, each)[~held].sum())
            ratios[held] = (fit[1] - fit[0])[held]
        return ratios


class _RowComponent(NamedTuple):
    """The part of each row along the gap, or across it. The first axis is the label supposed."""

    squares: np.ndarray  # The squared distance between what was sent and the candidate.
    lengths: np.ndarray  # The candidate's.
    outward: np.ndarray  # How far what was sent lies beyond the candidate, in the candidate's direction.
    dimensions: int


class _NoiseLaw:
    """Learns the noise on one component: each class's variance, and any radius at which rows are clipped.

    Earlier batches lend their evidence of a clip, and the ratio of the variances for when a class is rare.
    """

    def __init__(self) -> None:
        self._evidence = np.zeros(len(_CLIP_RADII))
        self._relative, self._weight = np.ones(2), np.ones(2)
        self._squares = np.empty((2, 0))  # Of the last fit: the distances to the clipped candidates.

    def fit(self, part: _RowComponent, labels: np.ndarray, known: np.ndarray) -> np.ndarray:
        """The log-density, in each dimension, of each row under each label. The `known` rows give the law."""
        evidence, deviation = self._radii(part, labels, known)
        best = evidence.argmax() if evidence.max() > _CLIP_EVIDENCE else 0
        removed = np.maximum(part.lengths - _CLIP_RADII[best] * deviation, 0)
        self._squares = np.maximum(part.squares + removed * (2 * part.outward + removed), 0) / part.dimensions
        level, relative, _ = self._variances(np.choose(labels, self._squares)[known], labels[known])
        return _log_density(self._squares, level * relative[:, None])

    def remember(self, part: _RowComponent, labels: np.ndarray) -> None:
        """Learns from all rows of the batch that was last fitted."""
        self._evidence = self._radii(part, labels, np.ones_like(labels))[0]
        _, relative, weight = self._variances(np.choose(labels, self._squares), labels)
        self._relative = np.maximum(relative / relative.max(), 1e-6)
        self._weight = np.minimum(weight, _REMEMBERED_ROWS)

    def _radii(self, part: _RowComponent, labels: np.ndarray, known: np.ndarray) -> tuple[np.ndarray, float]:
        """The evidence for each radius, and the deviation of the noise, in which radii are measured."""
        squares, lengths, outward = (np.choose(labels, values)[known] for values in part[:3])
        variance = squares.mean() / part.dimensions + _TINY
        removed = np.maximum(lengths - _CLIP_RADII[:, None] * np.sqrt(variance), 0)
        gains = -np.sum(removed * (2 * outward + removed), axis=1) / (2 * variance)
        return self._evidence + gains, np.sqrt(variance)

    def _variances(self, squares: np.ndarray, labels: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        """A common level, each class's multiple of it, and how many rows each multiple rests on."""
        sums, counts = _by_class(squares, labels)
        level = sums.sum() / (counts @ self._relative) + _TINY
        weight = counts + self._weight
        return level, (sums / level + self._weight * self._relative) / weight, weight


def _by_class(values: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.bincount(labels, values, minlength=2), np.bincount(labels, minlength=2)


def _log_density(squares: np.ndarray, variance: np.ndarray) -> np.ndarray:
    variance = variance + _TINY
    return -0.5 * (squares / variance + np.log(variance))
