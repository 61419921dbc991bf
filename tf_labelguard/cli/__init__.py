"""The `labelguard` command: argument parsing and printing only."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
from importlib import metadata

from tf_labelguard._base._errors import InputError, LimitExceeded
from tf_labelguard.cli._arguments import with_flags
from tf_labelguard.cli._signals import Stopped, stop_on_signals

__all__ = ["main"]

# Each module has `register(commands)`, which adds a parser whose `run` default does the work.
_COMMANDS = ("_inspect", "_evaluate", "_extractor", "_serve", "_party", "_audit")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="labelguard", description="Measure and stop label leakage in split learning."
    )
    parser.add_argument("--version", action="version", version=metadata.version("tf_labelguard"))
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in _COMMANDS:
        importlib.import_module(f"{__name__}.{name}").register(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the `labelguard` command with these arguments, or those of the process. Returns its exit code."""
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")  # Or one process takes all of a card's memory.
    arguments = argparse.Namespace()
    try:
        with stop_on_signals():
            arguments = _parser().parse_args(argv)
            arguments.run(arguments)
    except (InputError, LimitExceeded) as error:
        print(f"labelguard: {with_flags(str(error), arguments)}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except Stopped as stopped:
        return stopped.exit_code
    except KeyboardInterrupt:
        return 130
    return 0
