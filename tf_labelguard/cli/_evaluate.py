"""`labelguard evaluate`: compare the guards on a file."""

import argparse
import os
from typing import TYPE_CHECKING

from tf_labelguard._errors import InputError
from tf_labelguard._files import check_writable, write_json, write_text
from tf_labelguard.cli._arguments import COUNT, SEED, Commands, quiet_tensorflow, within
from tf_labelguard.cli._table_options import add_table_options, comma_list, load_table
from tf_labelguard.evaluate._guard_specs import DEFAULT_GUARDS, SWEEP, parse_guard

if TYPE_CHECKING:
    from tf_labelguard.evaluate._dataset import Task

_DEMO_ROWS = 30_000
_CANARY_SHARE = 0.1
_REPORT_MAX_LEAK = 0.75


def register(commands: Commands) -> None:
    parser = commands.add_parser(
        "evaluate",
        help="compare the guards' cost and leak",
        description="Train a split Wide & Deep model once per guard, and attack the gradients it sends.",
    )
    add = parser.add_argument
    add("file", metavar="FILE", nargs="?", help="CSV, TSV or Parquet (default: a generated click log)")
    add("--partner", metavar="COLS", type=comma_list, action="extend", help="its features (default: all)")
    add("--time", metavar="COL", help="test on the latest rows by this column")
    add(
        "--guard",
        metavar="NAME[:STRENGTH]",
        action="append",
        help=f"repeatable (default: {', '.join(DEFAULT_GUARDS)}); also max-norm-positives, isotropic:POWER",
    )
    add("--epochs", metavar="N", type=COUNT, default=6, help="default: 6")
    add("--batch-size", metavar="N", type=COUNT, default=1024, help="default: 1024")
    add("--seed", metavar="N", type=SEED, default=0, help="the first seed (default: 0)")
    add("--seeds", metavar="N", type=within(int, 1, 1000), default=1, help="repeat, for 95%% intervals")
    add(
        "--canaries",
        metavar="SHARE",
        type=within(float, 0, 0.5),
        help=f"training labels to replace by random ones (default: 0, or {_CANARY_SHARE} with --max-leak)",
    )
    add(
        "--max-leak",
        metavar="AUC",
        type=within(float, 0.5, 1),
        help="recommend the best guard whose worst attack on canaries stays within this",
    )
    add(
        "--report",
        metavar="PATH",
        help=f"write an HTML page; implies a sweep of strengths and --max-leak {_REPORT_MAX_LEAK}",
    )
    add("--json", metavar="PATH", help="also write the result as JSON")
    add_table_options(parser)
    parser.set_defaults(run=_run)


def _task(arguments: argparse.Namespace) -> "Task":
    from tf_labelguard.evaluate._dataset import Task
    from tf_labelguard.tabular import click_log

    if arguments.file is not None:
        table, label = load_table(arguments), arguments.label
    else:
        for flag in ("label", "positive", "drop", "categorical", "columns"):
            if getattr(arguments, flag):
                raise InputError(f"--{flag} says how to read a file, but none is named. Add FILE.")
        table, label = click_log(_DEMO_ROWS, arguments.seed), "click"
    return Task.of(table, label, positive=arguments.positive, partner=arguments.partner, time=arguments.time)


def _run(arguments: argparse.Namespace) -> None:
    from tf_labelguard.cli._evaluate_output import progress_bars, show
    from tf_labelguard.evaluate._comparison import compare
    from tf_labelguard.evaluate._results import Settings

    synthetic, max_leak, canaries = arguments.file is None, arguments.max_leak, arguments.canaries
    names = arguments.guard or (SWEEP if arguments.report else DEFAULT_GUARDS)
    guards = [parse_guard(text) for text in dict.fromkeys(names)]
    outputs = [path for path in (arguments.json, arguments.report) if path is not None]
    for path in outputs:
        check_writable(path, source=arguments.file)
    if len({os.path.realpath(path) for path in outputs}) < len(outputs):
        raise InputError("--json and --report name the same file. Give each its own.")
    if arguments.report and max_leak is None and canaries != 0:
        max_leak = _REPORT_MAX_LEAK
    if max_leak is not None and canaries == 0:
        raise InputError(
            "--max-leak is judged on canaries. Give --canaries a share above 0, or leave it out."
        )
    settings = Settings(
        epochs=arguments.epochs,
        batch_size=arguments.batch_size,
        seeds=tuple(range(arguments.seed, arguments.seed + arguments.seeds)),
        canary_share=canaries or (0.0 if max_leak is None else _CANARY_SHARE),
        max_leak=max_leak,
        attacked_rows=_DEMO_ROWS if synthetic else Settings.attacked_rows,
    )
    task = _task(arguments)
    quiet_tensorflow()
    source = "A synthetic click log" if synthetic else os.path.basename(arguments.file)
    with progress_bars(guards) as advance:
        comparison = compare(task, guards, settings, source=source, synthetic=synthetic, on_progress=advance)
    show(comparison)
    if arguments.json is not None:
        write_json(arguments.json, comparison.document())
    if arguments.report is not None:
        from tf_labelguard.evaluate._report import render

        write_text(arguments.report, render(comparison))
