"""The public functions: they check their arguments and pick a path."""

from typing import Any

import numpy as np
import tensorflow as tf

from tf_labelguard._base import _checks
from tf_labelguard.ops import _auc, _keys, _max_norm, _sum_kl
from tf_labelguard.ops._inputs import as_rows, as_tensor, binary_labels, per_row, require, shaped_like
from tf_labelguard.ops._path import active_path

_ONE_CLASS = (
    "sum_kl_noise needs both classes in the batch. Use the SumKLNoise layer, which remembers earlier batches."
)


def _key(seed: int | None, path: str) -> tf.Tensor:
    if seed is None:
        return _keys.secret_key(path)
    return tf.constant(np.append(_keys.seeded_words(seed), np.zeros(2, np.uint32)))


@tf.autograph.experimental.do_not_convert
def sum_kl_noise(
    gradients: Any,
    labels: Any,
    *,
    sum_kl: float | None = None,
    error_bound: float | None = None,
    power_scale: float | None = None,
    noise_floor: float | None = None,
    seed: int | None = None,
    path: str = "auto",
) -> tf.Tensor:
    """Adds the least Gaussian noise that brings this batch's two classes within `sum_kl` of each other.

    This is the published step for one batch, whose own labels set the noise. To train, use `SumKLNoise`,
    which holds over all passes and whose noise level shows no label.
    A batch of one class is an error; under XLA, which cannot raise, it gives NaN throughout.

    Args:
        gradients: The true gradient of the cut, with one row for each example.
        labels: 0 or 1 for each row.
        sum_kl, error_bound, power_scale, path: As for `SumKLNoise`, for this batch alone.
        noise_floor: As for `SumKLNoise`. By default it follows the width, and long rows are clipped.
        seed: Gives the same noise at every call, so only for tests.

    Example:
        rng = np.random.default_rng(0)
        labels = rng.random(1000) < 0.1
        gradients = (0.1 - labels)[:, None] * rng.normal(1, 0.3, (1000, 8))
        sent = lg.ops.sum_kl_noise(gradients, labels, sum_kl=0.16)
        assert lg.ops.norm_leak_auc(sent, labels) < 0.7
    """
    settings = _sum_kl.SumKLSettings(sum_kl, error_bound, power_scale, noise_floor)
    gradients, path = as_tensor("gradients", gradients), active_path(path)
    rows = as_rows(gradients)
    y = binary_labels(labels, rows, path)
    if path == "portable" or tf.executing_eagerly():
        require(tf.reduce_min(y) != tf.reduce_max(y), _ONE_CLASS)
    guarded = _sum_kl.guard(rows, y, settings, _key(_keys.check_seed(seed), path), None, path)
    return shaped_like(guarded.gradients, gradients)


@tf.autograph.experimental.do_not_convert
def max_norm_noise(
    gradients: Any,
    labels: Any = None,
    *,
    align: str = "all",
    predictions: Any = None,
    seed: int | None = None,
    path: str = "auto",
) -> tf.Tensor:
    """Scales each row by a random factor of mean 1, so that all have the same expected squared length.

    Args:
        gradients: The true gradient of the cut, with one row for each example.
        labels: 0 or 1 for each row. Only `align="positives"` needs them.
        align: "all" aligns to the longest row, and "positives" to a positive one.
        predictions: Each row's probability of being positive. With them, "positives" aligns to the
            worst-predicted positive (the report's Algorithm 5), and without them to the longest.
        seed: Gives the same noise at every call, so only for tests.
        path: "auto", "native" or "portable".

    Example:
        sent = lg.ops.max_norm_noise(tf.constant([[3.0, 4.0], [0.3, 0.4]]))
        np.testing.assert_allclose(sent[0], [3, 4], rtol=1e-3)  # The longest row goes out unchanged.
    """
    gradients, path = as_tensor("gradients", gradients), active_path(path)
    rows, y, p = as_rows(gradients), None, None
    if _checks.choice("align", align, _max_norm.ALIGNMENTS) == "positives":
        if labels is None:
            raise ValueError("align='positives' needs labels. Pass them, or use align='all'.")
        y = binary_labels(labels, rows, path)
        if predictions is not None:
            p = tf.cast(as_tensor("predictions", predictions), tf.float32)
            p = per_row(p, rows, "There must be one prediction for each row.")
            require(~tf.reduce_any((p < 0) | (p > 1)), "predictions must be probabilities, not logits.")
    guarded = _max_norm.guard(rows, y, p, _key(_keys.check_seed(seed), path), None, path)
    return shaped_like(guarded.gradients, gradients)


@tf.autograph.experimental.do_not_convert
def norm_leak_auc(gradients: Any, labels: Any, *, path: str = "auto") -> tf.Tensor:
    """The exact AUC of ranking rows by length, longest first, as a float64 scalar.

    It is one-sided, as in the report, so 0 leaks as much as 1. It is NaN for a batch that has one class
    or is not finite.

    Args:
        gradients: One row for each example.
        labels: 0 or 1 for each row.
        path: "auto", "native" or "portable".

    Example:
        gradients = tf.constant([[0.9, 0.9], [-0.1, -0.1], [-0.2, -0.1]])
        assert lg.ops.norm_leak_auc(gradients, [1, 0, 0]) == 1
    """
    rows, path = as_rows(gradients), active_path(path)
    counts = _auc.norm_pairs(rows, binary_labels(labels, rows, path), path)
    return counts[0] / counts[1]
