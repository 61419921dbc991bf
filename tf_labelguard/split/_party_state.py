"""A party's state as named arrays."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np

from tf_labelguard._base._optimizers import fresh_copy
from tf_labelguard.split._optimizer import SplitOptimizer

# In format 1 the head and the shadow had one optimizer, and a state held no format.
_FORMAT = 2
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
    of_head: Sequence[keras.Variable],
    of_shadow: Sequence[keras.Variable],
) -> None:
    version, values = int(state.get("state_format", 1)), values_of(state)
    if version > _FORMAT:
        raise ValueError(f"This state has format {version}, from a newer tf_labelguard. Upgrade the package.")
    if version == 1 and of_shadow:
        slots = _split_joint_optimizer(values[len(variables) :], optimizers.head, of_head, of_shadow)
        values = [*values[: len(variables)], *slots]
    write([*variables, *_optimizer_variables(optimizers)], values)


def _split_joint_optimizer(
    values: Sequence[np.ndarray],
    optimizer: Any,
    of_head: Sequence[keras.Variable],
    of_shadow: Sequence[keras.Variable],
) -> list[np.ndarray]:
    """Builds all three optimizers again, in order to see by name which value belongs to which."""

    def names(variables: Sequence[keras.Variable], *, follows_rate: bool) -> list[tuple[str, int]]:
        (copy := fresh_copy(optimizer, follows_rate=follows_rate)).build(list(variables))
        found = [variable.name for variable in copy.variables]
        return [(name, found[:index].count(name)) for index, name in enumerate(found)]

    # An optimizer names its slots after their variables, and the two heads' have the same names.
    head, shadow = (
        [keras.Variable(v.numpy(), name=f"{side}{index}_{v.name}") for index, v in enumerate(variables)]
        for side, variables in (("head", of_head), ("shadow", of_shadow))
    )
    joint = names([*head, *shadow], follows_rate=False)
    if len(joint) != len(values):
        raise ValueError(_OTHER_MODEL)
    by_name = dict(zip(joint, values, strict=True))
    return [by_name[name] for name in (*names(head, follows_rate=False), *names(shadow, follows_rate=True))]
