"""`labelguard audit`: what a model or its traffic gives away."""

import argparse
import functools
import runpy
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, cast

import tf_labelguard as lg
from tf_labelguard._base._errors import InputError, LimitExceeded
from tf_labelguard._base._files import check_writable, write_json, write_text
from tf_labelguard.cli._arguments import COUNT, SEED, Commands, quiet_tensorflow, within
from tf_labelguard.cli._model_options import add_guard_file_option, load_guard_files
from tf_labelguard.cli._table_options import FILE_HELP, add_table_options, comma_list, read_file

if TYPE_CHECKING:
    from tf_labelguard.audits import Audit
    from tf_labelguard.audits._gradients import GradientAudit
    from tf_labelguard.audits._targets import Train

_GUARDS = ("none", "max-norm", "sum-kl:0.16", "label-dp:1")
_Run = Callable[[argparse.Namespace], "Audit | GradientAudit"]


def register(commands: Commands) -> None:
    parser = commands.add_parser("audit", help="measure what a model or its gradients give away")
    audits = parser.add_subparsers(title="audits", metavar="AUDIT", required=True)

    add = _parser(audits, "gradients", "what any framework's gradients show of the labels", _gradients)
    arrays = "gradients, labels; optionally clean, embeddings, ids, canaries, if_negative, if_positive"
    add("file", metavar="FILE.npz", help=arrays)
    add("--batch-size", type=int, metavar="N", help="rows in one training step (default: the whole file)")

    add = _parser(audits, "property", "whether training shows a property that is not the label", _property)
    add("file", metavar="FILE", help=FILE_HELP)
    add("--property", metavar="COL", required=True, help="it is no input to the model")
    add("--property-positive", metavar="VALUES", help="which values have the property, if there are over two")
    add("--partner", metavar="COLS", type=comma_list, action="extend", help="its features (default: all)")
    defaults = ", ".join(_GUARDS)
    add("--guard", metavar="NAME[:STRENGTH]", action="append", help=f"the first is judged ({defaults})")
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

    add = _parser(audits, "recommender", "whether lists show who a recommender trained on", _recommender)
    add("file", metavar="FILE", help="one row for each interaction")
    add("--user", metavar="COL", required=True)
    add("--item", metavar="COL", required=True)
    add("--target", choices=("item", "latent", "neural", "popular"), default="item", help="default: item")
    add("--lists", metavar="FILE", help="or your own lists: the same two columns, best first, and `member`")
    add("--length", metavar="N", type=COUNT, default=100, help="items in a list (default: 100)")


def _parser(audits: Commands, name: str, question: str, audit: _Run) -> Callable[..., argparse.Action]:
    """Adds an audit with the options that all share, and returns the function that adds its own."""
    parser = audits.add_parser(name, help=question, description=f"Measures {question}.")
    parser.set_defaults(run=functools.partial(_run, audit), report=None)
    add = parser.add_argument
    add("--fail-above", metavar="AUC", type=within(float, 0.5, 1), help="exit 1 if an attack is above this")
    add("--json", metavar="PATH", help="also write the result as JSON")
    if name != "gradients":
        add("--seed", metavar="N", type=SEED, default=0, help="default: 0")
        add("--report", metavar="PATH", help="write an HTML page")
        add_table_options(parser, label=name != "recommender")
    return add


def _run(audit: _Run, arguments: argparse.Namespace) -> None:
    for path in {arguments.json, arguments.report} - {None}:
        for source in ("file", "other", "lists"):
            check_writable(path, source=getattr(arguments, source, None))
    quiet_tensorflow()
    result = audit(arguments)
    print(result)
    if arguments.json is not None:
        write_json(arguments.json, result.document())
    if arguments.report is not None:
        write_text(arguments.report, cast("Audit", result).html())
    if (limit := arguments.fail_above) is not None and result.auc > limit:
        raise LimitExceeded(f"The strongest attack reads {result.auc:.3f}, over --fail-above {limit:g}.")


def _gradients(arguments: argparse.Namespace) -> "GradientAudit":
    from tf_labelguard.audits._gradients import audit_gradients

    return audit_gradients(arguments.file, batch_size=arguments.batch_size)


def _property(arguments: argparse.Namespace) -> "Audit":
    from tf_labelguard.audits._property import halves
    from tf_labelguard.tabular import Table, class_labels

    load_guard_files(arguments)
    guards = [lg.guards.parse(name) for name in dict.fromkeys(arguments.guard or _GUARDS)]
    if any(spec.name == "pooled" for spec in guards):
        raise InputError("This audit cannot train under pooled labels. Name another --guard.")
    table, flags = read_file(arguments), ("--property", "--property-positive")
    has_property = class_labels(table, arguments.property, arguments.property_positive, *flags)
    if has_property.max() > 1 or arguments.property == arguments.label:
        raise InputError("--property must differ from the label, and have two values or --property-positive.")
    halves(has_property, arguments.batch_size, arguments.seed)  # Refuses too few rows before TF loads.
    rest = Table(table.rows, {name: x for name, x in table.columns.items() if name != arguments.property})
    task = lg.evaluate.Task.of(rest, arguments.label, positive=arguments.positive, partner=arguments.partner)
    from tf_labelguard.audits._property_table import audit_table
    from tf_labelguard.reference import Recipe, WideAndDeep

    model = WideAndDeep(Recipe(wide_shrinkage=0, deep_shrinkage=0))  # Those would move every embedding row.
    return audit_table(model, task, has_property, guards, arguments.batch_size, arguments.seed)


def _recipe(text: str | None) -> "Train | str | None":
    if text in (None, "trees", "network", "linear"):
        return text
    file, _, name = str(text).rpartition(":")
    if not Path(file).is_file() or not callable(function := runpy.run_path(file).get(name)):
        raise InputError(f"--train takes trees, network, linear or a FILE.py:FUNCTION, not {text!r}.")
    return function


def _membership(arguments: argparse.Namespace) -> "Audit":
    import numpy as np

    from tf_labelguard.tabular import raw_columns
    from tf_labelguard.tabular._labels import shared_classes

    named = [name for name in (arguments.model, arguments.server) if name]
    if len(named) > 1 or not (named or arguments.train) or bool(arguments.server) != bool(arguments.name):
        raise InputError("Name the target: --model DIR, --server HOST:PORT with --name, or --train RECIPE.")
    options = {name: getattr(arguments, name) for name in ("query_budget", "synthesis", "seed")}
    options["train"] = _recipe(arguments.train)
    held_out = argparse.Namespace(**{**vars(arguments), "file": arguments.other})
    tables, label = [read_file(arguments), read_file(held_out)], arguments.label
    records = (raw_columns(t, [n for n in t.columns if n != label], np.arange(t.rows)) for t in tables)
    members, non_members = zip(records, shared_classes(tables, label, arguments.positive), strict=True)
    if not arguments.server:
        return lg.audits.audit_membership(arguments.model, members, non_members, **options)
    tls = lg.serving.Tls(ca=arguments.ca) if arguments.ca else None
    try:
        with lg.serving.Client(arguments.server, arguments.name, tls=tls) as client:
            return lg.audits.audit_membership(client, members, non_members, **options)
    except lg.serving.ServingError as error:
        raise InputError(f"The server answered {error.code.name}. Check --server and --name.") from error


def _recommender(arguments: argparse.Namespace) -> "Audit":
    import numpy as np

    from tf_labelguard.tabular import Table, binary_labels, raw_columns, read_table

    names = [arguments.user, arguments.item]
    arguments.categorical = [*arguments.categorical, *names]

    def pairs(table: Table) -> list[np.ndarray]:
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
            raise InputError("The two sets overlap: some users in --lists are members and not. Mend them.")
    return lg.audits.audit_recommender(*pairs(read_file(arguments)), **options)
