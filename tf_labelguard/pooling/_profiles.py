"""Describes each token by the tokens that it shares rows with, so that like tokens can share evidence.

Films that the same people watch are liked about as much, and so are the ads of one campaign. A token's
profile is its place along the leading directions in which the columns go together, as in correspondence
analysis. No label enters it.
"""

from collections.abc import Iterable

import numpy as np
from scipy import sparse

_DIRECTIONS = 24
_ITERATIONS = 6
_MOST_TOKENS = 2**16  # Of one column. Rarer tokens get no profile.
_MOST_CELLS = 2**22  # Of the rows that are held in memory.
_DAMPING = 20  # Rows added to each token. Without them, a few rare tokens would take all the directions.
# The places of a column's commonest tokens among all of its own, and a row of numbers for each.
Profiles = tuple[np.ndarray, np.ndarray]


def token_profiles(batches: Iterable[np.ndarray], rows: np.ndarray, columns: list[slice]) -> list[Profiles]:
    """The profiles of each column, from one pass over the rows.

    Args:
        batches: [rows, columns] indices into the tokens of all columns.
        rows: How many rows each token has.
        columns: Where each column's tokens lie.
    """
    common = [np.sort(np.argsort(-rows[k], kind="stable")[:_MOST_TOKENS]) for k in columns]
    chosen = np.concatenate([k.start + places for k, places in zip(columns, common, strict=True)])
    members = _membership(batches, len(rows), int(rows.sum()))[:, chosen]
    sizes = np.asarray(members.sum(axis=0)).ravel()
    scale = (sizes + _DAMPING)[:, None] ** -0.5
    ends = np.cumsum([len(places) for places in common])
    parts = [slice(end - len(places), end) for end, places in zip(ends, common, strict=True)]

    profiles = scale * np.random.default_rng(0).normal(size=(len(chosen), _DIRECTIONS))
    for _ in range(_ITERATIONS):
        for part in parts:
            profiles[part] = _whitened(profiles[part], sizes[part])
        of_other_columns = members.T @ (members @ profiles) - sizes[:, None] * profiles
        profiles = scale**2 * of_other_columns
    return [(places, _unit(profiles[k], sizes[k])) for places, k in zip(common, parts, strict=True)]


def _membership(batches: Iterable[np.ndarray], tokens: int, cells: int) -> sparse.csr_array:
    """Ones where a row has a token. Of many rows it takes an even sample."""
    stride, passed, sample = -(-cells // _MOST_CELLS), 0, []
    for batch in batches:
        sample.append(batch[-passed % stride :: stride].copy())  # A view would keep the whole batch.
        passed += len(batch)
    matrix = np.concatenate(sample)
    starts = np.arange(len(matrix) + 1) * matrix.shape[1]
    return sparse.csr_array((np.ones(matrix.size), matrix.ravel(), starts), (len(matrix), tokens))


def _centred(profiles: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    return profiles - sizes @ profiles / max(sizes.sum(), 1)


def _whitened(profiles: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Uncorrelated directions of equal spread. They are not rotated, so the columns stay aligned."""
    profiles = _centred(profiles, sizes)
    spreads, axes = np.linalg.eigh((profiles.T * (sizes + _DAMPING)) @ profiles)
    real = spreads > 1e-10 * spreads[-1] + 1e-20
    return profiles @ (axes[:, real] / np.sqrt(spreads[real])) @ axes[:, real].T


def _unit(profiles: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Scaled so that the average row's profile has length 1."""
    profiles = _centred(profiles, sizes)
    return profiles / np.sqrt(sizes @ np.square(profiles).sum(axis=1) / max(sizes.sum(), 1) + 1e-20)
