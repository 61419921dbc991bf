"""Rows a second through `labelguard serve` over gRPC, as a share of the same export called in process."""

import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import public_data
import tensorflow as tf
from markdown_table import print_header, print_row
from tensorflow_serving.apis import predict_pb2
from timing import ratio, take_turns

from tf_labelguard import serving, tiprdc
from tf_labelguard.serving._table_inputs import TableInputs
from tf_labelguard.tabular import Encoder, raw_columns

CALLS = 40

table, rows = public_data.adult(), np.arange(1024)
names = [name for name in table.columns if name not in ("sex", "income")]
encoder = Encoder.fit(table, names, rows)
model = tiprdc.TIPRDC(*tiprdc.for_tables(len(encoder.scalers) + encoder.vocabulary_size))
raw = {**raw_columns(table, names, rows), "noise_seed": tiprdc.new_seeds(len(rows))}
with tempfile.TemporaryDirectory() as folder:
    loaded = tf.saved_model.load(serving.export(model.release(TableInputs(encoder, dense=True)), folder, raw))
    command = [
        sys.executable,
        "-m",
        "tf_labelguard",
        "serve",
        folder,
        "--name=m",
        "--port=0",
        "--rest-port=0",
    ]
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server,
        ThreadPoolExecutor(4) as pool,
    ):
        address = server.stdout.readline().split()[2].rstrip(",")
        request = predict_pb2.PredictRequest(model_spec={"name": "m"})
        for name, values in raw.items():
            request.inputs[name].CopyFrom(tf.make_tensor_proto(values))
        body = request.SerializeToString()
        send = grpc.insecure_channel(address).unary_unary("/tensorflow.serving.PredictionService/Predict")
        client = serving.Client(address, "m")

        def in_process(_: int) -> object:
            return loaded.signatures["serving_default"](**{n: tf.constant(x) for n, x in raw.items()})

        turns = {
            "in process": lambda: [*map(in_process, range(CALLS))],
            "in process, 4 callers": lambda: [*pool.map(in_process, range(CALLS))],
            "ready requests": lambda: [*map(send, [body] * CALLS)],
            "ready requests, 4 callers": lambda: [*pool.map(send, [body] * CALLS)],
            "Client": lambda: [*map(client.predict, [raw] * CALLS)],
            "Client, 4 callers": lambda: [*pool.map(client.predict, [raw] * CALLS)],
        }
        seconds = take_turns(turns, 31)
        server.terminate()
print_header("Caller", "One caller", "Four callers")
for title, name in (
    ("Requests encoded in advance", "ready requests"),
    ("`Client`, which also encodes and decodes", "Client"),
):
    print_row(
        title, *(ratio(seconds[f"in process{end}"], seconds[f"{name}{end}"]) for end in ("", ", 4 callers"))
    )
