"""Raw columns as small whole numbers: a category's level, or a number's bin. 0 is missing, rare or unseen."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import tensorflow as tf
from numpy.typing import ArrayLike

from tf_labelguard._base._errors import InputError
from tf_labelguard.ops._inputs import require
from tf_labelguard.serving._protocol import OWN_MESSAGE
from tf_labelguard.serving._table_inputs import CategoryLookup
from tf_labelguard.tabular import Column, Table
from tf_labelguard.tabular._spellings import _MISSING_WORDS, category_text

_BINS = 16
_MOST_LEVELS = 100
_LEAST_LEVEL_ROWS = 5


@dataclass(frozen=True)
class Coding:
    """How one column is coded. Text has `levels`, and numbers have the `edges` between their bins.

    Numbers that only name classes have their `values` too.
    """

    name: str
    levels: Sequence[str] | None = None
    edges: Sequence[float] = ()
    values: Sequence[float] = ()

    @property
    def size(self) -> int:
        return 2 + len(self.edges) if self.levels is None else 1 + len(self.levels)

    @classmethod
    def of_feature(cls, name: str, column: Column) -> "Coding":
        known = column.values[~column.missing]
        values, counts = np.unique(known, return_counts=True)
        if column.kind != "categorical":
            return cls(name, edges=_edges_between(values, _bins(counts)))
        commonest = np.argsort(-counts, kind="stable")[:_MOST_LEVELS]
        return cls(name, [column.levels[values[at]] for at in commonest if counts[at] >= _LEAST_LEVEL_ROWS])

    @classmethod
    def of_attribute(cls, name: str, column: Column, classes: np.ndarray) -> "Coding":
        """A coding that is fine enough to tell each row's class."""
        values, first_rows = np.unique(column.values[~column.missing], return_index=True)
        if column.kind == "categorical":
            return cls(name, [column.levels[value] for value in values])
        edges = _edges_between(values, own := classes[~column.missing][first_rows])
        return cls(name, edges=edges, values=values.tolist() if len(set(own)) == len(values) else ())

    def encode(self, column: Column) -> np.ndarray:
        if self.levels is None:
            return np.where(column.missing, 0, 1 + np.searchsorted(self.edges, column.values, "right"))
        codes = {level: code for code, level in enumerate(self.levels, 1)}
        return np.asarray(np.array([*(codes.get(level, 0) for level in column.levels), 0])[column.values])

    def positions(self) -> np.ndarray:
        """Where each code lies, from -1 to 1. Categories and a missing number lie at 0."""
        ordered = self.levels is None and len(self.edges) > 0
        return np.append(0, np.linspace(-1, 1, self.size - 1)) if ordered else np.zeros(self.size)


def as_table(columns: Mapping[str, ArrayLike]) -> Table:
    """A caller's arrays, read as a file's columns would be."""
    read = {name: as_column(name, values) for name, values in columns.items()}
    if len(lengths := {len(column.values) for column in read.values()}) != 1:
        raise InputError("The columns must all have the same number of rows.")
    return Table(lengths.pop(), read)


def as_column(name: str, values: ArrayLike) -> Column:
    cells = np.asarray(values) if hasattr(values, "dtype") else np.array(values, object)
    if cells.ndim != 1 or cells.dtype.kind in "Mm":
        raise InputError(f"The column {name!r} must hold one number or text a row, and times as seconds.")
    listed = cells.tolist() if cells.dtype.kind in "OUS" else []
    if not any(isinstance(cell, str | bytes) for cell in listed):
        return Column.from_numbers(cells.astype(np.float64))
    texts = [x.decode() if isinstance(x, bytes) else "" if x is None else str(x) for x in listed]
    cleaned = {text: category_text(text) or None for text in set(texts)}
    return Column.from_arrow(pa.array([cleaned[text] for text in texts], pa.large_string()))


def _bins(counts: np.ndarray) -> np.ndarray:
    """Each sorted value's quantile bin. A very common value, such as a gain of 0, uses only one."""
    if len(counts) <= _BINS:
        return np.arange(len(counts))
    weights = counts.astype(float)
    for _ in range(4 * _BINS):
        weights = np.minimum(counts, weights.sum() / _BINS)
    return np.asarray((np.cumsum(weights) - weights / 2) / weights.sum() * _BINS).astype(int)


def _edges_between(values: np.ndarray, groups: np.ndarray) -> list[float]:
    halves = values.astype(np.float64) / 2
    return [float(edge) for edge in (halves[:-1] + halves[1:])[np.diff(groups) != 0]]


class Coder(tf.Module):
    """`Coding.encode` in stock ops. It refuses an attribute's unseen value, which is likely misspelt."""

    def __init__(self, features: Sequence[Coding], attributes: Sequence[Coding] = ()) -> None:
        super().__init__()
        codings = [*features, *attributes]
        self._attributes = {coding.name: np.array(coding.values, np.float32) for coding in attributes}
        self._texts = tuple(coding.name for coding in codings if coding.levels is not None)
        self._edges = {c.name: np.array(c.edges, np.float64) for c in codings if c.levels is None}
        levels = [coding.levels for coding in codings if coding.levels is not None]
        missing = dict.fromkeys(_MISSING_WORDS, 0)
        vocabularies = [missing | {level: code for code, level in enumerate(each, 1)} for each in levels]
        self._lookup = CategoryLookup(vocabularies) if vocabularies else None

    def __call__(self, columns: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        for name in (*self._texts, *self._edges):
            kind, x = "text" if name in self._texts else "numbers", columns.get(name)
            if x is None or x.shape.rank != 1 or (x.dtype == tf.string) != (kind == "text"):
                raise ValueError(f"The input {name!r} must be {kind} of shape (rows,).")
        codes = {}
        if self._lookup is not None:
            found = self._lookup([columns[name] for name in self._texts])
            codes = dict(zip(self._texts, tf.unstack(found, axis=1), strict=True))
        for name, edges in self._edges.items():
            values = tf.cast(columns[name], tf.float64)
            bins = 1 + tf.reduce_sum(tf.cast(values[:, None] >= edges, tf.int64), 1)
            codes[name] = bins * tf.cast(tf.math.is_finite(values), tf.int64)
        for name, seen in self._attributes.items():
            known = codes[name] >= 0
            if len(seen):
                is_seen = tf.reduce_any(tf.cast(columns[name], tf.float32)[:, None] == seen, 1)
                known = is_seen | (codes[name] == 0)
            require(
                tf.reduce_all(known),
                f"{OWN_MESSAGE}The private column {name!r} holds a value that training never saw. Check its "
                "spelling, or send it as missing, which gives features that are of no use to a task.",
            )
        return {name: tf.maximum(found, 0) for name, found in codes.items()}
