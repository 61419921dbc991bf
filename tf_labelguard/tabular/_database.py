"""Loads a staged file into DuckDB, the parser."""

import glob
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import duckdb

from tf_labelguard._errors import InputError
from tf_labelguard.tabular._layout import Layout, explain_failure


@contextmanager
def plain_errors(path: Path, staged: Path, layout: Layout | None) -> Iterator[None]:
    """DuckDB's messages quote rows, so none is passed on."""
    try:
        yield
    except duckdb.OutOfMemoryException:
        raise InputError(f"{path} does not fit in memory. Give a sample of its rows.") from None
    except (duckdb.Error, RuntimeError) as error:
        if isinstance(error, duckdb.InterruptException) or str(error) == "Query interrupted":
            raise KeyboardInterrupt from None
        if layout:
            raise explain_failure(path, staged, layout) from None
        raise InputError(f"{path} is a truncated or damaged Parquet file. Export it again.") from None


def connect(folder: str, *, on_disk: bool) -> duckdb.DuckDBPyConnection:
    """`on_disk` bounds the memory, for large files."""
    database = duckdb.connect(
        os.path.join(folder, "table.duckdb") if on_disk else ":memory:",
        config={
            **({"memory_limit": "1GB", "threads": 2} if on_disk else {}),
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "python_enable_replacements": False,
            "temp_directory": os.path.join(folder, "spill"),
        },
    )
    return database.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")


def load_text(
    database: duckdb.DuckDBPyConnection, path: Path, staged: Path, layout: Layout, notes: list[str]
) -> list[str]:
    """Makes the table `raw`, with text columns c0, c1, ..., and returns their names."""
    with staged.open("rb") as file:
        quoted = any(b'"' in chunk for chunk in iter(lambda: file.read(1 << 20), b""))
    # On one thread, DuckDB drops all that follows an unclosed quote. A last row of our own reveals that.
    last_row = secrets.token_hex(16)
    with staged.open("a", encoding="utf-8", newline="") as copy:
        copy.write(f"{last_row}{layout.delimiter * (len(layout.names) - 1)}\n")
    fields = [f"c{index}" for index in range(len(layout.names))]
    database.execute(
        """CREATE TABLE raw AS FROM read_csv(
            $path, delim = $delimiter, skip = $skip, columns = $columns, quote = '"', escape = '"',
            header = false, auto_detect = false, strict_mode = true, hive_partitioning = false,
            parallel = $parallel)""",
        {
            "path": glob.escape(str(staged)),
            "delimiter": layout.delimiter,
            "skip": layout.skip,
            "columns": dict.fromkeys(fields, "VARCHAR"),
            "parallel": not quoted,  # Threads must guess whether they start inside quotes.
        },
    )
    if database.execute("DELETE FROM raw WHERE c0 = ?", [last_row]).fetchall() != [(1,)]:
        raise explain_failure(path, staged, layout)
    if quoted and layout.delimiter == "\t":  # TSV writers often do not escape quotes.
        swallowed = " OR ".join(rf"regexp_matches({field}, '(?s)\t.*\n|\n.*\t')" for field in fields)
        if database.execute(f"SELECT 1 FROM raw WHERE {swallowed} LIMIT 1").fetchall():
            raise InputError(
                f"A quoted value in {path} spans both tabs and lines, so a stray quote has probably joined "
                "rows. Remove the quote, or export the file as CSV or Parquet."
            )
    not_data = {"row(s) with no values": [""] * len(fields), "repeat(s) of the header": layout.names}
    for description, cells in not_data.items():
        same = " AND ".join(f"coalesce(trim({field}), '') = ?" for field in fields)
        if count := database.execute(f"DELETE FROM raw WHERE {same}", cells).fetchall()[0][0]:
            notes.append(f"Skipped {count:,} {description}.")
    return layout.names


def load_parquet(database: duckdb.DuckDBPyConnection, staged: Path, notes: list[str]) -> list[str]:
    """Makes the view `raw`, with columns c0, c1, ..., and returns their names."""
    source = database.read_parquet(glob.escape(str(staged)), hive_partitioning=False)
    source.select(", ".join(f"#{i + 1} AS c{i}" for i in range(len(source.columns)))).create_view("raw")
    notes.append("The file is Parquet.")
    return ["" if name == "__index_level_0__" else name for name in source.columns]
