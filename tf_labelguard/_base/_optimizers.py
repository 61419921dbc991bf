"""Looking inside Keras's wrapping optimizers, and copying any optimizer."""

from collections.abc import Sequence

import keras
from keras.optimizers import Optimizer

from tf_labelguard._base import _compat


def inner_optimizers(
    optimizer: Optimizer | None, variables: Sequence[keras.Variable] = ()
) -> list[Optimizer]:
    """The optimizers that do the updates. A `MultiOptimizer` may name one only when it sees `variables`."""
    if (inner := getattr(optimizer, "inner_optimizer", None)) is not None:
        return inner_optimizers(inner, variables)
    if optimizer is None or not hasattr(optimizer, "optimizers"):
        return [] if optimizer is None else [optimizer]
    choose = _compat.optimizer_chooser(optimizer)
    parts = [*optimizer.optimizers, *(map(choose, variables) if choose else ())]
    return list({id(each): each for part in parts for each in inner_optimizers(part)}.values())


def fresh_copy(optimizer: Optimizer, *, follows_rate: bool = True) -> Optimizer:
    """The same settings with state, clipping and a loss scale of its own.

    With `follows_rate`, a rate that a callback sets on `optimizer` holds for the copy too.
    """
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        inner = fresh_copy(optimizer.inner_optimizer, follows_rate=follows_rate)
        return type(optimizer)(
            inner, optimizer.initial_scale, optimizer.dynamic_growth_steps, name=optimizer.name
        )
    if (choose := _compat.optimizer_chooser(optimizer)) is not None:
        copies: dict[int, Optimizer] = {}

        def choose_copy(variable: keras.Variable) -> Optimizer:
            chosen = choose(variable)
            if id(chosen) not in copies:
                copies[id(chosen)] = fresh_copy(chosen, follows_rate=follows_rate)
            return copies[id(chosen)]

        return type(optimizer)(choose_copy, optimizer.loss_scale_factor, name=optimizer.name)
    config = _compat.config_without_schedule(optimizer)
    if (schedule := _compat.rate_schedule(optimizer)) is not None:
        config["learning_rate"] = schedule
    elif follows_rate:
        config["learning_rate"] = lambda: optimizer.learning_rate
    copy = type(optimizer).from_config(config)
    _compat.copy_decay_exclusions(optimizer, copy)
    return copy
