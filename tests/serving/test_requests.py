"""The local server under odd, oversized and many requests, and the client against odd replies."""

import http.client
import http.server
import json
import logging
import shutil
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import keras
import numpy as np
import pytest
import tensorflow as tf
from exports import ONE_ROW, constant, features, table_release
from tensorflow_serving.apis import predict_pb2

from tf_labelguard import serving, tiprdc
from tf_labelguard.serving._loaded import Loaded
from tf_labelguard.serving._request_check import MOST_ROWS, check_json_size, check_request
from tf_labelguard.serving._server import Service

Code = grpc.StatusCode
GOOD = {"real": [1.5], "whole": [2], "flag": [True], "text": ["a"]}


def start(folder, **options):
    return serving.Server(folder, name="m", port=0, rest_port=0, **options)


def client(server, protocol="grpc", **options):
    port = server.port if protocol == "grpc" else server.rest_port
    return serving.Client(f"127.0.0.1:{port}", "m", protocol=protocol, **options)


@pytest.fixture(scope="module")
def echo(tmp_path_factory):
    class Echo(keras.Model):
        def call(self, x):
            return {**x, "text_bytes": x["text"]}

    folder = tmp_path_factory.mktemp("echo")
    serving.export(Echo(), folder, {**GOOD, "real": np.float32([1]), "whole": np.int32([1])})
    with start(folder, max_request_bytes=10_000) as server:
        yield server


def post(server, body, **options):
    connection = http.client.HTTPConnection("127.0.0.1", server.rest_port, timeout=120)
    connection.request("POST", "/v1/models/m:predict", body, **options)
    with connection.getresponse() as response:
        answer = response.status, json.loads(response.read())
    connection.close()
    return answer


def test_rest_refuses_what_tf_serving_refuses(echo):
    good = json.dumps({"inputs": GOOD})
    wrong = {
        "real": [True, None, "1"],
        "whole": [True, 1.0, 2**31, "1"],
        "flag": [1, None],
        "text": [None, 1],
    }
    bodies = [json.dumps({"inputs": {**GOOD, name: [x]}}) for name, values in wrong.items() for x in values]
    bodies += [good.replace("1.5", "1e999"), good.replace('"a"', r'"\ud800"'), good.encode("utf-16")]
    bodies += [
        json.dumps({"inputs": GOOD, "signature_name": 5}),
        good.replace('"flag"', '"real": [1], "flag"'),
    ]
    bodies += [json.dumps({"inputs": {name: [x[0], x] for name, x in GOOD.items()}})]
    assert [post(echo, body)[0] for body in bodies] == [400] * len(bodies)


def test_rest_accepts_what_tf_serving_accepts(echo):
    row = {"real": float("inf"), "whole": -5, "flag": False, "text": {"b64": "w6k="}}
    body = json.dumps({"instances": [row]}).encode()
    expected = {"predictions": [{**row, "text": "é", "text_bytes": row["text"]}]}
    assert post(echo, body) == post(echo, iter([body[:9], body[9:]]), encode_chunked=True) == (200, expected)
    assert post(echo, json.dumps({"inputs": {**GOOD, "real": [1], "further": [0]}}))[0] == 200


@pytest.mark.parametrize("protocol", ["grpc", "rest"])
def test_the_client_fills_missing_values_and_changes_no_other(echo, protocol):
    with client(echo, protocol) as calls:
        rows = {"real": [None, 1], "whole": np.uint8([1, 2]), "flag": [0, 1], "text": [np.nan, "nan"]}
        served = calls.predict(rows)
        assert np.isnan(served["real"]).tolist() == [True, False] and served["text"].tolist() == [b"", b"nan"]
        for name, value in (("whole", 2**32 + 1), ("whole", 0.5), ("whole", None), ("flag", 2), ("text", 1)):
            with pytest.raises(serving.ServingError, match=f"Input {name}"):
                calls.predict({**GOOD, name: [value]})


def test_200_rest_callers_lose_no_request(echo):
    together = threading.Barrier(200)

    def call(number):
        together.wait()
        return [post(echo, json.dumps({"inputs": {**GOOD, "whole": [number]}}))[1] for _ in range(2)]

    with ThreadPoolExecutor(200) as pool:
        echoed = [[reply["outputs"]["whole"] for reply in replies] for replies in pool.map(call, range(200))]
    assert echoed == [[[number]] * 2 for number in range(200)]


def test_stalled_and_dropped_callers_block_no_one_and_log_nothing(echo, caplog, capfd):
    def begin(length, rest=b"{"):
        connection = socket.create_connection(("127.0.0.1", echo.rest_port), timeout=20)
        connection.sendall(
            b"POST /v1/models/m:predict HTTP/1.1\r\nHost: m\r\nContent-Length: %s\r\n\r\n" % length + rest
        )
        return connection

    with caplog.at_level(logging.WARNING):
        stalled = [begin(b"100") for _ in range(20)]
        for length, status in ((b"9999999999", b"429"), (b"-1", b"400")):
            with begin(length) as connection:
                assert connection.recv(12).endswith(status)
        assert post(echo, iter([b" " * 6000] * 2), encode_chunked=True)[0] == 429
        assert post(echo, b"not gzip", headers={"Content-Encoding": "gzip"})[0] == 400
        for connection in stalled:
            connection.close()
        assert post(echo, json.dumps({"inputs": GOOD}))[0] == 200
    assert (caplog.text, capfd.readouterr().err) == ("", "")


def test_a_request_is_refused_by_what_it_declares(tmp_path):
    x = keras.Input([None, 1], name="x")
    signature = Loaded(
        serving.export(keras.Model(x, keras.layers.Dense(4096)(x)), tmp_path, ONE_ROW[None])
    ).signature("")

    def check(values, shape=None):
        request = predict_pb2.PredictRequest()
        request.inputs["x"].CopyFrom(tf.make_tensor_proto(values, tf.float32, shape))
        check_request(request, signature)

    check(1.0, [100, 10, 1])
    for shape in ([10**6, 1, 1], [10**4, 1, 1], [1, 10**9, 1], [2**40, 0, 1], [0, 2**40, 1]):
        with pytest.raises(serving.ServingError, match="too large") as error:
            check(1.0 if all(shape) else [], shape)
        assert error.value.code == Code.RESOURCE_EXHAUSTED
    for shape in ([20_000, 1, 1], [2, 10_000, 1]):
        with pytest.raises(serving.ServingError, match="reply would be too large"):
            check(np.ones(shape, "f"))


def test_a_rest_body_is_refused_by_its_size_before_it_is_parsed(tmp_path, monkeypatch):
    signature = Loaded(serving.export(constant(1), tmp_path, ONE_ROW)).signature("")
    for fitting in (
        {"instances": [{"x": [1]}] * MOST_ROWS},
        {"inputs": {"x": [[1]], "note": ['\\",' * 2**21]}},
    ):
        check_json_size(json.dumps(fitting).encode(), signature)
    monkeypatch.setattr("tf_labelguard.serving._rest.loads", pytest.fail)
    rows = [[1]] * 2**18
    with start(tmp_path) as server:
        for body in ({"instances": rows}, {"inputs": {"x": rows}}, {"inputs": [[1] * 2**21]}):
            assert post(server, json.dumps(body))[0] == 429


@pytest.mark.parametrize("protocol", ["grpc", "rest"])
def test_yesterdays_halves_answer_while_todays_roll_out(tmp_path, protocol):
    def publish(half, value, run):
        if half == "head":
            cut = {name: keras.Input([1], name=name) for name in ("left", "right")}
            model, rows = keras.Model(cut, cut["left"] + cut["right"] + value), dict.fromkeys(cut, ONE_ROW)
        else:
            x = keras.Input([1], name="x")
            model, rows = keras.Model(x, {half: x * value}), ONE_ROW
        serving.export(model, tmp_path / half, rows, run=run)

    for half, value in (("left", 1), ("right", 2), ("head", 4)):
        publish(half, value, "monday")
    publish("left", 10, "tuesday")
    with (
        start(tmp_path / "left") as left,
        start(tmp_path / "right") as right,
        start(tmp_path / "head") as head,
    ):
        *partners, upper = (client(server, protocol) for server in (left, right, head))
        assert partners[0].status() == {1: "AVAILABLE", 2: "AVAILABLE"}
        assert client(left, protocol, version=1).predict({"x": ONE_ROW}) == {"left": 1}
        assert serving.predict_halves(partners, upper, {"x": ONE_ROW}) == {"output": 7}
        publish("right", 20, "tuesday")
        publish("head", 40, "tuesday")
        while (right.version, head.version) != (2, 2):
            assert serving.predict_halves(partners, upper, {"x": ONE_ROW})["output"] in (7, 70)
            time.sleep(0.1)
        assert serving.predict_halves(partners, upper, {"x": ONE_ROW}) == {"output": 70}


def test_a_version_that_is_caught_in_mid_copy_loads_once_it_is_whole(tmp_path):
    served = tmp_path / "served"
    serving.export(constant(1), served, ONE_ROW)
    whole = serving.export(constant(2), tmp_path / "elsewhere", ONE_ROW)
    shutil.copytree(whole, served / "002", ignore=shutil.ignore_patterns("*.data-*"))
    service = Service(served, "m")
    assert max(service.served) == 1
    shutil.copytree(whole, served / "002", dirs_exist_ok=True)
    service.poll()
    assert max(service.served) == 2


@pytest.mark.parametrize("protocol", ["grpc", "rest"])
def test_the_client_follows_a_new_version_with_another_type(tmp_path, protocol):
    serving.export(constant(1), tmp_path, ONE_ROW)
    x = keras.Input([1], dtype="int64", name="x")
    with start(tmp_path) as server, client(server, protocol) as calls:
        assert list(calls.predict({"x": [[3]]})) == ["output"]
        serving.export(keras.Model(x, {"a": x + 1, "b": x + 2}), tmp_path, [[1]])
        deadline = time.monotonic() + 120
        while server.version == 1 and time.monotonic() < deadline:
            time.sleep(0.05)
        assert calls.predict({"x": [[3]]}) == {"a": 4, "b": 5}


def test_halves_of_different_runs_are_refused(tmp_path):
    cut, own = keras.Input([1], name="cut"), keras.Input([1], name="own")
    serving.export(keras.Model([cut, own], cut + own), tmp_path / "head", [ONE_ROW, ONE_ROW], run="today")
    for run in ("today", "yesterday"):
        serving.export(constant(5), tmp_path / run, ONE_ROW, run=run)
    rows = {"x": ONE_ROW, "own": ONE_ROW}
    with (
        start(tmp_path / "head") as head,
        start(tmp_path / "today") as new,
        start(tmp_path / "yesterday") as old,
    ):
        assert serving.predict_halves(client(new, "rest"), client(head), rows) == {"output": 6}
        assert client(old, "rest").run() == client(old).run() == "yesterday"
        for refused in (
            lambda: serving.predict_halves(client(old), client(head), rows),
            lambda: client(old, run="today").predict({"x": ONE_ROW}),
        ):
            with pytest.raises(serving.ServingError, match="yesterday") as error:
                refused()
            assert error.value.code == Code.FAILED_PRECONDITION


@pytest.mark.long
def test_seeds_travel_as_text_and_an_unset_one_is_named(tmp_path):
    release, rows = table_release()
    serving.export(release, tmp_path, rows)
    texts = {**rows, "noise_seed": tiprdc.seeds_as_text(rows["noise_seed"])}
    listed = {name: values.tolist() for name, values in texts.items()}
    with start(tmp_path) as server, client(server) as calls:
        _, reply = post(server, json.dumps({"signature_name": "text_seeds", "inputs": listed}))
        for served in (reply["outputs"], calls.predict(texts)["features"]):
            np.testing.assert_allclose(served, features(release, rows), atol=1e-5)
        assert "text_seeds" in post(server, json.dumps({"inputs": listed}))[1]["error"]
        status, reply = post(server, json.dumps({"inputs": {**listed, "noise_seed": [[0, 0]] * 300}}))
        assert status == 400 and "unset" in reply["error"]
        with pytest.raises(serving.ServingError, match="unset"):
            calls.predict({**rows, "noise_seed": ["0" * 32] * 300})


def test_http_statuses_become_tf_servings_codes():
    class Answers(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response_only(int(self.path.rsplit("/", 1)[1]))
            self.end_headers()
            self.wfile.write(b"<html>")

    codes = {401: "UNAUTHENTICATED", 403: "PERMISSION_DENIED", 409: "ABORTED", 499: "CANCELLED"}
    codes |= {501: "UNIMPLEMENTED", 413: "RESOURCE_EXHAUSTED", 500: "UNKNOWN", 200: "INTERNAL"}
    with http.server.HTTPServer(("127.0.0.1", 0), Answers) as mock:
        threading.Thread(target=mock.serve_forever, daemon=True).start()
        for status, name in codes.items():
            with pytest.raises(serving.ServingError) as error:
                serving.Client(f"127.0.0.1:{mock.server_port}", str(status), protocol="rest").status()
            assert error.value.code.name == name
        mock.shutdown()
