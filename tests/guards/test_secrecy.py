"""The noise cannot be predicted, repeated or found in a file."""

import os
import zipfile

import keras
import numpy as np
import pytest
import tensorflow as tf
from split import click_data, fit, split_model
from support import TESTS, leaky_batch, run_python

import tf_labelguard as lg
from tf_labelguard.ops import _keys


@pytest.mark.long
@pytest.mark.parametrize("jit", [False, True])
def test_the_key_is_in_no_file_or_graph(tmp_path, jit):
    before = set(_keys._secret_keys)
    model = split_model(lg.SumKLNoise(path="portable"), wire=False, jit_compile=jit)
    fit(model, *click_data())
    keys = [stream.buffer.tobytes() for stream in set(_keys._secret_keys) - before]
    assert keys

    def stored(folder):
        folder.mkdir()
        model.save(folder / "model.keras")
        zipfile.ZipFile(folder / "model.keras").extractall(folder / "unzipped")
        tf.train.Checkpoint(model=model).write(str(folder / "checkpoint"))
        model.export(folder / "export", verbose=False)
        graph = tf.function(model.train_step).get_concrete_function(click_data()).graph.as_graph_def()
        keys.extend(stream.buffer.tobytes() for stream in set(_keys._secret_keys) - before)
        return b"".join(
            [graph.SerializeToString(), *(f.read_bytes() for f in folder.rglob("*") if f.is_file())]
        )

    everything = stored(tmp_path / "sound")
    assert not any(key[start : start + 8] in everything for key in keys for start in (0, 8, 16, 24))
    # The search does find a key that is kept the obvious way.
    model.careless = tf.Variable(np.frombuffer(keys[0], np.int64), trainable=False)
    assert keys[0] in stored(tmp_path / "careless")


def test_the_native_graph_holds_no_key():
    graph = tf.function(lg.ops.sum_kl_noise).get_concrete_function(*leaky_batch()).graph
    (op,) = (op for op in graph.get_operations() if op.type == "LabelguardSumKl")
    assert op.inputs[-1].shape == [0]


@pytest.mark.parametrize("mode", ["native", "portable", "xla"])
def test_no_two_draws_are_alike(mode):
    g, _ = leaky_batch()
    path = "auto" if mode == "xla" else mode

    @tf.function(jit_compile=mode == "xla")
    def twice(g):
        return [lg.ops.max_norm_noise(g, path=path) for _ in range(2)]

    draws = []
    for _ in range(3):
        keras.utils.set_random_seed(0)
        draws += twice(g)
    assert len({draw.numpy().tobytes() for draw in draws}) == 6


PROCESS = """
import os
import tf_labelguard as lg, keras, numpy as np, tensorflow as tf
from tf_labelguard import _core
from tf_labelguard.ops import _keys
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2)
keras.utils.set_random_seed(0)
strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
for path in ("native", "portable"):
    with strategy.scope():
        guard = lg.SumKLNoise(path=path)
    def step():
        x = tf.reshape(tf.range(8.0), [4, 2])
        with tf.GradientTape() as tape:
            tape.watch(x)
            out = guard(x, labels=tf.constant([0, 1, 0, 1]))
        return tape.gradient(out, x, x)
    run = tf.function(lambda: strategy.run(step).values if path == "portable" else (step(), step()))
    for value in run():
        print(value.numpy().tobytes().hex())
stream = next(iter(_keys._secret_keys))
show = lambda: print(stream._key.read().numpy().tobytes().hex(), _core.normals(4).tobytes().hex(), flush=True)
show()
if not os.fork():
    show()
    os._exit(0)
os.wait()
"""


@pytest.mark.long
def test_noise_differs_between_processes_replicas_and_forks():
    draws = run_python(PROCESS).split() + run_python(PROCESS).split()
    assert len(draws) == len(set(draws)) == 16


def test_a_seed_warns_and_repeats():
    g, y = leaky_batch()
    with pytest.warns(UserWarning, match="predictable"):
        np.testing.assert_array_equal(lg.ops.sum_kl_noise(g, y, seed=1), lg.ops.sum_kl_noise(g, y, seed=1))


@pytest.mark.long
@pytest.mark.parametrize(
    "imports", ["tf_labelguard, keras", "tf_labelguard.ops, keras", "tf_labelguard, tensorflow, keras"]
)
def test_a_stored_model_loads_after_a_bare_import(imports):
    file = TESTS / "stored" / "noise_guards_format_1.keras"
    code = f"""import {imports}
model = keras.saving.load_model({os.fspath(file)!r})
model.fit(keras.ops.eye(8), keras.ops.arange(8) % 2, verbose=0)
noise, alignment = model.layers[1:3]
print(noise.sum_kl, noise.noise_floor, alignment.align, noise.last_path)"""
    assert run_python(code).split() == ["0.25", "3.0", "positives", "native"]


def test_other_backends_are_refused(monkeypatch):
    monkeypatch.setattr(keras.backend, "backend", lambda: "jax")
    for make in (lg.SumKLNoise, lg.MaxNormAlignment, lambda: lg.with_labels("mse")):
        with pytest.raises(RuntimeError, match="KERAS_BACKEND=tensorflow"):
            make()
