"""A party's state as named arrays."""

from collections.abc import Mapping, Sequence

import keras
import numpy as np

from tf_labelguard.guards._guard import Guard
from tf_labelguard.split._optimizer import SplitOptimizer

_FORMAT = 3
_OTHER_MODEL = "This state is from another model or optimizer. Build the party as it was."


def read(variables: Sequence[keras.Variable]) -> dict[str, np.ndarray]:
    return {f"variable/{index}": np.asarray(variable.numpy()) for index, variable in enumerate(variables)}


def values_of(state: Mapping[str, np.ndarray]) -> list[np.ndarray]:
    names = [name for name in state if name.startswith("variable/")]
    return [state[name] for name in sorted(names, key=lambda name: int(name.split("/")[1]))]


def write(variables: Sequence[keras.Variable], values: Sequence[np.ndarray]) -> None:
    if [value.shape for value in values] != [tuple(variable.shape) for variable in variables]:
        raise ValueError(_OTHER_MODEL)
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)


def _optimizer_variables(optimizers: SplitOptimizer) -> list[keras.Variable]:
    shadow = [] if optimizers.shadow is optimizers.head else optimizers.shadow.variables
    return [*optimizers.head.variables, *shadow]


def of_active(variables: Sequence[keras.Variable], optimizers: SplitOptimizer) -> dict[str, np.ndarray]:
    return {**read([*variables, *_optimizer_variables(optimizers)]), "state_format": np.array(_FORMAT)}


def restore_active(
    state: Mapping[str, np.ndarray],
    variables: Sequence[keras.Variable],
    optimizers: SplitOptimizer,
    guard: Guard,
    of_head: Sequence[keras.Variable],
    of_shadow: Sequence[keras.Variable],
) -> None:
    version, values = int(state.get("state_format", 1)), values_of(state)
    if version > _FORMAT:
        raise ValueError(f"This state has format {version}, from a newer tf_labelguard. Upgrade the package.")
    if version < _FORMAT:
        from tf_labelguard.migrations._models import party_values

        values = party_values(values, version, variables, guard, optimizers.head, of_head, of_shadow)
    write([*variables, *_optimizer_variables(optimizers)], values)
