"""Notices true labels where randomised ones were promised."""

import logging
import math
import warnings

import tensorflow as tf

from tf_labelguard._base import _compat

_NOT_RANDOMISED = (
    "DebiasedCrossentropy got a training batch with too few positives for labels randomised at its epsilon. "
    "If they are true labels, the gradients give them away. Train on the output of randomize_labels, with "
    "the same epsilon."
)
_UNCHECKED = (
    "Under XLA, DebiasedCrossentropy cannot check that its labels are randomised, and true labels would give "
    "themselves away. Train on the output of randomize_labels, or check a few steps with jit_compile=False."
)
_SURPRISE = 30.0  # Randomised labels pass this in fewer than one batch in exp(30), by Chernoff's bound.


def warn_unless_randomised(labels: tf.Tensor, classes: int, epsilon: float) -> None:
    """`labels` are class numbers. Validation on true labels passes."""
    if not _compat.tape_is_recording():
        return
    if _compat.under_xla():
        logging.getLogger("tf_labelguard.limits").warning(_UNCHECKED)
        return
    least = (classes - 1) * math.exp(-epsilon) / (1 + (classes - 1) * math.exp(-epsilon))
    share = tf.reduce_mean(tf.cast(labels > 0, tf.float32))
    divergence = tf.math.xlogy(share, share / least) + tf.math.xlogy(1 - share, (1 - share) / (1 - least))
    too_few = (share < least) & (tf.cast(tf.size(labels), tf.float32) * divergence > _SURPRISE)

    def warn() -> bool:
        warnings.warn(_NOT_RANDOMISED, RuntimeWarning, stacklevel=1)
        return True

    if not tf.executing_eagerly():
        tf.cond(too_few, lambda: tf.numpy_function(warn, [], tf.bool), lambda: tf.constant(False))
    elif too_few:
        warn()
