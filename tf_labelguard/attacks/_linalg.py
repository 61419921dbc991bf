"""Linear algebra that the attacks share, and the one thread that it runs on."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, cached_property, lru_cache

import numpy as np
from scipy import linalg, sparse
from threadpoolctl import ThreadpoolController

_POWER_STEPS = 16
_POWER_TOLERANCE = 1e-5
_blas_limited = threading.Lock()


@cache
def thread_pools(api: str) -> ThreadpoolController:
    """The pools of the libraries that were loaded at the first call. Finding them is slow."""
    return ThreadpoolController().select(user_api=api)


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """Idle BLAS workers spin. Beside training, that slows both it and the attacks several times over."""
    with ExitStack() as stack:
        # The limit is process-wide, so of overlapping callers only the first sets and restores it.
        if _blas_limited.acquire(blocking=False):
            stack.callback(_blas_limited.release)
            stack.enter_context(thread_pools("blas").limit(limits=1))
        yield


class Matrix:
    """A matrix with its lengths, Gram matrix and singular directions, each computed at most once."""

    def __init__(self, values: np.ndarray) -> None:
        self.values = values
        self.width = values.shape[1]

    def narrowed(self, widest: int | None) -> "Matrix":
        """At most `widest` columns, by a fixed projection that keeps lengths and angles on average."""
        if widest is None or self.width <= widest:
            return self
        return Matrix(self.values @ _count_sketch(self.width, widest))

    @cached_property
    def norms(self) -> np.ndarray:
        return np.linalg.norm(self.values, axis=1)

    @cached_property
    def units(self) -> np.ndarray:
        return divide(self.values, self.norms[:, None])

    @cached_property
    def gram(self) -> np.ndarray:
        """Scaled to unit trace, so that batches of any scale can be added."""
        gram = self.values.T @ self.values
        return gram / (np.trace(gram) or 1.0)

    @cached_property
    def spectrum(self) -> tuple[np.ndarray, np.ndarray]:
        """The Gram matrix's eigenvalues, rising, and its eigenvectors as columns."""
        return np.linalg.eigh(self.gram)

    @cached_property
    def top(self) -> np.ndarray:
        """The top right singular vector, of arbitrary sign."""
        if "spectrum" in vars(self):
            return self.spectrum[1][:, -1]
        if (dominant := self._dominant()) is not None:
            return dominant
        if len(self.values) < self.width:
            return unit(Matrix(self.values.T).top @ self.values)
        last = self.width - 1
        vectors = linalg.eigh(self.gram, subset_by_index=(last, last), check_finite=False)[1]
        # LAPACK may return nothing when the top eigenvalue is repeated.
        return (vectors if vectors.size else self.spectrum[1])[:, -1]

    def _dominant(self) -> np.ndarray | None:
        """Power iteration, which beats forming the Gram matrix when one direction stands out."""
        vector, last_move = unit(np.cos(np.arange(len(self.values))) @ self.values), np.inf
        for step in range(_POWER_STEPS):
            moved = unit(unit(self.values @ vector) @ self.values)
            vector, move = moved, float(np.linalg.norm(moved - vector))
            if not vector.any() or (step > 2 and move > last_move / 2):
                break
            if move < _POWER_TOLERANCE:
                return vector
            last_move = move
        return None


@lru_cache(maxsize=8)
def _count_sketch(width: int, columns: int) -> sparse.csr_array:
    """Adds each column to one of fewer, with a random sign. It costs one pass over the rows."""
    rng = np.random.default_rng(0)
    targets, signs = rng.permutation(width) % columns, rng.choice([-1.0, 1.0], width)
    return sparse.csr_array((signs, (np.arange(width), targets)), (width, columns))


class Compass:
    """Gives each direction in a sequence the sign that agrees with those before it."""

    _heading: np.ndarray | None = None

    def align(self, direction: np.ndarray) -> np.ndarray:
        # A running mean, so that one odd batch does not reverse all that follow.
        heading = direction if self._heading is None else self._heading
        if direction @ heading < 0:
            direction = -direction
        self._heading = 0.8 * heading + 0.2 * direction
        return direction


def unit(vector: np.ndarray) -> np.ndarray:
    return vector / (np.linalg.norm(vector) or 1.0)


def divide(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """Division that leaves the numerator as it is where the denominator is zero."""
    return numerator / np.where(denominator == 0, 1.0, denominator)


def dots(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", left, right)


def tame(values: np.ndarray) -> np.ndarray:
    """Rescales by a power of two, which is exact, where squares might leave float64's range."""
    exponent = np.frexp(max(values.max(), -values.min()))[1]
    return np.ldexp(values, -exponent) if abs(exponent) > 200 else values


def whitener(values: np.ndarray, *, damping: float, floor: float = 1e-12) -> np.ndarray:
    """Principal axes, strongest first, scaled to unit variance; those far below the mean are damped."""
    energies, axes = np.linalg.eigh(values.T @ values / len(values))
    live = energies > floor * energies.max(initial=0)  # The others hold only rounding.
    mean_energy = energies.sum() / max(len(energies), 1)
    return (axes[:, live] / np.sqrt(energies[live] + damping * mean_energy))[:, ::-1]
