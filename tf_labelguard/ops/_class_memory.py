"""Running class statistics in stock ops: the twin of cc_ops/core/class_memory.cc."""

from typing import NamedTuple

import tensorflow as tf

from tf_labelguard.ops._batch import double, unit_change

ENOUGH_ROWS = 32.0
_SURPRISE = 2.0
_HEADER = 6


class Moments(NamedTuple):
    """Each field has the class as its first axis."""

    count: tf.Tensor
    variance: tf.Tensor
    mean: tf.Tensor

    def energy(self) -> tf.Tensor:
        return tf.reduce_sum(tf.square(self.mean) + self.variance[:, None], 1)


def memory_size(width: int) -> int:
    return _HEADER + 2 * width


def _blend(batch: Moments, past: Moments) -> Moments:
    width = double(tf.shape(batch.mean)[1])
    shift = tf.reduce_sum(tf.square(batch.mean - past.mean), 1)
    borrowed = tf.clip_by_value(ENOUGH_ROWS - batch.count, 0, past.count)
    share = batch.count / (batch.count + borrowed)
    distance = shift + width * batch.variance
    share = tf.where(distance > 0, tf.maximum(share, 1 - _SURPRISE * past.energy() / distance), share)
    share = tf.where(batch.count > 0, share, double(0))
    return Moments(
        count=tf.where(batch.count > 0, batch.count / share, past.count),
        variance=share * batch.variance + (1 - share) * (past.variance + share * shift / width),
        mean=share[:, None] * batch.mean + (1 - share[:, None]) * past.mean,
    )


def top_up(batch: Moments, memory: tf.Tensor) -> tuple[Moments, tf.Tensor, tf.Tensor]:
    """Returns the moments and the positive rate to solve for, and the new memory."""
    rows = tf.reduce_sum(batch.count)
    smoothed = (batch.count[1] + 0.5) / (rows + 1)
    rate = tf.where(memory[1] == 0, smoothed, 0.9 * memory[1] + 0.1 * smoothed)
    rate = tf.where(tf.reduce_min(batch.count) >= ENOUGH_ROWS, batch.count[1] / rows, rate)

    past = Moments(memory[2:4], memory[4:_HEADER], tf.reshape(memory[_HEADER:], [2, -1]))
    growth = tf.sqrt(batch.energy() / past.energy())
    unit = unit_change(tf.where(batch.count[1] > batch.count[0], growth[1], growth[0]), rows, memory[0])
    rescaled = Moments(past.count, past.variance * unit * unit, past.mean * unit)
    count, variance, mean = _blend(batch, rescaled)
    memory = tf.concat([[rows, rate], tf.minimum(count, ENOUGH_ROWS), variance, tf.reshape(mean, [-1])], 0)

    seen = count > 0
    variance = tf.where(seen, variance, tf.reverse(variance, [0]))
    mean = tf.where(seen[:, None], mean, -tf.reverse(mean, [0]))
    return Moments(count, variance, mean), rate, memory
