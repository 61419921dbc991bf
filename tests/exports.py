"""Small models to export."""

import os
import socket

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import TESTS

from tf_labelguard import tiprdc
from tf_labelguard.serving._table_inputs import TableInputs
from tf_labelguard.tabular import Column, Encoder, Table, raw_columns


def people(rows=300):
    rng = np.random.default_rng(0)
    columns = {
        "Home town": Column.from_codes(rng.integers(-1, 3, rows), ["Åre", "b", "c"]),
        "hours-per-week": Column.from_numbers(
            np.where(rng.random(rows) < 0.1, np.nan, rng.integers(60, size=rows))
        ),
        "joined": Column.from_numbers(1.7e9 + rng.random(rows) * 100, "time"),
    }
    return Table(rows, columns)


def table_release():
    """An untrained extractor on raw columns, and rows for it."""
    keras.utils.set_random_seed(0)
    table, rows = people(), np.arange(300)
    preprocessing = TableInputs(Encoder.fit(table, table.columns, rows), dense=True)
    release = tiprdc.TIPRDC(*tiprdc.for_tables(7)).release(preprocessing)
    return release, {**raw_columns(table, list(table.columns), rows), "noise_seed": tiprdc.new_seeds(300)}


def features(release, rows):
    return release({name: tf.constant(x) for name, x in rows.items()})["features"].numpy()


def constant(value, width=1):
    x = keras.Input([1], name="x")
    return keras.Model(
        x, keras.layers.Dense(width, None, True, "zeros", keras.initializers.Constant(value))(x)
    )


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        return taken.getsockname()[1]


def in_docker(folder, ports, *flags, batching="batching.config"):
    """The command that serves `folder` on loopback from a real TF Serving image, with our batching."""
    if not (image := os.environ.get("LABELGUARD_SERVING_IMAGE")):
        pytest.skip("set LABELGUARD_SERVING_IMAGE to an image such as tensorflow/serving:2.20.0")
    command = ["docker", "run", "--rm", "--init", "--entrypoint=tensorflow_model_server"]
    command += [f"--publish=127.0.0.1:{ports['grpc']}:8500", f"--publish=127.0.0.1:{ports['rest']}:8501"]
    command += [f"--volume={folder}:/model:ro", f"--volume={TESTS.parent / 'serving'}:/config:ro", image]
    command += [
        "--port=8500",
        "--rest_api_port=8501",
        f"--model_name={folder.name}",
        "--model_base_path=/model",
    ]
    return [*command, "--enable_batching=true", f"--batching_parameters_file=/config/{batching}", *flags]


ONE_ROW = np.ones((1, 1), np.float32)
