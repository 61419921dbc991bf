"""`labelguard evaluate`: compare the guards on a file."""

import argparse
import contextlib
import ctypes
import dataclasses
import logging
import os
import platform
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from tf_labelguard._base._errors import InputError
from tf_labelguard._base._files import check_writable, write_json, write_text
from tf_labelguard.cli._arguments import COUNT, SEED, Commands, quiet_tensorflow, with_flags, within
from tf_labelguard.cli._model_options import add_model_options, load_guard_files, model_builder
from tf_labelguard.cli._table_options import FILE_HELP, add_table_options, comma_list

if TYPE_CHECKING:
    from tf_labelguard.evaluate import Comparison
    from tf_labelguard.guards import GuardSpec

_DEMO_ROWS = 30_000
_MAX_ROWS = 2_000_000
_REPORT_MAX_LEAK = 0.75
_M_TOP_PAD = -2
_READING = ("columns", "drop", "categorical")
_SAME_IN_COMPARE = (
    *("cut", "positive", "partner", "time", "shadow_inputs", "groups"),
    *("epochs", "batch_size", "seed", "seeds", "canaries", "max_rows"),
)


def register(commands: Commands) -> None:
    parser = commands.add_parser(
        "evaluate",
        help="compare the guards' cost and leak",
        description="Train a split model once per guard, attack its gradients, and recommend a guard.",
    )
    add = parser.add_argument
    add("file", metavar="FILE", nargs="?", help=f"{FILE_HELP} (default: a generated click log)")
    add("--partner", metavar="COLS", type=comma_list, action="extend", help="its features (default: all)")
    add("--time", metavar="COL", help="test on the latest rows by this column")
    add(
        "--guard",
        metavar="NAME[:STRENGTH]",
        action="append",
        help="repeatable (default: max-norm, sum-kl, label-dp and pooled, as mild as --max-leak allows); "
        "also sum-kl-paper, max-norm-positives and isotropic. none and frozen always run",
    )
    add(
        "--groups",
        metavar="COLS",
        type=comma_list,
        action="extend",
        default=[],
        help="the partner's columns that may pool labels (default: all that repeat)",
    )
    add("--epochs", metavar="N", type=COUNT, default=6, help="default: 6")
    add("--batch-size", metavar="N", type=COUNT, default=1024, help="default: 1024")
    add("--seed", metavar="N", type=SEED, default=0, help="the first seed (default: 0)")
    add("--seeds", metavar="N", type=within(int, 1, 1000), default=1, help="repeat, for 95%% intervals")
    add(
        "--max-rows",
        metavar="N",
        type=COUNT,
        default=_MAX_ROWS,
        help=f"sample a larger file (default: {_MAX_ROWS:,})",
    )
    add(
        "--canaries",
        metavar="SHARE",
        type=within(float, 0, 0.5),
        help="training labels to replace by random ones (default: 0, or with --max-leak as many as it needs)",
    )
    add(
        "--max-leak",
        metavar="AUC",
        type=within(float, 0.5, 1),
        help="recommend the best guard whose leak is proven or measured to stay within this",
    )
    add("--details", action="store_true", help="also print every attack's figures")
    add(
        "--report",
        metavar="PATH",
        help=f"write an HTML page; implies a sweep of strengths and --max-leak {_REPORT_MAX_LEAK}",
    )
    add("--json", metavar="PATH", help="also write the result as JSON")
    add_model_options(parser)
    add_table_options(parser)
    parser.set_defaults(run=_run)


def _check_outputs(arguments: argparse.Namespace) -> None:
    outputs = [path for path in (arguments.json, arguments.report) if path is not None]
    model_file = arguments.model and (arguments.model.rpartition(":")[0] or arguments.model)
    for path in outputs:
        for source in (arguments.file, model_file, *arguments.guard_file):
            check_writable(path, source=source)
    if len({os.path.realpath(path) for path in outputs}) < len(outputs):
        raise InputError("--json and --report name the same file. Give each its own.")


def _keep_freed_memory() -> None:
    """glibc would return each step's arrays to the system, and fault them in again: a third of the time."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_TOP_PAD, 2**26)


def _run(arguments: argparse.Namespace) -> None:
    quiet_tensorflow()
    logging.getLogger("tf_labelguard.limits").setLevel(
        logging.ERROR
    )  # The table shows what each guard leaks.
    _keep_freed_memory()
    from tf_labelguard import reference
    from tf_labelguard.evaluate import compare

    _check_outputs(arguments)
    load_guard_files(arguments)
    data, label, max_leak = arguments.file, arguments.label, arguments.max_leak
    if arguments.file is None:
        for flag in ("label", "positive", *_READING):
            if getattr(arguments, flag):
                raise InputError(f"--{flag} says how to read a file, but none is named. Add FILE.")
        data, label = reference.click_log(min(_DEMO_ROWS, arguments.max_rows), arguments.seed), "click"
    if arguments.report and max_leak is None and arguments.canaries != 0:
        max_leak = _REPORT_MAX_LEAK

    with _progress_bars() as advance:
        comparison = compare(
            model_builder(arguments) or reference.WideAndDeep(),
            data,
            label=label,
            guards=arguments.guard,
            max_leak=max_leak,
            sweep=bool(arguments.report),
            all_attacks=bool(arguments.details or arguments.json or arguments.report),
            read_options={name: getattr(arguments, name) for name in _READING},
            on_notice=arguments.file and (lambda note: print(with_flags(note, arguments), file=sys.stderr)),
            on_progress=advance,
            **{name: getattr(arguments, name) for name in _SAME_IN_COMPARE},
        )
    if arguments.file is None:
        comparison = dataclasses.replace(comparison, source="A synthetic click log", synthetic=True)
    _show(comparison, arguments)
    if arguments.json is not None:
        write_json(arguments.json, comparison.document())
    if arguments.report is not None:
        write_text(arguments.report, comparison.html())


@contextlib.contextmanager
def _progress_bars() -> Iterator[Callable[["GuardSpec", float], None]]:
    """A bar for each guard on a terminal; in a log, one line as each guard starts."""
    from rich.console import Console
    from rich.progress import Progress, TaskID

    console = Console(stderr=True, markup=False, emoji=False, highlight=False)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        bars: dict[GuardSpec, TaskID] = {}

        def advance(spec: "GuardSpec", share: float) -> None:
            if spec not in bars:
                bars[spec] = progress.add_task(spec.name, total=1)
                if not console.is_terminal:
                    console.print(f"Training with {spec.text}")
            progress.advance(bars[spec], share)

        yield advance


def _show(comparison: "Comparison", arguments: argparse.Namespace) -> None:
    from rich.console import Console

    console = Console(markup=False, emoji=False, highlight=False)
    console.print(f"{comparison.source}: {comparison.description()}", style="bold")
    if comparison.synthetic:
        console.print("The data is generated. Name a FILE and its --label to measure your own.")
    for table in comparison.tables(details=arguments.details):
        # At its natural width: a narrow terminal may wrap a line, but no figure is cut short.
        console.print(f"\n{table}", soft_wrap=True)
    if not arguments.details:
        console.print("--details or --report shows every attack.", style="dim")
    choice, *cautions = (with_flags(sentence, arguments) for sentence in comparison.verdict_sentences())
    console.print(f"\n{choice}", style="bold")
    for sentence in cautions:
        console.print(sentence)
