"""What version 1 of each JSON result promised is still written, under the same names."""

import json

import pytest
from split import click_data, fit, split_model
from support import TESTS

import tf_labelguard as lg
from tf_labelguard.cli import main

STORED = TESTS / "stored"


def keys(document, prefix=()):
    found = {(*prefix, key) for key in document}
    for key, value in document.items():
        if isinstance(value, dict):
            found |= keys(value, (*prefix, key))
    return found


def test_a_stored_dump_gives_its_stored_audit(tmp_path):
    stored = json.loads((STORED / "audit_gradients_format_1.json").read_text())
    assert main(["audit", "gradients", str(STORED / "gradient_dump.npz"), "--json", str(tmp_path / "a")]) == 0
    written = json.loads((tmp_path / "a").read_text())
    assert keys(stored) <= keys(written)
    assert (written["format"], written["attack"]) == (1, stored["attack"])
    for name, fields in stored["attacks"].items():
        assert {field: written["attacks"][name][field] for field in fields} == pytest.approx(fields)


def test_a_stored_monitor_log_opens_and_can_be_continued(tmp_path):
    log = tmp_path / "leak.jsonl"
    log.write_text((STORED / "monitor_format_1.jsonl").read_text())
    monitor = lg.LeakageMonitor(budget=0.9, sinks=[lg.monitor.JsonLinesSink(log)])
    fit(split_model(lg.SumKLNoise(seed=0)), *click_data(), callbacks=[monitor])
    stored, written = map(json.loads, log.read_text().splitlines())
    assert keys(stored) <= keys(written)
    assert written["format"] == stored.pop("format")
    del stored["time"]
    leaks = {name: lg.attacks.Leak(**fields) for name, fields in stored.pop("leaks").items()}
    assert lg.monitor.Report(**stored, leaks=leaks).scalars()["leak_auc/norm"] == leaks["norm"].auc
