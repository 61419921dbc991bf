"""`labelguard extractor train`: learn, judge and export an extractor for a table, text or images."""

import argparse
import os
from pathlib import Path
from typing import Any

from tf_labelguard._base._errors import InputError
from tf_labelguard._base._files import check_writable, write_json, write_text
from tf_labelguard.cli._arguments import COUNT, SEED, Commands, quiet_tensorflow, within
from tf_labelguard.cli._table_options import FILE_HELP, add_table_options, list_option, reading_options

_SETTINGS = ["private", "private_positive", "task", "positive", "text", "image", "backbone", "recipe"]
_SETTINGS += ["budgets", "max_leak", "features", "steps", "seed"]
_REPEATS = {
    "edited_record": "  a record and an edit of it",
    "two_versions": "  two versions",
    "several_records": "  {records} records of one person",
}


def register(commands: Commands) -> None:
    parent = commands.add_parser("extractor", help="features that hide a private attribute")
    parser = parent.add_subparsers(metavar="ACTION", required=True).add_parser(
        "train",
        help="train, judge and export an extractor",
        description="Train an extractor that hides --private, judge it with fresh attackers, and export it.",
    )
    add = parser.add_argument
    add("file", metavar="FILE", help=FILE_HELP)
    list_option(parser, "--private", "what to hide", required=True)
    add("--private-positive", metavar="VALUES", help="makes one --private column binary, as in '>=45'")
    add("--task", metavar="COL", required=True, help="what the features should predict; never trained on")
    source = parser.add_mutually_exclusive_group().add_argument
    source("--text", metavar="COL", help="read only this column, as text")
    source("--image", metavar="COL", help="read only this column, as paths of images, relative to FILE")
    add("--backbone", metavar="NAME", help="BERT or DINOv2 on the Hugging Face hub or in a folder, or .keras")
    add("--out", metavar="DIR", required=True, help="gets a new numbered version")
    add(
        "--recipe",
        choices=("bottleneck", "transport", "paper"),
        default="bottleneck",
        help="transport hides most, and its export also takes --private as an input (default: bottleneck)",
    )
    add(
        "--lambda",
        dest="budgets",
        metavar="SHARE",
        type=within(float, 0, 1),
        action="append",
        help="repeatable; the nearest to 0.6 is exported, or to 0.45 for text or images",
    )
    add(
        "--max-leak",
        metavar="AUC",
        type=within(float, 0.5, 1),
        help="export the least lambda that keeps attackers within this, or nothing (exit 1); "
        "without it, no export may leak over 0.75",
    )
    add("--features", metavar="N", type=within(int, 1, 4096), help="default: 16")
    add("--steps", metavar="N", type=COUNT, help="for each lambda (default: 3000, or 1500 on a backbone)")
    add("--seed", metavar="N", type=SEED, default=0, help="default: 0")
    add("--plot", metavar="PATH", help="the trade-off, as SVG (default: trade-off.svg in DIR)")
    add("--json", metavar="PATH", help="also write the result as JSON")
    add_table_options(parser, label=False)
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> None:
    for path in filter(None, (arguments.json, arguments.plot)):
        check_writable(path, source=arguments.file)
    if (out := Path(arguments.out)).exists() and not (out.is_dir() and os.access(out, os.W_OK)):
        raise InputError(f"--out {out} is not a folder that can be written. Choose another.")
    quiet_tensorflow()
    from tf_labelguard import tiprdc

    settings = {name: getattr(arguments, name) for name in _SETTINGS}
    try:
        published = tiprdc.train(arguments.file, out, read_options=reading_options(arguments), **settings)
    except tiprdc.NotPublished as refusal:
        _report(refusal.result, arguments)
        raise
    _report(published.result, arguments)
    print(f"Exported to {published.path}. Try it with: labelguard serve {out}")


def _report(result: dict[str, Any], arguments: argparse.Namespace) -> None:
    _show(result)
    Path(arguments.out).mkdir(parents=True, exist_ok=True)
    write_text(arguments.plot or Path(arguments.out, "trade-off.svg"), _trade_off(result))
    if arguments.json is not None:
        write_json(arguments.json, result)


def _show(result: dict[str, Any]) -> None:
    from tf_labelguard.tabular._table import listing

    has_lambda = result["recipe"]["name"] != "transport"
    rows = [(f"lambda {point['budget']:g}, validation", point) for point in result["sweep"] if has_lambda]
    rows += [("raw features, test", result["raw"])]
    if rival := result["rival"]:
        rows += [("rival raw columns, test", rival)]
    rows += [(f"export (lambda {result['budget']:g}), test" if has_lambda else "export, test", result)]
    rows += [(_REPEATS[name].format(**point), point) for name, point in result.get("repeats", {}).items()]
    print(f"{'':30}{'best attacker AUC':>18}{'task AUC':>10}{'found at 1% false':>19}")
    for title, point in rows:
        task = f"{point['task_auc']:.3f}" if "task_auc" in point else ""
        print(f"{title:30}{point['attacker_auc']:18.3f}{task:>10}{point['tpr_at_1pct_fpr']:19.1%}")
    print(
        f"The export's attacker AUC has a standard error of {result['standard_error']:.3f}. The judge had "
        f"{result['rows_not_trained_on']:,} rows that the extractor never saw."
    )
    if (gain := result["raw"]["task_auc"] - 0.5) > 0:
        print(f"It keeps {(result['task_auc'] - 0.5) / gain:.0%} of the task's AUC above 0.5.")
    if rival:
        print(f"The rival leaves out {listing(rival['left_out']) or 'no column'}.")


def _trade_off(result: dict[str, Any]) -> str:
    from matplotlib.figure import Figure

    from tf_labelguard._base._html import svg

    figure = Figure(figsize=(6.5, 4.2), layout="constrained")
    axes, sweep = figure.subplots(), result["sweep"]
    leaks, aucs = ([point[name] for point in sweep] for name in ("attacker_auc", "task_auc"))
    if result["recipe"]["name"] != "transport":
        axes.plot(leaks, aucs, "o-", color="#0072B2", label="by lambda, on validation rows")
        for point, at in zip(sweep, zip(leaks, aucs, strict=True), strict=True):
            axes.annotate(f"{point['budget']:g}", at, (5, -12), textcoords="offset points", color="#0072B2")
    for point, marker, colour, label in (
        (result, "D", "#D55E00", "chosen, on test rows"),
        (result["rival"], "s", "#009E73", "raw columns without the most telling"),
        (result["raw"], "*", "black", "raw features"),
    ):
        if point is not None:
            axes.plot(point["attacker_auc"], point["task_auc"], marker, color=colour, ms=9, label=label)
    axes.set(xlim=(0.49, 1.01), xlabel="Best fresh attacker's AUC (0.5 is chance)", ylabel="Task AUC")
    axes.legend(frameon=False, loc="lower right")
    return svg(figure)
