"""Reads a CSV, TSV or Parquet file into a `Table`, with DuckDB as the parser."""

import glob
import os
import tempfile
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path

import duckdb
import numpy as np

from tf_labelguard._errors import InputError
from tf_labelguard.tabular._columns import ColumnReader
from tf_labelguard.tabular._layout import Layout, explain_failure, find_layout
from tf_labelguard.tabular._source import stage
from tf_labelguard.tabular._table import Column, Table, listing, require_names

_CRITEO_WIDTH, _CRITEO_FIRST_ID = 40, 14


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
    with tempfile.TemporaryDirectory(prefix="labelguard-") as folder, _connect(folder) as database:
        staged = stage(path, Path(folder), notes)
        layout = None if staged.suffix == ".parquet" else find_layout(path, staged, columns, notes)
        try:
            if layout:
                _load_text(database, staged, layout, notes)
            elif columns is not None:
                raise InputError(f"{path} is a Parquet file, which names its columns. Leave out --columns.")
            written = layout.names if layout else _load_parquet(database, staged, notes)
            names = _name_columns(path, written)
            require_names(drop, names, "--drop")
            require_names(categorical, names, "--categorical")
            reader = ColumnReader(database, notes, decimal_comma=bool(layout and layout.decimal_comma))
            if not reader.rows:
                raise InputError(f"{path} has a header but no rows. Give a file with data.")
            criteo = (
                columns is not None and layout and (layout.delimiter, len(names)) == ("\t", _CRITEO_WIDTH)
            )
            result = {}
            for index, name in enumerate(names):
                if name in drop:
                    continue
                column = reader.read(
                    index,
                    name,
                    categorical=name in categorical,
                    hex_ids=bool(criteo) and index >= _CRITEO_FIRST_ID,
                )
                if not written[index] and (reason := _why_unwanted(column)):
                    notes.append(f"Left out column {index + 1}: it has no name and {reason}.")
                else:
                    result[name] = column
        except duckdb.OutOfMemoryException:
            raise InputError(f"{path} does not fit in memory. Give a sample of its rows.") from None
        except (duckdb.InvalidInputException, duckdb.IOException, duckdb.ConversionException):
            if layout:
                raise explain_failure(path, staged, layout) from None
            raise InputError(f"{path} is a truncated or damaged Parquet file. Export it again.") from None
    return Table(reader.rows, result, notes, tuple(drop))


def _connect(folder: str) -> duckdb.DuckDBPyConnection:
    database = duckdb.connect(
        config={
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "python_enable_replacements": False,
            "temp_directory": os.path.join(folder, "spill"),
        }
    )
    return database.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")


def _load_text(database: duckdb.DuckDBPyConnection, staged: Path, layout: Layout, notes: list[str]) -> None:
    """Makes the table `raw`, with text columns c0, c1, ..."""
    fields = [f"c{index}" for index in range(len(layout.names))]
    database.execute(
        """CREATE TABLE raw AS FROM read_csv(
            $path, delim = $delimiter, skip = $skip, columns = $columns, quote = '"', escape = '"',
            header = false, auto_detect = false, strict_mode = true, hive_partitioning = false)""",
        {
            "path": glob.escape(str(staged)),
            "delimiter": layout.delimiter,
            "skip": layout.skip,
            "columns": dict.fromkeys(fields, "VARCHAR"),
        },
    )
    not_data = {
        "row(s) with no values": [""] * len(fields),
        "repeat(s) of the header": layout.names,
    }
    for description, cells in not_data.items():
        same = " AND ".join(f"coalesce(trim({field}), '') = ?" for field in fields)
        if count := database.execute(f"DELETE FROM raw WHERE {same}", cells).fetchall()[0][0]:
            notes.append(f"Skipped {count:,} {description}.")


def _load_parquet(database: duckdb.DuckDBPyConnection, staged: Path, notes: list[str]) -> list[str]:
    """Makes the view `raw`, with columns c0, c1, ..., and returns their names."""
    source = database.read_parquet(glob.escape(str(staged)), hive_partitioning=False)
    source.select(", ".join(f"#{i + 1} AS c{i}" for i in range(len(source.columns)))).create_view("raw")
    notes.append("The file is Parquet.")
    return ["" if name == "__index_level_0__" else name for name in source.columns]


def _name_columns(path: Path, written: list[str]) -> list[str]:
    names = [name or f"unnamed_{index + 1}" for index, name in enumerate(written)]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(
            f"{path} has duplicate column names: {listing(repeated)}. Give each column its own name; "
            "if the file has no header, use --columns."
        )
    return names


def _why_unwanted(column: Column) -> str | None:
    """Recognises what exports add: an empty column after a trailing delimiter, and a data frame's index."""
    if column.missing.all():
        return "no values"
    whole = column.kind == "numeric" and np.array_equal(column.values, column.values.round())
    return "numbers the rows" if whole and column.distinct == len(column.values) else None
