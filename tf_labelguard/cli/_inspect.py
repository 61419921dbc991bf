"""`labelguard inspect`: how a file is read."""

import argparse

from tf_labelguard._base._files import check_writable, write_json
from tf_labelguard.cli._arguments import Commands, plain_console, with_flags
from tf_labelguard.cli._table_options import FILE_HELP, add_table_options, read_file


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
    import rich.box
    import rich.table

    from tf_labelguard.tabular import binary_labels, find_giveaways
    from tf_labelguard.tabular._table import describe_columns, printable

    if arguments.json is not None:
        check_writable(arguments.json, source=arguments.file)
    table, label = read_file(arguments), arguments.label
    labels = binary_labels(table, label, arguments.positive)
    rows, positives = table.rows, int(labels.values.sum(dtype=int))
    features = [cells for cells in describe_columns(table) if cells[0] != label]
    giveaways = find_giveaways(table, labels.values, [name for name in table.columns if name != label])
    notes = [with_flags(str(note), arguments) for note in (*table.notes, *giveaways)]
    if arguments.json is not None:
        result = {
            "format": 1,
            "rows": rows,
            "positives": positives,
            "label": label,
            "positive": labels.positive,
        }
        kinds, named = {name: kind for name, kind, *_ in features}, [each.column for each in giveaways]
        write_json(arguments.json, {**result, "columns": kinds, "giveaways": named, "notes": notes})

    console = plain_console()

    def plain(text: str) -> str:
        """Spells out control characters, and whatever the terminal cannot encode."""
        return printable(text).encode(console.encoding, "backslashreplace").decode(console.encoding)

    summary = f"{rows:,} rows, {positives:,} positive ({positives / rows:.2%})"
    console.print(plain(f"{summary}, where {label} is {labels.positive}"), style="bold")
    grid = rich.table.Table(box=rich.box.SIMPLE_HEAD)
    for heading in ("Feature", "Kind", "Distinct", "Missing", "Range"):
        grid.add_column(
            heading, justify="right" if heading in ("Distinct", "Missing") else "left", overflow="fold"
        )
    for cells in features:
        grid.add_row(*map(plain, cells))
    console.print(grid)
    for note in notes:
        console.print(plain(note), style="dim")
