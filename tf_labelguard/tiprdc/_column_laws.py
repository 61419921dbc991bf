"""One network for the law of every column, given the earlier columns and the private attributes."""

import math
from collections.abc import Callable, Sequence

import keras
import numpy as np
import tensorflow as tf

from tf_labelguard.tiprdc._codes import Coding

_WIDTH = 48
_BATCH_SIZE = 256
_LEARNING_RATE = 2e-2
_WEIGHT_DECAYS = (2.0, 0.6, 0.2)
_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.1, 4096
_MOST_EPOCHS, _LEAST_STEPS = 20, 200
_IMPOSSIBLE = -1e4  # A logit whose probability is 0, also in float64.


class ColumnLaws(keras.Model):
    """A column's context is the sum of earlier codes' embeddings, as in NADE (Larochelle and Murray 2011).

    Neighbouring bins of a number share what they learn, through weights on a bin's position and its square.
    """

    def __init__(self, codings: Sequence[Coding], class_count: int) -> None:
        super().__init__(dtype="float32", autocast=False, name="laws")
        self.sizes = tuple(coding.size for coding in codings)
        columns, codes, rng = len(codings), max(self.sizes), np.random.default_rng(0)
        positions = np.array([np.pad(coding.positions(), (0, codes - coding.size)) for coding in codings])
        self._powers = np.stack([positions, positions**2], 2).astype(np.float32)

        def weight(name: str, *shape: int, deviation: float) -> keras.Variable:
            initializer = keras.initializers.RandomNormal(0, deviation, int(rng.integers(2**31)))
            return self.add_weight(shape, initializer, name=name)

        self.embeddings = weight("embeddings", columns, codes, _WIDTH, deviation=0.03)
        self.smooth_embeddings = weight("smooth_embeddings", columns, 2, _WIDTH, deviation=0.1)
        self.class_embeddings = weight("class_embeddings", class_count, _WIDTH, deviation=0.03)
        self.column_embeddings = weight("column_embeddings", columns, _WIDTH, deviation=0.1)
        self.kernel = weight("kernel", _WIDTH, _WIDTH, deviation=_WIDTH**-0.5)
        self.biases = weight("biases", columns, _WIDTH, deviation=0)
        self.readouts = weight("readouts", columns, codes, _WIDTH, deviation=0.01)
        self.smooth_readouts = weight("smooth_readouts", columns, 2, _WIDTH, deviation=0.01)
        # The logits with no context, which are counted and not trained.
        self.base_logits = self.add_weight((columns, codes), "zeros", trainable=False, name="base_logits")
        self.class_logits = self.add_weight(
            (class_count, columns, codes), "zeros", trainable=False, name="class_logits"
        )
        self.built = True

    def tables(self, dtype: tf.DType) -> tuple[tf.Tensor, ...]:
        """Each code's embedding, and its readout."""
        powers = tf.cast(self._powers, dtype)
        pairs = (self.embeddings, self.smooth_embeddings), (self.readouts, self.smooth_readouts)
        return tuple(
            tf.cast(own.value, dtype) + powers @ tf.cast(shared.value, dtype) for own, shared in pairs
        )

    def _hidden(self, context: tf.Tensor, classes: tf.Tensor, columns: int | slice) -> tf.Tensor:
        def value(weight: keras.Variable) -> tf.Tensor:
            return tf.cast(weight.value, context.dtype)

        first = tf.nn.relu(
            context + classes @ value(self.class_embeddings) + value(self.column_embeddings)[columns]
        )
        return first + tf.nn.relu(tf.tensordot(first, value(self.kernel), 1) + value(self.biases)[columns])

    @tf.autograph.experimental.do_not_convert
    def call(self, codes: tf.Tensor, classes: tf.Tensor) -> tf.Tensor:
        """Every column's logits at once, for training. `classes` has a 1 for each attribute."""
        embeddings, readouts = self.tables(tf.float32)
        places = codes + max(self.sizes) * tf.range(len(self.sizes))
        embedded = tf.gather(tf.reshape(embeddings, [-1, _WIDTH]), places)
        hidden = self._hidden(tf.cumsum(embedded, 1, exclusive=True), classes[:, None], slice(None))
        logits = tf.einsum("rcw,ckw->rck", hidden, readouts)
        return logits + self.base_logits + tf.tensordot(classes, self.class_logits.value, 1)

    def law(self, column: int, context: tf.Tensor, classes: tf.Tensor, readouts: tf.Tensor) -> tf.Tensor:
        """One column's probabilities, in float64 so that all devices move a record to the same code."""
        size = self.sizes[column]
        logits = tf.matmul(self._hidden(context, classes, column), readouts[column, :size], transpose_b=True)
        logits += classes @ tf.cast(self.class_logits.value[:, column, :size], tf.float64)
        return tf.nn.softmax(logits + tf.cast(self.base_logits.value[column, :size], tf.float64))

    def learn(self, codes: np.ndarray, classes: np.ndarray, steps: int, seed: int) -> None:
        """Lowers the weight decay for as long as held-out rows gain. What is overfitted leaks on new rows."""
        rng = np.random.default_rng(seed)
        count = min(int(_HELD_OUT_SHARE * len(codes)), _MOST_HELD_OUT)
        held_out, train = np.split(rng.permutation(len(codes)), [count])
        steps = min(steps, max(_LEAST_STEPS, 50 * math.ceil(_MOST_EPOCHS * len(train) / _BATCH_SIZE / 50)))
        all_codes, all_classes = tf.constant(codes, tf.int32), tf.constant(classes, tf.float32)

        def loss_on(rows: tf.Tensor) -> tf.Tensor:
            own = tf.gather(all_codes, rows)
            logits = self(own, tf.gather(all_classes, rows))
            return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(own, logits))

        self._count(codes, classes)
        start, best, least_loss = self.get_weights(), self.get_weights(), math.inf
        for weight_decay in _WEIGHT_DECAYS:
            self.set_weights(start)
            epochs = [rng.permutation(train) for _ in range(math.ceil(steps * _BATCH_SIZE / len(train)))]
            self._descend(loss_on, np.resize(epochs, (steps, _BATCH_SIZE)), weight_decay)
            loss = float(loss_on(held_out))
            if loss > least_loss:
                break
            best, least_loss = self.get_weights(), loss
        self.set_weights(best)

    def _descend(self, loss_on: Callable[[tf.Tensor], tf.Tensor], batches: np.ndarray, decay: float) -> None:
        rate = keras.optimizers.schedules.CosineDecay(_LEARNING_RATE, len(batches))
        optimizer = keras.optimizers.AdamW(rate, weight_decay=decay)
        optimizer.build(self.trainable_variables)

        @tf.function(autograph=False)
        def step(rows: tf.Tensor) -> None:
            with tf.GradientTape() as tape:
                loss = loss_on(rows)
            optimizer.apply(tape.gradient(loss, self.trainable_variables), self.trainable_variables)

        for rows in batches:
            step(rows)

    def _count(self, codes: np.ndarray, classes: np.ndarray) -> None:
        """A code that no row has is impossible. A class's counts are smoothed with one row a code.

        They are also shrunk towards the common law, as far as chance explains their gap from it. A gap that
        is only chance would move records that need no moving, which shows their class.
        """
        width = max(self.sizes)
        counts = np.array([[np.bincount(x, member, width) for x in codes.T] for member in classes.T])
        shares = counts.sum(0) / counts.sum((0, 2))[:, None]
        expected = counts.sum(2, keepdims=True) * shares
        chi_square = (np.square(counts - expected) / np.where(expected > 0, expected, 1)).sum((0, 2))
        by_chance = (len(counts) - 1) * (np.count_nonzero(shares, 1) - 1)
        trusted = np.maximum(1 - by_chance / np.maximum(chi_square, 1e-9), 0)
        counts = expected + trusted[:, None] * (counts - expected)
        smoothed = counts + shares * np.array(self.sizes)[:, None]
        smoothed /= smoothed.sum(2, keepdims=True)
        possible, seen = shares > 0, np.where(shares > 0, shares, 1)
        self.base_logits.assign(np.where(possible, np.log(seen), _IMPOSSIBLE))
        self.class_logits.assign(np.log(np.where(possible, smoothed / seen, 1)))
