"""What an attack is given and what it gives back. Messages name shapes and types, never values."""

import hashlib
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike

from tf_labelguard.attacks._linalg import Compass, Matrix, tame

ScoreFunction = Callable[[np.ndarray, np.ndarray | None], ArrayLike]


class Batch:
    """What was sent in one step, and what the auditor knows about it. The arrays are copied.

    Args:
        gradients: The gradient that was sent, one row per example, of any rank and float type.
        labels: 0 and 1, shaped `(n,)`, `(n, 1)` or one-hot `(n, 2)`.
        clean: The gradient before the guard.
        embeddings: What the partner sent forward.
        ids: Integers or strings that name each example across epochs.
        canaries: True where the label is an independent random draw.
        if_negative: The unguarded gradient that each row would have with label 0.
        if_positive: The same with label 1.
    """

    def __init__(
        self,
        gradients: ArrayLike,
        labels: ArrayLike,
        *,
        clean: ArrayLike | None = None,
        embeddings: ArrayLike | None = None,
        ids: ArrayLike | None = None,
        canaries: ArrayLike | None = None,
        if_negative: ArrayLike | None = None,
        if_positive: ArrayLike | None = None,
    ) -> None:
        if (if_negative is None) != (if_positive is None):
            raise ValueError("if_negative and if_positive go together. Give both or neither.")
        self.gradients = _matrix("gradients", gradients)
        rows, width = self.gradients.shape
        self.labels = _flags("labels", labels, rows, one_hot=True)
        self.clean = None if clean is None else _matrix("clean", clean, rows, width)
        self.embeddings = None if embeddings is None else _matrix("embeddings", embeddings, rows)
        self.ids = None if ids is None else _ids(ids, rows)
        self.canaries = None if canaries is None else _flags("canaries", canaries, rows)
        self.if_negative = None if if_negative is None else _matrix("if_negative", if_negative, rows, width)
        self.if_positive = None if if_positive is None else _matrix("if_positive", if_positive, rows, width)


def arrays_of(batch: Batch) -> dict[str, np.ndarray]:
    """The arrays that were given, by name."""
    return {name: array for name, array in vars(batch).items() if array is not None}


def is_finite(batch: Batch) -> bool:
    return all(np.isfinite(array).all() for array in arrays_of(batch).values())


def _array(name: str, value: ArrayLike, rows: int | None) -> np.ndarray:
    try:
        array = np.asarray(value)
    except (TypeError, ValueError):
        raise ValueError(f"{name} is not a rectangular array. Give rows of equal length.") from None
    if array.ndim == 0:
        raise ValueError(f"{name} is a single value. Give an array with one row per example.")
    if rows is not None and len(array) != rows:
        raise ValueError(f"{name} has {len(array)} rows and gradients has {rows}. Give one per example.")
    return array


def _real(name: str, value: ArrayLike, rows: int | None) -> np.ndarray:
    array = _array(name, value, rows)
    # can_cast also admits bfloat16, whose kind is not "f".
    if not np.can_cast(array.dtype, np.float64, "same_kind"):
        raise ValueError(f"{name} has type {array.dtype.name}. Give real numbers.")
    return array.astype(np.float64, order="C")


def _matrix(name: str, value: ArrayLike, rows: int | None = None, width: int | None = None) -> np.ndarray:
    array = _real(name, value, rows)
    found = int(np.prod(array.shape[1:]))
    if found == 0:
        raise ValueError(f"{name} has shape {array.shape}. Give at least one value per row.")
    if width is not None and found != width:
        raise ValueError(f"{name} has {found} values a row and gradients has {width}. Give the same shape.")
    matrix = array.reshape(len(array), found)
    matrix.flags.writeable = False
    return matrix


def _flags(name: str, value: ArrayLike, rows: int, *, one_hot: bool = False) -> np.ndarray:
    array = _real(name, value, rows)
    if not ((array == 0) | (array == 1)).all():
        raise ValueError(f"{name} holds values other than 0 and 1. Convert -1/+1, soft or missing values.")
    if array.shape[1:] in ((), (1,)):
        return array.reshape(rows) == 1
    if one_hot and array.shape[1:] == (2,):
        if not (array.sum(axis=1) == 1).all():
            raise ValueError(f"{name} has two columns but is not one-hot. Give one binary label per row.")
        return array[:, 1] == 1
    shapes = "(n,), (n, 1) or one-hot (n, 2)" if one_hot else "(n,) or (n, 1)"
    raise ValueError(f"{name} has shape {array.shape}. Give {shapes}.")


def _ids(value: ArrayLike, rows: int) -> np.ndarray:
    array = _array("ids", value, rows)
    if array.shape[1:] not in ((), (1,)):
        raise ValueError(f"ids has shape {array.shape}. Give (n,) or (n, 1).")
    array = array.reshape(rows)
    if array.dtype.kind in "iu" or rows == 0:
        return array.astype(np.uint64)
    if array.dtype.kind not in "OSUT":
        raise ValueError(f"ids has type {array.dtype.name}. Give integers or strings.")
    texts = (item if isinstance(item, bytes) else str(item).encode() for item in array.tolist())
    return np.frombuffer(b"".join(hashlib.blake2b(text, digest_size=8).digest() for text in texts), np.uint64)


class Observation:
    """A finite, non-empty batch at its place in the stream, with the work that attacks share."""

    def __init__(self, batch: Batch, index: int, widest: int | None, wanted_by: Collection[str]) -> None:
        self.batch, self.labels = batch, batch.labels
        self._index, self._widest, self._wanted_by = index, widest, wanted_by
        self.canaries = np.zeros_like(batch.labels) if batch.canaries is None else batch.canaries
        self.whole_gradients = Matrix(tame(batch.gradients))
        self.gradients = self.whole_gradients.narrowed(widest)

    @cached_property
    def embeddings(self) -> np.ndarray:
        assert self.batch.embeddings is not None
        return self.narrow(self.batch.embeddings)

    def narrow(self, values: np.ndarray) -> np.ndarray:
        """Rows in the coordinates of `gradients`."""
        return Matrix(tame(values)).narrowed(self._widest).values

    def among(self, ids: np.ndarray) -> np.ndarray:
        """Marks the rows with one of these IDs; none if the batch has no IDs."""
        return np.zeros_like(self.labels) if self.batch.ids is None else np.isin(self.batch.ids, ids)

    def scored(self, scores: np.ndarray, *, known: np.ndarray | None = None) -> "Scored":
        """Pairs one score per row with the truth, leaving out rows whose labels the attacker was given."""
        keep = slice(None) if known is None else ~known
        ids = None if self.batch.ids is None else self.batch.ids[keep]
        return Scored(self._index, scores[keep], self.labels[keep], self.canaries[keep], ids, self._wanted_by)


@dataclass(frozen=True)
class Scored:
    """One attack's scores for rows of one batch."""

    batch: int
    scores: np.ndarray
    labels: np.ndarray
    canaries: np.ndarray
    ids: np.ndarray | None
    wanted_by: Collection[str] = ()  # The attacks that were asked to score this batch.
    canary_scores: np.ndarray | float = np.nan  # Calibrated, one per canary, if they are scored another way.


class Attacker:
    """An attacker with a memory. It sees batches of one width, in order."""

    needs: ClassVar[tuple[str, ...]] = ()  # The optional arrays of a Batch that it cannot do without.
    calibrated: ClassVar[bool] = False  # Whether scores compare across batches as they are.

    def __init__(self, rng: np.random.Generator) -> None:
        self.rng, self.compass = rng, Compass()

    def observe(self, seen: Observation) -> list[Scored]:
        """Final scores, for this batch or for earlier ones that were held back."""
        raise NotImplementedError

    def held_back(self) -> list[Scored]:
        """Provisional scores for the batches still held back."""
        return []


class Custom(Attacker):
    """A user's function, whose scores are checked."""

    def __init__(self, rng: np.random.Generator, name: str, function: ScoreFunction) -> None:
        super().__init__(rng)
        self._name, self._function = name, function

    def observe(self, seen: Observation) -> list[Scored]:
        rows = len(seen.labels)
        scores = np.asarray(self._function(seen.batch.gradients, seen.batch.embeddings))
        if scores.shape not in ((rows,), (rows, 1)):
            raise ValueError(f"The attack {self._name!r} must return one score per row, not {scores.shape}.")
        if not np.can_cast(scores.dtype, np.float64, "same_kind") or not np.isfinite(scores).all():
            raise ValueError(f"The attack {self._name!r} must return finite real numbers.")
        return [seen.scored(tame(scores.astype(np.float64).reshape(rows)))]
