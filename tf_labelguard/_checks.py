"""Checks of settings, with errors that name the argument and its rule."""

import math
import numbers
from collections.abc import Sequence
from typing import Any


def number(name: str, value: Any, *, zero: bool = False, below: float = math.inf) -> float:
    """Returns `value` if it is above 0 (or 0, if `zero`) and under `below`."""
    real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not real or not 0 <= value < below or (value == 0 and not zero):
        rule = "at least 0" if zero else "above 0"
        rule += "" if below == math.inf else f" and below {below:g}"
        raise ValueError(f"{name} must be a finite number {rule}, but is {value!r}.")
    return float(value)


def count(name: str, value: Any, *, least: int = 1) -> int:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, but is {value!r}.")
    return int(value)


def choice(name: str, value: Any, choices: Sequence[str]) -> str:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, but is {value!r}.")
    return str(value)


def at_most_one(**settings: Any) -> None:
    given = [name for name, value in settings.items() if value is not None]
    if len(given) > 1:
        raise ValueError(f"{' and '.join(given)} set the same thing. Give only one of them.")


def kind_of(value: Any) -> str:
    """Names a type for an error. Keras 2's classes have the same names as Keras 3's."""
    if any(
        cls.__module__.startswith(("tf_keras.", "tensorflow.python.keras.")) for cls in type(value).__mro__
    ):
        return f"Keras 2 {type(value).__name__}. Build it with `import keras`, and not with tf_keras"
    return type(value).__name__
