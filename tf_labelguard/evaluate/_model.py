"""The reference model: Wide & Deep (Cheng et al. 2016), split between two parties."""

import warnings
from dataclasses import dataclass
from typing import Any

import keras

from tf_labelguard import layers
from tf_labelguard.evaluate._baselines import IsotropicNoise, SendZeros
from tf_labelguard.evaluate._dataset import Dataset, Side
from tf_labelguard.evaluate._guard_specs import GuardSpec
from tf_labelguard.layers._guard import Guard


@dataclass(frozen=True)
class Recipe:
    """How the reference model is built and trained, the same under every guard."""

    width: int = 128
    embedding_size: int = 8
    learning_rate: float = 1e-3
    wide_gain: float = 10.0  # Adam moves each weight at one pace; this lets the wide part keep up.
    noise_floor: float | None = None


def _inputs(side: Side) -> list[Any]:
    ids, numeric = side.features.ids, side.features.numeric
    return [keras.Input(ids.shape[1:], dtype="int32"), keras.Input(numeric.shape[1:])]


def _wide_and_dense(side: Side, inputs: list[Any], recipe: Recipe) -> tuple[list[Any], list[Any]]:
    """One party's linear terms, and its inputs to a deep network."""
    (ids, numeric), wide, dense = inputs, [], []
    if ids.shape[1]:
        weights = keras.layers.Embedding(side.vocabulary_size, 1, embeddings_initializer="zeros")(ids)
        wide.append(keras.ops.sum(weights, axis=1) * (recipe.wide_gain / ids.shape[1] ** 0.5))
        vectors = keras.layers.Embedding(side.vocabulary_size, recipe.embedding_size)(ids)
        dense.append(keras.layers.Flatten()(vectors))
    if numeric.shape[1]:
        wide.append(keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")(numeric))
        dense.append(numeric)
    return wide, dense


def _deep(parts: list[Any], widths: list[int]) -> Any:
    x = keras.ops.concatenate(parts, axis=1)
    for width in widths:
        x = keras.layers.Dense(width, activation="relu")(x)
    return x


def _partner(side: Side, recipe: Recipe) -> keras.Model:
    """Its wide part crosses the cut as one more column, so that the guard covers it too."""
    inputs = _inputs(side)
    wide, dense = _wide_and_dense(side, inputs, recipe)
    cut = keras.ops.concatenate([_deep(dense, [128, 128, recipe.width]), sum(wide[1:], wide[0])], axis=1)
    return keras.Model(inputs, cut, name="partner")


def _head(side: Side, recipe: Recipe) -> keras.Model:
    cut, inputs = keras.Input([recipe.width + 1]), _inputs(side)
    wide, dense = _wide_and_dense(side, inputs, recipe)
    logit = keras.layers.Dense(1)(_deep([cut[:, :-1], *dense], [128, 128, 128]))
    used = [x for x in inputs if x.shape[1]]
    return keras.Model([cut, *used] if used else cut, sum(wide, logit + cut[:, -1:]), name="head")


def _noise_guard(spec: GuardSpec, seed: int, noise_floor: float | None) -> Guard:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "seed=")  # This is an experiment, and should repeat.
        match spec.name:
            case "none":
                return layers.LeakageTap()
            case "frozen":
                return SendZeros()
            case "isotropic":
                return IsotropicNoise(spec.strength)
            case "max-norm":
                return layers.MaxNormAlignment(seed=seed)
            case "max-norm-positives":
                return layers.MaxNormAlignment(align="positives", seed=seed)
            case "sum-kl-paper":
                return layers.SumKLNoise(sum_kl=spec.strength, noise_floor=0, seed=seed)
            case _:
                return layers.SumKLNoise(sum_kl=spec.strength, noise_floor=noise_floor, seed=seed)


def build_model(data: Dataset, spec: GuardSpec, recipe: Recipe, seed: int) -> tuple[keras.Model, Guard]:
    """A model from `Dataset.inputs` to a logit, and its guard. One seed gives one start for all guards."""
    keras.utils.set_random_seed(seed)
    partner, head = _partner(data.partner, recipe), _head(data.own, recipe)
    theirs, own = _inputs(data.partner), _inputs(data.own)
    guard = _noise_guard(spec, seed, recipe.noise_floor)
    used = [x for x in own if x.shape[1]]
    cut = guard(partner(theirs))
    return keras.Model([*theirs, *own], head([cut, *used] if used else cut)), guard
