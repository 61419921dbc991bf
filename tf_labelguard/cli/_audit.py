"""`labelguard audit`: what a model or its traffic gives away."""

import argparse
import functools
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tf_labelguard._base._errors import InputError, LimitExceeded
from tf_labelguard._base._files import check_writable, write_json, write_text
from tf_labelguard.cli._arguments import COUNT, SEED, Commands, quiet_tensorflow, within
from tf_labelguard.cli._model_options import add_guard_file_option, load_guard_files
from tf_labelguard.cli._table_options import FILE_HELP, add_table_options, comma_list, load_table, read_file

if TYPE_CHECKING:
    from tf_labelguard.audits import Audit
    from tf_labelguard.audits._gradients import GradientAudit
    from tf_labelguard.audits._targets import Train

_GUARDS = ("none", "max-norm", "sum-kl:0.16", "label-dp:1")


def register(commands: Commands) -> None:
    parser = commands.add_parser("audit", help="measure what a model or its gradients give away")
    audits = parser.add_subparsers(title="audits", metavar="AUDIT", required=True)

    gradients = audits.add_parser(
        "gradients",
        help="attack cut-layer gradients dumped from any framework",
        description="Runs every label attack that the file's arrays allow.",
    )
    gradients.add_argument(
        "file",
        metavar="FILE.npz",
        help="gradients, labels; optionally clean, embeddings, ids, canaries, if_negative, if_positive",
    )
    gradients.add_argument(
        "--batch-size",
        type=int,
        metavar="N",
        help="rows in one training step (default: the file is one step)",
    )
    gradients.add_argument("--json", metavar="PATH", help="also write the result as JSON")
    _add_limit(gradients)
    gradients.set_defaults(run=_run_gradients)
    _register_inference(audits)


def _run_gradients(arguments: argparse.Namespace) -> None:
    from tf_labelguard.audits._gradients import audit_gradients

    if arguments.json is not None:
        check_writable(arguments.json, source=arguments.file)
    audit = audit_gradients(arguments.file, batch_size=arguments.batch_size)
    if arguments.json is not None:
        write_json(arguments.json, audit.document())
    _print_gradients(audit)
    _enforce_limit(audit.leaks[audit.worst].auc, arguments)


def _print_gradients(audit: "GradientAudit") -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table

    scored = "the canaries among " if audit.on_canaries else ""
    table = Table("Attack", title=f"Label leak on {scored}{audit.rows:,} rows", box=box.HORIZONTALS)
    for heading in ("AUC", "TPR at\n1% FPR", "TPR at\n0.1% FPR", "Chance\nup to", "Positives"):
        table.add_column(heading, justify="right")
    groups = {
        "From gradients": audit.from_gradients,
        "From embeddings alone": audit.from_embeddings,
        "Worst case": audit.informed,
    }
    for heading, names in groups.items():
        if names:
            table.add_row(heading, style="bold")
        for name in names:
            leak = audit.leaks[name]
            values = (leak.auc, leak.tpr_at_1pct_fpr, leak.tpr_at_0_1pct_fpr, leak.chance)
            figures = (f"{value:.3f}" for value in values)
            table.add_row(f"  {name}", *figures, f"{leak.positives:,}", end_section=name == names[-1])

    console = Console(markup=False, highlight=False, emoji=False)
    console.print(table)
    worst = audit.leaks[audit.worst]
    verdict = "above" if worst.auc > worst.chance else "within"
    console.print(
        f"The strongest attack on gradients is {audit.worst}: AUC {worst.auc:.3f}, {verdict} chance."
    )
    if not audit.on_canaries:
        console.print("Without canaries, the figures include what features predict anyway.")
    elif audit.epsilon_lower:
        console.print(f"With 95% confidence, epsilon is at least {audit.epsilon_lower:.2f}.")
    if audit.absent:
        console.print(
            f"Not run: {', '.join(f'{name} (needs {lack})' for name, lack in audit.absent.items())}."
        )
    if audit.skipped_batches:
        console.print(f"Batches skipped for NaN or infinity: {audit.skipped_batches:,}.")
    if audit.ignored:
        console.print(f"Arrays not used: {', '.join(map(ascii, audit.ignored))}.")


def _add_limit(parser: argparse.ArgumentParser) -> None:
    limit = within(float, 0.5, 1)
    parser.add_argument(
        "--fail-above", metavar="AUC", type=limit, help="exit 1 if the strongest attack is above"
    )


def _enforce_limit(auc: float, arguments: argparse.Namespace) -> None:
    if arguments.fail_above is not None and auc > arguments.fail_above:
        raise LimitExceeded(
            f"The strongest attack reads {auc:.3f}, over --fail-above {arguments.fail_above:g}."
        )


def _parser(
    audits: Commands, name: str, question: str, audit: Callable[[argparse.Namespace], "Audit"]
) -> Any:
    parser = audits.add_parser(name, help=question, description=f"Measures {question}.")
    _add_limit(parser)
    parser.add_argument("--seed", metavar="N", type=SEED, default=0, help="default: 0")
    parser.add_argument("--report", metavar="PATH", help="write an HTML page")
    parser.add_argument("--json", metavar="PATH", help="also write the result as JSON")
    add_table_options(parser, label=name != "recommender")
    parser.set_defaults(run=functools.partial(_run, audit))
    return parser.add_argument


def _register_inference(audits: Commands) -> None:
    add = _parser(audits, "property", "whether training shows a property that is not the label", _property)
    add("file", metavar="FILE", help=FILE_HELP)
    add("--property", metavar="COL", required=True, help="it is no input to the model")
    add("--property-positive", metavar="VALUES", help="which values have the property, if there are over two")
    add("--partner", metavar="COLS", type=comma_list, action="extend", help="its features (default: all)")
    add(
        "--guard",
        metavar="NAME[:STRENGTH]",
        action="append",
        help=f"the first is judged ({', '.join(_GUARDS)})",
    )
    add_guard_file_option(add)
    add("--batch-size", metavar="N", type=COUNT, default=32, help="rows in an observed batch (default: 32)")

    add = _parser(audits, "membership", "whether a model's answers show who it trained on", _membership)
    add("file", metavar="MEMBERS", help="rows that the model trained on")
    add("other", metavar="NON_MEMBERS", help="rows held out at random")
    add("--model", metavar="DIR", help="a SavedModel, or a folder of versions")
    add("--server", metavar="HOST:PORT", help="or a TF Serving gRPC address")
    add("--name", help="the model's name at --server")
    add("--ca", metavar="PEM", help="use TLS, and trust this authority")
    add(
        "--train",
        metavar="RECIPE",
        help="how the model was trained, for the strongest attack: FILE.py:FUNCTION, trees, network or "
        "linear; alone, it audits a model that it trains on MEMBERS",
    )
    add("--query-budget", metavar="N", type=within(int, 1000, 10**9), default=20_000, help="default: 20,000")
    add("--synthesis", choices=("marginals", "format"), default="marginals", help="default: marginals")

    add = _parser(
        audits, "recommender", "whether ranked lists show who a recommender trained on", _recommender
    )
    add("file", metavar="FILE", help="one row for each interaction")
    add("--user", metavar="COL", required=True)
    add("--item", metavar="COL", required=True)
    add("--target", choices=("item", "latent", "neural", "popular"), default="item", help="default: item")
    add(
        "--lists",
        metavar="FILE",
        help="or your system's lists: the same two columns, best first, and `member`",
    )
    add("--length", metavar="N", type=COUNT, default=100, help="items in a list (default: 100)")


def _run(audit: Callable[[argparse.Namespace], "Audit"], arguments: argparse.Namespace) -> None:
    for path in filter(None, (arguments.json, arguments.report)):
        for source in ("file", "other", "lists"):
            check_writable(path, source=getattr(arguments, source, None))
    quiet_tensorflow()
    result = audit(arguments)
    from tf_labelguard.audits._report import text_tables

    for title, rows in text_tables(result.attacks, result.tables).items():
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ("  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows)
        print(title, *lines, "", sep="\n")
    print(result.advice)
    if arguments.json is not None:
        write_json(arguments.json, result.document())
    if arguments.report is not None:
        write_text(arguments.report, result.html())
    _enforce_limit(result.auc, arguments)


def _property(arguments: argparse.Namespace) -> "Audit":
    from tf_labelguard.audits._property import halves
    from tf_labelguard.evaluate import Task
    from tf_labelguard.evaluate._candidates import parse_guards
    from tf_labelguard.tabular import Table, class_labels

    load_guard_files(arguments)
    guards, table = parse_guards(arguments.guard or _GUARDS), load_table(arguments)
    if any(spec.name == "pooled" for spec in guards):
        raise InputError("This audit cannot train under pooled labels. Name another --guard.")
    flags = ("--property", "--property-positive")
    has_property = class_labels(table, arguments.property, arguments.property_positive, *flags)
    if has_property.max() > 1 or arguments.property == arguments.label:
        raise InputError("--property must differ from the label, and have two values or --property-positive.")
    halves(
        has_property, arguments.batch_size, arguments.seed
    )  # Refuses too few rows before TensorFlow loads.
    rest = Table(table.rows, {name: x for name, x in table.columns.items() if name != arguments.property})
    task = Task.of(rest, arguments.label, positive=arguments.positive, partner=arguments.partner)
    from tf_labelguard.audits._property_table import audit_table
    from tf_labelguard.reference import Recipe, WideAndDeep

    model = WideAndDeep(
        Recipe(wide_shrinkage=0, deep_shrinkage=0)
    )  # A penalty would move every embedding row.
    options = {"batch_size": arguments.batch_size, "seed": arguments.seed}
    return audit_table(
        model, task, has_property, guards, on_progress=functools.partial(print, file=sys.stderr), **options
    )


def _recipe(text: str | None) -> "Train | str | None":
    if text in (None, "trees", "network", "linear"):
        return text
    file, _, name = str(text).rpartition(":")
    if not Path(file).is_file() or not callable(function := runpy.run_path(file).get(name)):
        raise InputError(
            f"--train takes trees, network, linear or an existing FILE.py:FUNCTION, not {text!r}."
        )
    return function


def _membership(arguments: argparse.Namespace) -> "Audit":
    import numpy as np

    from tf_labelguard.audits import audit_membership
    from tf_labelguard.tabular import raw_columns
    from tf_labelguard.tabular._labels import shared_classes

    named = [name for name in (arguments.model, arguments.server) if name]
    if len(named) > 1 or not (named or arguments.train) or bool(arguments.server) != bool(arguments.name):
        raise InputError("Name the target: --model DIR, --server HOST:PORT with --name, or --train RECIPE.")
    train = _recipe(arguments.train)
    tables = [
        load_table(argparse.Namespace(**{**vars(arguments), "file": f}))
        for f in (arguments.file, arguments.other)
    ]
    labels = shared_classes(tables, arguments.label, arguments.positive)
    records = [
        raw_columns(t, [n for n in t.columns if n != arguments.label], np.arange(t.rows)) for t in tables
    ]
    members, non_members = zip(records, labels, strict=True)
    options = {name: getattr(arguments, name) for name in ("query_budget", "synthesis", "seed")}
    options["train"] = train
    if not arguments.server:
        return audit_membership(arguments.model, members, non_members, **options)
    from tf_labelguard.serving import Client, ServingError, Tls

    try:
        with Client(
            arguments.server, arguments.name, tls=Tls(ca=arguments.ca) if arguments.ca else None
        ) as client:
            return audit_membership(client, members, non_members, **options)
    except ServingError as error:
        raise InputError(
            f"{arguments.server} answered {error.code.name}. Check --server and --name."
        ) from error


def _recommender(arguments: argparse.Namespace) -> "Audit":
    import numpy as np

    from tf_labelguard.audits import audit_recommender
    from tf_labelguard.tabular import binary_labels, raw_columns, read_table

    names = [arguments.user, arguments.item]
    arguments.categorical = [*arguments.categorical, *names]

    def pairs(table: Any) -> list[np.ndarray]:
        if any(table.columns[name].missing.any() for name in names) or len(set(names)) < 2:
            raise InputError("--user and --item must be two columns with no missing value. Remove such rows.")
        return [x.astype(str) for x in raw_columns(table, names, np.arange(table.rows)).values()]

    options = {name: getattr(arguments, name) for name in ("target", "length", "seed")}
    if arguments.lists:
        table = read_table(arguments.lists, categorical=names)
        (users, items), options["lists"] = pairs(table), {}
        for user, item in zip(users.tolist(), items.tolist(), strict=True):
            options["lists"].setdefault(user, []).append(item)
        inside = binary_labels(table, "member").values == 1
        options["members"] = set(users[inside].tolist())
        if options["members"] & set(users[~inside].tolist()):
            raise InputError(
                "The two sets overlap: some users in --lists are both members and not. Mend them."
            )
    return audit_recommender(*pairs(read_file(arguments)), **options)
