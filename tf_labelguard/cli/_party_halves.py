"""The half of the model that `labelguard party` trains: the user's, or the reference model's."""

import argparse
from typing import Any

import keras

from tf_labelguard import reference
from tf_labelguard.cli._model_options import load_model
from tf_labelguard.parties._cut import CutSpec, CutTensor
from tf_labelguard.parties._halves import TableHalf
from tf_labelguard.split import SplitModel, protect

_RECIPE = reference.Recipe()
_REFERENCE_CUT = CutSpec((CutTensor("", (_RECIPE.width + 1,), "float32"),))


def _own_model(arguments: argparse.Namespace) -> SplitModel | None:
    """Taken apart only. The active party's run brings the guard."""
    if arguments.seed is not None:
        keras.utils.set_random_seed(arguments.seed)
    model = load_model(arguments)
    return None if model is None else protect(model, cut=arguments.cut, guard="frozen")


def passive_half(arguments: argparse.Namespace) -> dict[str, Any]:
    """The arguments of `connect` that give it its half."""

    if model := _own_model(arguments):
        return {"model": model.partner}
    half = TableHalf(reference.WideAndDeep(), _REFERENCE_CUT, "partner", seed=arguments.seed)
    return {"model": half, "optimizer": keras.optimizers.Adam(_RECIPE.learning_rate)}


def active_half(arguments: argparse.Namespace) -> dict[str, Any]:
    """The arguments of `serve` that give it its half."""

    if model := _own_model(arguments):
        return {"model": model.head, "shadow_inputs": arguments.shadow_inputs}
    half = TableHalf(reference.WideAndDeep(), _REFERENCE_CUT, "own", arguments.shadow_inputs, arguments.seed)
    return {"model": half, "optimizer": keras.optimizers.Adam(_RECIPE.learning_rate)}
