"""`labelguard serve` with 2 GB of memory, under 200 REST callers and requests that declare huge shapes."""

import json
import re
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path

import grpc
import keras
import numpy as np
import tensorflow as tf
from tensorflow_serving.apis import predict_pb2, prediction_service_pb2_grpc

from tf_labelguard import serving

CALLERS, CALLS, WIDTH = 200, 5, 8
together = threading.Barrier(CALLERS)


def answered(address: str) -> int:
    together.wait()
    count = 0
    for _ in range(CALLS):
        connection = HTTPConnection(address, timeout=120)
        connection.request("POST", "/v1/models/m:predict", json.dumps({"instances": [[1.0] * WIDTH]}))
        count += connection.getresponse().status == 200
        connection.close()
    return count


def refusal(stub: prediction_service_pb2_grpc.PredictionServiceStub, rows: int) -> float:
    request = predict_pb2.PredictRequest(model_spec={"name": "m"})
    request.inputs["x"].CopyFrom(tf.make_tensor_proto(1.0, shape=[rows, WIDTH]))
    start = time.perf_counter()
    try:
        stub.Predict(request)
    except grpc.RpcError as error:
        assert error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
        return time.perf_counter() - start
    raise AssertionError("The request was accepted.")


with tempfile.TemporaryDirectory() as folder:
    layers = [keras.Input([WIDTH], name="x"), keras.layers.Dense(512, "relu"), keras.layers.Dense(64)]
    serving.export(keras.Sequential(layers), folder, np.ones((1, WIDTH)))
    command = ["prlimit", f"--data={2 * 10**9}", sys.executable, "-m", "tf_labelguard", "serve", folder]
    with subprocess.Popen(
        [*command, "--name=m", "--port=0", "--rest-port=0"], stdout=subprocess.PIPE
    ) as server:
        try:
            grpc_address, rest_address = re.findall(r"127\.0\.0\.1:\d+", server.stdout.readline().decode())
            with ThreadPoolExecutor(CALLERS) as pool:
                print(f"{sum(pool.map(answered, [rest_address] * CALLERS))} of {CALLERS * CALLS} answered")
            channel = grpc.insecure_channel(grpc_address, [("grpc.enable_http_proxy", 0)])
            stub = prediction_service_pb2_grpc.PredictionServiceStub(channel)
            seconds = [refusal(stub, rows) for rows in (10**4, 10**6, 10**9, 2**50) for _ in range(25)]
            print(
                f"Refused in {1e3 * np.median(seconds):.1f} ms at the median, {1e3 * max(seconds):.1f} at "
                "most"
            )
            print(re.findall(r"VmHWM.*", Path(f"/proc/{server.pid}/status").read_text())[0])
        finally:
            server.terminate()
