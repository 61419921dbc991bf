"""What version 0.1.0 wrote from generated rows still opens, and gives each record the noise that it had."""

import json

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import TESTS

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
        return keras.saving.load_model(folder / name)
    model = tiprdc.TIPRDC(dense(4, units=3), dense(3, units=2), dense(3, 2, units=4))
    model.compile()
    if name.endswith(".h5"):
        model.load_weights(folder / name)
    else:
        tf.train.Checkpoint(model=model).read(str(folder / name)).expect_partial()
    return model


FILES = ["model.keras", "model.weights.h5", "checkpoint"]


@pytest.mark.parametrize("name", FILES)
def test_a_stored_model_keeps_its_noise_also_when_saved_again(name, tmp_path):
    model = opened(name)
    model.save(tmp_path / "model.keras")
    model.save_weights(tmp_path / "model.weights.h5")
    tf.train.Checkpoint(model=model).write(str(tmp_path / "checkpoint"))
    for each in (model, *(opened(other, tmp_path) for other in FILES)):
        np.testing.assert_allclose(each.release()(ROWS)["features"], RELEASED["model"]["features"], atol=1e-5)


def test_a_stored_model_resumes():
    model = opened("model.keras")
    model.train_on_batch(ROWS["x"], ROWS["x"][:, 0] > 0)
    assert model.extractor_optimizer.iterations == 3


@pytest.mark.parametrize("protocol", ["grpc", "rest"])
def test_a_stored_export_is_served_with_its_noise(protocol):
    with serving.Server(STORED / "export", port=0, rest_port=0) as server:
        port = server.port if protocol == "grpc" else server.rest_port
        with serving.Client(f"127.0.0.1:{port}", "export", protocol=protocol) as client:
            served = client.predict(RELEASED["export"]["inputs"])["features"]
    np.testing.assert_allclose(served, RELEASED["export"]["features"], atol=1e-5)
