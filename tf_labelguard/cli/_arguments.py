"""What the commands share."""

import argparse
import os
import re
from collections.abc import Callable
from typing import TypeAlias

from rich.console import Console

Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"


def within(kind: type, low: float, high: float) -> Callable[[str], float]:
    def parse(text: str) -> float:
        value: float = kind(text)
        if not low <= value <= high:
            raise argparse.ArgumentTypeError(f"give a number from {low:,} to {high:,}, not {text}")
        return value

    parse.__name__ = "whole number" if kind is int else "number"
    return parse


COUNT, SEED = within(int, 1, 10**9), within(int, 0, 2**31)

_FLAG_OF_SETTING = {"ids": "id", "guards": "guard"}


def with_flags(message: str, arguments: argparse.Namespace) -> str:
    """The library writes its settings as `name` or `name=value`. Those that this command has become flags."""

    def flag(found: re.Match[str]) -> str:
        name = found[1] if found[1] in arguments else _FLAG_OF_SETTING.get(found[1], "")
        if name not in arguments:
            return found[0]
        return " ".join(filter(None, [f"--{name.replace('_', '-')}", found[2]]))

    return re.sub(r"`([a-z_]+)(?:=([^`]+))?`", flag, message)


def plain_console(*, stderr: bool = False) -> Console:
    """Takes no text for markup, since it may come from a user's file."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def quiet_tensorflow() -> None:
    """Call before TensorFlow is imported."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")  # No faster here, and its notice ignores the level.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    from absl import logging

    logging.set_verbosity(logging.ERROR)
    os.environ["KERAS_BACKEND"] = "tensorflow"
