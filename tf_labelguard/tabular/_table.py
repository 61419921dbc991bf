"""A table in memory: typed NumPy columns."""

import difflib
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from tf_labelguard._base._errors import InputError

Kind = Literal["numeric", "categorical", "time"]


@dataclass(frozen=True, eq=False)
class Column:
    """One column.

    Numeric and time columns hold floats, NaN where missing; times are seconds since 1970 in UTC.
    Categorical columns hold indices into `levels`, the distinct values as text, and -1 where missing.
    """

    kind: Kind
    values: np.ndarray = field(repr=False)
    levels: tuple[str, ...] = field(default=(), repr=False)

    @classmethod
    def from_numbers(cls, values: np.ndarray) -> "Column":
        """Stores float32 where that loses nothing. Infinities count as missing."""
        wide = np.where(np.isfinite(values), values, np.nan)
        with np.errstate(over="ignore"):
            narrow = wide.astype(np.float32)
        return cls("numeric", narrow if np.array_equal(narrow, wide, equal_nan=True) else wide)

    @classmethod
    def from_codes(cls, codes: np.ndarray, levels: Iterable[str]) -> "Column":
        """Stores the codes in the narrowest integer type that holds them."""
        names = tuple(levels)
        return cls("categorical", codes.astype(np.min_scalar_type(-len(names) - 1)), names)

    def take(self, rows: np.ndarray) -> "Column":
        """These rows, with the same `levels`."""
        return replace(self, values=self.values[rows])

    @property
    def missing(self) -> np.ndarray:
        return self.values < 0 if self.kind == "categorical" else np.isnan(self.values)

    @property
    def distinct(self) -> int:
        return len(self.levels) if self.kind == "categorical" else len(np.unique(self.values[~self.missing]))


@dataclass(frozen=True, eq=False)
class Table:
    """Columns in file order, with notes on how the file was read.

    Columns of lists stand apart in `lists`, as Arrow arrays, because only `model_inputs` reads them.
    If the rows are a sample, `sampled_from` is the number that it was drawn from.
    """

    rows: int
    columns: dict[str, Column]
    notes: list[str] = field(default_factory=list)
    dropped: tuple[str, ...] = ()
    lists: dict[str, Any] = field(default_factory=dict, repr=False)
    sampled_from: int | None = None

    def require(self, names: str | Iterable[str], flag: str) -> None:
        """Refuses a name that is not in `columns`. `flag` is the option that it came from."""
        wanted = [names] if isinstance(names, str) else list(names)
        for name in wanted:
            if name in self.lists:
                raise InputError(
                    f"{flag} names the column {name!r}, which holds lists. Only a model of your own "
                    "(--model) reads those. Name a column with one value a row."
                )
        require_columns(wanted, self.columns, self.dropped, flag)

    def take(self, rows: np.ndarray) -> "Table":
        """The rows with these indices."""
        columns = {name: column.take(rows) for name, column in self.columns.items()}
        lists = {name: values.take(rows) for name, values in self.lists.items()}
        return replace(self, rows=len(rows), columns=columns, lists=lists)


def require_columns(
    names: Collection[str], kept: Collection[str], dropped: Collection[str], flag: str
) -> None:
    for name in names:
        if name in dropped:
            raise InputError(f"{flag} names the column {name!r}, which --drop removes. Choose one.")
    require_names(names, kept, flag)


def require_names(names: Iterable[str], known: Collection[str], flag: str) -> None:
    for name in names:
        if name not in known:
            folded = {other.casefold(): other for other in known}
            close = difflib.get_close_matches(name.casefold(), folded, n=1)
            hint = f"Did you mean {folded[close[0]]!r}? " if close else ""
            raise InputError(f"{flag}: there is no column {name!r}. {hint}The columns are {listing(known)}.")


def listing(texts: Collection[str], limit: int = 25) -> str:
    """Quotes text from a file for a message, with control characters escaped."""
    shown = ", ".join(repr(text if len(text) <= 40 else text[:37] + "...") for text in list(texts)[:limit])
    return shown if len(texts) <= limit else f"{shown} and {len(texts) - limit:,} more"


def time_order(table: Table, name: str) -> np.ndarray:
    """Row indices, oldest first. Rows with equal times keep their file order."""
    table.require([name], "--time")
    column = table.columns[name]
    if column.kind == "categorical":
        raise InputError(
            f"--time: the column {name!r} is categorical. "
            "Name a column of numbers, or of dates such as 2024-12-31 23:59:00."
        )
    if missing := int(column.missing.sum()):
        raise InputError(
            f"--time: the column {name!r} is missing in {missing:,} of {table.rows:,} rows. "
            "Fill it in or remove those rows."
        )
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
        raw[name] = values.astype(np.float64) if column.kind == "time" else values
    return raw
