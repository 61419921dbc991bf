"""Turns columns into model inputs, with statistics from the training rows only."""

import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from tf_labelguard._errors import InputError
from tf_labelguard.tabular._table import Column, Table

_BUCKETS = 2**16
BOUND = 6.0
_LARGEST = 1e150  # Keeps differences and ratios of float64 values finite.


@dataclass(frozen=True, eq=False)
class Features:
    numeric: np.ndarray  # float32 [rows, k], finite and within ±6.
    ids: np.ndarray  # int32 [rows, m], rows of one embedding table.


@dataclass(frozen=True)
class _Scaler:
    """Standardises asinh((x - centre) / spread): linear near the median, logarithmic in the tails."""

    centre: float
    spread: float
    mean: float
    deviation: float  # Infinite for a column that never varied, which then encodes as 0.
    flags_missing: bool

    @classmethod
    def fit(cls, values: np.ndarray) -> "_Scaler":
        known = _widen(values[~np.isnan(values)])
        flags_missing = len(known) < len(values)
        if not len(known) or known.min() == known.max():
            return cls(0.0, 1.0, 0.0, np.inf, flags_missing)
        centre = float(np.median(known))
        spread = max(float(np.median(np.abs(known[known != centre] - centre))), 1 / _LARGEST)
        tamed = np.arcsinh((known - centre) / spread)
        return cls(centre, spread, float(tamed.mean()), float(tamed.std()) or np.inf, flags_missing)

    def transform(self, values: np.ndarray) -> list[np.ndarray]:
        tamed = np.arcsinh((_widen(values) - self.centre) / self.spread)
        scaled = np.nan_to_num(np.clip((tamed - self.mean) / self.deviation, -BOUND, BOUND))
        return [scaled, np.isnan(values)] if self.flags_missing else [scaled]


@dataclass(frozen=True)
class _Vocabulary:
    """One column's part of the embedding table. Row `offset` is for missing and unseen values."""

    offset: int
    size: int
    rows: dict[str, int] = field(repr=False)

    @classmethod
    def fit(cls, column: Column, rows: np.ndarray, offset: int, most: int | None) -> "_Vocabulary":
        counts = np.bincount(column.values[rows].astype(np.intp) + 1)[1:]
        if most is not None:
            counts[np.argsort(-counts, kind="stable")[most:]] = 0
        seen = [column.levels[code] for code in np.flatnonzero(counts).tolist()]
        hashed = len(seen) > _BUCKETS
        slots = (zlib.crc32(level.encode()) % _BUCKETS for level in seen) if hashed else range(len(seen))
        lookup = {level: offset + 1 + slot for level, slot in zip(seen, slots, strict=True)}
        return cls(offset, 1 + min(len(seen), _BUCKETS), lookup)

    def transform(self, column: Column) -> np.ndarray:
        lookup = [self.rows.get(level, self.offset) for level in column.levels]
        return np.array([*lookup, self.offset], np.int32)[column.values]  # Missing is -1: the last entry.


class Encoder:
    """Made by `Encoder.fit`. It encodes any table that has the same columns."""

    def __init__(self, scalers: dict[str, _Scaler], vocabularies: dict[str, _Vocabulary]) -> None:
        self.scalers, self.vocabularies = scalers, vocabularies
        self.vocabulary_size = sum(vocabulary.size for vocabulary in vocabularies.values())

    @classmethod
    def fit(
        cls, table: Table, names: Iterable[str], rows: np.ndarray, *, most_levels: int | None = None
    ) -> "Encoder":
        """Learns the columns `names` from the row indices `rows`, and from no other row.

        With `most_levels`, only that many of a column's commonest values are told apart.
        """
        names = list(dict.fromkeys(names))
        table.require(names, "features")
        scalers, vocabularies, offset = {}, {}, 0
        for name in names:
            column = table.columns[name]
            if column.kind == "categorical":
                vocabularies[name] = _Vocabulary.fit(column, rows, offset, most_levels)
                offset += vocabularies[name].size
            else:
                scalers[name] = _Scaler.fit(column.values[rows])
        return cls(scalers, vocabularies)

    def transform(self, table: Table) -> Features:
        width = sum(1 + scaler.flags_missing for scaler in self.scalers.values())
        numeric = np.empty((table.rows, width), np.float32)
        parts = (
            part
            for name, scaler in self.scalers.items()
            for part in scaler.transform(_column(table, name, categorical=False).values)
        )
        for index, part in enumerate(parts):
            numeric[:, index] = part
        ids = np.empty((table.rows, len(self.vocabularies)), np.int32)
        for index, (name, vocabulary) in enumerate(self.vocabularies.items()):
            ids[:, index] = vocabulary.transform(_column(table, name, categorical=True))
        return Features(numeric, ids)


def _widen(values: np.ndarray) -> np.ndarray:
    return np.clip(values.astype(np.float64), -_LARGEST, _LARGEST)


def _column(table: Table, name: str, *, categorical: bool) -> Column:
    table.require([name], "features")
    column = table.columns[name]
    if (column.kind == "categorical") == categorical:
        return column
    if column.missing.all():  # An empty column has no kind of its own.
        return (
            Column.from_codes(np.full(table.rows, -1), ())
            if categorical
            else Column.from_numbers(np.full(table.rows, np.nan))
        )
    raise InputError(
        f"The column {name!r} is {column.kind} here, but was not in the training data. "
        "Name it in --categorical for both files."
    )
