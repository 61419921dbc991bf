"""A private DuckDB database, which loads a table's parts, and checks that they agree.

They become the relation `raw`, with the columns c0, c1 and so on, partitions included.
"""

import glob
import os
import re
import secrets
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq

from tf_labelguard._base._errors import InputError
from tf_labelguard.tabular._layout import DELIMITERS, Layout, explain_failure, find_layout
from tf_labelguard.tabular._parts import Part
from tf_labelguard.tabular._table import listing

Database = duckdb.DuckDBPyConnection

_MOST_COLUMNS = 2000
_FAMILIES = {  # Types of one family may differ between parts.
    "numbers": r"U?(TINY|SMALL|BIG|HUGE)INT|U?INTEGER|FLOAT|DOUBLE|DECIMAL\(.*\)",
    "times": r"DATE|TIMESTAMP.*",
    "text": r"VARCHAR|BLOB|UUID",
}
_EXACT_BELOW = {"FLOAT": 2**24, "DOUBLE": 2**53}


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


def load(
    database: Database, parts: list[Part], columns: Sequence[str] | None, notes: list[str], small_memory: bool
) -> tuple[list[str], Layout | None]:
    """Returns the names as they are written, so perhaps empty, and for text the first part's layout."""
    formats = {part.copy.suffix: part.path for part in parts}
    if len(formats) > 1:
        raise InputError(
            f"The parts disagree: {formats['.parquet']} is Parquet, and {formats['.csv']} is not. "
            "Move one, or choose the parts with a pattern such as 'log/**/*.parquet'."
        )
    if ".csv" in formats:
        layouts = [find_layout(part, columns, notes) for part in parts]
        if small_memory:  # Parquet is read in place, and is not cached.
            limit_memory(database, len(layouts[0].names))
        _load_text(database, parts, layouts, notes)
        layout = layouts[0]._replace(decimal_comma=any(each.decimal_comma for each in layouts))
        names = layout.names
    elif columns is None:
        notes.append("The file is Parquet." if len(parts) == 1 else "The parts are Parquet.")
        names, layout = _load_parquet(database, parts), None
    else:
        raise InputError(f"{parts[0].path} is a Parquet file, which names its columns. Leave out `columns`.")
    # A column in the files wins over a partition of its name. A view makes each query slower to plan.
    if keys := [key for key in parts[0].partitions if key not in names]:
        lists = (", ".join(_literal(part.partitions[key]) for part in parts) for key in keys)
        cells = ", ".join(f"[{each}][part + 1] AS c{index}" for index, each in enumerate(lists, len(names)))
        database.execute(f"ALTER {'TABLE' if layout else 'VIEW'} raw RENAME TO files")
        database.execute(f"CREATE VIEW raw AS SELECT * EXCLUDE part, {cells} FROM files")
    return [*names, *keys], layout


def column_names(written: list[str]) -> list[str]:
    return [name or f"unnamed_{index + 1}" for index, name in enumerate(written)]


def _check_names(part: Part, written: list[str], first: Part, first_written: list[str]) -> None:
    if len(written) > _MOST_COLUMNS:
        raise InputError(
            f"{part.path} has {len(written):,} columns, and the limit is {_MOST_COLUMNS:,}. Save fewer."
        )
    names, expected = Counter(column_names(written)), Counter(column_names(first_written))
    if repeated := [name for name, count in names.items() if count > 1]:
        raise InputError(
            f"{part.path} has duplicate column names: {listing(repeated)}. Give each column its own name; "
            "if the file has no header, use `columns`."
        )
    if names != expected:
        differences = {"lacks": expected - names, "adds": names - expected}
        found = " and ".join(f"{verb} {listing(odd, 5)}" for verb, odd in differences.items() if odd)
        raise InputError(
            f"The parts disagree: beside {first.path}, {part.path} {found}. Give all parts the same "
            "columns, or choose the parts with a pattern."
        )


def _load_text(database: Database, parts: list[Part], layouts: list[Layout], notes: list[str]) -> None:
    first = layouts[0]
    for part, layout in zip(parts, layouts, strict=True):
        _check_names(part, layout.names, parts[0], first.names)
        if layout.delimiter != first.delimiter:  # The delimiter decides what 1,234 means.
            raise InputError(
                f"The parts disagree: {part.path} is separated by {DELIMITERS[layout.delimiter]}, and "
                f"{parts[0].path} by {DELIMITERS[first.delimiter]}. Export them in the same way."
            )
    fields = {name: f"c{index}" for index, name in enumerate(column_names(first.names))}
    database.execute(f"CREATE TABLE raw ({' VARCHAR, '.join(fields.values())} VARCHAR, part INTEGER)")
    for part, layout in zip(parts, layouts, strict=True):
        _append_text(database, part, layout, [fields[name] for name in column_names(layout.names)])
        part.copy.unlink()
    not_data = {"row(s) with no values": [""] * len(first.names), "repeat(s) of the header": first.names}
    for description, cells in not_data.items():
        same = [f"coalesce(trim(c{index}), '') = {_literal(cell)}" for index, cell in enumerate(cells)]
        if count := database.execute(f"DELETE FROM raw WHERE {' AND '.join(same)}").fetchall()[0][0]:
            notes.append(f"Skipped {count:,} {description}.")


def _append_text(database: Database, part: Part, layout: Layout, fields: list[str]) -> None:
    with part.copy.open("rb") as file:
        quoted = any(b'"' in chunk for chunk in iter(lambda: file.read(1 << 20), b""))
    # On one thread, DuckDB drops all that follows an unclosed quote. A last row of our own reveals that.
    last_row = secrets.token_hex(16)
    with plain_errors(part.path, lambda: explain_failure(part, layout)):
        with part.copy.open("a", encoding="utf-8", newline="") as copy:
            copy.write(f"{last_row}{layout.delimiter * (len(fields) - 1)}\n")
        database.execute(
            f"""INSERT INTO raw BY NAME SELECT {part.copy.parent.name} AS part, * FROM read_csv(
                $path, delim = $delimiter, skip = $skip, columns = $columns, quote = '"', escape = '"',
                header = false, auto_detect = false, strict_mode = true, hive_partitioning = false,
                parallel = $parallel)""",
            {
                "path": glob.escape(str(part.copy)),
                "delimiter": layout.delimiter,
                "skip": layout.skip,
                "columns": dict.fromkeys(fields, "VARCHAR"),
                "parallel": not quoted,  # Threads must guess whether they start inside quotes.
            },
        )
        if database.execute(f"DELETE FROM raw WHERE {fields[0]} = '{last_row}'").fetchall() != [(1,)]:
            raise explain_failure(part, layout)
        if quoted and layout.delimiter == "\t":  # TSV writers often do not escape quotes.
            swallowed = " OR ".join(rf"regexp_matches({field}, '(?s)\t.*\n|\n.*\t')" for field in fields)
            if database.execute(f"SELECT 1 FROM raw WHERE {swallowed} LIMIT 1").fetchall():
                raise InputError(
                    f"A quoted value in {part.path} spans both tabs and lines, so a stray quote has probably "
                    "joined rows. Remove the quote, or export the file as CSV or Parquet."
                )


def _load_parquet(database: Database, parts: list[Part]) -> list[str]:
    paths = [glob.escape(str(part.copy)) for part in parts]
    files, written = [], []
    for part, path in zip(parts, paths, strict=True):
        with plain_errors(part.path):
            files.append(database.read_parquet(path, hive_partitioning=False))
            written.append(pq.read_schema(part.copy).names)  # DuckDB ignores case, and so renames V beside v.
        _check_names(part, written[-1], parts[0], written[0])
        if written[-1] not in (files[-1].columns, written[0]):
            raise InputError(
                f"{part.path} has columns whose names differ only in letter case, in another order than "
                f"{parts[0].path}. Rename them."
            )
    schemas = [dict(zip(file.columns, map(str, file.types), strict=True)) for file in files]
    for name in schemas[0]:
        if len({schema[name] for schema in schemas}) > 1:
            _check_types(name, [schema[name] for schema in schemas], parts, files)
    if len(parts) > 1:
        # On several threads, DuckDB 1.5 can return parts in another order for each column that is read.
        database.execute("SET threads = 1")
    cells = ", ".join(f"{_identifier(name)} AS c{index}" for index, name in enumerate(schemas[0]))
    database.execute(
        f"""CREATE VIEW raw AS SELECT {cells}, parse_path(labelguard_file)[-2]::INTEGER AS part
        FROM read_parquet([{", ".join(map(_literal, paths))}], hive_partitioning = false,
            union_by_name = {any(each != schemas[0] for each in schemas)}, filename = 'labelguard_file')"""
    )
    return ["" if name == "__index_level_0__" else name for name in written[0]]


def _check_types(
    name: str, types: list[str], parts: list[Part], files: list[duckdb.DuckDBPyRelation]
) -> None:
    """A part may have a wider type than another, or any type for a column in which it has no value."""

    def holds(index: int, test: str) -> bool:
        with plain_errors(parts[index].path):
            return bool(files[index].filter(test).limit(1).project("1").fetchall())

    def disagree(one: int, other: int, consequence: str = "") -> InputError:
        return InputError(
            f"The parts disagree: the column {name!r} is {types[one]} in {parts[one].path}, and "
            f"{types[other]} in {parts[other].path}{consequence}. Export them with one type."
        )

    cell = _identifier(name)
    has_value = f"{cell} IS NOT NULL AND {cell}::VARCHAR <> '[]'"
    filled = [index for index in range(len(parts)) if holds(index, has_value)]
    for index in filled:
        if type_family(types[index]) != type_family(types[filled[0]]):
            raise disagree(filled[0], index)
    floats = [index for index, kind in enumerate(types) if kind in _EXACT_BELOW]
    if floats and filled and type_family(types[filled[0]]) == "numbers":
        widest = max(floats, key=lambda index: _EXACT_BELOW[types[index]])
        for index in filled:
            if index not in floats and holds(index, f"abs({cell}) >= {_EXACT_BELOW[types[widest]]}"):
                raise disagree(index, widest, ", which cannot hold all its digits")


def type_family(sql_type: str) -> str:
    if sql_type.endswith("[]"):
        return f"lists of {type_family(sql_type[:-2])}"
    return next((name for name, types in _FAMILIES.items() if re.fullmatch(types, sql_type)), sql_type)


def _identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def _literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"
