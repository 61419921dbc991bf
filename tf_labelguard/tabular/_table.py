"""The one table type: named Arrow columns, which NumPy code reads as codes and floats."""

import difflib
import functools
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tf_labelguard._base._errors import InputError

Kind = Literal["numeric", "categorical", "time"]


def is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def is_text(kind: pa.DataType) -> bool:
    return pa.types.is_string(kind) or pa.types.is_large_string(kind)


def in_seconds(times: pa.Array) -> pa.Array:
    """Arrow's dates and times as seconds since 1970."""
    microseconds = times.cast(pa.timestamp("us"), safe=False).cast(pa.int64())
    return pc.divide(microseconds.cast(pa.float64(), safe=False), 1e6)


@dataclass(frozen=True, eq=False)
class Column:
    """One value for each row. `array` holds them exactly as they came, and `values` as NumPy takes them."""

    kind: Kind
    array: pa.Array = field(repr=False)

    @classmethod
    def from_arrow(cls, array: pa.Array) -> "Column":
        if is_text(array.type) or pa.types.is_binary(array.type) or pa.types.is_dictionary(array.type):
            return cls("categorical", array)
        return cls("time" if pa.types.is_temporal(array.type) else "numeric", array)

    @classmethod
    def from_numbers(cls, values: np.ndarray, kind: Kind = "numeric") -> "Column":
        """NaN and infinities are missing. Times are seconds since 1970."""
        return cls(kind, pa.array(_floats(values, kind)))

    @classmethod
    def from_codes(cls, codes: np.ndarray, levels: Iterable[str]) -> "Column":
        """`codes` are indices into `levels`, and -1 where a value is missing."""
        names = levels if isinstance(levels, pa.Array) else pa.array(levels, pa.large_string())
        indices = pa.array(codes.astype(np.min_scalar_type(-len(names) - 1)), mask=codes < 0)
        return cls("categorical", pa.DictionaryArray.from_arrays(indices, names))

    @functools.cached_property
    def values(self) -> np.ndarray:
        """Indices into `levels`, with -1 for missing; or floats, with NaN. Times are seconds since 1970."""
        if self.kind == "categorical":
            return np.asarray(self._dictionary.indices.fill_null(-1))
        numbers = in_seconds(self.array) if pa.types.is_temporal(self.array.type) else self.array
        return _floats(np.asarray(numbers.cast(pa.float64(), safe=False)), self.kind)

    @functools.cached_property
    def levels(self) -> tuple[str, ...]:
        """The distinct values of a categorical column."""
        return tuple(np.asarray(self._dictionary.dictionary)) if self.kind == "categorical" else ()

    @functools.cached_property
    def _dictionary(self) -> pa.DictionaryArray:
        """Plain text gets its levels in sorted order, so that they do not depend on the order of the rows."""
        if pa.types.is_dictionary(self.array.type):
            return self.array
        texts = self.array.cast(pa.large_string())
        levels = pc.unique(texts).drop_null().sort()
        return pa.DictionaryArray.from_arrays(pc.index_in(texts, levels), levels)

    def compact(self) -> "Column":
        """The same `values` and `levels` in less memory."""
        if self.kind == "categorical":
            return Column.from_codes(self.values, self._dictionary.dictionary)
        return Column.from_numbers(self.values, self.kind)

    def take(self, rows: np.ndarray) -> "Column":
        return Column(self.kind, self.array.take(rows))

    @property
    def missing(self) -> np.ndarray:
        return self.values < 0 if self.kind == "categorical" else np.isnan(self.values)

    @property
    def distinct(self) -> int:
        return len(self.levels) if self.kind == "categorical" else len(np.unique(self.values[~self.missing]))


def _floats(numbers: np.ndarray, kind: Kind) -> np.ndarray:
    """NaN for what is not finite. Amounts are float32 where that loses nothing."""
    wide = np.where(np.isfinite(numbers), numbers, np.nan)
    with np.errstate(over="ignore"):
        narrow = wide.astype(np.float32)
    return narrow if kind == "numeric" and np.array_equal(narrow, wide, equal_nan=True) else wide


@dataclass(frozen=True, eq=False)
class Table:
    """A whole file, a sample or a batch: columns in file order, with notes on how the file was read.

    Columns of lists stand apart in `lists`, because only `model_inputs` reads them. If the rows are a
    sample, `sampled_from` is the number that it was drawn from.
    """

    rows: int
    columns: dict[str, Column]
    notes: list[str] = field(default_factory=list)
    dropped: tuple[str, ...] = ()
    lists: dict[str, pa.Array] = field(default_factory=dict, repr=False)
    sampled_from: int | None = None

    @classmethod
    def from_arrow(cls, rows: pa.RecordBatch | pa.Table) -> "Table":
        """Text is categorical, dates are times, and the rest is numeric. A batch's values are not copied."""
        arrays = {
            name: array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
            for name, array in zip(rows.schema.names, rows.columns, strict=True)
        }
        lists = {name: array for name, array in arrays.items() if is_list(array.type)}
        columns = {name: Column.from_arrow(array) for name, array in arrays.items() if name not in lists}
        return cls(rows.num_rows, columns, lists=lists)

    def require(self, names: str | Iterable[str], setting: str) -> None:
        """Refuses a name that is not in `columns`. The message says that it came from `setting`."""
        names = [names] if isinstance(names, str) else list(names)
        if lists := [name for name in names if name in self.lists]:
            raise InputError(
                f"{setting} names the column {lists[0]!r}, which holds lists. Only a model of your own "
                "reads those. Name a column with one value a row."
            )
        require_names(names, self.columns, setting, self.dropped)

    def take(self, rows: np.ndarray) -> "Table":
        """The rows with these indices."""
        columns = {name: column.take(rows) for name, column in self.columns.items()}
        lists = {name: values.take(rows) for name, values in self.lists.items()}
        return replace(self, rows=len(rows), columns=columns, lists=lists)


def require_names(
    names: Iterable[str], known: Collection[str], setting: str, dropped: Collection[str] = ()
) -> None:
    for name in names:
        if name in dropped:
            raise InputError(f"{setting} names the column {name!r}, which `drop` removes. Choose one.")
        if name not in known:
            folded = {other.casefold(): other for other in known}
            close = difflib.get_close_matches(name.casefold(), folded, n=1)
            hint = f"Did you mean {folded[close[0]]!r}? " if close else ""
            raise InputError(
                f"{setting}: there is no column {name!r}. {hint}The columns are {listing(known)}."
            )


def require_complete(what: str, missing: int, rows: int) -> None:
    if missing:
        raise InputError(
            f"{what} is missing in {missing:,} of {rows:,} rows. Fill it in or remove those rows."
        )


def listing(texts: Collection[str], limit: int = 25) -> str:
    """Quotes text from a file for a message, with control characters escaped."""
    shown = ", ".join(repr(text if len(text) <= 40 else text[:37] + "...") for text in list(texts)[:limit])
    return shown if len(texts) <= limit else f"{shown} and {len(texts) - limit:,} more"


def printable(text: str) -> str:
    """Spells out control characters, so that text from a file stays text in a terminal."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def time_order(table: Table, name: str) -> np.ndarray:
    """Row indices, oldest first. Rows with equal times keep their file order."""
    table.require([name], "`time`")
    column = table.columns[name]
    if column.kind == "categorical":
        raise InputError(
            f"`time`: the column {name!r} is categorical. "
            "Name a column of numbers, or of dates such as 2024-12-31 23:59:00."
        )
    require_complete(f"`time`: the column {name!r}", int(column.missing.sum()), table.rows)
    return np.argsort(column.values, kind="stable")


def split_rows(order: np.ndarray) -> list[np.ndarray]:
    """The first 70% to train on, 10% to choose settings on, and 20% to test on."""
    return np.split(order, [round(len(order) * 0.7), round(len(order) * 0.8)])


def raw_columns(table: Table, names: Sequence[str], rows: np.ndarray) -> dict[str, np.ndarray]:
    """These rows as a caller would send them: text, with "" for missing, and floats, with NaN."""
    raw = {}
    for name in names:
        column = table.columns[name]
        values = column.values[rows]
        if column.kind == "categorical":
            values = np.array([*column.levels, ""], object)[values]
        raw[name] = values
    return raw


def describe_columns(table: Table) -> Iterator[list[str]]:
    """Each column's name, kind, distinct values, missing values and range."""
    for name, column in table.columns.items():
        has_range = column.kind != "categorical" and not column.missing.all()
        ends = [np.nanmin(column.values), np.nanmax(column.values)] if has_range else []
        texts = [
            str(np.datetime64(int(x // 86400), "D")) if column.kind == "time" else f"{x:.6g}" for x in ends
        ]
        yield [name, column.kind, f"{column.distinct:,}", f"{column.missing.sum():,}", " to ".join(texts)]
    for name, values in table.lists.items():
        lengths = values.value_lengths().fill_null(0).to_numpy()
        yield [name, "list", "", f"{values.null_count:,}", f"{lengths.min()} to {lengths.max()} long"]
