"""Each private name of TensorFlow or Keras that we use still means what we take it to mean."""

import re

import keras
import numpy as np
import tensorflow as tf
from support import TESTS

from tf_labelguard._base import _compat

SOURCE = TESTS.parent / "tf_labelguard"


def test_xla_and_tapes():
    assert tf.function(lambda: tf.constant(_compat.under_xla()), jit_compile=True)()
    assert not _compat.under_xla() and not _compat.tape_is_recording() and _compat.replica_id() == 0
    watched, other = tf.constant(1.0), tf.constant(2.0)
    with tf.GradientTape() as tape:
        tape.watch(watched)
        assert _compat.tape_is_recording()
        assert _compat.tape_watches(watched) and not _compat.tape_watches(other)


def test_a_set_of_tensors_goes_by_identity():
    first, equal = tf.constant(1.0), tf.constant(1.0)
    both = _compat.TensorSet([first, equal, first])
    assert len(both) == 2
    assert [id(each) for each in both - _compat.TensorSet([first])] == [id(equal)]


def test_layers_masks_and_graphs():
    first, last = keras.layers.Dense(2, activity_regularizer="l2"), keras.layers.Dense(1, "sigmoid")
    model = keras.Sequential([keras.Input([2]), first, keras.layers.Dropout(0.1), last])
    assert _compat.is_activated(model(np.ones((1, 2)))) and not _compat.is_activated(tf.ones(1))
    assert len(_compat.own_losses(first)) == 1
    assert {model, first, last} <= set(_compat.all_layers(model))
    assert [_compat.training_option(layer, True) for layer in model.layers[:2]][1] == {"training": True}
    nodes = _compat.nodes_in_order(_compat.graph_of(model))
    assert [node.operation for node in nodes] == model.layers and _compat.graph_of(first) is None
    masked = keras.layers.Embedding(2, 1, mask_zero=True)(tf.constant([[0, 1]]))
    assert _compat.mask_of(
        _compat.with_mask(tf.ones([1, 2, 1]), _compat.mask_of(masked))
    ).numpy().tolist() == [[False, True]]

    layer = keras.layers.Identity()
    _compat.accept_any_inputs(layer)
    assert layer(tf.ones(1, tf.float64)).dtype == tf.float64


def test_optimizers():
    class Halving(keras.optimizers.schedules.LearningRateSchedule):
        def __call__(self, step):
            return 0.5

    scheduled = keras.optimizers.AdamW(schedule := Halving(), weight_decay=0.5, beta_1=0.8)
    scheduled.exclude_from_weight_decay(var_names=["bias"])
    copy = _compat.fresh_copy(scheduled, follows_rate=False)
    assert copy._learning_rate is schedule and copy.beta_1 == 0.8 and scheduled.learning_rate == 0.5
    plain = keras.optimizers.AdamW(0.25)
    follower, apart = _compat.fresh_copy(plain), _compat.fresh_copy(plain, follows_rate=False)
    plain.learning_rate = 0.125
    assert (float(follower.learning_rate), float(apart.learning_rate)) == (0.125, 0.25)
    copy.apply([tf.zeros(1)], [bias := keras.Variable([1.0], name="bias")])
    assert bias.numpy() == 1 and _compat.inner_optimizers(copy) == [copy]


def test_running_finds_fit_and_its_arguments():
    model, found = keras.Sequential([keras.Input([1]), keras.layers.Dense(1)]), []
    model.compile("sgd", "mse")
    look = keras.callbacks.LambdaCallback(lambda *_: found.append(_compat.running(keras.Model, ["fit"])))
    model.fit(np.ones((1, 1)), np.ones(1), callbacks=[look], verbose=0)
    assert found[0]["self"] is model and look in found[0]["callbacks"].callbacks
    assert {"x", "epoch"} <= set(found[0])


def test_the_source_uses_private_names_of_tensorflow_and_keras_in_one_place():
    private = r"(?:import|from) tensorflow\.python|keras\.src|__internal__|\._keras_|\._flatten"
    paths = set(SOURCE.rglob("*.py")) - {SOURCE / "_base" / "_compat.py"}
    assert not [(path.name, name) for path in paths for name in re.findall(private, path.read_text())]
