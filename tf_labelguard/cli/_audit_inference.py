"""`labelguard audit property`, `membership` and `recommender`."""

import argparse
import functools
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tf_labelguard._base._errors import InputError, LimitExceeded
from tf_labelguard._base._files import check_writable, write_json, write_text
from tf_labelguard.cli._arguments import COUNT, SEED, Commands, quiet_tensorflow, within
from tf_labelguard.cli._model_options import add_guard_file_option, load_guard_files
from tf_labelguard.cli._table_options import FILE_HELP, add_table_options, comma_list, load_table, read_file

if TYPE_CHECKING:
    from tf_labelguard.audits import Audit

_GUARDS = ("none", "max-norm", "sum-kl:0.16", "label-dp:1")


def add_limit(parser: argparse.ArgumentParser) -> None:
    limit = within(float, 0.5, 1)
    parser.add_argument(
        "--fail-above", metavar="AUC", type=limit, help="exit 1 if the strongest attack is above"
    )


def enforce_limit(auc: float, arguments: argparse.Namespace) -> None:
    if arguments.fail_above is not None and auc > arguments.fail_above:
        raise LimitExceeded(
            f"The strongest attack reads {auc:.3f}, over --fail-above {arguments.fail_above:g}."
        )


def _parser(
    audits: Commands, name: str, question: str, audit: Callable[[argparse.Namespace], "Audit"]
) -> Any:
    parser = audits.add_parser(name, help=question, description=f"Measures {question}.")
    add_limit(parser)
    parser.add_argument("--seed", metavar="N", type=SEED, default=0, help="default: 0")
    parser.add_argument("--report", metavar="PATH", help="write an HTML page")
    parser.add_argument("--json", metavar="PATH", help="also write the result as JSON")
    add_table_options(parser, label=name != "recommender")
    parser.set_defaults(run=functools.partial(_run, audit))
    return parser.add_argument


def register(audits: Commands) -> None:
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
    enforce_limit(result.auc, arguments)


def _property(arguments: argparse.Namespace) -> "Audit":
    from tf_labelguard.audits._property import halves
    from tf_labelguard.evaluate import Task
    from tf_labelguard.evaluate._candidates import parse_guards
    from tf_labelguard.tabular import Table, class_labels

    load_guard_files(arguments)
    guards, table = parse_guards(arguments.guard or _GUARDS), load_table(arguments)
    flags = ("--property", "--property-positive")
    has_property = class_labels(table, arguments.property, arguments.property_positive, *flags)
    if has_property.max() > 1 or arguments.property == arguments.label:
        raise InputError("--property must differ from the label, and have two values or --property-positive.")
    halves(
        has_property, arguments.batch_size, arguments.seed
    )  # Refuses too few rows before TensorFlow loads.
    rest = Table(table.rows, {name: x for name, x in table.columns.items() if name != arguments.property})
    task = Task.of(rest, arguments.label, positive=arguments.positive, partner=arguments.partner)
    from tf_labelguard.audits.property_table import audit_table
    from tf_labelguard.reference import Recipe, WideAndDeep

    model = WideAndDeep(
        Recipe(wide_shrinkage=0, deep_shrinkage=0)
    )  # A penalty would move every embedding row.
    options = {"batch_size": arguments.batch_size, "seed": arguments.seed}
    return audit_table(
        model, task, has_property, guards, on_progress=functools.partial(print, file=sys.stderr), **options
    )


def _membership(arguments: argparse.Namespace) -> "Audit":
    import numpy as np

    from tf_labelguard.audits import audit_membership
    from tf_labelguard.tabular import raw_columns
    from tf_labelguard.tabular._labels import shared_classes

    if bool(arguments.model) == bool(arguments.server) or bool(arguments.server) != bool(arguments.name):
        raise InputError("Name the target: --model DIR, or --server HOST:PORT with --name.")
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
    if arguments.model:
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
