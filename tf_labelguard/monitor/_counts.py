"""The monitor's figures for one batch, on either path: the twin of cc_ops/core/watch.cc."""

from typing import NamedTuple

import tensorflow as tf

from tf_labelguard.attacks._across_batches import CLEAR_SIGMAS
from tf_labelguard.guards._step_parts import Crossing
from tf_labelguard.ops import _path
from tf_labelguard.ops._auc import norm_pairs
from tf_labelguard.ops._batch import double

_LEAST_ROWS = 20
_FAR, _VERY_FAR = 8.0, 25.0  # As multiples of the distance within which nine rows in ten lie.
_ROWS_PER_FAR_ROW = 200


class Counts(NamedTuple):
    """Sums over batches, which add up across steps and replicas.

    A margin is the pairs that the norm attack wins, less half of all pairs. A batch whose margin is clearly
    beyond chance adds its size, whichever its sign, so that opposite leaks do not cancel.
    """

    sent_clear_margin: float
    sent_faint_margin: float
    sent_pairs: float
    clean_clear_margin: float
    clean_faint_margin: float
    clean_pairs: float
    noise_power: float
    sum_kl: float
    fallbacks: float
    with_power: float  # How many batches gave each of the three figures above.
    with_sum_kl: float
    batches: float
    positives: float  # Rows of the batches that gave pairs.
    rows: float
    crafted_batches: float


def count_batch(crossing: Crossing) -> tuple[tf.Tensor, tf.Tensor]:
    """The fields of `Counts`, and a float 1 for each row that the embeddings single out."""
    embeddings, clean, sent, labels, report = crossing[:5]
    if crossing.path == "native":
        counts, marks = _path.kernels().labelguard_counts(
            sent, labels, _path.threads(), clean, embeddings, report
        )
        return counts, marks
    of_sent, marks, known = _norm_counts(sent, labels), _singled_out(embeddings), tf.math.is_finite(report)
    sizes = tf.stack([double(tf.reduce_sum(labels)), double(tf.size(labels))])
    parts = [
        of_sent,
        _norm_counts(clean, labels),
        tf.where(known, report, double(0)),
        double(known),
        tf.where(of_sent[2] > 0, sizes, double(0)),
        double(tf.reduce_any(marks))[None],
    ]
    return tf.concat(parts, 0), tf.cast(marks, tf.float32)


def _norm_counts(rows: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    """The clear margin, the faint margin and the pairs."""
    wins, pairs = tf.unstack(norm_pairs(rows, labels, "portable"), 2)
    margin = wins - pairs / 2
    is_clear = tf.square(margin) > CLEAR_SIGMAS**2 * pairs * double(tf.size(labels) + 1) / 12
    return tf.stack([tf.where(is_clear, tf.abs(margin), 0), tf.where(is_clear, double(0), margin), pairs])


def _singled_out(embeddings: tf.Tensor) -> tf.Tensor:
    """Marks the rows far from the batch's mean, if one is very far or 0.5% are far. Else it marks none.

    Equal vectors with a few exceptions look like this, and so does a very large vector among honest ones.
    """
    values = embeddings if embeddings.dtype == tf.float64 else tf.cast(embeddings, tf.float32)
    # Sums of absolute values, since the squares of a very large vector may overflow.
    distances = tf.reduce_sum(tf.abs(values - tf.reduce_mean(values, 0)), 1)
    rows = tf.size(distances)
    radius = tf.reduce_min(tf.math.top_k(distances, tf.minimum(rows // 10 + 1, rows)).values)
    far = distances > _FAR * radius
    many = tf.reduce_sum(tf.cast(far, tf.int32)) >= tf.maximum(rows // _ROWS_PER_FAR_ROW, 2)
    return far & (rows >= _LEAST_ROWS) & (many | tf.reduce_any(distances > _VERY_FAR * radius))
