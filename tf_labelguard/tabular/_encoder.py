"""Turns columns into model inputs, with statistics from the training rows only."""

import functools
import zlib
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field
from typing import Any, TypeAlias

import numpy as np

from tf_labelguard._base._errors import InputError
from tf_labelguard.tabular._table import Column, Table

_FORMAT = 1
_BUCKETS = 2**16
BOUND = 6.0
_MOST_KEPT_CELLS = 50_000_000
LARGEST = 1e150  # Keeps differences and ratios of float64 values finite.
Rows: TypeAlias = np.ndarray | slice


@dataclass(frozen=True, eq=False)
class Features:
    """Encoded rows, as a model takes them: standardised numbers, and indices into one embedding table."""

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
        spread = max(float(np.median(np.abs(known[known != centre] - centre))), 1 / LARGEST)
        tamed = np.arcsinh((known - centre) / spread)
        return cls(centre, spread, float(tamed.mean()), float(tamed.std()) or np.inf, flags_missing)

    def transform(self, values: np.ndarray) -> list[np.ndarray]:
        tamed = np.arcsinh((_widen(values) - self.centre) / self.spread)
        scaled = np.nan_to_num(np.clip((tamed - self.mean) / self.deviation, -BOUND, BOUND))
        return [scaled, np.isnan(values)] if self.flags_missing else [scaled]


@dataclass(frozen=True, eq=False)
class _Vocabulary:
    """One column's part of the embedding table. Row `offset` is for missing and unseen values."""

    offset: int
    size: int
    levels: tuple[str, ...] = field(repr=False)
    slots: np.ndarray = field(repr=False)  # Each level's row, and last that of a missing value.

    @classmethod
    def fit(cls, column: Column, rows: np.ndarray, offset: int, most: int | None) -> "_Vocabulary":
        counts = np.bincount(column.values[rows].astype(np.intp) + 1)[1:]
        if most is not None:
            counts[np.argsort(-counts, kind="stable")[most:]] = 0
        seen, slots = np.flatnonzero(counts), np.full(len(column.levels) + 1, offset, np.int32)
        if len(seen) > _BUCKETS:
            hashes = (zlib.crc32(column.levels[code].encode()) % _BUCKETS for code in seen.tolist())
            slots[seen] += 1 + np.fromiter(hashes, np.int32)
        else:
            slots[seen] += 1 + np.arange(len(seen))
        return cls(offset, 1 + min(len(seen), _BUCKETS), column.levels, slots)

    @functools.cached_property
    def rows(self) -> dict[str, int]:
        return {
            level: row
            for level, row in zip(self.levels, self.slots.tolist(), strict=False)
            if row != self.offset
        }

    def transform(self, column: Column, rows: Rows) -> np.ndarray:
        slots = self.slots
        if column.levels is not self.levels:
            known = self.rows
            slots = np.array(
                [*(known.get(level, self.offset) for level in column.levels), self.offset], np.int32
            )
        return slots[column.values[rows]]  # Missing is -1: the last entry.


class _OnDemand:
    """Stands in for a matrix too large to keep, and encodes the rows that are asked for."""

    def __init__(self, encode: Callable[[Rows], np.ndarray], rows: int) -> None:
        self._encode, self.shape = encode, (rows, encode(slice(0)).shape[1])

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Rows) -> np.ndarray:
        return self._encode(rows)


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

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON, from which `from_dict` makes an encoder with the same results."""
        scalers = {
            name: {**asdict(scaler), "deviation": None if scaler.deviation == np.inf else scaler.deviation}
            for name, scaler in self.scalers.items()
        }
        vocabularies = {
            name: {"offset": vocabulary.offset, "size": vocabulary.size, "rows": dict(vocabulary.rows)}
            for name, vocabulary in self.vocabularies.items()
        }
        # The order of the columns matters, and a JSON object need not keep it.
        return {
            "format": _FORMAT,
            "scalers": [{"name": name, **fields} for name, fields in scalers.items()],
            "vocabularies": [{"name": name, **fields} for name, fields in vocabularies.items()],
        }

    @classmethod
    def from_dict(cls, document: dict[str, Any]) -> "Encoder":
        if document["format"] != _FORMAT:
            raise InputError("This encoder is from a newer tf_labelguard. Upgrade the package.")
        scalers, vocabularies = {}, {}
        for fields in map(dict, document["scalers"]):
            name = fields.pop("name")
            scalers[name] = _Scaler(**{**fields, "deviation": fields["deviation"] or np.inf})
        for fields in document["vocabularies"]:
            offset, rows = fields["offset"], fields["rows"]
            slots = np.array([*rows.values(), offset], np.int32)
            vocabularies[fields["name"]] = _Vocabulary(offset, fields["size"], tuple(rows), slots)
        return cls(scalers, vocabularies)

    def transform(self, table: Table) -> Features:
        """Encodes every row of the table."""
        return Features(self._numeric(table, slice(None)), self._ids(table, slice(None)))

    def view(self, table: Table) -> Features:
        """As `transform`, but a large table's matrices can only be indexed by rows, and take no memory."""
        if table.rows * (len(self.scalers) + len(self.vocabularies)) <= _MOST_KEPT_CELLS:
            return self.transform(table)
        parts: list[Any] = [
            _OnDemand(functools.partial(f, table), table.rows) for f in (self._numeric, self._ids)
        ]
        return Features(*parts)

    def _numeric(self, table: Table, rows: Rows) -> np.ndarray:
        parts = [
            part.astype(np.float32)
            for name, scaler in self.scalers.items()
            for part in scaler.transform(_column(table, name, categorical=False).values[rows])
        ]
        return _matrix(parts, table, rows, np.float32)

    def _ids(self, table: Table, rows: Rows) -> np.ndarray:
        parts = [
            v.transform(_column(table, name, categorical=True), rows) for name, v in self.vocabularies.items()
        ]
        return _matrix(parts, table, rows, np.int32)


def _matrix(columns: list[np.ndarray], table: Table, rows: Rows, dtype: type) -> np.ndarray:
    return np.stack(columns, 1) if columns else np.empty((table.rows, 0), dtype)[rows]


def _widen(values: np.ndarray) -> np.ndarray:
    return np.clip(values.astype(np.float64), -LARGEST, LARGEST)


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
