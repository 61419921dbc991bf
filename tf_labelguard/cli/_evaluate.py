"""`labelguard evaluate`: compare the guards on a file."""

import argparse
import os
import sys
from typing import TYPE_CHECKING

from tf_labelguard._base._errors import InputError
from tf_labelguard._base._files import check_writable, write_json, write_text
from tf_labelguard.cli._arguments import COUNT, SEED, Commands, quiet_tensorflow, within
from tf_labelguard.cli._model_options import add_model_options, load_guard_files, model_builder
from tf_labelguard.cli._table_options import FILE_HELP, add_table_options, comma_list, load_table

if TYPE_CHECKING:
    from tf_labelguard.evaluate import Task
    from tf_labelguard.evaluate._blueprint import UsersModel
    from tf_labelguard.tabular import InputSpec, Table

_DEMO_ROWS = 30_000
_MAX_ROWS = 2_000_000
_REPORT_MAX_LEAK = 0.75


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
        help="repeatable (default: none, frozen, max-norm, sum-kl-paper:0.16, sum-kl:0.16, label-dp:1); also "
        "max-norm-positives, isotropic:POWER, pooled:SUM_KL",
    )
    add(
        "--groups",
        metavar="COLS",
        type=comma_list,
        action="extend",
        default=[],
        help="the partner's columns by which pooled counts positives; adds it to the default guards",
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


def _table(
    arguments: argparse.Namespace, inputs: "dict[str, InputSpec] | None" = None
) -> "tuple[Table, str]":
    """The table, and its label's name."""
    from tf_labelguard.tabular import click_log

    if arguments.file is not None:
        table = load_table(arguments, max_rows=arguments.max_rows, seed=arguments.seed, inputs=inputs)
        return table, arguments.label
    for flag in ("label", "positive", "drop", "categorical", "columns"):
        if getattr(arguments, flag):
            raise InputError(f"--{flag} says how to read a file, but none is named. Add FILE.")
    return click_log(min(_DEMO_ROWS, arguments.max_rows), arguments.seed), "click"


def _model_and_task(arguments: argparse.Namespace) -> "tuple[UsersModel | None, Task]":
    """The model is None for the reference model, so that bad input is refused before TensorFlow loads."""
    from tf_labelguard.evaluate import Task
    from tf_labelguard.evaluate._compare import (
        users_model,
    )
    from tf_labelguard.evaluate._data import task_for_inputs

    labelling = {"positive": arguments.positive, "time": arguments.time}
    build = model_builder(arguments)
    if build is None:
        return None, Task.of(*_table(arguments), partner=arguments.partner, **labelling)
    model = users_model(build, arguments.cut, partner_inputs=arguments.partner)
    table, label = _table(arguments, model.specs)
    sides = model.partner_inputs, model.own_inputs
    return model, task_for_inputs(table, model.specs, *sides, label=label, **labelling)


def _run(arguments: argparse.Namespace) -> None:
    quiet_tensorflow()
    from tf_labelguard.cli._evaluate_output import progress_bars, show
    from tf_labelguard.evaluate._compare import (
        check_limits,
        choose_guards,
        giveaways_of,
        parse_guards,
        plan,
        run_comparison,
        source_name,
    )
    from tf_labelguard.evaluate._data import with_roles
    from tf_labelguard.evaluate._results import Settings

    synthetic, max_leak = arguments.file is None, arguments.max_leak
    _check_outputs(arguments)
    load_guard_files(arguments)
    specs = parse_guards(arguments.guard) if arguments.guard else None
    if arguments.report and max_leak is None and arguments.canaries != 0:
        max_leak = _REPORT_MAX_LEAK
    check_limits(max_leak, arguments.canaries)
    model, task = _model_and_task(arguments)
    task = with_roles(task, arguments.shadow_inputs, arguments.groups)
    specs = choose_guards(task, specs, sweep=bool(arguments.report))
    wanted = Settings(
        epochs=arguments.epochs,
        batch_size=arguments.batch_size,
        seeds=tuple(range(arguments.seed, arguments.seed + arguments.seeds)),
        max_leak=max_leak,
        attacked_rows=_DEMO_ROWS if synthetic else Settings.attacked_rows,
    )
    settings, giveaways = plan(task, wanted, arguments.canaries), giveaways_of(task)
    for note in (*(() if synthetic else task.table.notes), *giveaways):
        print(note, file=sys.stderr)

    from tf_labelguard.reference import WideAndDeep

    with progress_bars(specs) as advance:
        comparison = run_comparison(
            model or WideAndDeep(),
            task,
            specs,
            settings,
            source="A synthetic click log" if synthetic else source_name(arguments.file),
            synthetic=synthetic,
            giveaways=giveaways,
            on_progress=advance,
        )
    show(comparison, details=arguments.details)
    if arguments.json is not None:
        write_json(arguments.json, comparison.document())
    if arguments.report is not None:
        write_text(arguments.report, comparison.html())
