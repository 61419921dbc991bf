"""The options that give a command the user's own model and guards."""

import argparse
import functools
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tf_labelguard import guards
from tf_labelguard._base._errors import InputError
from tf_labelguard.cli._table_options import list_option

if TYPE_CHECKING:
    import keras


def add_model_options(parser: argparse.ArgumentParser, *, active: bool = True) -> None:
    """`active` adds the options that only the label holder has a use for."""
    group = parser.add_argument_group("your own model")
    group.add_argument(
        "--model",
        metavar="FILE.py:FUNCTION",
        help="or FILE.keras: an uncompiled Keras model with one logit; each input is fed the column of its "
        "name (default: Wide & Deep on all columns)",
    )
    list_option(group, "--cut", "the layers of --model whose outputs the partner sends", metavar="NAMES")
    if active:
        purpose = "our own features that may shape the partner's gradient under a proof, which reveals them"
        list_option(group, "--shadow-inputs", purpose)
        add_guard_file_option(group.add_argument)


def add_guard_file_option(add_argument: Callable[..., Any]) -> None:
    purpose = "run this file, which registers guards of your own for --guard"
    add_argument("--guard-file", metavar="FILE.py", action="append", default=[], help=purpose)


def load_guard_files(arguments: argparse.Namespace) -> None:
    """Call before a guard's name is parsed."""
    for path in arguments.guard_file:
        guards.load_file(path)


def model_builder(arguments: argparse.Namespace) -> "Callable[[], keras.Model] | None":
    """A function that gives a new copy of --model at each call, or None without that option."""
    if arguments.model is None:
        if arguments.cut:
            raise InputError("--cut names layers of your own model. Add --model FILE.py:FUNCTION.")
        return None
    if not arguments.cut:
        raise InputError("--model needs --cut NAMES: the layers whose outputs the partner sends.")
    file, _, name = arguments.model.rpartition(":")
    if arguments.model.endswith(".keras"):
        file = arguments.model
    elif not file.endswith(".py") or not name.isidentifier():
        raise InputError(f"--model takes FILE.py:FUNCTION or FILE.keras, not {arguments.model!r}.")
    if not (path := Path(file).absolute()).is_file():
        raise InputError(f"--model: there is no file {file!r}.")
    return functools.partial(_load, path) if path.suffix == ".keras" else _function(path, name)


def load_model(arguments: argparse.Namespace) -> "keras.Model | None":
    build = model_builder(arguments)
    return build() if build else None


def _load(path: Path) -> "keras.Model":
    import keras

    try:
        return keras.saving.load_model(path, compile=False)
    except Exception as error:
        raise InputError(
            f"--model: Keras cannot load {path.name} ({_summary(error)}). For a model with custom or "
            "Lambda layers, give FILE.py:FUNCTION."
        ) from error


def _function(path: Path, name: str) -> "Callable[[], keras.Model]":
    sys.path.append(str(path.parent))  # It may import the files beside it.
    function = getattr(_run_users_code(lambda: guards.load_file(path), path), name, None)
    if not callable(function) or hasattr(function, "layers"):
        raise InputError(f"--model: {path.name} has no function {name}. Name one that returns a new model.")
    return lambda: _run_users_code(function, path)


def _run_users_code(function: Callable[[], Any], path: Path) -> Any:
    try:
        return function()
    except InputError:
        raise
    except Exception as error:
        lines = [x.lineno for x in traceback.extract_tb(error.__traceback__) if x.filename == str(path)]
        where = f"{path.name}, line {lines[-1]}" if lines else path.name
        raise InputError(f"--model failed in {where}: {_summary(error)}") from error


def _summary(error: Exception) -> str:
    first_line = next(iter(str(error).strip().splitlines()), "")
    return f"{type(error).__name__}: {first_line[:200]}"
