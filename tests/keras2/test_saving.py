"""Keras 2's files keep the guard and its loss, and hold no seed, key or custom op."""

import json

import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from tensorflow.core.protobuf import saved_model_pb2

from tf_labelguard import keras2

X = np.random.default_rng(0).normal(size=(256, 4)).astype("float32")
Y = (X[:, :1] > 1).astype("float32")
SEED = 918273645

pytestmark = pytest.mark.filterwarnings("ignore:You are saving your model")


def build(guard, loss):
    x = tf_keras.Input([4])
    parts = [tf_keras.layers.Dense(width, name=f"part{width}")(x) for width in (1, 2)]
    model = tf_keras.Model(x, tf_keras.layers.Dense(1, "sigmoid")(tf_keras.layers.Concatenate()(parts)))
    model = keras2.insert_guard(model, guard, cut=["part1", "part2"])
    model.compile("sgd", loss)
    return model


@pytest.fixture(scope="module")
def trained():
    """With a seed, its step holds a key on either path."""
    guard = keras2.SumKLNoise(sum_kl=0.3, seed=SEED, name="guard")
    model = build(guard, keras2.with_labels(tf_keras.losses.BinaryCrossentropy(label_smoothing=0.1)))
    model.train_on_batch(X, Y)
    return model


@pytest.fixture(scope="module")
def saved_model(trained, tmp_path_factory):
    trained.save(folder := str(tmp_path_factory.mktemp("saved")))
    return folder


def gradient(model, call=None):
    x = tf.constant(X)
    with tf.GradientTape() as tape:
        tape.watch(x)
        loss = model.loss(Y, (call or model)(x, training=True))
    return tape.gradient(loss, x).numpy()


def op_types(folder):
    with open(f"{folder}/saved_model.pb", "rb") as file:
        graph = saved_model_pb2.SavedModel.FromString(file.read()).meta_graphs[0].graph_def
    return {
        node.op for nodes in [graph.node, *(f.node_def for f in graph.library.function)] for node in nodes
    }


@pytest.mark.parametrize("name", ["model.h5", "model.keras", "SavedModel"])
def test_a_loaded_model_is_guarded_with_secret_noise(trained, saved_model, tmp_path, name):
    path = saved_model if name == "SavedModel" else str(tmp_path / name)
    if name != "SavedModel":
        trained.save(path)
    first, second = (tf_keras.models.load_model(path) for _ in range(2))
    np.testing.assert_array_equal(first(X), trained(X))
    assert (
        first.get_layer("guard").guard.sum_kl == 0.3
        and first.loss.loss.get_config()["label_smoothing"] == 0.1
    )
    assert (gradient(first) != gradient(second)).all()


def test_a_saved_model_holds_only_the_weights_and_stock_ops(trained, saved_model, tmp_path):
    native = build(keras2.MaxNormAlignment(), "mse")
    native.train_on_batch(X, Y)
    native.export(str(tmp_path))
    for folder in (saved_model, tmp_path):
        ops = op_types(folder)
        assert "PreventGradient" in ops and "BitwiseXor" not in ops
        assert not [op for op in ops if "labelguard" in op.lower() or op.startswith("Rng")]
        types = tf.train.load_checkpoint(f"{folder}/variables/variables").get_variable_to_dtype_map()
        assert {*types.values()} <= {tf.float32, tf.int64, tf.string}  # Keys are uint32, statistics float64.
    with open(f"{saved_model}/keras_metadata.pb", "rb") as file:
        assert str(SEED).encode() not in file.read()
    exported = tf.saved_model.load(str(tmp_path))
    np.testing.assert_allclose(exported.serve(X), native(X), atol=1e-6)


def test_a_saved_model_that_is_loaded_without_the_guards_class_cannot_be_trained(trained, saved_model):
    registry = tf_keras.saving.get_custom_objects()
    with pytest.MonkeyPatch.context() as patch:
        patch.delitem(registry, "tf_labelguard>SumKLNoise")
        revived = tf_keras.models.load_model(saved_model, compile=False)
    assert not isinstance(revived.get_layer("guard"), keras2.SumKLNoise)
    for model in (revived, tf.saved_model.load(saved_model)):
        with pytest.raises(LookupError, match="traced for inference"):
            gradient(trained, model)


def doubled(y_true, y_pred):
    return 2 * tf_keras.losses.binary_crossentropy(y_true, y_pred)


@pytest.mark.parametrize("name", ["model.h5", "model.keras", pytest.param("folder", marks=pytest.mark.long)])
@pytest.mark.parametrize(
    "loss",
    [
        keras2.with_labels("binary_crossentropy"),
        keras2.with_labels(doubled),
        keras2.DebiasedCrossentropy(epsilon=1, negative_rate=0.5, reduction="sum"),
    ],
)
def test_each_loss_is_loaded(loss, name, tmp_path):
    build(keras2.LeakageTap(), loss).save(path := str(tmp_path / name))
    loaded = tf_keras.models.load_model(path, custom_objects={"doubled": doubled}).loss
    assert type(loaded) is type(loss) and loaded(Y, tf.sigmoid(X[:, :1])) == loss(Y, tf.sigmoid(X[:, :1]))


def test_format_1_is_read():
    layer = {"name": "guard", "trainable": True, "dtype": "float32", "enabled": True, "path": "auto"}
    settings = {"sum_kl": 0.3, "power_scale": None, "noise_floor": None, "format": 1}
    config = {"class_name": "tf_labelguard>SumKLNoise", "config": {**layer, **settings}}
    layer = tf_keras.layers.deserialize(config)
    assert layer.get_config().items() >= config["config"].items()
    assert layer.privacy_statement().sum_kl is None  # Its earlier training was not counted.


def test_configs_have_a_format_and_no_seed():
    for made in [
        keras2.SumKLNoise(error_bound=0.3, noise_floor=2, seed=SEED, input_shape=[3]),
        keras2.MaxNormAlignment(align="positives", enabled=False),
        keras2.LeakageTap(),
        keras2.with_labels("mse"),
        keras2.DebiasedCrossentropy(sum_kl=0.16),
    ]:
        config = made.get_config()
        assert config["format"] == 1 and str(SEED) not in json.dumps(config)
        assert type(made).from_config(config).get_config() == config
        with pytest.raises(ValueError, match="newer tf_labelguard"):
            type(made).from_config({**config, "format": 2})
