"""The reference model's two halves: Wide & Deep (Cheng et al. 2016), split between two parties."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import keras

from tf_labelguard.tabular import Features

# Where a head starts that may not know the positive rate, as a shadow may not. From here, rare and common
# labels are both a short way off.
_LABEL_FREE_LOGIT = -4.0


@dataclass(frozen=True)
class Side:
    """One party's encoded columns, which give the sizes of its half."""

    features: Features
    vocabulary_size: int
    training_rows: int


@dataclass(frozen=True)
class Recipe:
    """How the reference model is built and trained, the same under every guard."""

    width: int = 128
    embedding_size: int = 8
    learning_rate: float = 1e-3
    wide_gain: float = 30.0  # Adam moves each weight at one pace; this lets the wide part keep up.
    wide_shrinkage: float = 2.0  # The precision of a Gaussian prior on each ID's effect on the logit.
    deep_shrinkage: float = 300.0  # The same for ID vectors.
    averaging: bool = True  # Whether predictions use a moving average of the weights.


def _inputs(side: Side, prefix: str) -> list[Any]:
    ids, numeric = side.features.ids, side.features.numeric
    return [
        keras.Input(ids.shape[1:], dtype="int32", name=f"{prefix}_ids"),
        keras.Input(numeric.shape[1:], name=f"{prefix}_numbers"),
    ]


def head_features(inputs: Sequence[Any]) -> list[Any] | None:
    """What the head takes beside the cut: those of the label party's inputs that have columns."""
    return [x for x in inputs if x.shape[1]] or None


def _wide_and_dense(side: Side, inputs: list[Any], recipe: Recipe) -> tuple[list[Any], list[Any]]:
    """One party's linear terms, and its inputs to a deep network."""
    (ids, numeric), wide, dense = inputs, [], []

    def table(size: int, initializer: str, precision: float) -> Any:
        prior = keras.regularizers.L2(precision / 2 / side.training_rows) if precision else None
        return keras.layers.Embedding(side.vocabulary_size, size, initializer, prior)(ids)

    if ids.shape[1]:
        gain = recipe.wide_gain / ids.shape[1] ** 0.5
        wide.append(keras.ops.sum(table(1, "zeros", recipe.wide_shrinkage * gain**2), axis=1) * gain)
        dense.append(keras.layers.Flatten()(table(recipe.embedding_size, "uniform", recipe.deep_shrinkage)))
    if numeric.shape[1]:
        wide.append(keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")(numeric))
        dense.append(numeric)
    return wide, dense


def _deep(parts: list[Any], widths: list[int]) -> Any:
    x = keras.ops.concatenate(parts, axis=1)
    for width in widths:
        x = keras.layers.Dense(width, activation="relu")(x)
    return x


def build_partner(side: Side, recipe: Recipe) -> keras.Model:
    """Its wide part crosses the cut as one more column, so that the guard covers it too."""
    inputs = _inputs(side, "partner")
    wide, dense = _wide_and_dense(side, inputs, recipe)
    cut = keras.ops.concatenate([_deep(dense, [128, 128, recipe.width]), sum(wide[1:], wide[0])], axis=1)
    return keras.Model(inputs, cut, name="partner")


def build_head(
    side: Side, recipe: Recipe, *, positive_rate: float | None = None, shadow_side: Side | None = None
) -> keras.Model:
    """A model from the cut, then those of own_ids and own_numbers that have columns, to a logit.

    Args:
        positive_rate: That of the training rows. The head starts by predicting it. From even odds, Adam
            would reach a rare rate through the features' weights, overshoot, and keep their false slopes.
            None gives the head of release 0.1.0, whose stored weights need it.
        shadow_side: Further columns of our own, as the inputs shadow_ids and shadow_numbers, so that
            `shadow_inputs=` can name them apart from the rest.
    """
    cut = keras.Input([recipe.width + 1], name="cut")
    own_inputs, wide, dense = [], [], []
    for prefix, part in (("own", side), ("shadow", shadow_side)):
        if part is not None:
            inputs = _inputs(part, prefix)
            part_wide, part_dense = _wide_and_dense(part, inputs, recipe)
            own_inputs += head_features(inputs) or []
            wide += part_wide
            dense += part_dense
    hidden = _deep([cut[:, :-1], *dense], [128, 128, 128])
    if positive_rate is None:
        logit = keras.layers.Dense(1)(hidden)
    else:
        rate = min(max(positive_rate, 1e-6), 1 - 1e-6)
        # Only the bias holds the rate, and a shadow copies no constant initialiser.
        bias = math.log(rate / (1 - rate)) - _LABEL_FREE_LOGIT
        logit = keras.layers.Dense(1, bias_initializer=keras.initializers.Constant(bias))(hidden)
        logit = logit + _LABEL_FREE_LOGIT
    return keras.Model([cut, *own_inputs] if own_inputs else cut, sum(wide, logit + cut[:, -1:]), name="head")
