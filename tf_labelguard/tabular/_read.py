"""Reads a CSV, TSV or Parquet file into a `Table`."""

import contextlib
import os
import tempfile
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from tf_labelguard._errors import InputError
from tf_labelguard.tabular._columns import ColumnReader
from tf_labelguard.tabular._database import connect, load_parquet, load_text, plain_errors
from tf_labelguard.tabular._layout import Layout, find_layout
from tf_labelguard.tabular._source import stage
from tf_labelguard.tabular._table import Column, Table, listing, require_names

_LARGE_BYTES = 2**27
_MOST_COLUMNS = 2000


def read_table(
    path: str | os.PathLike[str],
    *,
    columns: Sequence[str] | None = None,
    drop: Collection[str] = (),
    categorical: Collection[str] = (),
) -> Table:
    """Reads every row of a local file, or raises `InputError`.

    Args:
        path: CSV or TSV, plain or gzipped, or Parquet. The contents decide, not the name.
        columns: The names of the columns, for a text file without a header.
        drop: Columns to leave out.
        categorical: Columns to read as categories, whatever they look like.
    """
    path = Path(path)
    notes: list[str] = []
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="labelguard-"))
        staged = stage(path, Path(folder), notes)
        database = stack.enter_context(connect(folder, on_disk=staged.stat().st_size > _LARGE_BYTES))
        layout = None if staged.suffix == ".parquet" else find_layout(path, staged, columns, notes)
        if layout is None and columns is not None:
            raise InputError(f"{path} is a Parquet file, which names its columns. Leave out --columns.")
        _check_width(path, len(layout.names) if layout else 0)
        with plain_errors(path, staged, layout):
            written = (
                load_text(database, path, staged, layout, notes)
                if layout
                else load_parquet(database, staged, notes)
            )
            _check_width(path, len(written))
            names = _name_columns(path, written)
            require_names(drop, names, "--drop")
            require_names(categorical, names, "--categorical")
            reader = ColumnReader(database, notes, decimal_comma=bool(layout and layout.decimal_comma))
            if not reader.rows:
                raise InputError(f"{path} has a header but no rows. Give a file with data.")
            hex_ids = _criteo_ids(layout) if layout and columns else []
            result = {}
            for index, name in enumerate(names):
                if name in drop:
                    continue
                column = reader.read(index, name, categorical=name in categorical, hex_ids=name in hex_ids)
                if not written[index] and (reason := _why_unwanted(column)):
                    notes.append(f"Left out column {index + 1}: it has no name and {reason}.")
                else:
                    result[name] = column
    return Table(reader.rows, result, notes, tuple(drop))


def _name_columns(path: Path, written: list[str]) -> list[str]:
    names = [name or f"unnamed_{index + 1}" for index, name in enumerate(written)]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(
            f"{path} has duplicate column names: {listing(repeated)}. Give each column its own name; "
            "if the file has no header, use --columns."
        )
    return names


def _criteo_ids(layout: Layout) -> list[str]:
    """Criteo's raw files have a label, 13 counts and 26 hex IDs, some of which have only digits."""
    return layout.names[14:] if layout.delimiter == "\t" and len(layout.names) == 40 else []


def _why_unwanted(column: Column) -> str | None:
    """Recognises what exports add: an empty column after a trailing delimiter, and a data frame's index."""
    if column.missing.all():
        return "no values"
    whole = column.kind == "numeric" and np.array_equal(column.values, column.values.round())
    return "numbers the rows" if whole and column.distinct == len(column.values) else None


def _check_width(path: Path, columns: int) -> None:
    if columns > _MOST_COLUMNS:
        raise InputError(f"{path} has {columns:,} columns, and the limit is {_MOST_COLUMNS:,}. Save fewer.")
