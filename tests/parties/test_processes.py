"""The sides as real processes, which get killed."""

import json
import multiprocessing
import runpy
import shutil
import subprocess
import sys
import time
from pathlib import Path

import grpc
import keras
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from party_support import command, free_address, id_set, numbers_of
from sklearn.metrics import roc_auc_score
from support import TESTS

from tf_labelguard.cli import main
from tf_labelguard.parties.rows._schedule import Schedule
from tf_labelguard.parties.wire import _protocol
from tf_labelguard.serving._loaded import Loaded

EXAMPLES = TESTS.parent / "examples"
MODEL = """
import keras

def build():
    word, items = keras.Input([], dtype="string", name="word"), keras.Input([2], name="items")
    price = keras.Input([1], name="price")
    hashed = keras.layers.Hashing(8)(word)
    features, other = keras.layers.Embedding(8, 4)(hashed), keras.layers.Dense(2, name="other")(items)
    deep = keras.layers.Dense(8, "relu", name="deep")(keras.layers.Dropout(0.1)(features))
    wide = keras.layers.Embedding(8, 1, name="wide")(hashed)
    hidden = keras.layers.Dense(8, "relu")(keras.layers.Concatenate()([deep, other, price]))
    return keras.Model([word, items, price], keras.layers.Dense(1)(keras.layers.Dropout(0.1)(hidden)) + wide)
"""


class Processes:
    """Starts `labelguard party` from a process that has TensorFlow imported, which saves seconds."""

    def __init__(self, folder, out, *options):
        self.context = multiprocessing.get_context("forkserver")
        self.context.set_forkserver_preload(["tf_labelguard.parties", "tf_labelguard.cli"])
        self.out, self.running, address = folder / out, {}, free_address()
        shared = [f"--model={folder}/model.py:build", "--seed=0"]
        own = {
            "active": ["--cut=deep,wide,other", *options],
            "words": ["--cut=deep,wide"],
            "items": ["--cut=other"],
        }
        self.commands = {
            name: command(
                "active" if name == "active" else "passive",
                address,
                *[*shared, *flags, f"--out={self.out / name}", f"--json={folder}/{name}.json"],
                file=f"{folder}/{'active' if name == 'active' else 'passive'}.parquet",
            )
            for name, flags in own.items()
        }
        for side in self.commands:
            self.start(side)

    def start(self, side):
        self.running[side] = self.context.Process(target=main, args=[self.commands[side]], daemon=True)
        self.running[side].start()

    def answered(self):
        return max((int(path.stem) for path in self.out.glob("active/state/0*/*.step")), default=-1)

    def weights(self):
        for process in self.running.values():
            process.join(400)
        return [
            [variable.numpy() for variable in Loaded(self.out / side / "model/1")._model.weights]
            for side in self.commands
        ]


@pytest.mark.long
def test_twenty_kills_among_three_parties_leave_a_users_model_as_an_unbroken_run_does(tmp_path):
    rng, ids = np.random.default_rng(0), np.arange(4000)
    word = rng.choice(["a", "b", "c"], len(ids))
    theirs = {"id": ids, "word": word, "items": list(rng.random((len(ids), 2)))}
    ours = {
        "id": ids,
        "price": rng.random(len(ids)),
        "y": rng.random(len(ids)) < np.where(word == "a", 0.6, 0.1),
    }
    pq.write_table(pa.table(theirs), tmp_path / "passive.parquet")
    pq.write_table(pa.table(ours).take(ids[::-1]), tmp_path / "active.parquet")
    (tmp_path / "model.py").write_text(MODEL)

    options = ["--label=y", "--partners=2", "--epochs=10", "--batch-size=128", "--checkpoint-every=7"]
    unbroken = Processes(tmp_path, "unbroken", *options).weights()
    assert json.loads((tmp_path / "active.json").read_text())["runs"][0]["test_auc"] > 0.7
    for path in (tmp_path / "unbroken/active/state").glob("labels.key*"):  # The same key, and so reports.
        (state := tmp_path / "broken/active/state").mkdir(parents=True, exist_ok=True)
        (shutil.copytree if path.is_dir() else shutil.copy)(path, state / path.name)
    processes = Processes(tmp_path, "broken", *options)
    for moment in np.sort(rng.integers(220, size=20)):
        deadline = time.monotonic() + 240
        while processes.answered() < moment:
            assert time.monotonic() < deadline
            time.sleep(0.005)
        time.sleep(rng.uniform(0, 0.02))
        side = rng.choice(list(processes.commands))
        processes.running[side].kill()
        processes.running[side].join()
        processes.start(side)
    np.testing.assert_equal(processes.weights(), unbroken)


@pytest.mark.long
def test_the_example_trains_over_mutual_tls(tmp_path):
    example = [sys.executable, EXAMPLES / "two_parties.py"]
    printed = subprocess.run(
        example, cwd=tmp_path, check=True, capture_output=True, text=True, timeout=400
    ).stdout
    assert float(printed.split("test AUC ")[1][:5]) > 0.75


class Tap(grpc.UnaryUnaryClientInterceptor):
    """The partner's view: the last column of each gradient, which is the wide logit's, by ID."""

    def __init__(self):
        self.received, self.runs = {}, set()

    def intercept_unary_unary(self, proceed, details, body):
        outcome = proceed(details, body)
        if outcome.exception() is None and details.method.endswith("/Hello"):
            self._plan(_protocol.Plan.FromString(outcome.result()))
        elif outcome.exception() is None and details.method.endswith("/Step") and len(outcome.result()) > 9:
            _, block, positions = self._schedule.batch(_protocol.StepRequest.FromString(body).step)
            gradients = np.frombuffer(_protocol.Gradient.FromString(outcome.result()).values, "<f4")
            for number, value in zip(
                self._schedule.numbers(block)[positions], gradients[16::17], strict=True
            ):
                self.received.setdefault(int(number), []).append(value)
        return outcome

    def _plan(self, plan):
        if not plan.matching:
            self.runs.add(plan.run)
            days = sorted(path.name for path in Path("platform").iterdir())[-2:]
            sides = (
                [numbers_of(pq.read_table(Path(side, day))["id"].to_pylist()) for day in days]
                for side in ("platform", "advertiser")
            )
            self._schedule = Schedule(plan, id_set(*[np.intersect1d(*map(np.concatenate, sides))]))


@pytest.mark.long
def test_three_days_stay_within_the_printed_statement(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    tap, secure_channel = Tap(), grpc.secure_channel
    monkeypatch.setattr(
        grpc, "secure_channel", lambda *given: grpc.intercept_channel(secure_channel(*given), tap)
    )
    keras.utils.set_random_seed(0)
    example = runpy.run_path(str(EXAMPLES / "daily_training.py"))

    result, printed = json.loads(Path("advertiser.json").read_text()), capfd.readouterr().out
    assert (printed.count("Listening"), printed.count("No attack exceeds AUC 0.731"), len(tap.runs)) == (
        4,
        3,
        3,
    )
    assert result["privacy"]["epsilon"] == 1
    assert result["rows_matched"] / result["rows"] == pytest.approx(0.9, abs=0.01)
    assert min(result["runs"][0]["test_auc"], result["runs"][0]["shareable_auc"]) > 0.7
    assert example["good"] > example["poor"] + 0.2

    scores, labels = [], []
    for day in (1, 2, 3):
        clicks = example["clicks"](day).to_pylist()
        for click, number in zip(clicks, numbers_of([each["id"] for each in clicks]).tolist(), strict=True):
            if click["site"] == "lottery" and number in tap.received:
                signs = np.sign(tap.received[number])
                assert len(set(signs)) == 1  # Neither a repeat nor a late conversion gave another report.
                if not click["is_late"]:
                    scores.append(-np.mean(tap.received[number]))
                    labels.append(click["converts"])
    error = np.sqrt(0.731 * 0.269 / min(sum(labels), len(labels) - sum(labels)))
    print(leak := roc_auc_score(labels, scores), error, result["runs"][0]["test_auc"])
    assert 0.58 < leak < result["privacy"]["max_auc"] + 5 * error
