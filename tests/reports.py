"""Reads each row's report from the gradient that was sent for it, as a partner can."""

import keras
import numpy as np

import tf_labelguard as lg


def reading_party(key_file=None, **options):
    """Its shadow never moves, so a row's gradient has one sign for each report."""
    head = keras.Sequential([keras.Input([1]), keras.layers.Dense(1, kernel_initializer="ones")])
    keyed = {} if key_file is None else {"key_file": key_file}
    return lg.ActiveParty(head, guard="label-dp:1", optimizer=keras.optimizers.SGD(0.0), **keyed, **options)


def reports(party, labels, ids, **options):
    labels = np.asarray(labels, "float32")
    return party.train_step(np.zeros((len(labels), 1), "float32"), labels, ids=ids, **options)[:, 0] < 0
