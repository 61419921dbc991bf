"""The options of every command that reads a table."""

import argparse
import csv
from typing import TYPE_CHECKING, Any

from tf_labelguard._base._errors import InputError

if TYPE_CHECKING:
    from tf_labelguard.tabular import Table

FILE_HELP = "CSV or TSV, plain or gzipped, or Parquet: one file, or a folder or quoted glob of parts"


def comma_list(text: str) -> list[str]:
    """Splits at commas. An item with a comma of its own goes in double quotes."""
    items = next(csv.reader([" ".join(text.splitlines())], skipinitialspace=True))
    return [item.strip() for item in items if item.strip()]


def add_table_options(parser: argparse.ArgumentParser, *, label: bool = True) -> None:
    group = parser.add_argument_group("reading the file")
    if label:
        group.add_argument("--label", metavar="COL", help="the column that holds the label")
    group.add_argument(
        "--positive",
        metavar="VALUES",
        help="which labels count as positive: a value, a list such as 4.5,5 or a comparison such as '>=4.5'; "
        "not needed for 0/1, -1/+1, yes/no or true/false",
    )
    for flag, default, purpose in (
        ("--drop", [], "columns to leave out"),
        ("--categorical", [], "columns to read as categories even if they look like numbers"),
        ("--columns", None, "the names of all columns, for a file without a header"),
    ):
        group.add_argument(
            flag, metavar="COLS", type=comma_list, action="extend", default=default, help=purpose
        )


def read_file(arguments: argparse.Namespace, **options: Any) -> "Table":
    """`options` go to `read_table`."""
    from tf_labelguard.tabular import read_table  # Not at the top, to keep --help quick.

    return read_table(
        arguments.file,
        columns=arguments.columns,
        drop=arguments.drop,
        categorical=arguments.categorical,
        **options,
    )


def load_table(arguments: argparse.Namespace, **options: Any) -> "Table":
    """Also requires --label."""
    from tf_labelguard.tabular._table import listing

    table = read_file(arguments, **options)
    if arguments.label is None:
        raise InputError(f"Name the label with --label COL. The columns are {listing(table.columns)}.")
    return table
