"""Fits an `Encoder` in one pass over batches, in memory that does not follow the rows."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tf_labelguard.tabular._arrow import column_of, is_text
from tf_labelguard.tabular._encoder import Encoder
from tf_labelguard.tabular._table import Column, Table

_MOST_LEVELS = 2**18
_MOST_NUMBERS = 2 * _MOST_LEVELS


class _Levels:
    """A column's commonest values. Whenever twice the limit has gathered, the rarest are forgotten."""

    def __init__(self) -> None:
        self._counts: list[pa.Table] = []
        self._gathered = 0

    def add(self, values: pa.Array) -> None:
        self._counts.append(pa.Table.from_struct_array(pc.value_counts(values.drop_null())))
        self._gathered += len(self._counts[-1])
        if self._gathered > 2 * _MOST_LEVELS:
            self._merge()

    def _merge(self) -> None:
        totals = pa.concat_tables(self._counts).group_by("values", use_threads=False)
        merged = totals.aggregate([("counts", "sum")]).select(["values", "counts_sum"])
        commonest = np.argsort(-merged["counts_sum"].to_numpy(), kind="stable")[:_MOST_LEVELS]
        self._counts = [merged.take(commonest).rename_columns(["values", "counts"])]
        self._gathered = len(commonest)

    def levels(self) -> list[str]:
        self._merge()
        return sorted(self._counts[0]["values"].to_pylist())


class _NumberSample:
    """Every value, or every second, fourth and so on, as keeps them within the limit."""

    def __init__(self) -> None:
        self._kept: list[np.ndarray] = []
        self._seen, self._stride, self._any_missing = 0, 1, False

    def add(self, values: pa.Array) -> None:
        column = column_of(values)
        self._any_missing |= bool(column.missing.any())
        self._kept.append(column.values[-self._seen % self._stride :: self._stride].copy())
        self._seen += len(values)
        while self._seen > _MOST_NUMBERS * self._stride:
            self._kept, self._stride = [np.concatenate(self._kept)[::2].copy()], 2 * self._stride

    def column(self) -> Column:
        """The sample, with a missing value if any row had one."""
        kept = np.concatenate(self._kept)
        return Column.from_numbers(np.append(kept, [np.nan] * self._any_missing))


def fit_encoder(batches: Iterable[pa.RecordBatch | pa.Table], names: Sequence[str]) -> Encoder:
    """As `Encoder.fit` on all the batches' rows, which are those of `TableSource.batches`.

    Above 524,288 rows, numbers are fitted on an even sample. Above 262,144 values in a column, the rarer
    ones count as unseen. The same batches always give the same encoder.
    """
    summaries: dict[str, _Levels | _NumberSample] = {}
    for batch in batches:
        for name in names:
            values = batch.column(name)
            if name not in summaries:
                summaries[name] = _Levels() if is_text(values.type) else _NumberSample()
            summaries[name].add(values)
    scalers: dict[str, Any] = {}
    categories = {}
    rows = np.arange(_MOST_LEVELS)
    for name, summary in summaries.items():
        if isinstance(summary, _NumberSample):
            scalers |= _fit({name: summary.column()}).scalers
        else:
            levels = summary.levels()  # The encoder is shown each of them once.
            categories[name] = Column.from_codes(np.where(rows < len(levels), rows, -1), levels)
    return Encoder(scalers, _fit(categories).vocabularies)


def _fit(columns: dict[str, Column]) -> Encoder:
    rows = len(next(iter(columns.values())).values) if columns else 0
    return Encoder.fit(Table(rows, columns), columns, np.arange(rows))
