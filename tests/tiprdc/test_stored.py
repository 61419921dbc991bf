"""What earlier releases wrote from generated rows still opens, and gives each record its old noise."""

import json

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import KERAS, TESTS

from tf_labelguard import serving, tiprdc

STORED = TESTS / "stored" / "extractor_format_1"
RELEASED = json.loads((STORED / "released.json").read_text())
ROWS = {"x": np.float32(RELEASED["model"]["x"]), "noise_seed": np.int64(RELEASED["model"]["noise_seed"])}


def dense(*widths, units):
    inputs = [keras.Input([width]) for width in widths]
    if len(inputs) == 1:
        return keras.Model(inputs[0], keras.layers.Dense(units)(inputs[0]))
    return keras.Model(inputs, keras.layers.Dense(units)(keras.layers.Concatenate()(inputs)))


def opened(name, folder=STORED):
    if name.endswith(".keras"):
        if folder == STORED and KERAS < (3, 13):
            pytest.skip("a newer Keras wrote this file, with settings of Dense that this one lacks")
        return keras.saving.load_model(folder / name)
    model = tiprdc.TIPRDC(dense(4, units=3), dense(3, units=2), dense(3, 2, units=4))
    model.compile()
    if name.endswith(".h5"):
        model.load_weights(folder / name)
    else:
        tf.train.Checkpoint(model=model).read(str(folder / name)).expect_partial()
    return model


def save_all(model, folder):
    model.save(folder / "model.keras")
    model.save_weights(folder / "model.weights.h5")
    tf.train.Checkpoint(model=model).write(str(folder / "checkpoint"))


FILES = ["model.keras", "model.weights.h5", "checkpoint"]


@pytest.mark.parametrize("name", FILES)
def test_a_stored_model_keeps_its_noise_also_when_saved_again(name, tmp_path):
    model = opened(name)
    save_all(model, tmp_path)
    for each in (model, *(opened(other, tmp_path) for other in FILES)):
        with pytest.warns(UserWarning, match="seed alone"):
            release = each.release()
        np.testing.assert_allclose(release(ROWS)["features"], RELEASED["model"]["features"], atol=1e-5)
    with pytest.raises(ValueError, match="unset"):
        release({**ROWS, "noise_seed": 0 * ROWS["noise_seed"]})


def test_a_stored_model_resumes_and_its_new_weights_get_other_noise(tmp_path):
    model = opened("model.keras")
    old_noise = RELEASED["model"]["features"] - np.tanh(model.extractor(ROWS["x"]))
    model.train_on_batch(ROWS["x"], ROWS["x"][:, 0] > 0)
    assert model.extractor_optimizer.iterations == 3
    features = model.release()(ROWS)["features"]
    assert np.std(features - np.tanh(model.extractor(ROWS["x"])) - old_noise) > 0.2
    save_all(model, tmp_path)
    for name in FILES:
        np.testing.assert_array_equal(opened(name, tmp_path).release()(ROWS)["features"], features)


@pytest.mark.parametrize("protocol", ["grpc", "rest"])
def test_a_stored_export_is_served_with_its_noise(protocol):
    with serving.Server(STORED / "export", port=0, rest_port=0) as server:
        port = server.port if protocol == "grpc" else server.rest_port
        with serving.Client(f"127.0.0.1:{port}", "export", protocol=protocol) as client:
            served = client.predict(RELEASED["export"]["inputs"])["features"]
            assert client.run() is None
    np.testing.assert_allclose(served, RELEASED["export"]["features"], atol=1e-5)


LATER = TESTS / "stored" / "extractor_format_2"


@pytest.mark.skipif(KERAS < (3, 13), reason="a newer Keras wrote these files")
@pytest.mark.parametrize("name", ["transport", "model"])
def test_a_model_whose_noise_follows_its_weights_keeps_it(name):
    released = json.loads((LATER / "released.json").read_text())[name]
    model = keras.saving.load_model(LATER / f"{name}.keras")
    release = model.release() if name == "model" else model
    rows = {column: tf.constant(values) for column, values in released["inputs"].items()}
    np.testing.assert_allclose(release(rows)["features"], released["features"], atol=1e-5)


def test_a_stored_export_keeps_its_run_and_its_unread_inputs():
    with (
        serving.Server(LATER / "export", port=0, rest_port=0) as server,
        serving.Client(f"127.0.0.1:{server.port}", "export", run="monday") as client,
    ):
        assert client.predict({"x": [[3.0]], "example_id": [7]}) == {"output": 3}
