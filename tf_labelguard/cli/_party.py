"""`labelguard party`: one side of a real split."""

import argparse
import contextlib
import dataclasses
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

from tf_labelguard import guards
from tf_labelguard._base._errors import InputError
from tf_labelguard._base._files import check_writable, write_json
from tf_labelguard.cli._arguments import COUNT, SEED, Commands, quiet_tensorflow, within
from tf_labelguard.cli._model_options import add_model_options, load_guard_files
from tf_labelguard.cli._table_options import FILE_HELP, add_table_options, comma_list

_FLAGS = {"ids": "id"}


def _address(text: str) -> str:
    if not (found := re.fullmatch(r"[^/\s]+:([0-9]{1,5})", text)) or int(found[1]) > 65535:
        raise argparse.ArgumentTypeError(f"give HOST:PORT, such as 127.0.0.1:7000, not {text}")
    return text


def _side(sides: Commands, name: str, purpose: str, run: Callable[..., None]) -> argparse.ArgumentParser:
    parser = sides.add_parser(
        name, help=purpose, description=f"The party that {purpose}. Run it again to resume."
    )
    add = parser.add_argument
    add("file", metavar="FILE", help=FILE_HELP)
    add("--id", metavar="COL", required=True, help="the column that names each example")
    add(
        "--match",
        choices=("exact", "intersect", "partner"),
        default="exact",
        help="train on IDs that must be the same, on the common IDs, or on all the partner's, with the "
        "active party's FILE as a log of conversions (default: exact)",
    )
    add("--warm-start", action="store_true", help="train on from the last finished run in --out")
    add(
        "--listen" if name == "active" else "--connect",
        dest="address",
        metavar="HOST:PORT",
        type=_address,
        required=True,
    )
    add(
        "--groups",
        metavar="COLS",
        type=comma_list,
        action="extend",
        default=[],
        help="for --guard pooled, the passive party's columns to count by; it sends keyed hashes of those "
        "that it names itself",
    )
    add("--cert", metavar="PEM", help="this party's certificate")
    add("--key", metavar="PEM", help="its private key")
    add("--ca", metavar="PEM", help="who signed the other party's certificate")
    default_peer = "the first certificate that fits" if name == "active" else "the host in --connect"
    add("--peer", metavar="NAME", help=f"a name in the other party's certificate (default: {default_peer})")
    add("--plaintext", action="store_true", help="no encryption, and no check of who the partner is")
    add(
        "--out",
        metavar="DIR",
        default=f"labelguard-{name}",
        help="state and exports; use the same one every day (default: %(default)s)",
    )
    add(
        "--timeout",
        metavar="S",
        type=within(float, 0.1, 10**7),
        default=300,
        help="of any wait (default: 300)",
    )
    add("--seed", metavar="N", type=SEED, help="for tests only: it makes the guard's noise predictable")
    add("--json", metavar="PATH", help="also write the result as JSON")
    add_model_options(parser, active=name == "active")
    add_table_options(parser, label=name == "active")
    parser.set_defaults(run=run)
    return parser


def register(commands: Commands) -> None:
    parent = commands.add_parser("party", help="train one side of a split model over the network")
    sides = parent.add_subparsers(metavar="SIDE", required=True)
    add = _side(sides, "active", "holds the labels", _run_active).add_argument
    add(
        "--guard",
        metavar="NAME[:STRENGTH]",
        default="label-dp:1",
        help="as in evaluate (default: label-dp:1)",
    )
    add(
        "--looks", metavar="COL", help="how often each row's label was looked at before, for late conversions"
    )
    add(
        "--revision",
        metavar="N",
        type=within(int, 0, 2**31),
        default=0,
        help="another number draws all private labels anew, and spends the budget again",
    )
    add("--run-name", metavar="NAME", default="", help="another name begins another run, with the same key")
    add("--epochs", metavar="N", type=COUNT, default=6, help="default: 6")
    add("--batch-size", metavar="N", type=within(int, 64, 2**19), default=1024, help="default: 1024")
    add("--checkpoint-every", metavar="STEPS", type=COUNT, default=100, help="default: 100")
    _side(sides, "passive", "holds only features", _run_passive)


def _with_flags(message: str) -> str:
    """The library writes its keywords as `name` or `name=value`."""

    def flag(found: re.Match[str]) -> str:
        name = _FLAGS.get(found[1], found[1]).replace("_", "-")
        return f"--{name} {found[2]}" if found[2] else f"--{name}"

    return re.sub(r"`([a-z_]+)(?:=([\w:.-]+))?`", flag, message)


@contextlib.contextmanager
def _errors_with_flags() -> Iterator[None]:
    try:
        yield
    except ValueError as error:  # The guards and `protect` raise this for a setting that the user can mend.
        raise InputError(_with_flags(str(error))) from error


def _shared_options(arguments: argparse.Namespace) -> dict[str, Any]:
    quiet_tensorflow()
    from tf_labelguard._base._tls import Tls

    if arguments.json is not None:
        check_writable(arguments.json, source=arguments.file)
    files = {"certificate": arguments.cert, "key": arguments.key, "ca": arguments.ca}
    if any(files.values()) if arguments.plaintext else not all(files.values()):
        raise InputError(
            "Give --cert, --key and --ca for mutual TLS, or --plaintext alone on a trusted network."
        )
    names = ("address", "out", "peer", "plaintext", "match", "warm_start", "groups", "timeout")
    return {
        **{name: getattr(arguments, name) for name in names},
        "ids": arguments.id,
        "tls": None if arguments.plaintext else Tls(**files),
        "on_step": _progress(),
        "on_notice": lambda message: print(f"Warning: {_with_flags(message)}", file=sys.stderr, flush=True),
    }


def _files(arguments: argparse.Namespace) -> Any:
    from tf_labelguard.parties._data import Files

    return Files(arguments.file, arguments.columns, arguments.drop, arguments.categorical)


def _progress() -> Callable[[int, int], None]:
    shown = -1

    def show(step: int, steps: int) -> None:
        nonlocal shown
        if (twentieth := 20 * step // steps) != shown:
            shown = twentieth
            print(f"Step {step:,} of {steps:,}", file=sys.stderr, flush=True)

    return show


def _finish(result: dict[str, Any], arguments: argparse.Namespace) -> None:
    if arguments.json is not None:
        write_json(arguments.json, result)
    print(f"This half of the model is in {result['export']}.")


def _figure(value: float | None) -> str:
    return "not measurable" if value is None else f"{value:.3f}"


def _print_result(result: dict[str, Any]) -> None:
    from tf_labelguard.privacy import PrivacyStatement

    (run,) = result["runs"]
    if "rows_matched" in result:
        print(f"Matched {result['rows_matched']:,} rows, {result['positives']:,} of them positive.")
    print(f"{run['guard']}: test AUC {_figure(run['test_auc'])}, calibration {_figure(run['calibration'])}.")
    if "shareable_export" in result:
        auc = _figure(run.get("shareable_auc"))
        print(
            f"The head that the partner may keep has the AUC {auc}, and is in {result['shareable_export']}."
        )
    leaks = ", ".join(f"{name} {auc:.2f}" for name, auc in run["leak_auc"].items())
    print(f"Leak AUC: {leaks}. That is on true labels, so it includes what the features predict.")
    fields = dataclasses.fields(PrivacyStatement)
    print(PrivacyStatement(**{field.name: result["privacy"][field.name] for field in fields}))


def _run_active(arguments: argparse.Namespace) -> None:
    options = _shared_options(arguments)
    load_guard_files(arguments)
    guard = guards.parse(arguments.guard)
    from tf_labelguard import parties
    from tf_labelguard.cli._party_halves import active_half

    def on_listen(port: int) -> None:
        print(f"Listening on {arguments.address.rpartition(':')[0]}:{port}", flush=True)

    names = (
        "label",
        "positive",
        "looks",
        "revision",
        "run_name",
        "epochs",
        "batch_size",
        "checkpoint_every",
        "seed",
    )
    options |= {name: getattr(arguments, name) for name in names}
    with _errors_with_flags():
        options |= active_half(arguments)
        result = parties.serve(data=_files(arguments), guard=guard, on_listen=on_listen, **options)
    _print_result(result)
    _finish(result, arguments)


def _run_passive(arguments: argparse.Namespace) -> None:
    options = _shared_options(arguments)
    from tf_labelguard import parties
    from tf_labelguard.cli._party_halves import passive_half

    with _errors_with_flags():
        result = parties.connect(data=_files(arguments), **passive_half(arguments), **options)
    _finish(result, arguments)
