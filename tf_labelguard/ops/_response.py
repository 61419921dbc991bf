"""Randomised response: the draw, its likelihood, and its figure in the report's unit."""

import math
import warnings

import tensorflow as tf

from tf_labelguard._base import _checks
from tf_labelguard.ops import _chacha, _path

_ROUNDS = 20
_FEW_FLIPS = 0.01


def epsilon_from(epsilon: float | None, sum_kl: float | None) -> float:
    """The one that is given, as epsilon: `sum_kl = 2 * epsilon * tanh(epsilon / 2)`."""
    _checks.at_most_one(epsilon=epsilon, sum_kl=sum_kl)
    if epsilon is not None:
        return _checks.number("epsilon", epsilon)
    if sum_kl is None:
        raise ValueError("Give epsilon or sum_kl, such as epsilon=1. Smaller is safer.")
    target = _checks.number("sum_kl", sum_kl)
    low, high = 0.0, target + 2
    while low < (middle := (low + high) / 2) < high:
        low, high = (middle, high) if 2 * middle * math.tanh(middle / 2) <= target else (low, middle)
    return low


def redraw_rate(epsilon: float, classes: int) -> float:
    """The chance that a label is replaced by a uniform draw, which may be the same label."""
    shrink = math.exp(-epsilon)
    return classes * shrink / (1 + (classes - 1) * shrink)


def warn_if_weak(epsilon: float, classes: int) -> None:
    if (rate := redraw_rate(epsilon, classes) * (1 - 1 / classes)) < _FEW_FLIPS:
        warnings.warn(
            f"epsilon={epsilon:g} gives a flip rate of {rate:.2g}, so the partner learns nearly every label. "
            "Use an epsilon of about 0.5 to 3.",
            stacklevel=3,
        )


def keyed_draws(key: tf.Tensor, ids: tf.Tensor, tags: tf.Tensor, path: str) -> tf.Tensor:
    """Two 63-bit integers for each (id, tag), shaped (n, 2): the start of that ChaCha20 block."""
    if path == "native":
        return tf.reshape(_path.kernels().labelguard_keyed_draws(key, ids, tags), [-1, 2])
    inputs = tf.concat([tf.bitcast(ids, tf.uint32), tf.bitcast(tags, tf.uint32)], 1)
    words = tf.transpose(_chacha.blocks(key, tf.transpose(inputs), _ROUNDS)[:4])
    return tf.bitcast(tf.reshape(words, [-1, 2, 2]), tf.int64) & (2**63 - 1)


def respond(labels: tf.Tensor, draws: tf.Tensor, epsilon: float, classes: int) -> tf.Tensor:
    """Randomises a flat int64 vector of labels. The threshold is rounded toward more noise."""
    threshold = min(math.ceil(redraw_rate(epsilon, classes) * (1 + 1e-12) * 2**63), 2**63 - 1)
    return tf.where(draws[:, 0] <= threshold, draws[:, 1] % classes, labels)


def loss(
    probabilities: tf.Tensor, labels: tf.Tensor, epsilon: float, negative_rate: float = 1.0
) -> tf.Tensor:
    """The negative log-likelihood of randomised labels, given the true classes' `probabilities`.

    The last axis of both runs over the classes, and `labels` is one-hot. `negative_rate` is the share of
    rows with randomised label 0 that were kept.
    """
    classes = probabilities.shape[-1]
    rate = redraw_rate(epsilon, classes)
    chances = (1 - rate) * probabilities + max(rate / classes, 1e-12)
    if negative_rate != 1:
        chances *= [negative_rate] + [1.0] * (classes - 1)
        chances /= tf.reduce_sum(chances, -1, keepdims=True)
    return -tf.math.log(tf.reduce_sum(chances * labels, -1))
