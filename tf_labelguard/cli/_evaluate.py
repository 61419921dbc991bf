"""`labelguard evaluate`: compare the guards on a file."""

import argparse
import ctypes
import dataclasses
import gc
import logging
import os
import platform
import sys
from typing import TYPE_CHECKING

from tf_labelguard._base._errors import InputError
from tf_labelguard._base._files import check_writable, write_json, write_text
from tf_labelguard.cli._arguments import (
    COUNT,
    SEED,
    Commands,
    plain_console,
    quiet_tensorflow,
    with_flags,
    within,
)
from tf_labelguard.cli._model_options import add_model_options, load_guard_files, model_builder
from tf_labelguard.cli._table_options import FILE_HELP, add_table_options, list_option, reading_options
from tf_labelguard.guards import GuardSpec

if TYPE_CHECKING:
    from tf_labelguard.evaluate import Comparison

_DEMO_ROWS = 30_000
_REPORT_MAX_LEAK = 0.75
_M_TOP_PAD = -2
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
    list_option(parser, "--partner", "its features (default: all)", default=None)
    add("--time", metavar="COL", help="test on the latest rows by this column")
    add(
        "--guard",
        metavar="NAME[:STRENGTH]",
        action="append",
        help="repeatable (default: max-norm, sum-kl, label-dp and pooled, as mild as --max-leak allows); "
        "also sum-kl-paper, max-norm-positives and isotropic. none and frozen always run",
    )
    list_option(parser, "--groups", "the partner's columns that may pool labels (default: all that repeat)")
    add("--epochs", metavar="N", type=COUNT, default=6, help="default: 6")
    add("--batch-size", metavar="N", type=COUNT, default=1024, help="default: 1024")
    add("--seed", metavar="N", type=SEED, default=0, help="the first seed (default: 0)")
    add("--seeds", metavar="N", type=within(int, 1, 1000), default=1, help="repeat, for 95%% intervals")
    add("--max-rows", metavar="N", type=COUNT, default=2_000_000, help="sample a larger file (2 million)")
    add("--max-leak", metavar="AUC", type=float, help="recommend the best guard whose leak stays within this")
    add(
        "--canaries",
        metavar="SHARE",
        type=float,
        help="training labels to replace by random ones (default: 0, or with --max-leak as many as it needs)",
    )
    add("--details", action="store_true", help="also print every attack's figures")
    add(
        "--report",
        metavar="PATH",
        help=f"write an HTML page; implies a sweep and --max-leak {_REPORT_MAX_LEAK}",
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


def _tune_process() -> None:
    """Saves time by settings that a library may not touch."""
    gc.set_threshold(50_000, 20, 100)  # Tracing makes many objects, and a collection walks all TensorFlow's.
    sys.setswitchinterval(0.0005)  # Or while a step is traced, each of the attacks' NumPy calls waits 5 ms.
    # glibc would return each step's arrays to the system, and fault them in again: a third of the time.
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_TOP_PAD, 2**26)


def _run(arguments: argparse.Namespace) -> None:
    quiet_tensorflow()
    logging.getLogger("tf_labelguard.limits").setLevel(logging.ERROR)  # The table shows each guard's leak.
    _tune_process()
    from tf_labelguard import evaluate, reference, tabular

    _check_outputs(arguments)
    load_guard_files(arguments)
    data, label, max_leak = arguments.file, arguments.label, arguments.max_leak
    if arguments.file is None:
        for flag in ("label", "positive", *reading_options(arguments)):
            if getattr(arguments, flag):
                raise InputError(f"--{flag} says how to read a file, but none is named. Add FILE.")
        data, label = tabular.click_log(min(_DEMO_ROWS, arguments.max_rows), arguments.seed), "click"
    if arguments.report and max_leak is None and arguments.canaries != 0:
        max_leak = _REPORT_MAX_LEAK

    log = plain_console(stderr=True)
    status, done = log.status("Starting"), dict[GuardSpec, float]()

    def advance(guard: GuardSpec, share: float) -> None:
        """A terminal shows the guard's progress, and a log one line as each guard starts."""
        if guard not in done and not log.is_terminal:
            log.print(f"Training with {guard.text}")
        done[guard] = done.get(guard, 0) + share
        status.update(f"Training with {guard.text}: {done[guard]:.0%}")

    with status:
        comparison = evaluate.compare(
            model_builder(arguments) or reference.WideAndDeep(),
            data,
            label=label,
            guards=arguments.guard,
            max_leak=max_leak,
            sweep=bool(arguments.report),
            all_attacks=bool(arguments.details or arguments.json or arguments.report),
            read_options=reading_options(arguments),
            on_notice=lambda note: log.print(with_flags(note, arguments), soft_wrap=True),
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


def _show(comparison: "Comparison", arguments: argparse.Namespace) -> None:
    from tf_labelguard.evaluate._report import details, summary

    console = plain_console()
    console.print(f"{comparison.source}: {comparison.description()}", style="bold")
    if comparison.synthetic:
        console.print("The data is generated. Name a FILE and its --label to measure your own.")
    for table in details(comparison) if arguments.details else [summary(comparison)]:
        # At its natural width: a narrow terminal may wrap a line, but no figure is cut short.
        console.print(f"\n{table}", soft_wrap=True)
    if not arguments.details:
        console.print("--details or --report shows every attack.", style="dim")
    choice, *cautions = (with_flags(sentence, arguments) for sentence in comparison.sentences())
    console.print(f"\n{choice}", style="bold")
    for sentence in cautions:
        console.print(sentence)
