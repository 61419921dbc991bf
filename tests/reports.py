"""Reads each row's private label from the gradient that was sent for it, as a partner can."""

import keras
import numpy as np
import tensorflow as tf

import tf_labelguard as lg

LOGITS = keras.losses.BinaryCrossentropy(from_logits=True)


def unit_head():
    return keras.Sequential([keras.Input([1]), keras.layers.Dense(1, kernel_initializer="ones")])


def reading_party(key_file, guard="label-dp:1", **options):
    """Its shadow never moves, so a row's gradient is a fixed function of its private label."""
    still = keras.optimizers.SGD(0.0)
    return lg.ActiveParty(unit_head(), guard=guard, optimizer=still, key_file=key_file, **options)


def sent(party, labels, ids, **names):
    labels = np.asarray(labels, "float32")
    return party.train_step(np.zeros((len(labels), 1), "float32"), labels, ids=ids, **names)[:, 0]


def reports(party, labels, ids, **names):
    return sent(party, labels, ids, **names) < 0


def soft_labels(party, labels, ids, groups, **names):
    labels = np.asarray(labels, "float32")
    party.prepare(lambda: [(labels, {"ids": ids, "groups": groups, **names})])
    return 0.5 - len(labels) * sent(party, labels, ids, groups=groups, **names)


class Tap(keras.layers.Layer):
    """A partner's half whose cut is 0 for every row. `heard` has each step's row numbers and gradient."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.bias = self.add_weight(shape=[1], initializer="zeros")
        heard = []
        self.heard = lambda: heard

    def compute_output_spec(self, rows):
        return keras.KerasTensor([None, 1])

    def call(self, rows):
        def keep(rows, gradient):
            self.heard().append((rows.copy(), gradient[:, 0].copy()))
            return np.int64(0)

        def backward(gradient):
            with tf.control_dependencies([tf.numpy_function(keep, [rows, gradient], tf.int64)]):
                return tf.identity(gradient)

        cut = self.bias + tf.zeros([tf.shape(rows)[0], 1])
        return tf.custom_gradient(lambda x: (tf.identity(x), backward))(cut)

    def received(self, rows):
        """Each row's private label less a half, summed over the steps since the last call."""
        total = np.zeros(rows)
        for numbers, gradient in self.heard():
            np.add.at(total, numbers, -gradient * len(numbers))
        self.heard().clear()
        return total


def tapped_partner():
    row = keras.Input([], dtype="int64", name="row")
    return keras.Model(row, (tap := Tap(name="cut"))(row)), tap


def tapped_model(**options):
    """A protected model that never learns, and the tap in its partner's half."""
    partner, tap = tapped_partner()
    logit = keras.layers.Dense(1, kernel_initializer="ones")(partner.output)
    model = lg.protect(keras.Model(partner.input, logit), cut="cut", **{"ids": "id", **options})
    model.compile(keras.optimizers.SGD(0.0), LOGITS)
    return model, tap
