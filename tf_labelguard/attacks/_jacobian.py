"""The learned Jacobian field: an attacker with no labels who fits how the head's slope varies by row."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tf_labelguard.attacks._attack import Attacker, Observation, Scored
from tf_labelguard.attacks._linalg import Matrix, divide, unit, whitener

_ROWS_PER_FIT = 24_000
_MOST_BATCHES_PER_FIT = 512
_WIDEST = 256
_GRADIENT_DIRECTIONS = 4
_EMBEDDING_DIRECTIONS = 6
_SIGNAL_ALONG = 0.03  # The label's share of the variance along the top direction, as sumKL leaves it.
_LARGEST_FIELD = 1.5


class _Rows(NamedTuple):
    """One batch, at unit variance along its top direction and across it."""

    along: np.ndarray
    across: np.ndarray
    embeddings: np.ndarray
    top: np.ndarray
    blank: Scored


class Jacobian(Attacker):
    """A row is `(p - y) J` plus noise, so its log-likelihood ratio is its whitened product with `J`.

    The mean of `J` is the batch's top direction. The rest is fitted as a linear function of the embedding.
    Rows are held back until there are enough for a fit, which also uses those of the fit before.
    """

    needs = ("embeddings",)
    calibrated = True

    def __init__(self, rng: np.random.Generator) -> None:
        super().__init__(rng)
        self._earlier: list[_Rows] = []
        self._held: list[_Rows] = []

    def observe(self, seen: Observation) -> list[Scored]:
        if len(seen.labels) < 2:
            return []
        gradients = seen.gradients.narrowed(_WIDEST)
        embeddings = Matrix(seen.embeddings).narrowed(_WIDEST).values
        top = self.compass.align(gradients.top)
        along = gradients.values @ top
        across = gradients.values - np.outer(along, top)
        centred = (values - values.mean(axis=0) for values in (along, across, embeddings))
        along, across, embeddings = ((values / (values.std() or 1.0)).astype("f4") for values in centred)
        self._held.append(_Rows(along, across, embeddings, top, seen.scored(along)))
        held_rows = sum(len(rows.along) for rows in self._held)
        if held_rows < _ROWS_PER_FIT and len(self._held) < _MOST_BATCHES_PER_FIT:
            return []
        scored = self.held_back()
        self._earlier, self._held = self._held, []
        return scored

    def held_back(self) -> list[Scored]:
        if not self._held:
            return []
        scores = _fitted_scores([*self._earlier, *self._held])[len(self._earlier) :]
        return [replace(rows.blank, scores=part) for rows, part in zip(self._held, scores, strict=True)]


def _fitted_scores(batches: list[_Rows]) -> list[np.ndarray]:
    along = np.concatenate([rows.along for rows in batches]).astype(np.float64)
    across = np.concatenate([rows.across for rows in batches])
    embeddings = np.concatenate([rows.embeddings for rows in batches])
    slopes = across @ _slope_directions(batches, across)
    slopes = (slopes @ whitener(slopes, damping=0, floor=1e-5)).astype(np.float64)
    context = embeddings @ whitener(embeddings, damping=0, floor=1e-5)[:, :_EMBEDDING_DIRECTIONS]
    products = (context[:, :, None] * slopes[:, None, :]).reshape(len(along), -1)
    scores = along + products @ _field(along, products)
    return np.split(scores / (scores.std() or 1.0), np.cumsum([len(rows.along) for rows in batches])[:-1])


def _slope_directions(batches: list[_Rows], across: np.ndarray) -> np.ndarray:
    """Where `J` varies. Under heavy noise the rows do not show it, but the batches' top directions wander
    there, since each is a mean of some `J`."""
    tops = np.array([rows.top for rows in batches])
    centre = unit(tops.mean(axis=0))
    wander = Matrix(tops - np.outer(tops @ centre, centre)).gram if len(tops) > 1 else 0
    return np.linalg.eigh(wander + Matrix(across).gram)[1][:, -_GRADIENT_DIRECTIONS:].astype(across.dtype)


def _field(along: np.ndarray, products: np.ndarray) -> np.ndarray:
    """The weight of each product. `along` and the true field share the factor `p - y`, so together they
    are the direction of most variance beyond the noise."""
    count = products.shape[1]
    shared = along @ products
    # How far the shared part stands above chance decides how much of the fit is kept.
    evidence = np.sum(divide(shared**2, along**2 @ products**2))
    if evidence <= count + np.sqrt(2 * count):
        return np.zeros(count)
    # Fourth moments are the noisier part, and count half.
    fourth_moments = (products.T @ products / len(along) - np.eye(count)) / 2
    excess = np.block([[_SIGNAL_ALONG, shared / len(along)], [shared[:, None] / len(along), fourth_moments]])
    top = np.linalg.eigh(excess)[1][:, -1]
    weights = top[1:] * np.sign(top[0]) / max(abs(top[0]), np.linalg.norm(top[1:]) / _LARGEST_FIELD)
    return weights * (1 - count / evidence)
