"""The partner's training step, for `fit` and for a real partner alike."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_labelguard._base import _compat
from tf_labelguard.guards._tensors import is_float


def run_partner(partner: keras.layers.Layer, features: Any, *, training: bool) -> tuple[Any, tf.Tensor]:
    """The cut, with no float narrower than float32, and the sum of the partner's own penalties."""

    def widen(x: tf.Tensor) -> tf.Tensor:
        narrow = x.dtype in (tf.float16, tf.bfloat16)
        return _compat.with_mask(tf.cast(x, tf.float32), _compat.mask_of(x)) if narrow else x

    cut = tf.nest.map_structure(widen, partner(features, training=training))
    penalties = (tf.reduce_sum(tf.cast(term, tf.float32)) for term in partner.losses)
    return cut, sum(penalties, tf.zeros([]))


def partner_gradients(
    tape: tf.GradientTape,
    cut: Any,
    penalty: tf.Tensor,
    received: Sequence[tf.Tensor],
    variables: Sequence[keras.Variable],
    optimizer: keras.optimizers.Optimizer,
) -> list[Any]:
    """From the gradient `received` for each float tensor of the cut, with the optimizer's own loss scale."""
    outputs = [*filter(is_float, tf.nest.flatten(cut)), penalty]
    upstream = [*received, tf.constant(1 / tf.distribute.get_strategy().num_replicas_in_sync)]
    if tf.is_tensor(scale := optimizer.scale_loss(1.0)) or scale != 1:
        upstream = [part * tf.cast(scale, part.dtype) for part in upstream]
    upstream = [tf.cast(part, output.dtype) for part, output in zip(upstream, outputs, strict=True)]
    return list(tape.gradient(outputs, variables, upstream))
