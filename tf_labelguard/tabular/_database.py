"""A private DuckDB database, which is the parser, and its errors in the user's terms."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import duckdb
import pyarrow as pa

from tf_labelguard._base._errors import InputError

Database = duckdb.DuckDBPyConnection


def connect(folder: Path, *, on_disk: bool, threads: int) -> Database:
    """With `on_disk`, the database lies in `folder`, and keeps to 1 GB and to `threads`."""
    database = duckdb.connect(
        os.path.join(folder, "table.duckdb") if on_disk else ":memory:",
        config={
            **({"memory_limit": "1GB", "threads": threads} if on_disk else {}),
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "python_enable_replacements": False,
            "temp_directory": os.path.join(folder, "spill"),
        },
    )
    return database.execute(
        "SET GLOBAL TimeZone = 'UTC'; SET enable_progress_bar = false; "
        "SET GLOBAL enable_external_file_cache = false"
    )


def limit_memory(database: Database, columns: int) -> None:
    """DuckDB fills whatever it is allowed with cached rows, so this allows what one row group needs."""
    database.execute(f"SET memory_limit = '{160 + 6 * columns}MB'")


@contextmanager
def plain_errors(path: Path, explain: Callable[[], InputError] | None = None) -> Iterator[None]:
    """DuckDB's messages quote rows, so none is passed on. `explain` finds the fault of a text file."""
    try:
        yield
    except (duckdb.Error, pa.ArrowException, RuntimeError, OSError) as error:
        cause = str(error)
        if isinstance(error, duckdb.InterruptException) or cause.startswith(("Query interr", "INTERRUPT")):
            raise KeyboardInterrupt from None
        if "No space left on device" in cause:
            raise InputError(f"TMPDIR has no room for a copy of {path}. Free some, or set it.") from None
        if cause.startswith("Out of Memory"):
            raise InputError(f"{path} does not fit in memory. Give fewer rows or columns.") from None
        if explain:
            raise explain() from None
        verb = "is" if path.is_file() or path.is_fifo() else "holds"
        raise InputError(f"{path} {verb} a truncated or damaged Parquet file. Export it again.") from None


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"
