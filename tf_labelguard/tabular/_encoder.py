"""Turns columns into model inputs, with statistics from one pass over the training rows."""

import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tf_labelguard._base._errors import InputError
from tf_labelguard.tabular._table import Column, Table, raw_columns

_FORMAT = 1
_BUCKETS = 2**16
_MOST_LEVELS = 2**18
_MOST_NUMBERS = 2**19
_LEAST_ROWS_OF_A_CODE = 2  # On average. Numbers that seldom repeat name nothing that a model could learn.
_DIGITS_OF_FLOAT32 = 7
BOUND = 6.0
LARGEST = 1e150  # Keeps differences and ratios of float64 values finite.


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

    def transform(self, values: np.ndarray) -> list[np.ndarray]:
        tamed = np.arcsinh((_widen(values) - self.centre) / self.spread)
        scaled = np.nan_to_num(np.clip((tamed - self.mean) / self.deviation, -BOUND, BOUND))
        return [scaled, np.isnan(values)] if self.flags_missing else [scaled]


@dataclass(frozen=True, eq=False)
class _Vocabulary:
    """One column's part of the embedding table. Row `offset` is for missing and unseen values."""

    offset: int
    size: int
    rows: dict[str, int] = field(repr=False)  # Of each level.

    @classmethod
    def of(cls, levels: Sequence[str], offset: int) -> "_Vocabulary":
        if len(levels) > _BUCKETS:
            rows = {level: offset + 1 + zlib.crc32(level.encode()) % _BUCKETS for level in levels}
        else:
            rows = {level: offset + 1 + place for place, level in enumerate(levels)}
        return cls(offset, 1 + min(len(levels), _BUCKETS), rows)

    def transform(self, column: Column) -> np.ndarray:
        rows = [self.rows.get(level, self.offset) for level in column.levels]
        return np.array([*rows, self.offset], np.int32)[column.values]  # Missing is -1: the last entry.


class _LevelCounts:
    """Counts a column's values. Whenever twice the limit has gathered, the rarest are forgotten."""

    def __init__(self) -> None:
        self._parts = [pa.table({"level": pa.array([], pa.large_string()), "rows": pa.array([], pa.int64())})]

    def add(self, column: Column) -> None:
        counts = pc.value_counts(column.array.drop_null())
        levels = counts.field("values").cast(pa.large_string())
        self._parts.append(pa.table({"level": levels, "rows": counts.field("counts")}))
        if sum(map(len, self._parts)) > 2 * _MOST_LEVELS:
            self._parts = [self.commonest(_MOST_LEVELS)]

    def commonest(self, most: int) -> pa.Table:
        totals = pa.concat_tables(self._parts).group_by("level").aggregate([("rows", "sum")])
        totals = pa.table({"level": totals["level"], "rows": totals["rows_sum"]})
        return totals.sort_by([("rows", "descending"), ("level", "ascending")]).slice(0, most)


class _NumberSample:
    """Keeps every value, or every second, fourth and so on, as keeps them within the limit."""

    def __init__(self) -> None:
        self._kept: list[np.ndarray] = []
        self._seen, self._stride, self._any_missing = 0, 1, False

    def add(self, column: Column) -> None:
        self._any_missing |= bool(column.missing.any())
        self._kept.append(column.values[-self._seen % self._stride :: self._stride].copy())
        self._seen += len(column.values)
        while self._seen > _MOST_NUMBERS * self._stride:
            self._kept, self._stride = [np.concatenate(self._kept)[::2].copy()], 2 * self._stride

    def scaler(self) -> _Scaler:
        values = np.concatenate(self._kept)
        known = _widen(values[~np.isnan(values)])
        if not len(known) or known.min() == known.max():
            return _Scaler(0.0, 1.0, 0.0, np.inf, self._any_missing)
        centre = float(np.median(known))
        spread = max(float(np.median(np.abs(known[known != centre] - centre))), 1 / LARGEST)
        tamed = np.arcsinh((known - centre) / spread)
        return _Scaler(centre, spread, float(tamed.mean()), float(tamed.std()) or np.inf, self._any_missing)


class Encoder:
    """Made by `Encoder.fit`. It encodes any table that has the same columns.

    A column of whole numbers that may be codes has both a scaler and a vocabulary.
    """

    def __init__(self, scalers: dict[str, _Scaler], vocabularies: dict[str, _Vocabulary]) -> None:
        self.scalers, self.vocabularies = scalers, vocabularies
        self.vocabulary_size = sum(vocabulary.size for vocabulary in vocabularies.values())

    @classmethod
    def fit(
        cls, table: Table, names: Iterable[str], rows: np.ndarray, *, most_levels: int = _MOST_LEVELS
    ) -> "Encoder":
        """Learns the columns `names` from the row indices `rows`, and from no other row."""
        return cls.fit_batches([table.take(rows)], names, most_levels=most_levels)

    @classmethod
    def fit_batches(
        cls,
        batches: Iterable[Table],
        names: Iterable[str],
        *,
        most_levels: int = _MOST_LEVELS,
        codes: bool = False,
    ) -> "Encoder":
        """Learns the columns `names` in one pass, in memory that does not follow the rows.

        Args:
            batches: The training rows. The same batches always give the same encoder.
            names: The columns.
            most_levels: Only so many of a column's commonest values are told apart.
            codes: Whether whole numbers that repeat are encoded as categories too, beside their amounts.
        """
        names = list(dict.fromkeys(names))
        counts = {name: _LevelCounts() for name in names}
        samples: dict[str, _NumberSample] = {}
        for batch in batches if names else ():
            batch.require(names, "features")
            for name in names:
                column = batch.columns[name]
                if column.kind == "categorical":
                    counts[name].add(column)
                    continue
                samples.setdefault(name, _NumberSample()).add(column)
                is_whole = column.kind == "numeric" and (_is_whole(column.values) | column.missing).all()
                if codes and name in counts and is_whole:
                    counts[name].add(_as_codes(column))
                else:
                    counts.pop(name, None)
        vocabularies, offset = {}, 0
        for name, counted in counts.items():
            found = counted.commonest(most_levels)
            # Two numbers are told apart as amounts already.
            may_be_codes = len(found) > 2 and found["rows"].to_numpy().mean() >= _LEAST_ROWS_OF_A_CODE
            if name not in samples or may_be_codes:
                vocabularies[name] = _Vocabulary.of(sorted(found["level"].to_pylist()), offset)
                offset += vocabularies[name].size
        return cls({name: sample.scaler() for name, sample in samples.items()}, vocabularies)

    @property
    def columns(self) -> list[str]:
        return list({**self.scalers, **self.vocabularies})

    @property
    def numeric_width(self) -> int:
        return sum(1 + scaler.flags_missing for scaler in self.scalers.values())

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON, from which `from_dict` makes an encoder with the same results."""
        # Lists, as the order of the columns matters, and a JSON object need not keep it.
        scalers = [
            {"name": name, **vars(each), "deviation": None if each.deviation == np.inf else each.deviation}
            for name, each in self.scalers.items()
        ]
        vocabularies = [{"name": name, **vars(each)} for name, each in self.vocabularies.items()]
        return {"format": _FORMAT, "scalers": scalers, "vocabularies": vocabularies}

    @classmethod
    def from_dict(cls, document: dict[str, Any]) -> "Encoder":
        if document["format"] != _FORMAT:
            raise InputError("This encoder is from a newer tf_labelguard. Upgrade the package.")
        scalers = {}
        for fields in map(dict, document["scalers"]):
            name = fields.pop("name")
            scalers[name] = _Scaler(**{**fields, "deviation": fields["deviation"] or np.inf})
        vocabularies = {
            fields["name"]: _Vocabulary(fields["offset"], fields["size"], fields["rows"])
            for fields in document["vocabularies"]
        }
        return cls(scalers, vocabularies)

    def transform(self, table: Table) -> Features:
        """Encodes every row of the table."""
        columns = self._in_fitted_kinds(table).columns
        numeric = [
            part.astype(np.float32)
            for name, scaler in self.scalers.items()
            for part in scaler.transform(columns[name].values)
        ]
        ids = [
            vocabulary.transform(_as_codes(columns[name]) if name in self.scalers else columns[name])
            for name, vocabulary in self.vocabularies.items()
        ]
        return Features(_matrix(numeric, table.rows, np.float32), _matrix(ids, table.rows, np.int32))

    def as_requested(self, table: Table) -> dict[str, np.ndarray]:
        """The columns as a request holds them: of their fitted kinds, and wide enough for every code."""
        raw = raw_columns(self._in_fitted_kinds(table), self.columns, np.arange(table.rows))
        for name in self.scalers.keys() & self.vocabularies.keys():
            if max(map(len, self.vocabularies[name].rows)) > _DIGITS_OF_FLOAT32:
                raw[name] = raw[name].astype(np.float64)
        return raw

    def _in_fitted_kinds(self, table: Table) -> Table:
        table.require(self.columns, "features")
        columns = {name: table.columns[name] for name in self.columns}
        for name, column in columns.items():
            if (column.kind != "categorical") == (name in self.scalers):
                continue
            if not column.missing.all():  # An empty column has no kind of its own.
                raise InputError(
                    f"The column {name!r} is {column.kind} here, but was not in the training data. "
                    "Name it in `categorical` for both files."
                )
            columns[name] = Column("numeric" if name in self.scalers else "categorical", pa.nulls(table.rows))
        return Table(table.rows, columns)


def _is_whole(values: np.ndarray) -> np.ndarray:
    return (values == np.trunc(values)) & (np.abs(values) < 2**53)


def _as_codes(column: Column) -> Column:
    """Whole numbers as categories, each named by its digits. Any other value is missing."""
    whole = _is_whole(column.values)
    numbers = pa.array(np.where(whole, column.values, 0).astype(np.int64), mask=~whole)
    return Column.from_arrow(numbers.cast(pa.large_string()))


def _matrix(columns: list[np.ndarray], rows: int, dtype: type) -> np.ndarray:
    return np.stack(columns, 1) if columns else np.empty((rows, 0), dtype)


def _widen(values: np.ndarray) -> np.ndarray:
    return np.clip(values.astype(np.float64), -LARGEST, LARGEST)
