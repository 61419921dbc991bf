"""A party's state as named arrays."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np


def variables_of(layers: Sequence[keras.layers.Layer], optimizer: Any) -> list[keras.Variable]:
    return [*(variable for layer in layers for variable in layer.variables), *optimizer.variables]


def read(variables: Sequence[keras.Variable]) -> dict[str, np.ndarray]:
    return {f"variable/{index}": np.asarray(variable.numpy()) for index, variable in enumerate(variables)}


def write(variables: Sequence[keras.Variable], state: Mapping[str, np.ndarray]) -> None:
    values = [state[name] for name in sorted((n for n in state if n.startswith("variable/")), key=_index)]
    if [value.shape for value in values] != [tuple(variable.shape) for variable in variables]:
        raise ValueError("This state is from another model or optimizer. Build the party as it was.")
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)


def _index(name: str) -> int:
    return int(name.split("/")[1])
