"""ChaCha and the Gaussian stream in stock ops, in the order of cc_ops/core/gaussian.h."""

import math
from collections.abc import Mapping

import tensorflow as tf

from tf_labelguard._base._compat import under_xla

ELEMENTS, ROWS = 0, 1  # The two streams of one key.
_CONSTANTS = (0x61707865, 0x3320646E, 0x79622D32, 0x6B206574)
_NOISE_ROUNDS = 8


def _xor_rotate(x: tf.Tensor, y: tf.Tensor, bits: int) -> tf.Tensor:
    x ^= y
    return tf.bitwise.left_shift(x, bits) | tf.bitwise.right_shift(x, 32 - bits)


def _quarter_rounds(a: tf.Tensor, b: tf.Tensor, c: tf.Tensor, d: tf.Tensor) -> list[tf.Tensor]:
    for first, second in ((16, 12), (8, 7)):
        a += b
        d = _xor_rotate(d, a, first)
        c += d
        b = _xor_rotate(b, c, second)
    return [a, b, c, d]


def _shift(rows: list[tf.Tensor], sign: int) -> list[tf.Tensor]:
    return [rows[0], *(tf.concat([rows[k][sign * k :], rows[k][: sign * k]], 0) for k in (1, 2, 3))]


def blocks(key: tf.Tensor, inputs: tf.Tensor, rounds: int) -> tf.Tensor:
    """Maps counter and nonce words, shaped (4, n), to n ChaCha blocks, shaped (16, n).

    `key` is one for all, or shaped (8, n).
    """
    key = key[:8, None] if key.shape.rank == 1 else key
    fixed = (tf.constant(_CONSTANTS, tf.uint32)[:, None], key[:4], key[4:])
    start = [*(words + tf.zeros_like(inputs) for words in fixed), inputs]

    def double_round(*rows: tf.Tensor) -> list[tf.Tensor]:
        return _shift(_quarter_rounds(*_shift(_quarter_rounds(*rows), 1)), -1)

    mixed = tf.while_loop(
        lambda done, *_: done < rounds,
        lambda done, *rows: [done + 2, *double_round(*rows)],
        [0, *start],
        shape_invariants=[tf.TensorShape([]), *[tf.TensorShape([4, None])] * 4],
    )[1:]
    return tf.concat([x + y for x, y in zip(mixed, start, strict=True)], 0)


def _blocks_by_word(start: list[tf.Tensor], rounds: int) -> list[tf.Tensor]:
    """`blocks` on 16 separate vectors. It takes four times the ops, which XLA fuses into faster code."""

    def double_round(done: tf.Tensor, *state: tf.Tensor) -> list[tf.Tensor]:
        words = list(state)
        for slant in (0, 1):
            for column in range(4):
                places = [4 * row + (column + slant * row) % 4 for row in range(4)]
                for place, word in zip(places, _quarter_rounds(*(words[i] for i in places)), strict=True):
                    words[place] = word
        return [done + 2, *words]

    mixed = tf.while_loop(lambda done, *_: done < rounds, double_round, [0, *start])[1:]
    return [x + y for x, y in zip(mixed, start, strict=True)]


def normals(key: tf.Tensor, stream: int, count: tf.Tensor | int) -> tf.Tensor:
    """`count` float32 draws from N(0, 1)."""
    return normals_of_streams(key, {stream: count})[0]


def normals_of_streams(key: tf.Tensor, counts: Mapping[int, tf.Tensor | int]) -> list[tf.Tensor]:
    """As many of each stream as `counts` says, from one run of the cipher."""
    groups = [(count + 255) // 256 for count in counts.values()]
    counter = tf.cast(tf.concat([tf.range(16 * n) for n in groups], 0), tf.uint32)
    streams = tf.concat([tf.fill([16 * n], stream) for stream, n in zip(counts, groups, strict=True)], 0)
    zeros = tf.zeros_like(counter)
    inputs = [counter, tf.cast(streams, tf.uint32), zeros + key[8], zeros + key[9]]
    if under_xla() and ELEMENTS in counts:  # For a draw a row, compiling would cost more than it saves.
        fixed = [*tf.unstack(tf.constant(_CONSTANTS, tf.uint32)), *tf.unstack(key[:8], 8)]
        words = tf.stack(_blocks_by_word([*(zeros + word for word in fixed), *inputs], _NOISE_ROUNDS))
    else:
        words = blocks(key, tf.stack(inputs), _NOISE_ROUNDS)
    radius, angle = _polar(tf.reshape(words, [8, 2, sum(groups), 16]))
    pairs = tf.stack([radius * _sine(math.pi / 2 - tf.abs(angle)), radius * _sine(angle)], 1)
    drawn = tf.split(tf.transpose(pairs, [2, 0, 1, 3]), groups)
    return [tf.reshape(part, [-1])[:count] for part, count in zip(drawn, counts.values(), strict=True)]


def normals_by_row(seeds: tf.Tensor, width: int) -> tf.Tensor:
    """`width` draws for each row of int64 (n, 2) `seeds`, from ChaCha20 keyed by that row twice over."""
    count, rows = -(-width // 16), tf.shape(seeds)[0]
    key = tf.tile(tf.transpose(tf.reshape(tf.bitcast(seeds, tf.int32), [-1, 4])), [2, count])
    key = tf.bitcast(key, tf.uint32)  # Tile has no GPU kernel for uint32.
    counter = tf.cast(tf.reshape(tf.tile(tf.range(count)[:, None], [1, rows]), [1, -1]), tf.uint32)
    words = blocks(key, counter * tf.constant([[1], [0], [0], [0]], tf.uint32), 20)
    radius, angle = _polar(tf.reshape(words, [8, 2, count, rows]))
    pairs = tf.stack([radius * tf.cos(angle), radius * tf.sin(angle)], 1)
    return tf.reshape(tf.transpose(pairs, [3, 2, 0, 1]), [rows, 16 * count])[:, :width]


def _polar(words: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Box-Muller's radius and angle, from each pair of words along the second axis."""
    top = tf.cast(tf.bitcast(tf.bitwise.right_shift(words[:, 0], 1), tf.int32), tf.float32)
    radius = tf.sqrt(tf.abs(2 * tf.math.log((top + 0.5) * 2**-31)))
    return radius, tf.cast(tf.bitcast(words[:, 1], tf.int32), tf.float32) * (math.pi * 2**-31)


def _sine(angle: tf.Tensor) -> tf.Tensor:
    """From -pi to pi, by the C++ op's fit. On a CPU, XLA's own sine is not vectorised."""
    x = tf.maximum(tf.minimum(angle, math.pi - angle), -math.pi - angle)
    return x * tf.math.polyval([-0.000183627486, 0.00830628614, -0.166648236, 0.999996601], x * x)


def to_uniform(normal: tf.Tensor) -> tf.Tensor:
    return 0.5 * tf.math.erfc(tf.cast(normal, tf.float64) * -math.sqrt(0.5))
