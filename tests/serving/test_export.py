import json
import os
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from exports import ONE_ROW, constant, table_release
from label_dp_support import IDS, OWN, X, Y, dp_model, make_head
from split import fit, split_model
from support import TESTS

import tf_labelguard as lg
from tf_labelguard import serving, tiprdc
from tf_labelguard.serving._loaded import Loaded


@pytest.mark.long
def test_an_export_holds_the_extractor_alone_with_only_text_on_the_host(tmp_path):
    release, rows = table_release()
    path = serving.export(release, tmp_path, rows, card={"attacker_auc": 0.6})
    card = json.loads((path / "assets.extra" / "model_card.json").read_text())
    assert (path.name, card["format"], card["attacker_auc"]) == ("1", 1, 0.6)
    assert card["inputs"].keys() == rows.keys() == set(Loaded(path).signature("").inputs)
    assert all("string" in op.lower() or "LookupTable" in op for op in card["host_ops"] or ())
    stored = [shape for name, shape in tf.train.list_variables(str(path / "variables/variables")) if shape]
    assert sorted(stored) == sorted(list(weight.shape) for weight in release.extractor.weights)
    for file in (file for file in path.rglob("*") if file.is_file()):
        assert rows["noise_seed"][0].tobytes() not in file.read_bytes()


def every_kind(mixed_precision, key):
    yield table_release()
    seeds = tiprdc.new_seeds(4)
    paper = tiprdc.Recipe.paper()
    networks = tiprdc.for_images((9, 10, 1), recipe=paper, scale=0.02, features=None)
    yield tiprdc.TIPRDC(*networks, recipe=paper).release(), {"x": np.ones((4, 9, 10, 1), "f")}
    words = keras.layers.TextVectorization(vocabulary=["a", "b"], output_sequence_length=5)
    text = tiprdc.TIPRDC(*tiprdc.for_text(4, 5, scale=0.02))
    yield text.release(words), {"x": np.array(["a b", "", "c", "b b"], object), "noise_seed": seeds}
    columns = {
        "group": np.arange(80) % 2,
        "town": np.array(["Åre", "b"] * 40, object),
        "age": np.arange(80.0),
    }
    yield tiprdc.Transport.learn(columns, "group", steps=1), {**columns, "noise_seed": tiprdc.new_seeds(80)}

    model = dp_model(guard := lg.LabelDP(make_head(), epsilon=1, key_file=key))
    yield model, [X, OWN, IDS]
    yield guard.head, [np.hstack([X, X]), OWN]
    mixed_precision("mixed_float16")
    model = split_model(lg.MaxNormAlignment(), wire=False, jit_compile=True)
    fit(model, X, Y)
    yield model, X
    yield keras.Model(model.inputs[0], model.get_layer("partner").output), X


@pytest.mark.long
def test_every_kind_of_export_runs_in_cpp_without_python(tmp_path, mixed_precision, key):
    library = Path(tf.sysconfig.get_lib())
    command = ["c++", "-w", TESTS / "serving" / "load_saved_model.cc", *tf.sysconfig.get_compile_flags()]
    command += ["-Wl,--no-as-needed", f"-Wl,-rpath,{library}", "-o", tmp_path / "load"]
    compiler = subprocess.Popen(
        [*command, *(library / f"libtensorflow_{n}.so.2" for n in ("cc", "framework"))]
    )
    expected = {}
    for index, (model, rows) in enumerate(every_kind(mixed_precision, key)):
        folder = tmp_path / str(index)
        serving.export(model, folder, rows, run="first").rename(folder / "model")
        card = json.loads((folder / "model/assets.extra/model_card.json").read_text())
        named = (
            rows if isinstance(rows, dict) else dict(zip(card["inputs"], tf.nest.flatten(rows), strict=False))
        )
        for name, values in named.items():
            (folder / f"in.{name}").write_bytes(tf.io.serialize_tensor(tf.constant(values)).numpy())
        (name,) = card["outputs"]
        expected[folder / f"out.{name}"] = tf.nest.flatten(model(tf.nest.map_structure(tf.constant, rows)))[0]
        assert not card["host_ops"] or any(x["dtype"] == "string" for x in card["inputs"].values())
    assert compiler.wait() == 0
    subprocess.run([tmp_path / "load", *(path.parent for path in expected)], check=True, timeout=300)
    for path, values in expected.items():
        tolerance = 1e-2 if values.dtype == tf.float16 else 1e-5
        np.testing.assert_allclose(tf.io.parse_tensor(path.read_bytes(), tf.float32), values, atol=tolerance)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: tf.ensure_shape(tf.numpy_function(np.abs, [x], tf.float32), x.shape), "PyFunc"),
        (tf.function(lambda x: lg.ops.max_norm_noise(x, path="native")), "LabelguardMaxNorm"),
        (tf.function(lambda x: x + 1, jit_compile=True), "jit_compile"),
        (lambda x: x + tf.random.normal(tf.shape(x)), "differs"),
    ],
)
def test_what_tf_serving_cannot_run_is_refused(tmp_path, function, message):
    model = keras.Sequential([keras.Input([1]), keras.layers.Lambda(function, output_shape=(1,))])
    with pytest.raises(ValueError, match=message):
        serving.export(model, tmp_path, ONE_ROW)
    assert {path.name for path in tmp_path.iterdir()} <= {".lock"}


@pytest.mark.parametrize(
    "function", [lambda x: tf.reduce_sum(x, 0), tf.reduce_sum, lambda x: tf.concat([x, x], 0)]
)
def test_an_output_without_a_row_for_each_example_is_refused(tmp_path, function):
    class Summary(keras.layers.Layer):
        def call(self, x):
            return function(x)

    with pytest.raises(ValueError, match="one row for each example"):
        serving.export(Summary(), tmp_path, ONE_ROW)


@pytest.mark.parametrize("url", ["ram://bucket/model", "gs://bucket/model"])
def test_a_url_is_not_taken_for_a_folder(tmp_path, monkeypatch, url):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="local folder"):
        serving.export(constant(1), url, ONE_ROW)
    assert not list(tmp_path.iterdir())


def test_a_full_disk_is_named(tmp_path):
    limits, before = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**22, limits[1]))
    try:
        with pytest.raises(ValueError, match="Free some space"):
            serving.export(constant(1, width=2**20), tmp_path, ONE_ROW)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, before)
    assert [path.name for path in tmp_path.iterdir()] == [".lock"]


def test_a_model_of_text_is_exported_when_keras_has_chosen_xla(tmp_path):
    class Length(keras.Model):
        def call(self, x):
            return tf.strings.length(x)

    model = Length()
    model.jit_compile = True
    assert Loaded(serving.export(model, tmp_path, np.array(["a"]))).predict({"input": ["abc"]}) == {
        "output": 3
    }
    assert model.jit_compile


def test_rounded_and_label_only_outputs(tmp_path):
    def served(model, **options):
        return Loaded(serving.export(model, tmp_path, ONE_ROW, **options)).predict({"x": ONE_ROW})["output"]

    assert served(constant(0.678), decimals=1) == pytest.approx(0.7)
    assert served(constant(0.678), label_only=True) == 1
    with pytest.raises(ValueError, match="probabilities"):
        served(constant(-3), label_only=True)


@pytest.mark.long
def test_killed_and_racing_exporters_leave_no_broken_version(tmp_path):
    """Two processes export in a loop, and are paused at many moments to see what a kill would leave."""
    code = f"""
import exports, tf_labelguard as lg
while True:
    print(lg.serving.export(exports.constant(1), {str(tmp_path)!r}, exports.ONE_ROW).name, flush=True)"""
    environment = {**os.environ, "PYTHONPATH": str(TESTS)}
    start = lambda: subprocess.Popen([sys.executable, "-c", code], env=environment, stdout=subprocess.PIPE)  # noqa: E731
    exporters, rng = [start(), start()], np.random.default_rng(0)
    try:
        names = [exporter.stdout.readline().strip() for exporter in exporters]
        whole = {path.relative_to(tmp_path / "1") for path in (tmp_path / "1").rglob("*")}
        for look in range(1000):
            time.sleep(rng.uniform(0, 0.1))
            for exporter in exporters:
                exporter.send_signal(signal.SIGSTOP)
                os.waitpid(exporter.pid, os.WUNTRACED)
            for version in tmp_path.glob("[0-9]*"):
                assert {path.relative_to(version) for path in version.rglob("*")} == whole
            if look >= 30 and list(tmp_path.glob(".draft")):
                break
            for exporter in exporters:
                exporter.send_signal(signal.SIGCONT)
    finally:
        for exporter in exporters:
            exporter.kill()
    names += [name for exporter in exporters for name in exporter.communicate()[0].split()]
    assert len(names) == len(set(names))
    serving.export(constant(1), tmp_path, ONE_ROW)
    assert all(Loaded(version).predict({"x": ONE_ROW})["output"] == 1 for version in tmp_path.glob("[0-9]*"))
    assert not (tmp_path / ".draft").exists()
