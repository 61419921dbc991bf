"""An export takes what its model declares, and gives what `model.predict` gives."""

import json
import types

import keras
import numpy as np
import pytest
import tensorflow as tf
from exports import ONE_ROW, constant
from keras import layers
from label_dp_support import IDS, OWN, X, dp_model, make_head

import tf_labelguard as lg
from tf_labelguard import serving
from tf_labelguard.serving._loaded import Loaded

NAMES = ["user", "Price", "price", "Home town", "self", "a-b", "a_b", "zeta", "1st", "größe", "class"]
KINDS = ["float32", "float64", "int32", "int64", "uint8", "bool", "string", "tokens", "series", "unread"]


def card(path):
    return json.loads((path / "assets.extra/model_card.json").read_text())


def random_branch(kind, name, rng):
    """An input, a vector that is made from it, and a function from (rows, length) to values."""
    if kind == "string":
        x = keras.Input([1], dtype=kind, name=name)
        vector = layers.StringLookup(vocabulary=["a", "é"], output_mode="one_hot")(x)
        return x, keras.ops.cast(vector, "float32"), lambda rows, _: rng.choice(["a", "é", "?"], (rows, 1))
    if kind == "tokens":
        x = keras.Input([None], dtype="int32", name=name)
        vector = layers.GlobalAveragePooling1D()(layers.Embedding(9, 2, mask_zero=True)(x))
        return x, vector, lambda rows, length: rng.integers(1, 9, (rows, length))
    if kind == "series":
        x = keras.Input([None, 2], name=name)
        return x, layers.GlobalMaxPooling1D()(x), lambda rows, length: rng.normal(size=(rows, length, 2))
    dtype, width = "int64" if kind == "unread" else kind, int(rng.integers(1, 4))
    x, offset = (
        keras.Input([width], dtype=dtype, name=name),
        {"float64": 2.0**40, "int64": 2**40}.get(kind, 0),
    )
    vector = keras.ops.cast(keras.ops.subtract(x, np.array(offset, kind)) if offset else x, "float32")
    if kind == "float64":  # Keras's own ops would round to float32.
        vector = layers.Lambda(lambda v: tf.cast(v - 2.0**40, tf.float32), (width,), dtype="float64")(x)
    if kind == "int64":
        vector = layers.Lambda(lambda v: tf.cast(v - 2**40, tf.float32), (width,))(x)
    if kind == "unread":
        vector = Ignores()(x)
    return x, vector, lambda rows, _: offset + rng.integers(2, size=(rows, width))


class Ignores(layers.Layer):
    def call(self, x):
        return tf.ones([1, 1])


@pytest.mark.long
@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(n, marks=pytest.mark.long) for n in range(4, 40))]
)
def test_random_models_are_served_as_they_predict(seed, tmp_path):
    rng = np.random.default_rng(seed)
    keras.utils.set_random_seed(seed)
    names = rng.choice(NAMES, rng.integers(1, 5), replace=False).tolist()
    kinds = [str(rng.choice(KINDS if index else KINDS[:-1])) for index in range(len(names))]
    inputs, vectors, makers = zip(
        *(random_branch(k, n, rng) for k, n in zip(kinds, names, strict=True)), strict=True
    )
    total = sum(layers.Dense(3)(vector) for vector in vectors)
    output_names = ["click", "buy", "Rank-1"][: rng.integers(1, 4)]
    outputs = [layers.Dense(int(rng.integers(1, 3)), name=name)(total) for name in output_names]

    def packed(form, keys, values):
        if form == "nested" and len(keys) > 1:
            return {"group": dict(zip(keys[1:], values[1:], strict=True)), keys[0]: values[0]}
        return dict(zip(keys, values, strict=True)) if form != "list" else list(values)

    form, output_form = ["list", "dict", "list", "nested"][seed % 4], rng.choice(["list", "dict"])
    model = keras.Model(packed(form, names, inputs), packed(output_form, output_names, outputs))
    examples = packed("dict" if seed % 4 == 2 else form, names, [make(5, 3) for make in makers])
    path = serving.export(model, tmp_path, examples)

    keys = [f"group/{name}" if form == "nested" and index else name for index, name in enumerate(names)]
    read = {key: x for key, x, kind in zip(keys, inputs, kinds, strict=True) if kind != "unread"}
    assert Loaded(path).inputs() == {key: tf.TensorSpec(x.shape, x.dtype) for key, x in read.items()}
    fresh = [
        make(7, 6).astype(object if x.dtype == "string" else x.dtype)
        for make, x in zip(makers, inputs, strict=True)
    ]
    expected = model.predict_on_batch(packed(form, names, [*map(tf.constant, fresh)]))
    if output_form == "list" and len(outputs) == 1:
        expected = {"output": keras.tree.flatten(expected)[0]}
    elif output_form == "list":
        expected = dict(
            zip([*output_names, *map("output_{}".format, range(len(outputs)))], 2 * [*expected], strict=True)
        )
    with serving.Server(tmp_path, name="m", port=0, rest_port=0) as server:
        for protocol, port in (("grpc", server.port), ("rest", server.rest_port)):
            with serving.Client(f"127.0.0.1:{port}", "m", protocol=protocol) as client:
                served = client.predict(dict(zip(keys, fresh, strict=True)))
            assert served.keys() == expected.keys()
            for name, values in expected.items():
                np.testing.assert_allclose(served[name], values, atol=1e-5)


@pytest.mark.long
def test_example_ids_are_not_asked_for(tmp_path):
    model = dp_model(lg.LabelDP(make_head(), epsilon=1, key_file=tmp_path / "key"))
    for examples in ([X, OWN, IDS], [X, OWN]):
        path = serving.export(model, tmp_path / "model", examples)
        assert (list(card(path)["inputs"]), card(path)["unread_inputs"]) == (
            ["input_0", "input_1"],
            ["input_2"],
        )
    with pytest.raises(ValueError, match=r"no rows for the inputs \['input_1'\]"):
        serving.export(model, tmp_path / "model", [X])


def test_the_card_holds_the_models_privacy_statement(tmp_path):
    model = constant(1)
    assert "privacy" not in card(serving.export(model, tmp_path, ONE_ROW))
    model.layers[-1].privacy_statement = lambda: types.SimpleNamespace(to_dict=lambda: {"epsilon": 2})
    assert card(serving.export(model, tmp_path, ONE_ROW))["privacy"] == {"epsilon": 2}
    assert card(serving.export(model, tmp_path, ONE_ROW, card={"privacy": "mine"}))["privacy"] == "mine"


def test_the_export_is_checked_against_predict(tmp_path):
    class Calibrated(keras.Model):
        def call(self, x):
            return x

        def predict_step(self, data):
            return tf.sigmoid(super().predict_step(data))

    class Shifted(Calibrated):
        def predict(self, *arguments, **options):
            return super().predict(*arguments, **options) + 1

    served = Loaded(serving.export(Calibrated(), tmp_path, 0 * ONE_ROW)).predict({"input": 0 * ONE_ROW})
    assert served["output"] == 0.5
    with pytest.raises(ValueError, match="differs from model"):
        serving.export(Shifted(), tmp_path, ONE_ROW)


def test_warm_up_is_small_and_blocks_no_model(tmp_path):
    def warm_up(path):
        return Loaded(path).warm_up_requests()

    word = keras.Input([1], dtype="string")
    strict = keras.Model(word, layers.StringLookup(vocabulary=["secret"], num_oov_indices=0)(word))
    assert not list(warm_up(serving.export(strict, tmp_path, [["secret"]])))
    one_row = keras.Sequential([keras.Input([1], dtype="int32"), layers.Embedding(1, 2)])
    assert len(list(warm_up(serving.export(one_row, tmp_path, [[0]])))) == 2
    image = keras.Sequential([keras.Input([600, 600, 3]), layers.GlobalMaxPooling2D()])
    (request,) = warm_up(serving.export(image, tmp_path, np.ones((1, 600, 600, 3), "f")))
    assert request.ByteSize() < 100


@pytest.mark.long
def test_recurrent_layers_are_exported_without_cudnn(tmp_path, monkeypatch):
    model = keras.Sequential([keras.Input([None, 2]), layers.Bidirectional(layers.GRU(2))])
    x = np.ones((2, 3, 2), "f")
    monkeypatch.setattr(tf.config, "list_logical_devices", lambda kind=None: ["a GPU"])
    assert "Cudnn" in str(tf.function(model).get_concrete_function(x).graph.as_graph_def())
    path = serving.export(model, tmp_path, x)
    assert b"CudnnRNN" not in (path / "saved_model.pb").read_bytes()
    assert model.layers[0].forward_layer.use_cudnn == "auto"


def test_an_optional_input_may_be_left_out(tmp_path):
    class AddsIfGiven(layers.Layer):
        def call(self, x, extra=None):
            return x if extra is None else x + extra

    x, extra = keras.Input([1], name="x"), keras.Input([1], name="extra", optional=True)
    model = keras.Model({"x": x, "extra": extra}, AddsIfGiven()(x, extra))
    assert list(card(serving.export(model, tmp_path, {"x": ONE_ROW}))["inputs"]) == ["x"]


@pytest.mark.parametrize(
    ("examples", "message"),
    [
        (tf.ragged.constant([[1.0], []]), "Pad"),
        ([[1.0], [2.0, 3.0]], "Pad"),
        (np.ones((0, 1)), "at least one"),
        ({"y": ONE_ROW, "z": ONE_ROW}, r"\['x'\]|\['input'\]"),
        (tf.data.Dataset.from_tensors(ONE_ROW), "must be an array"),
        (np.array([[None], ["a"]]), "all numbers or all text"),
    ],
)
def test_bad_examples_are_named(tmp_path, examples, message):
    with pytest.raises(ValueError, match=message):
        serving.export(constant(1), tmp_path, examples)
