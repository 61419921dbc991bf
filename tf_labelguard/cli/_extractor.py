"""`labelguard extractor train`: learn, judge and export a TIPRDC extractor for a table."""

import argparse
import os
import sys
from pathlib import Path
from typing import Any

from tf_labelguard._errors import InputError, LimitExceeded
from tf_labelguard._files import check_writable, write_json, write_text
from tf_labelguard.cli._arguments import COUNT, SEED, Commands, quiet_tensorflow, within
from tf_labelguard.cli._table_options import add_table_options, comma_list, read_file

_BUDGETS = (0.0, 0.3, 0.6, 0.9)
_BUDGET = 0.6


def register(commands: Commands) -> None:
    parent = commands.add_parser("extractor", help="features that hide a private attribute")
    parser = parent.add_subparsers(metavar="ACTION", required=True).add_parser(
        "train",
        help="train, judge and export an extractor",
        description="Train an extractor that hides --private, judge it with fresh attackers, and export it.",
    )
    add = parser.add_argument
    add("file", metavar="FILE", help="CSV, TSV or Parquet")
    add("--private", metavar="COLS", type=comma_list, action="extend", required=True, help="what to hide")
    add("--private-positive", metavar="VALUES", help="makes one --private column binary, as in '>=45'")
    add("--task", metavar="COL", required=True, help="what the features should predict; never trained on")
    add("--out", metavar="DIR", required=True, help="gets a new numbered version")
    add("--recipe", choices=("bottleneck", "paper"), default="bottleneck", help="default: bottleneck")
    add(
        "--lambda",
        dest="budgets",
        metavar="SHARE",
        type=within(float, 0, 1),
        action="append",
        help=f"repeatable; the nearest to {_BUDGET} is exported (default: {', '.join(map(str, _BUDGETS))})",
    )
    add(
        "--max-leak",
        metavar="AUC",
        type=within(float, 0.5, 1),
        help="export the least lambda that keeps attackers within this, or nothing (exit 1)",
    )
    add("--features", metavar="N", type=within(int, 1, 4096), default=16, help="default: 16")
    add("--steps", metavar="N", type=COUNT, default=3000, help="of 512 rows, for each lambda (default: 3000)")
    add("--seed", metavar="N", type=SEED, default=0, help="default: 0")
    add("--plot", metavar="PATH", help="the trade-off, as SVG (default: trade-off.svg in DIR)")
    add("--json", metavar="PATH", help="also write the result as JSON")
    add_table_options(parser, label=False)
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> None:
    from tf_labelguard.tabular import class_labels

    for path in filter(None, (arguments.json, arguments.plot)):
        check_writable(path, source=arguments.file)
    if (out := Path(arguments.out)).exists() and not (out.is_dir() and os.access(out, os.W_OK)):
        raise InputError(f"--out {out} is not a folder that can be written. Choose another.")
    if arguments.task in arguments.private:
        raise InputError(f"{arguments.task} is both --private and --task. Choose different columns.")
    table = read_file(arguments)
    private = {
        name: class_labels(table, name, arguments.private_positive, "--private", "--private-positive")
        for name in arguments.private
    }
    task = class_labels(table, arguments.task, arguments.positive, "--task", "--positive")
    inputs = [name for name in table.columns if name not in (*private, arguments.task)]

    quiet_tensorflow()
    from tf_labelguard.tiprdc._plot import trade_off
    from tf_labelguard.tiprdc._tables import Job, Plan

    budgets = set(arguments.budgets or _BUDGETS)
    budget = min(budgets, key=lambda each: abs(each - _BUDGET))
    options = {name: getattr(arguments, name) for name in ("recipe", "max_leak", "features", "steps", "seed")}
    job = Job(table, inputs, private, task, Plan(budgets=[*budgets], budget=budget, **options))
    result = {**job.run(out, lambda text: print(text, file=sys.stderr)), "task": arguments.task}
    _show(result)
    write_text(arguments.plot or out / "trade-off.svg", trade_off(result))
    if arguments.json is not None:
        write_json(arguments.json, result)
    if result["export"] is None:
        raise LimitExceeded(
            f"An attacker reads {result['attacker_auc']:.3f}, over --max-leak {arguments.max_leak:g}, so "
            "nothing was exported. Try a higher --lambda, fewer --features, or --drop the closest proxies."
        )
    print(f"Exported to {result['export']}. Try it with: labelguard serve {out}")


def _show(result: dict[str, Any]) -> None:
    rows = [(f"lambda {point['budget']:g}, validation", point) for point in result["sweep"]]
    rows += [("raw features, test", result["raw"]), (f"export (lambda {result['budget']:g}), test", result)]
    print(f"{'':30}{'best attacker AUC':>18}{'task AUC':>10}")
    for title, point in rows:
        print(f"{title:30}{point['attacker_auc']:18.3f}{point['task_auc']:10.3f}")
