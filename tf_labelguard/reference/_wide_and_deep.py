"""The reference model: Wide & Deep (Cheng et al. 2016), split between two parties."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import keras

from tf_labelguard.tabular import Features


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
    noise_floor: float | None = None
    distance_correlation: float = 0.0
    wide_shrinkage: float = 2.0  # The precision of a Gaussian prior on each ID's effect on the logit.
    deep_shrinkage: float = 300.0  # The same for ID vectors.
    averaging: bool = True  # Whether predictions use a moving average of the weights.


def _inputs(side: Side) -> list[Any]:
    ids, numeric = side.features.ids, side.features.numeric
    return [keras.Input(ids.shape[1:], dtype="int32"), keras.Input(numeric.shape[1:])]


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
    inputs = _inputs(side)
    wide, dense = _wide_and_dense(side, inputs, recipe)
    cut = keras.ops.concatenate([_deep(dense, [128, 128, recipe.width]), sum(wide[1:], wide[0])], axis=1)
    return keras.Model(inputs, cut, name="partner")


def build_head(side: Side, recipe: Recipe) -> keras.Model:
    cut, inputs = keras.Input([recipe.width + 1]), _inputs(side)
    wide, dense = _wide_and_dense(side, inputs, recipe)
    logit = keras.layers.Dense(1)(_deep([cut[:, :-1], *dense], [128, 128, 128]))
    used = head_features(inputs)
    return keras.Model([cut, *used] if used else cut, sum(wide, logit + cut[:, -1:]), name="head")
