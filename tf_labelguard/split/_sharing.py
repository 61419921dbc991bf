"""Refuses weights that both halves use."""

from collections.abc import Sequence

import keras
import tensorflow as tf

from tf_labelguard._base import _compat
from tf_labelguard.guards._shadow import learnt_weights


def _shared_layer_error(name: str) -> ValueError:
    return ValueError(
        f"Both halves use {name!r}, so true labels would reach the partner through its weights. Give each "
        "half a layer of its own, or add the partner's uses of it to the cut."
    )


def require_no_shared_layer(partner: keras.layers.Layer, head: keras.layers.Layer) -> None:
    theirs = {*map(id, learnt_weights(partner))}
    for layer in reversed(_compat.all_layers(head)):
        if any(id(weight) in theirs for weight in learnt_weights(layer)):
            raise _shared_layer_error(layer.name)


def require_unread(variables: Sequence[keras.Variable], read: Sequence[tf.Variable]) -> None:
    """Catches a half that reaches the other's weights through a closure, which Keras does not track."""
    identities = {*map(id, read)}
    for variable in variables:
        if id(variable.value) in identities:
            raise _shared_layer_error(variable.path)
