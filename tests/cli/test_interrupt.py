import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from exports import ONE_ROW, constant
from sklearn.neural_network import MLPClassifier

from tf_labelguard import serving
from tf_labelguard.cli import _inspect, _signals, main
from tf_labelguard.tiprdc import judge


@pytest.fixture(autouse=True)
def ctrl_c_works():
    """A shell starts background jobs with SIGINT ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


class Destructor:
    def __del__(self):
        signal.raise_signal(signal.SIGINT)


def in_a_destructor():
    Destructor()
    time.sleep(60)
    print("It ran on.", file=sys.stderr)


def swallowed():
    with contextlib.suppress(BaseException):
        signal.raise_signal(signal.SIGINT)
    time.sleep(60)
    print("It ran on.", file=sys.stderr)


def turned_into_another_error():
    try:
        signal.raise_signal(signal.SIGINT)
    except BaseException:
        raise ImportError("initialization failed") from None


@pytest.mark.parametrize("interrupt", [in_a_destructor, swallowed, turned_into_another_error])
def test_ctrl_c_is_not_lost(interrupt, monkeypatch, capsys):
    monkeypatch.setattr(sys, "unraisablehook", sys.unraisablehook)
    monkeypatch.setattr(_inspect, "_run", lambda _: interrupt())
    assert main(["inspect", "any.csv"]) == 130
    assert capsys.readouterr().err == ""
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize("presses", [1, 2])
def test_only_a_second_ctrl_c_cuts_the_clean_up_short(presses, monkeypatch):
    cleaned = []

    def run(_):
        try:
            signal.raise_signal(signal.SIGINT)
        finally:
            time.sleep(3 * _signals.REPEAT_SECONDS)
            if presses == 2:
                signal.raise_signal(signal.SIGINT)
            cleaned.append(True)

    monkeypatch.setattr(sys, "unraisablehook", sys.unraisablehook)
    monkeypatch.setattr(_inspect, "_run", run)
    assert main(["inspect", "any.csv"]) == 130
    assert bool(cleaned) == (presses == 1)


def test_an_attacker_that_ctrl_c_cut_short_gives_no_figure(monkeypatch):
    monkeypatch.setattr(MLPClassifier, "_backprop", lambda *_: signal.raise_signal(signal.SIGINT))
    x = np.random.default_rng(0).normal(size=(100, 2))
    with pytest.raises(KeyboardInterrupt):
        judge(x, x[:, 0] > 0, x, x[:, 0] > 0)


def start(folder, command):
    (folder / "tmp").mkdir()
    return subprocess.Popen(
        [sys.executable, "-m", "tf_labelguard", *command.split()],
        cwd=folder,
        env={**os.environ, "TMPDIR": str(folder / "tmp")},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    )


def wait_for(condition, process):
    while not condition():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.02)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_the_copy_of_the_labels_is_removed(tmp_path, number):
    with start(tmp_path, "inspect /dev/stdin --json out.json") as process:
        print("x,y\n1,0", file=process.stdin, flush=True)
        wait_for(lambda: any(tmp_path.rglob("table.csv")), process)
        process.send_signal(number)
        assert (process.communicate(timeout=120)[1], process.returncode) == ("", 128 + number)
    assert [path.name for path in tmp_path.rglob("*")] == ["tmp"]


COMMANDS = {
    "evaluate": "evaluate t.csv --label y --epochs 9999 --report out.html --json out.json",
    "extractor": "extractor train t.csv --private p --task y --out out --json out.json",
    "active": "party active t.csv --id id --label y --listen 127.0.0.1:0 --plaintext --json out.json",
    "passive": "party passive t.csv --id id --connect 127.0.0.1:{port} --plaintext --json out.json",
    "audit": "audit property t.csv --label y --property p --drop id --json out.json",
    "serve": "serve model --port 0 --rest-port 0",
}


@pytest.mark.long
@pytest.mark.parametrize("seconds", [1, 9])  # While TensorFlow loads, and at work.
@pytest.mark.parametrize("name", COMMANDS)
def test_ctrl_c_ends_every_command_cleanly(tmp_path, name, seconds):
    rows = np.column_stack([np.arange(20_000), np.random.default_rng(0).integers(2, size=(20_000, 3))])
    np.savetxt(tmp_path / "t.csv", rows, "%d", ",", header="id,x,p,y", comments="")
    (tmp_path / "out.json").write_text("{}")
    if name == "serve":
        serving.export(constant(1), tmp_path / "model", ONE_ROW)
    with (
        socket.create_server(("127.0.0.1", 0)) as silent,
        start(tmp_path, COMMANDS[name].format(port=silent.getsockname()[1])) as process,
    ):
        wait_for(lambda: "numpy" in Path(f"/proc/{process.pid}/maps").read_text(), process)
        time.sleep(seconds)
        process.send_signal(signal.SIGINT)
        errors = process.communicate(timeout=120)[1]
    assert (process.returncode, "Traceback" in errors) == (130, False), errors
    assert json.loads((tmp_path / "out.json").read_text()) == {}
    assert not [
        path
        for pattern in ("*.tmp", ".draft*", "labelguard-*/table.*", "*.html")
        for path in tmp_path.rglob(pattern)
    ]
