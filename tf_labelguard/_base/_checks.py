"""Checks of settings, with errors that name the argument and its rule."""

import inspect
import math
import numbers
from collections.abc import Sequence
from typing import Any

from tf_labelguard._base._errors import InputError

_KERAS_2 = ("tf_keras.", "tensorflow.python.keras.")
_KERAS_3 = ("keras.",)
_USE_KERAS_3 = (
    "Build it with `import keras`, and not with tf_keras. To stay on Keras 2, take the guards, losses and "
    "monitor from lg.keras2, which has randomize_labels for label DP"
)
_USE_KERAS_2 = (
    "Build it with tf_keras, or set TF_USE_LEGACY_KERAS=1 before TensorFlow is imported, so that tf.keras is "
    "Keras 2. On Keras 3, use the names in lg, and none from lg.keras2"
)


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


def choice(name: str, value: object, choices: Sequence[str]) -> str:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, but is {value!r}.")
    return str(value)


def at_most_one(**settings: object) -> None:
    given = [name for name, value in settings.items() if value is not None]
    if len(given) > 1:
        raise ValueError(f"{' and '.join(given)} set the same thing. Give only one of them.")


def _comes_from(value: object, packages: tuple[str, ...]) -> bool:
    """Whether these packages define the function, or one of the classes of the object."""
    owners = [value] if inspect.isfunction(value) else type(value).__mro__
    return any(str(owner.__module__).startswith(packages) for owner in owners)


def _name_of(value: object) -> str:
    return f"function {value.__name__}" if inspect.isfunction(value) else type(value).__name__


def _parts(value: object) -> list[object]:
    if isinstance(value, dict):
        return _parts(list(value.values()))
    return [part for each in value for part in _parts(each)] if isinstance(value, list | tuple) else [value]


def kind_of(value: object) -> str:
    """Names a type for an error. Keras 2's classes have the same names as Keras 3's."""
    if _comes_from(value, _KERAS_2):
        return f"Keras 2 {_name_of(value)}. {_USE_KERAS_3}"
    return type(value).__name__


def not_keras_2(**arguments: object) -> None:
    """Refuses an argument that is a Keras 2 object, or a list or dict with one in it."""
    for name, value in arguments.items():
        for part in _parts(value):
            if _comes_from(part, _KERAS_2):
                raise InputError(f"{name} must come from Keras 3, but is a {kind_of(part)}.")


def not_keras_3(**arguments: object) -> None:
    """The same for the arguments of `lg.keras2`."""
    for name, value in arguments.items():
        for part in _parts(value):
            if _comes_from(part, _KERAS_3):
                raise InputError(
                    f"{name} must come from Keras 2, but is a Keras 3 {_name_of(part)}. {_USE_KERAS_2}."
                )
