import dataclasses
import json
import os
import re
import shutil
import socket
import subprocess
import time
import urllib.parse
import urllib.request

import pytest
from split import click_data, fit, split_model
from support import TESTS
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

import tf_labelguard as lg

DEPLOYMENT = TESTS.parent / "serving" / "monitoring"


def train(*sinks):
    monitor = lg.LeakageMonitor(sinks=sinks, budget=0.9)
    history = fit(split_model(lg.SumKLNoise(seed=0)), *click_data(), epochs=3, callbacks=[monitor]).history
    assert len(history["loss"]) == 3
    return monitor.report


def program(name):
    if not shutil.which(name) and not os.environ.get("CI"):
        pytest.skip(f"{name} is not installed; Debian's prometheus package has it")
    return name


def test_json_lines_and_tensorboard_hold_aggregates_only(tmp_path):
    report = train(
        lg.monitor.JsonLinesSink(tmp_path / "new" / "leak.jsonl"), lg.monitor.TensorBoardSink(tmp_path)
    )
    text = (tmp_path / "new" / "leak.jsonl").read_text()
    lines = [json.loads(line) for line in text.splitlines()]
    assert [(line["format"], line["step"]) for line in lines] == [(1, 1), (1, 2), (1, 3)]
    assert lines[-1]["leaks"]["residual"]["auc"] == report.leaks["residual"].auc
    assert "[" not in text

    events = EventAccumulator(str(tmp_path)).Reload()
    assert events.PluginTagToContent("scalars").keys() == report.scalars().keys()
    assert [event.step for event in events.Tensors("leak_auc/norm")] == [1, 2, 3]


def test_failing_sinks_warn_once_each_and_training_goes_on(tmp_path):
    (tmp_path / "file").touch()
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.warns(RuntimeWarning) as caught:
        train(
            lg.monitor.JsonLinesSink("/dev/full"),
            lg.monitor.TensorBoardSink(tmp_path / "file" / "logs"),
            lg.monitor.PrometheusSink(taken.getsockname()[1]),
            lambda report: 1 / 0,
            lg.monitor.JsonLinesSink(tmp_path / "good.jsonl"),
        )
    assert sum("Training goes on" in str(warning.message) for warning in caught) == 4
    assert len((tmp_path / "good.jsonl").read_text().splitlines()) == 3


@pytest.mark.parametrize(
    "arguments",
    [
        ["check", "config", DEPLOYMENT / "prometheus.yml"],
        ["test", "rules", TESTS / "monitor" / "alerts_test.yml"],
    ],
)
def test_promtool_accepts_the_alert_rules(arguments):
    done = subprocess.run([program("promtool"), *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.long
def test_a_real_prometheus_scrapes_the_sink_and_answers_the_dashboard(tmp_path):
    command = [
        program("prometheus"),
        f"--config.file={tmp_path}/config.yml",
        f"--storage.tsdb.path={tmp_path}/db",
    ]
    sink = lg.monitor.PrometheusSink(0)
    assert sink._server.server_address[0] == "127.0.0.1"
    report = train(sink)
    config = (DEPLOYMENT / "prometheus.yml").read_text().replace("9464", str(sink.port)).replace("15s", "1s")
    (tmp_path / "config.yml").write_text(config)
    shutil.copy(DEPLOYMENT / "alerts.yml", tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"

    def query(expression):
        url = f"http://{address}/api/v1/query?{urllib.parse.urlencode({'query': expression})}"
        for _ in range(240):
            try:
                with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
                    url, timeout=10
                ) as reply:
                    if result := json.load(reply)["data"]["result"]:
                        return float(result[0]["value"][1])
            except OSError:
                pass
            time.sleep(0.5)
        pytest.fail(f"Prometheus has nothing for {expression}")

    with subprocess.Popen([*command, f"--web.listen-address={address}"], stderr=subprocess.DEVNULL) as server:
        try:
            assert query('labelguard_leak_auc{attack="residual"}') == report.leaks["residual"].auc
            sink(lg.monitor.Report(**{**vars(report), "batches": 4}))
            panels = json.loads((DEPLOYMENT / "dashboard.json").read_text())["panels"]
            asked = [
                target["expr"].replace("$instance", ".*") for each in panels for target in each["targets"]
            ]
            asked += re.findall(r"labelguard_\w+", (DEPLOYMENT / "alerts.yml").read_text())
            of_proofs = [each for each in asked if re.search('proven|epsilon|="true"', each)]
            for expression in set(asked) - set(of_proofs):
                query(expression)
            sink(dataclasses.replace(report, includes_features=True, proven_auc=0.73, epsilon=1))
            for expression in of_proofs:
                query(expression)
        finally:
            server.terminate()
            sink.close()
