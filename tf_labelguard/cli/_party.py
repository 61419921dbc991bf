"""`labelguard party`: one side of a real split."""

import argparse
import contextlib
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tf_labelguard._errors import InputError
from tf_labelguard._files import check_writable, write_json
from tf_labelguard.cli._arguments import COUNT, SEED, Commands, quiet_tensorflow, within
from tf_labelguard.cli._table_options import add_table_options, load_table, read_file
from tf_labelguard.guards import parse as parse_guard

if TYPE_CHECKING:
    from tf_labelguard._tls import Tls
    from tf_labelguard.parties._rows import Rows
    from tf_labelguard.tabular import Table

_LEAST_ROWS = 100


def _address(text: str) -> str:
    if not (found := re.fullmatch(r"[^/\s]+:([0-9]{1,5})", text)) or int(found[1]) > 65535:
        raise argparse.ArgumentTypeError(f"give HOST:PORT, such as 127.0.0.1:7000, not {text}")
    return text


def _side(sides: Commands, name: str, purpose: str, run: Callable[..., None]) -> argparse.ArgumentParser:
    parser = sides.add_parser(
        name, help=purpose, description=f"The party that {purpose}. Run it again to resume."
    )
    add = parser.add_argument
    add("file", metavar="FILE", help="CSV, TSV or Parquet")
    add("--id", metavar="COL", required=True, help="both files hold the same IDs, in any order")
    add(
        "--listen" if name == "active" else "--connect",
        dest="address",
        metavar="HOST:PORT",
        type=_address,
        required=True,
    )
    add("--cert", metavar="PEM", help="this party's certificate")
    add("--key", metavar="PEM", help="its private key")
    add("--ca", metavar="PEM", help="who signed the other party's certificate")
    add("--plaintext", action="store_true", help="no encryption, and no check of who the partner is")
    add("--out", metavar="DIR", default=f"labelguard-{name}", help="state and export (default: %(default)s)")
    add(
        "--timeout",
        metavar="S",
        type=within(float, 0.1, 10**7),
        default=300,
        help="of any wait (default: 300)",
    )
    add("--seed", metavar="N", type=SEED, help="for tests only: it makes the guard's noise predictable")
    add("--json", metavar="PATH", help="also write the result as JSON")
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
    add("--epochs", metavar="N", type=COUNT, default=6, help="default: 6")
    add("--batch-size", metavar="N", type=within(int, 64, 2**19), default=1024, help="default: 1024")
    add("--checkpoint-every", metavar="STEPS", type=COUNT, default=100, help="default: 100")
    _side(sides, "passive", "holds only features", _run_passive)


def _prepare(arguments: argparse.Namespace) -> "Tls | None":
    quiet_tensorflow()
    from tf_labelguard._tls import Tls

    if arguments.json is not None:
        check_writable(arguments.json, source=arguments.file)
    arguments.categorical = [*arguments.categorical, arguments.id]  # IDs are compared as text.
    files = {"certificate": arguments.cert, "key": arguments.key, "ca": arguments.ca}
    if any(files.values()) if arguments.plaintext else not all(files.values()):
        raise InputError(
            "Give --cert, --key and --ca for mutual TLS, or --plaintext alone on a trusted network."
        )
    return None if arguments.plaintext else Tls(**files)


def _rows(table: "Table", id_column: str, label: str | None) -> "Rows":
    if table.rows < _LEAST_ROWS or id_column == label:
        raise InputError(f"Give at least {_LEAST_ROWS} rows, and an --id column that is not the label.")
    from tf_labelguard.parties._rows import Rows

    return Rows(table, id_column, [name for name in table.columns if name not in (id_column, label)])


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


def _run_active(arguments: argparse.Namespace) -> None:
    from tf_labelguard.tabular import binary_labels

    tls, guard = _prepare(arguments), parse_guard(arguments.guard)
    if guard.name == "isotropic":
        raise InputError("isotropic is a yardstick whose noise is not secret. Choose another --guard.")
    table = load_table(arguments)
    labels = binary_labels(table, arguments.label, arguments.positive).values
    rows = _rows(table, arguments.id, arguments.label)
    if arguments.seed is not None or guard.name == "none":
        print("Warning: with --seed or --guard none, the partner can learn every label.", file=sys.stderr)
    from tf_labelguard.parties._run_active import ActiveRun, Terms

    terms = Terms(guard, arguments.epochs, arguments.batch_size, arguments.checkpoint_every, arguments.seed)
    run = ActiveRun(rows, labels, terms, Path(arguments.out), os.path.basename(arguments.file))

    def on_listen(port: int) -> None:
        print(f"Listening on {arguments.address.rpartition(':')[0]}:{port}", flush=True)

    result = run.serve(arguments.address, tls, arguments.timeout, on_listen, _progress())
    (figures,) = result["runs"]
    print(f"{guard.text}: test AUC {figures['test_auc']:.3f}, calibration {figures['calibration']:.3f}.")
    print("Leak AUC:", ", ".join(f"{name} {auc:.2f}" for name, auc in figures["leak_auc"].items()))
    _finish(result, arguments)


def _run_passive(arguments: argparse.Namespace) -> None:
    tls, table = _prepare(arguments), read_file(arguments)
    if len(table.columns) < 2:
        raise InputError("The file has no column but the ID. Give the passive party a feature.")
    rows = _rows(table, arguments.id, None)
    from tf_labelguard.parties._caller import Caller
    from tf_labelguard.parties._run_passive import run_passive

    with contextlib.closing(Caller(arguments.address, tls, arguments.timeout)) as caller:
        _finish(run_passive(caller, rows, Path(arguments.out), arguments.seed, _progress()), arguments)
