"""The shadow: a second head, which never sees a true label and supplies the partner's gradient."""

from typing import Any

import keras
import numpy as np

from tf_labelguard._base import _compat

GIVE_A_SHADOW = (
    "Build your model a second time, with nothing in it that labels taught, and pass that too: "
    "lg.protect(build(), ..., shadow=build()). SplitModel and LabelDP take a second head."
)
SHARES_A_LAYER = (
    "The head and its shadow share a layer, through which true labels would reach the partner. "
    + GIVE_A_SHADOW
)

# Their state comes from the features, so both heads may use the same one.
_FEATURE_LAYERS = (
    keras.layers.Normalization,
    keras.layers.StringLookup,
    keras.layers.IntegerLookup,
    keras.layers.Discretization,
    keras.layers.TextVectorization,
    keras.layers.Lambda,
)


def _without_constants(config: Any) -> Any:
    """Drops each Constant initialiser, since it may hold the label rate or a target encoding.

    A frozen layer keeps those of one number, which it could not learn again.
    """
    if isinstance(config, list | tuple):
        return type(config)(map(_without_constants, config))
    if not isinstance(config, dict):
        return config

    def is_dropped(value: Any) -> bool:
        if not isinstance(value, dict) or value.get("class_name") != "Constant":
            return False
        return config.get("trainable", True) or np.size(keras.initializers.get(value).value) > 1

    return {name: _without_constants(value) for name, value in config.items() if not is_dropped(value)}


def _fresh_layer(layer: keras.layers.Layer) -> keras.layers.Layer:
    if isinstance(layer, _FEATURE_LAYERS):
        return layer
    try:
        return type(layer).from_config(_without_constants(layer.get_config()))
    except Exception:
        if layer.built and not layer.weights:
            return layer  # It has nothing to learn, so it can serve both heads.
        raise


def fresh_copy(head: keras.layers.Layer, *, suffix: str = "_shadow") -> keras.layers.Layer:
    """The same architecture with new weights: the head's own may remember true labels."""
    try:
        if isinstance(head, keras.Sequential | keras.Function):
            shadow = keras.models.clone_model(head, clone_function=_fresh_layer, recursive=True)
        else:
            shadow = _fresh_layer(head)
    except Exception as error:
        raise ValueError(
            f"The shadow head needs a copy of {head.name!r}, which its config does not give "
            f"({type(error).__name__}). {GIVE_A_SHADOW}"
        ) from error
    if shadow is not head:
        shadow.name = f"{head.name}{suffix}"
        shadow.trainable = True
    return shadow


def learnt_weights(layer: keras.layers.Layer) -> list[keras.Variable]:
    parts = _compat.all_layers(layer)
    fixed = {id(weight) for part in parts if isinstance(part, _FEATURE_LAYERS) for weight in part.weights}
    return [weight for weight in layer.weights if id(weight) not in fixed and "float" in weight.dtype]


def require_apart(head: keras.layers.Layer, shadow: keras.layers.Layer) -> None:
    if {*map(id, learnt_weights(head))} & {*map(id, learnt_weights(shadow))} or (
        head is shadow and not head.built
    ):
        raise ValueError(SHARES_A_LAYER)
