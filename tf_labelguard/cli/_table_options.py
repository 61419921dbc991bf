"""The options of every command that reads a table."""

import argparse
import csv
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tf_labelguard.tabular import Table

FILE_HELP = "CSV or TSV, plain or gzipped, or Parquet: one file, or a folder or quoted glob of parts"


def comma_list(text: str) -> list[str]:
    """Splits at commas. An item with a comma of its own goes in double quotes."""
    items = next(csv.reader([" ".join(text.splitlines())], skipinitialspace=True))
    return [item.strip() for item in items if item.strip()]


def list_option(parser: "argparse._ActionsContainer", flag: str, purpose: str, **options: Any) -> None:
    """A comma-separated list that may be given several times."""
    options = {"metavar": "COLS", "default": [], **options}
    parser.add_argument(flag, type=comma_list, action="extend", help=purpose, **options)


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
    list_option(group, "--drop", "columns to leave out")
    list_option(group, "--categorical", "columns to read as categories even if they look like numbers")
    list_option(group, "--columns", "the names of all columns, for a file without a header", default=None)


def reading_options(arguments: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(arguments, name) for name in ("columns", "drop", "categorical")}


def read_file(arguments: argparse.Namespace) -> "Table":
    from tf_labelguard.tabular import read_table  # Not at the top, to keep --help quick.

    return read_table(arguments.file, **reading_options(arguments))
