"""The reference model under a guard."""

import warnings
from typing import Any

import keras

from tf_labelguard import layers
from tf_labelguard.evaluate._baselines import IsotropicNoise, SendZeros
from tf_labelguard.evaluate._dataset import Dataset
from tf_labelguard.evaluate._guard_specs import GuardSpec
from tf_labelguard.layers.internal import Guard
from tf_labelguard.reference import Recipe, build_head, build_partner, head_features


def build_guard(spec: GuardSpec, head: keras.Model, recipe: Recipe, **options: Any) -> Guard:
    """`options` are `seed`, or what LabelDP needs to know of keys and IDs."""
    dp_options = {"distance_correlation": recipe.distance_correlation, **options}
    shared: dict[str, Any] = {name: dp_options.get(name) for name in ("seed", "distance_correlation")}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "seed=")  # An experiment should repeat.
        match spec.name:
            case "none":
                return layers.LeakageTap()
            case "frozen":
                return SendZeros()
            case "isotropic":
                return IsotropicNoise(spec.strength)
            case "max-norm":
                return layers.MaxNormAlignment(**shared)
            case "max-norm-positives":
                return layers.MaxNormAlignment(align="positives", **shared)
            case "label-dp":
                return layers.LabelDP(head, epsilon=spec.strength, **dp_options)
            case _:
                floor = 0 if spec.name == "sum-kl-paper" else recipe.noise_floor
                return layers.SumKLNoise(sum_kl=spec.strength, noise_floor=floor, **shared)


def build_model(data: Dataset, spec: GuardSpec, recipe: Recipe, seed: int) -> tuple[keras.Model, Guard]:
    """A model from `Dataset.inputs` to a logit, and its guard. One seed gives one start for all guards."""
    keras.utils.set_random_seed(seed)
    partner, head = build_partner(data.partner, recipe), build_head(data.own, recipe)
    *inputs, ids = (keras.Input(x.shape[1:], dtype=x.dtype.name) for x in data.inputs(data.train[:1]))
    theirs, own = inputs[:2], inputs[2:]
    guard = build_guard(spec, head, recipe, seed=seed, ledger_ids=0)  # No label changes here.
    cut, used = partner(theirs), head_features(own)
    if isinstance(guard, layers.LabelDP):
        logit = guard([cut, *used] if used else cut, ids=ids)
    else:
        logit = head([guard(cut), *used] if used else guard(cut))
    return keras.Model([*theirs, *own, ids], logit), guard
