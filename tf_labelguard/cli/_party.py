"""`labelguard party`: one side of a real split."""

import argparse
import contextlib
import dataclasses
import inspect
import re
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tf_labelguard import guards
from tf_labelguard._base._errors import InputError, LimitExceeded
from tf_labelguard._base._files import check_writable, write_json
from tf_labelguard.cli._arguments import COUNT, SEED, Commands, quiet_tensorflow, with_flags, within
from tf_labelguard.cli._model_options import add_model_options, load_guard_files, load_model
from tf_labelguard.cli._table_options import FILE_HELP, add_table_options, comma_list

if TYPE_CHECKING:
    from tf_labelguard.monitor import LeakageMonitor

_LIST: dict[str, Any] = {"type": comma_list, "action": "extend", "default": []}
_COUNT: dict[str, Any] = {"metavar": "N", "type": COUNT}


def _address(text: str) -> str:
    if not (found := re.fullmatch(r"[^/\s]+:([0-9]{1,5})", text)) or int(found[1]) > 65535:
        raise argparse.ArgumentTypeError(f"give HOST:PORT, such as 127.0.0.1:7000, not {text}")
    return text


def register(commands: Commands) -> None:
    """A flag is the keyword of its name. One that is left out is None, and leaves the keyword's default."""
    parent = commands.add_parser("party", help="train one side of a split model over the network")
    parent.set_defaults(run=_run)
    sides = parent.add_subparsers(dest="side", metavar="SIDE", required=True)
    active = _side(sides, "active", "holds the labels")
    _side(sides, "passive", "holds only features")

    add = active.add_argument_group("the guard").add_argument
    add("--guard", metavar="NAME[:STRENGTH]", default="label-dp:1", help="default: label-dp:1")
    add(
        "--max-epsilon", metavar="E", type=float, help="the most to spend (default: as the guard's name says)"
    )
    add(
        "--revision",
        metavar="N",
        type=within(int, 0, 2**31),
        help="another number draws all private labels anew, and spends the budget again (default: the last)",
    )
    add("--users", metavar="COL", help="names each row's user, so that the guarantee is for users")
    add("--rows-per-user", **_COUNT, help="how many of them label DP reports (default: 1)")
    add("--looks", metavar="COL", help="counts the earlier looks at each row's label, for late conversions")
    add("--passes", **_COUNT, help="for sum-kl, how often a row is sent in all (default: --epochs)")

    add = active.add_argument_group("training").add_argument
    add("--dry-run", action="store_true", help="match and count, and train nothing")
    add("--run-name", metavar="NAME", help="another name begins another run, with the same key")
    add("--epochs", **_COUNT, help="default: 6")
    add("--patience", **_COUNT, help="stop after so many epochs with no lower validation loss")
    add("--batch-size", metavar="N", type=within(int, 64, 2**19), help="default: 1024")
    add("--checkpoint-every", metavar="STEPS", type=COUNT, help="default: 100")
    add("--public", metavar="OUTPUTS", **_LIST, help="outputs of --model whose labels the partner has")
    add("--weight", metavar="COL", help="each row's weight")
    add("--sample-weights", choices=("public", "private"), help="whether the partner knows those weights")

    add = active.add_argument_group("the monitor").add_argument
    add("--max-leak", metavar="AUC", type=float, help="a higher leak fails a run whose guard has no proof")
    add("--prometheus", metavar="HOST:PORT", type=_address, help="serve the latest report at /metrics")
    add("--json-lines", metavar="PATH", help="append each report to this file")


def _side(sides: Commands, name: str, purpose: str) -> argparse.ArgumentParser:
    """The flags that both sides have."""
    description, is_active = f"The party that {purpose}. Run it again to resume.", name == "active"
    parser = sides.add_parser(name, help=purpose, description=description)
    add = parser.add_argument
    add("file", metavar="FILE", help=FILE_HELP)
    add("--id", metavar="COL", required=True, help="the column that names each example")
    add(
        "--match",
        choices=("exact", "intersect", "partner"),
        help="train on IDs that must be the same, on the common IDs, or on all the partner's, with the "
        "active party's FILE as a log of conversions (default: exact)",
    )
    add("--warm-start", action="store_true", help="train on from the last published run in --out")
    add("--groups", metavar="COLS", **_LIST, help="the passive party's columns that pooled labels count by")
    add("--out", metavar="DIR", help=f"state and exports, the same every day (default: labelguard-{name})")
    add("--seed", metavar="N", type=SEED, help="fixes the first weights and the batches, and no noise")
    add("--json", metavar="PATH", help="also write the result as JSON")

    add = parser.add_argument_group("the connection").add_argument
    flag = "--listen" if is_active else "--connect"
    add(flag, dest="address", metavar="HOST:PORT", type=_address, required=True)
    add("--cert", metavar="PEM", help="this party's certificate")
    add("--key", metavar="PEM", help="its private key")
    add("--ca", metavar="PEM", help="who signed the other party's certificate")
    if is_active:
        add(
            "--peer",
            metavar="NAME[=TENSORS]",
            action="append",
            help="a name in the partner's certificate; for several, give each with its part of --cut",
        )
        add("--partners", **_COUNT, help="how many parties send the cut (default: 1)")
    else:
        add("--peer", metavar="NAME", help="a name in its certificate (default: the host in --connect)")
    add("--plaintext", action="store_true", help="no encryption, and no check of who the partner is")
    add("--timeout", metavar="S", type=within(float, 0.1, 10**7), help="of any wait (default: 300)")
    add_model_options(parser, active=is_active)
    add_table_options(parser, label=is_active)
    return parser


def _run(arguments: argparse.Namespace) -> None:
    quiet_tensorflow()
    from tf_labelguard import parties
    from tf_labelguard.monitor import LeakBudgetExceeded

    def on_listen(port: int) -> None:
        print(f"Listening on {arguments.address.rpartition(':')[0]}:{port}", flush=True)

    try:
        if arguments.side == "passive":
            _call(parties.connect, "partner", arguments)
            return
        load_guard_files(arguments)
        with contextlib.ExitStack() as stack:
            peer, watcher = _peers(arguments.peer), _monitor(arguments, stack)
            _call(parties.serve, "head", arguments, peer=peer, monitor=watcher, on_listen=on_listen)
    except LeakBudgetExceeded as breach:
        raise LimitExceeded(f"{breach} No side published the run.") from None
    except ValueError as error:  # The guards and `protect` raise this for a setting that the user can mend.
        raise InputError(str(error)) from error


def _call(side: Callable[..., dict[str, Any]], half: str, arguments: argparse.Namespace, **made: Any) -> None:
    """Calls `serve` or `connect` with the flags that it takes, and with what is `made` of the others."""
    import keras

    from tf_labelguard import parties, reference, split

    def notify(message: str) -> None:
        print(f"Warning: {with_flags(message, arguments)}", file=sys.stderr, flush=True)

    if arguments.json is not None:
        check_writable(arguments.json, source=arguments.file)
    files = {"certificate": arguments.cert, "key": arguments.key, "ca": arguments.ca}
    if any(files.values()) if arguments.plaintext else not all(files.values()):
        raise InputError(
            "Give --cert, --key and --ca for mutual TLS, or --plaintext alone on a trusted network."
        )
    if arguments.seed is not None:
        keras.utils.set_random_seed(arguments.seed)
    if (model := load_model(arguments)) is not None:  # Only its half is used, and `serve` brings the guard.
        model = getattr(split.protect(model, cut=arguments.cut, guard="frozen"), half)
    made |= {
        "model": model or reference.WideAndDeep(),
        "data": parties.Files(arguments.file, arguments.columns, arguments.drop, arguments.categorical),
        "ids": arguments.id,
        "tls": None if arguments.plaintext else parties.Tls(**files),
        "on_step": _progress(),
        "on_notice": notify,
    }
    keywords, given = inspect.signature(side).parameters, vars(arguments) | made
    result = side(**{name: value for name, value in given.items() if name in keywords and value is not None})
    _print_result(result)
    if arguments.json is not None:
        write_json(arguments.json, result)


def _peers(given: list[str] | None) -> list[str] | dict[str, list[str]] | None:
    if given is None or not any("=" in each for each in given):
        return given
    return {name: comma_list(tensors) for name, _, tensors in (each.partition("=") for each in given)}


def _monitor(arguments: argparse.Namespace, stack: contextlib.ExitStack) -> "LeakageMonitor":
    from tf_labelguard import monitor

    sinks: list[Callable[[monitor.Report], None]] = []
    on_breach = "warn" if guards.parse(arguments.guard).has_proof or arguments.max_leak is None else "stop"
    if arguments.json_lines is not None:
        check_writable(arguments.json_lines, source=arguments.file)
        sinks.append(monitor.JsonLinesSink(arguments.json_lines))
    if arguments.prometheus is not None:
        host, _, port = arguments.prometheus.rpartition(":")
        sinks.append(stack.enter_context(contextlib.closing(monitor.PrometheusSink(int(port), address=host))))
    return monitor.LeakageMonitor(
        every=20, window=200_000, sinks=sinks, budget=arguments.max_leak, on_breach=on_breach
    )


def _progress() -> Callable[[int, int], None]:
    shown = -1

    def show(step: int, steps: int) -> None:
        nonlocal shown
        if (twentieth := 20 * step // steps) != shown:
            shown = twentieth
            print(f"Step {step:,} of {steps:,}", file=sys.stderr, flush=True)

    return show


def _figure(value: float | None) -> str:
    return "not measurable" if value is None else f"{value:.3f}"


def _print_result(result: dict[str, Any]) -> None:
    if "positives" in result:
        print(f"Matched {result['rows_matched']:,} rows, {result['positives']:,} of them positive.")
    if "runs" in result:
        _print_figures(result)
    export = result.get("export")
    print(f"This half of the model is in {export}." if export else "Nothing was trained.")


def _print_figures(result: dict[str, Any]) -> None:
    from tf_labelguard.privacy import PrivacyStatement

    (run,) = result["runs"]
    print(f"{run['guard']}: test AUC {_figure(run['test_auc'])}, calibration {_figure(run['calibration'])}.")
    for name, other in run.get("other_outputs", {}).items():
        print(f"The output {name!r} has the test AUC {_figure(other['test_auc'])}.")
    if "shareable_export" in result:
        auc = _figure(run.get("shareable_auc"))
        print(
            f"The head that the partner may keep has the AUC {auc}, and is in {result['shareable_export']}."
        )
    leaks = ", ".join(f"{name} {auc:.2f}" for name, auc in run["leak_auc"].items())
    print(f"Leak AUC: {leaks}. That is on true labels, so it includes what the features predict.")
    names = {field.name for field in dataclasses.fields(PrivacyStatement)}
    print(PrivacyStatement(**{name: value for name, value in result["privacy"].items() if name in names}))
