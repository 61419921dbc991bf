"""The options that give a command the user's own model and guards."""

import argparse
import importlib.util
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tf_labelguard._base._errors import InputError
from tf_labelguard.cli._table_options import comma_list

if TYPE_CHECKING:
    import keras

_MODULE_NAME = "labelguard_model"


def add_model_options(parser: argparse.ArgumentParser, *, active: bool = True) -> None:
    """`active` adds the options that only the label holder has a use for."""
    add = parser.add_argument_group("your own model").add_argument
    names: dict[str, Any] = {"type": comma_list, "action": "extend", "default": []}
    add(
        "--model",
        metavar="FILE.py:FUNCTION",
        help="or FILE.keras: an uncompiled Keras model with one logit; each input is fed the column of its "
        "name (default: Wide & Deep on all columns)",
    )
    add("--cut", metavar="NAMES", help="the layers of --model whose outputs the partner sends", **names)
    if active:
        add(
            "--shadow-inputs",
            metavar="COLS",
            help="our own features that may shape the partner's gradient under label DP, which reveals them "
            "(default: none)",
            **names,
        )
        add_guard_file_option(add)


def add_guard_file_option(add_argument: Callable[..., Any]) -> None:
    add_argument(
        "--guard-file",
        metavar="FILE.py",
        action="append",
        default=[],
        help="run this file, which registers guards of your own for --guard",
    )


def load_guard_files(arguments: argparse.Namespace) -> None:
    """Call before a guard's name is parsed."""
    from tf_labelguard import guards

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
    if arguments.model.endswith(".keras"):
        path = _existing(arguments.model)
        make = _loader(path)
    else:
        file, _, function = arguments.model.rpartition(":")
        if not file.endswith(".py") or not function.isidentifier():
            raise InputError(f"--model takes FILE.py:FUNCTION or FILE.keras, not {arguments.model!r}.")
        path = _existing(file)
        make = _function(path, function)

    return lambda: _run_users_code(make, path)


def load_model(arguments: argparse.Namespace) -> "keras.Model | None":
    build = model_builder(arguments)
    return build() if build else None


def _existing(file: str) -> Path:
    if not Path(file).is_file():
        raise InputError(f"--model: there is no file {file!r}.")
    return Path(file).absolute()


def _loader(path: Path) -> Callable[[], Any]:
    import keras

    def load() -> Any:
        try:
            return keras.saving.load_model(path, compile=False)
        except Exception as error:
            raise InputError(
                f"--model: Keras cannot load {path.name} ({_summary(error)}). For a model with custom or "
                "Lambda layers, give FILE.py:FUNCTION."
            ) from error

    return load


def _function(path: Path, name: str) -> Callable[[], Any]:
    spec = importlib.util.spec_from_file_location(_MODULE_NAME, path)
    assert spec and spec.loader
    module = sys.modules[_MODULE_NAME] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))  # It may import the files beside it.
    loader = spec.loader
    _run_users_code(lambda: loader.exec_module(module), path)
    function = getattr(module, name, None)
    if not callable(function) or hasattr(function, "layers"):
        raise InputError(f"--model: {path.name} has no function {name}. Name one that returns a new model.")
    return function


def _run_users_code(function: Callable[[], Any], path: Path) -> Any:
    try:
        return function()
    except InputError:
        raise
    except Exception as error:
        lines = [
            frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)
        ]
        where = f"{path.name}, line {lines[-1]}" if lines else path.name
        raise InputError(f"--model failed in {where}: {_summary(error)}") from error


def _summary(error: Exception) -> str:
    first_line = next(iter(str(error).strip().splitlines()), "")
    return f"{type(error).__name__}: {first_line[:200]}"
