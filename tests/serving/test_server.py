import asyncio
import json
import shutil
import socket
import ssl
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
import tensorflow as tf
from certificates import make_certificates
from exports import ONE_ROW, constant, features, free_port, in_docker, table_release
from tensorflow_serving.apis import predict_pb2, prediction_service_pb2_grpc

from tf_labelguard import serving
from tf_labelguard.cli import main

Code = grpc.StatusCode
PROTOCOLS = ["grpc", "rest"]
SMALL_MESSAGES = f"grpc.max_receive_message_length={2**20}"


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports") / "people"
    release, rows = table_release()
    rows["Home town"][:2] = ["never seen", " b "]
    serving.export(release, folder, rows)
    return folder, rows, features(release, rows)


@pytest.fixture(scope="module", params=["labelguard", "tensorflow_model_server", "docker"])
def ports(request, exported):
    ports = {"grpc": free_port(), "rest": free_port()}
    if request.param == "labelguard":
        command = [sys.executable, "-m", "tf_labelguard", "serve", exported[0], "--max-request-mb=1"]
        command += [f"--port={ports['grpc']}", f"--rest-port={ports['rest']}"]
    elif request.param == "docker":
        command = in_docker(exported[0], ports, f"--grpc_channel_arguments={SMALL_MESSAGES}")
    elif not shutil.which(request.param):
        pytest.skip("tensorflow_model_server is not on the PATH")
    elif [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.skip("tensorflow_model_server listens on every interface; see docs/contributing.md")
    else:
        command = [request.param, "--model_name=people", f"--model_base_path={exported[0]}"]
        command += [f"--port={ports['grpc']}", f"--rest_api_port={ports['rest']}"]
        command += [f"--grpc_channel_arguments={SMALL_MESSAGES}"]
    with subprocess.Popen(command) as process:
        try:
            client(ports, "rest", timeout=200, retries=100).inputs()
            yield ports
        finally:
            process.terminate()


def client(ports, protocol, model="people", **options):
    return serving.Client(f"127.0.0.1:{ports[protocol]}", model, protocol=protocol, **options)


def stock_predict(port, inputs, **spec):
    request = predict_pb2.PredictRequest(model_spec={"name": "people", **spec})
    for name, values in inputs.items():
        request.inputs[name].CopyFrom(
            values if hasattr(values, "tensor_shape") else tf.make_tensor_proto(values)
        )
    with grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
        return prediction_service_pb2_grpc.PredictionServiceStub(channel).Predict(request, timeout=60)


def curl(port, path, body=None):
    command = [
        "curl",
        "-s",
        "--noproxy",
        "*",
        "-w",
        "\n%{http_code}",
        f"http://127.0.0.1:{port}/v1/models/{path}",
    ]
    done = subprocess.run(
        command + ["--data-binary", "@-"] * bool(body), input=body, text=True, capture_output=True
    )
    text, status = done.stdout.rsplit("\n", 1)
    return int(status), json.loads(text)


@pytest.mark.long
def test_stock_stubs_and_curl_get_the_keras_models_features(ports, exported):
    _, rows, expected = exported
    served = tf.make_ndarray(stock_predict(ports["grpc"], rows).outputs["features"])
    np.testing.assert_allclose(served, expected, atol=1e-5)
    instances = [{name: x[i : i + 1].tolist()[0] for name, x in rows.items()} for i in range(300)]
    status, reply = curl(ports["rest"], "people/versions/1:predict", json.dumps({"instances": instances}))
    assert status == 200
    np.testing.assert_allclose(reply["predictions"], expected, atol=1e-5)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_the_client_splits_large_inputs(ports, exported, protocol):
    _, rows, expected = exported
    with client(ports, protocol, batch_size=128) as calls:
        np.testing.assert_allclose(calls.predict(rows)["features"], expected, atol=1e-5)
        assert calls.status() == {1: "AVAILABLE"}
        assert calls.inputs()["noise_seed"].shape == [None, 2]
        with pytest.raises(serving.ServingError, match="noise_seed"):
            calls.predict({"joined": [1.0]})
    with pytest.raises(serving.ServingError) as error:
        client(ports, protocol, model="absent").predict(rows)
    assert error.value.code == Code.NOT_FOUND


def test_bad_requests_get_tf_servings_errors_and_the_server_lives_on(ports, exported):
    _, rows, _ = exported
    for inputs, spec, code in (
        (rows, {"version": {"value": 9}}, Code.NOT_FOUND),
        (rows, {"signature_name": "other"}, Code.FAILED_PRECONDITION),
        ({"joined": rows["joined"]}, {}, Code.INVALID_ARGUMENT),
        ({**rows, "joined": rows["Home town"]}, {}, Code.INVALID_ARGUMENT),
        ({**rows, "joined": rows["joined"][:7]}, {}, Code.INVALID_ARGUMENT),
        ({**rows, "joined": np.zeros(2**18)}, {}, Code.RESOURCE_EXHAUSTED),
    ):
        with pytest.raises(grpc.RpcError) as error:
            stock_predict(ports["grpc"], inputs, **spec)
        assert error.value.code() == code
    for path, body, wanted in (
        ("absent", None, 404),
        ("people:predict", "{", 400),
        ("people:predict", "[" * 100_000, 400),
        ("people:predict", '{"instances": [{"joined": 1}]}', 400),
        ("people:predict", json.dumps({"inputs": dict.fromkeys(rows, ("text",))}), 400),
    ):
        status, reply = curl(ports["rest"], path, body)
        assert (status, list(reply)) == (wanted, ["error"])
    assert stock_predict(ports["grpc"], rows).model_spec.version.value == 1


def local(folder, **options):
    server = serving.Server(folder, name="m", port=0, rest_port=0, **options)
    return server, {"grpc": server.port, "rest": server.rest_port}


def test_size_limits(tmp_path):
    serving.export(constant(1, width=2000), tmp_path, ONE_ROW)
    server, ports = local(tmp_path, max_request_bytes=10_000)
    with server:
        assert client(ports, "grpc", "m").predict({"x": np.ones((1000, 1))})["output"].nbytes > 4 * 2**20
        assert curl(server.rest_port, "m:predict", " " * 2**22)[0] == 429
        with pytest.raises(grpc.RpcError, match="too large"):
            stock_predict(server.port, {"x": tf.make_tensor_proto(1.0, shape=[2**40, 1])}, name="m")


def test_publishing_under_load_fails_no_request_and_mixes_no_versions(tmp_path):
    serving.export(constant(1), tmp_path, ONE_ROW)
    server, ports = local(tmp_path)

    def load(protocol):
        seen, calls, deadline = [0], client(ports, protocol, "m", batch_size=2), time.monotonic() + 120
        while seen[-1] != 3 and time.monotonic() < deadline:
            (value,) = np.unique(calls.predict({"x": np.ones((6, 1))})["output"])
            seen.append(value)
        return seen

    with server, ThreadPoolExecutor(2) as pool:
        results = pool.map(load, PROTOCOLS)
        (tmp_path / "2" / "broken").mkdir(parents=True)
        serving.export(constant(3), tmp_path, ONE_ROW)
        assert all(set(seen) == {0, 1, 3} for seen in results)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_deadlines_and_retries_are_bounded(protocol, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(serving.ServingError) as error:
        client({protocol: silent.getsockname()[1]}, protocol, timeout=0.2).status()
    assert error.value.code == Code.DEADLINE_EXCEEDED
    pauses = []
    monkeypatch.setattr("tf_labelguard.serving._client.time.sleep", pauses.append)
    with pytest.raises(serving.ServingError) as error:
        client({protocol: free_port()}, protocol, retries=2).status()
    assert (error.value.code, len(pauses)) == (Code.UNAVAILABLE, 2)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_tls_through_a_proxy(ports, tmp_path, protocol):
    for name in ("right", "wrong"):
        make_certificates(tmp_path / name)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "right/active.pem", tmp_path / "right/active.key")
    context.set_alpn_protocols(["h2", "http/1.1"])

    async def relay(reader, writer):
        async def copy(source, target):
            while data := await source.read(2**16):
                target.write(data)
            target.close()

        inner = await asyncio.open_connection("127.0.0.1", ports[protocol])
        await asyncio.gather(copy(reader, inner[1]), copy(inner[0], writer), return_exceptions=True)

    loop = asyncio.new_event_loop()
    proxy = loop.run_until_complete(asyncio.start_server(relay, "127.0.0.1", 0, ssl=context))
    threading.Thread(target=loop.run_forever, daemon=True).start()
    front = {protocol: proxy.sockets[0].getsockname()[1]}
    with client(front, protocol, tls=serving.Tls(ca=tmp_path / "right/ca.pem")) as calls:
        assert calls.status() == {1: "AVAILABLE"}
    with pytest.raises(serving.ServingError, match=r"(?i)verif"):
        client(front, protocol, tls=serving.Tls(ca=tmp_path / "wrong/ca.pem"), retries=0).status()
    loop.call_soon_threadsafe(proxy.close)


def test_serve_names_a_wrong_folder(tmp_path, capsys):
    assert main(["serve", str(tmp_path)]) == 2
    assert "no version" in capsys.readouterr().err
