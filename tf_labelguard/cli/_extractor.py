"""`labelguard extractor train`: learn, judge and export an extractor for a table."""

import argparse
import os
import sys
from pathlib import Path
from typing import Any

from tf_labelguard._base._errors import InputError, LimitExceeded
from tf_labelguard._base._files import check_writable, write_json, write_text
from tf_labelguard.cli._arguments import COUNT, SEED, Commands, quiet_tensorflow, within
from tf_labelguard.cli._table_options import add_table_options, comma_list, read_file

_LAMBDAS = (0.0, 0.3, 0.6, 0.9)
_EXPORTED_LAMBDA = 0.6
_FEATURES = 16
_PLAIN_LEAK = 0.75  # An export that leaks this much gets a warning.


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
    add(
        "--recipe",
        choices=("bottleneck", "transport", "paper"),
        default="bottleneck",
        help="transport hides most, and its export also takes --private as an input (default: bottleneck)",
    )
    add(
        "--lambda",
        dest="lambdas",
        metavar="SHARE",
        type=within(float, 0, 1),
        action="append",
        help=f"repeatable; the nearest to {_EXPORTED_LAMBDA} is exported "
        f"(default: {', '.join(map(str, _LAMBDAS))})",
    )
    add(
        "--max-leak",
        metavar="AUC",
        type=within(float, 0.5, 1),
        help="export the least lambda that keeps attackers within this, or nothing (exit 1)",
    )
    add("--features", metavar="N", type=within(int, 1, 4096), help=f"default: {_FEATURES}")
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
    from tf_labelguard.tiprdc._table_recipes import Plan
    from tf_labelguard.tiprdc._tables import Job

    lambdas = set(arguments.lambdas or _LAMBDAS)
    if arguments.recipe == "transport":
        if arguments.lambdas or arguments.features:
            print("--lambda and --features have no effect on --recipe transport.", file=sys.stderr)
        lambdas = {1.0}
    plan = Plan(
        recipe=arguments.recipe,
        budgets=[*lambdas],
        budget=min(lambdas, key=lambda each: abs(each - _EXPORTED_LAMBDA)),
        max_leak=arguments.max_leak,
        features=arguments.features or _FEATURES,
        steps=arguments.steps,
        seed=arguments.seed,
    )
    job = Job(table, inputs, private, task, plan)
    result = {**job.run(out, lambda text: print(text, file=sys.stderr)), "task": arguments.task}
    _show(result)
    write_text(arguments.plot or out / "trade-off.svg", trade_off(result))
    if arguments.json is not None:
        write_json(arguments.json, result)
    cure = "--drop the closest proxies"
    if arguments.recipe != "transport":
        cure = f"--recipe transport, a higher --lambda, fewer --features, or {cure}"
    if result["export"] is None:
        raise LimitExceeded(
            f"An attacker reads {result['attacker_auc']:.3f}, over --max-leak {arguments.max_leak:g}, so "
            f"nothing was exported. Try {cure}."
        )
    print(f"Exported to {result['export']}. Try it with: labelguard serve {out}")
    _warn(result, cure)


def _show(result: dict[str, Any]) -> None:
    from tf_labelguard.tabular._table import listing

    has_lambda = result["recipe"]["name"] != "transport"
    rows = [(f"lambda {point['budget']:g}, validation", point) for point in result["sweep"] if has_lambda]
    rows += [("raw features, test", result["raw"]), ("rival raw columns, test", result["rival"])]
    rows += [(f"export (lambda {result['budget']:g}), test" if has_lambda else "export, test", result)]
    if repeats := result.get("repeats"):
        rows += [("  a record and an edit of it", repeats["edited_record"])]
        rows += [("  two versions", repeats["two_versions"])]
        rows += [
            (f"  {repeats['several_records']['records']} records of one person", repeats["several_records"])
        ]
    print(f"{'':30}{'best attacker AUC':>18}{'task AUC':>10}{'found at 1% false':>19}")
    for title, point in rows:
        task = f"{point['task_auc']:.3f}" if "task_auc" in point else ""
        print(f"{title:30}{point['attacker_auc']:18.3f}{task:>10}{point['tpr_at_1pct_fpr']:19.1%}")
    print(f"The export's attacker AUC has a standard error of {result['standard_error']:.3f}.")
    if not has_lambda:
        print(
            f"The judge had {result['rows_not_trained_on']:,} rows that the transport never saw. "
            "A receiver who knows the attribute of more such rows can read more."
        )
    print(f"The rival leaves out {listing(result['rival']['left_out']) or 'no column'}.")


def _warn(result: dict[str, Any], cure: str) -> None:
    leak, rival, limit = result["attacker_auc"], result["rival"], result["max_leak"]
    repeated = max(each["attacker_auc"] for each in result["repeats"].values())
    warnings = []
    if limit is None and leak >= _PLAIN_LEAK:
        warnings.append(
            f"this export does NOT hide the private attribute: an attacker reads it with AUC {leak:.3f}. "
            f"Do not share its features. Try {cure}, and set --max-leak to refuse such an export."
        )
    elif repeated > (limit or _PLAIN_LEAK):
        warnings.append(
            f"from several releases of one person an attacker reads up to {repeated:.3f}. "
            "Release each person once, or keep their releases from being linked."
        )
    if rival["attacker_auc"] <= leak and rival["task_auc"] >= result["task_auc"]:
        warnings.append("the rival's raw columns leak no more than this export, and serve the task as well.")
    for text in warnings:
        print(f"WARNING: {text}", file=sys.stderr)
