"""Max-norm alignment on either path. The portable one is the twin of cc_ops/core/max_norm.cc."""

import functools
import logging
import math

import tensorflow as tf

from tf_labelguard.ops import _chacha, _path, _replicas
from tf_labelguard.ops._batch import UNIT_JUMP, Guarded, double, make_report, scaled, unit_change
from tf_labelguard.ops._inputs import nan_unless

ALIGNMENTS = ("all", "positives")
MEMORY_SIZE = 3
KNOWN_LEAK = "Max-norm stops only the norm attack: a row keeps its line, which other attacks read."


@functools.cache
def _announce() -> None:
    """Once in a process. It is no Python warning, which `-W error` would raise in a correct program."""
    logging.getLogger("tf_labelguard.limits").warning(KNOWN_LEAK)


def guard(
    rows: tf.Tensor,
    labels: tf.Tensor | None,
    predictions: tf.Tensor | None,
    key: tf.Tensor,
    memory: tf.Tensor | None,
    path: str,
) -> Guarded:
    """With `labels` it aligns to a positive row. `memory` lets earlier batches raise a low target."""
    _announce()
    if path == "native":
        y, p = (tf.zeros([0]) if values is None else values for values in (labels, predictions))
        past = double([]) if memory is None else memory
        return Guarded(*_path.kernels().labelguard_max_norm(rows, y, _path.threads(), p, past, key))

    # Squares in float64: a row far shorter than the peak still needs its own length.
    size, sendable, values = tf.shape(rows)[0], scaled(rows).finite, double(rows)
    squares = tf.reduce_sum(tf.square(values), 1)
    sizes = tf.sqrt(squares)
    if predictions is not None:
        sizes = tf.abs(double(predictions) - double(labels))
        sendable &= tf.reduce_all(sizes <= 1)
        sizes = tf.where(sizes == 0, double(2**-24), sizes)
    if labels is not None:
        sendable &= tf.reduce_all((labels == 0) | (labels == 1))
    peaks = [tf.reduce_max(sizes), double(0) if labels is None else tf.reduce_max(sizes * double(labels))]
    logs = tf.reduce_sum(tf.where(sizes > 0, tf.math.log(sizes), double(0)))
    sums = [logs, tf.reduce_sum(double(sizes > 0)), double(size), double(~sendable)]
    summary = tf.concat([tf.maximum(tf.stack(peaks), 0), tf.stack(sums)], 0)
    table = summary[None] if memory is None else _replicas.stacked(summary)  # A layer sees the global batch.
    own, largest_positive = tf.unstack(tf.reduce_max(table[:, :2], 0))
    logs, counted, total, spoilt = tf.unstack(tf.reduce_sum(table[:, 2:], 0))
    sendable, fallback = spoilt == 0, tf.constant(labels is not None) & (largest_positive == 0)
    own = tf.where(largest_positive > 0, largest_positive, own)

    normals = _chacha.normals(key, _chacha.ROWS, size + 1)
    if memory is None:
        target, memory = own, double([])
    else:
        target, updated = _recall(own, tf.exp(logs / counted), total, normals[size], memory)
        target, memory = tf.where(own > 0, target, own), tf.where(sendable & (own > 0), updated, memory)
    target = tf.where(total == 1, tf.maximum(target, 2 * own), target)

    # A difference, not a ratio: a compiler may round x / x to a hair above 1.
    variance = tf.where(sizes > 0, tf.maximum(target - sizes, 0) * (target + sizes) / sizes**2, double(0))
    factors = nan_unless(sendable, 1 + tf.sqrt(variance) * double(normals[:size]))
    power = tf.reduce_sum(variance * squares) / tf.reduce_sum(squares)
    report = make_report(sendable & (size > 0), power, math.nan, fallback | (target != own))
    return Guarded(tf.cast(values * factors[:, None], rows.dtype), memory, report)


def _recall(
    target: tf.Tensor, typical: tf.Tensor, rows: tf.Tensor, normal: tf.Tensor, memory: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    last_rows, last_typical, last_usual = tf.unstack(memory, MEMORY_SIZE)
    usual = last_usual * unit_change(typical / last_typical, rows, last_rows)
    odd = target * UNIT_JUMP < usual
    moved = usual * (target / usual) ** tf.where(odd, double(0.001), double(0.3))
    raised = tf.where(odd, usual * (0.75 + 0.5 * _chacha.to_uniform(normal)), target)
    return raised, tf.stack([rows, typical, tf.where(usual == 0, target, moved)])
