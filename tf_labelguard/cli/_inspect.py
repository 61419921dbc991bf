"""`labelguard inspect`: how a file is read."""

import argparse
from typing import TYPE_CHECKING, Any

from tf_labelguard._base._files import check_writable, write_json
from tf_labelguard.cli._arguments import Commands, with_flags
from tf_labelguard.cli._table_options import FILE_HELP, add_table_options, load_table

if TYPE_CHECKING:
    from tf_labelguard.tabular import Column


def register(commands: Commands) -> None:
    parser = commands.add_parser(
        "inspect",
        help="show how a file is read",
        description="Show how a file is read: its rows, its positives and the kind of each column.",
    )
    parser.add_argument("file", metavar="FILE", help=FILE_HELP)
    parser.add_argument("--json", metavar="PATH", help="also write the result as JSON")
    add_table_options(parser)
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> None:
    from tf_labelguard.tabular import binary_labels, find_giveaways

    if arguments.json is not None:
        check_writable(arguments.json, source=arguments.file)
    table = load_table(arguments)
    labels = binary_labels(table, arguments.label, arguments.positive)
    features = {name: column for name, column in table.columns.items() if name != arguments.label}
    giveaways = find_giveaways(table, labels.values, features)
    result = {
        "format": 1,
        "rows": table.rows,
        "positives": int(labels.values.sum(dtype=int)),
        "label": arguments.label,
        "positive": labels.positive,
        "columns": {name: column.kind for name, column in features.items()}
        | dict.fromkeys(table.lists, "list"),
        "giveaways": [giveaway.column for giveaway in giveaways],
        "notes": [with_flags(str(note), arguments) for note in (*table.notes, *giveaways)],
    }
    if arguments.json is not None:
        write_json(arguments.json, result)
    _show(result, features, table.lists)


def _show(result: dict[str, Any], features: "dict[str, Column]", lists: dict[str, Any]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table

    from tf_labelguard.tabular._table import printable

    console = Console(markup=False, emoji=False, highlight=False)

    def plain(text: str) -> str:
        """Spells out control characters, and whatever the terminal cannot encode."""
        return printable(text).encode(console.encoding, "backslashreplace").decode(console.encoding)

    rows, positives = result["rows"], result["positives"]
    summary = f"{rows:,} rows, {positives:,} positive ({positives / rows:.2%})"
    console.print(plain(f"{summary}, where {result['label']} is {result['positive']}"), style="bold")
    grid = Table(box=box.SIMPLE_HEAD)
    for heading in ("Feature", "Kind", "Distinct", "Missing", "Range"):
        grid.add_column(
            heading, justify="right" if heading in ("Distinct", "Missing") else "left", overflow="fold"
        )
    for name, column in features.items():
        grid.add_row(
            plain(name), column.kind, f"{column.distinct:,}", f"{column.missing.sum():,}", _range(column)
        )
    for name, values in lists.items():
        lengths = values.value_lengths().fill_null(0).to_numpy()
        grid.add_row(
            plain(name), "list", "", f"{values.null_count:,}", f"{lengths.min()} to {lengths.max()} long"
        )
    console.print(grid)
    for note in result["notes"]:
        console.print(plain(note), style="dim")


def _range(column: "Column") -> str:
    import numpy as np

    if column.kind == "categorical" or column.missing.all():
        return ""
    ends = (np.nanmin(column.values), np.nanmax(column.values))
    if column.kind == "time":
        return " to ".join(str(np.datetime64(int(end // 86400), "D")) for end in ends)
    return " to ".join(f"{end:.6g}" for end in ends)
