"""An object of the other Keras gets an error that says what to do."""

import importlib
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from support import run_python

import tf_labelguard as lg
from tf_labelguard import keras2
from tf_labelguard._base import _compat

X, Y = np.ones((4, 2), "float32"), np.float32([[0], [1], [0], [1]])
PARTY = {"ids": "id", "address": "127.0.0.1:0", "plaintext": True}


def half(library, *layers, width=2):
    return library.Sequential([library.Input([2], name="x"), library.layers.Dense(width), *layers])


def old():
    return half(tf_keras)


def new():
    return half(keras)


def split(**options):
    return lg.SplitModel(new(), half(keras, width=1), **{"guard": "sum-kl", **options})


def train(model, loss="mse", **options):
    model.compile("sgd", loss)
    model.fit(X, Y, verbose=0, **options)


def inside(library, layer):
    class Outer(library.Model):
        def call(self, x):
            return layer(x)

    return Outer()(tf.constant(X))


def compare(build, **options):
    lg.evaluate.compare(build, {"x": X, "y": Y}, cut="cut", label="y", **options)


KERAS_2_IN_KERAS_3 = {
    "protect": lambda: lg.protect(old(), cut="dense"),
    "partner": lambda: lg.SplitModel(old(), new()),
    "head": lambda: lg.SplitModel(new(), old()),
    "shadow": lambda: split(guard="label-dp", shadow=old()),
    "guard": lambda: split(guard=keras2.SumKLNoise()),
    "optimizer": lambda: split().compile(tf_keras.optimizers.SGD(), "mse"),
    "loss": lambda: split().compile("sgd", [tf_keras.losses.BinaryCrossentropy()]),
    "loss function": lambda: lg.with_labels(tf_keras.losses.binary_crossentropy),
    "wrapped loss": lambda: lg.with_labels(keras2.with_labels("mse")),
    "metric": lambda: split().compile("sgd", "mse", metrics=[tf_keras.metrics.AUC()]),
    "callback": lambda: train(split(), callbacks=[tf_keras.callbacks.EarlyStopping()]),
    "split model on a tensor": lambda: split()(tf_keras.Input([2])),
    "guard on a tensor": lambda: lg.SumKLNoise()(tf_keras.Input([2])),
    "label DP on a tensor": lambda: lg.LabelDP(new(), epsilon=1)([tf_keras.Input([2])]),
    "label DP's head": lambda: lg.LabelDP(old(), epsilon=1),
    "guard in a model": lambda: inside(tf_keras, lg.MaxNormAlignment()),
    "guard in a Lambda": lambda: tf_keras.layers.Lambda(lambda x: lg.SumKLNoise()(x))(tf_keras.Input([2])),
    "wrapper in fit": lambda: train(old(), lg.with_labels("mse")),
    "monitor in fit": lambda: train(old(), callbacks=[lg.LeakageMonitor()]),
    "monitor attached": lambda: lg.LeakageMonitor().attach(old()),
    "passive model": lambda: lg.PassiveParty(old()),
    "passive optimizer": lambda: lg.PassiveParty(new(), optimizer=tf_keras.optimizers.legacy.SGD()),
    "active head": lambda: lg.ActiveParty(old(), guard="sum-kl"),
    "active guard": lambda: lg.ActiveParty(new(), guard=keras2.SumKLNoise()),
    "active loss": lambda: lg.ActiveParty(new(), guard="sum-kl", loss=tf_keras.losses.Hinge()),
    "active monitor": lambda: lg.ActiveParty(new(), guard="sum-kl", monitor=keras2.LeakageMonitor()),
    "serve": lambda: lg.parties.serve(old(), {}, **PARTY),
    "connect": lambda: lg.parties.connect(new(), {}, optimizer=tf_keras.optimizers.SGD(), **PARTY),
    "compare": lambda: compare(old),
    "compare halves": lambda: compare(lambda: (old(), half(keras, width=1))),
    "compare optimizer": lambda: compare(new, optimizer=tf_keras.optimizers.SGD()),
    "export": lambda: lg.serving.export(old(), "export", X),
    "tiprdc": lambda: lg.tiprdc.TIPRDC(old(), new(), new()),
}
KERAS_3_IN_KERAS_2 = {
    "tensor": lambda: keras2.SumKLNoise()([keras.Input([2])]),
    "guard in a model": lambda: inside(keras, keras2.SumKLNoise()),
    "model": lambda: keras2.insert_guard(new(), keras2.SumKLNoise(), cut="dense"),
    "guard": lambda: keras2.insert_guard(old(), lg.SumKLNoise(), cut="dense"),
    "loss": lambda: keras2.with_labels(keras.losses.BinaryCrossentropy()),
    "loss function": lambda: keras2.with_labels(keras.losses.binary_crossentropy),
    "wrapper in fit": lambda: train(new(), keras2.with_labels("mse")),
    "debiased loss in fit": lambda: train(new(), keras2.DebiasedCrossentropy(epsilon=1)),
    "monitor in fit": lambda: train(new(), callbacks=[keras2.LeakageMonitor()]),
    "monitor attached": lambda: keras2.LeakageMonitor().attach(lg.SumKLNoise()),
}


@pytest.mark.parametrize("case", KERAS_2_IN_KERAS_3)
def test_a_keras_2_object_is_pointed_to_keras2(case, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=r"Keras 2.*lg\.keras2"):
        KERAS_2_IN_KERAS_3[case]()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("case", KERAS_3_IN_KERAS_2)
def test_a_keras_3_object_is_pointed_to_lg(case):
    with pytest.raises(ValueError, match=r"Keras 3.*use (the names in lg|lg\.\w+\.)"):
        KERAS_3_IN_KERAS_2[case]()


def test_a_sequential_model_refuses_the_other_guards_itself():
    for library, guard in [(tf_keras, lg.SumKLNoise()), (keras, keras2.SumKLNoise())]:
        with pytest.raises((TypeError, ValueError), match="Layer"):
            half(library, guard)


def test_keras_3s_debiased_loss_is_refused_in_a_keras_2_model():
    with pytest.raises(ValueError, match=r"Use lg\.keras2\.DebiasedCrossentropy"):
        train(half(tf_keras, width=1), lg.DebiasedCrossentropy(epsilon=1, from_logits=True))


def test_without_tf_keras_the_import_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "tf_keras", None)
    monkeypatch.delitem(sys.modules, "tf_labelguard.keras2")
    with pytest.raises(ModuleNotFoundError, match=r"pip install .tf_labelguard\[keras2\]"):
        importlib.import_module("tf_labelguard.keras2")


@pytest.mark.long
def test_nothing_else_imports_tf_keras():
    code = """
import sys
from tf_labelguard import *
SumKLNoise()(sys.modules["keras"].Input([2]))
assert "tf_keras" not in sys.modules
assert sys.modules["tf_labelguard"].keras2.SumKLNoise and "tf_keras" in sys.modules
"""
    run_python(code, TF_USE_LEGACY_KERAS="0")


def test_the_private_names_of_keras_2_models():
    model = half(tf_keras, guard := keras2.LeakageTap())
    assert guard in _compat.all_layers(model) and tf_keras.Model in _compat.model_classes()
    assert [node.layer for node in _compat.keras_2_nodes(model) if not node.is_input] == model.layers
    assert _compat.keras_2_nodes(tf_keras.Sequential()) is None
    model.add_loss(lambda: 0.0)
    assert len(_compat.keras_2_loss_functions(model)) == 1

    found = []
    look = tf_keras.callbacks.LambdaCallback(
        lambda *_: found.append(_compat.running(tf_keras.Model, ["fit"]))
    )
    train(model, loss := keras2.with_labels(inner := tf_keras.losses.Hinge()), callbacks=[look])
    assert look in found[0]["callbacks"].callbacks and {"x", "epoch"} <= set(found[0])
    assert loss._allow_sum_over_batch_size and inner._allow_sum_over_batch_size


def test_the_private_signs_of_saving_and_of_a_backward_op(tmp_path):
    seen, module = [], tf.Module()

    @tf.function(input_signature=[tf.TensorSpec([])])
    def slope(x):
        seen.append(_compat.writing_saved_model())
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.sin(x)
        gradient = tape.gradient(y, x)
        assert _compat.is_backward(gradient.op) and not _compat.is_backward(y.op)
        return gradient

    module.slope = slope
    tf.saved_model.save(module, str(tmp_path))
    assert seen == [True] and not _compat.writing_saved_model()
